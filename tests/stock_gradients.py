"""Run under torchrun: each generated source's gradients against one device's, with explorer made unimportable."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

sys.modules["explorer"] = None

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402

from tests.stock_losses import build  # noqa: E402


def models(case, parallelize, mesh):
    """The one-device model, and the sharded one."""
    if "folder" in case:
        from transformers import AutoConfig, AutoModelForCausalLM

        names = {"AutoConfig": AutoConfig, "AutoModelForCausalLM": AutoModelForCausalLM, "torch": torch}
        exec(case["recipe"], names := names | {"folder": case["folder"], "parallelize": parallelize, "mesh": mesh})
        return AutoModelForCausalLM.from_pretrained(case["folder"], dtype=torch.float32), names["model"]
    reference = build(case["model"])
    if not case.get("meta"):
        return reference, parallelize(build(case["model"]), mesh)
    model = parallelize(build(case["model"]).to("meta"), mesh).to_empty(device="cpu")
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            whole = reference.state_dict()[name]
            tensor.copy_(
                torch.distributed.tensor.distribute_tensor(whole, tensor.device_mesh, tensor.placements)
                if isinstance(tensor, DTensor)
                else whole
            )
    return reference, model


def backward(model, batch):
    output = model(**batch)
    getattr(output, "loss", output).backward()
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in grads.items()}


def run(case):
    exec(case["source"], source := {})
    mesh = init_device_mesh("cpu", tuple(source["MESH"].values()), mesh_dim_names=tuple(source["MESH"]))
    reference, model = models(case, source["parallelize"], mesh)
    wanted, batch = backward(reference, case["batch"]), case["batch"]
    for axis in source["DATA_AXES"]:
        batch = {key: x.chunk(mesh[axis].size())[mesh.get_local_rank(axis)] for key, x in batch.items()}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        grads = backward(model, batch)
    assert grads.keys() == wanted.keys()
    floor = max(grad.abs().max() for grad in wanted.values() if grad.numel()) / 1000
    errors = [(grads[name] - g).abs().max() / max(g.abs().max(), floor) for name, g in wanted.items() if g.numel()]
    dist.all_reduce(error := torch.tensor(errors, dtype=torch.float32).max(), dist.ReduceOp.MAX)
    return {"error": error.item(), "warned": "different counts" in printed.getvalue()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = {}
    for name, case in torch.load(folder / "cases", weights_only=False).items():
        print(name, file=sys.stderr)
        results[name] = run(case)
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)  # a gloo thread that frees a tensor while Python shuts down aborts the process
