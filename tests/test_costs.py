import itertools

import pytest
import torch

import explorer
from explorer.runtime.devices import tf32_set_to
from tests.architectures import small_config
from tests.helpers import h100s, mlp_graph

GIB = 2**30


# Measured on H100s: NVIDIA's aiconfigurator tables (Apache-2.0), and aws-samples/awsome-distributed-training.
@pytest.mark.parametrize(
    ("kind", "ranks", "nbytes", "microseconds"),
    [
        ("all_gather", 8, 2**28, 728.79),
        ("reduce_scatter", 2, 2**29, 1077.9),
        ("all_to_all", 8, 2**28, 763.91),
        ("all_reduce", 8, 2**10, 15.6),
        ("all_reduce", 16, 2**30, 4607.6),
    ],
)
def test_collectives_are_near_published_measurements(kind, ranks, nbytes, microseconds):
    assert h100s(ranks).collective_time(kind, nbytes, "dp") * 1e6 == pytest.approx(microseconds, rel=0.35)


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


def test_tf32_changes_float32_matmuls_and_attention_and_nothing_else():
    graph = explorer.capture_hf(small_config("llama"), batch_size=8, seq_len=64)
    off, on = (explorer.solve(graph, h100s(2), recipe="fsdp", tf32=flag) for flag in (False, True))
    assert set(off.nodes().op[off.nodes().time != on.nodes().time]) == {
        "explorer.matmul",
        "explorer.attention",
        "explorer.attention_backward",
    }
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
