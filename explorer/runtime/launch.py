"""Running a function on every rank, from a notebook or any script."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from explorer.errors import ExplorerError

T = TypeVar("T")
_GRACE = 5  # seconds for the launcher to end its ranks


def on_ranks(work: Callable[[torch.device], T], device_type: str, world_size: int, processes: int) -> T:
    """What `work` returns on the first rank. With one process for a larger world, its peers are faked.

    The ranks meet through a file in a private folder, and talk over loopback.
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
    if sys.platform != "win32":
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory(prefix="explorer-") as name:
        folder = Path(name)
        launch = {"work": work, "device": device_type, "world_size": world_size, "processes": processes}
        (folder / "launch").write_bytes(pickle.dumps(launch))
        command = [sys.executable, "-P", "-m", "explorer.runtime.ranks", name]
        with (folder / "log").open("wb") as log:
            launcher = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        assert launcher.stdin is not None
        try:
            launcher.wait()
        finally:
            launcher.stdin.close()
            try:
                launcher.wait(_GRACE)
            except subprocess.TimeoutExpired:  # it is still starting up
                launcher.kill()
                launcher.wait()
        if launcher.returncode:
            first = min(folder.glob("error-*"), default=folder / "log")
            raise ExplorerError(f"the replay stopped, and all ranks were ended. {first.read_text('utf-8', 'replace')}")
        return pickle.loads((folder / "result").read_bytes())
