"""The widget's views: the report's scripts, fed through traits."""

import uuid
from collections.abc import Sequence

import anywidget
import ipywidgets as widgets
import traitlets
from IPython.display import HTML, DisplayHandle, display

from explorer.graph import Graph
from explorer.plan.baseline import Baseline
from explorer.plan.plan import Plan
from explorer.views.data import graph_data
from explorer.views.fragments import headline_html, inputs_html
from explorer.views.markup import asset, packed_json, render, script, styled
from explorer.views.page import packed_plotly
from explorer.views.report import SCRIPTS


class Canvas(anywidget.AnyWidget):
    """Holds what is on screen. `headline` and `status` are widgets of their own, to be put above it."""

    _esm = f'const PACKED_PLOTLY = "{packed_plotly()}";\n{script(*SCRIPTS, "widget")}'
    skeleton = traitlets.Unicode().tag(sync=True)
    graph = traitlets.Unicode().tag(sync=True)
    detail = traitlets.Unicode().tag(sync=True)
    parts = traitlets.Dict().tag(sync=True)
    curve = traitlets.Dict().tag(sync=True)
    meshes = traitlets.Dict().tag(sync=True)

    def __init__(self, graph: Graph) -> None:
        super().__init__(skeleton=str(render("views.html")), graph=packed_json(graph_data(graph)))
        self.headline, self.status = widgets.HTML(), widgets.HTML()
        self._snapshot = f"explorer-snapshot-{uuid.uuid4().hex}"
        self._snapshots: list[DisplayHandle] = []
        self.style = widgets.HTML(f"<style>{asset('style.css')} .{self._snapshot} {{ display: none; }}</style>")

    def draw_headline(self, plan: Plan, baselines: Sequence[Baseline], recipe: str | None) -> None:
        self.headline.value = str(headline_html(plan, baselines, recipe))
        self.fill(inputs=inputs_html(plan))
        for handle in self._snapshots:
            handle.update(self._snapshot_html())

    def fill(self, **parts: str) -> None:
        self.parts = self.parts | {name: str(html) for name, html in parts.items()}

    def say(self, message: str, error: bool = False) -> None:
        self.status.value = str(render("status.html", message=message, error=error))

    def display_snapshot(self) -> None:
        """An ordinary output, which is saved with the notebook. It is hidden for as long as the widget is shown."""
        if handle := display(self._snapshot_html(), display_id=True):
            self._snapshots.append(handle)

    def _snapshot_html(self) -> HTML:
        body = self.headline.value + self.parts["changes"] + self.parts["inputs"]
        return HTML(styled(f'<div class="explorer {self._snapshot}">{body}</div>'))
