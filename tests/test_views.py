"""What the views say of a plan: its headline, its changes, its alternatives and its trace."""

import itertools
import json
import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer.plan.baseline import Change
from explorer.plan.summary import rates
from explorer.plan.summary.charges import charges
from explorer.plan.summary.outline import outline_of
from explorer.plan.summary.sentence import sentence
from explorer.plan.sweeps import Frontier
from explorer.units import format_time
from explorer.views.call import solve_call
from explorer.views.fragments import changes_html
from explorer.views.lanes import lanes_of
from explorer.views.report import report_page
from tests.helpers import Step, h100s, least_memory, mlp, mlp_graph, tight_plan
from tests.view_models import BATCH, LENGTH, NASTY, nasty_plan, transformer


@pytest.mark.parametrize(
    ("recipe", "recompute", "expected"),
    [
        ("ddp", "none", "DDP over all 4 GPUs."),
        ("hsdp", "none", "HSDP over all 4 GPUs (sharded over tp, replicated over dp)."),
        ("fsdp+tp", "none", "2-way FSDP over dp and 2-way tensor parallelism over tp."),
        ("fsdp", "full", "FSDP over all 4 GPUs. It recomputes attention and part of the MLPs in all 4 blocks"),
    ],
)
def test_the_sentence_names_a_recipe(recipe, recompute, expected):
    assert expected in sentence(explorer.solve(transformer(), h100s(2, 2), recipe=recipe, recompute=recompute))


def test_the_sentence_finds_the_mlps_without_their_names():
    pins = {"*.e:matmul": {"tp": "S(2)"}, "*.f:matmul": {"tp": "P"}}
    pins |= {glob: {"tp": "S(0)"} for glob in ("*.[abcd]:matmul", "last:matmul", "first:embedding")}
    plan = explorer.solve(transformer(), h100s(2, 2), pins=pins)
    assert re.search(
        "tensor parallelism over tp.* data parallelism over tp in the embeddings, attention", sentence(plan)
    )


def test_the_headline_counts_tokens_and_flops_as_torch_does():
    model, x = mlp(512, 2048, 512), torch.empty(4096, 512, device="meta")
    with FlopCounterMode(display=False) as counter:
        model(x).backward()
    plan = explorer.solve(mlp_graph(4096, 512, 2048, 512), h100s(2), tf32=True, grad_accum=3)
    assert rates.mfu(plan) == pytest.approx(3 * counter.get_total_flops() / (2 * 494.5e12 * plan.step_time))
    assert (rates.samples(plan), rates.tokens(plan)) == (3 * 4096, None)
    text = repr(plan := explorer.solve(transformer(), h100s(2, 2), recipe="ddp"))
    assert f"tokens a second, {BATCH * LENGTH:,} a step" in text and f"typical error {plan.typical_error:.0%}" in text


def test_numbered_modules_fold_only_where_their_weights_agree():
    def block(width):
        return nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8))

    parts = {
        "stage1": block(8),
        "stage2": block(8),
        "stage3": block(16),
        "fc1": nn.Linear(8, 8),
        "fc2": nn.Linear(8, 8),
    }
    model = Step(lambda m, x: nn.Sequential(*m.children())(x).sum(), **parts)
    outline = outline_of(graph := explorer.capture(model, (torch.randn(4, 8),)))
    assert [child.paths for child in outline.root.children] == [["stage1", "stage2"], ["stage3"], ["fc1"], ["fc2"]]
    assert [outline.block_of(path) for path in ("stage2.0", "stage3.1", "fc1")] == ["stage2", "stage3", None]
    assert sorted(outline.row_of) == [node.id for node in graph.nodes]


def test_charges_add_up_to_the_step():
    plan = tight_plan(transformer(), h100s(2, 2), grad_accum=2)
    times = defaultdict(float)
    for charge in charges(plan):
        times[charge.kind] += charge.time
    assert times["recompute"] > 0 and times["exposed"] == pytest.approx(plan.exposed_comm_time)
    assert sum(times.values()) == pytest.approx(plan.step_time)


