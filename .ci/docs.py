"""Build the site, `docs/` and `README.md` from the notebooks. With --check, fail if the committed ones differ."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from html import unescape
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urlsplit

from nbdev.quarto_render import render_quarto

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r'(?:(?<=\]\()|(?<=href=")|(?<=src="))[^\s)"]+(?=[)"])')

# nbdev's links to the source need a git host, and it names a notebook's own types as if they were a script's.
UNHOSTED = re.compile(r"\[source\]\(/blob/[^)]*\)\{[^}]*\}|__main__\.(?=[A-Z_])")
# Quarto adds these to any page with HTML output, in case it is a widget. None is.
WIDGET_LOADERS = re.compile(
    r'<script src="https://[^"]*/(?:require|jquery)\.min\.js".*?</script>|<script[^>]*>define\(.jquery.*?</script>'
)
REMOTE_SCRIPT = re.compile(r'<script[^>]* src="((?:https?:)?//[^"]*)"')
HOW_TO_OPEN = "To read the site, run `python -m http.server -b 127.0.0.1 -d _site` and open http://127.0.0.1:8000."


def links(page: Path) -> list[str]:
    text = re.sub(r"```.*?```|<script.*?</script>|<code.*?</code>", "", page.read_text(encoding="utf-8"), flags=re.S)
    return [unescape(link) for link in LINK.findall(text) if not urlsplit(link).scheme]


@cache
def anchors(page: Path) -> set[str]:
    return set(re.findall(r'id="([^"]*)"', page.read_text(encoding="utf-8")))


def broken_links(pages: list[Path]) -> list[str]:
    broken = []
    for page in pages:
        for link in links(page):
            path, anchor = unquote(urlsplit(link).path), urlsplit(link).fragment
            target = page.parent / path if path else page
            anchored = anchor and target.suffix == ".html" and target.exists()
            if not target.exists() or (anchored and anchor not in anchors(target.resolve())):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    return broken


def plain_outputs(notebook: Path) -> None:
    """A git host strips the styles from HTML, so Markdown pages show the text of a poem or a table."""
    data = json.loads(notebook.read_bytes())
    for cell in data["cells"]:
        for output in cell.get("outputs", ()):
            html = "".join((shown := output.get("data", {})).get("text/html", ""))
            has_no_text = "".join(shown.get("text/plain", "")).startswith("<IPython.")
            if "<table" in html or (html and has_no_text):
                shown["text/html"] = re.sub(r"<style.*?</style>\n?", "", html, flags=re.S).splitlines(keepends=True)
            elif "text/plain" in shown:
                shown.pop("text/html", None)
    notebook.write_text(json.dumps(data))


def relinked(text: str, prefix: str = "") -> str:
    """Point links at Markdown pages. nbdev's links to a name start from the site's root."""

    def mend(match: re.Match[str]) -> str:
        link = match[0]
        return (
            link if urlsplit(link).scheme or link[0] == "#" else prefix + re.sub(r"\.(ipynb|html)(?=#|$)", ".md", link)
        )

    parts = re.split(r"(```.*?```)", text, flags=re.S)
    return "".join(part if part.startswith("```") else LINK.sub(mend, part) for part in parts)


def render_markdown(source: Path) -> dict[str, bytes]:
    """The pages and their pictures, by their paths in the checkout."""
    pages = sorted(source.rglob("*.ipynb"))
    for page in pages:
        plain_outputs(page)

    def render(share: list[Path]) -> dict[str, bytes]:
        with TemporaryDirectory() as scratch:
            shutil.copytree(source, scratch, dirs_exist_ok=True)
            project = {"render": [str(page.relative_to(source)) for page in share], "output-dir": "_out"}
            Path(scratch, "_quarto.yml").write_text(
                json.dumps({"project": project, "format": {"gfm": {"wrap": "none"}}})
            )
            subprocess.run(["quarto", "render", "--quiet"], cwd=scratch, check=True)
            out = Path(scratch, "_out")
            names = {path: path.relative_to(out).as_posix().replace(".html.md", ".md") for path in out.rglob("*.*")}
            return {f"docs/{name}": path.read_bytes() for path, name in names.items()}

    with ThreadPoolExecutor(2) as pool:
        files = {name: data for part in pool.map(render, [pages[::2], pages[1::2]]) for name, data in part.items()}
    files["README.md"] = relinked(files["docs/index.md"].decode(), "docs/").encode()
    return {
        name: relinked(data.decode()).encode() if name.startswith("docs/") and name.endswith(".md") else data
        for name, data in files.items()
    }


def render_site() -> list[str]:
    """Write `_site/`, and return what is wrong with it."""
    render_quarto(ROOT / "_proc", ROOT / "_site", n_workers=2)
    problems, sidebar = [], (ROOT / "_site/index.html").read_text(encoding="utf-8")
    for page in (ROOT / "_site").rglob("*.html"):
        text, name = (
            WIDGET_LOADERS.sub("", page.read_text(encoding="utf-8")),
            page.relative_to(ROOT / "_site").as_posix(),
        )
        page.write_text(text, encoding="utf-8")
        problems += [f"{name} loads a script from elsewhere: {url}" for url in REMOTE_SCRIPT.findall(text)]
        if f'href="./{name}"' not in sidebar:
            problems.append(f"{name} is not in the sidebar: add it to nbs/_quarto.yml")
    return problems


def main() -> None:
    if not shutil.which("quarto"):
        sys.exit("The docs need Quarto on the PATH. See CONTRIBUTING.md.")
    shutil.rmtree(ROOT / "_proc", ignore_errors=True)
    subprocess.run([Path(sys.executable).with_name("nbdev-proc-nbs")], cwd=ROOT, check=True)
    for page in (ROOT / "_proc").rglob("*.ipynb"):
        page.write_text(UNHOSTED.sub("", page.read_text(encoding="utf-8")), encoding="utf-8")
    problems = render_site()
    with TemporaryDirectory() as scratch:
        shutil.copytree(
            ROOT / "_proc", scratch, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".quarto", "*_files")
        )
        files = render_markdown(Path(scratch))
    if "--check" in sys.argv:
        kept = [ROOT / "README.md", *(ROOT / "docs").rglob("*.*")]
        committed = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in kept}
        stale = [name for name in files | committed if files.get(name) != committed.get(name)]
        problems += [f"{name} is stale: run `make docs`" for name in stale]
    else:
        shutil.rmtree(ROOT / "docs", ignore_errors=True)
        for name, data in files.items():
            (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (ROOT / name).write_bytes(data)
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *(ROOT / "_site").rglob("*.html")]
    problems += [f"broken link in {where}" for where in broken_links(pages)]
    print("\n".join(problems) or f"{len(pages)} pages are up to date, with no broken link.\n{HOW_TO_OPEN}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
