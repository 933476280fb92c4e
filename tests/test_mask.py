"""The mask against a brute-force oracle, and against hostile logits."""

import re
from functools import cache
from itertools import product
from random import Random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bragi import BragiError, Form, Lexicon, rhymes, scan
from bragi.constraint.automaton import Constraint, forced_tokens, masks
from bragi.constraint.demands import Demands
from bragi.constraint.reasons import ban_reason
from bragi.constraint.table import kind, plain_entry
from bragi.logit_warpers import SyllableRestrictionWarper
from bragi.verse.form import NAMED_FORMS
from bragi.verse.lexicon import DEFAULT_LEXICON
from bragi.verse.text import verse_lines
from bragi.verse.vocabulary import DANGLING, writing_words

TOY = ["the", "moon", "moonlit", "don't", "banana"]


@cache
def toy_lines(count):
    """Every line of `count` syllables in the toy words, by trying them all and asking the parser."""
    spellings = [spelling for word in TOY for spelling in (word, word.capitalize())]
    lines = []
    for words in (words for size in range(1, count + 1) for words in product(spellings, repeat=size)):
        if scan(" ".join(words)).syllables == [count] and words[-1].lower() != "the":
            for marks in product(["", "."], repeat=len(words) - 1):
                lines.append(" ".join(word + mark for word, mark in zip(words, [*marks, ""])))
    return [lead + line for line in lines for lead in ("", " ")]


def oracle(tokenizer, budget, written):
    """The tokens that can follow `written` in some poem, as the tokenizer writes it."""
    text = tokenizer.decode(written)
    place = text.count("\n")
    start = next(
        length for length in range(len(written) + 1) if tokenizer.decode(written[:length]).count("\n") == place
    )
    ends = [".<|endoftext|>"] if place == len(budget) - 1 else ["\n", ".\n"]
    sofar = written[start:]
    return {
        line[len(sofar)] for line in spelled_lines(tokenizer, budget[place], tuple(ends)) if line[: len(sofar)] == sofar
    }


@cache
def spelled_lines(tokenizer, count, ends):
    return tokenizer([line + end for line in toy_lines(count) for end in ends]).input_ids


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.randoms(use_true_random=False))
@settings(max_examples=40)
def test_the_mask_equals_the_oracle(gpt2_tokenizer, budget, random):
    warper = SyllableRestrictionWarper(gpt2_tokenizer, budget, 0, words=TOY, free_tokens=["."])
    written = []
    while gpt2_tokenizer.eos_token_id not in written:
        scores = warper(torch.tensor([written], dtype=torch.long), torch.zeros(1, len(gpt2_tokenizer)))
        allowed = scores[0].isfinite().nonzero()[:, 0].tolist()
        assert set(allowed) == oracle(gpt2_tokenizer, budget, written)
        written.append(random.choice(allowed))


def hostile_poems(tokenizer, form, seed, rows=4, **options):
    """Decode under logits that are random, huge, banned or NaN, and return the texts."""
    warper, random = SyllableRestrictionWarper(tokenizer, form, 0, **options), torch.Generator().manual_seed(seed)
    ids, width, end = torch.zeros(rows, 0, dtype=torch.long), len(tokenizer) + 5, tokenizer.eos_token_id
    taste = torch.randn(rows, width, generator=random) * 3
    while not (ids == end).any(1).all():
        assert ids.shape[1] < warper.max_new_tokens
        scores = taste + torch.randn(rows, width, generator=random)
        for value, share in [(-torch.inf, 0.5), (torch.finfo().min, 0.3), (torch.nan, 0.01), (torch.inf, 0.001)]:
            scores[0][torch.rand(width, generator=random) < share] = value
        scores[1] = -torch.inf if ids.shape[1] % 3 == 0 else scores[1]
        before = scores.clone()
        masked = warper(ids, scores)
        torch.testing.assert_close(scores, before, equal_nan=True)
        ids = torch.cat([ids, torch.multinomial((masked / 0.5).softmax(-1), 1, generator=random)], 1)
    texts = [tokenizer.decode(row[: row.index(end)], clean_up_tokenization_spaces=False) for row in ids.tolist()]
    return [text.strip() for text in texts]


@st.composite
def forms(draw):
    counts = draw(st.lists(st.integers(1, 9), min_size=1, max_size=5))
    stress = draw(st.none() | st.tuples(*(st.text("01x", min_size=count, max_size=count) for count in counts)))
    rhyme = draw(st.none() | st.text("AB-", min_size=len(counts), max_size=len(counts)))
    budget = [entry for count in counts for entry in ([0, count] if draw(st.booleans()) else [count])]
    return Form(budget[budget[0] == 0 :], stress, rhyme, slant=draw(st.booleans()))


