"""How each tensor of a rank's forward, on its own samples, relates to that of one device on all of them."""

import math
from typing import Literal, NamedTuple

from explorer.fsdp2.gradients.other_batch import OtherBatch, forward_of
from explorer.fsdp2.gradients.rows import Mixed, Rows, own_indices, rows_after, stored_by_row
from explorer.fsdp2.structure import ModelStructure
from explorer.graph import Graph, Node, Operand, Value, ops
from explorer.graph.calls import from_bytes
from explorer.graph.dtypes import torch_dtype

_ADDITIVE = {"add", "sub", "rsub", "neg", "sum", "cat", "clone", "to_copy", "repeat", "constant_pad_nd", "nan_to_num"}
_SELECTING = {"where", "masked_fill", "index", "index_select", "gather", "select_scatter", "slice_scatter"}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "abs": 1, "relu": 1}
_EPSILON = 1e-5  # what is added to a count to keep it from being zero
_BATCH_NORMS = {"BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"}


class Relation(NamedTuple):
    """A rank's tensor, as one device's times `ranks ** -power`.

    That holds for the whole of it ("same"), for the rank's `rows`, or for the mean over the ranks ("total"). So a
    mean over the batch is a total of power 0, and a sum is one of power 1.

    Attributes:
        terms: How many elements a total adds up.
        shifted: Whether it holds only up to an added constant.
        counts: The totals, by value, that have no gradient and are taken to be equal on all ranks.
        doubt: Why the power may be another.
        differs: Why none of this holds. The rest is then a guess.
    """

    kind: Literal["same", "rows", "total"]
    power: float = 0
    rows: Rows | None = None
    terms: int = 1
    shifted: bool = False
    counts: frozenset[int] = frozenset()
    doubt: str = ""
    differs: str = ""


class Differs(Exception):
    """A rank's tensor is no share of one device's. The text says why."""


def where(node: Node) -> str:
    return f"{ops.short_name(node.op)} at {node.source or node.name}"


def _mixes(node: Node) -> Differs:
    return Differs(f"{where(node)} may mix samples, and sees only a rank's own")


def _by_place(node: Node) -> Differs:
    return Differs(f"{where(node)} reads a weight or buffer by a sample's place in the batch")


def _resized(node: Node) -> Differs:
    return Differs(f"{where(node)} computes something else on a batch of another size")


