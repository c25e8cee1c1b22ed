import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import explorer
from explorer.hardware.calibration_file import (
    Calibration,
    KernelTime,
    read_calibration,
    write_calibration,
)
from explorer.hardware.nccl_tests import read_nccl_tests
from explorer.hardware.network import COLLECTIVES
from tests.benchmarks import published
from tests.helpers import h100s, mlp_graph

FIXTURE = Path(__file__).parent / "data" / "calibration-v1.json"  # two gloo ranks on a CPU
SIZES = [2**power for power in range(10, 33, 2)]


def nccl_output(kind, ranks, nodes, seconds, *, named=True, listed=True, old=False, sizes=SIZES):
    """What nccl-tests prints where a collective takes `seconds(size)`. Old versions have fewer columns."""
    lines = [f"# Collective test starting: {kind.replace('all_to_all', 'alltoall')}_perf"] * named
    lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 4294967296 step: 4(factor) warmup iters: 5 iters: 20", "#"]
    for rank in range(ranks * listed):
        host = f"gpu-{rank * nodes // ranks}"
        lines.append(f"#  Rank {rank:2} {'' if old else 'Group  0 '}Pid 4{rank} on {host} device  0 [0x53] NVIDIA H100")
    lines.append("#       size         count      type   redop    root     time   algbw   busbw #wrong     time")
    for size in sizes:
        count, time = size // 4 // (1 if kind == "all_reduce" else ranks), seconds(size)
        algbw, redop = size / time / 1e9, "sum" if "reduce" in kind else "none"
        busbw = algbw * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
        result = f"{time * 1e6:.{0 if time > 1e-2 else 2}f}  {algbw:6.2f}  {busbw:6.2f}"
        columns, check = (redop.replace("none", ""), "2e-07") if old else (f"{redop}  -1", "0")
        in_place = "N/A" if kind == "all_to_all" else check
        lines.append(f"{size:12} {count:12}  float  {columns}  {result}  {check}  {result}  {in_place}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 21.4", ""])


def slow(size):
    return 2e-4 + size / 7e9


@pytest.mark.parametrize("kind", COLLECTIVES)
@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (8, 1), (16, 2), (64, 8)])
@pytest.mark.parametrize(
    "form", [{}, {"named": False}, {"named": False, "listed": False}, {"named": False, "old": True}]
)
def test_nccl_tests_output_gives_its_own_times_back(kind, ranks, nodes, form):
    cluster = h100s(ranks, nccl_tests=nccl_output(kind, ranks, nodes, slow, **form))
    assert [(found.kind, *found.span) for found in cluster.gpu.timings] == [(kind, ranks, nodes)]
    for size in (2**10, 3 * 2**20, 2**32):
        assert cluster.collective_time(kind, size, "dp") == pytest.approx(slow(size), rel=0.01)
    assert cluster.collective_time(kind, 2**35, "dp") == pytest.approx(slow(2**35), rel=0.05)


def each_line(prefix="", suffix=""):
    return lambda text: "\n".join(prefix + line + suffix for line in text.splitlines())


@pytest.mark.parametrize(
    "paste",
    [
        each_line(suffix="\r"),
        each_line("[1,0]<stdout>:"),
        each_line(" 0: "),
        each_line("2025-03-01T10:00:00.123Z "),
        each_line("> "),
        lambda text: f"$ mpirun -np 16 ./build/all_reduce_perf -b 1K -e 4G\n```\n{text}```\nIs this slow?",
        lambda text: text.replace(" ", "\xa0"),
        lambda text: " ".join(text.split()),
        lambda text: text.replace("  ", "\t"),
        lambda text: text.replace("sum  -1", "sum  -1 gpu-0:41:41 [0] NCCL INFO Connected all trees\n", 1),
        lambda text: "\n".join(line for line in text.splitlines() if "Rank 1" not in line),
        lambda text: "\n".join(" ".join(line.split()[:8]) for line in text.splitlines() if "float" in line),
        lambda text: text + text,
        lambda text: re.sub(r"\d+\.\d\d\b", lambda number: f"{float(number[0]):g}", text),  # through a spreadsheet
    ],
)
def test_nccl_tests_output_as_people_paste_it(paste):
    text = nccl_output("all_reduce", 16, 2, slow)
    assert read_nccl_tests(paste(text), 8) == read_nccl_tests(text, 8)


def test_several_runs_in_files_and_in_one_text(tmp_path):
    texts = [nccl_output(kind, 4, 2, slow, named=False) for kind in COLLECTIVES]
    (file := tmp_path / "run 1.log").write_text(texts[0], "utf-16")
    together, apart = read_nccl_tests("".join(texts), 8), read_nccl_tests([file, *texts[1:]], 8)
    assert together == apart and [(found.kind, *found.span) for found in apart] == [(k, 4, 2) for k in COLLECTIVES]


