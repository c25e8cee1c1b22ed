import itertools
import random

import numpy as np
import pytest
import torch

import explorer
from explorer.hardware.accuracy import extrapolations
from explorer.hardware.catalogue import CATALOGUE, build
from explorer.hardware.constants import FITTED
from explorer.hardware.network import COLLECTIVES
from explorer.hardware.published import PUBLISHED, typical_step_error
from explorer.runtime.devices import tf32_set_to
from tests.architectures import small_config
from tests.benchmarks import fits, published, steps
from tests.helpers import Step, h100s, mlp_graph

GIB = 2**30
H100 = CATALOGUE["H100-SXM-80GB"]


def errors(predicted, measured):
    return tuple(np.quantile(np.abs(np.asarray(predicted) / measured - 1), [0.5, 0.9]))


def test_the_error_on_published_matmuls_does_not_grow():
    rows = published.table("matmuls")
    median, high = errors(published.matmul_times(rows), rows.time_us)
    assert median < 0.057 and high < 0.17


@pytest.mark.slow
def test_the_error_on_published_collectives_does_not_grow():
    rows = published.table("collectives")
    median, high = errors(published.collective_times(rows), rows.time_us)
    assert median < 0.04 and high < 0.13
    median, high = errors(
        fits.left_out(rows, fits.links, published.collective_times, fits.random_folds(rows)), rows.time_us
    )
    assert median < 0.08 and high < 0.2


def test_the_shipped_constants_are_what_the_fit_gives():
    rows = published.table("matmuls").query("gpu == 'H100-SXM-80GB'")
    refitted = build(FITTED | {"kernels": fits.kernels(rows)})
    assert published.matmul_times(rows, refitted) == pytest.approx(published.matmul_times(rows), rel=0.03)


@pytest.mark.parametrize("name", ["tt-8b-h100x8-b2-compile", "mpt-125m-a100_40gbx128-s2048", "tt-7b-h100x8-ac"])
def test_the_error_on_some_published_steps_does_not_grow(name):
    row = next(published.table("training_runs").query("id == @name").itertuples())
    plan = published.rebuild(row)
    assert plan.step_time * 1e3 == pytest.approx(row.step_time_ms, rel=0.15)
    if not np.isnan(row.peak_active_gib):
        assert plan.peak_memory / GIB == pytest.approx(row.peak_active_gib, rel=0.15)


@pytest.mark.sweep
def test_the_error_on_all_published_steps_does_not_grow():
    runs = steps.steps(rows=(runs := steps.runs())[runs.group == steps.OLDER])
    median, high = errors(runs.predicted, runs.step_time_ms)
    assert median < 0.07 and high < 0.15


def test_the_catalogue_has_every_published_gpu_at_its_published_rates():
    for name in {name for file in ("matmuls", "collectives", "training_runs") for name in published.table(file).gpu}:
        assert name[:4] in explorer.Cluster(name, {"x": 1}).gpu.name
    for row in published.table("gpus").to_dict("records"):
        gpu = explorer.Cluster(row["gpu"], {"x": 1}).gpu
        ours = vars(gpu) | {"memory_bw_gb_s": gpu.memory_bandwidth / 1e9}
        ours |= {"gpu": gpu.name, "link_gb_s_per_direction": gpu.link / 1e9}
        assert all(ours[key] == row[key] for key in ours.keys() & row.keys() - {"link"} if row[key] == row[key])
        assert 0.9 * row["memory_gb"] < gpu.memory / GIB < row["memory_gb"]  # the driver keeps some