class Shares:
    """Each value's share, with the batch cut into `parts`. Without `other`, numbers are judged by their size."""

    def __init__(self, model: ModelStructure, parts: int, other: OtherBatch | None) -> None:
        self.model, self.graph, self.parts, self.other = model, model.graph, parts, other
        self.of: dict[int, Relation] = {}
        for node in forward_of(self.graph):
            try:
                results = self._op(node) if node.is_op else [self._source(node)] if node.outputs else []
            except Differs as reason:
                results = [self._guess(node, value, str(reason)) for value in node.outputs]
            self.of.update(zip((value.id for value in node.outputs), results, strict=True))

    def _guess(self, node: Node, result: Value, reason: str) -> Relation:
        """An op with no rule may well keep the samples apart, and a sum that follows it still needs its factor."""
        reason = next(filter(None, (self.of[value.id].differs for value in node.inputs)), reason)
        dim = batch_dim_of(self.model, result)
        if dim is None or result.shape[dim] % self.parts or not node.inputs:
            return Relation("same", differs=reason)
        return Relation("rows", rows=Rows(dim, result.shape[dim] // self.parts), differs=reason)

    def _source(self, node: Node) -> Relation:
        dim = self.graph.inputs[node.name].batch_dim if node.op == "input" else None
        if node.op == "constant" and self.other is None and in_loss_fn(self.graph, node):  # its labels
            dim = batch_dim_of(self.model, node.outputs[0])
        if dim is not None and node.shape[dim] % self.parts == 0:
            return Relation("rows", rows=Rows(dim, node.shape[dim] // self.parts))
        return Relation("same", self._number(node, "value"))

    def _number(self, node: Node, *keys: str) -> float:
        """The power of the number under one of these keys. No other number may change with the batch."""
        changes = self.other.changes(node) if self.other else {}
        if None in changes.values() or not changes.keys() <= set(keys):
            raise _resized(node)
        return sum(power or 0 for power in changes.values())

    def _op(self, node: Node) -> list[Relation]:
        given = [self.of[value.id] for value in node.inputs]
        for dim, position, index_dim in own_indices(self.graph, node):
            if (rows := given[0].rows) and rows.dim == dim:
                given[0] = given[0]._replace(rows=None)
                given[position] = Relation("rows", rows=Rows(index_dim, rows.step))
            elif given[0].kind == "same":
                given[position] = Relation("same")
        given = self._with_counts(node, given)
        power, shifted = self._power(node, given)
        result = Relation(
            "total" if any(share.kind == "total" for share in given) else "same",
            power,
            terms=max((share.terms for share in given), default=1),
            shifted=shifted,
            counts=frozenset().union(*(share.counts for share in given)),
            doubt=next((share.doubt for share in given if share.doubt), ""),
            differs=next((share.differs for share in given if share.differs), ""),
        )
        if any(share.rows for share in given):
            return self._of_rows(node, given, result)
        return [self._without_rows(node, given, result)] * len(node.outputs)

    def _with_counts(self, node: Node, given: list[Relation]) -> list[Relation]:
        """A total stays one only through an op that is linear in it. Otherwise it must be the same on all ranks."""
        if _keeps_totals(node, given):
            return given
        given = [
            share._replace(kind="same", counts=share.counts | {value.id})
            if share.kind == "total" and value.id not in self.model.learned
            else share
            for share, value in zip(given, node.inputs, strict=True)
        ]
        if not _keeps_totals(node, given):
            raise Differs(f"{where(node)} needs a sum or mean over the whole batch, and gets that of a rank's samples")
        return given

    def _power(self, node: Node, given: list[Relation]) -> tuple[float, bool]:
        """The result's power before any sum over the batch, and whether it is shifted."""
        name, powers = ops.short_name(node.op), [share.power for share in given]
        shifted = any(share.shifted for share in given)
        if name == "full":
            return self._number(node, "fill_value"), False
        if _is_product(node):
            sign, number = -1 if name == "div" else 1, self._number(node, "other")
            if shifted and len(given) == 2:
                self._check_shifted_product(node, given)
            return powers[0] + sign * (sum(powers[1:]) + number), shifted
        if name in ("add", "sub") and len(given) == 2:
            powers[1] += self._number(node, "alpha")
        else:
            self._number(node)
        if not any(powers) and not shifted:
            return 0, False
        if node.is_view or name in _ADDITIVE | _SELECTING:
            return self._common_power(node, powers, shifted)
        numbers = [arg for arg in node.args.values() if isinstance(arg, int | float)]
        if len(given) == 1 and not shifted:
            if exponent := _EXPONENTS.get(name, node.args.get("exponent") if name == "pow" else None):
                if not isinstance(exponent, Operand):
                    return powers[0] * exponent, False
            elif name in ops.COMPARISONS and numbers == [0]:
                return 0, False
            elif name in ("clamp", "clamp_min") and given[0].counts and numbers == [node.args["min"]] <= [1]:
                return powers[0], False
        raise _resized(node)

    def _check_shifted_product(self, node: Node, given: list[Relation]) -> None:
        """An added constant has no gradient, until it divides something or meets a weight."""
        divides = ops.short_name(node.op) == "div" and given[1].shifted
        others = [value for share, value in zip(given, node.inputs[::-1], strict=True) if share.shifted]
        if divides or any(value.id in self.model.learned for value in others):
            raise _resized(node)

    def _common_power(self, node: Node, powers: list[float], shifted: bool) -> tuple[float, bool]:
        """The terms of a sum must go with the batch alike, except for those with no gradient."""
        name, terms = ops.short_name(node.op), dict(zip(node.inputs, powers, strict=True))
        if name in _SELECTING:
            if any(power for value, power in terms.items() if value.dtype != node.dtype):
                raise _resized(node)
            terms = {value: power for value, power in terms.items() if value.dtype == node.dtype}
        terms = {v: power for v, power in terms.items() if self.graph.producer[v.id].args.get("fill_value") != 0}
        leading = {power for value, power in terms.items() if value.id in self.model.learned}
        if len(leading) > 1:
            raise Differs(
                f"{where(node)} joins terms that grow differently with the batch, such as a sum and a mean, "
                "so no one factor corrects them"
            )
        added = node.args.get("other", node.args.get("value"))
        shifted |= len(set(terms.values())) > 1 or (isinstance(added, int | float) and abs(added) > _EPSILON)
        return max(leading or terms.values(), default=0), shifted

    def _of_rows(self, node: Node, given: list[Relation], result: Relation) -> list[Relation]:
        signature = self.model.dims.signatures[node.id]
        located = {index: share.rows for index, share in enumerate(given) if share.rows}
        try:
            places = rows_after(node, signature, located, self.parts)
        except Mixed:
            raise _mixes(node) from None
        index, rows = next(iter(located.items()))
        factor = signature.inputs[index][rows.dim]
        for share, term, value in zip(given, signature.inputs, node.inputs, strict=True):
            if factor and factor in term and share.kind == "same" and stored_by_row(self.graph, value):
                raise _by_place(node)
        if node.op == ops.BATCH_NORM and factor == "batch" and not _is_synchronized(self.model, node):
            raise Differs(f"{where(node)} is not one of torch.nn's own layers, so its statistics are a rank's own")
        if self.other and (other := self.other.nodes.get(node.id)):
            for value, theirs, place in zip(node.outputs, other.outputs, places, strict=False):
                ratios = [self.other.ratio if place and dim == place.dim else 1 for dim in range(len(value.shape))]
                if theirs.shape != tuple(round(size * ratio) for size, ratio in zip(value.shape, ratios, strict=True)):
                    raise _resized(node)
        if all(places) or node.op == ops.BATCH_NORM:
            return [result._replace(kind="rows", rows=place) if place else result for place in places]
        if ops.short_name(node.op) != "sum" and not _is_product(node):
            raise _mixes(node)
        terms = math.prod(size for f, size in signature.sizes.items() if f not in signature.outputs[0])
        maker = self.graph.producer[node.inputs[0].id]
        if self.other is None and _is_product(maker) and ops.short_name(maker.op) == "div":
            if (_number_in(self.graph, maker) or 1) % self.model.dims.batch_size == 0:
                result = result._replace(doubt=_unsure(maker))
        return [result._replace(kind="total", power=result.power + 1, terms=terms)]

    def _without_rows(self, node: Node, given: list[Relation], result: Relation) -> Relation:
        """A tensor that is made from no sample may still be as long as the batch, as `ones_like(labels)` is."""
        name, dims = ops.short_name(node.op), self.model.dims
        if name == "sum":
            result = result._replace(terms=result.terms * node.inputs[0].numel // max(node.outputs[0].numel, 1))
        if self.other is None:
            if not node.is_view and (factor := dims.factor(node, dims.batch)) and name == "sum":
                return result._replace(power=result.power + (factor not in dims.signatures[node.id].outputs[0]))
            if name == "arange" and dims.of_dim(node.outputs[0], 0) in dims.batch:
                raise _resized(node)
            return self._by_size(node, result) if _is_product(node) and result.kind == "total" else result
        if (other := self.other.nodes.get(node.id)) is None or not node.inputs:
            return result
        for ours, theirs in zip(node.inputs, other.inputs, strict=False):
            if ours.shape != theirs.shape and stored_by_row(self.graph, ours):
                raise _by_place(node)
        before, after = (n.inputs[0].numel / max(n.outputs[0].numel, 1) for n in (node, other))
        power = self.other.power(before, after)
        if power is None or (power > 0 and name != "sum"):
            raise _resized(node)
        return result._replace(power=result.power + max(power, 0))

    def _by_size(self, node: Node, total: Relation) -> Relation:
        """With no second trace, a sum is a mean once it is divided by the number of its samples or of their terms."""
        number, divides = _number_in(self.graph, node), ops.short_name(node.op) == "div"
        samples, last = self.model.dims.batch_size, node.inputs[-1].id
        if number is None and divides and total.power >= 1 and last not in self.model.learned:
            maker = self.graph.producer[last]
            return total if maker.op == "input" else total._replace(power=total.power - 1, doubt=_unsure(node))
        if not number or total.power < 1:
            return total._replace(doubt=_unsure(node)) if number == samples > 2 and not divides else total
        divisor = abs(number if divides else 1 / number)
        count = round(min(divisor, total.terms + 1))
        is_count = math.isclose(divisor, count) and total.terms % count == 0
        is_count &= count == total.terms or count % samples == 0
        return total._replace(power=total.power - is_count, doubt="" if is_count and divides else _unsure(node))


def _number_in(graph: Graph, node: Node) -> float | None:
    """The number that a product has as its second factor, as it is or in a constant."""
    number, maker = node.args.get("other"), graph.producer[node.inputs[-1].id]
    if isinstance(number, Operand) and maker.op == "constant" and maker.outputs[0].numel == 1:
        number = from_bytes(graph.constants[maker.id], (), torch_dtype(maker.dtype)).item()
    return number if isinstance(number, int | float) else None


def _unsure(node: Node) -> str:
    return f"the factor of {where(node)} may come from the batch's size, and the loss could not be traced on another"


def in_loss_fn(graph: Graph, node: Node) -> bool:
    calls = graph.modules[""].calls if "" in graph.modules else ()
    return bool(calls and node.outputs) and node.outputs[0].id >= calls[-1].stop


def batch_dim_of(model: ModelStructure, value: Value) -> int | None:
    return next((dim for dim in range(len(value.shape)) if model.dims.of_dim(value, dim) in model.dims.batch), None)


def _is_synchronized(model: ModelStructure, norm: Node) -> bool:
    """Whether the source can give this batch norm the statistics of all ranks."""
    module = model.graph.modules.get(norm.module)
    return bool(norm.module) and module is not None and module.kind in _BATCH_NORMS


def _is_product(node: Node) -> bool:
    name = ops.short_name(node.op)
    if node.op == ops.MATMUL:
        return len(node.inputs) == 2
    return name in ("mul", "div") and isinstance(node.args["self"], Operand) and not node.args.get("rounding_mode")


def _keeps_totals(node: Node, given: list[Relation]) -> bool:
    name, kinds = ops.short_name(node.op), [share.kind for share in given]
    if "total" not in kinds:
        return True
    if "rows" in kinds:
        return False
    if _is_product(node):
        return kinds.count("total") == 1 and (name != "div" or kinds[0] == "total")
    if name in _SELECTING:
        return all(kind == "same" or v.dtype == node.dtype for kind, v in zip(kinds, node.inputs, strict=True))
    return node.is_view or name in _ADDITIVE
