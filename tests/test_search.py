"""The search against exact answers on a toy, and what researchers plug into it."""

import inspect
import math
from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
import torch
from conftest import tiny_llama

from bragi import BragiError, Form, MetricGenerator, Poem, composing, scan
from bragi.constraint.demands import Demands
from bragi.decoding.reader import Reader
from bragi.decoding.sampling import Sampling
from bragi.decoding.taste import Taste
from bragi.logit_warpers import SyllableRestrictionWarper

TOY_FORM, TOY = Form([2, 1], rhyme="AA"), {"words": ["the", "day", "way", "go", "no"], "free_tokens": []}
PROMPT = "so"


@pytest.fixture(scope="module")
def toy(merging_tokenizer):
    """Mild weights, so that many poems share the probability."""
    return MetricGenerator(tiny_llama(merging_tokenizer, initializer_range=0.12), merging_tokenizer, "cpu")


@pytest.fixture(scope="module")
def every_poem(toy):
    """The model's probability of each toy poem, by walking the whole mask with plain passes."""
    start, end = toy.tokenizer.encode(PROMPT), toy.tokenizer.eos_token_id
    warper, found = SyllableRestrictionWarper(toy.tokenizer, TOY_FORM, len(start), **TOY), Counter()
    ids, logs = torch.tensor([start]), torch.zeros(1, dtype=torch.float64)
    while len(ids):
        with torch.no_grad():
            masked = warper(ids, toy.model(ids).logits[:, -1].log_softmax(-1))
        rows, tokens = masked.isfinite().nonzero().T
        ids, logs = torch.cat([ids[rows], tokens[:, None]], 1), logs[rows] + masked[rows, tokens]
        for row, log in zip(ids[tokens == end], logs[tokens == end]):
            found[words_of(toy.tokenizer.decode(row[len(start) : -1]))] += math.exp(log)
        ids, logs = ids[tokens != end], logs[tokens != end]
    return found


def words_of(text):
    return tuple(text.lower().split())


def likes_day(draft, word):
    return 1.5 if word == "day" and draft.words == ("the",) else 0.0


@pytest.mark.parametrize("scorers", [[], [likes_day]])
def test_plain_smc_matches_the_exact_distribution_and_z(toy, every_poem, scorers):
    exact = {words: p * math.exp(1.5 * (words[:2] == ("the", "day")) * len(scorers)) for words, p in every_poem.items()}
    z, runs, estimates, found = sum(exact.values()), 200, [], Counter()
    for seed in range(runs):
        population = toy.sample(prompt=PROMPT, form=TOY_FORM, particles=12, seed=seed, scorers=scorers, **TOY)
        estimates.append(math.exp(population.log_z) / z)
        for poem, weight in zip(population.poems, population.weights):
            found[words_of(poem.text)] += weight * estimates[-1] / runs
    error = np.std(estimates) / runs**0.5
    assert len(exact) == 20 and 0 < error < 0.08 and abs(np.mean(estimates) - 1) < 3 * error
    assert sum(abs(found[words] - p / z) for words, p in exact.items()) / 2 < 0.12


def test_a_search_wide_enough_for_every_poem_is_nearly_exact(toy, every_poem):
    population = toy.sample(prompt=PROMPT, form=TOY_FORM, particles=1024, **TOY)
    assert population.log_z == pytest.approx(math.log(sum(every_poem.values())), abs=0.05)


def test_resampling_beats_as_many_independent_drafts(llama):
    options = {"prompt": PROMPT, "form": [8, 8, 8], "effort": "low"}
    searched = [poem.score for poem in llama.compose(n=6, particles=16, **options)]
    best_of_16 = [llama.compose(n=16, particles=1, seed=seed, **options)[0].score for seed in range(6)]
    assert np.mean(searched) > np.mean(best_of_16)


def test_no_draft_is_read_twice(llama, monkeypatch):
    follow, widths = Reader.follow, []

    def watched(self, parents, children):
        follow(self, parents, children)
        assert len(self._ahead) >= len(set(self._rows)) == len({tuple(child.tokens) for child in children})
        widths.append((len(set(self._rows)), len(children)))

    monkeypatch.setattr(Reader, "follow", watched)
    llama.compose("rain", [3, 3], n=8, particles=8)
    assert any(rows < drafts for rows, drafts in widths)


