"""The report, the notebook display and the widget, in a real browser where that matters."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
import transformers
from playwright.sync_api import expect, sync_playwright
from torch import nn

import explorer
from explorer.units import format_time
from tests.helpers import Step, h100s, mlp_graph, needs

NASTY = "</script><b id=injected>&amp;"
DRAWN_BARS = ".barlayer .point path"


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    needs(chromium, "chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        yield browser.new_page(viewport={"width": 1280, "height": 2400})


def test_the_report_draws_offline_and_keeps_names_as_text(page, tmp_path):
    model = Step(lambda m, x: m.parts[NASTY](x).sum(), parts=nn.ModuleDict({NASTY: nn.Linear(512, 512)}))
    graph = explorer.capture(model, (torch.randn(64, 512),))
    graph.name = NASTY
    plan = explorer.solve(graph, explorer.Cluster("h100", {NASTY: 4}), recipe="fsdp", pins={"*bias": {NASTY: "R"}})
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.goto(url := plan.to_html(tmp_path / "report.html").as_uri())
    expect(page.locator(".explorer-value").first).to_have_text(format_time(plan.step_time))
    for figure in ("#timeline", "#runtime"):
        expect(page.locator(f"{figure} {DRAWN_BARS}").first).to_be_attached()
        assert NASTY in page.locator(figure).text_content()
    assert page.locator("#injected").count() == 0 and NASTY in page.title()
    page.fill("#search", "weight")
    expect(page.locator("tbody tr:visible td:first-child")).to_have_text(
        [f"parts.{NASTY}.weight", f"parts.{NASTY}.weight:gradient"]
    )
    assert (requests, problems) == ([url], [])


def test_the_headline_names_the_layout():
    graph = mlp_graph(256, 512, 2048, 512)
    sentences = {
        recipe: repr(explorer.solve(graph, h100s(2, 2), recipe=recipe)).splitlines()[1]
        for recipe in ("ddp", "hsdp", "fsdp+tp")
    }
    assert sentences == {
        "ddp": "Data parallel over dp and tp, weights replicated.",
        "hsdp": "Data parallel over dp and tp, weights sharded over tp.",
        "fsdp+tp": "Data parallel over dp, tensor parallel over tp, weights sharded over dp.",
    }


def test_the_widget_solves_again_and_keeps_its_plan_when_nothing_fits():
    graph, cluster = mlp_graph(8192, *[1024] * 7), h100s(2)
    view = explorer.explore(graph, cluster, tf32=False)
    roomy = view.plan
    view.slider.value = view.slider.min
    assert view.plan.peak_memory <= view.memory_budget < roomy.peak_memory and view.plan.step_time > roomy.step_time
    tight = view.plan
    view.tf32 = True
    assert view.toggle.value and view.plan.step_time < tight.step_time
    assert view.plan.program == explorer.solve(graph, cluster, memory_budget=view.memory_budget, tf32=True).program
    last = view.plan
    view.memory_budget = "1MiB"
    assert view.plan is last and any(
        "no plan fits in 1.00 MiB" in getattr(child, "value", "") for child in view.children
    )
    view.memory_budget = "1GiB"
    assert view.plan.memory_budget == 2**30


def test_the_quickstart_runs(tmp_path):
    try:
        transformers.utils.cached_file("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except OSError:
        needs(False, "the Hugging Face Hub")
    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks" / "quickstart.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}, timeout=300).execute()
    assert "Step time, predicted" in notebook.cells[1].outputs[-1].data["text/html"]
    assert "Largest relative error" in notebook.cells[-1].outputs[-1].data["text/plain"]
    assert explorer.load(tmp_path / "plan.json").tf32 and (tmp_path / "report.html").exists()


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab on loopback, with a notebook that shows a plan and a widget."""
    cells = [
        "import explorer\nfrom tests.helpers import h100s, mlp_graph",
        "graph = mlp_graph(8192, *[1024] * 7)\nexplorer.solve(graph, h100s(2))",
        "explorer.explore(graph, h100s(2))",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel),
        tmp_path / "view.ipynb",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--IdentityProvider.token=test",
        "--expose-app-in-browser",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = os.environ | {
        "JUPYTER_CONFIG_DIR": str(tmp_path),
        "JUPYTER_RUNTIME_DIR": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        try:
            while not list(tmp_path.glob("jpserver-*.json")):
                assert server.poll() is None
                time.sleep(0.2)
            time.sleep(1)
            yield f"http://127.0.0.1:{port}/doc/tree/view.ipynb?token=test"
        finally:
            server.terminate()


def test_in_jupyterlab_the_controls_redraw_the_plan(page, lab):
    slow = {"timeout": 120_000}
    page.goto(lab)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'", **slow
    )
    page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.frame_locator(".explorer-frame").locator(DRAWN_BARS).first).to_be_attached(**slow)
    widget = page.locator(".widget-vbox")
    expect(widget.locator(DRAWN_BARS).first).to_be_attached(**slow)
    step_time = widget.locator(".explorer-value").first
    for change in (widget.get_by_role("checkbox").click, lambda: widget.get_by_role("slider").press("Home")):
        before, bars = step_time.text_content(), widget.locator(DRAWN_BARS).count()
        change()
        expect(step_time).not_to_have_text(before, **slow)
    expect(widget.locator(DRAWN_BARS)).not_to_have_count(bars, **slow)
    expect(widget.locator(DRAWN_BARS).first).to_be_attached()
