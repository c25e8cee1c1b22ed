"""The process that starts the ranks, and ends them all when one fails: `python -m explorer.runtime.ranks FOLDER`.

Running as a module of its own, it never imports the user's script, which therefore needs no `__main__` guard.
"""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(minutes=10)  # for one collective


def join_group(device_type: str, local_rank: int, fake: bool = False, **where: Any) -> torch.device:
    """Start the default process group, and return this rank's device."""
    device = torch.device("cuda", local_rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    if fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        where["store"] = FakeStore()
        dist.init_process_group("fake", **where)
    elif device_type == "cuda":
        dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device, **where)
    else:
        dist.init_process_group("gloo", timeout=TIMEOUT, **where)
    return device


def _rank(folder: Path, rank: int, launch: dict[str, Any]) -> None:
    try:
        torch.set_num_threads(max((os.cpu_count() or 1) // launch["processes"], 1))
        store = dist.FileStore(str(folder / "store"), launch["world_size"])
        fake = launch["processes"] < launch["world_size"]
        device = join_group(launch["device"], rank, fake, store=store, rank=rank, world_size=launch["world_size"])
        result = launch["work"](device)
        if rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result))
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        draft = folder / f"draft-{rank}"
        draft.write_text(f"rank {rank} failed:\n{traceback.format_exc()}", encoding="utf-8")
        draft.rename(folder / f"error-{time.time_ns()}")
        os._exit(1)


def main(folder: Path) -> int:
    launch = pickle.loads((folder / "launch").read_bytes())
    # Forking spares each rank the import of torch. It is safe here: no thread or CUDA context exists yet.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ranks = [context.Process(target=_rank, args=(folder, rank, launch)) for rank in range(launch["processes"])]
    for process in ranks:
        process.start()

    def end_all() -> None:
        for process in ranks:
            process.kill()

    def end_with_caller() -> None:
        os.read(0, 1)  # returns when the caller's end of the pipe closes
        end_all()

    threading.Thread(target=end_with_caller, daemon=True).start()
    running = {process.sentinel: (rank, process) for rank, process in enumerate(ranks)}
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            rank, process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                if process.exitcode < 0:
                    why = f"rank {rank} was killed by signal {-process.exitcode}; signal 9 often means out of memory."
                    (folder / "error-0").write_text(why, encoding="utf-8")
                end_all()
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
