"""What `parallelize` costs: in a step, at a new shape, and in host memory as it loads, initializes and exports.

python -m tests.benchmarks.training [step] [shapes] [memory] [long_run]
"""

import gc
import random
import re
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers

import explorer
from explorer.training.transfer import transfer
from tests.helpers import h100s
from tests.training import check_on, llama, tokens

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _step():
    eager, batch = llama(hidden_size=384, intermediate_size=1024, num_hidden_layers=4), tokens(0, 4, 128)
    model = explorer.parallelize(eager, explorer.solve(explorer.capture(eager, (), batch), h100s(1)))
    times = {each: [] for each in (eager, model)}
    for _ in range(12):
        for each, found in times.items():
            start = time.process_time()
            each(**batch).loss.backward()
            each.zero_grad()
            found.append(time.process_time() - start)
    return min(times[eager]), min(times[model])


def step():
    ((eager, ours),) = check_on(1, _step)
    print(f"forward and backward on one rank: {ours / eager:.2f} of eager PyTorch's {eager * 1e3:.0f} ms")


def shapes():
    def graph(batch, length):
        return explorer.capture_hf("llama3-8b", batch_size=batch, seq_len=length, compute_dtype="bf16")

    plan = explorer.solve(graph(128, 8192), h100s(8, 8, network="3200Gb/s"), memory_budget="40GiB")
    layouts = {name: plan.layout(found.node) for name, found in plan.graph.parameters.items()}
    for batch, length in [(128, 8192), (128, 4096), (127, 8191), (5, 1001), (1, 8192)]:
        start, traced, middle = time.process_time(), graph(batch, length), time.process_time()
        timed, end = transfer(plan, traced, layouts).simulation, time.process_time()
        print(
            f"llama3-8b on 8×8 at {batch}×{length}: predicted step {timed.step_time / plan.step_time:.2f} and peak "
            f"{sum(timed.peak.values()) / plan.peak_memory:.2f} of the plan's; "
            f"lowering takes {(end - middle) / (middle - start):.1f} of the trace's {middle - start:.1f} s"
        )


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _long_run():
    eager, draw, sizes = llama(num_hidden_layers=4), random.Random(0), []
    plan = explorer.solve(explorer.capture(eager, (), tokens(0, 2, 302)), h100s(1))
    model = explorer.parallelize(eager, plan)
    for done in range(1, 2001):
        with warnings.catch_warnings(action="ignore", category=explorer.ExplorerWarning):
            model(**tokens(0, 2, draw.randrange(2, 302))).loss.backward()
        model.zero_grad()
        if done % 250 == 0:
            gc.collect()
            sizes.append(_status("VmRSS"))
    return sizes


def long_run():
    (sizes,) = check_on(1, _long_run)
    print("resident MiB after every 250 of 2,000 steps of 300 lengths:", *(size >> 20 for size in sizes))
    print(f"at the end, {sizes[-1] / sizes[1]:.3f} of that after 500 steps")


def _growth(work):
    """The result, and how far this process's resident memory rose meanwhile. Linux only."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    return work(), _status("VmHWM") - before


def _memory(plan, config, checkpoint, folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model, built = _growth(partial(explorer.parallelize, model, plan, checkpoint=checkpoint))
    return built, _growth(partial(explorer.export, model, folder))[1]


def memory():
    graph, config = explorer.capture_hf(SMOL, batch_size=4, seq_len=16), transformers.AutoConfig.from_pretrained(SMOL)
    plan, size = explorer.solve(graph, h100s(4), recipe="fsdp"), 4 * graph.n_parameters
    for what, checkpoint in (("loading", SMOL), ("initializing", None)):
        with tempfile.TemporaryDirectory() as folder:
            ((built, exported),) = check_on(4, partial(_memory, plan, config, checkpoint, folder))
        print(f"SmolLM2 on 4 ranks, in whole models a rank: {what} {built / size:.2f}, exporting {exported / size:.2f}")


if __name__ == "__main__":
    from tests.benchmarks import training  # the ranks can't import functions from __main__

    for part in sys.argv[1:] or ("step", "shapes", "memory", "long_run"):
        getattr(training, part)()
