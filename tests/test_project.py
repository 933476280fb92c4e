"""The project's own shape: the layers, and the modules as exports of the notebooks."""

import ast
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = """errors memory progress storage verse settings verse_parsers constraint model transformer engines loading
critic decoding logit_warpers poem chat examples prompts author composing continuing metric_generator plots training
dashboards evaluation __main__""".split()
MODULES = [path for path in sorted((ROOT / "bragi").rglob("*.py")) if path.name not in ("__init__.py", "_modidx.py")]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_down_the_layers(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            package, *inner = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1])).split(".")
            if package == "bragi" and inner:
                assert LAYERS.index(inner[0]) <= LAYERS.index(parts[1]), node.module
            assert parts[1] != "verse" or package not in ("torch", "transformers")


def test_the_modules_are_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for init in (ROOT / "bragi").rglob("__init__.py"):  # the only files written by hand
        (copy := tmp_path / init.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(init, copy)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    ours, exported = (
        {path.relative_to(root): path.read_bytes() for path in (root / "bragi").rglob("*.py")}
        for root in (ROOT, tmp_path)
    )
    assert [str(path) for path in ours | exported if ours.get(path) != exported.get(path)] == [], "run `make export`"


def test_a_missing_extra_says_what_to_install():
    script = "import sys; sys.modules['lightning'] = None; import bragi.training"
    assert (
        'pip install ".[train]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
