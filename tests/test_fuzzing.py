"""A damaged file is refused on loading, or all that can be done with it works or raises an ExplorerError."""

import json

import pytest

import explorer
from tests.fuzzing import at, crashes_of, fuzz, plan_uses
from tests.test_stored_files import DATA, read
from tests.test_traces import ALL_REDUCE, GEMM, event, kernel, step

_SIZES = {"Collective name": "allreduce", "In msg nelems": 800, "dtype": "Float", "device": 0}
TRACE = {
    "traceEvents": [
        *step(1, 0, 100),
        *step(2, 100, 100),
        event("cpu_op", "aten::mm", 2, 5),
        *kernel(GEMM, 10, 20, launched=3, device=0),
        *kernel(ALL_REDUCE, 120, 30, launched=110, **_SIZES),
    ],
    "deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}],
    "distributedInfo": {"world_size": 2},
}


def assert_no_crash(stem, folder, rounds, **options):
    results = list(fuzz(TRACE if stem == "trace" else read(DATA / f"{stem}.json"), folder, rounds, **options))
    assert [(label, crashes) for label, _, crashes in results if crashes] == []
    assert {loaded for _, loaded, _ in results} == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stem", "rounds"),
    [
        ("plan-v2-calibrated", 40),
        ("plan-v2-recipe", 20),
        ("pipeline-v2", 15),
        ("run-v1", 60),
        ("calibration-v1", 30),
        ("trace", 30),
    ],
)
def test_damaged_files_are_refused_or_usable(stem, rounds, tmp_path):
    assert_no_crash(stem, tmp_path, rounds)


@pytest.mark.sweep
@pytest.mark.parametrize("stem", ["trace", *(path.stem for path in sorted(DATA.glob("*-v[0-9]*.json")))])
def test_many_damaged_files_are_refused_or_usable(stem, tmp_path):
    assert_no_crash(stem, tmp_path, 500, seed=1, replay_every=25)


@pytest.mark.slow
def test_a_plan_that_lacks_an_enclosing_module_is_usable(tmp_path):
    document = read(DATA / "plan-v1-experts.json")
    del document["plan"]["graph"]["modules"]["model.layers"]
    (tmp_path / "plan.json").write_text(json.dumps(document))
    plan = explorer.load(tmp_path / "plan.json")
    assert crashes_of(plan_uses(plan, plan, tmp_path)) == []


def test_a_name_with_half_a_surrogate_pair_stays_in_the_tables(tmp_path):
    document = read(DATA / "plan-v2-calibrated.json")
    for node in document["plan"]["graph"]["nodes"]:
        node["source"] = "\udce9.py:1"  # as Python reads a file name that is not UTF-8
    (tmp_path / "plan.json").write_text(json.dumps(document))
    assert set(explorer.load(tmp_path / "plan.json").nodes().source) == {"\udce9.py:1"}


def node_of(plan, op):
    return next(node for node in plan["graph"]["nodes"] if node["op"] == op)


def set_argument(op, name, value):
    return lambda plan: node_of(plan, op).update(args=list((dict(node_of(plan, op)["args"]) | {name: value}).items()))


def put(*keys, value):
    return lambda plan: at(plan, keys[:-1]).__setitem__(keys[-1], value)


def set_axes(axes):
    def damage(plan):
        tasks = (task for item in plan["programs"][0]["backward"] for task in item.get("tasks", ()))
        next(task for task in tasks if task["link"])["axes"] = axes

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (set_argument("aten.permute.default", "dims", [None, 0]), "that aten.permute.default does not take"),
        (set_argument("aten.permute.default", "dims", [10**400]), "which is no argument"),
        (set_argument("explorer.matmul", "equation", "x"), "that explorer.matmul does not take"),
        (set_argument("aten.ne.Scalar", "other", ""), "that aten.ne.Scalar does not take"),
        (lambda plan: node_of(plan, "aten.div.Tensor")["args"][0].__setitem__(0, "x"), "div.Tensor does not take"),
        (set_argument("aten._log_softmax.default", "dim", 2**62), "_log_softmax.default does not take"),
        (set_argument("gradient", "target", 10**6), "has no target"),
        (put("cluster", "gpu", "kernels", "sustained", value=0), "sustained is 0"),
        (put("cluster", "gpu", "timings", 0, "points", value=[]), "a measurement is malformed"),
        (put("cluster", "gpu", "stream_times", value=[[2, 1], [2, 1]]), "sizes are out of order"),
        (put("cluster", "mesh", value=[["dp", 4], ["dp", 4]]), "mesh has a key twice"),
        (put("graph", "modules", 0, 0, value="x"), "its modules are not those of its nodes"),
        (put("settings", "grad_accum", value=10**12), "grad_accum is 1000000000000, which is out of range"),
        (put("settings", "reduce_dtype", value="x"), "'x' is not a dtype"),
        (put("peak_memory", value=-1), "peak_memory is -1"),
        (put("programs", 0, "accumulator_bytes", value=2**62), "its state is larger than its peak"),
        (set_axes([]), "a task has wrong axes"),
        (set_axes([0, 0]), "a task has wrong axes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_that_would_show_only_later_is_refused_on_loading(damage, message, tmp_path):
    damage((document := read(DATA / "plan-v2-calibrated.json"))["plan"])
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(explorer.ExplorerError, match=f"is corrupt: .*{message}"):
        explorer.load(tmp_path / "plan.json")
