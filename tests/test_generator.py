"""Calling the generator: every decoding mode gives exact poems, and bad input gets a clear error.

BRAGI_ROUNDS repeats the matrix with other forms and seeds.
"""

import os
import random

import pytest
import torch
from conftest import tiny_llama
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from bragi import BragiError, Form, Lexicon, MetricGenerator, scan
from bragi.verse_parsers import PoesyParsedVerseHandler

BIRTHDAY = "Happy birthday to you,\nHappy birthday to you,\nHappy birthday dear Marvin,\nHappy birthday to you"
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 1.2, "num_return_sequences": 6},
    "bans": {
        "do_sample": True,
        "no_repeat_ngram_size": 1,
        "remove_invalid_values": True,
        "temperature": 0.5,
        "min_new_tokens": 60,
        "num_return_sequences": 4,
    },
    "beams": {"num_beams": 4, "num_return_sequences": 3},
    "beam sampling": {"num_beams": 3, "do_sample": True, "num_return_sequences": 2},
    "assisted": {"assistant_model": True},
    "assisted sampling": {"assistant_model": True, "do_sample": True},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
    "batch": {"do_sample": True, "num_return_sequences": 2},
    "batch of beams": {"num_beams": 2},
}
PROMPTS = ["A song of the sea, the sea, the sea:\n", "", "Write about Zoë's 21st birthday. "]


def random_form(draw):
    counts = [draw.randint(1, 7) for _ in range(draw.randint(1, 3))]
    plain = Form([*counts, 0, draw.randint(1, 5)] if draw.random() < 0.3 else counts)
    return draw.choice([plain, plain, Form([4, 4], ["0101"] * 2, "AA"), Form([3, 2, 3], rhyme="A-A", refrains={3: 1})])


