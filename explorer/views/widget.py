"""`explore`: a plan with controls that solve it again."""

import html
import math
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from explorer.errors import ExplorerError, InfeasibleError
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.plan.plan import Plan
from explorer.solver.solve import solve
from explorer.units import binary_unit, parse_bytes
from explorer.views.figures import runtime_figure, timeline_figure
from explorer.views.folded import folded_nodes
from explorer.views.report import asset, headline_html, placements_html


def explore(graph: Graph, cluster: Cluster, **options: Any) -> "Explorer":
    """A notebook widget with a memory slider and a tf32 toggle. It takes the options of `solve`."""
    return Explorer(graph, cluster, options)


class Explorer(widgets.VBox):
    """`plan` is the plan on screen. A setting that no plan fits shows why, and keeps the last plan."""

    def __init__(self, graph: Graph, cluster: Cluster, options: dict[str, Any]) -> None:
        self.plan: Plan = solve(graph, cluster, **options)
        self._options: dict[str, Any] = options | {"memory_budget": self.plan.memory_budget, "tf32": self.plan.tf32}
        self._moving_controls = False
        low, high = self._range()
        if options.get("memory_budget") is not None:
            high = max(high, self.memory_budget)
        unit, self._scale = binary_unit(low)
        step = 10.0 ** math.floor(math.log10(max(high - low, low / 10) / self._scale / 50))
        self.slider = widgets.FloatSlider(
            min=math.ceil(low / self._scale / step) * step,
            max=math.ceil(high / self._scale / step) * step + step,
            step=step,
            description=f"Memory ({unit})",
            continuous_update=False,
            style={"description_width": "initial"},
            layout={"width": "60%"},
        )
        self.toggle = widgets.Checkbox(description="tf32", indent=False, layout={"width": "80px"})
        self._status, self._headline, self._placements = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._timeline, self._runtime = go.FigureWidget(), go.FigureWidget()
        for figure in (self._timeline, self._runtime):
            figure._config = {"responsive": True, "displayModeBar": False}  # it has no public setter
        super().__init__(
            [
                widgets.HTML(f"<style>{asset('style.css')}</style>"),
                widgets.HBox([self.slider, self.toggle]),
                self._status,
                self._headline,
                self._timeline,
                self._runtime,
                self._placements,
            ]
        )
        self._move_controls()
        self._draw()
        self.slider.observe(lambda change: self._on_control(memory_budget=round(change.new * self._scale)), "value")
        self.toggle.observe(lambda change: self._on_control(tf32=change.new), "value")

    @property
    def memory_budget(self) -> int:
        return self._options["memory_budget"]

    @memory_budget.setter
    def memory_budget(self, budget: float | str) -> None:
        self._change(memory_budget=parse_bytes("memory_budget", budget))

    @property
    def tf32(self) -> bool:
        return self._options["tf32"]

    @tf32.setter
    def tf32(self, enabled: bool) -> None:
        if enabled not in (True, False):
            raise ExplorerError(f"tf32 must be True or False, not {enabled!r}.")
        self._change(tf32=bool(enabled))

    def _range(self) -> tuple[int, int]:
        """From the smallest plan to the one that memory does not limit, or to what the GPU has if that is less."""
        graph, cluster = self.plan.graph, self.plan.cluster
        options: dict[str, Any] = self._options | {"time_limit": None}
        del options["memory_budget"]
        low = 1
        try:
            solve(graph, cluster, memory_budget=low, **options)
        except InfeasibleError as error:
            low = error.min_memory
        unlimited = solve(graph, cluster, memory_budget=2**60, **options).peak_memory
        high = min(1.25 * unlimited, cluster.gpu.memory)
        return low, int(max(high, low))

    def _on_control(self, **change: Any) -> None:
        if not self._moving_controls:
            self._change(**change)

    def _move_controls(self) -> None:
        self._moving_controls = True
        self.slider.value, self.toggle.value = self.memory_budget / self._scale, self.tf32
        self._moving_controls = False

    def _change(self, **change: Any) -> None:
        self._options |= change
        self._move_controls()
        self._say("Solving…")
        try:
            self.plan = solve(self.plan.graph, self.plan.cluster, **self._options)
        except ExplorerError as error:
            self._say(f"{error}\nThe last plan is still shown.")
        else:
            self._draw()
            self._say("")

    def _say(self, message: str) -> None:
        self._status.value = f'<p class="explorer explorer-note">{html.escape(message)}</p>' if message else ""

    def _draw(self) -> None:
        nodes = folded_nodes(self.plan)
        self._headline.value = headline_html(self.plan)
        self._placements.value = placements_html(self.plan, nodes)
        for widget, figure in ((self._timeline, timeline_figure(self.plan)), (self._runtime, runtime_figure(nodes))):
            widget.data = ()
            widget.add_traces(figure.data)
            widget.update_layout(figure.layout)

    def __repr__(self) -> str:
        return repr(self.plan)
