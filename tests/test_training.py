"""Corpora, training, resuming and distributed runs."""

import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
import torch
import transformers
from conftest import DEVICE, tiny_llama
from lightning import Callback
from safetensors.torch import load_file

from bragi import BragiError, Form, MetricGenerator
from bragi.dashboards.training_view import TrainingView
from bragi.plots import plot_loss
from bragi.training import fine_tune, load_corpus, train_transformer
from bragi.training.loop import _default_precision
from bragi.training.lora import LoraLearner, with_adapter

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
    for left in (".last.ckpt.k3_x9q0z", ".saving.k3_x9q0z", ".my.settings"):  # as a kill during a save leaves them
        (tmp_path / "killed" / left).mkdir()
    steps = []
    watch = type(
        "Watch", (Callback,), {"on_train_batch_start": lambda self, trainer, *_: steps.append(trainer.global_step)}
    )
    resumed, whole = (
        train_transformer(ROWS, tmp_path / name, callbacks=[watch()], **SMALL) for name in ("killed", "whole")
    )
    assert steps == [*range(4, 12), *range(12)]
    assert [path.name for path in resumed.folder.iterdir() if path.is_dir()] == [".my.settings"]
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
    assert len({path.stat().st_mode for path in whole.folder.glob("[!.]*")}) == 1
    assert whole.history.val_loss.dropna().is_monotonic_decreasing
    g, ids = MetricGenerator.from_pretrained(whole.folder), torch.tensor([[1, 5, 9]], device=DEVICE)
    assert not torch.allclose(g.model(ids).logits, llama.model(ids).logits)
    assert g.compose("owl", Form([4, 4], rhyme="AA"))[0].prompt == load_corpus(ROWS[3:4]).train[0].prompt(
        ["topic", "codes"]
    )


def haiku(count):
    return [f"The {a} and the {b}\nare here." for a in ANIMALS for b in ANIMALS][:count]


@pytest.mark.parametrize("count", [4, 40, 120])
@pytest.mark.parametrize(
    "layout", ["From my book\nof poems\n\n{}", "{}\n\nAll rights kept.", "By me.\n\nFor you.\n\n{}"]
)
def test_a_shared_header_does_not_join_poems(layout, count):
    corpus = load_corpus([layout.format(poem) for poem in haiku(count)], validation=0.25)
    assert sum("are here" in example.text for example in corpus.validation) == count // 4


def test_editions_stay_on_one_side_and_an_epic_in_training():
    editions = [
        {"text": f"Good {time}, old {name}.\n\nThe {name} is near.", "topic": name}
        for time in ("day", "night", "luck")
        for name in ANIMALS
    ]
    corpus = load_corpus(editions, validation=0.25)
    sides = [{example.topic for example in examples} for examples in (corpus.train, corpus.validation)]
    assert list(map(len, sides)) == [9, 3]
    for start in range(4, 14):
        assert len(load_corpus([*haiku(3), "\n\n".join(haiku(50)[start:])], validation=0.25).validation) == 1


def test_paperwork_and_long_stanzas_are_problems(tmp_path):
    (folder := tmp_path / "poems" / "more").mkdir(parents=True)
    files = {"README.md": "My poems.", "LICENSE": "Use them.", "notice.txt": "The hen", "owl.txt": "The owl\n\n"}
    for name, text in files.items():
        (folder / name).write_text(text + "and so on and on\n" * 14 * (name == "owl.txt"))
    with pytest.warns(UserWarning, match="left out"):
        corpus = load_corpus(folder.parent, validation=0)
        run = train_transformer(corpus, tmp_path / "run", max_len=40, **SMALL)
    assert [problem.where.split(os.sep)[-1] for problem in run.problems] == [
        "LICENSE",
        "README.md",
        "owl.txt, the stanza at line 3",
    ]
    assert corpus.problems == run.problems and len(corpus.train) == 3


class At(Callback):
    """Calls `act` before a step."""

    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.act()


def interrupt():
    raise KeyboardInterrupt


def test_a_second_training_in_the_folder_is_refused(tmp_path):
    def second():
        with pytest.raises(BragiError, match="Another training"):
            train_transformer(ROWS[1:], tmp_path, **SMALL)

    run = train_transformer(ROWS, tmp_path, callbacks=[At(1, second)], **SMALL)  # before any checkpoint
    assert train_transformer(ROWS, tmp_path, **SMALL).history.equals(run.history)


