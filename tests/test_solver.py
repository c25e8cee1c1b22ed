"""The solver against recipes, against itself at other budgets, and against layouts that are known to be best."""

import itertools
import math

import pytest
import torch
from torch import nn

import explorer
from explorer.graph import ops
from explorer.graph.folding import segments_of
from explorer.plan.recipe import RECIPES
from explorer.solver.milp import branching, highs
from explorer.solver.milp.search import Search
from explorer.solver.milp.space import space_of
from explorer.solver.searches import search_for
from explorer.solver.solve import estimate
from tests.architectures import small_config
from tests.helpers import Step, h100s, least_memory, milp_only, mlp_graph


def llama(layers=4, batch=16, **options):
    config = small_config(
        "llama",
        hidden_size=1024,
        intermediate_size=4096,
        head_dim=128,
        num_attention_heads=8,
        num_hidden_layers=layers,
        vocab_size=8000,
    )
    return explorer.capture_hf(config, batch_size=batch, seq_len=512, **options)


@pytest.fixture(scope="module")
def graph():
    return llama()


def test_a_looser_budget_is_never_slower(graph):
    cluster = h100s(4, 2)
    least = least_memory(graph, cluster)
    plans = [explorer.solve(graph, cluster, memory_budget=least * factor) for factor in (1, 1.1, 1.3, 1.6, 2, 3, 10)]
    assert all(plan.peak_memory <= plan.memory_budget and plan.gap < 0.02 for plan in plans)
    assert all(tighter.step_time >= looser.step_time for tighter, looser in itertools.pairwise(plans))
    assert plans[0].step_time > 1.1 * plans[-1].step_time


def test_data_parallelism_for_a_small_model_with_a_large_batch():
    plan = explorer.solve(mlp_graph(2**18, 128, 128, 128), h100s(8))
    assert plan.input_placements == {"args.0": {"dp": "S(0)"}}
    assert all(placement == {"dp": "R"} for placement in plan.placements.values())
    assert set(plan.collectives().kind) == {"all_reduce"}


def test_sharded_weights_at_a_tight_budget():
    graph, cluster = mlp_graph(2**13, *[512] * 17), h100s(8)
    replicated = explorer.solve(graph, cluster, recipe="ddp")
    plan = explorer.solve(graph, cluster, memory_budget=0.6 * replicated.peak_memory)
    assert all(placement["dp"].startswith("S") for placement in plan.placements.values())
    assert plan.input_placements == {"args.0": {"dp": "S(0)"}}


def test_column_then_row_for_a_wide_mlp_with_a_batch_of_one():
    plan = explorer.solve(mlp_graph(1, 4096, 65536, 4096), h100s(8))
    assert plan.placements == {"net.0.weight": {"dp": "S(0)"}, "net.2.weight": {"dp": "S(1)"}}
    assert list(plan.collectives().kind) == ["all_reduce"]


def test_axis_names_carry_no_meaning_and_history_none(graph):
    first = explorer.solve(graph, h100s(4, 2), memory_budget="600MiB")
    explorer.solve(graph, h100s(4, 2), memory_budget="900MiB")
    assert explorer.solve(graph, h100s(4, 2), memory_budget="600MiB").program == first.program
    assert (
        explorer.solve(llama(), explorer.Cluster("h100", {"tp": 4, "dp": 2}), memory_budget="600MiB").program
        == first.program
    )


def test_three_axes_and_an_axis_of_one(graph):
    flat = explorer.solve(graph, h100s(8)).step_time
    assert explorer.solve(graph, h100s(1, 8, 1)).step_time == pytest.approx(flat)
    assert explorer.solve(graph, h100s(2, 2, 2)).step_time <= 1.01 * flat
    assert explorer.solve(graph, h100s(1)).collectives().empty


def test_the_milp_does_not_grow_with_the_layers():
    sizes = []
    for layers in (4, 24):
        plan = explorer.solve(llama(layers), h100s(4, 2))
        search = search_for(plan.graph, plan.cluster, plan.settings, plan.request)
        sizes.append(len(search.problem.model.upper))
    assert sizes[1] <= 1.01 * sizes[0]


