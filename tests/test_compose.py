"""`compose`: forms, drafts, seeds, traces, and what can go wrong around it."""

import copy
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import tiny_llama

from bragi import BragiError, Form, MetricGenerator, Poem, scan
from bragi.__main__ import main
from bragi.decoding.trace import Trace
from bragi.logit_warpers import SyllableRestrictionWarper
from bragi.plots import plot_ancestry, plot_budget, plot_masked, plot_masked_mass
from bragi.verse.form import NAMED_FORMS


@pytest.mark.parametrize("particles", [1, 16])
@pytest.mark.parametrize("name", NAMED_FORMS)
def test_every_named_form(llama, name, particles):
    for poem in llama.compose("rain", name, n=2, particles=particles, trace=True):
        assert Form.named(name).check(poem.text).ok and poem.text[-1] in ".!?" and poem.trace.text == poem.text


def test_a_seed_repeats_and_leaves_the_global_generators_alone(llama):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first, again, other = (llama.compose("rain", "haiku", seed=seed)[0] for seed in (1, 1, 2))
    assert first == again and first.text != other.text and states() == before
    assert llama.compose("rain", "haiku", seed=1, trace=True)[0].text == first.text


def test_poems_differ_come_best_first_and_do_not_depend_on_the_batch(llama):
    poems, batched = (llama.compose("rain", [4, 4], n=7, particles=4, batch_size=size) for size in (None, 8))
    assert len({poem.lines[0] for poem in poems}) == 7
    assert [poem.score for poem in poems] == sorted((poem.score for poem in poems), reverse=True)
    assert [poem.text for poem in poems] == [poem.text for poem in batched]


def test_particles_find_likelier_poems(llama):
    few, many = (
        np.mean([poem.score for poem in llama.compose("rain", [6, 6], n=8, particles=size)]) for size in (1, 16)
    )
    assert many > few


def test_working_on_a_draft(merging):
    kept = "I didn’t see the café light;"
    demands = {
        "keep": {3: kept},
        "end_words": {2: "Zoë"},
        "require": ["Marvin", "snorfle"],
        "forbid": ["night", "bright"],
    }
    form = Form([8, 6, 8, 6], rhyme="A-A-")
    for poem in merging.compose("a party", form, n=12, particles=2, **demands):
        words = {word.key for line in scan(poem.text).lines for word in line.words}
        assert poem.lines[2] == kept and scan(poem.text).lines[1].words[-1].text == "Zoë"
        assert {"marvin", "snorfle"} <= words and not {"night", "bright"} & words and form.check(poem.text).ok


@pytest.mark.parametrize(
    "line", ['She said "go home"', "Keep on rockin’", "It's 10%", "Take me back home x2", "Down in L.A."]
)
def test_a_kept_refrain_is_repeated_intact(merging, line):
    (poem,) = merging.compose("rain", Form([4, 4], refrains={2: 1}), keep={1: line}, particles=1)
    assert poem.lines[0] == line and poem.lines[1][:-1] == line.removesuffix(" x2")


def test_required_words_are_spelled_as_typed(merging):
    words = ["O'Brien", "McKnight", "NASA", "café", "'cause", "Rose", "The"]
    for poem in merging.compose("rain", [8, 8, 8], n=4, require=words, particles=1):
        assert "café" in poem.text.lower()
        assert set(words) - {"café"} <= {word.text for line in scan(poem.text).lines for word in line.words}
        assert all(line.words[-1].key != "the" for line in scan(poem.text).lines)
    with pytest.raises(BragiError, match="'US' in require cannot be written"):
        merging.compose("rain", [8], require=["US"])


