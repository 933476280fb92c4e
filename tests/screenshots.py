"""Retake the pictures of the dashboards, in both themes: python tests/screenshots.py [FOLDER]"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from lab import jupyter_lab

SHOWN = {"studio", "studio-song", "explorer-dark", "training"}  # those that the docs use; FOLDER gets them all
SONG = "The ferry leaves at half past nine,\nAnd all my bags are in a line.\n\n[Chorus]\nCarry me over the bay (x2)"
CELLS = [
    """from tempfile import mkdtemp
from bragi import MetricGenerator
from bragi.dashboards import Studio, TraceExplorer
from bragi.dashboards.training_view import TrainingView
from bragi.training import train_transformer
g = MetricGenerator.from_pretrained()""",
    "TraceExplorer(*(g.compose('dogs', [6, 6, 7, 6], particles=p, trace=True, progress=False)[0] for p in (16, 1)))",
    "(view := TrainingView())",
    """poems = [f"The {name} sits {n} times\\nand waits." for name in ("cat", "owl", "hen") for n in range(70)]
train_transformer(poems, mkdtemp(), 150, d_model=32, callbacks=[view], enable_progress_bar=False);""",
    "Studio(g)",
]


def main(folder):
    with (
        TemporaryDirectory() as scratch,
        jupyter_lab(shutil.which("chromium"), Path(scratch), 1280, 1500) as lab,
    ):
        page = lab.run("pictures", CELLS)
        outputs = page.locator(".jp-OutputArea-output:has(.jupyter-widgets)")
        studio = outputs.filter(has_text="bragi Studio")

        def shoot(name, part, steps=0):
            for _ in range(steps):
                part.locator(".noUi-handle").press("ArrowRight", delay=100)
            for suffix, theme in [("", "Light"), ("-dark", "Dark")]:
                page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
                page.wait_for_timeout(3000)
                if folder or name + suffix in SHOWN:
                    part.screenshot(
                        path=Path(folder or Path(__file__).parent.parent / "nbs/images", f"{name}{suffix}.png")
                    )

        def write():
            studio.get_by_role("button", name="Write", exact=True).click()
            studio.get_by_text("Writing…").wait_for()
            studio.locator(".noUi-handle").wait_for()

        write()
        shoot("studio", studio, steps=8)
        studio.get_by_label("Topic").fill("my morning coffee")
        studio.get_by_label("Form").select_option(label="a song that I paste")
        studio.get_by_label("Song", exact=True).fill(SONG)
        for label in ("its beats", "its rhymes"):
            studio.get_by_label(label).check()
        write()
        shoot("studio-song", studio, steps=5)
        shoot("explorer", outputs.first, steps=6)
        shoot("training", outputs.filter(has_text="of 150"))


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else None)