def test_an_interrupted_run_shows_it_and_resumes_only_as_it_began(tmp_path, capsys):
    corpus, view = load_corpus(ROWS, validation=0), TrainingView()
    options = SMALL | {"steps": 10, "accumulate_grad_batches": 2}
    with pytest.raises(SystemExit):  # Lightning's answer to Ctrl-C
        train_transformer(corpus, tmp_path / "run", callbacks=[view, At(6, interrupt)], **options)
    assert view.status.value.startswith("Step 6 of 10") and "interrupted" in view.status.value
    changes = {"precision": "bf16-mixed", "accumulate_grad_batches": 1, "gradient_clip_val": 0.5}
    for name, value in (changes | {"gradient_clip_algorithm": "value"}).items():
        with pytest.raises(BragiError, match=name):
            train_transformer(corpus, tmp_path / "run", **options | {name: value})
    same = {"precision": 32, "gradient_clip_val": 1, "enable_progress_bar": True}
    resumed = train_transformer(corpus, tmp_path / "run", callbacks=[view], **options | same)
    shown = "".join(capsys.readouterr())
    assert " 4/10" in shown and "10/10" in shown and "Epoch" not in shown and view.status.value.endswith("finished")
    whole = train_transformer(corpus, tmp_path / "whole", **options)
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), atol=0, rtol=0)


def test_private_files_stay_private(llama, tmp_path):
    base, small = tmp_path / "base", train_transformer(ROWS, tmp_path / "small", **SMALL).folder
    for part in (llama.model, llama.tokenizer):
        part.save_pretrained(base)
    lora = fine_tune(ROWS, tmp_path / "lora", base, **QUIET).folder
    for path in [*small.iterdir(), *lora.iterdir()]:
        path.chmod(0o600)
    fine_tune(ROWS, lora, base, **QUIET)
    model = MetricGenerator.from_pretrained(small).model.transformer
    model.norm.weight.data += 1
    model.save_pretrained(small)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("[sl]*/[!.]*")} == {0o600}
    tiny_llama(llama.tokenizer, seed=1).save_pretrained(base)
    with pytest.raises(BragiError, match="other weights in its base"):
        fine_tune(ROWS, lora, base, **QUIET)


@pytest.mark.parametrize(("major", "precision"), [(7, "32-true"), (8, "bf16-mixed")])
def test_bfloat16_is_the_default_only_in_hardware(major, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: type("Card", (), {"major": major}))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda device: True)
    assert _default_precision(None) == precision


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "initializer_range": 0.5}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "granite": HEADS | {"logits_scaling": 8.0},
    "cohere": HEADS,
    "gemma2": HEADS | {"final_logit_softcapping": 2.0},
    "mamba": {},
    "falcon_h1": HEADS | {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "lm_head_multiplier": 0.1},
    "llama4_text": HEADS | {"intermediate_size_mlp": 16, "num_local_experts": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_its_gradient_are_the_models_own(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=50, eos_token_id=1, **SIZES | FAMILIES[family])
    model, tokens = with_adapter(transformers.AutoModelForCausalLM.from_config(config), 2), torch.randint(50, (2, 9))
    ours = LoraLearner(model, loss_chunk_size=5).compute_chunked_loss(tokens[:, :-1], tokens[:, 1:])
    own = model(tokens, labels=tokens, use_cache=False).loss
    torch.testing.assert_close(ours, own)
    weight = next(weight for name, weight in model.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (ours, own)), atol=1e-4, rtol=1e-4)


def test_two_processes_tune_a_model_with_a_vision_tower(merging_tokenizer, tmp_path):
    text = SIZES | HEADS | {"vocab_size": len(merging_tokenizer)}
    vision = SIZES | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    for part in (transformers.Gemma3ForConditionalGeneration(config), merging_tokenizer):
        part.save_pretrained(tmp_path / "base")
    done = run_script(tmp_path, f"fine_tune(ROWS, 'two', 'base', devices=2, strategy='ddp', **{QUIET})")
    assert done.returncode == 0, done.stderr
    one = fine_tune(ROWS, tmp_path / "one", tmp_path / "base", accumulate_grad_batches=2, **QUIET)
    text_layers = [
        {name: weight for name, weight in weights(folder).items() if "vision" not in name}
        for folder in (tmp_path / "two", one.folder)
    ]
    torch.testing.assert_close(*text_layers, atol=2e-4, rtol=0)
    assert MetricGenerator.from_pretrained(tmp_path / "two").compose("owl", [3], particles=1)