def test_a_kept_refrain_comes_back(llama):
    (poem,) = llama.compose("rain", "triolet", keep={4: "The rain is falling on the roof,"}, particles=2)
    assert [poem.lines[line].rstrip(",.!?;:") for line in (0, 3, 6)] == ["The rain is falling on the roof"] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": {2: "too short"}}, "Line 2 cannot be kept: it counts 2"),
        ({"keep": {1: "Garden garden garden garden garden"}}, "Line 1 cannot be kept: 'Garden' is stressed"),
        ({"keep": {3: "so"}}, "line number in keep"),
        ({"end_words": {1: "sky", 2: "sea"}}, "Line 2: 'sea' does not rhyme"),
        ({"end_words": {2: "month"}}, "Line 1 cannot be filled: too few words .* 'month'"),
        ({"end_words": {1: "garden"}}, "Line 1 cannot be filled: .* end on 'garden'"),
        ({"require": "dog", "forbid": "dog"}, "both require and forbid"),
        ({"require": "New York"}, "single words"),
        ({"require": "banana", "form": [2, 2]}, "No line has room for the required word 'banana'"),
        ({"topic": " "}, "topic is empty"),
        ({"prompt": "rain and " * 100_000}, "longer than the model's context window"),
        ({"require": ["sun", "moon", "star", "sky", "sea"], "form": [40]}, "at most 4"),
        ({"form": None}, "needs a form"),
        ({"particles": 0}, "particles"),
        ({"n": 1.5}, "n must be"),
        ({"temperature": -1}, "temperature"),
        ({"num_beams": 4}, "no option 'num_beams'"),
    ],
)
def test_impossible_demands_are_refused_before_decoding(llama, options, message):
    with (
        llama.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")),
        pytest.raises(BragiError, match=message),
    ):
        llama.compose(**{"topic": "rain", "form": "heroic couplet"} | options)


def test_poems_and_traces_come_back_from_files(llama, tmp_path):
    g = MetricGenerator(llama.model, llama.tokenizer, lexicon={"fire": 1})
    (poem,) = g.compose("Zoë", Form([2, 3, 2], refrains={3: 1}), keep={1: "the fire"}, seed=4, particles=3, trace=True)
    poem.save(tmp_path / "poem.json")
    poem.trace.save(tmp_path / "trace.json")
    loaded = Poem.load(tmp_path / "poem.json")
    assert loaded == poem and Trace.load(tmp_path / "trace.json") == poem.trace
    assert g.compose(loaded.topic, loaded.form, seed=loaded.seed, **loaded.settings)[0].text == poem.text
    for text in (poem.to_json()[:-9], poem.to_json().replace('"syllables"', '"x"'), "[]"):
        with pytest.raises(BragiError, match="damaged|not a bragi poem"):
            Poem.from_json(text)


@pytest.mark.parametrize("way", ["particles", "beams"])
def test_a_trace_and_its_plots_match_a_recount(llama, way):
    form, prompt = Form([5, 0, 4, 5], rhyme="A-A"), "A poem:\n"
    if way == "beams":
        poem = llama(prompt, form=form, num_beams=4, trace=True)
    else:
        (poem,) = llama.compose(prompt=prompt, form=Form([4, 0, 4, 3]), trace=True, allow_dangling=True)
    start = llama.tokenizer.encode(prompt)
    ids = torch.tensor([start + [step.token_id for step in poem.trace.steps]])
    warper = SyllableRestrictionWarper(llama.tokenizer, poem.form, len(start), allow_dangling=way != "beams")
    with torch.no_grad():
        logits = llama.model(ids.to(llama.device)).logits[0, len(start) - 1 : -1].cpu()
    banned = torch.cat([warper(ids[:, : len(start) + step], row[None]).isinf() for step, row in enumerate(logits)])
    assert plot_masked(poem.trace).lines[0].get_ydata().tolist() == banned.sum(1).tolist()
    assert plot_masked_mass(poem.trace).lines[0].get_ydata() == pytest.approx(
        (logits.softmax(-1) * banned).sum(1), abs=1e-4
    )
    budgets = plot_budget(poem.trace).lines[0].get_ydata()
    for place, step in enumerate(poem.trace.steps):
        assert step.wanted[0].probability == pytest.approx(logits[place].softmax(-1).max().item(), abs=1e-4)
        assert [bool(each.reason) for each in step.wanted] == banned[place, logits[place].topk(5).indices].tolist()
        if step.token[:1] in tuple(" \n,.!?;:"):  # between words, the parser can count what is written
            line = "".join(each.token for each in poem.trace.steps[:place]).split("\n")[-1]
            assert budgets[place] == poem.form.counts[step.line - 1] - sum(scan(line).syllables)
    if way == "particles":
        generations = poem.trace.generations
        assert all(after.parents[after.chosen] == before.chosen for before, after in zip(generations, generations[1:]))
        assert generations[3].ess == pytest.approx(1 / sum(weight**2 for weight in generations[3].weights))
        assert len(plot_ancestry(poem.trace).lines[0].get_ydata()) == len(poem.trace)


def test_a_trace_records_an_overridden_ban(llama):
    assert llama("so", form=[2], min_new_tokens=40, trace=True).trace.steps[-1].overrode