@pytest.mark.parametrize(
    ("model_type", "overrides", "counts"),
    [
        ("t5", {"num_layers": 6, "num_decoder_layers": 5}, 2),
        ("gemma2", {"num_hidden_layers": 8}, 1),
        ("resnet", {"depths": [4, 5]}, 2),
    ],
)
def test_repeats_are_found_in_each_stack(model_type, overrides, counts):
    graph = explorer.capture_hf(small_config(model_type, **overrides), batch_size=4, seq_len=16)
    assert len({segment.block for segment in segments_of(graph) if segment.count >= 3}) == counts


def test_repeats_are_found_in_blocks_that_are_not_in_a_list():
    def blocks(m, x):
        for name in "pqrstu":
            x = x + getattr(m, f"{name}_out")(getattr(m, f"in_{name}")(x).relu())
        return x.sum()

    layers = {f"in_{name}": nn.Linear(8, 32) for name in "pqrstu"}
    layers |= {f"{name}_out": nn.Linear(32, 8) for name in "pqrstu"}
    graph = explorer.capture(Step(blocks, **layers), (torch.zeros(4, 8),))
    assert max(segment.count for segment in segments_of(graph)) >= 5


def test_some_repeats_recompute_and_others_do_not():
    graph, cluster = llama(12, 256), h100s(8)
    plan = explorer.solve(graph, cluster, memory_budget=0.45 * explorer.solve(graph, cluster).peak_memory)
    nodes = plan.nodes()
    again = nodes[nodes.recompute_time > 0].name.str.extract(r"layers\.\d+\.(.*)")[0].value_counts()
    assert ((again > 1) & (again < 11)).any()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "batch", "mesh"),
    [("llama3-8b", 128, (8, 8)), ("llama3-8b", 128, (64,)), ("llama3-70b", 64, (8, 8)), ("llama3-405b", 128, (128, 8))],
)
def test_the_objective_is_the_simulated_step_on_the_built_in_shapes(model, batch, mesh):
    graph = explorer.capture_hf(model, batch_size=batch, seq_len=8192, compute_dtype="bf16")
    cluster = h100s(*mesh, network="3200Gb/s")
    least = least_memory(graph, cluster)
    for slack in (1.05, 1.3, 2):
        plan = explorer.solve(graph, cluster, memory_budget=slack * least)
        bound = estimate(graph, cluster, memory_budget=slack * least)
        # There the MILP gives up overlap that still finds room: docs/search.md has the limit.
        most = {("llama3-70b", 1.05): 1.07, ("llama3-405b", 1.05): 1.2}.get((model, slack), 1.05)
        assert 0.95 <= bound / plan.step_time <= most and plan.gap <= 0.02


def test_folding_and_grouping_lose_little():
    graph, cluster = mlp_graph(4096, *[1024, 4096] * 3, 1024), h100s(4)
    for budget in (1.3 * least_memory(graph, cluster), None):
        whole = explorer.solve(graph, cluster, memory_budget=budget, exhaustive=True)
        assert explorer.solve(graph, cluster, memory_budget=budget).step_time <= 1.02 * whole.step_time


def test_recipes_place_weights_as_their_names_say(graph):
    def layout(recipe, name):
        return list(
            explorer.solve(graph, h100s(4, 2), recipe=recipe).placements[f"model.layers.1.{name}.weight"].items()
        )

    assert layout("ddp", "mlp.up_proj") == [("dp", "R"), ("tp", "R")]
    assert layout("fsdp", "mlp.up_proj") == [("dp", "S(0)"), ("tp", "S(0)")]
    assert layout("hsdp", "mlp.up_proj") == [("dp", "R"), ("tp", "S(0)")]
    for name in ("mlp.up_proj", "mlp.gate_proj", "self_attn.q_proj", "self_attn.v_proj"):
        assert layout("fsdp+tp", name) == [("tp", "S(0)"), ("dp", "S(0)")]
    for name in ("mlp.down_proj", "self_attn.o_proj"):
        assert layout("fsdp+tp", name) == [("dp", "S(0)"), ("tp", "S(1)")]
    assert layout("fsdp+tp", "input_layernorm") == [("dp", "S(0)"), ("tp", "R")]


