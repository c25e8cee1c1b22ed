"""A graph's module tree, with numbered modules of one structure folded into one."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from explorer.caches import cached
from explorer.graph import Graph, Node

_NUMBER = re.compile(r"\d+")
_MOST_LISTED = 4
_MINOR_WEIGHT = 0.01  # of the largest in its module


@dataclass(eq=False)
class OutlineRow:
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
    repeats: int = 1  # in one of its parent
    in_stack: bool = False  # it or a sibling of the same name but for a number repeats
    children: list["Branch"] = field(default_factory=list)
    rows: list[OutlineRow] = field(default_factory=list)

    def walk(self) -> Iterator["Branch"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def block(self) -> "Branch | None":
        """The outermost repeated module at or above this one that has modules of its own, such as a decoder layer."""
        above = self.parent and self.parent.block
        return above or (self if self.in_stack and self.children else None)


class Outline:
    """The folded module tree, and the place of each module and node in it."""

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
        self._weights: dict[str, list[tuple[str, tuple[int, ...]]]] = {}
        self.root = self._branch("", "", [""], None)
        self.branch_of = {path: branch for branch in self.root.walk() for path in branch.paths}
        self.row_of = {node: row for branch in self.root.walk() for row in branch.rows for node in row.nodes}

    def block_of(self, module: str) -> str | None:
        """The path of the one repeat of a block that a module lies in."""
        block = self.branch_of[module].block
        return ".".join(module.split(".")[: block.paths[0].count(".") + 1]) if block else None

    def _weights_of(self, path: str) -> list[tuple[str, tuple[int, ...]]]:
        if path not in self._weights:
            weights = [(_leaf(node), node.shape) for node in self._nodes[path] if node.op == "parameter"]
            for name, child in self._below[path].items():
                weights += [(f".{name}{rest}", shape) for rest, shape in self._weights_of(child)]
            self._weights[path] = weights
        return self._weights[path]

    def _structure(self, path: str) -> Hashable:
        """The large weights decide, since the first or last of a stack often has an op or a small table of its own."""
        if not (weights := self._weights_of(path)):
            return tuple((node.op, node.shape) for node in self._nodes[path] if node.phase == "forward")
        least = _MINOR_WEIGHT * max(math.prod(shape) for _, shape in weights)
        return frozenset((name, shape) for name, shape in weights if math.prod(shape) >= least)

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
            branch.rows.append(OutlineRow(leaf.lstrip(".:") or leaf, folded, [node.id for node in nodes]))
        for stem, structure in order:
            members = families[stem][structure]
            shown = _listed(list(members))
            own = shown if len(members) == 1 else stem if len(families[stem]) == 1 else f"{{{shown}}}"
            children = [child for repeats in members.values() for child in repeats]
            folded = children[0] if len(children) == 1 else f"{name}.{own}" if name else own
            branch.children.append(below := self._branch(shown, folded, children, branch))
            below.repeats, below.in_stack = len(members), any(len(alike) > 1 for alike in families[stem].values())
        return branch


def _leaf(node: Node) -> str:
    return node.name.removeprefix(node.module)


def _listed(names: list[str]) -> str:
    if len(names) > 2 and all(name.isdecimal() for name in names):
        numbers = sorted(map(int, names))
        if numbers[-1] - numbers[0] == len(numbers) - 1:
            return f"{numbers[0]}–{numbers[-1]}"
    return ",".join(names if len(names) <= _MOST_LISTED else [*names[:2], "…", names[-1]])


@cached()
def outline_of(graph: Graph) -> Outline:
    return Outline(graph)
