"""Run under torchrun: one step of each generated source in a folder, with explorer made unimportable."""

import json
import math
import os
import sys
import time
import weakref
from contextlib import nullcontext
from pathlib import Path

sys.modules["explorer"] = None

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed._functional_collectives import AsyncCollectiveTensor  # noqa: E402
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import FSDPModule, fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402


class Watcher(TorchDispatchMode):
    """Records each collective's kind and larger buffer, and the peak of the storage that is alive after an op."""

    def __init__(self, tensors):
        super().__init__()
        self.collectives, self.peak, self.storages = [], 0, weakref.WeakValueDictionary()
        self.add(tensors)

    def add(self, tensors):
        for tensor in tensors:
            if type(tensor := getattr(tensor, "_local_tensor", tensor)) in (torch.Tensor, torch.nn.Parameter):
                self.storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        if func.__name__.startswith("wait_tensor"):
            time.sleep(0.005)  # gloo's thread holds a collective's tensors until it next gets a core
        tensors = [item for item in tree_leaves((args, result)) if torch.is_tensor(item)]
        self.add(tensors)
        for kind in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all"):
            if "c10d" in func.namespace and kind.replace("_", "") in func.__name__.replace("_", ""):
                self.collectives.append((kind, max(tensor.nbytes for tensor in tensors)))
        return result


def by_hand(model, mesh):
    """What a person writes for FSDP2."""
    for block in model.model.layers:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def loss_of(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)


def step(model, batches):
    """The mean of the micro-batches' losses, and its gradient."""
    total = 0
    for index, batch in enumerate(batches, 1):
        with model.no_sync() if index < len(batches) else nullcontext():
            (loss := loss_of(model, batch) / len(batches)).backward()
        total += loss.detach()
    return total


def run(case):
    model, batches = case["model"], case.get("micro_batches") or [case["batch"]]
    expected, wanted, _ = case["one_device"]
    source = {"parallelize": by_hand, "DATA_AXES": tuple(case["mesh"])}
    exec(case["source"], source)
    mesh = init_device_mesh("cpu", tuple(case["mesh"].values()), mesh_dim_names=tuple(case["mesh"]))
    model = source["parallelize"](model, mesh)
    for axis in source["DATA_AXES"]:
        size, rank = mesh[axis].size(), mesh.get_local_rank(axis)
        batches = [{k: x.chunk(size)[rank].clone() if torch.is_tensor(x) else x for k, x in b.items()} for b in batches]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    for _ in range(1 if isinstance(model, FSDPModule) else 2):  # DDP arranges its buckets after the first step
        optimizer.zero_grad()
        step(model, batches)
        optimizer.step()
    held = tree_leaves([list(model.parameters()), list(model.buffers()), batches, list(optimizer.state.values())])
    watcher = Watcher(held + [weight.grad for weight in model.parameters()])  # DDP's gradients are its buckets
    optimizer.zero_grad()
    if case["source"]:
        watcher.peak = 0
    else:
        watcher = FSDPMemTracker(model, optimizer)
        watcher.track_inputs(tuple(batches[0].values()))
    with watcher, Watcher([]) if not case["source"] else nullcontext(watcher) as traffic:
        loss = step(model, batches)
        optimizer.step()
    peak = watcher.peak if case["source"] else watcher.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]

    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert grads.keys() == wanted.keys()
    floor = max(grad.abs().max() for grad in wanted.values()) / 1000
    errors = [
        ((grad.full_tensor() if isinstance(grad, DTensor) else grad) - wanted[name]).abs().max()
        / max(wanted[name].abs().max(), floor)
        for name, grad in grads.items()
    ]
    dist.all_reduce(loss := loss.detach().float().clone())
    samples = math.prod(mesh[axis].size() for axis in source["DATA_AXES"]) if case["sums"] else 1
    errors.append((loss * samples / dist.get_world_size() / expected - 1).abs())
    dist.all_reduce(error := torch.stack(errors).max().detach(), dist.ReduceOp.MAX)
    return {"error": error.item(), "collectives": traffic.collectives, "peak": peak}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = {}
    for name, case in torch.load(folder / "cases", weights_only=False).items():
        results[name] = run(case)
        if dist.get_rank() == 0:
            (folder / "results.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)  # a gloo thread that frees a tensor while Python shuts down aborts the process
