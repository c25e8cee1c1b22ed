"""The part of a program's backward that starts only from outputs which the loss did not use."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from explorer.graph import Graph
from explorer.program.instructions import Compute, Convert

T = TypeVar("T")


class Unreached:
    """The program runs that part on zeros, which one device would skip.

    Attributes:
        sources: The weights and inputs, by node, whose gradient is then None.
    """

    def __init__(self, graph: Graph, unused: Collection[str]) -> None:
        live: set[int] = set()  # nodes
        dead: set[int] = set()
        for node in graph.nodes if unused else ():
            makers = {graph.producer[value.id].id for value in node.inputs}
            if (node.op == "output_gradient" and node.name not in unused) or makers & live:
                live.add(node.id)
            elif node.op == "output_gradient" or makers & dead:
                dead.add(node.id)
        self.sources = {graph.nodes[node].args["target"] for node in dead if graph.nodes[node].op == "gradient"}
        readers = [node for node in graph.nodes if node.id in live or node.op == "gradient"] if dead else []
        self._ends = dead.intersection(graph.producer[value.id].id for node in readers for value in node.inputs)

    def watcher(self, slots: dict[int, Tensor]) -> "_Zeroing | None":
        return _Zeroing(self._ends, slots) if self._ends else None


@dataclass
class _Zeroing:
    """Zero times an infinite slope, as a square root has at zero, must not reach the other gradients."""

    nodes: set[int]
    slots: dict[int, Tensor]

    def stage(self, instruction: Convert, stream: int, work: Callable[[], T]) -> T:
        return work()

    def after(self, instruction: Any) -> None:
        if isinstance(instruction, Compute) and instruction.node in self.nodes:
            self.slots.update({buffer: torch.zeros_like(self.slots[buffer]) for buffer in instruction.outputs})
