"""Chromium, and a Jupyter server on loopback."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.helpers import needs

ROOT = Path(__file__).parents[1]
PATIENCE = 60_000  # milliseconds, for a busy machine
BARS = ".barlayer .point path"
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}

expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    needs(path, "chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


def watched_page(browser, **options):
    """A page at a laptop's width. `problems` has its errors and warnings, and `requests_made` all that it fetched."""
    page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
    page.set_default_timeout(PATIENCE)
    page.problems, page.requests_made = [], []
    page.on("console", lambda message: message.type in ("error", "warning") and page.problems.append(message.text))
    page.on("pageerror", lambda error: page.problems.append(error.stack or error.message))
    page.on("request", lambda request: page.requests_made.append(request.url))
    return page


def part(scope, name):
    return scope.locator(f'[data-part="{name}"]')


def step_time(scope):
    return scope.locator(".explorer-value:visible").first


def selected(scope):
    return scope.locator(".explorer-name")


def from_plot(scope, name, expression):
    return part(scope, name).evaluate(f"(plot) => {expression}")


def point_at(page, element):
    """plotly lays a transparent layer over its shapes, so the pointer goes to a shape's place."""
    element.evaluate("(shape) => shape.closest('.js-plotly-plot').scrollIntoView({block: 'center'})")
    box = element.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y, steps=3)
    return x, y


def click_on(page, element):
    point_at(page, element)
    page.locator(".hoverlayer .hovertext").first.wait_for(state="attached")
    page.mouse.down()
    page.mouse.up()


def zoom_in(page, scope, name="timeline"):
    """Drags from the middle of a plot, and returns the new range."""
    before = from_plot(scope, name, "plot.layout.xaxis.range")
    x, y = point_at(page, part(scope, name).locator(".nsewdrag").first)
    page.mouse.down()
    page.mouse.move(x + 120, y + 50 * (name != "timeline"), steps=4)
    page.mouse.up()
    until(page, name, f"plot.layout.xaxis.range[0] > {before[0]}")
    return from_plot(scope, name, "plot.layout.xaxis.range")


def until(page, name, condition):
    page.wait_for_function(f"((plot) => {condition})(document.querySelector('[data-part={name}]'))")


@contextmanager
def jupyterlab(folder, cells):
    """The address of a notebook with these cells, which is `view.ipynb` in the folder.

    With "notebooks" for "doc/tree" in it, it opens in Notebook 7, on the same kernel.
    """
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel)
    nbformat.write(notebook, folder / "view.ipynb")
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--IdentityProvider.token=test",
        "--expose-app-in-browser",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"), str(folder))
    environment = os.environ | homes | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=environment) as server:
        try:
            while not (found := [path for path in folder.glob("jpserver-*.json") if path.stat().st_size]):
                assert server.poll() is None
                time.sleep(0.2)
            yield f"{json.loads(found[0].read_text())['url']}doc/tree/view.ipynb?token=test"
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(20)
            server.kill()  # an idle worker thread sometimes keeps it from exiting


def run_all(page, url):
    page.goto(url)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
    command(page, "notebook:run-all-cells")


def command(page, name, **arguments):
    page.evaluate("([name, args]) => void window.jupyterapp.commands.execute(name, args)", [name, arguments])