@pytest.mark.parametrize("gpu", CATALOGUE)
def test_a_larger_op_is_never_cheaper(gpu):
    cluster, draw = explorer.Cluster(gpu, {"a": 4, "b": 4, "c": 2}), random.Random(0)
    for _ in range(200):
        small = [int(2 ** draw.uniform(0, 15)) for _ in range(3)]
        large = [size + draw.choice([0, 1, size // 10]) for size in small]
        dtype = draw.choice(["bf16", "fp32"])
        assert cluster.matmul_time(*small, dtype) <= cluster.matmul_time(*large, dtype) * (1 + 1e-9)
    for kind, axes in itertools.product(COLLECTIVES, ("a", "b", "c", ["a", "b", "c"])):
        times = [cluster.collective_time(kind, int(1.5**power), axes) for power in range(60)]
        assert times == sorted(times)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_in_a_step_smaller_micro_batches_are_no_faster(dtype):
    def compute_time(rows, grad_accum):
        graph = mlp_graph(rows, 4096, 4096, 4096, compute_dtype=dtype)
        nodes = explorer.solve(graph, h100s(1), recipe="ddp").nodes()
        return grad_accum * nodes.time[nodes.op == "explorer.matmul"].sum()

    assert compute_time(2**15, 1) <= compute_time(2**11, 16)


def test_one_row_past_a_full_wave_of_tiles_costs_much_more_than_a_row():
    a100 = explorer.Cluster("a100", {"x": 1})  # 108 SMs, each with one tile of 256 by 128
    assert a100.matmul_time(9 * 256 + 1, 12 * 128, 8192, "bf16") > 1.1 * a100.matmul_time(
        9 * 256, 12 * 128, 8192, "bf16"
    )


def test_compile_moves_only_what_enters_and_leaves_a_chain_of_pointwise_ops():
    def priced(**options):
        with torch.device("meta"):
            x = torch.zeros(2**14, 2**14)
        graph = explorer.capture(Step(lambda m, x: (x.sin() * x.cos() + 1).exp()), (x,), training=False)
        return explorer.solve(graph, h100s(1), **options).compute_time

    # Eager, five ops read six tensors and write five. Fused, one is read and one written.
    assert priced(compile=True) / priced() == pytest.approx(2 / 11 / H100.kernels.compiled_efficiency, rel=0.02)


def test_the_host_limits_a_small_step_and_not_a_large_one():
    def per_op(*sizes):
        plan = explorer.solve(mlp_graph(*sizes), h100s(1), recipe="ddp")
        return plan.nodes().time[lambda time: time > 0], " ".join(plan.notes)

    (small, said), (large, silent) = per_op(8, *[8] * 6), per_op(2**14, *[4096] * 5, 1)
    assert small.median() > 0.9 * H100.kernels.host and "launch rate" in said
    assert large.min() < H100.kernels.host and "launch rate" not in silent


def test_a_plan_says_where_it_extrapolates():
    def notes(cluster, dtype="bf16", width=4096):
        graph = mlp_graph(2**13 * cluster.n_gpus, 4096, width, 4096, compute_dtype=dtype)
        return " ".join(extrapolations(graph, cluster))

    fast = {"network": "3200Gb/s"}
    assert notes(h100s(64, **fast)) == ""
    assert "network is assumed" in notes(h100s(64))
    assert "matmul in float16" in notes(h100s(8), "fp16")
    assert "multiple of 8" in notes(h100s(8), width=4099)
    assert "No measurement of the T4" in notes(explorer.Cluster("t4", {"x": 1}))
    assert "link of 32 GB/s" in notes(h100s(8, link="32GB/s"))
    assert "4,096 is extrapolated" in notes(h100s(4096, **fast))
    assert typical_step_error(h100s(64, **fast), PUBLISHED) < typical_step_error(h100s(64), PUBLISHED)
    assert typical_step_error(h100s(1), PUBLISHED) < typical_step_error(explorer.Cluster("t4", {"x": 1}), PUBLISHED)


def test_a_large_matmul_runs_below_the_peak_and_a_thin_one_at_memory_speed():
    cluster = h100s(1)
    assert 0.6 < 2 * 8192**3 / cluster.matmul_time(8192, 8192, 8192, torch.bfloat16) / 989e12 < 0.85
    assert 0.7 < 2 * 16384**2 / cluster.matmul_time(1, 16384, 16384, "bf16") / 3350e9 < 1
    times = [cluster.matmul_time(2**i, 4096, 4096, "bf16") for i in range(16)]
    assert times == sorted(times)


def test_a_collective_depends_on_the_links_that_it_crosses():
    def gather(cluster, axis):
        return cluster.collective_time("all_gather", GIB, axis)

    slow, fast = h100s(8, 8, network="100Gb/s"), h100s(8, 8, network="3200Gb/s")
    assert gather(slow, "tp") == gather(fast, "tp") < gather(fast, "dp") < gather(slow, "dp")
    assert gather(slow, "dp") == pytest.approx(
        GIB * 7 / 8 / (12.5e9 / 8), rel=0.2
    )  # eight groups share a node's network
    assert gather(fast, ["dp", "tp"]) == gather(h100s(64, network="3200Gb/s"), "dp")
    assert gather(h100s(8, link="32GB/s"), "dp") > 10 * gather(h100s(8), "dp")
    assert gather(h100s(8, 3), "tp") > gather(h100s(2, 3), "tp")  # some groups of three straddle two nodes
    assert gather(h100s(8, 1), "tp") == 0


def test_tf32_changes_float32_matmuls_and_nothing_else():
    graph = explorer.capture_hf(small_config("llama"), batch_size=8, seq_len=64)
    off, on = (explorer.solve(graph, h100s(2), recipe="fsdp", tf32=flag) for flag in (False, True))
    assert set(off.nodes().op[off.nodes().time != on.nodes().time]) == {"explorer.matmul"}
    assert (off.tf32, on.tf32) == (False, True) and on.step_time < off.step_time and on.peak_memory == off.peak_memory
    assert "changes nothing" not in repr(on)


@pytest.mark.parametrize(("gpu", "dtype"), [("v100", None), ("h100", "bf16")])
def test_the_views_say_when_tf32_changes_nothing(gpu, dtype):
    graph, cluster = mlp_graph(512, 512, 512, compute_dtype=dtype), explorer.Cluster(gpu, {"x": 2})
    off, on = (explorer.solve(graph, cluster, tf32=flag) for flag in (False, True))
    assert off.step_time == on.step_time
    assert "tf32 changes nothing" in repr(on) and "tf32 changes nothing" in on._repr_html_()


def test_tf32_defaults_to_torchs_setting():
    for enabled in (True, False):
        with tf32_set_to(enabled):
            assert explorer.solve(mlp_graph(4, 4, 4), h100s(1)).tf32 == enabled


def test_a_gpu_of_ones_own():
    gpu = explorer.GPU("mine", "16GiB", "1TB/s", fp32_tflops=10, bf16_tflops=100)
    cluster = explorer.Cluster(gpu, {"x": 1})
    assert cluster.matmul_time(8192, 8192, 8192, "fp32") / cluster.matmul_time(
        8192, 8192, 8192, "bf16"
    ) == pytest.approx(10, rel=0.02)
    with pytest.raises(explorer.ExplorerError, match="fp32_tflops"):
        explorer.GPU("mine", "16GiB", "1TB/s", fp32_tflops=0)


def test_the_tables_and_the_timeline_add_up():
    plan = explorer.solve(mlp_graph(4096, *[2048] * 7), h100s(4, 4), recipe="fsdp+tp")
    collectives = plan.collectives()
    assert collectives.exposed.sum() == pytest.approx(plan.exposed_comm_time)
    assert 0 < plan.exposed_comm_time < collectives.time.sum()
    assert plan.memory().total.max() == plan.peak_memory
    assert plan.nodes().time.sum() <= plan.compute_time <= 1.12 * plan.nodes().time.sum()
    for background in (False, True):
        stream = [event for event in plan.simulation.events if event.background == background]
        assert all(a.end <= b.start for a, b in itertools.pairwise(stream))