def test_recipes_move_the_bytes_that_arithmetic_says(graph):
    weights = 4 * graph.n_parameters
    moved = {
        r: explorer.solve(graph, h100s(8), recipe=r).collectives().groupby("kind").bytes.sum() for r in ("ddp", "fsdp")
    }
    assert dict(moved["ddp"]) == {"all_reduce": pytest.approx(weights, abs=64)}
    assert moved["fsdp"]["reduce_scatter"] == weights
    assert 1.7 * weights < moved["fsdp"]["all_gather"] <= 2 * weights
    memory = explorer.solve(graph, h100s(8), recipe="fsdp").memory().max()
    assert (memory.weights, memory.optimizer) == (pytest.approx(weights / 8, rel=1e-3), weights / 4)


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_milp_is_no_slower_than_a_recipe_at_its_memory(graph, recipe, recompute):
    priced = explorer.solve(graph, h100s(4, 2), recipe=recipe, recompute=recompute)
    searched = milp_only(graph, h100s(4, 2), memory_budget=priced.peak_memory)
    assert priced.gap is None and searched.peak <= priced.peak_memory and searched.time <= priced.step_time


def test_a_recipe_stands_in_for_a_worse_search(monkeypatch):
    graph, fastest = llama(2), Search.fastest
    monkeypatch.setattr(Search, "fastest", lambda search, *args, **options: fastest(search, 1))
    recipe = explorer.solve(graph, h100s(4), recipe="fsdp")
    assert milp_only(graph, h100s(4)).time > recipe.step_time >= explorer.solve(graph, h100s(4)).step_time


def test_the_loss_and_embedding_never_gather_under_tensor_parallelism(graph):
    plan = explorer.solve(graph, h100s(2, 2), recipe="fsdp+tp")
    nodes = plan.nodes()
    logits = nodes[[shape[-1:] == (8000,) for shape in nodes["shape"]]]
    assert len(logits) >= 4 and all(local[-1] == 4000 for local in logits.local_shape)
    assert plan.placements["model.embed_tokens.weight"]["tp"] == "S(0)"
    assert nodes.set_index("name").placement["model.layers.2.input_layernorm:mul"] == {"dp": "S(0)", "tp": "S(1)"}


def test_recomputation_trades_time_for_memory(graph):
    none, selective, full = (
        explorer.solve(graph, h100s(8), recipe="fsdp", recompute=r) for r in ("none", "selective", "full")
    )
    assert none.peak_memory > selective.peak_memory > full.peak_memory
    assert none.step_time < selective.step_time < full.step_time


def test_step_settings(graph):
    def fsdp(source=graph, **options):
        return explorer.solve(source, h100s(8), recipe="fsdp", **options)

    assert fsdp().peak_memory - fsdp(optimizer="sgd").peak_memory == graph.n_parameters
    assert fsdp(grad_accum=4).step_time == pytest.approx(4 * fsdp().step_time, rel=0.03)
    mixed = llama(compute_dtype="bf16")
    narrow, wide = (
        fsdp(mixed, reduce_dtype=dtype).collectives().groupby("kind").bytes.sum() for dtype in (None, "fp32")
    )
    assert (wide.reduce_scatter, wide.all_gather) == (2 * narrow.reduce_scatter, narrow.all_gather)


def test_pins_hold(graph):
    pins = {
        "*.mlp.up_proj.weight": {"tp": "S(1)"},
        "model.layers.2.self_attn.o_proj.weight": {"dp": "R"},
        "model.layers.*.mlp.down_proj:matmul": {"tp": "P"},
        "input_ids": {"tp": "R"},
    }
    plan = explorer.solve(graph, h100s(4, 2), pins=pins)
    placements = plan.nodes().set_index("name").placement
    assert placements["model.layers.2.self_attn.o_proj.weight"]["dp"] == placements["input_ids"]["tp"] == "R"
    for layer in range(4):
        assert placements[f"model.layers.{layer}.mlp.up_proj.weight"]["tp"] == "S(1)"
        assert placements[f"model.layers.{layer}.mlp.down_proj:matmul"]["tp"] == "P"
    free = explorer.solve(graph, h100s(4, 2))
    assert explorer.solve(graph, h100s(4, 2), pins=free.placements).step_time == pytest.approx(free.step_time, rel=1e-3)
    assert free.step_time < plan.step_time