@pytest.mark.parametrize("name", ["sentencepiece_tokenizer", "merging_tokenizer"])
@given(
    form=forms(), seed=st.integers(0, 2**31), require=st.lists(st.sampled_from(["Marvin", "sky", "Zoë"]), max_size=2)
)
@settings(max_examples=50)
def test_hostile_logits_always_finish_exactly(request, name, form, seed, require):
    try:
        texts = hostile_poems(request.getfixturevalue(name), form, seed, require=require)
    except BragiError as error:
        assume("cannot be filled" not in str(error) and "has room" not in str(error))
        raise
    for text in texts:
        assert form.check(text).ok, text
        assert text[-1] in ".!?" and all(word.lower() in text.lower() for word in require)
        assert not {line.words[-1].key for line in scan(text).lines} & DANGLING


@pytest.mark.parametrize("name", NAMED_FORMS)
@given(seed=st.integers(0, 2**31), slant=st.booleans())
@settings(max_examples=3)
def test_named_forms_survive_hostile_logits(merging_tokenizer, name, seed, slant):
    form = Form.named(name, slant)
    for text in hostile_poems(merging_tokenizer, form, seed):
        assert form.check(text).ok, text


@given(
    st.sets(
        st.sampled_from("a the cat hat sat night knight light delight ago slow garden pardon chorus final".split()),
        min_size=2,
    ),
    forms(),
)
def test_a_tiny_vocabulary_is_refused_or_has_no_dead_end(merging_tokenizer, words, form):
    try:
        texts = hostile_poems(merging_tokenizer, form, 0, words=sorted(words))
    except BragiError as error:
        assert re.match(r"Line \d cannot be filled", str(error))
        return
    for text in texts:
        assert form.check(text).ok and set(re.findall(r"\w+", text.lower())) <= words, text


def can_write(tokenizer, text, form, **options):
    warper = SyllableRestrictionWarper(tokenizer, form, 0, **options)
    ids = torch.tensor([[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]])
    scores = torch.zeros(1, len(tokenizer))
    return all(warper(ids[:, :place], scores)[0, ids[0, place]].isfinite() for place in range(ids.shape[1]))


@pytest.mark.parametrize("name", ["gpt2_tokenizer", "sentencepiece_tokenizer", "merging_tokenizer"])
@pytest.mark.parametrize(
    ("text", "budget", "options", "allowed"),
    [
        ("I don't know,\nthe dog's moonlit bowl.\n\nWe wait!", [3, 5, 0, 2], {}, True),
        ("sing ing.", [2], {}, False),
        ("sing hmm.", [2], {}, False),
        ("it is US.", [3], {}, False),
        ("Chorus\nsing.", [2, 1], {}, False),
        ("Title: rain\nsing.", [3, 1], {}, False),
        ("Final chorus\nsing.", [4, 1], {}, False),
        ("I love the\nsea.", [3, 1], {}, False),
        ("I love the\nsea.", [3, 1], {"allow_dangling": True}, True),
        ("the sea", [2], {}, False),
        ("the sea", [2], {"end_sentence": False}, True),
        ("the sea", [2], {"free_tokens": [","]}, True),
        ("the sea!", [2], {"free_tokens": ["."]}, False),
        ("dear Snorfle.", [3], {}, False),
        ("dear Snorfle.", [3], {"context": "A song for Snorfle"}, True),
        ("Moonlit sea.", [3], {"forbid": ["moonlit"]}, False),
        ("the fire.", [2], {"lexicon": {"fire": 1}}, True),
        ("big dog.", [6], {"lexicon": Lexicon(cost=len)}, True),
        ("zib zob.", [3], {"lexicon": Lexicon(dictionary={"zib": 1, "zob": 2})}, True),
    ],
)
def test_what_can_be_written(request, name, text, budget, options, allowed):
    assert can_write(request.getfixturevalue(name), text, budget, **options) == allowed


def test_the_largest_form_is_accepted(merging_tokenizer):
    form = Form([64] * 500, stress=["01" * 32] * 500, rhyme=[f"A{line // 2}" for line in range(500)])
    warper = SyllableRestrictionWarper(merging_tokenizer, form, 0)
    assert warper(torch.zeros(1, 0, dtype=torch.long), torch.zeros(1, len(merging_tokenizer))).isfinite().any()