def test_forced_tokens_take_no_steps_and_change_nothing(merging, monkeypatch):
    def write():
        calls = []
        keep = ["The rain is here,", None, "the night is long and cold,"]
        with merging.model.model.norm.register_forward_hook(lambda *_: calls.append(None)):
            (poem,) = merging.compose("rain", [4, 2, 6, 2], keep=keep, particles=1, temperature=0, trace=True)
        return poem, len(calls)

    poem, few = write()
    monkeypatch.setattr("bragi.decoding.reader.forced_tokens", lambda constraint, state, most: [])
    stepped, many = write()
    assert poem.score == pytest.approx(stepped.score, abs=1e-3) and few <= many - 14
    masses = [each.trace.to_frame().masked_mass.tolist() for each in (poem, stepped)]
    assert masses[0] == pytest.approx(masses[1], abs=1e-4)


def test_the_budget_runs_down_through_kept_lines_and_refrains(gpt2):
    (poem,) = gpt2.compose("rain", Form([4, 4], refrains={2: 1}), keep={1: "The rain is here"}, particles=1, trace=True)
    assert [step.budget for step in poem.trace.steps][:10] == [4, 3, 2, 1, 0] * 2


def alliteration(draft, word):
    return 12.0 if draft.words and word[0] == draft.words[-1][0] else 0.0


@pytest.mark.parametrize("name", ["llama", "merging"])
def test_a_scorer_sees_the_draft_and_its_nats_are_in_the_trace(request, name):
    g, asked = request.getfixturevalue(name), set()

    def watching(draft, word):
        asked.add((draft.lines, draft.words, draft.left, word))
        return len(word) / 10

    (poem,) = g.compose("rain", [6, 0, 5], scorers=[watching], particles=3, trace=True)
    lines = scan(poem.text).lines
    for number, (line, left) in enumerate(zip(lines, (6, 5))):
        for place, word in enumerate(line.words):
            assert (tuple(poem.lines[:number]), line.keys[:place], left, word.key) in asked
            left -= word.reading.syllables
    given = sum(step.scores.get("watching", 0) for step in poem.trace.steps)
    assert given == pytest.approx(sum(len(key) for line in lines for key in line.keys) / 10)
    assert poem.settings["scorers"] == ["watching"] and Poem.from_json(poem.to_json()) == poem


def test_a_scorer_steers_the_search(smol):
    def pairs(**options):
        keys = scan(smol.compose("the sea", [8], particles=4, **options)[0].text).lines[0].keys
        return sum(a[0] == b[0] for a, b in zip(keys, keys[1:]))

    assert pairs(scorers=[alliteration]) >= pairs() + 2


def test_a_veto_holds(merging):
    def no_e(draft, word):
        return -math.inf if "e" in word else 0

    assert not any("e" in poem.text.lower() for poem in merging.compose("rain", [5, 5], n=6, scorers=[no_e]))

    def late_letters(draft, word):  # a veto that ends many a search, at its last word
        return -math.inf if draft.left == 1 and word[0] < "q" else 0

    poems = merging.compose("sea", Form([4, 4], rhyme="AA"), 10, scorers=[late_letters], effort="low", particles=4)
    assert len(poems) == 10
    with pytest.raises(BragiError, match="vetoed by a scorer .'never'"):
        merging.compose("rain", [3], scorers={"never": lambda draft, word: -math.inf})


@pytest.mark.parametrize(
    ("answer", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: math.nan, "returned nan"), (lambda: None, "returned None")],
)
def test_a_faulty_scorer_is_named(merging, answer, message):
    def mine(draft, word):
        return answer()

    with pytest.raises(BragiError, match=f"'mine' {message}"):
        merging.compose("rain", [3], scorers=[mine])


def test_hard_demands_keep_the_search_and_are_recorded(merging):
    def short(word):
        return len(word) < 6

    (poem,) = merging.compose("rain", "common metre", acrostic="rose", words=short, effort="low", trace=True)
    assert [line[0].lower() for line in poem.lines] == list("rose") and poem.trace.generations
    assert all(short(key) for line in scan(poem.text).lines for key in line.keys)
    assert (poem.settings["acrostic"], poem.settings["words"]) == ("rose", "<function short>")
    with pytest.raises(BragiError, match="pass it again"):
        merging.compose("rain", poem.form, **poem.settings)
    with pytest.raises(BragiError, match="pass the functions again"):
        merging.compose("rain", [3], scorers=["alliteration"])


