"""torchrun on two hosts: network namespaces that the test makes, with a Python that has only torch and this package."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import uuid
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

import explorer
from tests.helpers import h100s, mlp_graph, needs
from tests.test_failures import survivors

pytestmark = pytest.mark.slow

ADDRESSES = ("10.0.0.1", "10.0.0.2")  # on a link that joins the two namespaces, and nothing else


def _with_requirements(name):
    required = [Requirement(text) for text in metadata.requires(name) or ()]
    names = [found.name for found in required if not found.marker or found.marker.evaluate({"extra": ""})]
    return {name}.union(*map(_with_requirements, names))


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for found in map(metadata.distribution, _with_requirements("torch")):
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
    (packages / "explorer").symlink_to(Path(explorer.__file__).parent)
    assert not (packages / "numpy").exists()
    return folder / "bin" / "python"


@pytest.fixture
def start(tmp_path, bare_python):
    """Starts a host's torchrun, with two ranks, in a folder of its own."""
    names = [f"explorer-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    started = []

    def start(host, plan, *options):
        (folder := tmp_path / f"host{host}").mkdir()
        if plan is not None:
            plan.save(folder / "plan.json")
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", f"--node-rank={host}"]
        torchrun += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        replay = ["-m", "explorer", "replay", "plan.json", "--device=cpu", *options]
        with (folder / "output").open("w") as output:
            command = ["ip", "netns", "exec", names[host], bare_python, *torchrun, *replay]
            environment = {"PATH": os.environ["PATH"], "TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
            started.append(psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output))
        started[-1].output = (folder / "output").read_text
        return started[-1]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True).returncode == 0

    needs(shutil.which("ip") and ip("netns", "add", names[0]), "root and iproute2, to make network namespaces")
    try:
        assert ip("netns", "add", names[1])
        assert ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            assert ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            assert ip("-n", name, "link", "set", "wire", "up") and ip("-n", name, "link", "set", "lo", "up")
        yield start
    finally:
        for process in (process for process in started if process.poll() is None):
            for member in (*process.children(recursive=True), process):
                member.kill()
        for name in names:
            ip("netns", "delete", name)


@pytest.fixture(scope="module")
def plan():
    return explorer.solve(mlp_graph(8, 16, 32, 16), h100s(2, 2, gpus_per_node=2), recipe="fsdp+tp")


def test_two_hosts_replay_a_plan_and_write_its_result(start, plan, tmp_path):
    hosts = [start(host, plan, "--check", "--steps=1") for host in (0, 1)]
    assert [host.wait(600) for host in hosts] == [0, 0], [host.output() for host in hosts]
    run = explorer.load(tmp_path / "host0" / "run.json")
    assert run.mode == "all_ranks" and run.max_error < 1e-4 and run.comm_time > 0 and run.plan.program == plan.program
    assert repr(run) in hosts[0].output() and not (tmp_path / "host1" / "run.json").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["can't read plan.json", "the ranks differ in their plan"])
def test_a_mistake_on_one_host_is_reported_on_both(start, plan, fault):
    other = explorer.solve(plan.graph, plan.cluster, recipe="fsdp") if "differ" in fault else None
    for host in [start(0, plan), start(1, other)]:
        assert host.wait(600) == 1 and fault in host.output(), host.output()


def _sockets(process):
    """psutil sees only those of its own namespace."""
    return sum(path.is_socket() for path in Path(f"/proc/{process.pid}/fd").iterdir())


@pytest.mark.sweep
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_is_killed_or_hangs_ends_both_hosts(start, plan, stop):
    hosts = [start(host, plan, "--steps=1000000", "--timeout=20") for host in (0, 1)]
    while len(ranks := hosts[1].children()) < 2 or _sockets(ranks[1]) < 8:  # until it has joined its groups
        assert hosts[1].poll() is None, hosts[1].output()
        time.sleep(0.2)
    family = [rank for host in hosts for rank in host.children()]
    victim = ranks[1].environ()["RANK"]
    ranks[1].send_signal(stop)
    assert [host.wait(300) for host in hosts] == [1, 1] and survivors(family) == []
    assert (f"rank {victim} hangs" if stop == signal.SIGSTOP else "error: rank") in hosts[0].output()
