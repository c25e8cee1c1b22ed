"""Every conversion between two layouts, with real collectives."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from explorer.runtime.collectives.redistribute import Collectives
from explorer.runtime.launch.spawn import on_ranks
from explorer.sharding.conversion import steps_between
from explorer.sharding.layout import Layout, shape_of

pytestmark = pytest.mark.slow


def all_layouts(shape, mesh, units):
    """Each axis replicated, partial or on any dim, in every order and with every unit."""
    found = set()
    for places in itertools.product([*range(len(shape)), "R", "P"], repeat=len(mesh)):
        for order, unit in itertools.product(itertools.permutations(range(len(mesh))), units):
            layout = Layout.replicated(len(shape))._replace(partial=tuple(a for a, p in enumerate(places) if p == "P"))
            for dim, size in enumerate(shape):
                layout = layout.with_dim(dim, tuple(a for a in order if places[a] == dim), unit[dim], size, mesh)
            found.add(layout)
    return sorted(found)


def _wrong_conversions(mesh, shape, units, stride, device):
    axes = range(len(mesh))
    peers = Collectives(mesh, [c for n in axes for c in itertools.combinations(axes, n + 1)])
    whole = torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)
    wrong = []
    pairs = list(itertools.product(all_layouts(shape, mesh, units), repeat=2))[::stride]
    for source, target in pairs:
        tensor = original = whole[peers.box(source, shape)].clone()
        for axis in source.partial:  # 2 - 1 (+ 0) = 1
            tensor *= (2, -1, 0, 0)[peers.coordinates[axis]]
        before = original.clone()
        for step in steps_between(source, target, shape, mesh):
            tensor = peers.take(step, tensor, shape, ours=False)
        if target.partial:
            tensor = peers.stack(target.partial, tensor).sum(0)
        if not torch.equal(tensor, whole[peers.box(target, shape)]) or not torch.equal(original, before):
            wrong.append((source, target))
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, wrong)
    return len(pairs), [pair for found in everyone for pair in found]


@pytest.mark.parametrize(
    ("mesh", "shape", "units", "stride"),
    [
        ((2, 2), (8, 4), [(1, 1)], 1),
        ((2, 2), (7, 6), [(1, 1), (1, 2)], 1),
        ((2, 2), (1, 3, 2), [(1, 1, 1)], 1),
        ((3,), (4, 10), [(1, 1), (2, 5)], 1),
        ((2, 2, 2), (7, 12), [(1, 1), (1, 4)], 61),
        pytest.param((2, 2, 2), (7, 12), [(1, 1), (1, 4)], 1, marks=pytest.mark.sweep),
    ],
)
def test_every_conversion_keeps_the_tensor(mesh, shape, units, stride):
    size = torch.Size(mesh).numel()
    count, wrong = on_ranks(partial(_wrong_conversions, mesh, shape, units, stride), "cpu", size, size)
    assert count > 30 and wrong == []


def _differs_from_dtensor(device):
    mesh, peers = init_device_mesh("cpu", (2, 2)), Collectives((2, 2), [])
    whole = torch.arange(35.0).view(5, 7)
    differs = torch.zeros(())
    for dims in itertools.product([0, 1, None], repeat=2):
        theirs = distribute_tensor(whole, mesh, [Replicate() if dim is None else Shard(dim) for dim in dims])
        layout = Layout(tuple(tuple(axis for axis in (0, 1) if dims[axis] == dim) for dim in (0, 1)), (1, 1))
        differs += not torch.equal(theirs.to_local(), whole[peers.box(layout, (5, 7))])
    dist.all_reduce(differs)
    return differs.item()


def test_uneven_shards_are_dtensors():
    assert on_ranks(_differs_from_dtensor, "cpu", 4, 4) == 0
    layout = Layout(((0, 1),), (1,))
    sizes = [shape_of(layout.box((50257,), (2, 2), rank))[0] for rank in itertools.product((0, 1), repeat=2)]
    assert sizes == [12565, 12564, 12564, 12564]


def test_a_weight_split_by_the_inner_axis_first_needs_one_gather():
    stored, used = Layout(((1, 0), ()), (1, 1)), Layout(((1,), ()), (1, 1))
    assert [(s.kind, s.axes) for s in steps_between(stored, used, (64, 64), (4, 2))] == [("all_gather", (0,))]
    assert [(s.kind, s.axes) for s in steps_between(stored, Layout.replicated(2), (64, 64), (4, 2))] == [
        ("all_gather", (1, 0))
    ]
