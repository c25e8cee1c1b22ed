"""The widget from Python, with no kernel or front end."""

import threading

import pytest

import explorer
from explorer.widget import explore as widget
from tests.helpers import h100s, least_memory, mlp_graph


@pytest.fixture(scope="module")
def graph():
    return mlp_graph(8192, *[1024] * 7)


def text_of(view):
    view.plan  # noqa: B018  # waits for the solver
    return "".join(getattr(child, "value", "") for child in view.children)


def test_a_setting_gives_its_plan_and_one_that_does_not_fit_keeps_the_last(graph):
    view = explorer.explore(graph, h100s(2), tf32=False)
    roomy = view.plan
    view.slider.value = view.slider.min
    tight = view.plan
    assert tight.peak_memory <= view.memory_budget < roomy.peak_memory and tight.step_time > roomy.step_time
    view.tf32 = True
    last = view.plan
    assert view.toggle.value and last.step_time < tight.step_time
    assert last.program == explorer.solve(graph, h100s(2), memory_budget=view.memory_budget, tf32=True).program
    view.memory_budget = "1MiB"
    assert view.plan is last and "no plan fits in 1.00 MiB" in text_of(view)
    view.memory_budget = "1GiB"
    assert view.plan.memory_budget == 2**30 and "no plan fits" not in text_of(view)
    for name, value in (("memory_budget", "lots"), ("tf32", "yes"), ("pins", {"*": {"pp": "R"}})):
        with pytest.raises(explorer.ExplorerError):
            setattr(view, name, value)
    assert (view.memory_budget, view.tf32, view.pins) == (2**30, True, {})


def test_a_change_returns_at_once_and_the_latest_wins(graph, monkeypatch):
    view = explorer.explore(graph, h100s(2))
    started, may_go_on, budgets = threading.Event(), threading.Event(), []

    def held(*args, **options):
        budgets.append(options["memory_budget"])
        started.set()
        assert may_go_on.wait(60)
        return explorer.solve(*args, **options)

    monkeypatch.setattr(widget, "solve", held)
    view.memory_budget = "1GiB"
    assert started.wait(60)
    for budget in ("2GiB", "3GiB", "4GiB"):
        view.memory_budget = budget
    may_go_on.set()
    assert view.plan.memory_budget == 4 * 2**30 and budgets == [2**30, 4 * 2**30]


def test_the_menus_change_the_problem_and_the_call_follows(graph):
    view = explorer.explore(graph, h100s(2, 2, link="100GB/s"))
    view.controls.mesh.value, view.controls.gpu.value, view.controls.recompute.value = "dp=4", "T4", "none"
    plan = view.plan
    assert plan.cluster == explorer.Cluster("t4", {"dp": 4}, link="100GB/s") and plan.request.recompute == "none"
    assert plan.memory_budget < plan.cluster.gpu.memory
    least = least_memory(graph, plan.cluster, recompute="none") / 2**20
    assert least <= view.slider.min < least + view.slider.step
    exec(view.solve_call, scope := {"explorer": explorer, "graph": graph})
    assert scope["plan"].program == plan.program


def test_a_pin_gives_a_diff(graph):
    view = explorer.explore(graph, h100s(2))
    before = view.plan
    view.pins = {"net.0.weight": {"dp": "S(1)"}}
    assert view.plan.placements["net.0.weight"] == {"dp": "S(1)"} != before.placements["net.0.weight"]
    assert (view.diff.before, view.diff.after) == (before, view.plan) and "S(1)" in repr(view.diff)
    view.controls.unpin.click()
    assert view.plan.program == before.program


def test_a_fault_on_the_solving_thread_is_not_lost(graph, monkeypatch):
    view = explorer.explore(graph, h100s(2))
    monkeypatch.setattr(widget, "solve", lambda *args, **options: 1 / 0)
    view.tf32 = True
    with pytest.raises(ZeroDivisionError):
        view.plan  # noqa: B018
