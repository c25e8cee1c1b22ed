"""Finding a linear head whose logits feed a cross entropy and nothing else, in the forward and in the backward."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from explorer.caches import cached
from explorer.graph import ops
from explorer.graph.graph import Graph, Node, Value

Transform = tuple[str, float]  # "mul" or "div" by a number, or "tanh"
_LAYOUT = ("reshape", "permute", "slice", "slice_backward", "clone", "to_copy")


class NotChunkable(Exception):
    """The text says what else reads the logits."""

    def __init__(self, head: "Head", reason: str) -> None:
        super().__init__(reason)
        self.logits = head.matmul.outputs[0].numel


@dataclass
class Head:
    """All that lies between a head's input and each token's log-probability of its label.

    Attributes:
        forward: The nodes after `matmul`, up to `pick`, each with the dim of its result that has the classes.
        transforms: What those do to each logit before the softmax.
        classes: How many logits the softmax is over. The others pad the vocabulary, and are sliced off.
        backward: The nodes from the gradient of `pick` to that of the logits.
        gradients: The node that makes each of those of "x", "weight" and "bias" that is needed.
    """

    matmul: Node
    pick: Node
    forward: list[tuple[Node, int]] = field(default_factory=list)
    transforms: list[Transform] = field(default_factory=list)
    classes: int = 0
    backward: list[Node] = field(default_factory=list)
    gradients: dict[str, Node] = field(default_factory=dict)

    @property
    def is_transposed(self) -> bool:
        """Whether the weight is stored as `[features, classes]`."""
        return _terms(self.matmul)[1][1] == _terms(self.matmul)[2][-1]

    def has_classes_first(self, gradient: Node) -> bool:
        """For the weight's gradient."""
        terms = _terms(gradient)
        return terms[2][0] != terms[gradient.inputs.index(self.matmul.inputs[0])][-1]


class Logits(NamedTuple):
    """How many of a graph's logits could be chunked, how many can't be, and why not."""

    chunkable: int
    kept: int
    reason: str
    softmax_bytes: int  # of the chunkable ones, in the dtype of their softmax


def _terms(matmul: Node) -> list[str]:
    return matmul.args["equation"].replace("->", ",").split(",")


def heads_of(graph: Graph) -> Iterator[Head | NotChunkable]:
    """For each cross entropy that a linear layer feeds: the head, or why it must keep its logits."""
    for pick in (node for node in graph.nodes if node.op == ops.PICK and node.phase == "forward"):
        if head := _forward(graph, pick):
            try:
                _check_readers(graph, head)
                yield head
            except NotChunkable as reason:
                yield reason


@cached()
def chunkable_heads(graph: Graph) -> tuple[Head, ...]:
    return tuple(head for head in heads_of(graph) if isinstance(head, Head))


@cached()
def logits_of(graph: Graph) -> Logits:
    heads = list(heads_of(graph))
    kept = [head for head in heads if isinstance(head, NotChunkable)]
    found = [head for head in heads if isinstance(head, Head)]
    return Logits(
        chunkable=sum(head.matmul.outputs[0].numel for head in found),
        kept=sum(each.logits for each in kept),
        reason=str(kept[0]) if kept else "",
        softmax_bytes=sum(head.pick.inputs[0].nbytes for head in found),
    )


def _transform(node: Node) -> Transform | None:
    name = ops.short_name(node.op)
    if name in ("tanh", "tanh_backward"):
        return "tanh", 0.0
    is_scaled = name in ("mul", "div") and len(node.inputs) == 1 and not node.args.get("rounding_mode")
    return (name, float(node.args["other"])) if is_scaled and isinstance(node.args["other"], int | float) else None


def _forward(graph: Graph, pick: Node) -> Head | None:
    chain, node = list[Node](), graph.producer[pick.inputs[0].id]
    while len(node.inputs) == 1 and (ops.short_name(node.op) in (*_LAYOUT, "log_softmax") or _transform(node)):
        chain.insert(0, node)
        node = graph.producer[node.inputs[0].id]
    if node.op != ops.MATMUL or "complex" in node.dtype or not node.outputs[0].numel:
        return None
    left, right, out = _terms(node)
    is_linear = len(out) > 1 and left[:-1] == out[:-1] and sorted(right) == sorted(left[-1] + out[-1])
    if not is_linear or any(bias.shape != node.shape[-1:] for bias in node.inputs[2:]):
        return None
    head, dim = Head(node, pick), len(out) - 1
    for node in chain:
        if (found := _classes_after(node, dim)) is None:
            return None
        head.forward.append((node, dim := found))
        changes_values = _transform(node) or node.shape[dim] != head.classes or "softmax" in node.op
        if head.classes and changes_values:
            return None
        if "softmax" in node.op:
            head.classes = node.shape[dim]
        elif transform := _transform(node):
            head.transforms.append(transform)
    return head if head.classes > 1 and pick.args["dim"] == dim else None


