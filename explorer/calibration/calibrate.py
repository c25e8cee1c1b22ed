"""`calibrate`: measure the hardware at hand into a file that `Cluster` accepts."""

import os
import socket
import zlib
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from explorer.calibration.collectives import compute_slowdown, time_collectives
from explorer.calibration.kernels import Bench
from explorer.errors import ExplorerError, as_float, one_of, positive_int, shown
from explorer.files import as_path, check_writable
from explorer.hardware.calibration_file import Calibration, write_calibration
from explorer.runtime.launch.launcher import join_group
from explorer.runtime.launch.spawn import on_ranks

_MOST_SECONDS = 180
_MOST_RANKS = 256  # on one machine


def calibrate(
    path: str | os.PathLike[str] = "calibration.json",
    *,
    device: str = "auto",
    ranks: int | None = None,
    seconds: float = 60,
) -> Path:
    """Time matmuls, attention, convolutions, passes over memory and, with several ranks, the collectives.

    Under torchrun every rank calls this, and the first writes the file. Pass the path that it returns to `Cluster`.

    Args:
        device: "cuda", "cpu", or "auto" for the first where there is a GPU.
        ranks: The processes to start, outside torchrun. By default one for each GPU, or one on a CPU.
        seconds: About how long to measure for. Longer is steadier, and reaches larger sizes.

    Example:
        >>> import explorer
        >>> path = explorer.calibrate("calibration.json", device="cpu", seconds=1)
        >>> explorer.Cluster(path, {"dp": 1}).gpu.name
        'CPU (calibrated)'
    """
    target, gpus = as_path(path), torch.cuda.device_count()
    kind = one_of("device", str(device), ("auto", "cuda", "cpu"))
    kind = ("cuda" if gpus else "cpu") if kind == "auto" else kind
    if kind == "cuda" and not gpus:
        raise ExplorerError('this machine has no CUDA GPU. Run it on the cluster, or pass device="cpu".')
    if not 0 < as_float(seconds) <= _MOST_SECONDS:
        raise ExplorerError(f"seconds must be a number above 0 and at most {_MOST_SECONDS}, not {shown(seconds)}.")
    seconds = float(seconds)
    launched = dist.is_initialized() or "TORCHELASTIC_RUN_ID" in os.environ
    first = not launched or (dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])) == 0
    if first:
        check_writable(target)
    if launched and ranks is not None:
        raise ExplorerError("torchrun has started the ranks. Leave out `ranks`, and set --nproc-per-node.")
    if launched:
        calibration = _in_this_job(kind, seconds)
    else:
        count = (gpus if kind == "cuda" else 1) if ranks is None else positive_int("ranks", ranks, most=_MOST_RANKS)
        if kind == "cuda" and count > gpus:
            raise ExplorerError(f"ranks={count}, and this machine has {gpus} GPUs. Use torchrun for several machines.")
        calibration = on_ranks(partial(measure, seconds), kind, count, count)
    return write_calibration(calibration, target) if first else target


def _in_this_job(kind: str, seconds: float) -> Calibration:
    if dist.is_initialized():
        return measure(seconds, torch.device(f"cuda:{torch.cuda.current_device()}" if kind == "cuda" else "cpu"))
    try:
        return measure(seconds, join_group(kind, int(os.environ["LOCAL_RANK"])))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _ranks_per_node(device: torch.device) -> int:
    node = torch.tensor([zlib.crc32(f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}".encode())], device=device)
    nodes = [torch.empty_like(node) for _ in range(dist.get_world_size())]
    dist.all_gather(nodes, node)
    names = [int(name) for name in nodes]
    per_node = names.count(names[0])
    if names != [name for name in dict.fromkeys(names) for _ in range(per_node)]:
        raise ExplorerError("the nodes have different numbers of ranks. Use the same --nproc-per-node on each.")
    return per_node


def measure(seconds: float, device: torch.device) -> Calibration:
    """Every rank of the default process group calls this."""
    per_node, several = _ranks_per_node(device), dist.get_world_size() > 1
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, memory, sms = properties.name, properties.total_memory, properties.multi_processor_count
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**34
        name, memory, sms = "CPU", total // per_node, 1
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # a caller's own draws stay as they were
        bench = Bench(device, seconds)
        kernels, host = tuple(bench.kernels(dist.barrier)), bench.host()
        collectives = tuple(time_collectives(device, per_node, seconds / 2)) if several else ()
        slowdown = compute_slowdown(device, bench.dtype) if several else None
    dist.barrier()
    return Calibration(name, str(torch.__version__), memory, sms, host, slowdown, kernels, collectives)