def test_a_diff_lists_changes_by_gain_and_they_add_up():
    graph, cluster = transformer(), h100s(2, 2)
    recipe, solved = explorer.solve(graph, cluster, recipe="fsdp", recompute="full"), explorer.solve(graph, cluster)
    diff = recipe.diff(solved)
    gains = list(diff.table().gain)
    assert gains == sorted(gains, reverse=True) and sum(gains) == pytest.approx(recipe.step_time - solved.step_time)
    assert (diff.changes[0].what, diff.changes[0].how) == ("recompute", "recomputed → kept")
    assert re.search(r"stack\.\*\.\w ×4, \w ×4", repr(diff))
    moved = {
        name.removesuffix(".weight") for name, placed in solved.placements.items() if placed != recipe.placements[name]
    }
    named = {module for change in diff.changes if change.what == "weights" for module in change.modules}
    assert {name for name in moved if not name.endswith("bias")} <= named
    assert not solved.diff(solved) and "No changes" in repr(solved.diff(solved))


def test_a_diff_names_other_settings_and_says_when_it_is_too_close_to_call():
    graph, cluster = transformer(), h100s(2, 2)
    plan = explorer.solve(graph, cluster, recipe="fsdp", tf32=False)
    faster = plan.diff(explorer.solve(graph, cluster, recipe="fsdp", tf32=True))
    assert [change.how for change in faster.changes] == ["tf32=False → tf32=True"]
    assert "within the typical error" not in repr(faster)
    assert "within the typical error" in repr(plan.diff(explorer.solve(graph, cluster, recipe="hsdp", tf32=False)))
    unrelated = plan.diff(explorer.solve(mlp_graph(8, 8, 8), h100s(2)))
    assert sum(change.gain for change in unrelated.changes) == pytest.approx(unrelated.gain)
    with pytest.raises(explorer.ExplorerError, match="another plan"):
        plan.diff("fsdp")


@pytest.mark.parametrize("gains", [[9, 8, 7, 6, 5, 4, 3, 2, -1], [1, -2, -3, -4, -5, -6, -7, -8], [3, 2, 1, 0, -1, -9]])
def test_the_largest_gain_and_the_largest_cost_are_in_sight(gains):
    changes = [Change("weights", f"module {gain};", "R", "S(0)", gain * 1e-3) for gain in gains]
    in_sight, _, folded = str(changes_html("", changes)).partition("<details>")
    assert f"module {gains[0]};" in in_sight and f"module {gains[-1]};" in in_sight and in_sight.count("<tr>") <= 6
    assert all((in_sight + folded).count(change.where) == 1 for change in changes)


def test_a_second_lane_of_an_axis_does_not_read_as_its_size():
    plan = explorer.solve(transformer(), h100s(2, 2), recipe="fsdp+tp")
    twice = replace(plan.simulation, events=[*plan.simulation.events] * 2)
    assert {"over tp", "over tp, lane 2"} <= lanes_of(plan, twice).keys()


def test_an_alternative_costs_what_pinning_it_does():
    graph, cluster, name = mlp_graph(512, 4096, 4096, 4096), h100s(4), "net.0.weight"
    budget = 1.2 * least_memory(graph, cluster)
    plan = explorer.solve(graph, cluster, memory_budget=budget)
    explanation = plan.explain(name)
    own, *others = explanation.alternatives
    assert own.chosen and own.placement == plan.placements[name] and own.cost == 0
    assert {each.placement["dp"] for each in explanation.alternatives} == {"R", "S(0)", "S(1)"}
    for each in others:
        if each.placement == {"dp": "R"}:
            assert "does not fit" in each.problem and each.cost is None
        else:
            pinned = explorer.solve(graph, cluster, memory_budget=budget, pins={name: each.placement})
            assert each.cost == pinned.step_time - plan.step_time
            assert format_time(pinned.step_time) in repr(explanation) and len(explanation.table()) == 3


