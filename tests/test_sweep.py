"""Sweeps: measures, resuming, and several processes."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from bragi import BragiError, MetricGenerator
from bragi.evaluation import DECODERS, load_results, run_sweep, summarize
from bragi.evaluation.results import appending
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
    kill = "os.kill(os.getpid(), signal.SIGKILL)"
    dies = f"{{'mine': lambda g, *job: {kill} if len(job[1]) == 3 else DECODERS['mask'](g, *job)}}"
    assert subprocess.run([sys.executable, script(tmp_path, llama_folder, dies)]).returncode == -signal.SIGKILL
    before = load_results(folder := tmp_path / "results")
    with (folder / "results-0.jsonl").open("a") as file:
        file.write('{"format": "bragi.result", "form')
    results = run_sweep(TOPICS, FORMS, {"mine": DECODERS["mask"]}, llama_folder, 2, folder, judge=False)
    assert len(before) == 4 and results.seconds[:4].tolist() == before.seconds.tolist()
    assert saved_ids(folder) == [results.id.tolist()] and results.id.nunique() == 8
    assert results.versions[0].keys() == {"bragi", "torch", "transformers"}
    other = MetricGenerator.from_pretrained(llama_folder, lexicon={"rain": 2})
    assert not set(run_sweep(TOPICS, FORMS[0], {"mine": DECODERS["mask"]}, other, 1, folder, judge=False).id) & set(
        results.id
    )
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
