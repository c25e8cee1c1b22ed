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

    def group(self, axes: Sequence[int]) -> Any:
        return self.groups[tuple(sorted(axes))]

    def all_gather(self, axes: Sequence[int], output: Tensor, tensor: Tensor) -> None:
        if tensor.numel():
            _all_gather(_bytes(output), _bytes(tensor), group=self.group(axes))

    def reduce_scatter(self, axes: Sequence[int], output: Tensor, tensor: Tensor) -> None:
        if tensor.numel():
            _reduce_scatter(output.view(-1), tensor.view(-1), group=self.group(axes))

    def all_reduce(self, axes: Sequence[int], tensor: Tensor) -> None:
        if tensor.numel():
            dist.all_reduce(tensor, group=self.group(axes))

    def stack(self, axes: Sequence[int], tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dim."""
        stacked = tensor.new_empty(self.group(axes).size(), *tensor.shape)
        self.all_gather(axes, stacked, tensor.contiguous())
        return stacked

    def take(self, step: Step, tensor: Tensor, shape: Shape, *, ours: bool) -> Tensor:
        """`ours` says that `tensor` is an intermediate, which may be overwritten."""
        tensor = tensor.resolve_conj().resolve_neg()
        mine, wanted = self.box(step.before, shape), self.box(step.after, shape)
        if step.kind == "slice":
            return tensor[relative(wanted, mine)].clone(memory_format=torch.contiguous_format)
        if step.kind == "mask":
            return torch.zeros_like(tensor) if any(self.coordinates[axis] for axis in step.axes) else tensor.clone()
        if step.kind == "all_reduce":
            tensor = tensor.contiguous() if ours else tensor.clone(memory_format=torch.contiguous_format)
            self.all_reduce(step.axes, tensor)
            return tensor
        sources, targets = self.parts(step, step.before, shape), self.parts(step, step.after, shape)
        if step.kind == "all_gather":
            dim = step.gathered_dim
            own = slice(0, tensor.shape[dim])
            stacked = self.stack(step.axes, pack(tensor, dim, [own], longest(sources, dim))[0])
            return unpack(stacked, dim, [relative(box, wanted)[dim] for box in sources])
        dim = step.scattered_dim
        if step.kind == "all_to_all":
            other = step.gathered_dim
            tensor = pack(tensor, other, [slice(0, tensor.shape[other])], longest(sources, other))[0]
        sent = pack(tensor, dim, [relative(box, mine)[dim] for box in targets], longest(targets, dim))
        if step.kind == "reduce_scatter":
            received = sent.new_empty(sent.shape[1:])
            self.reduce_scatter(step.axes, received, sent)
            return received.narrow(dim, 0, shape_of(wanted)[dim])
        received = torch.empty_like(sent)
        if sent.numel():
            dist.all_to_all_single(_bytes(received), _bytes(sent), group=self.group(step.axes))
        del sent
        received = received.narrow(dim + 1, 0, shape_of(wanted)[dim])
        return unpack(received, other, [relative(box, wanted)[other] for box in sources])

    def parts(self, step: Step, layout: Layout, shape: Shape) -> list[Box]:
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


def relative(box: Box, outer: Box) -> Box:
    return tuple(slice(part.start - base.start, part.stop - base.start) for part, base in zip(box, outer, strict=True))


def longest(boxes: list[Box], dim: int) -> int:
    return max(shape_of(box)[dim] for box in boxes)


def _end_to_end(parts: list[slice], length: int) -> bool:
    return all(part == slice(i * length, (i + 1) * length) for i, part in enumerate(parts))


def pack(tensor: Tensor, dim: int, parts: list[slice], length: int) -> Tensor:
    """The parts of `dim`, each padded to `length`, along a new first dim. Even parts of dim 0 need no copy."""
    if _end_to_end(parts, length):
        return tensor.unflatten(dim, (len(parts), length)).movedim(dim, 0).contiguous()
    packed = tensor.new_zeros(len(parts), *tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
    for piece, part in zip(packed, parts, strict=True):
        piece.narrow(dim, 0, part.stop - part.start).copy_(tensor.narrow(dim, part.start, part.stop - part.start))
    return packed


def unpack(packed: Tensor, dim: int, parts: list[slice]) -> Tensor:
    if _end_to_end(parts, packed.shape[dim + 1]):
        return packed.movedim(0, dim).flatten(dim, dim + 1)
    pieces = sorted(zip(parts, packed, strict=True), key=lambda pair: pair[0].start)
    return torch.cat([piece.narrow(dim, 0, part.stop - part.start) for part, piece in pieces], dim)
