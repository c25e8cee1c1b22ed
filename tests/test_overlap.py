"""The passes that arrange collectives, on random programs, and the allocations of what they give."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import explorer
from explorer.graph import Graph, Node, Operand, Value, ops
from explorer.program.arrange import arrange
from explorer.program.blocking import without_overlap
from explorer.program.draft import Draft, finish
from explorer.program.instructions import BLOCKING, Buffer, Compute, Convert, Free, Program, Store, Task, Wait
from explorer.program.lowering import lower
from explorer.program.overlap import overlap
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.program.simulator import simulate
from explorer.program.track import Track
from explorer.runtime.launch.spawn import on_ranks
from explorer.runtime.replay.stepper import Stepper
from explorer.sharding.conversion import Step
from explorer.sharding.layout import Layout
from tests.architectures import small_config
from tests.helpers import h100s, mlp_graph, random_decisions, random_plan
from tests.models import call

LAYOUT = Layout.replicated(1)
REDUCE = (Step("all_reduce", (0,), LAYOUT._replace(partial=(0,)), LAYOUT),)
OP, VIEW, GRADIENT = range(3)
_KINDS = ("aten.neg.default", ops.RESHAPE, "gradient")
NODES = tuple(
    Node(i, op, op, {"self": Operand(0)}, (), (Value(i, (1,), "float32"),), "forward", "", "")
    for i, op in enumerate(_KINDS)
)


def reduction(node, source, target, tasks, **fields):
    usual = {"wire_dtype": "", "dtype": "", "stream": BLOCKING, "overwrites": False, "scratch": 0}
    return Convert(node=node, source=source, target=target, steps=REDUCE, tasks=tuple(tasks), **usual | fields)


def random_draft(rng):
    """Ops, views, gathers, reductions, collectives that feed each other, and collectives that write in place."""
    buffers = [Buffer(0, LAYOUT, rng.randint(1, 50), "weights") for _ in range(4)]
    owner, readable, items = {}, [], []

    def new(kind, nbytes=None):
        buffers.append(Buffer(0, LAYOUT, rng.randint(1, 100) if nbytes is None else nbytes, kind))
        return len(buffers) - 1

    def convert(node, source, kind, in_place=False):
        target = new(kind, buffers[owner.get(source, source)].nbytes if in_place else None)
        tasks = [Task("all_reduce", rng.uniform(0.1, 4), rng.choice(["node", "network"]), (0,))]
        tasks = [Task("copy", 0.1)] * rng.randint(0, 1) + tasks + [Task("copy", 0.1)] * rng.randint(0, 1)
        scratch = -buffers[target].nbytes if in_place else rng.choice([0, 30])
        items.append(reduction(node, source, target, tasks, overwrites=in_place, scratch=scratch))
        if in_place:
            readable[:] = [b for b in readable if owner.get(b, b) != owner.get(source, source)]
        return target

    starts = []
    for _ in range(rng.randint(2, 60)):
        starts.append(len(items))
        recent, roll = readable[-6:], rng.random()
        if not recent or roll < 0.5:
            inputs = rng.sample(recent, min(len(recent), 2))
            inputs += [convert(OP, rng.randrange(4), "buffers")] if rng.random() < 0.4 else []
            tasks = (Task("all_gather", 0.2, "node", (0,)),) * (rng.random() < 0.05) + (Task("compute", rng.random()),)
            readable.append(new("activations"))
            items.append(Compute(OP, tuple(inputs), (readable[-1],), (0,) * (len(tasks) - 1), False, tasks))
        elif roll < 0.6:
            base = rng.choice(recent)
            readable.append(view := new("activations", 0))
            owner[view] = owner.get(base, base)
            items.append(Compute(VIEW, (base,), (view,), (), False, ()))
        elif roll < 0.85:
            target = convert(OP, rng.choice(recent), "activations", rng.random() < 0.4)
            readable.append(target)
        else:
            items.append(Store(GRADIENT, convert(GRADIENT, rng.choice(recent), "gradients", rng.random() < 0.4), ()))
    pricer = Pricer(Graph("random", NODES, {}, {}, {}), h100s(2), StepSettings(grad_accum=rng.choice([1, 2])))
    split, window = rng.choice(starts), dict.fromkeys(range(len(buffers)), 0)
    return Draft(pricer, buffers, dict(enumerate(range(4))), window, items[:split], items[split:], (), 0, 0, 0)


def measured(program):
    simulation = simulate(program, 1)
    return simulation.step_time, sum(simulation.peak.values())


def communicating(program):
    return [
        (name, item.outputs if isinstance(item, Compute) else item.target, item.tasks)
        for name, section in program.sections.items()
        for item in section
        if any(task.link for task in getattr(item, "tasks", ()))
    ]


def assert_dependencies_hold(program, graph):
    """Runs the program on paper, with no help from the passes' own bookkeeping."""
    ready, owner, overwritten, flying = set(program.sources.values()), {}, set(), {}
    for section in (program.forward, program.backward):
        for item in section:
            if isinstance(item, Wait):
                ready.update(part.target for part in flying.pop(item.buffer).parts)
                continue
            in_use = {owner.get(p.source, p.source) for convert in flying.values() for p in convert.parts}
            if isinstance(item, Free):
                assert item.buffer not in in_use
                ready.remove(item.buffer)
                continue
            reads = [p.source for p in item.parts] if isinstance(item, Convert) else getattr(item, "inputs", None)
            for buffer in [item.buffer] if reads is None else reads:
                assert {buffer, owner.get(buffer, buffer)} <= ready and owner.get(buffer, buffer) not in overwritten
            if isinstance(item, Compute):
                ready.update(item.outputs)
                if graph.nodes[item.node].is_view:
                    owner[item.outputs[0]] = owner.get(reads[0], reads[0])
            elif isinstance(item, Convert):
                if item.overwrites:
                    assert owner.get(item.source, item.source) not in in_use
                    overwritten.add(owner.get(item.source, item.source))
                flying[item.target] = item
                if not item.background:
                    ready.update(part.target for part in flying.pop(item.target).parts)
        assert not flying


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([0, 0, 10, 60, 200, math.inf]))
def test_the_overlap_pass_keeps_its_invariants(seed, spare):
    draft = random_draft(random.Random(seed))
    before = finish(draft)
    time, peak = measured(before)
    assert Track(draft, 0).peak == peak
    after = finish(overlap(Track(draft, peak + spare)))
    assert communicating(after) == communicating(before)  # the same order, each with its casts and copies
    assert_dependencies_hold(after, draft.pricer.graph)
    assert measured(after)[0] <= time * (1 + 1e-9) and measured(after)[1] <= peak + spare
    assert communicating(without_overlap(after, draft.pricer.graph, 1)) == communicating(before)


