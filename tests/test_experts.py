"""Expert parallelism: what is searched and priced, and that it matches one device."""

import copy
import itertools
import math
import random
import warnings
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import transformers

import explorer
from explorer import Recipe
from explorer.graph import Value, ops
from explorer.hardware.compute import sync_time
from explorer.plan.summary import rates
from explorer.plan.summary.headline import headline_text
from explorer.program.instructions import MEMORY_KINDS, Compute, Convert, Task
from explorer.runtime.collectives.buckets import finished
from explorer.runtime.collectives.redistribute import Collectives
from explorer.runtime.collectives.routed import Routing
from explorer.sharding.conversion import steps_between
from explorer.sharding.layout import Layout
from explorer.views.lanes import lanes_of
from tests import mixtures
from tests.helpers import assert_matches, h100s, one_device, random_plan, replay_all
from tests.mixtures import FAMILIES, FORMS, family_call, mixture_call
from tests.training import assert_same_step, call, check_on, from_file

EXPERTS = "model.layers.0.mlp.experts.down_proj"


def to_experts(*experts, batch=4, length=6):
    return torch.tensor(experts).expand(batch, length, -1).clone()


@cache
def mixtral(batch=8, length=2048, layers=2, **changes):
    config = transformers.MixtralConfig(num_hidden_layers=layers, **changes)
    return explorer.capture_hf(config, batch_size=batch, seq_len=length, compute_dtype="bf16")


def expert_layouts(plan):
    runs = (
        i for i in plan.program.forward if isinstance(i, Compute) and plan.graph.nodes[i.node].op == ops.EXPERT_MATMUL
    )
    return [[plan.program.buffers[buffer].layout for buffer in run.inputs[1:]] for run in runs]


def sent_rows(plan):
    """The bytes of each all-to-all of routed rows."""
    converts = (i for i in plan.program.forward + plan.program.backward if isinstance(i, Convert))
    rows = (
        i for i in converts if (v := plan.graph.value(plan.program.buffers[i.source].value)).route not in (None, v.id)
    )
    return [task.nbytes for convert in rows for task in convert.tasks if task.link]


def layouts_of(mesh):
    """All of them, for a routed matrix."""
    for places in itertools.product((0, 1, 2, "R", "P"), repeat=len(mesh)):
        for order in (1, -1) if len(set(places)) < len(places) else (1,):
            dims = tuple(tuple(a for a in range(len(mesh))[::order] if places[a] == dim) for dim in range(3))
            yield Layout(dims, (1, 1, 1), tuple(a for a, place in enumerate(places) if place == "P"))


def converts_rows(mesh, pairs):
    """Three experts, of which one gets nothing, so that some ranks have no experts and others no rows."""
    shape, ids = (3, 7, 5), torch.tensor([2, 0, 0, 2, 0, 0, 0])
    whole, value = torch.arange(35.0).view(7, 5), Value(1, shape, "float32", 0)
    stream = Collectives(mesh, [axes for n in (1, 2) for axes in itertools.combinations(range(len(mesh)), n)])

    def part(layout):
        experts, slots, columns = stream.box(layout, shape)
        keys = [e * 7 + s for e in range(3)[experts] for s in range(7)[slots] if ids[s] == e]
        return torch.tensor([keys], dtype=torch.int64), whole[[key % 7 for key in keys], columns][None]

    wrong = []
    for source, target in pairs:
        route, rows = part(source)
        routing, rows = Routing(source, route), rows / math.prod(mesh[axis] for axis in source.partial)
        for before, after in ((source, target), (target, source._replace(partial=()))):
            rows = finished(routing.stages(stream, steps_between(before, after, shape, mesh, True), rows, value))[0]
            total = rows.clone()
            if after.partial:
                stream.all_reduce(after.partial, total)
            wrong += [] if torch.equal(total, part(after)[1]) else [(before, after)]
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), wrong)
    return [pair for each in everyones for pair in each]


@pytest.mark.parametrize(
    "count", [pytest.param(120, marks=pytest.mark.slow), pytest.param(None, marks=pytest.mark.sweep)]
)
def test_a_conversion_gives_each_rank_the_rows_in_its_box(count):
    pairs = list(itertools.permutations(dict.fromkeys(layouts_of((2, 2))), 2))
    random.Random(0).shuffle(pairs)
    assert check_on(4, partial(converts_rows, (2, 2), pairs[:count])) == [[]]


def assert_all_match(cases):
    for (example, _), run in zip(cases, replay_all([plan for _, plan in cases]), strict=True):
        assert_matches(one_device(*example), run)


def under(example, recipe, mesh=(2, 2), **options):
    return example, explorer.solve(explorer.capture(*example), h100s(*mesh), recipe=recipe, **options)


def at_random(example, seed, mesh=(2, 2)):
    return example, random_plan(explorer.capture(*example), h100s(*mesh), random.Random(seed))


