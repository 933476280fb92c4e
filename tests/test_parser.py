"""The parser on text as people paste and save it. The values in `data/pasted.jsonl` and here are model-labelled."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bragi import BragiError, Form, Lexicon, read_text, rhymes, scan
from bragi.verse.control import control_code, parse_control_code
from bragi.verse.form import NAMED_FORMS

PASTED = [json.loads(row) for row in (Path(__file__).parent / "data/pasted.jsonl").read_bytes().splitlines()]
SONG = "I didn’t see the café light,\nA naïve dream at night.\n\nSo sing it loud — and sing it right"


@pytest.mark.parametrize("case", PASTED, ids=lambda case: ascii(case["text"]))
def test_pasted_text(case):
    read = scan(case["text"])
    assert read.syllables == case["syllables"] if "syllables" in case else (read.rhyme == ["A", "A"]) == case["rhyme"]


@pytest.mark.parametrize(
    "noise",
    "[Verse 2: Sam]|(Chorus)|CHORUS|Pre-Chorus:|**Bridge**|Verse Two|Chorus x2|Repeat chorus|Final Chorus|"
    "[Guitar Solo]|Title: The Van|Verse 1 - Joe|VERSE 2 [Ann]|Capo on 2nd fret|Tuning: EADGBE|Tag:|G C\nAm|"
    "(Instrumental)|(x4)|[ar:Someone]|[01:02.03]|Am  F  C/G  G7|Capo 3|{title: Rain}|* * *|III.|2.|♪ ♪|Intro: G D Em|"
    "(Repeat)|Chorus (2x):|-Chorus-|Verse 1 -|<Chorus>|[Am] [G]|Key: G".split("|"),
)
def test_what_is_not_sung_has_no_line(noise):
    assert scan(f"{noise}\nsing it loud").syllables == [3]


@pytest.mark.parametrize(
    "pair",
    """sing it loud x2=3|sing it loud [2x]=3|sing it loud (×3)=3|sing it (twice)=2|[1:02]sing <01:03.20>it=2
    hap[F#m7]py=2
    sing (oh yeah)=3|Bridge over the bay=5|Am I blue=3|A=1|I=1|in 2005=5|in 2024=6|in 1900=5|the 1960s=5|the 90's=3
    1,000 ways=4|100%=5|$1=3|$2.50=6|£20=3|€5=3|$5 million=5|the 2nd time=4|the 103rd=5|3.5 miles=4|at 7:00=5|at 9am=4
    at 5 p.m.=4|24/7=5|½ a day=4|#1 fan=4|me + you=3|me @ home=3|No. 5=3|oh no.=2|Mr. and Mrs. Lee=6|St. Louis=3
    Main St.=2|the U.S.A.=4|the USA=4|on TV=3|a DJ=3|NYC=3|the US=3|OK=2|J. R. Smith=3|R&B=3|I AM HERE=3|WHO ARE YOU=3
    lovin' you=3|lovin you=3|nothin's free=3|'til then=2|'round here=2|rock 'n' roll=3|get 'em=2|ne'er again=3
    whate'er=2|th' ocean=2|wand'ring=2|pow'r=1|mem'ry=2|fix'd=1|flow'rs=1|remember'd=3|learnèd=2|cursèd=2|wingéd=2
    'tis so=2|'twas=1|y'all=1|ain't=1|shouldn't've=3|James's=2|the dogs' day=3|heeeey=1|yeaaaah=1|sooo good=2|ahhhh=1
    pleeease=1|babyyyy=2|ohh=1|whoaaa=1|shhh=1|mmm=1|mm-hmm=2|la-la-la=3|twenty-one=3|mother-in-law=4|wait--no=2
    wait–no=2|wait…no=2|yes/no=2|ＳＩＮＧ it=2|“sing” ‘it’=2|_sing_ *it*=2|résumé=3|fiancée=3|Zoë=2
    World War II=3|Henry VIII=4|call 911=4|555-0199=7|-5 degrees=5|6ft tall=3|Feb. 14th=6|crème brûlée=3|sing it *2=2
    <i>sing</i> it<br>=2|colours=2|our house=2
    unloved=2|moonbeams=2|doers=2|walketh=2|don´t=1|I❤️you=2|itâ€™s me=2|you &amp; me=3|B-I-N-G-O=5|the 4x4=4""".replace(
        "\n    ", "|"
    ).split("|"),
)
def test_other_cases_of_the_same_kinds(pair):
    text, count = pair.rsplit("=", 1)
    assert scan(text).syllables == [int(count)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_notepad_files_read_like_clean_ones(tmp_path, encoding, newline):
    (path := tmp_path / "song.txt").write_bytes(SONG.replace("\n", newline).encode(encoding))
    assert Form.from_text(read_text(path), rhyme=True) == Form([8, 6, 0, 8], rhyme="AAA")


def test_an_editions_line_numbers_are_not_counted():
    lines = [f"sing it loud{f'  {number}' if number % 5 == 0 else ''}" for number in range(1, 16)]
    assert scan("\n".join(lines)).syllables == [3] * 15
    assert scan("I was 15\nyou were 20").syllables == [4, 4]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Feliz cumpleaños a ti", "Spanish"),
        ("je ne sais pas pourquoi", "French"),
        ("sing it loud\nwir gehen durch den grünen Wald", "Line 2.*German"),
        ("こんにちは", "Hiragana"),
        ("sing 你好", "Chinese"),
    ],
)
def test_other_languages_are_named(text, named):
    with pytest.raises(BragiError, match=named):
        scan(text)


def test_readings_name_their_source_and_can_be_overridden():
    read = scan("fire walketh 12 snorfs", lexicon={"fire": 1})
    assert read.to_frame().source.tolist() == ["override", "inflection", "number", "guess"]
    assert (read.syllables, read.guesses) == ([5], ["snorfs"])
    assert Form([6]).check("a big ox", Lexicon(cost=len)).ok


@pytest.mark.parametrize(
    ("meter", "text"),
    [
        ("iambic", "The garden sleeps beneath a winter sky\nAnd all the summer birds have said goodbye"),
        ("trochaic", "Rivers running through the valley\nChildren playing in the alley"),
        (
            "anapestic",
            "And the wind in the trees was a song in the night\nAs we rode to the town by the edge of the light",
        ),
        ("dactylic", "Over the mountain and under the waterfall\nMerrily singing we came to the carnival"),
    ],
)
def test_meters(meter, text):
    assert scan(text).meter == meter


def test_rhymes_cross_stanzas_and_have_kinds():
    read = scan("the night\nwe keep rolling\nmy time\n\nthe light\nwe go strolling\n\nmy time\nyour line")
    assert read.rhyme == list("ABCABCC")
    assert read.rhyme_kinds[3:] == ["perfect masculine", "perfect feminine", "refrain", "slant masculine"]
    assert "night" not in rhymes("night") and "delight" in rhymes("night", stress="01")


def test_text_stays_text_in_html():
    page = scan("<script>alert(1)</script> costs $x$")._repr_html_()
    assert "<script>" not in page and page.count("<span>$</span>") == 2


def test_the_parser_does_not_load_torch():
    script = "import sys, bragi, bragi.verse_parsers; bragi.Form.from_text('a snorf'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(
    "budget", [[], [0], [-1], [2.5], [65], [1] * 501, [0, 3], "66", [[1, 2]], [True], 6, [float("nan")]]
)
def test_bad_budgets_are_refused(budget):
    with pytest.raises(BragiError, match="budget|at most 500"):
        Form(budget)


@pytest.mark.parametrize("name", NAMED_FORMS)
def test_control_codes_parse_back(name):
    form = Form.named(name)
    assert parse_control_code(control_code(form.syllables, form.rhyme)) == Form(form.syllables, rhyme=form.rhyme)


PIECES = [
    *"\n\n  '-.,:()[]<>$£%&#/0159’é\r\t\0\ud800٣²Ⅷ",
    "the",
    "Chorus",
    "x2",
    "Am",
    "st",
    "s",
    "in'",
    "ooo",
    "US",
    "day",
    "ed",
]
fuzz = st.lists(st.sampled_from(PIECES), max_size=25).map("".join) | st.text(max_size=30)


@given(fuzz, st.booleans())
def test_any_text_scans_or_is_refused(text, elide):
    try:
        read = scan(text, elide)
        form = Form.from_text(text, stress=True, refrains=True)
    except BragiError:
        return
    assert [len(pattern) for pattern in read.stress] == read.syllables and len(read.rhyme) == len(read.lines)
    assert form.check(text).ok and read._repr_html_()


@given(
    st.lists(
        st.sampled_from(["<SYLLABLES: 7>", "<SYLLABLES: 99>", "<RHYME: A>", "<RHYME: ->", "\n"]) | fuzz, max_size=8
    )
)
def test_any_control_code_parses_or_is_refused(parts):
    try:
        form = parse_control_code("<PREF>" + "".join(parts) + "</PREF>")
    except BragiError:
        return
    assert parse_control_code(control_code(form.syllables, form.rhyme)) == form


junk = st.recursive(
    st.none() | st.integers(-1, 4) | st.floats() | st.text("01xA-", max_size=3), lambda each: st.lists(each, max_size=3)
)


@given(st.lists(st.integers(0, 3), max_size=3) | junk, junk, junk, st.dictionaries(st.integers(0, 3), junk) | junk)
def test_any_form_is_made_or_refused(syllables, stress, rhyme, refrains):
    try:
        form = Form(syllables, stress, rhyme, refrains)
    except BragiError:
        return
    assert Form(**form.to_dict()) == form


def test_a_form_cannot_be_changed():
    form = Form([2, 0, 2], ["01", "01"], "AA", {2: 1}, slant=True)
    before = repr(form), hash(form)
    for part in (form.syllables, form.counts, form.stress, form.rhyme, form.refrains, form.to_dict()["syllables"]):
        part.clear()
    for owner, name in [(form, "slant"), (form, "syllables"), (form.lines[0], "count")]:
        with pytest.raises(AttributeError):
            setattr(owner, name, 9)
    assert (repr(form), hash(form)) == before and form.syllables == [2, 0, 2]
    assert pickle.loads(pickle.dumps(form)) == copy.deepcopy(form) == form
