"""Frontiers, and comparisons of meshes and clusters, against solving each case by itself."""

import contextlib
import html
import itertools
import math
import re
from functools import cache

import pytest

import explorer
from explorer.cli import main
from tests.architectures import small_config
from tests.helpers import h100s, least_memory, mlp_graph


@cache
def capture_at(batch_size):
    return mlp_graph(batch_size, 2048, 8192, 2048)


def test_a_frontier_spans_the_feasible_range():
    graph, cluster = mlp_graph(2**16, *[512, 2048] * 3, 512), h100s(4)
    plans = explorer.frontier(graph, cluster, points=5)
    assert len(plans) == 5 and plans[0].memory_budget == least_memory(graph, cluster)
    assert plans[-1].step_time == explorer.solve(graph, cluster).step_time
    assert all(plan.peak_memory <= plan.memory_budget for plan in plans)
    assert all(a.memory_budget < b.memory_budget and a.step_time >= b.step_time for a, b in itertools.pairwise(plans))
    with pytest.raises(explorer.ExplorerError, match="'memory_budget'"):
        explorer.frontier(graph, cluster, memory_budgte=1)


def test_meshes_are_compared_fastest_first():
    graph = capture_at(256)
    plans = explorer.compare_meshes(graph, h100s(4, 2, gpus_per_node=4))
    alone = {shape: explorer.solve(graph, h100s(*shape, gpus_per_node=4)).step_time for shape in ((8,), (4, 2), (2, 4))}
    assert {plan.cluster.shape: plan.step_time for plan in plans} == alone
    assert [plan.step_time for plan in plans] == sorted(alone.values())
    with pytest.raises(explorer.InfeasibleError):
        explorer.compare_meshes(graph, h100s(2), memory_budget="1MiB")


@pytest.fixture(scope="module")
def comparison():
    tiny = explorer.GPU("</script><b>tiny", "16MiB", "100GB/s", 1)
    clusters = [
        h100s(4),
        explorer.Cluster(tiny, {"dp": 2}),
        explorer.Cluster(explorer.GPU("s", "1GiB", "1TB/s", 20), {"dp": 2}),
    ]
    return explorer.compare_clusters(capture_at, clusters, global_batch=2**15, samples=1e9, prices=[3, 1, None])


