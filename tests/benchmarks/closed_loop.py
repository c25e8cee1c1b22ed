"""Calibrate this machine's CPU and gloo, predict five models on one and two ranks, replay them, and compare.

    python -m tests.benchmarks.closed_loop [--write]

With --write the table replaces the one in docs/accuracy.md. Nothing else should be running.
"""

import argparse
import os
import platform
import re
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn

import explorer
from tests.benchmarks.tables import markdown, write_table
from tests.helpers import Step

TARGET = 0.2


def graphs():
    """Sizes and layers unlike those that the calibration times."""
    widths = {"hidden_size": 384, "num_attention_heads": 6, "num_hidden_layers": 3}
    llama = transformers.LlamaConfig(**widths, intermediate_size=1024, num_key_value_heads=2, vocab_size=4000)
    bert = transformers.BertConfig(**widths, intermediate_size=1536, vocab_size=3000)
    vit = transformers.ViTConfig(**widths, intermediate_size=1536, image_size=96, patch_size=8)
    resnet = transformers.ResNetConfig(depths=[1, 1, 1], hidden_sizes=[48, 96, 192], layer_type="basic", image_size=96)
    with torch.device("meta"):
        net = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(1280, 1280), nn.GELU())))
        mlp, x = Step(lambda m, x: m.net(x).square().mean(), net=net), torch.zeros(640, 1280)
    return {
        "Llama": explorer.capture_hf(llama, batch_size=4, seq_len=320),
        "BERT": explorer.capture_hf(bert, batch_size=8, seq_len=128),
        "ViT": explorer.capture_hf(vit, batch_size=8),
        "ResNet": explorer.capture_hf(resnet, batch_size=32),
        "MLP": explorer.capture(mlp, (x,)),
    }


def processor():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    write, rows, errors, models = parser.parse_args().write, [], [], graphs()
    with tempfile.TemporaryDirectory() as folder:
        for ranks in (1, 2):
            # Ranks share the cores, so each count is a device of its own.
            file = explorer.calibrate(Path(folder, f"{ranks}.json"), device="cpu", ranks=ranks, seconds=30)
            for name, graph in models.items():
                plan = explorer.solve(graph, explorer.Cluster(file, {"x": ranks}))
                measured = explorer.run_on_gpus(plan, device="cpu", steps=9).step_time
                errors.append(error := plan.step_time / measured - 1)
                rows.append([name, ranks, f"{plan.step_time * 1e3:.0f}", f"{measured * 1e3:.0f}", f"{error:+.0%}"])
                print(*rows[-1], flush=True)
    median = statistics.median(map(abs, errors))
    text = markdown(["Model", "Ranks", "Predicted, ms", "Measured, ms", "Error"], rows)
    text += f"\n\nThe median error is {median:.1%} ({processor()}, torch {torch.__version__})."
    print(text)
    if write:
        write_table("closed loop", text)
    return int(median > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
