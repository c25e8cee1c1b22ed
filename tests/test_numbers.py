"""Absurd numbers are refused, numpy's work, and whatever is accepted gives a plan that saves and loads."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import explorer
from explorer.graph import ops
from explorer.hardware.work import FLOP_COUNTS
from explorer.sharding.signature import RULES
from tests.helpers import Step, h100s, mlp_graph
from tests.test_calibration import nccl_output, slow
from tests.test_stored_files import DATA

graph = cache(lambda batch_size=8: mlp_graph(batch_size, 16, 16))
NCCL = nccl_output("all_reduce", 4, 2, slow)


def solved(cluster=None, **options):
    return explorer.solve(graph(), cluster or h100s(2), **options)


def on_gpu(**rates):
    gpu = explorer.GPU("mine", **{"memory": "80GB", "memory_bandwidth": "1TB/s", "fp32_tflops": 50} | rates)
    return solved(explorer.Cluster(gpu, {"dp": 4}, gpus_per_node=2))


def compared(**options):
    return explorer.compare_clusters(graph, [h100s(2)], **{"global_batch": 8, "recipe": "ddp"} | options)


# What takes a number, and a sane one for it.
TAKERS = {
    "memory_budget": (lambda n: solved(memory_budget=n), 2.0**30),
    "grad_accum": (lambda n: solved(grad_accum=n), 100),
    "time_limit": (lambda n: solved(time_limit=n), 600.0),
    "memory": (lambda n: on_gpu(memory=n), 2.0**30),
    "memory_bandwidth": (lambda n: on_gpu(memory_bandwidth=n), 2.0**30),
    "fp32_tflops": (lambda n: on_gpu(fp32_tflops=n), 50.0),
    "sms": (lambda n: on_gpu(sms=n), 100),
    "axis": (lambda n: solved(h100s(n)), 4),
    "gpus_per_node": (lambda n: solved(h100s(4, gpus_per_node=n)), 2),
    "network": (lambda n: solved(h100s(4, gpus_per_node=2, network=n)), 2.0**30),
    "link": (lambda n: solved(h100s(4, gpus_per_node=2, link=n, nccl_tests=NCCL)), 2.0**30),
    "matmul_time": (lambda n: h100s(2).matmul_time(n, n, n, "bf16"), 100),
    "collective_time": (lambda n: h100s(2).collective_time("all_gather", n, "dp"), 2.0**20),
    "points": (lambda n: explorer.frontier(graph(), h100s(2), points=n, recipe="ddp"), 3),
    "global_batch": (lambda n: compared(global_batch=n), 127),
    "samples": (lambda n: compared(samples=n), 2.0**30),
    "prices": (lambda n: compared(samples=1e9, prices=n), 2.5),
    "misses": (lambda n: explorer.load(DATA / "run-v1.json").misses(n), 3),
}
ONLY_REFUSED = {
    "batch_size": lambda n: explorer.capture_hf("llama3-8b", batch_size=n, seq_len=8),
    "seq_len": lambda n: explorer.capture_hf("llama3-8b", batch_size=8, seq_len=n),
    "steps": lambda n: explorer.run_on_gpus(solved(), device="cpu", steps=n),
    "timeout": lambda n: explorer.run_on_gpus(solved(), device="cpu", timeout=n),
    "seconds": lambda n: explorer.calibrate(device="cpu", seconds=n),
    "ranks": lambda n: explorer.calibrate(device="cpu", ranks=n),
}


@pytest.mark.parametrize("name", [*TAKERS, *ONLY_REFUSED])
def test_absurd_numbers_are_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    take = ONLY_REFUSED.get(name) or TAKERS[name][0]
    numbers = [-1, True, np.True_, math.nan, np.float32("nan"), -math.inf, 1j, 10**400, 10**5000]
    numbers += [0] * (name != "collective_time") + [math.inf] * (name != "time_limit")
    numbers += [10**30, 1e308] * (name not in ("memory_budget", "time_limit", "timeout"))
    for number in numbers:
        with pytest.raises(explorer.ExplorerError, match=r"must be [^\n]{,200}$"):
            take(number)


@pytest.mark.parametrize("name", TAKERS)
def test_a_numpy_scalar_is_as_good_as_pythons(name):
    take, sane = TAKERS[name]
    for kind in (np.int8, np.uint64) if isinstance(sane, int) else (np.float32,):
        assert repr(take(kind(sane))) == repr(take(sane))


@pytest.mark.parametrize("name", list(TAKERS)[:11])
def test_what_is_accepted_gives_a_plan_that_loads(name, tmp_path):
    plans = []
    for number in (1e-320, 1e-9, 1, 10**7, 1e12, 1e18, 2**62, 2**63, 1e30):
        with suppress(explorer.ExplorerError):
            plans.append(TAKERS[name][0](number))
    assert plans
    for plan in plans:
        assert 0 < explorer.load(plan.save(tmp_path / "plan.json")).step_time == plan.step_time < math.inf


@pytest.mark.parametrize("layers", [-1, 10**9])
def test_a_config_with_an_absurd_depth_is_refused(layers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": layers}))
    with pytest.raises(explorer.ExplorerError, match="the number of layers"):
        explorer.capture_hf(tmp_path, batch_size=1, seq_len=8)


def test_a_budget_beyond_any_memory_is_no_limit(tmp_path):
    plan = solved(memory_budget=1e30)
    assert plan.step_time == solved().step_time
    document = json.loads(plan.save(tmp_path / "plan.json").read_text())
    document["plan"]["request"]["memory_budget"] = 10**30  # as the first release wrote it
    (tmp_path / "plan.json").write_text(json.dumps(document))
    assert explorer.load(tmp_path / "plan.json").memory_budget == plan.memory_budget == 2**63 - 1


def test_a_plan_that_would_not_load_is_not_saved(tmp_path):
    with pytest.raises(explorer.ExplorerError, match=r"can't be saved: step_time is 1e\+30"):
        replace(solved(), step_time=1e30).save(tmp_path / "plan.json")
    assert not list(tmp_path.iterdir())


def test_a_step_of_too_many_kernels_is_not_laid_out(tmp_path):
    (tmp_path / "trace.json").write_text('[{"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 3}]')
    with pytest.raises(explorer.ExplorerError, match="smaller grad_accum"):
        solved(grad_accum=10**7).compare(tmp_path / "trace.json")


def test_an_ops_flops_are_checked(monkeypatch):
    name = "aten.special_entr.default"
    for table in (RULES, FLOP_COUNTS):  # so that both are restored
        monkeypatch.setitem(table, name, None)
    monkeypatch.setattr(ops, "TRUSTED", set())
    captured = explorer.capture(Step(lambda m, x: torch.special.entr(x)), torch.rand(8, 8), training=False)

    def step_time(flops):
        explorer.register_op(name, flops=flops)
        return explorer.solve(captured, h100s(2)).step_time

    assert step_time(lambda x: np.float32(2**40)) == step_time(lambda x: 2**40) > step_time(lambda x: 0)
    for count in (-1, math.nan, math.inf, 10**400, None):
        with pytest.raises(explorer.ExplorerError, match=r"shapes \[8, 8\], returned"):
            step_time(lambda x, count=count: count)
    with pytest.raises(explorer.ExplorerError, match="one shape for each input"):
        step_time(lambda x, weight: 1)
