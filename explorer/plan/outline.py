"""A graph's module tree, with numbered modules of one structure folded into one."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from explorer.graph import Graph, Node

T = TypeVar("T")
_NUMBER = re.compile(r"\d+")
_MOST_LISTED = 4


def once_per_graph(derive: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """The result must not refer to the graph, or neither is ever freed."""
    results: WeakKeyDictionary[Graph, T] = WeakKeyDictionary()

    @wraps(derive)
    def cached(graph: Graph) -> T:
        if graph not in results:
            results[graph] = derive(graph)
        return results[graph]

    return cached


@dataclass(eq=False)
class Row:
    """The nodes that play one part in each repeat of a module."""

    label: str
    name: str
    nodes: list[int]


@dataclass(eq=False)
class Branch:
    """A module, or the `paths` of several that repeat. `name` has a * or a list in the place of their numbers."""

    label: str
    name: str
    paths: list[str]
    parent: "Branch | None"
    children: list["Branch"] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def walk(self) -> Iterator["Branch"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def block(self) -> "Branch | None":
        """The outermost repeated module at or above this one that has modules of its own, such as a decoder layer."""
        above = self.parent and self.parent.block
        return above or (self if len(self.paths) > 1 and self.children else None)


class Outline:
    def __init__(self, graph: Graph) -> None:
        self._nodes: dict[str, list[Node]] = defaultdict(list)
        self._below: dict[str, dict[str, str]] = defaultdict(dict)  # by path: each child's own name, and its path
        # Ops come first, so that modules are listed in the order in which they run.
        for module in dict.fromkeys(node.module for node in sorted(graph.nodes, key=lambda node: not node.is_op)):
            while module:
                parent, _, name = module.rpartition(".")
                self._below[parent].setdefault(name, module)
                module = parent
        for node in graph.nodes:
            self._nodes[node.module].append(node)
        self._weights: dict[str, tuple[Hashable, ...]] = {}
        self.root = self._branch("", "", [""], None)
        self.branch_of = {path: branch for branch in self.root.walk() for path in branch.paths}
        self.row_of = {node: row for branch in self.root.walk() for row in branch.rows for node in row.nodes}

    def block_of(self, module: str) -> str | None:
        """The path of the one repeat of a block that a module lies in."""
        block = self.branch_of[module].block
        return ".".join(module.split(".")[: block.paths[0].count(".") + 1]) if block else None

    def _weights_of(self, path: str) -> tuple[Hashable, ...]:
        if path not in self._weights:
            own = [(_leaf(node), node.shape) for node in self._nodes[path] if node.op == "parameter"]
            below = [(name, found) for name, child in self._below[path].items() if (found := self._weights_of(child))]
            self._weights[path] = (*own, *below)
        return self._weights[path]

    def _structure(self, path: str) -> Hashable:
        """Weights decide, since the first and last of a stack often differ from the rest in an op or two."""
        return self._weights_of(path) or tuple((n.op, n.shape) for n in self._nodes[path] if n.phase == "forward")

    def _branch(self, label: str, name: str, paths: list[str], parent: Branch | None) -> Branch:
        branch = Branch(label, name, paths, parent)
        rows: dict[Hashable, list[Node]] = defaultdict(list)
        families: dict[str, dict[Hashable, dict[str, list[str]]]] = defaultdict(dict)
        order: dict[tuple[str, Hashable], None] = {}
        for path in paths:
            for node in self._nodes[path]:
                rows[_leaf(node), node.op, node.shape].append(node)
            for own, child in self._below[path].items():
                # `fc1` and `fc2` are two layers, even at one size. `block1` and `block2` are repeats.
                stem = _NUMBER.sub("*", own) if own.isdigit() or self._below[child] else own
                structure = self._structure(child) if stem != own else None
                families[stem].setdefault(structure, {}).setdefault(own, []).append(child)
                order[stem, structure] = None
        for nodes in rows.values():
            first, leaf = nodes[0], _leaf(nodes[0])
            folded = name + leaf if len(nodes) > 1 and leaf != first.name else first.name
            branch.rows.append(Row(leaf.lstrip(".:") or leaf, folded, [node.id for node in nodes]))
        for stem, structure in order:
            members = families[stem][structure]
            shown = _listed(list(members))
            own = shown if len(members) == 1 else stem if len(families[stem]) == 1 else f"{{{shown}}}"
            children = [child for found in members.values() for child in found]
            branch.children.append(self._branch(shown, f"{name}.{own}" if name else own, children, branch))
        return branch


def _leaf(node: Node) -> str:
    return node.name.removeprefix(node.module)


def _listed(names: list[str]) -> str:
    if len(names) > 2 and all(name.isdecimal() for name in names):
        numbers = sorted(map(int, names))
        if numbers[-1] - numbers[0] == len(numbers) - 1:
            return f"{numbers[0]}–{numbers[-1]}"
    return ",".join(names if len(names) <= _MOST_LISTED else [*names[:2], "…", names[-1]])


@once_per_graph
def outline_of(graph: Graph) -> Outline:
    return Outline(graph)