@pytest.mark.parametrize("round", range(int(os.environ.get("BRAGI_ROUNDS", 1))))
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["gpt2", "smol", "llama", "merging"])
def test_every_mode_is_exact(request, name, mode, round):
    g, draw, options = request.getfixturevalue(name), random.Random(f"{name}{mode}{round}"), dict(MODES[mode])
    if "assistant_model" in options:
        options["assistant_model"] = tiny_llama(g.tokenizer, 1).eval()
        options["assistant_model"].resize_token_embeddings(g.model.config.vocab_size)
    prompts = PROMPTS if "batch" in mode else [draw.choice(PROMPTS)]
    forms, each = [random_form(draw) for _ in prompts], options.get("num_return_sequences", 1)
    torch.manual_seed(round)
    poems = g(prompts, form=forms, new_line_token=draw.choice(["\n", "\n", "||"]), trace=True, **options)
    assert len(poems) == len(prompts) * each
    for row, poem in enumerate(poems):
        assert g.calculate_syllable_budget(poem.text, pt=False) == forms[row // each].syllables
        assert forms[row // each].check(poem.text).ok and poem.trace.text == poem.text


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_birthday_call(request, name):
    g = request.getfixturevalue(name)
    options = {
        "prompt": "This is a song about dogs:\n", "text_init": BIRTHDAY, "free_tokens": ["||", "?", ".", ","],
        "new_line_token": "||", "bad_words_ids": [[876]], "num_return_sequences": 1, "no_repeat_ngram_size": 2,
        "remove_invalid_values": True, "do_sample": True, "top_k": 25, "temperature": 0.7, "max_length": 100,
    }  # fmt: skip
    torch.manual_seed(2)
    text, ids = g(**options), g.generate(**options)
    assert isinstance(text, str) and "|" not in text and "||" in g.tokenizer.decode(ids[0])
    for result in (text, ids[0]):
        assert torch.equal(g.calculate_syllable_budget(result), torch.tensor([6.0, 6, 7, 6]))


def test_budgets_may_be_tensors(llama):
    assert [scan(text).syllables for text in llama(["a", "b"], syllable_budget=torch.tensor([[2.0, 3], [4, 1]]))] == [
        [2, 3],
        [4, 1],
    ]
    assert scan(llama(syllable_budget=llama.calculate_syllable_budget("la la\n\nla"))).syllables == [2, 1]


def test_a_special_token_can_separate_lines(merging):
    assert scan(merging("so", syllable_budget=[2, 0, 2], new_line_token="<nl>")).syllables == [2, 2]


def test_merged_marks_and_newlines_are_used(merging):
    (token,) = merging.tokenizer.encode(",\n")
    assert token in merging.generate("so", syllable_budget=[2, 2], sequence_bias=[[[token], 100.0]])[0]


def test_a_cost_function_counts_letters(llama):
    g = MetricGenerator(llama.model, llama.tokenizer, lexicon=Lexicon(cost=len))
    text = g("so", syllable_budget=[12, 7], free_tokens=[], do_sample=True)
    assert [len(line.replace(" ", "")) for line in text.split("\n")] == [12, 7]


def test_a_handler_replaces_the_parser(llama):
    handler = type("Handler", (), {"describe": lambda self, text: ([len(text)], ["-"])})()
    g = MetricGenerator(llama.model, llama.tokenizer, verse_handler=handler)
    assert g.calculate_syllable_budget("привет", pt=False) == [6] == scan(g("so", text_init="la las")).syllables


def test_poesy_can_read_the_template(llama):
    g = MetricGenerator(llama.model, llama.tokenizer, verse_handler=PoesyParsedVerseHandler())
    assert scan(g("so", text_init="[Verse]\nthe garden gate\n\nis green")).syllables == [4, 2]


def test_a_generation_config_is_honoured_and_unchanged(llama):
    config = GenerationConfig(num_beams=2, num_return_sequences=2)
    assert len(llama("so", syllable_budget=[30], generation_config=config)) == 2 and config.max_new_tokens is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"form": None}, "exactly one of"),
        ({"text_init": "la"}, "exactly one of"),
        ({"form": None, "text_init": " \n[Chorus]"}, "text_init has no line"),
        ({"form": None, "syllable_budget": [3, -1]}, "Entry 2 of the syllable budget"),
        ({"form": "ode"}, "No form is named"),
        ({"form": [64] * 500}, "context window"),
        ({"prompt": "la " * 3000}, "context window"),
        ({"prompt": ["a", "b", "c"], "form": [[1], [2]]}, "3 prompts and 2 forms"),
        ({"prompt": 5}, "prompt must be a string"),
        ({"words": ["garden"]}, "Line 1 cannot be filled"),
        ({"words": ["1999"]}, "words must hold single words"),
        ({"free_tokens": ["and"]}, "free_tokens"),
        ({"new_line_token": "and"}, "new_line_token"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"assistant_tokenizer": object()}, "assistant_tokenizer"),
        ({"max_length": 3}, "max_length"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(llama, monkeypatch, options, message):
    monkeypatch.setattr(llama.model, "generate", lambda **_: pytest.fail("the model ran"))
    with pytest.raises(BragiError, match=message):
        llama(**{"prompt": "so", "form": [5, 7, 5]} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 6},
        {"stop_strings": ["\n"]},
        {"max_time": 1e-9},
        {"max_new_tokens": 6, "num_beams": 2},
        {"max_new_tokens": 6, "forced_eos_token_id": 2},
    ],
)
def test_a_cut_poem_raises(llama, options):
    with pytest.raises(BragiError, match="stopped before its end"):
        llama("so", form=[9, 9, 9], **options)


def test_more_beams_than_poems_gives_no_rubbish(gpt2):
    texts = gpt2("so", form=[1], words=["sun"], free_tokens=[], num_beams=8, num_return_sequences=8)
    assert {text.lower() for text in texts} == {"sun"}


def test_wordpiece_is_refused(llama):
    tokenizer: PreTrainedTokenizerFast = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    with pytest.raises(BragiError, match="tokenizer .* is not supported"):
        MetricGenerator(llama.model, tokenizer)("so", form=[3])
