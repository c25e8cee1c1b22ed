"""The model's modules as a tree over the graph: their nodes, their weights, and which are the repeated blocks."""

import bisect
import glob
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache, cached_property

from explorer.errors import ExplorerError, nearest
from explorer.graph import Graph, Node, ops
from explorer.graph.modules import Module, ModuleCall


def lineage(path: str) -> Iterator[str]:
    """The path and those that enclose it, up to the root's empty one."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def enclosing(path: str, among: Collection[str]) -> str | None:
    """The innermost of `among` that is, or holds, this module."""
    return next((outer for outer in lineage(path) if outer in among), None)


def folded(path: str, most: int | None = None) -> str:
    """A glob for the modules that differ from this one only in its numbers, or in the first few of those."""
    parts = path.split(".")
    numbers = [index for index, part in enumerate(parts) if part.isdigit()][:most]
    return ".".join("*" if index in numbers else glob.escape(part) for index, part in enumerate(parts))


class ModuleTree:
    """A graph's modules by path, with the nodes and weights of each."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.modules = graph.modules or {"": Module(graph.name, "", False, ())}
        self.forward = [node for node in graph.nodes if node.phase == "forward" and node.is_op]
        self._first_values = [node.outputs[0].id for node in self.forward]
        self.children: dict[str, list[str]] = defaultdict(list)
        for path in filter(None, self.modules):
            self.children[path.rpartition(".")[0]].append(path)
        self.weights: dict[str, list[str]] = defaultdict(list)  # each module's parameters, its children's too
        for name, parameter in graph.parameters.items():
            owners = (path for alias in (name, *parameter.aliases) for path in lineage(alias.rpartition(".")[0]))
            for path in dict.fromkeys(owners):
                self.weights[path].append(name)
        self._matches: dict[str, list[str]] = {}
        self._globs_of = cache(lambda path: (folded(path, 1), folded(path)))

    def call(self, path: str) -> ModuleCall | None:
        """The module's call, if it has exactly one. A name with a dot in it makes paths that are no module's."""
        calls = self.modules[path].calls if path in self.modules else ()
        return calls[0] if len(calls) == 1 else None

    def span(self, call: ModuleCall) -> range:
        """The positions in `forward` of the nodes that ran in this call."""
        return range(*(bisect.bisect_left(self._first_values, value) for value in (call.start, call.stop)))

    def nodes(self, path: str) -> list[Node]:
        return [self.forward[index] for call in self.modules[path].calls for index in self.span(call)]

    def users(self, value: int) -> list[Node]:
        return [node for node in self.graph.consumers.get(value, ()) if node.phase == "forward"]

    def weight_users(self, name: str) -> list[Node]:
        return self.users(self.graph.nodes[self.graph.parameters[name].node].outputs[0].id)

    def size(self, path: str) -> int:
        return sum(self.graph.nodes[self.graph.parameters[name].node].outputs[0].numel for name in self.weights[path])

    def why_not_unit(self, path: str) -> str | None:
        if (call := self.call(path)) is None:
            return self._not_called_once(path)
        makers = [self.graph.producer[value] for value in call.outputs.values() if value in self.graph.producer]
        if call.overwritten and any(node.is_view or node.op == ops.MATMUL for node in makers):
            return "its result is a view that is then changed in place, which drops the hook that gathers its weights"
        for name in self.weights[path]:
            names = (name, *self.graph.parameters[name].aliases)
            if outside := [alias for alias in names if not alias.startswith(f"{path}.")]:
                return f"its weight is tied to {outside[0]!r}"
            for user in self.weight_users(name):
                if not (user.outputs and call.start <= user.outputs[0].id < call.stop):
                    return f"{name!r} is used outside its forward, at {user.source}"
        return None

    def why_not_checkpointed(self, path: str, selective: bool) -> str | None:
        if not self.modules[path].calls:
            return self._not_called_once(path)
        if any(call.writes_input for call in self.modules[path].calls):
            return "it changes its input in place, so a second run would start from other values"
        if selective and any(inner.startswith(f"{path}.") for inner in self._overwritten_layers):
            return "it changes a layer's result in place, which a selective checkpoint would have kept"
        return None

    def updates_buffers(self, path: str) -> bool:
        return any(node.op == "buffer_update" and node.name.startswith(f"{path}.") for node in self._sinks)

    @cached_property
    def _sinks(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.phase == "forward" and not node.outputs]

    @cached_property
    def _overwritten_layers(self) -> list[str]:
        leaves = [path for path in self.modules if not self.children[path] and self.weights[path]]
        return [path for path in leaves if any(call.overwritten for call in self.modules[path].calls)]

    def _not_called_once(self, path: str) -> str:
        if count := len(self.modules[path].calls):
            return f"it is called {count} times in a step"
        return "it is never called" + (f"; its children are, as {f'{path}.*'!r}" if self.children[path] else "")

    @cached_property
    def blocks(self) -> list[str]:
        """The outermost modules that repeat in a container; failing those, the nearest thing that the model has."""
        kinds = Counter((path.rpartition(".")[0], module.kind) for path, module in self.modules.items() if path)

        def listed(path: str) -> bool:
            return self.modules[path.rpartition(".")[0]].base == "container"

        def repeats(path: str) -> bool:
            return kinds[path.rpartition(".")[0], self.modules[path].kind] > 1

        rules: list[Callable[[str], object]] = [
            lambda path: self.children[path] and listed(path) and (repeats(path) or self._in_list(path)),
            lambda path: self.children[path] and repeats(path),
            lambda path: repeats(path) and (listed(path) or "." not in path),
        ]
        return next(filter(None, (self.outermost("", rule) for rule in rules)), [])

    @cached_property
    def repeats(self) -> list[str]:
        """The blocks, and the outermost modules beside them that run several times, as a shared layer does."""
        many = {path for path, module in self.modules.items() if len(module.calls) > 1 and self.children[path]}
        others = many.union(self.blocks)
        outer = [path for path in many if enclosing(path.rpartition(".")[0], others) is None]
        return [path for path in self.modules if path in {*outer, *self.blocks}] if outer else self.blocks

    def _in_list(self, path: str) -> bool:
        """A list that has no forward of its own holds layers, even if each is of another class."""
        return not self.modules[path.rpartition(".")[0]].calls

    def outermost(self, parent: str, wanted: Callable[[str], object]) -> list[str]:
        """The wanted modules under `parent` that have weights and are called once."""
        paths = []
        for path in self.children[parent]:
            if self.weights[path]:
                paths += (
                    [path] if self.call(path) and self.nodes(path) and wanted(path) else self.outermost(path, wanted)
                )
        return paths

    def matches(self, name: str) -> list[str]:
        """The modules that a path, a class's name or a glob stands for."""
        if name not in self._matches:
            paths = [name] if name in self.modules else [p for p, m in self.modules.items() if m.kind == name]
            if not paths:
                every = {path: None for path in self.modules if path and fnmatchcase(path, name)}
                paths = [path for path in every if enclosing(path.rpartition(".")[0], every) is None]
            self._matches[name] = paths
        return self._matches[name]

    def select(self, option: str, names: Iterable[str]) -> list[str]:
        """In the model's order."""
        selected: set[str] = set()
        for name in names:
            if not self.matches(name):
                choices = {*map(folded, self.modules), *(module.kind for module in self.modules.values())}
                raise ExplorerError(
                    f"the Recipe's {option} names {name!r}, which matches no module. "
                    f"Nearest: {nearest(name, sorted(choices))}."
                )
            selected.update(self.matches(name))
        return [path for path in self.modules if path in selected]

    def globs(self, paths: Collection[str]) -> tuple[str, ...]:
        """Few names that select exactly these modules."""
        wanted = set(paths)
        covered = {}
        for names in zip(*map(self._globs_of, paths), strict=True):
            for name in sorted(set(names)):
                if len(matched := self.matches(name)) > 1 and wanted.issuperset(matched):
                    covered.update(dict.fromkeys(matched, name))
        return tuple(dict.fromkeys(covered.get(path, path) for path in self.modules if path in wanted))

    def style_globs(self, styles: Mapping[str, str]) -> dict[str, str]:
        by_style = {
            style: [path for path in styles if styles[path] == style] for style in dict.fromkeys(styles.values())
        }
        return {name: style for style, paths in by_style.items() for name in self.globs(paths)}
