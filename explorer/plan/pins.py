"""Placements that the user has fixed."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from explorer.errors import ExplorerError, nearest
from explorer.graph import Graph, Node
from explorer.hardware import Cluster

_PLACEMENT = re.compile(r"(r|replicate)(?:\(\))?|(p|partial)(?:\((?:sum)?\))?|(?:s|shard)\((?:dim=)?(-?\d{1,3})\)")

Pins = dict[str, dict[str, str]]


class Pin(NamedTuple):
    """A placement that the user fixed on one axis."""

    glob: str
    axis: int
    placement: str


def normalize_pins(pins: Any, cluster: Cluster) -> Pins:
    """`pins` with every placement written as "R", "P" or "S(dim)"."""
    pins = {} if pins is None else pins
    if not isinstance(pins, Mapping) or not all(isinstance(g, str) and isinstance(p, Mapping) for g, p in pins.items()):
        raise ExplorerError(
            f"pins maps a name to placements by axis, as in {{'*.weight': {{'tp': 'S(0)'}}}}, not {pins!r}."
        )
    result: Pins = {}
    for glob, placements in pins.items():
        result[glob] = {}
        for axis, placement in placements.items():
            if axis not in cluster.mesh:
                raise ExplorerError(
                    f"the pin {glob!r} can't hold: the mesh {cluster.mesh} has no axis {axis!r}. "
                    f"Use one of: {nearest(axis, cluster.mesh)}. Or take that axis out of the pin."
                )
            if not (match := _PLACEMENT.fullmatch(str(placement).replace(" ", "").lower())):
                raise ExplorerError(
                    f"the pin {glob!r} has the placement {placement!r}. Use 'R', 'P' or 'S(dim)', as in 'S(0)'."
                )
            result[glob][axis] = "R" if match[1] else "P" if match[2] else f"S({int(match[3])})"
    return result


def pinned_nodes(pins: Pins, graph: Graph, cluster: Cluster) -> dict[int, tuple[Pin, ...]]:
    """A glob that matches any parameter pins only parameters. Any other pins the first output of nodes."""
    parameters = {alias: graph.nodes[p.node] for name, p in graph.parameters.items() for alias in (name, *p.aliases)}
    others = {node.name: node for node in graph.nodes if node.outputs}
    by_node: dict[int, dict[int, Pin]] = {}
    for glob, placements in pins.items():
        if not (nodes := _matches(glob, parameters) or _matches(glob, others)):
            names = nearest(glob, others if ":" in glob else [*parameters, *graph.inputs])
            raise ExplorerError(f"the pin {glob!r} matches no parameter or node. Nearest: {names}.")
        for node in nodes:
            for name, placement in placements.items():
                pin = Pin(glob, cluster.axis_index(name), _checked(glob, node, placement))
                other = by_node.setdefault(node.id, {}).setdefault(pin.axis, pin)
                if other.placement != pin.placement:
                    raise ExplorerError(
                        f"the pins {other.glob!r} and {glob!r} can't hold together: they place {node.name} as "
                        f"{other.placement} and as {pin.placement} on {name!r}. Drop one, or narrow its glob."
                    )
    return {node: tuple(by_axis.values()) for node, by_axis in by_node.items()}


def _matches(glob: str, nodes: Mapping[str, Node]) -> list[Node]:
    return [nodes[glob]] if glob in nodes else [node for name, node in nodes.items() if fnmatchcase(name, glob)]


def _checked(glob: str, node: Node, placement: str) -> str:
    if placement == "P" and not node.is_op:
        raise ExplorerError(
            f"the pin {glob!r} makes {node.name} a partial sum, which only an op's result can be. Use 'R' or 'S(dim)'."
        )
    if not placement.startswith("S"):
        return placement
    dim, rank = int(placement[2:-1]), len(node.shape)
    if not -rank <= dim < rank:
        valid = ", ".join(["'R'", *(f"'S({d})'" for d in range(rank))])
        raise ExplorerError(
            f"the pin {glob!r} shards dim {dim} of {node.name}, whose shape is {list(node.shape)}. Use one of: {valid}."
        )
    return f"S({dim % rank})"
