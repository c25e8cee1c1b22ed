"""The steps between two layouts, through torch.distributed."""

import itertools
import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from explorer.hardware.network import groups_along
from explorer.runtime.kernels import Box
from explorer.sharding.conversion import Step
from explorer.sharding.layout import Layout, Mesh, Shape, shape_of

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives:
    """One stream's process groups. Every rank must make it, with the same `axis_sets`, in the same order."""

    def __init__(self, mesh: Mesh, axis_sets: Iterable[Sequence[int]]) -> None:
        self.mesh = mesh
        self.coordinates = tuple(
            dist.get_rank() // math.prod(mesh[axis + 1 :]) % size for axis, size in enumerate(mesh)
        )
        self.groups: dict[tuple[int, ...], Any] = {}
        for axes in sorted({tuple(sorted(axes)) for axes in axis_sets}):
            self.groups[axes] = dist.new_subgroups_by_enumeration(groups_along(mesh, axes).tolist())[0]

    def box(self, layout: Layout, shape: Shape) -> Box:
        return layout.box(shape, self.mesh, self.coordinates)

    def stack(self, axes: Sequence[int], tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dim."""
        group = self.groups[tuple(sorted(axes))]
        stacked = tensor.new_empty(group.size(), *tensor.shape)
        if tensor.numel():
            _all_gather(_bytes(stacked), _bytes(tensor.contiguous()), group=group)
        return stacked

    def take(self, step: Step, tensor: Tensor, shape: Shape, *, ours: bool) -> Tensor:
        """`ours` says that `tensor` is an intermediate, which may be overwritten."""
        tensor = tensor.resolve_conj().resolve_neg()
        mine, wanted = self.box(step.before, shape), self.box(step.after, shape)
        if step.kind == "slice":
            return tensor[_relative(wanted, mine)].clone(memory_format=torch.contiguous_format)
        if step.kind == "mask":
            return torch.zeros_like(tensor) if any(self.coordinates[axis] for axis in step.axes) else tensor.clone()
        group = self.groups[tuple(sorted(step.axes))]
        if step.kind == "all_reduce":
            tensor = tensor.contiguous() if ours else tensor.clone(memory_format=torch.contiguous_format)
            if tensor.numel():
                dist.all_reduce(tensor, group=group)
            return tensor
        sources, targets = self._parts(step, step.before, shape), self._parts(step, step.after, shape)
        if step.kind == "all_gather":
            dim = step.gathered_dim
            own = slice(0, tensor.shape[dim])
            stacked = self.stack(step.axes, _pack(tensor, dim, [own], _longest(sources, dim))[0])
            return _unpack(stacked, dim, [_relative(box, wanted)[dim] for box in sources])
        dim = step.scattered_dim
        if step.kind == "all_to_all":
            other = step.gathered_dim
            tensor = _pack(tensor, other, [slice(0, tensor.shape[other])], _longest(sources, other))[0]
        sent = _pack(tensor, dim, [_relative(box, mine)[dim] for box in targets], _longest(targets, dim))
        if step.kind == "reduce_scatter":
            received = sent.new_empty(sent.shape[1:])
            if sent.numel():
                _reduce_scatter(received.view(-1), sent.view(-1), group=group)
            return received.narrow(dim, 0, shape_of(wanted)[dim])
        received = torch.empty_like(sent)
        if sent.numel():
            dist.all_to_all_single(_bytes(received), _bytes(sent), group=group)
        del sent
        received = received.narrow(dim + 1, 0, shape_of(wanted)[dim])
        return _unpack(received, other, [_relative(box, wanted)[other] for box in sources])

    def _parts(self, step: Step, layout: Layout, shape: Shape) -> list[Box]:
        """What each rank of the step's group holds in `layout`, in rank order."""
        ranges = [
            range(size) if axis in step.axes else [at]
            for axis, (size, at) in enumerate(zip(self.mesh, self.coordinates, strict=True))
        ]
        return [layout.box(shape, self.mesh, peer) for peer in itertools.product(*ranges)]


def gather_on_first(item: Any, device: torch.device) -> list[Any]:
    """Every rank's item on the first rank, and nothing on the others. torch's `gather_object` needs NumPy."""
    if dist.get_rank():
        data = bytearray(pickle.dumps(item))
        dist.send(torch.tensor([len(data)], device=device), 0)
        dist.send(torch.frombuffer(data, dtype=torch.uint8).to(device), 0)
        return []
    items = [item]
    for rank in range(1, dist.get_world_size()):
        dist.recv(size := torch.tensor([0], device=device), rank)
        dist.recv(received := torch.empty(int(size), dtype=torch.uint8, device=device), rank)
        torch.frombuffer(data := bytearray(int(size)), dtype=torch.uint8).copy_(received)
        items.append(pickle.loads(data))
    return items


def _bytes(tensor: Tensor) -> Tensor:
    """Collectives that only move data take any dtype this way."""
    return tensor.view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _relative(box: Box, outer: Box) -> Box:
    return tuple(slice(part.start - base.start, part.stop - base.start) for part, base in zip(box, outer, strict=True))


def _longest(boxes: list[Box], dim: int) -> int:
    return max(shape_of(box)[dim] for box in boxes)


def _end_to_end(parts: list[slice], length: int) -> bool:
    return all(part == slice(i * length, (i + 1) * length) for i, part in enumerate(parts))


def _pack(tensor: Tensor, dim: int, parts: list[slice], length: int) -> Tensor:
    """The parts of `dim`, each padded to `length`, along a new first dim. Even parts of dim 0 need no copy."""
    if _end_to_end(parts, length):
        return tensor.unflatten(dim, (len(parts), length)).movedim(dim, 0).contiguous()
    packed = tensor.new_zeros(len(parts), *tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
    for piece, part in zip(packed, parts, strict=True):
        piece.narrow(dim, 0, part.stop - part.start).copy_(tensor.narrow(dim, part.start, part.stop - part.start))
    return packed


def _unpack(packed: Tensor, dim: int, parts: list[slice]) -> Tensor:
    if _end_to_end(parts, packed.shape[dim + 1]):
        return packed.movedim(0, dim).flatten(dim, dim + 1)
    pieces = sorted(zip(parts, packed, strict=True), key=lambda pair: pair[0].start)
    return torch.cat([piece.narrow(dim, 0, part.stop - part.start) for part, piece in pieces], dim)
