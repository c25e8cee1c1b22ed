"""The widget's controls."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from explorer.hardware import Cluster
from explorer.hardware.catalogue import CATALOGUE
from explorer.plan.plan import Plan
from explorer.plan.recipe import RECIPES
from explorer.solver.milp.space import RECOMPUTE
from explorer.solver.sweeps import meshes_of
from explorer.units import binary_unit, parse_bytes
from explorer.views.tradeoffs import mesh_name

_BEST = "the best that fits"
_STEPS = 50  # the slider has at least this many


class Controls(widgets.VBox):
    """The widget's slider, toggles and menus.

    `on_change` gets what the user sets, by keyword. It does not hear of what `show` and `set_range` move.
    """

    def __init__(self, plan: Plan, on_change: Callable[..., None]) -> None:
        self._on_change, self._own_move, self._unit = on_change, threading.local(), "B"
        cluster = plan.cluster
        self.meshes = {mesh_name(each.mesh): each.mesh for each in meshes_of(cluster)}
        self._gpus = CATALOGUE | {cluster.gpu.name: cluster.gpu}
        natural = {"style": {"description_width": "initial"}, "layout": {"width": "auto", "margin": "2px 14px 2px 0"}}
        self.slider = widgets.FloatSlider(continuous_update=False, **natural)
        self.slider.layout.flex = "1 1 380px"
        self.toggle = widgets.Checkbox(description="tf32", indent=False, **natural)
        self.mesh = widgets.Dropdown(description="Mesh", options=list(self.meshes), **natural)
        self.gpu = widgets.Dropdown(description="GPU", options=list(self._gpus), **natural)
        self.recompute = widgets.Dropdown(description="Recompute", options=list(RECOMPUTE), **natural)
        self.recipe = widgets.Dropdown(description="Compare with", options=[_BEST, *RECIPES], **natural)
        self.all_meshes = widgets.ToggleButton(description="Compare meshes", layout={"width": "auto"})
        self.unpin = widgets.Button(description="Clear pins", layout={"width": "auto"})
        rows = (
            [self.slider, self.toggle, self.all_meshes, self.unpin],
            [self.mesh, self.gpu, self.recompute, self.recipe],
        )
        super().__init__([widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows])
        self._report(
            self.slider, "memory_budget", lambda value: parse_bytes("memory_budget", f"{value:.6g}{self._unit}")
        )
        self._report(self.toggle, "tf32", bool)
        self._report(self.mesh, "mesh", self.meshes.get)
        self._report(self.gpu, "gpu", self._gpus.get)
        self._report(self.recompute, "recompute", str)
        self._report(self.recipe, "compared_recipe", lambda name: None if name == _BEST else name)
        self._report(self.all_meshes, "all_meshes", bool)
        self.unpin.on_click(lambda _: on_change(pins={}))

    def show(self, cluster: Cluster, budget: int, options: dict[str, Any]) -> None:
        with self._moving():
            self.slider.value = budget / parse_bytes("unit", f"1{self._unit}")
            self.toggle.value, self.recompute.value = options["tf32"], options["recompute"]
            self.mesh.value, self.gpu.value = mesh_name(cluster.mesh), cluster.gpu.name
        self.unpin.layout.display = None if options["pins"] else "none"

    def set_range(self, low: int, high: int, budget: int) -> None:
        """The ends are rounded up, so that the lowest still fits."""
        unit, scale = binary_unit(low)
        digits = -math.floor(math.log10(max(high - low, low / 10) / scale / _STEPS))
        bottom, top = (math.ceil(end / scale * 10**digits) for end in (low, high))
        with self._moving(), self.slider.hold_sync(), self.slider.hold_trait_notifications():
            self._unit, self.slider.description = unit, f"Memory budget ({unit})"
            self.slider.min, self.slider.max = bottom / 10**digits, max(top, bottom + 1) / 10**digits
            self.slider.step, self.slider.readout_format = 10.0**-digits, f".{max(digits, 0)}f"
            self.slider.value = budget / scale

    def _report(self, control: widgets.Widget, name: str, parse: Callable[[Any], Any]) -> None:
        def changed(change: Any) -> None:
            if not getattr(self._own_move, "active", False):
                self._on_change(**{name: parse(change.new)})

        control.observe(changed, "value")

    @contextmanager
    def _moving(self) -> Iterator[None]:
        self._own_move.active = True
        try:
            yield
        finally:
            self._own_move.active = False
