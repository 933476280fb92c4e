"""Drive a notebook in a real JupyterLab, in Chromium."""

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


@contextmanager
def notebook_page(chromium, folder, cells, width=1280, height=900):
    """A page on which a notebook of `cells` has been told to run."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel),
        folder / "test.ipynb",
    )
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
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
    }
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=os.environ | places)
    try:
        while not _listening(port):
            assert server.poll() is None, "JupyterLab did not start"
            time.sleep(0.2)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": width, "height": height}
            )
            page.set_default_timeout(120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/test.ipynb?token={token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
            )
            page.evaluate(
                "() => { jupyterapp.shell.collapseLeft(); jupyterapp.commands.execute('notebook:run-all-cells') }"
            )
            yield page
    finally:
        server.terminate()
        server.wait(60)


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