@pytest.mark.slow
def test_an_infeasible_budget_names_the_smallest_that_solves(graph):
    with pytest.raises(
        explorer.InfeasibleError, match=r"(?s)no plan fits in 10.0 MiB.*weights .*optimizer .*activations"
    ) as caught:
        explorer.solve(graph, h100s(4, 2), memory_budget="10MiB")
    least = caught.value.min_memory
    assert explorer.solve(graph, h100s(4, 2), memory_budget=least).peak_memory <= least
    assert explorer.solve(graph, h100s(4, 2), memory_budget=str(caught.value).split('"')[1]).peak_memory >= 0.99 * least
    with pytest.raises(explorer.InfeasibleError):
        explorer.solve(graph, h100s(4, 2), memory_budget=0.995 * least)


def test_a_time_out_gives_the_best_recipe_that_fits_or_else_an_error(monkeypatch):
    graph, cluster = llama(), h100s(4, 2)
    recipes = [
        explorer.solve(graph, cluster, recipe=name, recompute=recompute)
        for name in ("ddp", "fsdp", "hsdp", "fsdp+tp")
        for recompute in ("none", "selective", "full")
    ]
    for budget in sorted(plan.peak_memory for plan in recipes)[::4]:
        plan = explorer.solve(graph, cluster, memory_budget=budget, time_limit=1e-9)
        assert plan.step_time == min(p.step_time for p in recipes if p.peak_memory <= budget) and plan.gap == 1
    tight = min(plan.peak_memory for plan in recipes) - 1
    with pytest.raises(explorer.ExplorerError, match="no plan within time_limit"):
        explorer.solve(graph, cluster, memory_budget=tight, time_limit=1e-9)
    monkeypatch.setitem(highs._OPTIONS, "time_limit", 1e-7)  # now HiGHS itself runs out
    with pytest.raises(explorer.ExplorerError, match="no plan within time_limit"):
        explorer.solve(graph, cluster, memory_budget=tight, time_limit=60)


def test_effort_is_bounded_with_no_time_limit(monkeypatch):
    monkeypatch.setattr(highs, "_MOST_EFFORT", 1e6)
    plan = explorer.solve(llama(2), h100s(4, 2))
    assert plan.gap == 1 and plan.step_time <= explorer.solve(plan.graph, plan.cluster, recipe="fsdp").step_time


def test_a_time_out_after_some_plan_is_known_gives_it_with_a_wide_gap(graph):
    least = least_memory(graph, h100s(4, 2))
    plan = explorer.solve(graph, h100s(4, 2), memory_budget=1.01 * least, time_limit=1e-9)
    best = explorer.solve(graph, h100s(4, 2), memory_budget=1.01 * least)
    assert least <= plan.peak_memory <= plan.memory_budget and plan.step_time * (1 - plan.gap) <= best.step_time


def test_stopping_early_gives_a_plan_that_fits_and_an_honest_gap(graph, monkeypatch):
    best = explorer.solve(graph, h100s(4, 2), memory_budget="500MiB")
    monkeypatch.setattr(branching, "_EFFORT", 1)
    early = explorer.solve(graph, h100s(4, 2), memory_budget="500MiB", time_limit=60)
    assert early.peak_memory <= early.memory_budget and math.isfinite(early.gap)
    assert early.step_time * (1 - early.gap) <= 1.01 * best.step_time


def test_a_weight_is_stored_only_as_dtensor_cuts_it():
    graph, cluster = mlp_graph(64, 12, 7, 12), h100s(3, 2)
    space = space_of(graph, cluster, {}, "none", True)
    weight = graph.parameters["net.0.weight"].node
    layouts = {option.strategies[weight].outputs[0].dims for option in space.options[space.grouping.group_of[weight]]}
    # With the inner axis first, 12 columns are even. DTensor and torch.chunk, axis by axis, part ways on 7 rows.
    assert ((), (1, 0)) in layouts and ((0, 1), ()) in layouts and ((1, 0), ()) not in layouts


def test_a_tied_weight_is_counted_once():
    table, head = nn.Embedding(4096, 256), nn.Linear(256, 4096, bias=False)
    head.weight = table.weight
    graph = explorer.capture(
        Step(lambda m, i: m.head(m.table(i)).sum(), table=table, head=head), (torch.zeros(2, 2).long(),)
    )
    plan = explorer.solve(graph, h100s(2), pins={"head.weight": {"dp": "R"}})
    assert plan.placements == {"table.weight": {"dp": "R"}} and plan.memory().weights.max() == table.weight.nbytes
    assert sum(node.op in ops.SINKS for node in graph.nodes) == 2
