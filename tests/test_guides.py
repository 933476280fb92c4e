"""The guides' slow cells still run, here with a tiny model in place of the default."""

from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = Path(__file__).parent.parent / "nbs"


@pytest.mark.parametrize(
    "name", ["index", "guides/tour", "guides/cookbook", "guides/dashboards", "guides/how_it_works"]
)
def test_guide_runs(name, llama_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.ini").write_text(f"[bragi]\nmodel = {llama_folder}\nparticles = 2")
    names = {}
    for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells:
        if cell.cell_type == "code" and "#| eval: false" not in cell.source:
            exec(cell.source, names)
    assert names["g"].name == str(llama_folder)
