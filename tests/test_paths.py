"""Paths that can't be used, pipes, and a full disk, in every function that reads or writes a file."""

import contextlib
import errno
import gzip
import json
import os
import resource
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch

import explorer
from explorer import files
from explorer.cli import main
from tests.helpers import h100s, mlp_graph
from tests.test_calibration import FIXTURE, nccl_output, slow
from tests.test_stored_files import DATA
from tests.test_traces import GEMM, kernel

TRACE = json.dumps(kernel(GEMM, 0, 5)).encode()
READERS = {
    "load": explorer.load,
    "read_trace": explorer.read_trace,
    "calibration": lambda path: explorer.Cluster(path, {"dp": 2}),
    "nccl_tests": lambda path: h100s(2, nccl_tests=path),
    "config": lambda path: explorer.capture_hf(path, batch_size=1, seq_len=8),
}
CAUSES = {
    "x" * 300: "too long",
    "loop": "leads back to itself",
    "folder": "folder|config.json",
    "pipe": "pipe",
    "nul\0": "is not a path",
    "\ud800": "is not a path",
    "absent/file": "folder that exists",
    "file/file": "Not a directory",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIPE_WAIT", 0)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("old")
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    run, path = explorer.load(DATA / "run-v1.json"), tmp_path_factory.mktemp("trace") / "trace.json"
    path.write_bytes(TRACE)
    plan, trace = run.plan, explorer.read_trace(path)
    return [plan.save, plan.to_html, plan.save_trace, run.save, run.to_html, trace.to_html]


@contextlib.contextmanager
def room_for(nbytes):
    """The system itself refuses to write more of any file, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", CAUSES, ids=lambda name: ascii(name[:12]))
def test_a_path_that_cannot_be_used_is_refused_with_its_cause(folder, writers, name):
    before = sorted(os.listdir(folder))
    for use in (*writers, explorer.calibrate, *READERS.values()):
        cause = CAUSES[name] + "|no file or folder" * (use is READERS["config"])
        with pytest.raises(explorer.ExplorerError, match=cause):
            use(f"{folder}/{name}")
    assert sorted(os.listdir(folder)) == before


@pytest.mark.parametrize("path", ["", None, 3, b"plan.json"])
def test_what_is_no_path_is_refused(writers, path):
    for use in (writers[0], explorer.load, explorer.read_trace, explorer.calibrate):
        with pytest.raises(explorer.ExplorerError, match="is not a path"):
            use(path)


def test_a_folder_without_access_is_refused(tmp_path, writers, monkeypatch):
    def denied(path, **options):  # the tests may run as root, to whom nothing is denied
        raise PermissionError(errno.EACCES, "Permission denied")

    for use in (writers[0], explorer.calibrate, explorer.load, explorer.read_trace):
        with monkeypatch.context() as patch, pytest.raises(explorer.ExplorerError, match=r"denied\. Get access"):
            patch.setattr(Path, "stat", denied)
            use(tmp_path / "file")


def test_a_missing_file_is_not_taken_for_the_gpu_that_it_is_named_after(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(explorer.ExplorerError, match="can't read h100"):
        explorer.Cluster("./h100", {"dp": 2})


def test_a_replay_checks_its_outputs_before_it_runs(folder, capsys):
    assert main(["replay", str(DATA / "plan-v1.json"), "--device", "cpu", "--result", str(folder / "loop")]) == 1
    assert "leads back to itself" in capsys.readouterr().err


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path, writers):
    (tmp_path / "file").write_text("old")
    for room, write in [(0, explorer.calibrate), *((100, write) for write in writers)]:
        with pytest.raises(explorer.ExplorerError, match="Make room"), room_for(room):
            write(tmp_path / "file")
        assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("room", [0, 10_000])
def test_a_replay_with_no_room_for_its_weights_says_so(room):
    graph = explorer.capture(torch.nn.Linear(256, 256), torch.randn(4, 256), loss_fn=torch.mean)
    plan = explorer.solve(graph, h100s(2), recipe="ddp")
    with pytest.raises(explorer.ExplorerError, match="TMPDIR"), room_for(room):
        explorer.run_on_gpus(plan, device="cpu")


def test_a_link_is_written_through(tmp_path):
    plan = explorer.solve(mlp_graph(8, 8, 8), h100s(2), recipe="ddp")
    (tmp_path / "latest").symlink_to("plan.json")
    plan.save(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and explorer.load(tmp_path / "plan.json").step_time == plan.step_time


@pytest.mark.parametrize(
    ("reader", "data"),
    [
        ("read_trace", gzip.compress(TRACE)),
        ("nccl_tests", nccl_output("all_reduce", 2, 1, slow).encode()),
        ("calibration", FIXTURE.read_bytes()),
    ],
    ids=["trace", "nccl_tests", "calibration"],
)
def test_a_pipe_with_a_writer_reads_as_a_file_does(tmp_path, reader, data):
    (path := tmp_path / "input").write_bytes(data)
    expected = READERS[reader](path)
    path.unlink()
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
    assert READERS[reader](path) == expected


def test_a_trace_over_the_limit_is_refused_without_being_held(tmp_path):
    (packed := tmp_path / "trace.json.gz").write_bytes(gzip.compress(b" " * 2**22) * 1000)
    with (plain := tmp_path / "trace.json").open("wb") as file:
        file.truncate(2**31 + 1)
    read_trace = explorer.read_trace
    tracemalloc.start()
    try:
        with pytest.raises(explorer.ExplorerError, match=r"more than 256\.0 MiB.*max_size"):
            read_trace(packed, max_size="256MiB")
        with pytest.raises(explorer.ExplorerError, match=r"more than 2\.00 GiB"):
            read_trace(plain)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_at_the_limit_is_read(tmp_path, pack):
    (path := tmp_path / "trace").write_bytes(pack(TRACE.ljust(5000)))
    assert len(explorer.read_trace(path, max_size=5000)) == 1
    with pytest.raises(explorer.ExplorerError, match="the limit for a trace"):
        explorer.read_trace(path, max_size=4999)
