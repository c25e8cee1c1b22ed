"""Ops that move elements without computing."""

from dataclasses import replace

from explorer.graph import Node
from explorer.sharding.rules.terms import aligned, broadcast, dims_of, leading, named, without
from explorer.sharding.signature import Signature, rule

_LINEAR = ((0,),)


@rule("reshape")
def reshape(node: Node) -> Signature:
    """Dims that start at the same offset share a factor: the outermost of those that are merged or split."""

    def term(shape: tuple[int, ...]) -> tuple[str, ...]:
        starts, before = [], 1
        for size in shape:
            starts.append(f"after{before}")
            before *= size
        return tuple(starts)

    pairs = [(term(value.shape), value.shape) for value in (node.inputs[0], node.outputs[0])]
    shared = set.intersection(*({f for f, size in zip(*pair, strict=True) if size > 1} for pair in pairs))
    source, result = (tuple(factor if factor in shared else None for factor in factors) for factors, _ in pairs)
    return Signature([source], [result], linear=_LINEAR)


@rule("permute")
def permute(node: Node) -> Signature:
    term = named(len(node.shape))
    return Signature([term], [tuple(term[dim] for dim in node.args["dims"])], linear=_LINEAR)


@rule("expand")
def expand(node: Node) -> Signature:
    term = named(len(node.shape))
    return Signature([broadcast(term, node.inputs[0])], [term], linear=_LINEAR)


@rule("slice slice_backward slice_scatter cat")
def along_a_dim(node: Node) -> Signature:
    return aligned(node, dims_of(node.args["dim"], len(node.shape)), linear=True)


@rule("flip roll")
def reordered(node: Node) -> Signature:
    return aligned(node, dims_of(node.args["dims"], len(node.shape)), linear=True)


@rule("tril triu")
def triangle(node: Node) -> Signature:
    return aligned(node, dims_of((-2, -1), len(node.shape)), linear=True)


def _without_dims(node: Node, dims: object) -> Signature:
    """The tensors of the highest rank have `dims`, which stay whole. In the others they are gone or come last."""
    rank = max(len(value.shape) for value in node.inputs + node.outputs)
    gone = dims_of(dims, rank)
    full = named(rank, gone)
    inputs, outputs = (
        [full if len(value.shape) == rank else leading(without(full, gone), value) for value in values]
        for values in (node.inputs, node.outputs)
    )
    return Signature(inputs, outputs, linear=(tuple(range(len(inputs))),))


@rule("select select_backward select_scatter")
def select(node: Node) -> Signature:
    return _without_dims(node, node.args["dim"])


@rule("diagonal diagonal_backward diagonal_scatter diag_embed")
def diagonal(node: Node) -> Signature:
    return _without_dims(node, (node.args["dim1"], node.args["dim2"]))


@rule("view_as_real view_as_complex")
def complex_view(node: Node) -> Signature:
    return replace(_without_dims(node, -1), linear=())


@rule("_conj _neg_view")
def conjugate(node: Node) -> Signature:
    return aligned(node, ())


@rule("unfold unfold_backward")
def windows(node: Node) -> Signature:
    rank = min(len(node.inputs[0].shape), len(node.shape))
    term = named(rank, dims_of(node.args.get("dimension", node.args.get("dim")), rank))
    return Signature([leading(term, node.inputs[0])], [leading(term, node.outputs[0])])


@rule("repeat")
def repeat(node: Node) -> Signature:
    repeats = node.args["repeats"]
    term = named(len(repeats), [dim for dim, count in enumerate(repeats) if count != 1])
    return Signature([broadcast(term, node.inputs[0])], [term], linear=_LINEAR)


@rule(
    "constant_pad_nd",
    *(f"{kind}_pad{n}d {kind}_pad{n}d_backward" for kind in ("reflection", "replication") for n in "123"),
)
def pad(node: Node) -> Signature:
    pads, rank = node.args.get("pad") or node.args.get("padding") or (), len(node.shape)
    return aligned(node, {rank - 1 - i // 2 for i, amount in enumerate(pads) if amount or "padding" in node.args})