def test_an_interrupt_leaves_the_generator_whole(llama):
    def interrupt(status):
        if "\n" in status.best().text:
            raise KeyboardInterrupt

    before = llama.compose("rain", "haiku")
    with pytest.raises(KeyboardInterrupt):
        llama.compose("rain", "haiku", on_step=interrupt)
    assert llama.compose("rain", "haiku") == before


def test_two_threads_share_a_generator(llama):
    def write(topic):
        return llama.compose(topic, "limerick", particles=4)[0].text, llama(topic, form="haiku", num_beams=2)

    topics = ["rain", "a Snorfle in the snow"] * 2
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(write, topics)) == list(map(write, topics))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(llama, dtype):
    g, form = MetricGenerator(copy.deepcopy(llama.model).to(dtype), llama.tokenizer), Form.named("couplet")
    assert (
        form.check(g.compose("rain", form, trace=True)[0].text).ok and form.check(g("so", form=form, do_sample=True)).ok
    )


def test_nan_logits_raise(llama):
    g = MetricGenerator(tiny_llama(llama.tokenizer), llama.tokenizer)
    g.model.lm_head.weight.data.fill_(torch.nan)
    for write in (lambda: g.compose("rain", [3]), lambda: g("so", form=[3], do_sample=True)):
        with pytest.raises(BragiError, match="NaN"):
            write()


def test_a_token_that_the_model_lacks_raises(merging):
    g = MetricGenerator(tiny_llama(merging.tokenizer), merging.tokenizer)
    g.model.lm_head = torch.nn.Linear(32, 300)
    with pytest.raises(BragiError, match="Line 1 cannot go on"):
        g.compose(prompt="a", form=[2], words=["people"], particles=1)


def test_running_out_of_context_raises(llama):
    g = MetricGenerator(tiny_llama(llama.tokenizer, max_position_embeddings=24), llama.tokenizer)
    for write in (
        lambda: g.compose(prompt="so", form=[16], words=["time"]),
        lambda: g("so", form=[16], words=["time"]),
    ):
        with pytest.raises(BragiError, match="context window ran out"):
            write()


def test_pickled_weights_are_not_loaded(llama, tmp_path):
    llama.model.config.save_pretrained(tmp_path)
    llama.tokenizer.save_pretrained(tmp_path)
    torch.save(llama.model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(BragiError, match="safetensors"):
        MetricGenerator.from_pretrained(tmp_path)


def test_without_a_network_a_downloaded_model_loads_and_another_is_refused(gpt2):
    script = """from bragi import BragiError, MetricGenerator
print(MetricGenerator.from_pretrained("openai-community/gpt2").compose("rain", [1], words=["rain"], free_tokens=[])[0])
try: MetricGenerator.from_pretrained("no/such-model")
except BragiError as error: print(error)"""
    with socket.socket() as deaf:  # bound and not listening, so every connection is refused
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "*"}
        done = subprocess.run([sys.executable, "-c", script], env=os.environ | hub, capture_output=True, text=True)
    assert done.stdout.lower().startswith("rain\n") and "network" in done.stdout and "Retry" not in done.stderr


def test_top_p_keeps_only_the_likeliest(llama):
    narrow, greedy = (
        llama.compose("rain", [6], particles=1, **options)[0] for options in ({"top_p": 1e-6}, {"temperature": 0})
    )
    assert narrow.text == greedy.text != llama.compose("rain", [6], particles=1, top_p=0.99, top_k=4096)[0].text


def test_settings_and_the_command_line(llama_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.ini").write_text(f"[bragi]\nmodel = {llama_folder}\nparticles = 3\nseed = 7")
    (poem,) = MetricGenerator.from_pretrained().compose("rain", [2])
    assert (poem.seed, poem.settings["particles"]) == (7, 3)
    (tmp_path / "song.txt").write_text("[Verse]\nthe garden gate\n\nis late", encoding="utf-16")
    main(["rain", "--like", "song.txt", "--rhyme"])
    assert [line[-3:] for line in capsys.readouterr().out.splitlines()] == ["(4)", "", "(2)"]
    for text, message in [
        ("[bragi]\nparticles", "settings.ini cannot be read"),
        ("[bragi]\nsed = 1", "no such setting"),
    ]:
        (tmp_path / "settings.ini").write_text(text)
        with pytest.raises(SystemExit, match=message):
            main(["rain"])
