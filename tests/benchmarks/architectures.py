"""Writes docs/architectures.md from real runs: `make architectures`."""

import sys
import warnings

import torch
import transformers

import explorer
from explorer.files import write_atomically
from explorer.sharding.signature import rule_for
from tests.architectures import CORE, MORE, sharded_plan, small_call
from tests.helpers import TOLERANCE, Step, error_against, one_device, replay_all

PAGE = """# Architectures

`make architectures` writes this page from real runs, here with torch {torch} and transformers {transformers}.

Each model is built small, with real weights, no dropout and its task's head. Text batches are padded. It is solved for
a 2×2 mesh at 80% of the memory that "ddp" needs with full recomputation, or else at the smallest budget that solves,
and replayed on four CPU ranks. The error is the largest [relative error](replay.md#checking-a-plan) of the loss or any
gradient against one device. Unless a row says otherwise, it is within {tolerance} and every op has a sharding rule.

| Model type | Head | Nodes | Error |
| --- | --- | --- | --- |
{passing}

## Not supported

Each row is an attempt, and the error that it got.

| Attempt | Error |
| --- | --- |
{failing}
"""


def result_row(name: str) -> str:
    call = small_call(name, padded=True)
    plan = sharded_plan(name)
    error = error_against(one_device(*call), *replay_all([plan]))
    unknown = ", ".join(sorted({node.op for node in plan.graph.nodes if not rule_for(node.op)}))
    faults = ("" if error <= TOLERANCE else ", **over the tolerance**") + (unknown and f", no rule for {unknown}")
    return f"| {name} | {type(call[0]).__name__} | {len(plan.graph.nodes)} | {error:.0e}{faults} |"


def own_model(step):
    return lambda: explorer.capture(Step(step, fc=torch.nn.Linear(4, 4)), (torch.randn(2, 4),))


def hub_type(name: str, **fields):
    return lambda: explorer.capture_hf(transformers.CONFIG_MAPPING[name](**fields), batch_size=2, seq_len=16)


REFUSED = {
    "An `if` on a tensor": own_model(lambda m, x: m.fc(x).sum() if x.sum() > 0 else 0),
    "Indexing by a boolean mask": own_model(lambda m, x: m.fc(x)[x > 0].sum()),
    "`as_strided` with overlap": own_model(lambda m, x: m.fc(x).as_strided((3, 3), (1, 1)).sum()),
    "A wrapped model": lambda: explorer.capture(torch.nn.DataParallel(torch.nn.Linear(4, 4))),
    "A quantized config": hub_type("llama", quantization_config={"quant_method": "gptq"}),
    "switch_transformers": hub_type("switch_transformers", decoder_start_token_id=0),
    "wav2vec2 through `capture_hf`": hub_type("wav2vec2"),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    passing, failing = [], []
    attempts = {name: lambda name=name: passing.append(result_row(name)) for name in sorted(CORE + MORE)} | REFUSED
    for name, attempt in attempts.items():
        try:
            attempt()
        except explorer.ExplorerError as error:
            failing.append(f"| {name} | {' '.join(str(error).split())} |")
        print(name, flush=True)
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    write_atomically(
        sys.argv[1],
        PAGE.format(passing="\n".join(passing), failing="\n".join(failing), tolerance=TOLERANCE, **versions),
    )