def test_one_measured_collective_tells_the_network_for_the_others():
    true = h100s(16, network="200Gb/s")
    text = nccl_output("all_reduce", 16, 2, lambda size: true.collective_time("all_reduce", size, "dp"))
    told, expected = h100s(8, 8, nccl_tests=text), h100s(8, 8, network="200Gb/s")
    for kind, axis in (("all_gather", "dp"), ("reduce_scatter", ["dp", "tp"]), ("all_reduce", "tp")):
        assert told.collective_time(kind, 2**28, axis) == pytest.approx(
            expected.collective_time(kind, 2**28, axis), rel=0.02
        )
    assert not told.network_is_assumed and h100s(8, 8).network_is_assumed
    assert explorer.Cluster(told.gpu, told.mesh) == told


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("no such file.log", "can't read"),
        ("NCCL WARN unhandled system error\nexit 1", "has no table"),
        (nccl_output("all_reduce", 8, 1, slow).replace("all_reduce_perf", "sendrecv_perf"), "has no table"),
        (nccl_output("all_reduce", 8, 1, slow).replace("-1", "0"), "has no table"),
        (nccl_output("all_reduce", 64, 8, slow, listed=False, sizes=[1024]), "on how many ranks"),
        (nccl_output("all_reduce", 8, 1, slow).replace(" time   algbw", "cputime  algbw"), "without -C 1"),
        (nccl_output("all_reduce", 8, 1, slow).replace("200.15", "1e99"), "1e99 us, which can't be"),
        (3, "takes the output"),
    ],
)
def test_bad_nccl_tests_output(given, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        h100s(8, nccl_tests=given)


def test_a_file_of_each_version_gives_its_own_times_back_and_survives_a_plan_file(tmp_path):
    cluster, measured = explorer.Cluster(FIXTURE, {"x": 2}), read_calibration(FIXTURE)
    matmuls = [row for row in measured.kernels if row.kind == "matmul"]
    errors = sorted(abs(cluster.matmul_time(*row.dims[1:], row.dtype) / row.seconds - 1) for row in matmuls)
    assert errors[len(errors) // 2] < 0.2
    for kind in COLLECTIVES:
        last = max((row for row in measured.collectives if row.kind == kind), key=lambda row: row.nbytes)
        assert cluster.collective_time(kind, last.nbytes, "x") == pytest.approx(last.seconds)
    plan = explorer.solve(mlp_graph(64, 64, 64), cluster, recipe="fsdp")
    plan.save(tmp_path / "plan.json")
    assert explorer.load(tmp_path / "plan.json").cluster == cluster == explorer.Cluster(str(FIXTURE), {"x": 2})
    assert not any("xtrapolated" in note for note in plan.notes)


def test_a_calibration_of_an_unknown_gpu_predicts_shapes_that_it_did_not_time(tmp_path):
    """The published times of a B200 stand in for a run on one."""
    rows = published.table("matmuls").query("gpu == 'B200'")
    kernels = [
        KernelTime("matmul", 2 * r.m * r.n * r.k, 1, "bfloat16", "matmul", (1, r.m, r.n, r.k), False, r.time_us * 1e-6)
        for r in rows[::4].itertuples()
    ]
    kernels += [replace(kernels[-1], dtype="float32", seconds=20 * kernels[-1].seconds)]
    kernels += [KernelTime("stream", 0, 2**30, "float32", "stream", (), False, 2**30 / 6.5e12)]
    calibration = Calibration("Next GPU", "2.13.0", 2**37, 148, 1e-5, None, tuple(kernels), ())
    cluster = explorer.Cluster(write_calibration(calibration, tmp_path / "next"), {"x": 1})
    errors = rows[1::4].apply(lambda r: cluster.matmul_time(r.m, r.n, r.k, "bf16") * 1e6 / r.time_us - 1, axis=1)
    assert errors.abs().median() < 0.08


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data | {"version": 2}, "version 2.*Upgrade"),
        (lambda data: [data], "not a calibration"),
        (lambda data: data | {"host": "fast"}, "damaged: host"),
        (lambda data: data | {"kernels": []}, "damaged"),
        (lambda data: data | {"kernels": [data["kernels"][0] | {"seconds": 0}]}, "damaged: seconds"),
        (lambda data: data | {"collectives": [{}]}, "damaged: it has no"),
    ],
)
def test_a_damaged_file_is_named(damage, message, tmp_path):
    (file := tmp_path / "c.json").write_text(json.dumps(damage(json.loads(FIXTURE.read_text()))))
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.Cluster(file, {"x": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "tpu"}, "Use one of"), ({"seconds": 0}, "above 0"), ({"path": "no/such/c.json"}, "can't write")],
)
def test_calibrate_checks_its_arguments_before_it_measures(options, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.calibrate(**options)


@pytest.mark.sweep
def test_calibrate_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "explorer", "calibrate", "--device", "cpu", "--seconds", "1", "-o", str(tmp_path / "c.json")]
    done = subprocess.run([*torchrun, *command], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("Wrote") == 1, done.stderr
    gpu = explorer.Cluster(tmp_path / "c.json", {"x": 2}).gpu
    assert {"matmul float32", "matmul bfloat16", "matmul float16", "attention float32", "link"} <= set(gpu.measured)
    assert {found.kind for found in gpu.timings} == set(COLLECTIVES)