@pytest.mark.parametrize("line", ["{}?", "{}: so", "{} two"])
def test_every_word_that_may_start_a_line_is_read_back(line):
    entries = [plain_entry(word, DEFAULT_LEXICON) for word in writing_words(DEFAULT_LEXICON)]
    starters = [entry for entry in entries if not kind(entry, DEFAULT_LEXICON, False).earliest]
    texts = [line.format(spelling) for entry in starters for spelling in entry.spellings]
    assert len(texts) > 50_000 and [text for text in texts if [each.text for each in verse_lines(text)] != [text]] == []


def walk(constraint, random):
    """A poem of random allowed tokens, and the states on the way."""
    states = [constraint.start]
    while not states[-1].done:
        allowed = masks([constraint], states[-1:], len(constraint.index.speller.pieces))[0].nonzero()[0].tolist()
        forced = forced_tokens(constraint, states[-1], 1)
        assert forced == (allowed if len(allowed) == 1 and allowed != constraint.end_tokens else [])
        states.append(constraint.after(states[-1], random.choice(allowed)))
    return constraint.text(states[-1]), states


def constrain(tokenizer, form, context="", **demands):
    return Constraint(tokenizer, form, [tokenizer.eos_token_id], Demands(**demands), context=context)


def no_e(word):
    return "e" not in word


@pytest.mark.parametrize(
    ("form", "demands"),
    [
        (Form.named("limerick"), {"acrostic": "Qu izz", "require": ["zoo", "London"], "words": no_e}),
        (Form.named("triolet"), {"acrostic": "tantotta", "keep": {2: "And all along a winding road"}}),
        (Form([1, 1, 1, 2], rhyme="AAAA"), {"acrostic": "rose"}),
        (Form([3, 3]), {"acrostic": "ox", "end_words": {2: "sea"}, "forbid": ["old"]}),
    ],
)
def test_acrostics_and_word_tests_have_no_dead_end(merging_tokenizer, form, demands):
    constraint = constrain(merging_tokenizer, form, context="Xavier", **demands)
    for seed in range(8):
        text, _ = walk(constraint, Random(seed))
        assert form.check(text).ok and not constraint.demands.faults(text, form), text
        assert "".join(line[0] for line in text.lower().splitlines()) == demands["acrostic"].lower().replace(" ", "")
        assert "words" not in demands or "e" not in text.lower()


@pytest.mark.parametrize(
    ("demands", "message"),
    [
        ({"acrostic": "abc"}, "3 letters and the form has 2 lines"),
        ({"acrostic": "a7"}, "Line 2 cannot be filled.*start with '7'"),
        ({"acrostic": "ae", "words": no_e}, "Line 2 cannot be filled.*start with 'e'"),
        ({"acrostic": "ab", "keep": {2: "the sea"}}, "Line 2 cannot be kept.*'b'"),
        ({"words": no_e, "keep": {2: "a sea"}}, "Line 2 cannot be kept.*rejects 'sea'"),
        ({"words": no_e, "require": ["sea"]}, "'sea' is in require.*rejects"),
        ({"words": no_e, "end_words": {1: "sea"}}, "'sea' is in end_words.*rejects"),
        ({"words": lambda word: False}, "Line 1 cannot be filled"),
        ({"words": int}, "function int failed on 'the'"),
        ({"acrostic": 7}, "must be a string"),
    ],
)
def test_impossible_demands_are_refused(merging_tokenizer, demands, message):
    with pytest.raises(BragiError, match=message):
        constrain(merging_tokenizer, Form([2, 2]), **demands)


@pytest.mark.parametrize(
    ("kept", "left"),
    [("I love the sea", [4, 3, 2, 1, 0]), ("“Don’t go,” my love (x2)", [4, 3, 2, 1, 0]), ("Zoë’s 21st", None)],
)
def test_a_fixed_line_is_spent_word_by_word(gpt2_tokenizer, kept, left):
    left = left or [5, 3, 0]
    constraint = constrain(gpt2_tokenizer, Form([left[0]] * 2, refrains={2: 1}), keep={1: kept})
    _, states = walk(constraint, Random(0))
    for line in (0, 1):
        budgets = [left[0] - constraint.spent(state) for state in states if state.line == line]
        assert list(dict.fromkeys(budgets)) == left


def every_poem(constraint):
    """The words of every poem that the mask can write, found by following each allowed word. No path may stop short."""
    poems, waiting = set(), [constraint.start]
    pieces = constraint.index.speller.pieces
    while waiting:
        state = waiting.pop()
        if state.done:
            poems.add(constraint.text(state).lower())
            continue
        allowed = masks([constraint], [state], len(pieces))[0].nonzero()[0].tolist()
        assert allowed, constraint.text(state)
        fresh = not state.place and not state.node  # one spelling of each word is enough
        plain = [t for t in allowed if pieces[t] == pieces[t].lower() and not (fresh and pieces[t][:1] == b" ")]
        waiting += [constraint.after(state, token) for token in plain]
    return poems