@cache
def small_llama():
    return explorer.capture_hf(small_config("llama", num_hidden_layers=3), batch_size=4, seq_len=16)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([1, 1, 1.02, 1.2, 10]), st.sampled_from([1, 3]))
def test_buckets_and_prefetch_stay_within_the_budget_for_any_decisions(seed, slack, grad_accum):
    graph, cluster = small_llama(), h100s(2, 2, gpus_per_node=2)
    windows, decisions = random_decisions(graph, cluster, random.Random(seed))
    draft = lower(windows, decisions, Pricer(graph, cluster, StepSettings(grad_accum=grad_accum)))
    time, peak = measured(finish(draft))
    program = arrange(draft, peak * slack)
    assert_dependencies_hold(program, graph)
    assert measured(program)[1] <= peak * slack and measured(program)[0] <= time


def test_taking_turns_on_a_link_is_never_slower_and_sometimes_much_faster(monkeypatch):
    graph, cluster = mlp_graph(4096, *[4096] * 9), h100s(2, gpus_per_node=1, network="1600Gb/s")
    pricer = Pricer(graph, cluster, StepSettings())
    drafts = [lower(*random_decisions(graph, cluster, random.Random(seed)), pricer) for seed in range(30)]
    programs = [arrange(draft, math.inf) for draft in drafts]
    monkeypatch.setattr("explorer.program.arrange._CONTESTED", math.inf)
    ratios = [measured(p)[0] / measured(arrange(d, math.inf))[0] for p, d in zip(programs, drafts, strict=True)]
    assert min(ratios) < 0.98 and max(ratios) <= 1
    assert_dependencies_hold(programs[ratios.index(min(ratios))], graph)


def test_a_gradient_that_waits_for_its_bucket_is_not_overwritten():
    graph = explorer.capture(*call("batch_norms"))
    for seed in range(12):
        assert_dependencies_hold(random_plan(graph, h100s(2), random.Random(seed)).program, graph)


def timed(*items):
    """The simulated time of compute, and of background collectives that all start first."""
    buffers = (Buffer(0, LAYOUT, 1, "buffers"),) * (len(items) + 1)
    started = [reduction(0, 0, i, [task], stream=i) for i, task in enumerate(items, 1) if task.link]
    computed = [Compute(0, (), (), (), False, (task,)) for task in items if not task.link]
    forward = (*started, *computed, *(Wait(convert.target) for convert in started))
    return simulate(Program((0, 2), buffers, {0: 0}, 0, 0, 0.1, forward, (), ()), 1)


