"""The critic, alone and in the search."""

import numpy as np
import pytest

from bragi import BragiError, Form, Poem, composing
from bragi.critic import default_critic

BEFORE = "The postman rides his bike through town,"
PAIRS = [
    ("He waves at everyone he meets.", "He waves at everyone he streets."),
    ("And brings the news to every door.", "And brings the news to very more."),
    ("His bag is full of cards and bills.", "His bag is full of cards and fills."),
    ("He stops to pat the baker's cat.", "He stops to pat the baker's that."),
]


def test_it_tells_a_forced_word_from_a_sound_one():
    sound, broken = (default_critic()([(BEFORE, line) for line in side]) for side in zip(*PAIRS))
    assert (sound > broken + 0.2).all() and sound.mean() > 0.7 and broken.max() < 0.5


def test_a_line_is_judged_alike_in_any_batch_and_with_any_mark():
    critic, line = default_critic(), PAIRS[0][0]
    others = [("", "Rain"), ("<s>", "so </s> <pad> " * 400), ("", "?")]
    together = critic([*others, (BEFORE, line[:-1] + "!")])
    assert np.isfinite(together).all() and together[-1] == pytest.approx(critic([(BEFORE, line)])[0], abs=1e-4)


def test_a_poem_names_its_weakest_lines():
    text = f"{BEFORE}\n{PAIRS[0][0]}\n\n{PAIRS[3][1]}"
    poem = Poem(text, Form([8, 8, 0, 8]))
    assert poem.weakest == [3] and len(poem.line_scores) == 3


@pytest.mark.real_critic
def test_the_critic_raises_the_sense_of_another_models_poems(gpt2):
    def sense(effort):
        poems = gpt2.compose("a farm", Form([6, 6], rhyme="AA"), n=3, particles=4, effort=effort)
        return np.mean([min(poem.line_scores) for poem in poems])

    assert sense("normal") > sense("low")


def test_without_the_critic_a_poem_is_still_written_and_says_how(llama, monkeypatch):
    def offline(device):
        raise BragiError("No network.")

    monkeypatch.setattr(composing, "default_critic", offline)
    with pytest.warns(UserWarning, match="No network. Writing without it"):
        (poem,) = llama.compose("rain", Form([2, 2], rhyme="AA"))
    assert "sense" not in poem.settings["preferences"]
    assert llama.compose("rain", poem.form, seed=poem.seed, **poem.settings)[0].text == poem.text
