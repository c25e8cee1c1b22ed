"""The widget's controls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from explorer.errors import ExplorerError
from explorer.hardware.catalogue import CATALOGUE
from explorer.pipeline.options import SCHEDULES, Pipeline
from explorer.plan.recipe import RECIPES
from explorer.solver.milp.space import RECOMPUTE
from explorer.views.tradeoffs import mesh_name
from explorer.widget.settings import Settings
from explorer.widget.slider import BudgetSlider

_BEST = "the best that fits"
_NO_PIPELINE, _OVER = "none", "over "


class Controls(widgets.VBox):
    """The widget's slider, toggles and menus.

    `on_change` gets the name and the value of what the user sets. It does not hear of what `show` moves.
    """

    def __init__(self, on_change: Callable[[str, Any], None]) -> None:
        self._on_change, self._own_move = on_change, threading.local()
        self.meshes: dict[str, dict[str, int]] = {}
        self._gpus = dict(CATALOGUE)
        self._shown: Settings
        natural = {"style": {"description_width": "initial"}, "layout": {"width": "auto", "margin": "2px 14px 2px 0"}}
        self.slider = BudgetSlider(layout={"flex": "1 1 460px", "min_width": "0", "margin": "2px 14px 2px 0"})
        self.toggle = widgets.Checkbox(description="tf32", indent=False, **natural)
        self.fp8 = widgets.Checkbox(description="fp8", indent=False, **natural)
        self.mesh = widgets.Dropdown(description="Mesh", **natural)
        self.gpu = widgets.Dropdown(description="GPU", **natural)
        self.recompute = widgets.Dropdown(description="Recompute", options=list(RECOMPUTE), **natural)
        self.recipe = widgets.Dropdown(description="Compare with", options=[_BEST, *RECIPES], **natural)
        self.pipeline = widgets.Dropdown(description="Pipeline", **natural)
        self.schedule = widgets.Dropdown(description="Schedule", options=["auto", *sorted(SCHEDULES)], **natural)
        self.micro_batches = widgets.IntText(description="Micro-batches", **natural)
        self.micro_batches.layout.width = "180px"
        self.all_meshes = widgets.ToggleButton(description="Compare meshes", layout={"width": "auto"})
        self.unpin = widgets.Button(description="Clear pins", layout={"width": "auto"})
        rows = (
            [self.slider, self.toggle, self.fp8, self.all_meshes, self.unpin],
            [self.mesh, self.gpu, self.recompute, self.recipe, self.pipeline, self.schedule, self.micro_batches],
        )
        super().__init__([widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows])
        self._report(self.slider, "memory_budget", int, trait="budget")
        self._report(self.toggle, "tf32", bool)
        self._report(self.fp8, "fp8", bool)
        self._report(self.mesh, "mesh", lambda name: self.meshes[name])
        self._report(self.gpu, "gpu", self._gpus.get)
        self._report(self.recompute, "recompute", str)
        self._report(self.recipe, "compared_recipe", lambda name: None if name == _BEST else name)
        self._report(self.pipeline, "pipeline", self._along)
        self._report(self.schedule, "pipeline", self._under)
        self._report(self.micro_batches, "grad_accum", int)
        self._report(self.all_meshes, "all_meshes", bool)
        self.slider.on_msg(lambda _, typed, buffers: on_change("memory_budget", typed))
        self.unpin.on_click(lambda _: on_change("pins", {}))

    def show(self, settings: Settings) -> None:
        cluster, arguments, pipeline, self._shown = settings.cluster, settings.arguments, settings.pipeline, settings
        self.meshes = {mesh_name(mesh): mesh for mesh in settings.meshes}
        self._gpus[cluster.gpu.name] = cluster.gpu
        with self._moving():
            self.slider.budget = arguments["memory_budget"]
            self.toggle.value, self.recompute.value = arguments["tf32"], arguments["recompute"]
            self.fp8.value = arguments["fp8"]
            _choose(self.mesh, mesh_name(cluster.mesh), tuple(self.meshes))
            _choose(self.gpu, cluster.gpu.name, tuple(self._gpus))
            axes = (_OVER + axis for axis, size in cluster.mesh.items() if size > 1)
            _choose(self.pipeline, _OVER + pipeline.axis if pipeline else _NO_PIPELINE, (_NO_PIPELINE, *axes))
            self.schedule.value = pipeline.schedule if pipeline else "auto"
            self.micro_batches.value = arguments["grad_accum"]
        for control, applies in (
            (self.unpin, settings.options["pins"]),
            (self.recipe, not pipeline),
            (self.schedule, pipeline),
            (self.micro_batches, pipeline or arguments["grad_accum"] > 1),
        ):
            control.layout.display = None if applies else "none"

    def _along(self, choice: str) -> Pipeline | None:
        return None if choice == _NO_PIPELINE else Pipeline(choice.removeprefix(_OVER), self.schedule.value)

    def _under(self, schedule: str) -> Pipeline | None:
        """The stages that the user gave stay, if this schedule can run them."""
        if not (pipeline := self._shown.pipeline):
            return None
        with suppress(ExplorerError):
            (kept := replace(pipeline, schedule=schedule)).choices(self._shown.cluster.mesh[pipeline.axis])
            return kept
        return Pipeline(pipeline.axis, schedule)

    def _report(self, control: widgets.Widget, name: str, parse: Callable[[Any], Any], trait: str = "value") -> None:
        def changed(change: Any) -> None:
            if not getattr(self._own_move, "active", False):
                self._on_change(name, parse(change.new))

        control.observe(changed, trait)

    @contextmanager
    def _moving(self) -> Iterator[None]:
        self._own_move.active = True
        try:
            yield
        finally:
            self._own_move.active = False


def _choose(menu: widgets.Dropdown, value: str, options: tuple[str, ...]) -> None:
    with menu.hold_sync():
        if menu.options != options:
            menu.options = options
        menu.value = value
