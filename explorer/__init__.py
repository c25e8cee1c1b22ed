"""Plan how to shard a PyTorch model over a GPU cluster, then run that plan.

Names load on first use, so a machine that only replays plans needs nothing but torch.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from explorer.errors import ExplorerError, ExplorerWarning, InfeasibleError
from explorer.version import __version__

if TYPE_CHECKING:
    from explorer.caches import clear_caches
    from explorer.calibration.calibrate import calibrate
    from explorer.capture.hf.capture import capture_hf
    from explorer.capture.trace import capture
    from explorer.graph import Graph
    from explorer.hardware import GPU, Cluster
    from explorer.hardware.software import Software
    from explorer.notes import Note
    from explorer.pipeline.options import Pipeline
    from explorer.plan.plan import Plan
    from explorer.plan.recipe import Recipe
    from explorer.runtime.collectives.communication import Communication
    from explorer.runtime.replay.run import Run
    from explorer.runtime.replay.run_file import load
    from explorer.runtime.replay.start import run_on_gpus
    from explorer.solver.clusters import compare_clusters
    from explorer.solver.register import register_op
    from explorer.solver.solve import solve
    from explorer.solver.sweeps import compare_meshes, frontier
    from explorer.traces.compare import Comparison
    from explorer.traces.read import read_trace
    from explorer.traces.timeline import Timeline
    from explorer.traces.trace import Trace
    from explorer.training.export import export
    from explorer.training.parallelize import parallelize
    from explorer.training.trainer.trainer_class import trainer_class
    from explorer.widget.explore import explore

_HOMES = {
    "GPU": "hardware",
    "Cluster": "hardware",
    "Graph": "graph",
    "Note": "notes",
    "Pipeline": "pipeline.options",
    "Software": "hardware.software",
    "Plan": "plan.plan",
    "Run": "runtime.replay.run",
    "capture": "capture.trace",
    "clear_caches": "caches",
    "capture_hf": "capture.hf.capture",
    "compare_clusters": "solver.clusters",
    "explore": "widget.explore",
    "load": "runtime.replay.run_file",
    "register_op": "solver.register",
    "run_on_gpus": "runtime.replay.start",
    "solve": "solver.solve",
    "Communication": "runtime.collectives.communication",
    "Timeline": "traces.timeline",
    "Trace": "traces.trace",
    "Comparison": "traces.compare",
    "Recipe": "plan.recipe",
    "calibrate": "calibration.calibrate",
    "compare_meshes": "solver.sweeps",
    "export": "training.export",
    "frontier": "solver.sweeps",
    "parallelize": "training.parallelize",
    "read_trace": "traces.read",
    "trainer_class": "training.trainer.trainer_class",
}

__all__ = [
    "GPU",
    "Cluster",
    "Communication",
    "Comparison",
    "ExplorerError",
    "ExplorerWarning",
    "Graph",
    "InfeasibleError",
    "Note",
    "Pipeline",
    "Plan",
    "Recipe",
    "Run",
    "Software",
    "Timeline",
    "Trace",
    "__version__",
    "calibrate",
    "capture",
    "capture_hf",
    "clear_caches",
    "compare_clusters",
    "compare_meshes",
    "explore",
    "export",
    "frontier",
    "load",
    "parallelize",
    "read_trace",
    "register_op",
    "run_on_gpus",
    "solve",
    "trainer_class",
]


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'explorer' has no attribute {name!r}")
        return getattr(importlib.import_module(f"explorer.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the folder `explorer.capture` would otherwise hide the function `explorer.capture`.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
