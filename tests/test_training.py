"""Corpora, training, resuming and distributed runs."""

import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
import torch
from conftest import DEVICE
from lightning import Callback
from safetensors.torch import load_file

from bragi import BragiError, Form, MetricGenerator
from bragi.plots import plot_loss
from bragi.training import fine_tune, load_corpus, train_transformer

ANIMALS = "cat dog fox owl hen bee cow ram elk ant bat eel".split()
ROWS = [
    {"text": f"The {name} is here,\nthe {name} is near.\n\nGood night, old {name}.", "topic": name, "device": "simile"}
    for name in ANIMALS
]
QUIET = {"steps": 12, "batch_size": 4, "checkpoint_every": 4, "enable_progress_bar": False, "accelerator": "cpu"}
SMALL = QUIET | {"d_model": 16, "num_layers": 1}


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def run_script(folder, call):
    imports = "import os, signal, torch\nfrom lightning import Callback\nfrom bragi.training import *"
    (script := folder / "script.py").write_text(
        f"{imports}\ntorch.set_num_threads(1)\nROWS, SMALL = {ROWS}, {SMALL}\n{call}"
    )
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def test_every_source_gives_the_same_corpus(tmp_path):
    import datasets

    (tmp_path / "poems.jsonl").write_text("\r\n".join(map(json.dumps, ROWS)), encoding="utf-16")
    (folder := tmp_path / "poems").mkdir()
    for row in ROWS:
        (folder / f"{row['topic']}.txt").write_text(row["text"], encoding="utf-8-sig")
    corpus = load_corpus(ROWS, validation=0.25)
    assert (
        load_corpus(tmp_path / "poems.jsonl", validation=0.25)
        == load_corpus(datasets.Dataset.from_list(ROWS), validation=0.25)
        == corpus
    )
    assert [example.text for example in load_corpus(folder, validation=0.25).train] == [
        example.text for example in corpus.train
    ]
    sides = [{example.topic for example in examples} for examples in (corpus.train, corpus.validation)]
    assert list(map(len, sides)) == [9, 3] and not sides[0] & sides[1]


def test_bad_rows_are_reported_with_file_and_line(tmp_path):
    rows = [
        json.dumps(ROWS[0]),
        "{oops",
        '{"title": "x"}',
        '{"text": "привет"}',
        '{"text": "la", "topic": 5}',
        '{"text": ""}',
    ]
    (tmp_path / "poems.jsonl").write_text("\n".join(rows), encoding="utf-8")
    (tmp_path / "notes.docx").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="6 parts"):
        problems = load_corpus(tmp_path).problems
    assert [problem.where.split(os.sep)[-1][:19] for problem in problems] == [
        "notes.docx",
        *(f"poems.jsonl, line {n}" for n in range(2, 7)),
    ]


def test_titles_are_dropped_where_certain_and_reported_where_not():
    with pytest.warns(UserWarning, match="1 poems seem to have one: 'Moth' in row 2"):
        corpus = load_corpus(["Porch Light\n\n[Verse 1]\nI drove all night", "Moth\n\nIt finds the lamp"], validation=0)
    assert {example.text for example in corpus.train} == {"I drove all night", "Moth", "It finds the lamp"}
    assert len(load_corpus(["Here we go again\n[Verse 1]\nI drove all night"]).train) == 2


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    kill = """class Kill(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 6: os.kill(os.getpid(), signal.SIGKILL)"""
    threads = f"torch.set_num_threads({torch.get_num_threads()})"
    done = run_script(tmp_path, f"{threads}\n{kill}\ntrain_transformer(ROWS, 'killed', callbacks=[Kill()], **SMALL)")
    assert done.returncode == -signal.SIGKILL, done.stderr
    with pytest.raises(BragiError, match="has not finished"):
        MetricGenerator.from_pretrained(tmp_path / "killed")
    steps = []
    watch = type(
        "Watch", (Callback,), {"on_train_batch_start": lambda self, trainer, *_: steps.append(trainer.global_step)}
    )
    resumed, whole = (
        train_transformer(ROWS, tmp_path / name, callbacks=[watch()], **SMALL) for name in ("killed", "whole")
    )
    assert steps == [*range(4, 12), *range(12)]
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), atol=0, rtol=0)
    pd.testing.assert_frame_equal(resumed.history, whole.history)
    pd.testing.assert_frame_equal(train_transformer(ROWS, whole.folder, **SMALL).history, whole.history)
    with pytest.raises(BragiError, match="another corpus"):
        train_transformer(ROWS[1:], whole.folder, **SMALL)


def test_two_processes_train_as_one_with_twice_the_batches(tmp_path):
    done = run_script(tmp_path, "train_transformer(ROWS, 'two', devices=2, strategy='ddp', **SMALL)")
    assert done.returncode == 0, done.stderr
    one = train_transformer(ROWS, tmp_path / "one", accumulate_grad_batches=2, **SMALL)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(one.folder), atol=2e-4, rtol=0)


def test_a_trained_model_is_prompted_as_it_was_trained(tmp_path):
    with pytest.raises(BragiError, match="'epochs' is an argument neither"):  # and the folder is still free
        train_transformer(ROWS, tmp_path, epochs=1)
    run = train_transformer(ROWS, tmp_path, precision="bf16-mixed", **SMALL | {"accelerator": DEVICE})
    assert plot_loss(run).lines[0].get_ydata().tolist() == run.history.train_loss.tolist()
    (poem,) = MetricGenerator.from_pretrained(tmp_path).compose(
        "owl", "limerick", literary_device="simile", particles=2
    )
    assert (
        poem.prompt.startswith("<TOPIC: owl>\n<DEVICE: simile>\n<PREF>\n<SYLLABLES: 8><RHYME: A>")
        and poem.form.check(poem.text).ok
    )


def test_lora_learns_resumes_and_composes(llama, llama_folder, tmp_path):
    class Interrupt(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 9:
                raise InterruptedError

    options = QUIET | {"base_model": llama_folder, "learning_rate": 2e-2, "accelerator": DEVICE}
    with pytest.raises(InterruptedError):
        fine_tune(ROWS, tmp_path / "resumed", callbacks=[Interrupt()], **options)
    resumed, whole = (fine_tune(ROWS, tmp_path / name, **options) for name in ("resumed", "whole"))
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), atol=0, rtol=0)
    assert len({path.stat().st_mode for path in whole.folder.iterdir()}) == 1
    assert whole.history.val_loss.dropna().is_monotonic_decreasing
    g, ids = MetricGenerator.from_pretrained(whole.folder), torch.tensor([[1, 5, 9]], device=DEVICE)
    assert not torch.allclose(g.model(ids).logits, llama.model(ids).logits)
    assert g.compose("owl", Form([4, 4], rhyme="AA"))[0].prompt == load_corpus(ROWS[3:4]).train[0].prompt(
        ["topic", "codes"]
    )
