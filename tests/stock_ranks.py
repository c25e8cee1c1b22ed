"""Run under torchrun: one step of each generated source in a folder, with explorer made unimportable."""

import json
import math
import sys
from collections import Counter
from pathlib import Path

sys.modules["explorer"] = None

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from stock_models import build  # noqa: E402
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker  # noqa: E402
from torch.distributed._tools.mem_tracker import MemTracker  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import FSDPModule, fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402


class Traffic(TorchDispatchMode):
    """The kind of each collective, and its larger buffer's bytes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        for kind in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all"):
            if "c10d" in func.namespace and kind.replace("_", "") in func.__name__.replace("_", ""):
                self.seen.append((kind, max(t.nbytes for t in tree_leaves((args, result)) if torch.is_tensor(t))))
        return result


def by_hand(model, mesh):
    """What a person writes for FSDP2."""
    for block in model.model.layers:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def loss_of(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)


def run(case):
    model, batch = build(case["model"], **case["changes"])
    expected = loss_of(model, batch)
    expected.backward()
    wanted = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    model, _ = build(case["model"], **case["changes"])
    source = {"parallelize": by_hand, "DATA_AXES": tuple(case["mesh"])}
    exec(case["source"], source)
    mesh = init_device_mesh("cpu", tuple(case["mesh"].values()), mesh_dim_names=tuple(case["mesh"]))
    model = source["parallelize"](model, mesh)
    for axis in source["DATA_AXES"]:
        batch = {key: x.chunk(mesh[axis].size())[mesh.get_local_rank(axis)].clone() for key, x in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    for _ in range(2):  # DDP arranges its buckets in the first step
        optimizer.zero_grad()
        with Traffic() as traffic:
            (loss := loss_of(model, batch)).backward()
        optimizer.step()

    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert grads.keys() == wanted.keys()
    floor = max(grad.abs().max() for grad in wanted.values()) / 1000
    errors = [
        ((grad.full_tensor() if isinstance(grad, DTensor) else grad) - wanted[name]).abs().max()
        / max(wanted[name].abs().max(), floor)
        for name, grad in grads.items()
    ]
    dist.all_reduce(loss := loss.detach().float().clone())
    samples = math.prod(mesh[axis].size() for axis in source["DATA_AXES"]) if case["model"] == "odd" else 1
    errors.append((loss * samples / dist.get_world_size() / expected - 1).abs())
    dist.all_reduce(error := torch.stack(errors).max().detach(), dist.ReduceOp.MAX)

    del grads
    optimizer.zero_grad()
    if isinstance(model, FSDPModule):
        tracker = FSDPMemTracker(model, optimizer)
        tracker.track_inputs(tuple(batch.values()))
    else:
        tracker = MemTracker()
        tracker.track_external(model, optimizer, *batch.values())
    with tracker:
        loss_of(model, batch).backward()
        optimizer.step()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]
    return {"error": error.item(), "collectives": traffic.seen, "peak": peak["Total"], "parts": str(Counter(peak))}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = {}
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        print("running", name, file=sys.stderr, flush=True)
        results[name] = run(case)
        if dist.get_rank() == 0:
            (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()
