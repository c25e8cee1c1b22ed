"""The widget in JupyterLab and in Notebook 7, in Chromium. Starting them is slow, so one test has every check."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser import (
    BARS,
    chromium,
    from_plot,
    jupyterlab,
    part,
    run_all,
    selected,
    step_time,
    watched_page,
    zoom_in,
)
from tests.helpers import has_module, needs

pytestmark = pytest.mark.slow

CELLS = [
    "import explorer\nfrom tests.helpers import h100s, mlp_graph\ngraph = mlp_graph(8192, *[1024] * 7)",
    "view = explorer.explore(graph, h100s(2), tf32=False)\nview",
    "view.plan",
]


def shows_budget(view, budget):
    expect(view.get_by_role("textbox", name="Memory budget")).to_have_value(budget)
    expect(view.get_by_role("slider")).to_have_attribute("aria-valuetext", budget)


def type_budget(view, text):
    view.get_by_role("textbox", name="Memory budget").select_text()
    view.page.keyboard.type(text)
    view.page.keyboard.press("Enter")


def drawn_widget(page):
    view = page.locator(".explorer-widget")
    for plot in ("timeline", "runtime"):
        expect(part(view, plot).locator(BARS).first).to_be_visible()
    return view


def saved_outputs(page, folder):
    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    return [output.data for output in nbformat.read(folder / "view.ipynb", 4).cells[1].outputs]


def check_controls(page, view):
    expect(page.frame_locator(".explorer-frame").locator(BARS).first).to_be_attached()
    expect(page.locator(".explorer-headline:visible")).to_have_count(1)  # the snapshot's is hidden
    expect(view).to_contain_text("Click a point of the curve")
    expect(part(view, "recipes")).to_contain_text("fsdp")
    shows_budget(view, "69.3 GiB")
    peak = view.locator(".explorer-value").nth(1).text_content()
    mark = re.search(r"No faster beyond ([\d.]+)", view.locator(".explorer-track").text_content())
    assert float(mark[1]) == pytest.approx(float(peak.split()[0]), abs=0.11)

    part(view, "search").press_sequentially("net.0.weight")
    view.locator(".explorer-node").first.click()
    zoom = zoom_in(page, view)
    before, caption = step_time(view).text_content(), part(view, "timeline-caption").text_content()
    view.get_by_role("slider").press("Home")
    expect(step_time(view)).not_to_have_text(before)
    expect(part(view, "timeline-caption")).not_to_have_text(caption)
    assert from_plot(view, "timeline", "plot.layout.xaxis.range") == pytest.approx(zoom)
    expect(selected(view)).to_have_text("net.0.weight")

    least = view.get_by_role("textbox", name="Memory budget").input_value()
    view.get_by_role("combobox", name="Recompute").select_option("selective")  # here it needs more
    expect(view.get_by_role("status").first).to_contain_text(f"no plan fits in {least}")
    need = re.search(r"smallest needs (\S+ .iB)", view.get_by_role("status").first.text_content())[1]
    expect(view.locator(".explorer-mark")).to_be_visible()  # the range is that of the new settings
    shows_budget(view, least)
    view.get_by_role("slider").press("ArrowRight")
    expect(view).to_contain_text(f"of a budget of {need}")
    shows_budget(view, need)

    type_budget(view, "lots")
    expect(view.get_by_role("status").first).to_contain_text("'lots'")
    shows_budget(view, need)
    for change in (view.get_by_role("checkbox", name="tf32").click, lambda: view.get_by_role("slider").press("End")):
        before = step_time(view).text_content()
        change()
        expect(step_time(view)).not_to_have_text(before)
    expect(view).to_contain_text("of a budget of 79.2 GiB")
    view.get_by_role("button", name="Compare meshes").click()
    expect(part(view, "meshes").locator(BARS).first).to_be_visible()


def check_pins(page, view):
    view.get_by_role("button", name="This one only").press("Enter")
    rows = part(view, "explanation").locator("tbody tr:visible")
    expect(rows).to_have_count(3)
    for name, count in (("net.2.weight", 0), ("net.0.weight", 3)):
        part(view, "search").fill(name)
        view.locator(".explorer-node").first.press("Enter")
        expect(selected(view)).to_have_text(name)
        expect(rows).to_have_count(count)
    type_budget(view, "1MiB")
    expect(part(view, "status")).to_contain_text("no plan fits")
    pin = rows.filter(has_text="S(1)").get_by_role("button", name="Pin")
    assert 0 < part(view, "status").bounding_box()["y"] - pin.bounding_box()["y"] < 150
    pin.click()
    type_budget(view, "900")
    expect(part(view, "explanation")).to_contain_text("What the change of pins did")
    expect(view).to_contain_text("of a budget of 900.0 MiB")
    expect(page.locator("tr[aria-selected=true]").first).to_contain_text("S(1)")


def check_the_saved_plan_follows(page, folder, budget):
    view = drawn_widget(page)
    type_budget(view, budget)
    expect(view).to_contain_text(f"of a budget of {budget}")
    expect(page.locator("[class*=explorer-snapshot]")).to_contain_text(f"of a budget of {budget}")
    widget, snapshot = saved_outputs(page, folder)
    assert not re.search(r"\d", widget["text/plain"])
    for text in (snapshot["text/html"], snapshot["text/plain"]):
        assert step_time(view).text_content() in text and budget in text
    assert "net.0.weight" in snapshot["text/html"]


def check_it_says_when_the_kernel_is_gone(page):
    note = page.locator(".explorer-no-kernel").first
    expect(note).to_be_hidden()
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.locator(".explorer-widget").get_by_role("checkbox", name="tf32").click()
    expect(note).to_be_visible()


@pytest.mark.sweep
def test_a_notebook_from_its_first_run_to_an_untrusted_copy(tmp_path):
    needs(has_module("notebook"), "Notebook 7")
    with chromium() as browser, jupyterlab(tmp_path, CELLS) as url:
        page = watched_page(browser, viewport={"width": 1280, "height": 3600})
        run_all(page, url)
        view = drawn_widget(page)
        check_controls(page, view)
        check_pins(page, view)
        check_the_saved_plan_follows(page, tmp_path, "3.00 GiB")
        page.reload()
        check_the_saved_plan_follows(page, tmp_path, "4.00 GiB")
        # JupyterLab warns that its own plugins start slowly on a busy machine.
        assert [problem for problem in page.problems if not problem.startswith("Plugin ")] == []

        page.goto(url := url.replace("doc/tree", "notebooks"))
        check_the_saved_plan_follows(page, tmp_path, "5.00 GiB")
        assert page.evaluate("window.jupyterapp.name") == "Jupyter Notebook"
        check_it_says_when_the_kernel_is_gone(page)

        copy = nbformat.read(tmp_path / "view.ipynb", 4)
        del copy.cells[2]  # its signature no longer holds
        nbformat.write(copy, tmp_path / "copy.ipynb")
        page.goto(url.replace("view.ipynb", "copy.ipynb"))
        outputs = page.locator(".jp-OutputArea-output")
        expect(outputs).to_contain_text(["widget is not shown here", "The widget's last plan"])
        expect(outputs.last).to_contain_text("of a budget of 5.00 GiB")
        page.close()
