"""`explore`: a plan with controls that solve it again."""

import json
from collections.abc import Hashable
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from explorer.errors import ExplorerError
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.plan.pins import Pins, normalize_pins
from explorer.plan.plan import Plan
from explorer.plan.summary.diff import Diff
from explorer.solver.arguments import default_budget
from explorer.solver.solve import check_names, least_memory, solve
from explorer.units import parse_bytes
from explorer.views.call import solve_call
from explorer.views.data import plan_data
from explorer.views.fragments import changes_html
from explorer.views.markup import packed_json
from explorer.widget.canvas import Canvas
from explorer.widget.comparisons import Comparisons, problem_of
from explorer.widget.controls import Controls
from explorer.widget.worker import Job, Worker


def explore(graph: Graph, cluster: Cluster, **options: Any) -> "Explorer":
    """A notebook widget that solves again as its controls change. It takes the options of `solve`.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> view = explorer.explore(graph, explorer.Cluster("h100", {"dp": 2}))  # a cell shows it
        >>> view.memory_budget = "1GiB"
        >>> view.plan.memory_budget
        1073741824
    """
    check_names(options)
    return Explorer(graph, cluster, options)


class Explorer(widgets.VBox):
    """A change is solved on another thread, and the latest wins. One that no plan fits shows why, and keeps the plan.

    Attributes:
        diff: What the last change of pins did to the plan.
    """

    def __init__(self, graph: Graph, cluster: Cluster, options: dict[str, Any]) -> None:
        plan = solve(graph, cluster, **options)
        self.diff: Diff | None = None
        self._graph, self._cluster = graph, cluster
        # With no budget given, it follows the GPU.
        self._options: dict[str, Any] = options | plan.options
        if options.get("memory_budget") is None:
            self._options["memory_budget"] = None
        self._ranged: Hashable = None
        self._failure: list[Exception] = []
        self._canvas, self.controls = Canvas(graph), Controls(plan, self._change)
        self.slider, self.toggle = self.controls.slider, self.controls.toggle
        self._solver = Worker(self._fail)
        self._comparisons = Comparisons(self._canvas, self._solver, self._report)
        canvas = self._canvas
        super().__init__([canvas.style, self.controls, canvas.status, canvas.headline, canvas])
        self._comparisons.show(plan, packed_json(plan_data(plan)), "")
        list(self._set_range(cluster, self._options))
        self.controls.show(cluster, self.memory_budget, self._options)
        canvas.say("")
        canvas.on_msg(lambda _, content, buffers: self._on_click(**content))

    @property
    def plan(self) -> Plan:
        """The plan on screen, once any change has been solved."""
        self._solver.wait()
        if self._failure:
            raise self._failure.pop()
        return self._comparisons.plan

    @property
    def solve_call(self) -> str:
        """Source that gives `plan` again."""
        return solve_call(self.plan)

    @property
    def memory_budget(self) -> int:
        budget = self._options["memory_budget"]
        return default_budget(self._cluster.gpu) if budget is None else budget

    @memory_budget.setter
    def memory_budget(self, budget: float | str | None) -> None:
        self._change(memory_budget=None if budget is None else parse_bytes("memory_budget", budget))

    @property
    def tf32(self) -> bool:
        return self._options["tf32"]

    @tf32.setter
    def tf32(self, enabled: bool) -> None:
        if enabled not in (True, False):
            raise ExplorerError(f"tf32 must be True or False, not {enabled!r}.")
        self._change(tf32=bool(enabled))

    @property
    def pins(self) -> Pins:
        return {glob: dict(placement) for glob, placement in self._options["pins"].items()}

    @pins.setter
    def pins(self, pins: Any) -> None:
        self._change(pins=normalize_pins(pins, self._cluster))

    def _change(self, **change: Any) -> None:
        # These change what the plan is compared with, and not the plan.
        if change.keys() & {"compared_recipe", "all_meshes"}:
            vars(self._comparisons).update(change)
            self._comparisons.refresh()
            return
        if change.keys() & {"gpu", "mesh"}:
            old = self._cluster
            gpu, mesh = change.pop("gpu", old.gpu), change.pop("mesh", old.mesh)
            self._cluster = Cluster(gpu, mesh, gpus_per_node=old.gpus_per_node, network=old.network, link=old.link)
            if gpu != old.gpu and self.memory_budget > default_budget(gpu):
                change["memory_budget"] = None
        self._options = self._options | change
        self.controls.show(self._cluster, self.memory_budget, self._options)
        self._canvas.say("Solving…")
        self._solver.submit(self._solve(self._cluster, self._options))

    def _solve(self, cluster: Cluster, options: dict[str, Any]) -> Job:
        try:
            plan = solve(self._graph, cluster, **options)
        except ExplorerError as error:
            yield
            self._canvas.say(f"{error}\nThe last plan is still shown.", error=True)
        else:
            yield
            detail, before, remark = packed_json(plan_data(plan)), self._comparisons.plan, ""
            if plan.request.pins != before.request.pins:
                self.diff = before.diff(plan)
                remark = changes_html(self.diff.summary, self.diff.changes, "What the change of pins did")
            yield
            self._comparisons.show(plan, detail, remark)
            self._canvas.say("" if options is self._options else "Solving…")
        yield
        yield from self._set_range(cluster, options)

    def _set_range(self, cluster: Cluster, options: dict[str, Any]) -> Job:
        """From the smallest plan to one that memory does not limit, or to what the GPU has if that is less."""
        if (problem := problem_of(cluster, options)) == self._ranged:
            return
        try:
            low = least_memory(self._graph, cluster, **options)
            yield
            unlimited = solve(self._graph, cluster, **{**options, "memory_budget": 2**60}).peak_memory
        except ExplorerError:  # the status line has said why, or the time limit is too short for more than the plan
            low, unlimited = self._comparisons.plan.peak_memory // 2, cluster.gpu.memory
        high = max(min(int(1.25 * unlimited), cluster.gpu.memory), options["memory_budget"] or 0, low)
        self._ranged = problem
        self.controls.set_range(low, high, self.memory_budget)

    def _on_click(self, action: str, value: Any) -> None:
        match action:
            case "shown":
                self._comparisons.watched = True
                self._comparisons.refresh()
            case "budget":
                self.memory_budget = value
            case "mesh":
                self.controls.mesh.value = value
            case "recipe":
                self.controls.recipe.value = value
            case "explain":
                self._comparisons.explain(value)
            case "pin" if explanation := self._comparisons.explanation:
                for alternative in explanation.alternatives:
                    if alternative.placement == json.loads(value):
                        self.pins = alternative.pins

    def _report(self, error: Exception) -> None:
        self._canvas.say(str(error) if isinstance(error, ExplorerError) else repr(error), error=True)

    def _fail(self, error: Exception) -> None:
        """A fault of ours while solving for the controls is raised by the next read of `plan`."""
        self._report(error)
        self._failure[:] = [error]

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_() | {"text/plain": repr(self)}, raw=True)
        self._canvas.display_snapshot()

    def __repr__(self) -> str:
        return repr(self._comparisons.plan)
