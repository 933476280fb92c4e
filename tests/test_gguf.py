"""GGUF files, through llama.cpp. The tests write their own."""

import copy
import os
import random
import sys

import pytest
import torch
from conftest import SMOL, tiny_llama
from test_engines import assert_steps_as_a_full_pass
from transformers import AutoTokenizer

from bragi import BragiError, Form, MetricGenerator
from bragi.engines.choice import open_engine
from bragi.engines.gguf_model import llama_library
from bragi.evaluation.speed.engines import write_gguf

ATOL = 0.05  # llama.cpp keeps keys and values in float16; the logits spread over about ±5


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def model(tokenizer):
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny_llama(tokenizer, **sizes).eval()
    for weight in model.parameters():
        weight.data *= 0.4 if weight.ndim == 2 else 1
    return model


@pytest.fixture(scope="module")
def folder(model, tokenizer, tmp_path_factory):
    if not os.environ.get("BRAGI_CI"):
        pytest.importorskip("llama_cpp", reason="needs the gguf extra")
    folder = tmp_path_factory.mktemp("gguf")
    for kind in ("F32", "Q8_0"):
        write_gguf(model, tokenizer, folder / f"{kind}.gguf", kind)
    return folder


@pytest.fixture(scope="module")
def exact(folder):
    return MetricGenerator.from_pretrained(folder / "F32.gguf", device="cpu")


def test_rows_fork_and_go_back(model, exact):
    with open_engine(exact.model, [3, 4, 5], 2, rows=2) as engine:  # the walk has more rows than that
        assert_steps_as_a_full_pass(model, engine, [3, 4, 5], ATOL)


@torch.no_grad()
def test_rows_outgrow_their_context(model, exact):
    text = random.Random(0).choices(range(3, 64), k=1100)
    prompt, runs = text[:300], torch.tensor(text[300:]).view(2, 25, 16)
    with open_engine(exact.model, prompt, 2, rows=25) as engine:
        engine.start(25)
        engine.step([0] * 25, runs[0].tolist())
        logits = engine.step(range(24, -1, -1), runs[1].tolist())
        for row in (0, 24):
            whole = torch.cat([torch.tensor(prompt), runs[0, 24 - row], runs[1, row]])
            torch.testing.assert_close(logits[row], model(whole[None], logits_to_keep=16).logits[0], atol=ATOL, rtol=0)
        with pytest.raises(BragiError, match="at most 255 rows"):
            engine.start(256)


def test_poems_with_the_files_own_tokenizer(folder, tokenizer):
    g, form = MetricGenerator.from_pretrained(folder, gguf_file="Q8_0.gguf"), Form([4, 4], rhyme="AA")
    assert g.model.path == folder / "Q8_0.gguf" and g.tokenizer.chat_template == tokenizer.chat_template
    prompt = g.prompt_for("rain", form)
    assert "<|im_start|>" in prompt and g.tokenizer.encode(prompt) == tokenizer.encode(prompt)
    first, again = (g.compose("rain", form, particles=4, trace=True)[0] for _ in range(2))
    assert form.check(first.text) and first.text == again.text and len(first.trace.to_frame()) > 4
    with pytest.raises(BragiError, match="Use compose"):
        g("Rain", form=form)


def test_a_copy_outlives_its_original(exact):
    twin = copy.deepcopy(exact.model)
    assert twin.handle != exact.model.handle and twin.path == exact.model.path


@pytest.mark.parametrize("kept", [0, 3, 100, 0.1, 0.99])
def test_a_damaged_file_is_named(folder, tmp_path, kept):
    whole = (folder / "Q8_0.gguf").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: kept if isinstance(kept, int) else int(kept * len(whole))])
    with pytest.raises(BragiError, match="cut.gguf is damaged"):
        MetricGenerator.from_pretrained(tmp_path / "cut.gguf")


def test_a_missing_file_or_extra_is_named(tmp_path, monkeypatch):
    with pytest.raises(BragiError, match="no file .*model.gguf"):
        MetricGenerator.from_pretrained(tmp_path / "model.gguf")
    (tmp_path / "model.gguf").touch()
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    llama_library.cache_clear()
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[gguf\]"'):
        MetricGenerator.from_pretrained(tmp_path / "model.gguf")