SMALL = ["the", "light", "delight", "love", "move", "record"]


@pytest.mark.parametrize(
    ("form", "demands"),
    [
        (Form([3], ["010"]), {}),
        (Form([2, 2], ["01", "x1"], "AA"), {}),
        (Form([2, 1], rhyme="AA", slant=True), {}),
        (Form([1, 2], rhyme="AA", slant=True), {"end_words": {2: "move"}}),
        (Form([4], ["0101"]), {"require": ["record", "love"]}),
        (Form([2, 2], rhyme="AA"), {"acrostic": "td"}),
        (Form([2, 3, 2], ["01", "x01", "01"], "AAA", {3: 1}, True), {"acrostic": "LML", "forbid": ["the"]}),
        (Form([2, 2], ["10", "01"]), {"words": lambda word: word in SMALL and "i" not in word, "acrostic": "rr"}),
    ],
)
def test_the_mask_writes_exactly_the_poems_that_pass_the_checks(gpt2_tokenizer, form, demands):
    constraint = constrain(gpt2_tokenizer, form, **{"words": SMALL, "free_tokens": []} | demands)
    lines = {
        count: [
            " ".join(words)
            for size in range(1, count + 1)
            for words in product(SMALL, repeat=size)
            if scan(" ".join(words)).syllables == [count]
        ]
        for count in set(form.counts)
    }
    written = [line for line in form.lines if not line.repeats]
    choices = product(*(lines[line.count] for line in written))
    texts = ["\n".join(each[(line.repeats or n) - 1] for n, line in enumerate(form.lines, 1)) for each in choices]
    passing = {text for text in texts if form.check(text) and not constraint.demands.faults(text, form)}
    assert passing and every_poem(constraint) == passing


@pytest.mark.parametrize("slant", [False, True])
@pytest.mark.parametrize("pair", ["light delight", "love move", "time line", "sea eternity", "day night", "sky sky"])
def test_the_checker_the_mask_and_rhymes_agree(merging_tokenizer, pair, slant):
    (first, second), form = (
        pair.split(),
        Form([scan(word).syllables[0] for word in pair.split()], None, "AA", {}, slant),
    )
    expected = pair == "light delight" or (slant and pair not in ("day night", "sky sky"))
    assert form.check(f"{first}\n{second}").ok == (second in rhymes(first, slant=slant)) == expected
    assert can_write(merging_tokenizer, f"{first}\n{second}.", form) == expected


@pytest.mark.parametrize("lines", ["Give me all of your love\n", "Go\nNo\n", "Keep rolling\nWe keep on strolling\n"])
def test_a_song_of_one_long_chorus_can_be_written(merging_tokenizer, lines):
    form = Form.from_text(lines * 40, stress=True, rhyme=True)
    assert form.check(walk(constrain(merging_tokenizer, form), Random(0))[0]).ok


@pytest.mark.parametrize(
    "keep",
    [{1: "1 Love", 4: "2 Hearts", 7: "3 Words"}, {1: "Take 5", 6: "Take 10", 11: "Take 15"}, {2: "Chorus: go home"}],
)
def test_kept_lines_that_read_differently_together_are_refused(merging_tokenizer, keep):
    with pytest.raises(BragiError, match=r"Line \d+ cannot be kept: beside the other lines"):
        constrain(merging_tokenizer, Form([2] * 10 + [3]), keep=keep)


@pytest.mark.parametrize("kept", ["Key!", "Em!", "Take 5."])
def test_a_refrain_reads_as_the_kept_line_does(merging_tokenizer, kept):
    form = Form([scan(kept).syllables[0]] * 12, refrains=dict.fromkeys(range(2, 13), 1))
    assert form.check(walk(constrain(merging_tokenizer, form, keep={1: kept}), Random(0))[0]).ok


def test_every_ban_has_a_reason(merging_tokenizer):
    constraint = constrain(merging_tokenizer, Form([3, 3], ["x01"] * 2, "AA"), acrostic="ab", require=["sky"])
    found = set()
    for state in walk(constraint, Random(1))[1][:-1]:
        for token, allowed in list(enumerate(masks([constraint], [state], len(merging_tokenizer))[0]))[::5]:
            found.add(reason := ban_reason(constraint, state, token))
            assert bool(reason) != allowed
    assert {"acrostic", "rhyme", "stress", "too long"} <= found