def test_going_back_mends_the_weak_line_and_the_trace_stays_true(llama, monkeypatch):
    monkeypatch.setattr("bragi.decoding.sense.EVIDENCE", {"critic": 1, "last word": 0, "stop": 0, "constant": 0})

    def write(judge):
        monkeypatch.setattr(composing, "default_critic", lambda device: judge)
        texts = []
        options = {"particles": 4, "trace": True, "on_step": lambda status: texts.append(status.best().text)}
        return llama.compose(prompt=PROMPT, form=Form([4] * 4, rhyme="AABB"), **options)[0], texts

    def dislikes_the_first_ending(lines):  # too mildly to turn the search, which a wider margin would do by itself
        return np.array([content + (-1e-4 if line == first.lines[3][:-1] else 1e-4) for _, line in lines])

    content = composing.effort_named("normal", True).patience.content
    first, straight = write(lambda lines: np.full(len(lines), content + 1e-4))
    poem, texts = write(dislikes_the_first_ending)
    assert poem.lines[:2] == first.lines[:2] and poem.lines[2:] != first.lines[2:]
    assert first.text in texts and texts[-1] == poem.text == poem.trace.text and len(texts) > len(straight)

    generations, start = poem.trace.generations, llama.tokenizer.encode(PROMPT)
    assert all(after.parents[after.chosen] == before.chosen for before, after in zip(generations, generations[1:]))
    ids = torch.tensor([start + [step.token_id for step in poem.trace.steps]], device=llama.device)
    wanted = llama.model(ids).logits[0, len(start) - 1 : -1].softmax(-1).amax(-1).tolist()
    assert [step.wanted[0].probability for step in poem.trace.steps] == pytest.approx(wanted, abs=1e-4)


def test_effort_sets_the_width_and_particles_win(llama):
    def width(**options):
        return llama.compose("rain", Form([1, 1], rhyme="AA"), **options)[0].settings["particles"]

    assert width(effort="low") < width() < width(effort="high") and width(effort="high", particles=3) == 3
    assert width(batch_size=20) == 20


def test_compose_names_every_option():
    options = {each.name for kind in (Demands, Sampling, Taste) for each in fields(kind)}
    assert options <= inspect.signature(MetricGenerator.compose).parameters.keys()


def test_a_call_leaves_no_state(merging):
    before = dict(vars(merging))
    barred, plain = (
        merging.generate("so", form=[3, 0, 2], keep=["salt & rain"], new_line_token=mark)[0] for mark in ("||", "\n")
    )
    assert vars(merging) == before
    assert [merging.calculate_syllable_budget(ids, pt=False) for ids in (barred, plain)] == [[3, 0, 2]] * 2


def test_a_huge_batch_size_is_held_to_memory(llama, monkeypatch):
    monkeypatch.setattr("bragi.engines.protocol.memory_to_use", lambda device: 300_000)
    widths, follow = [], Reader.follow
    monkeypatch.setattr(Reader, "follow", lambda self, rows, live: widths.append(len(live)) or follow(self, rows, live))
    assert len(llama.compose("rain", [3], n=40, particles=1, batch_size=10**9)) == 40 and 1 < max(widths) < 20


def test_overriding_a_processor_is_said_aloud(llama, recwarn):
    llama("so", form=[3], num_beams=3)
    assert not [each for each in recwarn if "overrode" in str(each.message)]
    with pytest.warns(UserWarning, match="In line 1, .* the form overrode it"):
        llama("so", form=[3], logits_processor=[lambda ids, scores: scores - torch.inf])


def test_the_plain_warper_does_not_turn_the_into_thefts(smol):
    written, (the, moon) = smol.tokenizer.encode("For"), smol.tokenizer.encode(" the moon")
    for count, fined in [(2, True), (3, False)]:
        warper = SyllableRestrictionWarper(smol.tokenizer, [count], 0)
        scores = warper(torch.tensor([written]), torch.zeros(1, len(smol.tokenizer)))[0]
        assert scores[moon] == 0 and scores[the].isfinite() and (scores[the] < -5) == fined
