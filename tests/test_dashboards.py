"""The dashboards, from Python and in a real browser."""

import pytest
from conftest import need
from lab import notebook_page
from playwright.sync_api import expect

from bragi import MetricGenerator
from bragi.dashboards import Studio, TraceExplorer
from bragi.plots import plot_budget

expect.set_options(timeout=90_000)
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
def page(llama_folder, tmp_path_factory):
    cell = f"""import time
from bragi import MetricGenerator
from bragi.dashboards import Studio
g = MetricGenerator.from_pretrained({str(llama_folder)!r})
g.model.register_forward_pre_hook(lambda *_: time.sleep(0.1))  # slow enough to be stopped
Studio(g)"""
    with notebook_page(need("chromium"), tmp_path_factory.mktemp("lab"), [cell]) as page:
        yield page


def press(page, label):
    page.get_by_role("button", name=label, exact=True).and_(page.locator(".widget-button")).click()


def field(page, label):
    return page.locator(".jp-OutputArea").get_by_label(label, exact=True)


def test_paste_write_explore_and_rewrite(page):
    field(page, "Form").select_option(label="a song that I paste")
    field(page, "Song").fill(SONG)
    expect(page.locator(".jp-OutputArea ruby").first).to_contain_text("Light")
    expect(page.locator(".jp-OutputArea b", has_text="now")).to_have_count(0)
    press(page, "Write")
    lines = page.locator(".widget-vbox:has(> .widget-label:has-text('Tick the lines')) > .widget-checkbox")
    expect(lines).to_have_count(2)
    first = lines.all_inner_texts()

    summary, cursor = page.get_by_text("syllables left"), page.locator(".widget-gridbox > .widget-box")
    expect(summary).to_contain_text("Line 1 · 5 syllables left")
    start = cursor.bounding_box()["x"]
    page.locator(".noUi-handle").press("End")
    expect(summary).to_contain_text("Line 2 · 0 syllables left")
    page.wait_for_function(
        f"document.querySelector('.widget-gridbox > .widget-box').getBoundingClientRect().x > {start + 100}"
    )

    lines.first.get_by_role("checkbox").check()
    press(page, "Write another")
    expect(lines.last).not_to_have_text(first[1])
    expect(lines.first).to_have_text(first[0])


def test_the_plots_grow_and_stop_works(page):
    field(page, "Form").select_option(label="villanelle")
    press(page, "Write")
    expect(page.get_by_text("Writing…")).to_be_visible()
    expect(page.locator(".noUi-handle")).to_have_count(0)
    picture = page.locator(".jp-OutputArea img")
    expect(picture).to_be_visible()
    expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))
    press(page, "Stop")
    expect(page.get_by_text("Stopped.")).to_be_visible()


def test_bad_input_is_explained_and_stays(page):
    field(page, "Form").select_option(label="a song that I paste")
    field(page, "Song").fill("привет")
    press(page, "Write")
    expect(page.locator(".jp-OutputArea").get_by_role("alert")).to_contain_text("Cyrillic")
    expect(field(page, "Song")).to_have_value("привет")