def _classes_after(node: Node, dim: int) -> int | None:
    """Where the classes are in the node's result, if it keeps them whole and apart from the tokens."""
    name, before = ops.short_name(node.op), node.inputs[0].shape
    if name == "permute":
        return node.args["dims"].index(dim)
    if name == "reshape":
        place = math.prod(before[:dim]), before[dim]
        return next((d for d, size in enumerate(node.shape) if (math.prod(node.shape[:d]), size) == place), None)
    if name == "slice" and node.args["dim"] % len(before) == dim:
        return dim if not node.args["start"] and node.args["step"] == 1 else None
    if name == "log_softmax":
        return dim if node.args["dim"] % len(before) == dim else None
    return dim if name != "slice_backward" and "float" in node.dtype else None


def _check_readers(graph: Graph, head: Head) -> None:
    """Fills in the backward, which must be autograd's own: a hook could have changed it."""
    calls = graph.modules[""].calls if graph.modules else ()
    if calls and head.pick.outputs[0].id >= calls[0].stop:
        raise NotChunkable(head, "a loss_fn reads them, and so training returns them")
    forward = [head.matmul, *(node for node, _ in head.forward)]
    readers = [user for node in forward for user in graph.consumers[node.outputs[0].id]]
    if softmax := next((node for node in readers if "log_softmax_backward" in node.op), None):
        _follow_backward(graph, head, softmax)
    own = {*forward, head.pick, *head.backward, *head.gradients.values()}
    readers += [user for node in head.backward for user in graph.consumers[node.outputs[0].id]]
    if other := next((node for node in readers if node not in own), None):
        what = (
            "they are kept as an output" if other.op == "output" else f"{other.name} at {other.source} reads them too"
        )
        raise NotChunkable(head, what)


def _follow_backward(graph: Graph, head: Head, softmax: Node) -> None:
    chain = [softmax]
    while ops.short_name((node := graph.producer[chain[0].inputs[0].id]).op) in _LAYOUT:
        chain.insert(0, node)
    if node.op != ops.PICK_BACKWARD or node.operand("index") is not head.pick.operand("index"):
        return
    chain, first = [node, *chain], len(chain) + 1
    while len(users := graph.consumers[chain[-1].outputs[0].id]) == 1 and users[0].inputs[0] is chain[-1].outputs[0]:
        if not (ops.short_name(users[0].op) in _LAYOUT or _transform(users[0])):
            break
        chain.append(users[0])
    is_autograds = list(filter(None, map(_transform, chain[first:]))) == head.transforms[::-1]
    (last,), order = chain[-1].outputs, _order_left(head, chain)
    if not is_autograds or last.shape != tuple(head.matmul.shape[dim] for dim in order):
        return
    gradients: dict[str, Node] = {}
    for user in users:
        if user.op == ops.PERMUTE and [order[dim] for dim in user.args["dims"]] == sorted(order):
            chain.append(user)
            found = [
                (_gradient_of(head, n, user.outputs[0], sorted(order)), n) for n in graph.consumers[user.outputs[0].id]
            ]
        else:
            found = [(_gradient_of(head, user, last, order), user)]
        for name, node in found:
            if not name or gradients.setdefault(name, node) is not node:
                return
    head.backward, head.gradients = chain, gradients


def _order_left(head: Head, backward: list[Node]) -> list[int]:
    """Which dim of the logits each dim is, after `backward`. Matmuls take in the permute that would come last."""
    permutes = [node for node, _ in head.forward if node.op == ops.PERMUTE]
    is_left = len(permutes) > sum(node.op == ops.PERMUTE for node in backward) and permutes[0] is head.forward[0][0]
    return list(permutes[0].args["dims"] if is_left else range(len(head.matmul.shape)))


def _gradient_of(head: Head, node: Node, logits: Value, order: list[int]) -> str:
    """Which of the head's inputs the node gives the gradient of, from that of the logits with its dims in `order`."""
    x, weight, *bias = head.matmul.inputs
    if ops.short_name(node.op) == "sum":
        over_tokens = sorted(order[dim] for dim in node.args.get("dim") or ()) == list(range(len(order) - 1))
        return "bias" if bias and over_tokens and node.dtype == bias[0].dtype else ""
    if node.op != ops.MATMUL or len(node.inputs) != 2:
        return ""
    position = node.inputs.index(logits)
    own, other, out = (_terms(node)[index] for index in (position, 1 - position, 2))
    own = "".join(own[order.index(dim)] for dim in range(len(order)))
    if node.inputs[1 - position] is weight and out[:-1] == own[:-1]:
        return "x" if other[head.is_transposed] == own[-1] else ""
    return "weight" if node.inputs[1 - position] is x and other[:-1] == own[:-1] and len(out) == 2 else ""
