"""The int8 network: close to the model, the same in any batch, and kept safely."""

import os
import subprocess
import sys

import pytest
import torch
from conftest import SMOL
from huggingface_hub import constants
from test_engines import walk
from tiny_models import tiny_model

from bragi import BragiError, MetricGenerator
from bragi.engines import conversion
from bragi.engines.choice import open_engine
from bragi.engines.conversion import divergence, int8_forward, mark_for_int8
from bragi.engines.families import FAMILIES, Trait
from bragi.loading import load_model

VERSE = "The wind came down the valley late,\nAnd shook the apples from the bough;\nIt rattled at the garden gate,"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    return tmp_path / "bragi" / "int8"


@pytest.fixture
def marked(merging_tokenizer, store):
    def marked(family="llama", change=0.0, **more):
        model = tiny_model(family, vocab_size=len(merging_tokenizer), initializer_range=0.1, **more)
        for weight in model.parameters():
            weight.data += change + (0.3 * torch.randn_like(weight) if weight.ndim == 1 else 0)  # norms and biases
        mark_for_int8(model, merging_tokenizer, insist=True)
        return model

    return marked


def first_logits(model):
    with open_engine(model, [3, 4, 5], 2, 1) as engine:
        return engine.start(1)


@pytest.mark.parametrize("family", [name for name, known in FAMILIES.items() if Trait.LLAMA_LAYERS in known])
@torch.no_grad()
def test_close_to_the_model_as_rows_fork(family, marked):
    model = marked(family, sliding_window=None, attention_bias=True, mlp_bias=True)
    with open_engine(model, [3, 4, 5], 2, 5) as engine:
        for logits, text in list(walk(engine, [3, 4, 5])):
            exact = model(torch.tensor([text])).logits[0, -1]
            assert 1e-4 < (logits - exact).std() / exact.std() < 0.08


def test_a_real_model_by_default_and_float32_on_request():
    model, tokenizer = load_model(SMOL, "cpu")
    prompt, verse = tokenizer.encode("A poem about autumn:\n\n"), tokenizer.encode(VERSE)
    with open_engine(model, prompt, 8, 40) as engine:
        assert 1e-4 < divergence(model, engine, prompt, verse) < 0.01
        engine.start(1)
        engine.step([0], [[5]])
        alone = engine.step([0], [[7]])
        engine.start(40)
        engine.step([0] * 9, [[token] for token in range(9)])
        among_others = engine.step([5, 1] * 20, [[token // 2] for token in range(40)])
    assert torch.equal(among_others[14], alone[0])
    assert int8_forward(load_model(SMOL, "cpu", "float32")[0]) is None


def test_only_a_loaded_and_unchanged_model(marked, llama_folder, merging_tokenizer):
    model = marked()
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert int8_forward(model) is None
    assert int8_forward(model)
    model.model.layers[2].mlp.up_proj.weight.data[3, 3] += 1e-3
    assert int8_forward(model) is None
    assert int8_forward(MetricGenerator(tiny_model("llama"), merging_tokenizer).model) is None
    assert int8_forward(load_model(llama_folder, "cpu")[0]) is None  # too small to gain
    assert int8_forward(load_model(llama_folder, "cpu", "int8")[0])
    with pytest.raises(BragiError, match="dtype='int8' needs"):
        marked("gpt2")


def test_a_model_that_rounds_badly_stays_in_float32(marked, merging_tokenizer, monkeypatch):
    monkeypatch.setattr(conversion, "_LEAST_WEIGHTS", 0)
    for loudness, accepted in [(1, True), (300, False)]:
        model = marked()
        model.lm_head.weight.data *= loudness
        mark_for_int8(model, merging_tokenizer)
        assert bool(int8_forward(model)) == accepted


def test_converted_once_and_again_if_damaged(marked, store, monkeypatch):
    conversions, convert = [], conversion._convert
    monkeypatch.setattr(conversion, "_convert", lambda *given: conversions.append(None) or convert(*given))
    expected = first_logits(marked())
    assert torch.equal(first_logits(marked()), expected) and len(conversions) == 1
    (path,) = store.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        path.write_bytes(damaged)
        assert torch.equal(first_logits(marked()), expected) and path.read_bytes() == whole
    for change in range(1, 6):
        assert not torch.equal(first_logits(marked(change=change / 100)), expected)
    assert len(conversions) == 9 and len(list(store.iterdir())) == 4


def test_a_store_that_cannot_be_written(marked, store):
    store.parent.touch()
    with pytest.warns(match="could not be saved"):
        assert int8_forward(marked())


def test_the_runtime_keeps_no_telemetry(tmp_path):
    script = "import bragi.engines.int8"
    inherited = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=inherited | home, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))
