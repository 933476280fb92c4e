"""Files that bragi 0.1.0 wrote, in format version 1, still open whole. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from bragi import Form, MetricGenerator, Poem
from bragi.decoding.trace import Trace
from bragi.evaluation import load_results, run_sweep
from bragi.training import train_transformer

SAVED = Path(__file__).parent / "data" / "v1"


def test_a_poem_and_its_trace():
    poem = Poem.load(SAVED / "poem.json")
    assert poem.text == "the fire\nfuss,\nthe fire?" and poem.form == Form([2, 1, 2], refrains={3: 1})
    assert poem.trace == Trace.load(SAVED / "trace.json") and poem.trace.text == poem.text
    assert json.loads(poem.to_json()) == json.loads((SAVED / "poem.json").read_bytes())


def test_a_model():
    logits = MetricGenerator.from_pretrained(SAVED / "model", device="cpu").model(torch.tensor([[1, 2, 3]])).logits
    assert logits[0, -1, :3].tolist() == pytest.approx([-0.0320, -0.0334, -0.0593], abs=1e-4)


def test_a_run_is_still_known_as_the_same_run(tmp_path):
    folder = shutil.copytree(SAVED / "model", tmp_path / "model")
    poems = ["The kettle sings,\nthe doorbell rings.", "A heron stands\non empty sands."]
    sizes = {"vocab_size": 300, "d_model": 8, "num_layers": 1, "num_heads": 1, "max_len": 256}
    assert len(train_transformer(poems, folder, steps=4, enable_progress_bar=False, **sizes).history) == 4


def test_a_sweep_resumes_without_writing_a_poem_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "saved"))
    results = run_sweep("rain", [2], ["mask"], "model", seeds=2, folder="results", judge=False)
    assert results.text.tolist() == load_results("results").text.tolist() == ["egbert.", "dyer!"]
