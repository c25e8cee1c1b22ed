import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import explorer
from explorer.runtime.launch.spawn import on_ranks
from explorer.runtime.launch.watchdog import beat

pytestmark = pytest.mark.slow

sweep = pytest.mark.sweep
FAULTS = {
    "raises": lambda: 1 / 0,
    "is_killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hangs": lambda: time.sleep(600),
    "runs_out_of_memory": lambda: torch.empty(2**60, dtype=torch.uint8),
    "crashes": lambda: ctypes.string_at(0),
    "exits": lambda: os._exit(0),
    "is_stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "holds_the_gil": lambda: ctypes.PyDLL(None).sleep(600),
    "loses_its_launcher": lambda: (os.kill(os.getppid(), signal.SIGKILL), time.sleep(600)),
}


def _with_fault(name, folder, device):
    """The last rank fails, once each has started a process of its own and written down who they are."""
    child = subprocess.Popen(["sleep", "600"])
    (folder / str(dist.get_rank())).write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
    dist.barrier()
    beat()
    if dist.get_rank() == dist.get_world_size() - 1:
        FAULTS[name]()
    dist.barrier()


def survivors(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


@pytest.mark.parametrize(
    ("fault", "ranks", "message"),
    [
        ("raises", 2, r"rank 1 failed:\nTraceback.*1 / 0.*ZeroDivisionError"),
        ("is_killed", 2, "rank 1 was killed by signal 9"),
        ("hangs", 2, r"rank 1 hangs: no rank made progress for 4 s.*time\.sleep\(600\)"),
        pytest.param("runs_out_of_memory", 2, "rank 1 failed.*lower memory_budget", marks=sweep),
        pytest.param("crashes", 2, "rank 1 was killed by signal 11.*in _with_fault", marks=sweep),
        pytest.param("exits", 2, "rank 1 exited with code 0", marks=sweep),
        pytest.param("is_stopped", 2, "rank 1 hangs.*does not answer", marks=sweep),
        pytest.param("is_stopped", 1, "rank 0 hangs", marks=sweep),
        pytest.param("holds_the_gil", 2, "rank 1 hangs", marks=sweep),
        pytest.param("loses_its_launcher", 2, "all ranks were ended", marks=sweep),
    ],
)
def test_a_failing_rank_ends_them_all(tmp_path, fault, ranks, message):
    timeout = 4 if "hangs" in message else 300
    with pytest.raises(explorer.ExplorerError, match=f"(?s){message}"):
        on_ranks(partial(_with_fault, fault, tmp_path), "cpu", ranks, ranks, timeout=timeout)
    pids = [int(pid) for rank in range(ranks) for pid in (tmp_path / str(rank)).read_text().split()]
    assert survivors([process for process in psutil.process_iter() if process.pid in pids]) == []


def _slow_first_rank(device):
    for _ in range(60 if dist.get_rank() == 0 else 0):
        time.sleep(0.1)
        beat()
    dist.all_reduce(total := torch.ones(1))
    return total.item()


@sweep
def test_waiting_for_a_rank_that_makes_progress_is_no_hang():
    assert on_ranks(_slow_first_rank, "cpu", 2, 2, timeout=3) == 2


SCRIPT = """
import psutil
from functools import partial
from explorer.runtime.launch.spawn import on_ranks
from idle import idle

try:
    on_ranks(partial(idle, 600), "cpu", 2, 2)
except KeyboardInterrupt:
    print("left:", psutil.Process().children(recursive=True), "next:", on_ranks(partial(idle, 0), "cpu", 2, 2))
"""
IDLE = """
import pathlib, time, torch.distributed as dist

def idle(seconds, device):
    dist.barrier()
    pathlib.Path("running").touch()
    time.sleep(seconds)
    return "works"
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_ranks_listen_on_loopback_and_end_with_their_caller(tmp_path, stop):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "idle.py").write_text(IDLE)
    caller = psutil.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(explorer.__file__).parents[1])},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "running").exists():
        assert caller.poll() is None
        time.sleep(0.1)
    family = caller.children(recursive=True)
    listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    caller.send_signal(stop)
    assert caller.communicate(timeout=120)[0] == ("left: [] next: works\n" if stop == signal.SIGINT else "")
    assert len(family) == 3 and listening and listening <= {"127.0.0.1", "::1"}
    assert survivors(family) == [] and list(tmp_path.glob("explorer-*")) == []
