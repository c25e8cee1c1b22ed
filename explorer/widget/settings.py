"""What the user of a widget has asked for: the one state that its controls show and its solver reads."""

from dataclasses import dataclass, replace
from typing import Any

from explorer.errors import ExplorerError
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.hardware.device_memory import default_budget
from explorer.pipeline.options import Pipeline
from explorer.plan.pins import Pins
from explorer.plan.summary.choices import placed
from explorer.solver.arguments import checked
from explorer.solver.solve import check_names
from explorer.solver.sweeps import meshes_of

NAMES = ("cluster", "gpu", "mesh", *check_names({}))


@dataclass(frozen=True)
class Settings:
    """A cluster and the options of `solve`.

    Attributes:
        given: The cluster as the user gave it. The meshes on offer take its axis names, and only its GPU has its link.
        options: Checked, with their defaults filled in. A budget of None follows the GPU, and the pins and the pipeline
            may name axes of an earlier mesh.
    """

    graph: Graph
    given: Cluster
    cluster: Cluster
    options: dict[str, Any]

    @classmethod
    def of(cls, graph: Graph, cluster: Cluster, options: dict[str, Any]) -> "Settings":
        options = check_names(options)
        step, request = checked(graph, cluster, **options)
        follows_gpu = {"memory_budget": None} if options["memory_budget"] is None else {}
        return cls(graph, cluster, cluster, options | vars(request) | step.options | follows_gpu)

    @property
    def arguments(self) -> dict[str, Any]:
        """The options in force, for `solve`."""
        budget = self.options["memory_budget"]
        return self.options | {
            "memory_budget": default_budget(self.cluster.gpu) if budget is None else budget,
            "pins": self._pins(in_force=True),
            "pipeline": self.pipeline,
        }

    @property
    def pipeline(self) -> Pipeline | None:
        """The one in force."""
        asked = self.options["pipeline"]
        return asked if asked and self.cluster.mesh.get(asked.axis, 1) > 1 else None

    @property
    def meshes(self) -> list[dict[str, int]]:
        return [cluster.mesh for cluster in meshes_of(self.given)]

    @property
    def set_aside(self) -> list[str]:
        """What the user gave that does not apply to this mesh or GPU."""
        inside = "a stage of this pipeline" if self.pipeline else "this mesh"
        notes = [
            f"The pin {glob!r} {placed(placement)} is set aside: {inside} has no such axis."
            for glob, placement in self._pins(in_force=False).items()
        ]
        if (asked := self.options["pipeline"]) and not self.pipeline:
            notes.append(f"The pipeline is set aside: this mesh has no axis {asked.axis!r} of two or more ranks.")
        if self.given.link and not self.cluster.link:
            notes.append(
                f"The link of {self.given.link / 1e9:g} GB/s is set aside: it was given for {self.given.gpu.name}, "
                f"and {self.cluster.gpu.name} has its own, of {self.cluster.gpu.link / 1e9:g} GB/s."
            )
        return notes

    def get(self, name: str) -> Any:
        cluster = self.cluster
        return ({"cluster": cluster, "gpu": cluster.gpu, "mesh": dict(cluster.mesh)} | self.arguments)[name]

    def changed(self, name: str, value: Any) -> "Settings":
        """A copy with one of `NAMES` set. A value that `solve` or `Cluster` would refuse is refused."""
        if name == "cluster":
            if not isinstance(value, Cluster):
                raise ExplorerError(f"cluster must be an explorer.Cluster, not {value!r}.")
            return replace(self._on(value), given=value)
        if name == "gpu":
            return self._on(self._cluster_of(value, self.cluster.mesh))
        if name == "mesh":
            moved = self._on(self._cluster_of(self.cluster.gpu, value))
            if any(list(mesh.items()) == list(value.items()) for mesh in self.meshes):
                return moved
            return replace(moved, given=self._cluster_of(self.given.gpu, value))
        # A new pipeline sets aside the pins on its axis.
        arguments: dict[str, Any] = self.arguments | ({"pins": {}} if name == "pipeline" else {}) | {name: value}
        value = Settings.of(self.graph, self.cluster, arguments).options[name]
        return replace(self, options=self.options | {name: value})

    def _cluster_of(self, gpu: Any, mesh: Any) -> Cluster:
        given, gpu = self.given, Cluster(gpu, mesh).gpu
        link = given.link if gpu == given.gpu else None
        host = given.host | ({} if gpu == given.gpu else {"host_link": None})
        return Cluster(gpu, mesh, gpus_per_node=given.gpus_per_node, network=given.network, link=link, **host)

    def _on(self, cluster: Cluster) -> "Settings":
        capped = cluster.gpu != self.cluster.gpu and self.get("memory_budget") > default_budget(cluster.gpu)
        return replace(self, cluster=cluster, options=self.options | ({"memory_budget": None} if capped else {}))

    def _pins(self, in_force: bool) -> Pins:
        axes = self.cluster.mesh.keys() - {self.pipeline and self.pipeline.axis}
        pins = {
            glob: {axis: each for axis, each in placement.items() if (axis in axes) == in_force}
            for glob, placement in self.options["pins"].items()
        }
        return {glob: placement for glob, placement in pins.items() if placement}
