"""Views and in-place ops, replayed on values that never change.

Each traced tensor has a `Slot` that says which value it holds now. Writing to a view scatters the new value into
its base. Reading a view whose base has changed takes the view again.
"""

from dataclasses import dataclass
from typing import Any

from explorer.capture.builder import Builder
from explorer.errors import ExplorerError
from explorer.graph import Value, ops

SAME = "same"


@dataclass(frozen=True)
class View:
    """One view op, which can be taken of a base, or undone to write into it."""

    op: str
    args: dict[str, Any]
    shape: tuple[int, ...]
    dtype: str

    def take(self, builder: Builder, base: Value) -> Value:
        if self.op == SAME or (self.op == ops.SLICE and self.shape == base.shape):
            return base
        if self.op == ops.RESHAPE:
            return builder.reshape(base, self.shape)
        if self.op == ops.PERMUTE:
            return builder.permute(base, self.args["dims"])
        if self.op == ops.EXPAND:
            return builder.expand(base, self.shape)
        return builder.one(self.op, {"self": base, **self.args}, self.shape, self.dtype)

    def put(self, builder: Builder, base: Value, new: Value) -> Value:
        """What `base` becomes when this view of it is overwritten with `new`."""
        if self.op in (SAME, ops.RESHAPE) or (self.op in (ops.SLICE, ops.EXPAND) and new.numel == base.numel):
            return builder.reshape(new, base.shape)
        if self.op == ops.PERMUTE:
            return builder.permute(new, [self.args["dims"].index(dim) for dim in range(len(self.shape))])
        if self.op in (ops.SLICE, ops.SELECT, "aten.diagonal.default"):
            scatter = f"aten.{ops.short_name(self.op)}_scatter.default"
            return builder.one(scatter, {"self": base, "src": new, **self.args}, base.shape, base.dtype)
        if self.op in ops.INVERSES:
            return builder.one(ops.INVERSES[self.op], {"self": new}, base.shape, base.dtype)
        raise ExplorerError(
            f"a tensor is written in place through {ops.short_name(self.op)}(). "
            "Call .clone() before the write, or use the out-of-place op."
        )


@dataclass
class Slot:
    """The value that a traced tensor holds now, and the slot that it is a view of, if any."""

    value: Value
    base: "Slot | None" = None
    view: View | None = None
    taken_from: Value | None = None

    def read(self, builder: Builder) -> Value:
        if self.base and self.view and (current := self.base.read(builder)) is not self.taken_from:
            self.value, self.taken_from = self.view.take(builder, current), current
        return self.value

    def write(self, builder: Builder, new: Value) -> None:
        if self.base and self.view:
            self.base.write(builder, self.view.put(builder, self.base.read(builder), new))
            self.taken_from = self.base.value
        self.value = new

    def viewed(self, builder: Builder, view: View) -> "Slot":
        current = self.read(builder)
        return Slot(view.take(builder, current), self, view, current)


_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_SAME = {"detach", "alias", "lift_fresh"}


def describe_view(
    name: str, op: str, args: dict[str, Any], rank: int, shape: tuple[int, ...], dtype: str
) -> View | None:
    """One of the graph's few views for any of ATen's many. `rank` is the input's."""
    if name in _SAME:
        return View(SAME, {}, shape, dtype)
    if name in _RESHAPES and "dtype" not in args:
        return View(ops.RESHAPE, {}, shape, dtype)
    if name in ("t", "transpose", "permute"):
        dims = [dim % rank for dim in args.get("dims", range(rank))]
        if name != "permute" and rank > 1:
            i, j = args.get("dim0", 0), args.get("dim1", 1)
            dims[i], dims[j] = dims[j], dims[i]
        return View(ops.PERMUTE, {"dims": dims}, shape, dtype)
    if op in ops.VIEWS:
        rest = {key: arg for key, arg in args.items() if key != "self"}
        return View(op, rest, shape, dtype)
    return None