def test_collectives_contend_only_on_the_same_link():
    node, network = Task("all_gather", 2.0, "node"), Task("all_gather", 3.0, "network")
    assert timed(node, network).step_time == pytest.approx(3)
    assert [event.end for event in timed(node, node._replace(time=1.0)).events] == pytest.approx([3, 2])
    hidden = timed(node, Task("compute", 5.0))
    assert (hidden.step_time, hidden.exposed_comm_time) == pytest.approx((5.2, 0))


@pytest.fixture(scope="module")
def sharded():
    """Eight wide layers with their weights sharded, at three budgets."""
    graph, cluster = mlp_graph(2**15, *[8192] * 9, compute_dtype="bf16"), h100s(8)
    options = {"pins": {"*.weight": {"dp": "S(0)"}, "args.0": {"dp": "S(0)"}}, "recompute": "none"}
    with pytest.raises(explorer.InfeasibleError) as caught:
        explorer.solve(graph, cluster, memory_budget=1, **options)
    least = caught.value.min_memory
    return [explorer.solve(graph, cluster, memory_budget=least * slack, **options) for slack in (1, 1.1, 2)]


def test_spare_memory_buys_prefetch(sharded):
    assert all(a.exposed_comm_time > b.exposed_comm_time for a, b in itertools.pairwise(sharded))
    assert sharded[0].peak_memory == sum(sharded[0].before_overlap.peak.values())


def test_the_table_says_what_stopped_each_collective(sharded):
    tight, _, loose = (plan.collectives() for plan in sharded)
    assert "memory" in set(tight.limited_by) and "memory" not in set(loose.limited_by)
    assert loose.limited_by[0] == "dependency"  # next to nothing comes before the first gather
    hidden = loose[loose.limited_by == "hidden"]
    assert len(hidden) > len(loose) / 2 and (hidden.moves > 0).all() and not hidden.exposed.any()
    assert loose.exposed.sum() == pytest.approx(sharded[-1].exposed_comm_time)
    assert loose.exposed_before.sum() == pytest.approx(sharded[-1].before_overlap.exposed_comm_time)


def test_small_reductions_share_a_collective_and_large_ones_do_not():
    pins = {"*.weight": {"dp": "R"}, "args.0": {"dp": "S(0)"}}
    small, large = (
        explorer.solve(mlp_graph(2**16, *[width] * 9), h100s(8), pins=pins).collectives() for width in (64, 8192)
    )
    assert small.tensors.max() == 8 and large.tensors.max() == 1


class _Allocations(TorchDispatchMode):
    """The size of each new storage that an op returns."""

    def __init__(self):
        super().__init__()
        self.sizes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            if result.untyped_storage().data_ptr() not in [a.data_ptr() for a in args if isinstance(a, torch.Tensor)]:
                self.sizes[result.nbytes] += 1
        return result


def _allocations(plans, device):
    found = []
    for plan in plans:  # blocking, since a dispatch mode does not see other threads
        stepper = Stepper(replace(plan, programs=(without_overlap(plan.program, plan.graph, 1),)), device)
        with _Allocations() as counted:
            stepper.forward_and_backward()
        found.append(counted.sizes)
    return found


@pytest.mark.slow
def test_no_clone_before_an_all_reduce_and_no_copy_after_a_gather():
    forward, step = mlp_graph(10, 48, 22, training=False), mlp_graph(2**14, 48, 22)
    batch = {"args.0": {"dp": "S(0)"}, "net.0:matmul": {"dp": "S(0)"}}
    plans = [
        explorer.solve(forward, h100s(2), pins={"*:matmul": {"dp": "P"}, ":sum": {"dp": "R"}}),
        explorer.solve(step, h100s(2), pins=batch | {"*.weight": {"dp": "R"}}),
        explorer.solve(forward, h100s(2), pins=batch | {"*.weight": {"dp": "S(0)"}}),
    ]
    output, weight = 4 * 10 * 22, 4 * 48 * 22
    for plan, kind, size in zip(
        plans, ("all_reduce", "all_reduce", "all_gather"), (output, weight, weight), strict=True
    ):
        assert (kind, size) in set(zip(plan.collectives().kind, plan.collectives().bytes, strict=True))
    activation, gradient, gather = on_ranks(partial(_allocations, plans), "cpu", 2, 2)
    assert (activation[output], gradient[weight], gather[weight]) == (1, 1, 1)
