"""The reports as files and the widget in JupyterLab, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

import explorer
from explorer.units import format_bytes, format_time
from tests.browser import BARS, PATIENCE, chromium, click_on, jupyterlab, part, point_at, run_all, watched_page
from tests.helpers import h100s, mlp_graph
from tests.view_models import NASTY, nasty_plan, transformer

pytestmark = pytest.mark.slow

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened
        # JupyterLab warns that its own plugins start slowly on a busy machine.
        assert [problem for problem in opened.problems if not problem.startswith("Plugin ")] == []


def open_report(page, thing, folder):
    page.goto(url := thing.to_html(folder / "report.html").as_uri())
    for plot in ("timeline", "runtime"):
        expect(part(page, plot).locator(BARS).first).to_be_attached()
    assert page.requests_made == [url]


def step_time(scope):
    return scope.locator(".explorer-value:visible").first


def selected(scope):
    return scope.locator(".explorer-name")


def from_plot(scope, name, expression):
    return part(scope, name).evaluate(f"(plot) => {expression}")


def longest_bar(scope, name):
    bars = part(scope, name).locator(BARS)
    widths = bars.evaluate_all("(found) => found.map((bar) => bar.getBoundingClientRect().width)")
    return bars.nth(widths.index(max(widths)))


def zoom_in(page, scope):
    """Drags over the middle of the timeline, and returns the new range."""
    x, y = point_at(page, part(scope, "timeline").locator(".nsewdrag").first)
    page.mouse.down()
    page.mouse.move(x + 120, y, steps=4)
    page.mouse.up()
    page.wait_for_function("document.querySelector('[data-part=timeline]').layout.xaxis.range[0] > 0")
    return from_plot(scope, "timeline", "plot.layout.xaxis.range")


def test_names_stay_text_in_every_view(page, tmp_path):
    open_report(page, nasty_plan(), tmp_path)
    for name in ("headline", "timeline", "tree", "selected", "runtime"):
        assert NASTY in part(page, name).text_content()
    point_at(page, longest_bar(page, "timeline"))
    expect(page.locator(".hovertext")).to_contain_text(f"parts.{NASTY}")
    part(page, "search").fill(f"{NASTY}.weight")
    expect(page.locator(".explorer-node td:first-child")).to_have_text(
        [f"parts.{NASTY}.weight{end}" for end in ("", ":gradient")]
    )
    assert page.locator("#injected").count() == 0 and NASTY in page.title()


def test_a_plans_report_shows_its_figures_and_a_click_selects_in_every_view(page, tmp_path):
    plan = explorer.solve(transformer(), h100s(2, 2), recipe="fsdp+tp", recompute="selective")
    open_report(page, plan, tmp_path)
    expect(step_time(page)).to_have_text(format_time(plan.step_time))
    for note in plan.notes:
        expect(part(page, "headline")).to_contain_text(note)
    expect(part(page, "tree")).to_contain_text("0–3 ×4")
    for by in ("op", "phase", "node", "module"):
        page.get_by_role("button", name=f"By {by}").click()
        milliseconds = from_plot(page, "runtime", "plot.data.flatMap((trace) => trace.x)")
        assert sum(milliseconds) == pytest.approx(plan.step_time * 1e3, rel=1e-4)

    exposed = "plot.data.find((trace) => trace.uid === 'exposed').x"
    for button, simulation in (("Before overlap", plan.before_overlap), ("After overlap", plan.simulation)):
        page.get_by_role("button", name=button).click()
        assert sum(from_plot(page, "timeline", exposed)) == pytest.approx(simulation.exposed_comm_time * 1e3, rel=1e-3)
    expect(part(page, "timeline")).to_contain_text(f"peak {format_bytes(plan.peak_memory)}")

    click_on(page, longest_bar(page, "timeline"))
    expect(part(page, "timeline-selected")).to_contain_text("marks")
    name = selected(page).text_content()
    node = plan.nodes().set_index("name").loc[name]
    assert name in page.locator(".hovertext").text_content()
    cells = page.locator("tr[aria-selected=true] td").all_text_contents()
    assert cells[1:5] == [
        node.placement["dp"],
        node.placement["tp"],
        *("×".join(map(str, s)) for s in (node["shape"], node.local_shape)),
    ]
    expect(part(page, "runtime")).to_contain_text(f"▶ {re.sub(r'[0-9]', '*', node.module)}")

    part(page, "search").fill("stack.2.e.w")
    page.locator(".explorer-node").first.click()
    expect(selected(page)).to_have_text("stack.2.e.weight")
    expect(part(page, "selected")).to_contain_text("all_gather over dp")
    layout = plan.layout(plan.graph.parameters["stack.2.e.weight"].node)
    for rank, text in enumerate(page.locator(".explorer-mesh g title").all_text_contents()):
        box = layout.box((4096, 1024), (2, 2), divmod(rank, 2))
        assert text.endswith(f"[{', '.join(f'{cut.start}:{cut.stop}' for cut in box)}]")
    assert rank == 3

    with page.expect_download() as download:
        part(page, "perfetto").click()
    exported, saved = (
        json.loads(path.read_text())["traceEvents"]
        for path in (download.value.path(), plan.save_trace(tmp_path / "t.json"))
    )
    for ours, theirs in zip(exported, saved, strict=True):
        assert ours == theirs | {key: pytest.approx(theirs[key], abs=0.5) for key in ("ts", "dur") if key in theirs}


def test_a_frontiers_controls_work_with_no_python(page, tmp_path):
    graph, cluster = mlp_graph(8192, *[1024] * 7), h100s(2)
    plans = explorer.frontier(graph, cluster, points=4, tf32=False)
    open_report(page, plans, tmp_path)
    expect(step_time(page)).to_have_text(format_time(plans[-1].step_time))
    part(page, "search").fill("net.4:matmul")
    page.locator(".explorer-node").first.click()
    zoom = zoom_in(page, page)

    page.locator("input[type=range]").press("Home")
    expect(step_time(page)).to_have_text(format_time(plans[0].step_time))
    expect(part(page, "timeline")).to_contain_text(f"peak {format_bytes(plans[0].peak_memory)}")
    assert from_plot(page, "timeline", "plot.layout.xaxis.range") == pytest.approx(zoom)
    expect(selected(page)).to_have_text("net.4:matmul")

    page.get_by_role("checkbox", name="tf32").check()
    with_tf32 = explorer.solve(graph, cluster, memory_budget=plans[0].memory_budget, tf32=True)
    expect(step_time(page)).to_have_text(format_time(with_tf32.step_time))
    expect(part(page, "timeline-caption")).to_contain_text(f"in {format_time(with_tf32.step_time)}")
    page.get_by_role("checkbox", name="tf32").uncheck()
    click_on(page, part(page, "curve").locator(".scatterlayer .trace").last.locator(".point").last)
    expect(page.locator("[data-control=budget]")).to_have_text(format_bytes(plans[-1].memory_budget))


def test_a_click_picks_a_mesh(page, tmp_path):
    plans = explorer.compare_meshes(mlp_graph(512, 4096, 4096, 4096), h100s(2, 2))
    open_report(page, plans, tmp_path)
    click_on(page, part(page, "meshes").locator(BARS).nth(1))
    expect(page.locator(".explorer-title")).to_contain_text(str(plans[1].cluster))
    expect(part(page, "tree").locator("th")).to_have_count(5 + len(plans[1].cluster.mesh))


CELLS = [
    "import explorer\nfrom tests.helpers import h100s, mlp_graph\ngraph = mlp_graph(8192, *[1024] * 7)",
    "view = explorer.explore(graph, h100s(2), tf32=False)\nview",
    "view.plan",
]


def test_in_jupyterlab_the_controls_solve_again_and_the_saved_notebook_keeps_the_plan(page, tmp_path):
    page.set_viewport_size({"width": 1280, "height": 3200})
    with jupyterlab(tmp_path, CELLS) as url:
        run_all(page, url)
        view = page.locator(".widget-vbox").first
        for plot in ("timeline", "runtime"):
            expect(part(view, plot).locator(BARS).first).to_be_visible()
        expect(page.frame_locator(".explorer-frame").locator(BARS).first).to_be_attached()
        expect(page.locator(".explorer-headline:visible")).to_have_count(1)  # the snapshot's is hidden
        expect(view).to_contain_text("Click a point of the curve")
        expect(view).to_contain_text("Time vs. best recipe")

        part(view, "search").press_sequentially("net.0.weight")
        view.locator(".explorer-node").first.click()
        zoom = zoom_in(page, view)
        before, caption = step_time(view).text_content(), part(view, "timeline-caption").text_content()
        view.get_by_role("slider").press("Home")
        expect(step_time(view)).not_to_have_text(before)
        expect(part(view, "timeline-caption")).not_to_have_text(caption)
        assert from_plot(view, "timeline", "plot.layout.xaxis.range") == pytest.approx(zoom)
        expect(selected(view)).to_have_text("net.0.weight")

        for change in (view.get_by_role("checkbox").click, lambda: view.get_by_role("slider").press("End")):
            before = step_time(view).text_content()
            change()
            expect(step_time(view)).not_to_have_text(before)
        view.get_by_role("button", name="Compare meshes").click()
        expect(part(view, "meshes").locator(BARS).first).to_be_visible()

        view.get_by_role("button", name="This one only").click()
        rows = part(view, "explanation").locator("tbody tr")
        expect(rows).to_have_count(3)
        rows.filter(has_text="S(1)").get_by_role("button", name="Pin").click()
        expect(part(view, "explanation")).to_contain_text("What the change of pins did")
        expect(page.locator("tr[aria-selected=true]").first).to_contain_text("S(1)")
        expect(page.locator("[class*=explorer-snapshot]")).to_contain_text("Pinned: net.0.weight dp=S(1)")

        notebook = page.evaluate("window.jupyterapp.shell.currentWidget.model.toJSON()")  # what a save writes
        saved = "".join(notebook["cells"][1]["outputs"][-1]["data"]["text/html"])
        assert step_time(view).text_content() in saved and "Pinned: net.0.weight dp=S(1)" in saved
        page.goto("about:blank")
