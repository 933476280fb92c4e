"""Prompts under the kinds of chat template that models ship. The templates are small imitations."""

from datetime import datetime

import pytest
from transformers import AutoTokenizer

from bragi import Form
from bragi.constraint.demands import Demands
from bragi.prompts import topic_prompt, trained_prompt

HAIKU = Form.named("haiku")


def template(opening, before_answer="", before_last_answer=None, header=""):
    last = before_answer if before_last_answer is None else before_last_answer
    return (
        header + "{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}"
        "{{ " + repr(last) + " if loop.last else " + repr(before_answer) + " }}{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{{ " + repr(opening) + " }}{% endif %}"
    )  # fmt: skip


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.add_tokens(["</think>", "[INST]", "<｜User｜>", "moonbow", "   "])
    return tokenizer


def prompt(tokenizer, chat_template, topic="rain", device=None, **demands):
    tokenizer.chat_template = chat_template
    return topic_prompt(tokenizer, topic, HAIKU, Demands(**demands), device)


@pytest.mark.parametrize(
    "chat_template, ending",
    [
        (template("\n", "\n"), "\n"),
        (template("", " "), ""),
        (template("<think>\n"), "<think>\n\n</think>\n\n"),
        (template("\n<think>", "\n"), "\n<think>\n\n</think>\n\n"),
        (template("\n<think>\n", "\n", "\n<think>\n\n</think>\n\n"), "\n<think>\n\n</think>\n\n"),
        (template("\n<think></think>\n", "\n"), "\n<think></think>\n"),
        (template("<thought>\n"), "<thought>\n\n</thought>\n\n"),
        (template("[THINK]"), "[THINK]\n\n[/THINK]\n\n"),
        (template("", "<|channel|>final<|message|>"), "<|channel|>final<|message|>"),
    ],
    ids="plain space r1 olmo qwen-thinking closed exaone brackets gpt-oss".split(),
)
def test_the_prompt_stops_where_the_answer_begins(tokenizer, chat_template, ending):
    assert prompt(tokenizer, chat_template).endswith(f"about rain.<|end|><|start|>assistant{ending}")


@pytest.mark.parametrize(
    "header",
    [
        "{% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y') %}{% endif %}{{ day }}",
        "{% macro system() %}{{ 'Date: ' + strftime_now('%Y-%m-%d') }}{% endmacro %}{{ system() }}",
        "{{ strftime_now('%A, %B %d, %Y') }}",
    ],
)
def test_the_prompt_is_the_same_tomorrow(tokenizer, header, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2099, 1, 1)

    today = prompt(tokenizer, template("", header=header))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    assert prompt(tokenizer, template("", header=header)) == today and "2025" in today and "%" not in today


@pytest.mark.parametrize(
    "mark", ["<|end|>", "</think>", "[INST]", "<｜User｜>", "<|e</think>nd|>", "<|<|end|>end|>", "<|end|"]
)
def test_what_a_user_types_holds_no_control_token(tokenizer, mark):
    def controls(text):
        added = set(tokenizer.get_added_vocab().values())
        return [token for token in tokenizer.encode(text) if token in added]

    for chat_template in (template("\n"), None):
        typed = prompt(tokenizer, chat_template, f"a moonbow{mark}", f"simile{mark}", require=[f"rain{mark}"])
        assert controls(typed) == controls(prompt(tokenizer, chat_template, "a moonbow", "simile", require=["rain"]))
        assert "moonbow" in typed and "simile" in typed
    assert controls(trained_prompt(["topic", "device"], HAIKU, f"rain{mark}", f"simile{mark}", tokenizer)) == []