def test_each_cluster_gets_the_best_of_every_mesh_and_micro_batch(comparison):
    table = comparison.table()
    assert list(table.fits) == [True, False, True] and "no plan fits" in table.reason[1]
    assert table.grad_accum[2] > 1 and table.batch_size[2] * table.grad_accum[2] == 2**15
    times = []
    for accum in (1, 2, 4, 8, 16, 32):
        with contextlib.suppress(explorer.InfeasibleError):
            times.append(
                explorer.solve(capture_at(2**15 // accum), comparison.offers[2].cluster, grad_accum=accum).step_time
            )
    assert table.step_time[2] == pytest.approx(min(times), rel=0.01)


def test_days_and_cost_follow_from_the_step(comparison, tmp_path):
    row, _, unpriced = comparison.table().itertuples()
    seconds = 1e9 / 2**15 * row.step_time
    assert (row.days, row.gpu_hours, row.cost) == pytest.approx((seconds / 86400, seconds / 900, seconds / 300))
    assert math.isnan(unpriced.cost) and row.headroom == h100s(1).gpu.memory - row.peak_memory
    assert row.headroom - row.free_memory > 2**30  # the CUDA context alone
    assert {"Headroom", "Free memory"} <= set(comparison.readable())
    page = comparison.to_html(tmp_path / "clusters.html").read_text("utf-8")
    assert "&lt;/script&gt;&lt;b&gt;tiny" in page and "<b>tiny" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad_accum": 2}, "chooses grad_accum"),
        ({"prices": [1, 2]}, "2 prices for 1 clusters"),
        ({"prices": -1}, "positive"),
        ({"tokens": 1e9}, "Pass samples="),
        ({"tokens": 1, "samples": 1}, "one of them"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.compare_clusters(capture_at, [h100s(2)], global_batch=256, **options)


def test_clusters_from_a_shell(tmp_path, capsys):
    small_config("llama").save_pretrained(tmp_path)
    job = ["clusters", str(tmp_path), "--global-batch", "4", "--seq-len", "16", "--tokens", "1e9"]
    job += ["--report", str(tmp_path / "out.html")]
    assert main([*job, "--cluster", "h100, gpus=2, price=$2.50", "--cluster", "l4,gpus=1"]) == 0
    printed = capsys.readouterr().out
    assert "2 × H100-SXM-80GB" in printed and "Cost" in printed and (tmp_path / "out.html").exists()
    assert main([*job, "--cluster", "h100"]) == 1 and "gpus=64" in capsys.readouterr().err


def offers_of(*clusters, **options):
    return explorer.compare_clusters(capture_at, clusters, global_batch=256, recipe="fsdp", **options)


def test_offers_of_the_same_gpus_have_different_names():
    comparison = offers_of(h100s(2), h100s(2), h100s(2), h100s(2, link="64GB/s"), h100s(1), prices=[2, 3, 3, 2, 2])
    assert [name.removeprefix("2 × H100-SXM-80GB, ") for name in comparison.table().cluster] == [
        "link 450 GB/s, at 2.00",
        "link 450 GB/s, at 3.00 (#2)",
        "link 450 GB/s, at 3.00 (#3)",
        "link 64 GB/s, at 2.00",
        "1 × H100-SXM-80GB",
    ]


def test_a_gpus_name_with_half_a_surrogate_pair_stays_in_the_comparison(tmp_path):
    name = "caf\udce9"  # as Python reads an argument that is not UTF-8
    comparison = offers_of(explorer.Cluster(explorer.GPU(name, "1GiB", "1TB/s", 20), {"dp": 2}), h100s(2))
    assert comparison.table().cluster[0] == comparison.readable().Cluster[0] == f"2 × {name}"
    assert name in repr(comparison) and "2 × caf" in comparison.to_html(tmp_path / "clusters.html").read_text()


def test_ties_are_marked_but_a_higher_price_for_the_same_cluster_is_no_tie():
    clusters = [h100s(2), h100s(2), h100s(2, link="440GB/s"), explorer.Cluster("t4", {"dp": 2})]
    comparison = offers_of(*clusters, prices=[2.01, 2, 2, 2], samples=1e9)
    table, text = comparison.table(), comparison.readable()
    assert table.step_time[0] < table.step_time[2] < 1.05 * table.step_time[0] < table.step_time[3] / 2
    assert list(table.fastest) == ["tie" in cell for cell in text.Step] == [True, True, True, False]
    assert list(table.cheapest) == ["tie" in cell for cell in text.Cost] == [False, True, True, False]
    assert comparison.chosen == table.cost.idxmin() == 1 and repr(comparison).count("It is tied with") == 2
    assert "tie" not in repr(offers_of(clusters[0], clusters[3]))


def test_the_fastest_is_chosen_unless_all_have_a_price():
    clusters = [explorer.Cluster("a100", {"dp": 2}), h100s(2)]
    assert [offers_of(*clusters, prices=prices).chosen for prices in (None, [0.1, None], [0.1, 9])] == [1, 1, 0]
    assert offers_of(*clusters, memory_budget="1MiB").chosen is None


def test_the_page_lists_the_job_and_calls_that_give_its_plans(tmp_path):
    def language(batch_size):
        return explorer.capture_hf(small_config("llama"), batch_size=batch_size, seq_len=37, compute_dtype="bf16")

    clusters = [h100s(2), explorer.Cluster("a100", {"dp": 1})]
    comparison = explorer.compare_clusters(
        language, clusters, global_batch=2, tokens=15e9, prices=[2.49, 1.125], recipe="fsdp"
    )
    page = comparison.to_html(tmp_path / "clusters.html").read_text("utf-8")
    for fact in ("<td>2.49<", "<td>1.125<", "15,000,000,000 tokens", "of 37 tokens", "matmuls in bfloat16"):
        assert fact in page
    for call, plan in zip(re.findall(r"<pre>(graph.*?)</pre>", page, re.DOTALL), comparison.plans, strict=True):
        exec(html.unescape(call), scope := {"explorer": explorer, "capture_at": language})
        assert (scope["plan"].cluster, scope["plan"].program) == (plan.cluster, plan.program)


def test_ties_between_meshes_are_marked(tmp_path):
    alike = explorer.compare_meshes(capture_at(256), h100s(4), recipe="fsdp")
    assert list(alike.table().fastest) == [True, True] and "Tied for the fastest" in repr(alike)
    assert "Tied for the fastest" in alike.to_html(tmp_path / "meshes.html").read_text("utf-8")
    apart = explorer.compare_meshes(capture_at(256), h100s(4), recipe="fsdp+tp")
    assert apart[1].step_time > 1.3 * apart[0].step_time
    assert list(apart.table().fastest) == [True, False] and "Tied" not in repr(apart)