@pytest.mark.sweep
def test_a_replay_matches_one_device():
    both = Recipe(expert_axis=["dp", "tp"])
    assert_all_match(
        [
            under(mixture_call(experts=8, ids=to_experts(0, 5)), both, recompute="full"),  # two experts get all
            under(mixture_call(experts=8, ids=to_experts(6, 7)), both),  # three ranks get nothing
            under(mixture_call(experts=3, batch=5, form=mixtures.scattered), both),  # a rank has no expert
            under(mixture_call(experts=6, batch=3), Recipe(expert_axis="dp")),  # a rank has no tokens
            under(mixture_call(batch=1, length=1, choices=3), Recipe(expert_axis="tp", replicate="dp")),
            under(family_call("mixtral", padded=True), Recipe(expert_axis="tp"), recompute="full"),
            under(family_call("gpt_oss"), Recipe(expert_axis="dp", tensor_axis="tp")),
            under(family_call("qwen3_moe"), "fsdp"),
            *(at_random(mixture_call(form=FORMS[form]), seed) for seed, form in enumerate(FORMS)),
            at_random(mixture_call(inside=mixtures.with_common_weights), 0),
        ]
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_one_device_under_any_plan(name):
    example = family_call(name, padded=True)
    recipes = [None, "fsdp", Recipe(expert_axis="dp"), Recipe(expert_axis="tp", tensor_axis="tp")]
    assert_all_match([under(example, recipe) for recipe in recipes] + [at_random(example, seed) for seed in range(4)])


@pytest.mark.slow
def test_a_mesh_of_five_axes_matches_one_device():
    example = mixture_call(batch=8)
    cluster = explorer.Cluster("h100", {"a": 2, "b": 1, "c": 2, "d": 1, "e": 1})
    plans = [explorer.solve(explorer.capture(*example), cluster, recipe=r) for r in (None, Recipe(expert_axis="c"))]
    assert_all_match([(example, plan) for plan in plans])
    with pytest.raises(explorer.ExplorerError, match="one to five axes"):
        explorer.Cluster("h100", dict.fromkeys("abcdef", 2))


def trains(name, plan):
    reference, _, kwargs = family_call(name)
    model = explorer.parallelize(copy.deepcopy(reference), plan)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for batch, length in ((4, 12), (3, 7)):  # the second is traced again
        batch = {key: x[:batch, :length] if torch.is_tensor(x) else x for key, x in kwargs.items()}
        assert_same_step(model, reference, lambda each, batch=batch: call(each, **batch).loss)
        for optimizer in optimizers:
            optimizer.step()


def trains_on_skewed_routing(plan):
    reference, (x, _), _ = mixture_call(ids=to_experts(0, 1))
    model = explorer.parallelize(copy.deepcopy(reference), plan)
    routings = [to_experts(0, 1), to_experts(3, 3), torch.randint(4, (4, 6, 2))]
    # All forwards come before the backward, which must find each one's own split sizes.
    assert_same_step(model, reference, lambda each: sum(call(each, x, ids) for ids in routings))
    routings[0][3, 0, 0] = 4
    with pytest.raises(IndexError, match="routed to expert 4 of 4"):
        call(model, x, routings[0])
    assert_same_step(model, reference, lambda each: call(each, x, routings[2]))


@pytest.mark.slow
def test_training_matches_one_device(tmp_path):
    split = partial(under, recipe=Recipe(expert_axis="dp"), mesh=(2,), recompute="full")
    checks = [
        partial(trains, name, from_file(split(family_call(name))[1], tmp_path))
        for name in ("deepseek_v3", "llama4_text")
    ]
    checks += [partial(trains, "mixtral", at_random(family_call("mixtral"), 0, (2,))[1])]
    check_on(2, *checks, partial(trains_on_skewed_routing, split(mixture_call(ids=to_experts(0, 1)))[1]))


@pytest.mark.slow
def test_one_rank_replays_even_routing_in_the_predicted_memory():
    example = mixture_call(batch=16, length=256, experts=16, width=128, hidden=256)
    _, plan = under(example, Recipe(expert_axis=["dp", "tp"]), mesh=(4, 2), expert_imbalance=1)
    run = explorer.run_on_gpus(plan, device="cpu", mode="one_rank", steps=1)
    assert run.peak_memory == pytest.approx(plan.peak_memory, rel=0.05)


def test_under_fsdp_each_rank_routes_its_own_tokens():
    plans = [explorer.solve(mixtral(n, output_router_logits=True), h100s(n), recipe="fsdp") for n in (8, 64)]
    small, large = (max(row[MEMORY_KINDS.index("activations")] for _, row in plan.simulation.memory) for plan in plans)
    assert large == pytest.approx(small, rel=0.01) and plans[1].peak_memory < plans[0].peak_memory
    assert not sent_rows(plans[1]) and "batch_mixed" not in {note.code for note in plans[1].notes}


def test_stock_source_warns_only_of_an_auxiliary_loss():
    """That loss multiplies two means over the batch, and stock PyTorch takes them over a rank's own tokens."""
    with warnings.catch_warnings(action="error", category=explorer.ExplorerWarning):
        under(family_call("deepseek_v3"), "fsdp", (2,))[1].to_torch()
        under(family_call("llama4_text"), "fsdp", (2,))[1].to_torch()
    with pytest.warns(explorer.ExplorerWarning, match="may give other gradients than one device"):
        under(family_call("mixtral"), "fsdp", (2,))[1].to_torch()


def test_all_to_alls_carry_the_real_rows_and_imbalance_scales_them():
    even, skewed, worst = (
        explorer.solve(mixtral(), h100s(8), recipe=Recipe(expert_axis="dp"), expert_imbalance=imbalance)
        for imbalance in (1, 1.5, 100)
    )
    rows = 2048 * 2 * 4096 * 2  # each GPU's tokens, their choices, the width and its bytes
    assert [sent_rows(plan) for plan in (even, skewed, worst)] == [[rows * n] * 8 for n in (1, 1.5, 8)]

    def matmuls(plan):
        return plan.nodes().query(f"op == '{ops.EXPERT_MATMUL}'").time.sum()

    assert matmuls(skewed) == pytest.approx(1.5 * matmuls(even), rel=0.05) and skewed.peak_memory > even.peak_memory
    reading_sizes = Task("host_wait", sync_time(even.cluster.gpu))
    assert [event.task for event in even.simulation.events].count(reading_sizes) == 2  # one for each layer
    assert "expert imbalance 1.5 assumed" in headline_text(skewed, ())
    local = [explorer.solve(mixtral(), h100s(8), recipe="fsdp", expert_imbalance=n) for n in (1, 2)]
    assert local[0].step_time == local[1].step_time and "imbalance" not in headline_text(local[1], ())


@pytest.mark.parametrize("bad", [0.9, -1, math.nan, math.inf, "high", True])
def test_an_imbalance_is_at_least_one(bad):
    with pytest.raises(explorer.ExplorerError, match="expert_imbalance is the tokens of the fullest rank"):
        explorer.solve(mixtral(), h100s(8), expert_imbalance=bad)


def test_mfu_counts_the_active_weights():
    plan = explorer.solve(mixtral(), h100s(8), recipe="fsdp")
    active = 2 * (4096 * (2 * 4096 + 2 * 1024 + 8) + 2 * 3 * 4096 * 14336) + 4096 * 32000
    flops = 8 * 2048 * (6 * active + 2 * 6 * 4096 * 2048)
    assert rates.mfu(plan) == pytest.approx(flops / (8 * 989e12 * plan.step_time), rel=0.01)


def test_a_recipe_shards_experts_over_the_other_axes():
    def stored(*mesh, **recipe):
        return explorer.solve(mixtral(16), h100s(*mesh), recipe=Recipe(**recipe)).placements[EXPERTS]

    assert list(stored(2, 4, expert_axis="tp").items()) == [("tp", "S(0)"), ("dp", "S(0)")]
    assert stored(2, 8, expert_axis="tp") == {"dp": "S(1)", "tp": "S(0)"}
    assert stored(2, 8, expert_axis="tp", replicate="dp") == {"dp": "R", "tp": "S(0)"}
    outer = explorer.solve(mixtral(16), h100s(8, 2), recipe=Recipe(expert_axis="dp"), expert_imbalance=1)
    assert sent_rows(outer) == [2048 * 2 * 4096 * 2] * 8
    with pytest.raises(explorer.ExplorerError, match="expert parallelism, for which it has no style"):
        outer.to_torch()
    with pytest.raises(explorer.ExplorerError, match="no axis 'ep'"):
        stored(8, expert_axis="ep")


@pytest.mark.slow
def test_the_search_finds_each_way_to_split_experts():
    def chosen(graph, *mesh, **options):
        rows, weight = expert_layouts(plan := explorer.solve(graph, h100s(*mesh), **options))[0]
        return plan, rows.dims[0], any(weight.dims[1:])

    plan, axes, _ = chosen(mixtral(64, 4096, layers=32), 8, 8)
    assert axes == (1,) and plan.placements[EXPERTS]["dp"] != "R"
    assert plan.step_time <= explorer.solve(plan.graph, plan.cluster, recipe=Recipe(expert_axis="tp")).step_time < 1.3
    assert "8-way expert parallelism over tp (1 of 8 experts on each GPU)" in headline_text(plan, ())
    drawn = " ".join(span.what for lane in lanes_of(plan, plan.simulation).values() for span in lane)
    assert all(
        text in drawn for text in ("tokens to their experts", "back from their experts", "waits for split sizes")
    )
    assert chosen(mixtral(16, 512, num_local_experts=64, intermediate_size=2048), 2, 8)[1] == (0, 1)
    assert chosen(mixtral(8, 16384, intermediate_size=256), 8)[1:] == ((), False)  # tokens outweigh the experts
    assert chosen(mixtral(8, 64, num_local_experts=2), 2, 4)[2]  # more GPUs than experts, and few tokens
