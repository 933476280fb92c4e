"""The dashboards and plots, from Python. `test_browser` has them in JupyterLab."""

from dataclasses import replace
from types import SimpleNamespace

import ipywidgets
import pandas as pd
import pytest

from bragi import Form, MetricGenerator, Poem
from bragi.dashboards import LiveView, Studio, TraceExplorer
from bragi.decoding.trace import Generation
from bragi.plots import plot_ancestry, plot_budget, plot_deviations
from bragi.verse.display import escape

SONG = "[Verse]\nLight the fire <b>now</b>\nand pay $5 or $6"


def test_the_studios_code_repeats_its_run(llama_folder):
    studio = Studio(MetricGenerator.from_pretrained(llama_folder))
    studio.form.value, studio.song.value, studio.topic.value = studio.form.options[-1], SONG, 'it\'s "odd"'
    studio.word.value, studio.require.value, studio.seed.value, studio.copy["stress"].value = "fire", "Zoë", 5, True
    studio.correct.click()
    studio.write.click()
    studio.wait()
    exec(studio.request().code(str(llama_folder)), names := {})
    assert names["poem"].text == studio.poems[0].text and names["poem"].form.counts[0] == 4


def test_text_stays_text_in_plots_and_tables(llama):
    (poem,) = llama.compose("<i>rain</i>", [2, 2], keep={1: "so <*> $_^$ so"}, particles=2, trace=True)
    explorer = TraceExplorer(poem, llama("so", form=[3], trace=True))
    explorer.slider.value = explorer.slider.max
    assert "&lt;*&gt;" in explorer.panes[0].text.value and "<i>" not in poem._repr_html_()
    assert not any(label.get_parse_math() for label in plot_budget(poem.trace).texts)


@pytest.fixture(scope="module")
def poem(llama):
    return llama.compose("rain", [3, 3, 3], particles=2, trace=True)[0]


def test_every_group_is_named_in_the_legend():
    names = ["_mine", "$a$", "_nolegend_", "plain"]
    ax = plot_deviations(pd.DataFrame({"decoder": names, "deviations": [[0, 1]] * 4}))
    assert [label.get_text() for label in ax.get_legend().get_texts()] == names


def test_ancestry_follows_a_population_that_grows_and_shrinks(poem):
    generations = [
        Generation([1.0], 1, [0, 0], 1),
        Generation([0.5] * 2, 2, [0, 0, 1, 1, 1], 4),
        Generation([0.2] * 5, 5, [4], 0),
    ]
    ax = plot_ancestry(replace(poem.trace, generations=generations))
    links = [link.tolist() for link in ax.collections[-1].get_segments()]
    assert len(links) == 6 and links[-1] == [[1, 4], [2, 0]] and ax.get_ylim()[1] >= 4


def test_the_explorer_shows_each_scorers_share(poem):
    first = replace(poem.trace.steps[0], scores={"<focus>": 1.0, "repetition": -3.0, "idle": 0.0})
    silent = replace(poem.trace.steps[1], scores={"idle": 0.0})
    explorer = TraceExplorer(replace(poem.trace, steps=[first, silent]))
    shown = explorer.panes[0].text.value
    assert "&lt;focus&gt;</span><span>+1.00</span><span>25%" in shown and "-3.00</span><span>75%" in shown
    explorer.play.value = 1
    assert "idle</span><span>+0.00</span><span>0%" in explorer.panes[0].text.value


@pytest.mark.parametrize("trace", [False, True])
def test_the_live_view_ends_on_the_returned_poem(llama, trace):
    live = LiveView()
    (poem,) = llama.compose("rain", [5, 5], particles=4, trace=trace, on_step=live)
    assert f">{escape(poem.text)}<" in live.text.value and ("<img" in live.still()) == trace


def test_the_live_view_follows_a_search_that_goes_back():
    live = LiveView()
    for text, finished in [("A long first try", False), ("A line", True)]:
        draft = SimpleNamespace(text=text, trace=None)
        live(SimpleNamespace(finished=finished, form=Form([2]), best=lambda draft=draft: draft))
        assert f">{text}<" in live.text.value


def test_effort_and_particles_are_asked_for_only_when_set(llama):
    studio = Studio(llama)
    studio.particles.value = ""
    assert not {"effort", "particles"} & set(studio.request().options)
    studio.effort.value, studio.particles.value = "high", 3
    assert "effort='high', particles=3" in studio.request().code("model")
    studio.particles.value = "many"
    studio.write.click()
    assert "Particles must be a whole number" in studio.message.value and not studio.write.disabled


def test_the_studio_marks_weak_lines_and_leaves_no_widget_behind(llama, poem, monkeypatch):
    monkeypatch.setattr(Poem, "line_scores", [0.4, 0.9, 0.1])
    monkeypatch.setattr(MetricGenerator, "compose", lambda *_, **__: [poem])
    studio, open_widgets = Studio(llama), []
    for _ in range(2):
        studio.again.click()
        studio.wait()
        open_widgets.append(len(ipywidgets.widgets.widget._instances))
    first, second, third = (mark.value for mark in studio.doubts.children[1:])
    assert "doubtful · 40%" in first and not second and "weakest · 10%" in third
    assert open_widgets[0] == open_widgets[1]
