"""Drive notebooks in a real JupyterLab, in Chromium."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import sync_playwright


class Lab:
    """A JupyterLab that serves `folder`, and a browser that looks at it."""

    def __init__(self, folder, url, token, browser):
        self.folder, self.url, self.token, self.browser = folder, url, token, browser

    def write(self, name, cells):
        """Save a notebook, which nobody has trusted. A cell may be given as its source."""
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / f"{name}.ipynb")

    def open(self, name):
        page = self.browser.new_page()
        page.goto(f"{self.url}/lab/workspaces/{name}/tree/{name}.ipynb?token={self.token}")
        wait_for_kernel(page)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        return page

    def run(self, name, cells):
        """A page on which a notebook of `cells` has been run."""
        self.write(name, cells)
        command(page := self.open(name), "notebook:run-all-cells")
        return page


def wait_for_kernel(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")


def command(page, name, **arguments):
    page.evaluate(
        "async ([name, arguments_]) => { await jupyterapp.commands.execute(name, arguments_) }", [name, arguments]
    )


@contextmanager
def jupyter_lab(chromium, folder, width=1280, height=900):
    for name, values in [
        ("apputils-extension/notification", {"fetchNews": "false"}),
        ("notebook-extension/tracker", {"windowingMode": "none"}),
    ]:
        (path := folder / f"settings/@jupyterlab/{name}.jupyterlab-settings").parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    options = f"""--no-browser --allow-root --ip=127.0.0.1 --port={port}
        --ServerApp.port_retries=0 --IdentityProvider.token={token}
        --LabApp.expose_app_in_browser=True --LabApp.extension_manager=readonly --log-level=ERROR
        --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate""".split()
    places = {
        "JUPYTER_DATA_DIR": str(folder / "data"),  # where it records which notebooks are trusted
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
    }
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=os.environ | places)
    try:
        while not _listening(port):
            assert server.poll() is None, "JupyterLab did not start"
            time.sleep(0.2)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium).new_context(
                viewport={"width": width, "height": height}, permissions=["clipboard-read", "clipboard-write"]
            )
            browser.set_default_timeout(120_000)
            yield Lab(folder, f"http://127.0.0.1:{port}", token, browser)
    finally:
        server.terminate()
        server.wait(60)


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
