"""The graph with its output head and cross entropy as one op, which never holds all logits.

A plan file holds the captured graph, and its program refers to the nodes that are made here. So what this makes of a
graph must never change.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from explorer.caches import cached
from explorer.graph import ops
from explorer.graph.calls import operands_of
from explorer.graph.editing import edited
from explorer.graph.graph import Graph, Node, Value
from explorer.graph.heads import Head, chunkable_heads, logits_of
from explorer.notes import Note


@cached()
def chunked(graph: Graph) -> Graph | None:
    """None if it has no such head."""
    heads = chunkable_heads(graph)
    return _Rewrite(graph, heads).result() if heads else None


def kept_note(graph: Graph) -> Note:
    return Note(f"The loss can't be chunked, so all logits are held: {logits_of(graph).reason}.", "logits_kept")


def _without(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return shape[:dim] + shape[dim + 1 :]


class _Rewrite:
    """New nodes stand where `pick` and its gradient stood. What moved the logits' tokens about now moves the labels."""

    def __init__(self, graph: Graph, heads: tuple[Head, ...]) -> None:
        self.graph, self.names = graph, Counter(node.name for node in graph.nodes)
        self.instead: dict[int, list[Node]] = {}  # by the id of a node that goes
        self.replaced: dict[int, Value] = {}  # by the id of a value that goes
        self.next_value = max(graph.producer) + 1
        for head in heads:
            self._rewrite(head)

    def _add(self, at: Node, op: str, args: dict[str, Any], *outputs: tuple[tuple[int, ...], str]) -> tuple[Value, ...]:
        stem = f"{at.module}:{'backward.' * (at.phase == 'backward')}{ops.short_name(op)}"
        name = next(
            name for n in range(len(self.names) + 1) if (name := f"{stem}_{n}" if n else stem) not in self.names
        )
        values = tuple(Value(self.next_value + index, *meta) for index, meta in enumerate(outputs))
        self.names[name], self.next_value = 1, self.next_value + len(values)
        frozen, inputs = operands_of(args)
        self.instead[at.id].append(replace(at, name=name, op=op, args=frozen, inputs=inputs, outputs=values))
        return values

    def _reshaped(self, at: Node, value: Value, shape: tuple[int, ...]) -> Value:
        if value.shape == shape:
            return value
        return self._add(at, ops.RESHAPE, {"self": value, "shape": shape}, (shape, value.dtype))[0]

    def _moved(self, at: Node, head: Head, value: Value, *, back: bool) -> Value:
        """A number for each token, from the head's tokens to the loss's. Or `back`, with zeros for those sliced off."""
        dims = [len(head.matmul.shape) - 1, *(dim for _, dim in head.forward)]
        steps = list(zip((node for node, _ in head.forward), dims, dims[1:], strict=False))
        for node, before, after in steps[::-1] if back else steps:
            shape = _without(node.inputs[0].shape, before) if back else _without(node.shape, after)
            if node.op == ops.PERMUTE:
                order = [dim - (dim > before) for dim in node.args["dims"] if dim != before]
                if order != sorted(order):
                    order = [order.index(dim) for dim in range(len(order))] if back else order
                    (value,) = self._add(at, node.op, {"self": value, "dims": order}, (shape, value.dtype))
            elif node.op == ops.SLICE and shape != value.shape:
                dim = node.args["dim"] % len(node.shape)
                start, end, step = slice(*(node.args[key] for key in ("start", "end", "step"))).indices(
                    node.inputs[0].shape[dim]
                )
                op, args = (
                    ("aten.slice_backward.default", {"grad_output": value, "input_sizes": shape})
                    if back
                    else (node.op, {"self": value})
                )
                args |= {"dim": dim - (dim > before), "start": start, "end": end, "step": step}
                (value,) = self._add(at, op, args, (shape, value.dtype))
            else:
                value = self._reshaped(at, value, shape)
        return value

    def _rewrite(self, head: Head) -> None:
        pick, (x, weight, *bias) = head.pick, head.matmul.inputs
        gone = [head.matmul, *(node for node, _ in head.forward), pick, *head.backward, *head.gradients.values()]
        self.instead |= {node.id: [] for node in gone}
        args = {"x": x, "weight": weight, "bias": next(iter(bias), None)}
        args["index"] = self._moved(pick, head, pick.operand("index"), back=True)
        options = {"classes": head.classes, "ignore_index": pick.args["ignore_index"], "transposed": head.is_transposed}
        options["transforms"] = tuple(head.transforms)
        tokens, wide = x.shape[:-1], "float64" if pick.dtype == "float64" else "float32"
        picked, lse = self._add(pick, ops.CHUNKED_LOSS, args | options, (tokens, pick.dtype), (tokens, wide))
        self.replaced[pick.outputs[0].id] = self._moved(pick, head, picked, back=False)
        if not head.backward:
            return
        at, inputs = head.backward[0], {name: args[name] for name in ("x", "weight", "bias")}
        args = {"grad": self._moved(at, head, at.operand("grad"), back=True), **args, "lse": lse}
        options["output_mask"] = tuple(name in head.gradients for name in inputs)
        wanted = {
            name: (value.shape, value.dtype) for name, value in inputs.items() if value and name in head.gradients
        }
        results = self._add(at, ops.CHUNKED_LOSS_BACKWARD, args | options, *wanted.values())
        for name, result in zip(wanted, results, strict=True):
            (old,) = (node := head.gradients[name]).outputs
            if name == "weight" and head.has_classes_first(node) == head.is_transposed:
                (result,) = self._add(at, ops.PERMUTE, {"self": result, "dims": (1, 0)}, (old.shape, old.dtype))
            self.replaced[old.id] = self._reshaped(at, result, old.shape)

    def result(self) -> Graph:
        graph = edited(self.graph, self.instead, self.replaced)
        for node in graph.nodes:
            if node.op == ops.CHUNKED_LOSS_BACKWARD:
                node.origin = graph.producer[node.operand("lse").id].id
        return replace(graph, unchunked=self.graph)
