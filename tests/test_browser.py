"""What people see in a real JupyterLab. The tests share one server, and most share one kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from conftest import need
from lab import command, jupyter_lab, wait_for_kernel
from playwright.sync_api import expect

from bragi import scan

expect.set_options(timeout=90_000)
SONG = "[Verse]\nLight the fire <b>now</b>\nand pay $5 or $6"
VERSE = "The kettle sings, the window glows,\nAnd pays $5 or $6\n\nBeyond the gate it snows"
STUDIO, EXPLORER, LIVE, SCANSION = range(4)  # the cells


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(need("chromium"), tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="module")
def page(lab, llama_folder):
    studio = f"""import time
from bragi import MetricGenerator, scan
from bragi.dashboards import LiveView, Studio, TraceExplorer
from bragi.progress import own_bars
with own_bars():
    g = MetricGenerator.from_pretrained({str(llama_folder)!r})
g.model.register_forward_pre_hook(lambda *_: time.sleep(0.1))  # slow enough to be stopped
Studio(g)"""
    explorer = "TraceExplorer(g.compose('rain', [3, 3], particles=2, trace=True, progress=True)[0])"
    live = "display(live := LiveView())\nprint(g.compose('snow', [4], particles=2, trace=True, on_step=live)[0])"
    return lab.run("dashboards", [studio, explorer, live, f"scan({VERSE!r})"])


def press(page, label):
    page.get_by_role("button", name=label, exact=True).and_(page.locator(".widget-button")).click()


def output(page, cell):
    return page.locator(".jp-CodeCell").nth(cell).locator(".jp-OutputArea")


def field(page, label):
    return output(page, STUDIO).get_by_label(label, exact=True)


def test_paste_write_explore_and_rewrite(page):
    field(page, "Form").select_option(label="a song that I paste")
    field(page, "Song").fill(SONG)
    expect(output(page, STUDIO).locator("[data-marks]").first).to_contain_text("Light")
    expect(page.locator(".jp-OutputArea b", has_text="now")).to_have_count(0)
    press(page, "Write")
    lines = page.locator(".widget-vbox:has(> .widget-label:has-text('Tick the lines')) > .widget-checkbox")
    expect(lines).to_have_count(2)
    first = lines.all_inner_texts()

    studio = output(page, STUDIO)
    summary, cursor = studio.get_by_text("syllables left"), studio.locator(".widget-gridbox > .widget-box")
    expect(summary).to_contain_text("Line 1 · 5 syllables left")
    start = cursor.bounding_box()["x"]
    studio.locator(".noUi-handle").press("End")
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
    expect(output(page, STUDIO).locator(".noUi-handle")).to_have_count(0)
    picture = output(page, STUDIO).locator("img.widget-image")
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


def copied(page, part):
    """What selecting all of `part` and pressing Ctrl+C puts on the clipboard."""
    page.bring_to_front()
    part.click()
    part.evaluate("node => getSelection().selectAllChildren(node)")
    page.keyboard.press("Control+C")
    return page.evaluate("navigator.clipboard.readText()").strip()


def test_a_poem_is_copied_without_its_marks(page):
    shown = output(page, SCANSION).locator(".jp-RenderedHTML")
    kettle = shown.locator("[data-marks]").nth(1)
    assert kettle.evaluate("node => getComputedStyle(node, '::before').content") == '"/"'
    assert copied(page, shown) == VERSE


def test_an_untrusted_tour_reads_and_copies_as_plain_verse(lab):
    tour = nbformat.read(Path(__file__).parent.parent / "nbs/guides/tour.ipynb", 4).cells
    fresh = nbformat.v4.new_output("display_data", {"text/html": scan(VERSE)._repr_html_()})
    lab.write("tour", [nbformat.v4.new_code_cell(outputs=[fresh]), *tour])
    page = lab.open("tour")
    shown = page.locator(".jp-OutputArea .jp-RenderedHTML")
    assert copied(page, shown.first).startswith(VERSE)
    expect(shown.locator("style")).to_have_count(0)  # so it is untrusted
    assert "Happy birthday dear Marvin," in shown.nth(1).inner_text()
    assert not re.search(r"\w[/×]|×", " ".join(shown.all_inner_texts()))
    page.close()


def reload(page):
    page.reload()
    wait_for_kernel(page)


def test_dashboards_survive_a_reload_and_leave_stills_after_the_kernel(page):
    studio, stills = output(page, STUDIO), page.locator(".bragi-still:visible")
    field(page, "Form").select_option(label="haiku")
    for button in ("Write", "Write another"):
        press(page, button)
        expect(studio.get_by_text("Writing…")).to_be_visible()
        expect(studio.get_by_text("Writing…")).to_have_count(0)
    line = studio.locator(".widget-vbox > .widget-checkbox").first.inner_text().strip()
    expect(studio.locator(".bragi-still")).to_contain_text(line)
    command(page, "docmanager:save")

    reload(page)
    expect(studio.locator(".noUi-handle")).to_be_visible()
    expect(output(page, EXPLORER).locator(".noUi-handle")).to_be_visible()
    expect(stills).to_have_count(0)
    assert not re.search("Loading widget|Error displaying|syllables/s", page.inner_text(".jp-Notebook"))

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()")
    reload(page)
    expect(page.get_by_text("Error displaying widget")).to_have_count(3)  # one for each dashboard, and all hidden
    assert "Error displaying" not in page.inner_text(".jp-Notebook")
    expect(stills.locator("img")).to_have_count(3)
    expect(stills.first).to_contain_text(line)
    expect(stills.last).to_contain_text(output(page, LIVE).locator(".jp-RenderedText").last.inner_text().strip())
