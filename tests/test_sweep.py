"""Sweeps: measures, resuming, and several processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import tiny_llama
from scipy import stats

from bragi import BragiError, Form, Lexicon, MetricGenerator
from bragi.evaluation import DECODERS, Judge, load_results, run_sweep, summarize
from bragi.evaluation.fingerprint import fingerprint
from bragi.evaluation.jobs import model_fingerprint
from bragi.evaluation.ledger import appending
from bragi.plots import plot_deviations, plot_summary

TOPICS, FORMS = ["rain", "a fox"], [[3, 2], "haiku"]


def script(folder, model, decoders):
    call = f"run_sweep({TOPICS}, {FORMS}, {decoders}, {str(model)!r}, 2, {str(folder / 'results')!r}, judge=False)"
    (path := folder / "script.py").write_text(f"import os, signal\nfrom bragi.evaluation import *\n{call}")
    return path


def saved_ids(folder):
    return [[json.loads(row)["id"] for row in path.read_text().splitlines()] for path in sorted(folder.glob("*.jsonl"))]


def test_the_summary_counts_what_was_written(llama):
    texts = ["the red hen\nis in", "the hen\nsat on the", "the red hen", "the red hen\nis here."]
    results = run_sweep(
        "rain", [3, 2], {"$given$": lambda g, topic, form, seed: texts[seed]}, llama, seeds=4, judge=False
    )
    row = (table := summarize(results)).iloc[0]
    assert results.deviations.tolist() == [[0, 0], [-1, 1], [0, -2], [0, 0]]
    assert (row.exact_lines, row.exact_poems, row.deviation_mean, row.ends_sentence, row.dangling) == (
        5 / 8,
        0.5,
        -0.25,
        0.25,
        0.25,
    )
    assert row.exact_lines_low < row.exact_lines < row.exact_lines_high
    assert [bar.get_height() for bar in plot_deviations(results, most=2).patches] == [1 / 8, 1 / 8, 5 / 8, 1 / 8, 0]
    assert plot_summary(table).patches[0].get_width() == 0.5


def test_every_decoder_runs_and_the_constrained_ones_are_exact(merging):
    results, again = (run_sweep("rain", [3, 0, 2], list(DECODERS), merging, seeds=2, judge=False) for _ in range(2))
    exact = summarize(results, by="decoder").exact_poems
    assert exact[["particles", "mask", "beam", "llguidance"]].tolist() == [1] * 4 and exact["prompt"] == 0
    assert results.text.tolist() == again.text.tolist()


def test_a_killed_sweep_loses_and_doubles_nothing(llama_folder, tmp_path):
    kill = "os.kill(os.getpid(), signal.SIGKILL) if os.getenv('DIE') and len(job[1]) == 3"
    dies = f"{{'mine': lambda g, *job: {kill} else DECODERS['mask'](g, *job) if 'a' in {{'a', 'b', 'c'}} else 0}}"
    killed = subprocess.run([sys.executable, script(tmp_path, llama_folder, dies)], env=os.environ | {"DIE": "1"})
    assert killed.returncode == -signal.SIGKILL
    before = load_results(folder := tmp_path / "results")
    with (folder / "results-0.jsonl").open("a") as file:
        file.write('{"format": "bragi.result", "form')
    mine = defined(f"import os, signal\nfrom bragi.evaluation import DECODERS\nf = {dies}")
    results = run_sweep(TOPICS, FORMS, mine, llama_folder, 2, folder, judge=False)
    assert len(before) == 4 and results.seconds[:4].tolist() == before.seconds.tolist()
    assert saved_ids(folder) == [results.id.tolist()] and results.id.nunique() == 8
    assert results.versions[0].keys() == {"bragi", "torch", "transformers"}
    other = MetricGenerator.from_pretrained(llama_folder, lexicon={"rain": 2})
    assert not set(run_sweep(TOPICS, FORMS[0], mine, other, 1, folder, judge=False).id) & set(results.id)
    with appending(folder), pytest.raises(BragiError, match="Another sweep"):
        run_sweep(TOPICS, FORMS, "mask", llama_folder, 2, folder, judge=False)


def test_two_processes_share_a_sweep(llama_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = script(tmp_path, llama_folder, "'mask'")
    launch = f"""-m accelerate.commands.launch --cpu --num_processes 2 --num_machines 2
        --main_process_ip 127.0.0.1 --main_process_port {port}"""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, *launch.split(), "--machine_rank", str(rank), path],
            env=environment | {"RANK": str(rank), "WORLD_SIZE": "2"},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = saved_ids(tmp_path / "results")
    alone = run_sweep(TOPICS, FORMS, "mask", llama_folder, 2, judge=False)
    assert len(first) == len(second) == 4
    assert load_results(tmp_path / "results", alone.id.tolist()).text.tolist() == alone.text.tolist()


def defined(source):
    """The `f` that a notebook cell with this source would define."""
    exec(source, names := {"__name__": "__main__", "partial": partial, "np": np, "torch": torch})
    return names["f"]


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return @",
        "def f(x=@): return x",
        "def f(*, x=@): return x",
        "f = (lambda x: lambda: x)(@)",
        "X = {'a': [{@}]}\ndef f(): return [X for _ in 'ab']",
        "def helper(): return f, @\ndef f(): return helper()",
        "import functools\n@functools.cache\ndef helper(): return @\ndef f(): return helper()",
        "@torch.no_grad()\ndef f(): return @",
        "f = partial(max, @)",
        "class F:\n def __call__(self): return @\nf = F()",
        "class F:\n @property\n def x(self): return @\nclass G(F):\n def m(self): return self.x\nf = G().m",
        "from dataclasses import dataclass\n@dataclass(slots=True)\nclass F:\n x: int\nf = F(@)",
        "X = np.zeros(5000); X[2500] = @\ndef f(): return X",
        "X = torch.zeros(5000); X[2500] = @\ndef f(): return X",
        "import re, threading\nX, L = re.compile('@'), threading.Lock()\ndef f(): return X, L",
        "import types\nm = types.ModuleType('mine'); m.x = @\ndef f(): return m.x",
    ],
)
def test_a_function_is_known_by_all_that_it_can_see(source):
    one, two = (re.sub(r"@(?![a-z])", value, source) for value in "12")
    same = f"UNUSED = object()\n# a comment\n\n{one}"
    assert fingerprint(defined(one)) == fingerprint(defined(same)) != fingerprint(defined(two))


def test_a_module_imported_inside_a_function_is_followed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_words.py").write_text("WORD = 'moon'")
    before = fingerprint(f := defined("def f():\n from my_words import WORD\n return WORD"))
    sys.modules["my_words"].WORD = "june"
    assert fingerprint(f) != before


def says(text, calls):
    return lambda g, topic, form, seed: calls.append(topic) or text


def test_an_edited_decoder_writes_again_and_is_not_pooled(llama, tmp_path):
    calls = []
    sweep = partial(run_sweep, "rain", [2], models=llama, seeds=2, folder=tmp_path, judge=False)
    for text, written in [("the hen", 2), ("the hen", 2), ("a fox", 4)]:
        assert sweep({"mine": says(text, calls)}).text.tolist() == [text] * 2 and len(calls) == written
    assert summarize(load_results(tmp_path), by="decoder").poems.to_dict() == {"mine (earlier 1)": 2, "mine": 2}


def test_a_model_is_known_by_its_content(merging_tokenizer, tmp_path):
    def ids(model):
        decoder = {"mine": lambda *job: "the hen"}
        return run_sweep("rain", [2], decoder, model, folder=tmp_path / "results", judge=False).id[0]

    def in_folder(seed):
        tiny_llama(merging_tokenizer, seed).save_pretrained(tmp_path / "model")
        merging_tokenizer.save_pretrained(tmp_path / "model")
        return ids(tmp_path / "model")

    assert in_folder(0) == in_folder(0) != in_folder(1)
    g = MetricGenerator.from_pretrained(tmp_path / "model")
    seen = [ids(g)]
    g.compose("rain", [2], particles=2), g("so", form=[2]), g.tokenizer("so", truncation=True, max_length=1)
    assert ids(g) == seen[0] == in_folder(1)
    for change in [
        lambda: g.model.lm_head.weight.data[5, 5].add_(1),
        lambda: setattr(g.tokenizer, "chat_template", "{{ messages }}"),
        lambda: g.model.model.norm.register_forward_hook(lambda layer, inputs, output: 2 * output),
        lambda: setattr(g.model.config, "trained_on", []),
    ]:
        change()
        seen.append(ids(g))
    assert len(set(seen)) == 5
    assert fingerprint(Lexicon(cost=lambda word: 1)) != fingerprint(Lexicon(cost=lambda word: 2))


def test_a_model_without_torch_weights_is_known_by_its_file(tmp_path):
    g, seen = SimpleNamespace(model=SimpleNamespace(path=tmp_path / "model.gguf")), []
    for content in (b"one", b"one", b"two"):
        g.model.path.write_bytes(content)
        seen.append(model_fingerprint(g))
    assert seen[0] == seen[1] != seen[2]


class LastTopic(Judge):
    def __init__(self):
        pass

    def loss(self, text):
        return 1.0

    sense = loss

    def nearest_topic(self, text, topics):
        return topics[-1]


def test_a_new_topic_or_measure_only_measures_again(llama, tmp_path):
    calls = []
    decoders = {"mine": says("the hen", calls)}
    sweep = partial(run_sweep, forms=[2], decoders=decoders, models=llama, seeds=3, folder=tmp_path, judge=LastTopic())
    assert sweep(TOPICS, measures={"size": len}).topic_fit.tolist() == [0] * 3 + [1] * 3
    sweep([*TOPICS, "snow"], measures={"size": lambda text, topic, form: len(topic) + len(form)})
    results = load_results(tmp_path)
    assert len(calls) == 9 and results.topic_fit.tolist() == [0] * 6 + [1] * 3
    assert results["size"].tolist() == [5] * 3 + [6] * 3 + [5] * 3


def test_a_failing_measure_is_named_and_loses_no_poem(llama, tmp_path):
    for measure in (lambda text: 1 / 0, lambda text: text):
        with pytest.raises(BragiError, match="The measure 'mine'"):
            run_sweep("rain", [2], {"a": lambda *job: "the hen"}, llama, 1, tmp_path, False, {"mine": measure})
        assert load_results(tmp_path).text.tolist() == ["the hen"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"decoders": {"b": {"particle": 4}}}, "'b'.*particle"),
        ({"decoders": {"b": {"temperature": -1}}}, "'b'.*temperature"),
        ({"decoders": {"b": {"keep": {3: "the hen"}}}}, "'b'.*keep"),
        ({"decoders": {"b": {"seed": 1}}}, "cannot set seed"),
        ({"decoders": {"b": lambda topic: topic}}, "'b' must be a function of"),
        ({"measures": {"text": len}}, "'text' is taken"),
        ({"measures": ["rhymes"]}, "'rhymes' must be a function"),
        ({"models": ["missing/"]}, "missing"),
    ],
)
def test_a_bad_argument_is_met_before_any_poem(llama, bad, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "missing").mkdir()
    decoders = {"a": says("the hen", calls := []), **bad.get("decoders", {})}
    models, measures = [llama, *bad.get("models", ())], bad.get("measures", ())
    with pytest.raises(BragiError, match=message):
        run_sweep("rain", ["haiku", [2]], decoders, models, judge=False, measures=measures)
    assert not calls


def test_sets_numpy_and_functions_are_options_like_any_other(llama, tmp_path):
    def watch(search):
        pass

    odd = {"particles": np.int64(2), "forbid": {"sun", "hen"}, "end_words": {np.int64(1): "cat"}, "on_step": watch}
    usual = {"on_step": watch, "particles": 2, "forbid": ["hen", "sun"], "end_words": {1: "cat"}}
    first = run_sweep({"rain"}, np.array([3]), {"mine": odd}, llama, np.arange(2), tmp_path, judge=False)
    again = run_sweep("rain", [3], {"mine": usual}, llama, np.int64(2), tmp_path, judge=False)
    assert first.equals(again) and first.options[0]["on_step"] == "watch" and "cat" in first.text[0].lower()
    other = run_sweep("rain", [3], {"mine": usual | {"on_step": lambda search: 0}}, llama, 2, tmp_path, judge=False)
    assert not set(other.id) & set(first.id)


def test_baselines_keep_their_seeds_in_threads(merging):
    def write(job):
        return DECODERS[job[0]](merging, "rain", Form([6, 6]), job[1])

    jobs, state = (
        [(name, seed) for name in ("prompt", "rejection", "per_token") for seed in (0, 1)],
        torch.get_rng_state(),
    )
    alone = list(map(write, jobs))
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(write, jobs)) == alone and len(set(alone)) == 6
    assert torch.equal(state, torch.get_rng_state())


def test_every_measure_has_an_interval_and_a_paired_difference(llama):
    texts = {"a": ["the hen", "a red hen", "one fox is in", "so", "an ox"], "b": ["a hen", "my fox", "go", "so", "ox"]}
    decoders = {name: lambda g, topic, form, seed, name=name: texts[name][seed] for name in texts}
    measures = {"size": len, "short": lambda text: len(text) < 6, "hens": lambda text: 2 if "hen" in text else None}
    results = run_sweep("rain", [2], decoders, llama, 5, judge=False, measures=measures)
    results = results.assign(added=results.seed * 2.0, mood="calm").sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="'mood' is not numbers"):
        table = summarize(results, by="decoder", against="b")
    a, (ours, theirs) = table.loc["a"], ([len(text) for text in texts[name]] for name in "ab")
    assert (a.size_low, a.size_high) == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())
    assert (a.size_diff_low, a.size_diff_high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    wilson = stats.binomtest(2, 5).proportion_ci(method="wilson")
    assert (a.short_low, a.short_high) == pytest.approx(wilson, abs=1e-4)
    assert (a.pairs, a.hens, a.added, a.added_diff_high) == (5, 2, 4, 0)
    assert -1 <= a.short_diff_low < a.short_diff == pytest.approx(-0.4) and a.short_diff < a.short_diff_high
    for name in [name for name in table if not name.endswith(("_low", "_high")) and name not in ("poems", "pairs")]:
        assert np.isnan(a[name]) or name == "hens_diff" or a[f"{name}_low"] <= a[name] <= a[f"{name}_high"], name


def test_scorers_word_tests_and_acrostics_work_in_a_sweep(merging, tmp_path):
    def sweep(letter):
        def initial(draft, word):
            return 20.0 * word.startswith(letter)

        options = {"scorers": [initial], "words": lambda word: "e" not in word, "acrostic": "go", "particles": 2}
        return run_sweep("rain", [4, 3], {"mine": options}, merging, folder=tmp_path, judge=False).iloc[0]

    first, edited = sweep("t"), sweep("s")
    assert [line[0] for line in first.text.lower().split("\n")] == ["g", "o"] and "e" not in first.text.lower()
    assert first.options["scorers"] == ["initial"] and " t" in first.text.lower() and first.text != edited.text


def test_the_mask_decoder_has_no_scorers(merging, monkeypatch):
    poems, compose = [], merging.compose
    monkeypatch.setattr(
        merging, "compose", lambda *job, **more: poems.extend(compose(*job, **more, trace=True)) or poems
    )
    DECODERS["mask"](merging, "rain", Form.named("limerick"), 0)
    assert not poems[0].trace.generations and not any(step.scores for step in poems[0].trace.steps)