def test_explaining_frees_only_the_named_node_from_the_pins():
    plan = explorer.solve(mlp_graph(64, 64, 64, 64), h100s(2), pins={"*.weight": {"dp": "R"}})
    for name in ("net.0.weight", "net.0", "net.0.weight:gradient"):
        for each in plan.explain(name).alternatives:
            assert not each.problem and each.pins == {"net.2.weight": {"dp": "R"}, "net.0.weight": each.placement}
    assert {"dp": "P"} in [each.placement for each in plan.explain("net.0:matmul").alternatives]
    assert [list(each.pins) for each in plan.explain("net.*.weight").alternatives] == [["net.*.weight"]] * 3
    with pytest.raises(explorer.ExplorerError, match=r"Nearest: 'net\.0\.weight'"):
        plan.explain("net.0.wieght")


def test_names_stay_text_in_a_notebook():
    plan = nasty_plan()
    other = explorer.solve(plan.graph, plan.cluster, recipe="ddp")
    for shown in (plan, other.diff(plan), plan.explain(f"parts.{NASTY}.weight")):
        assert "injected" in shown._repr_html_() and "<b id=injected" not in shown._repr_html_()


@pytest.mark.parametrize("gpu", ["a100", explorer.GPU(NASTY, "7GB", "1TB/s", 20, 100)])
@pytest.mark.parametrize("options", [{"recipe": "fsdp", "recompute": "full"}, {"pins": {"*0.weight": {NASTY: "S(1)"}}}])
def test_the_call_that_is_shown_gives_the_plan(gpu, options):
    cluster = explorer.Cluster(gpu, {NASTY: 4}, gpus_per_node=2, network="100Gb/s")
    graph = mlp_graph(64, 64, 64, 64)
    plan = explorer.solve(graph, cluster, memory_budget=123_456_789, grad_accum=2, reduce_dtype="bf16", **options)
    exec(solve_call(plan), scope := {"explorer": explorer, "graph": graph})
    assert (scope["cluster"], scope["plan"].options, scope["plan"].program) == (cluster, plan.options, plan.program)


def test_the_trace_has_the_timeline_and_no_slices_that_overlap(tmp_path):
    plan = explorer.solve(transformer(), h100s(2, 2), recipe="fsdp+tp")
    events = json.loads(plan.save_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert {"compute", "over dp", "over tp"} <= tracks.keys()
    slices = [event for event in events if event["ph"] == "X"]
    for track in tracks.values():
        on_track = [event for event in slices if event["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(on_track))
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(plan.step_time * 1e6, rel=1e-4)
    exposed = sum(event["dur"] for event in slices if event["cat"] == "exposed")
    assert exposed == pytest.approx(plan.exposed_comm_time * 1e6, rel=1e-3)
    assert max(sum(event["args"].values()) for event in events if event["ph"] == "C") == plan.peak_memory


def test_a_stock_plan_shows_what_it_gives_up():
    graph, cluster = mlp_graph(512, 4096, 4096, 4096), h100s(2, 2)
    shown = explorer.solve(graph, cluster, target="fsdp2")._repr_html_()
    assert "What stock PyTorch gives up" in shown
    assert f"runtime: {format_time(explorer.solve(graph, cluster).step_time)}" in shown


def test_a_plan_that_a_frontier_reuses_is_drawn_against_each_budget():
    tight = tight_plan(mlp_graph(512, 4096, 4096, 4096), h100s(2))
    loose = replace(tight, request=replace(tight.request, memory_budget=2 * tight.memory_budget))
    row = [(tight, ()), (loose, ())]
    data = report_page(Frontier((tight, loose)), [row, row], framed=False).data
    assert [[entry["detail"] for entry in variant["plans"]] for variant in data["variants"]] == [[0, 1], [0, 1]]
    assert data["details"][data["first"]]["budget"] == loose.memory_budget
