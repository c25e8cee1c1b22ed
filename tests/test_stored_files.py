"""Files that earlier releases wrote. They are never written again, and every release must pass these tests."""

import json
from functools import partial
from pathlib import Path

import pytest

import explorer
from explorer.hardware import calibration_file
from explorer.plan.files import plan_file
from explorer.runtime.replay import run_file
from tests import test_pipeline_training
from tests.helpers import TOLERANCE, one_device, replay_all
from tests.stored_models import batch_of, model_of
from tests.test_torch_source import on_torchrun
from tests.training import assert_same_step, call, check_on

DATA = Path(__file__).parent / "data"
PLANS = {path.stem: path for path in sorted(DATA.glob("plan-v*-*.json"))}
PIPELINE = DATA / "pipeline-v2.json"
RUNS = sorted(DATA.glob("run-v*.json"))
CALIBRATIONS = sorted(DATA.glob("calibration-v*.json"))


def read(path):
    return json.loads(path.read_text("utf-8"))


def model_for(stem):
    return model_of(stem.rpartition("-")[2])


@pytest.mark.parametrize("stem", PLANS)
def test_a_stored_plan_opens_whole_and_is_drawn(stem, tmp_path):
    plan, stored = explorer.load(PLANS[stem]), read(PLANS[stem])["plan"]
    assert (plan.step_time, plan.peak_memory, plan.gap) == (stored["step_time"], stored["peak_memory"], stored["gap"])
    assert plan.simulation.step_time == pytest.approx(plan.step_time) and plan.memory().total.max() == plan.peak_memory
    assert list(plan.notes) == [note if isinstance(note, str) else note["text"] for note in stored["notes"]]
    assert plan.placements.keys() == dict(model_for(stem).named_parameters()).keys()
    report = plan.to_html(tmp_path / "report.html").read_text()
    assert plan.graph.name in report and "vs. best recipe" in report
    again = explorer.load(plan.save(tmp_path / "plan.json"))
    assert (again.program, again.cluster, again.options) == (plan.program, plan.cluster, plan.options)
    assert (again.recipe, repr(again)) == (plan.recipe, repr(plan))


def test_the_stored_plans_replay():
    for stem, run in zip(PLANS, replay_all([explorer.load(path) for path in PLANS.values()]), strict=True):
        assert run.max_error <= TOLERANCE and 3 < run.loss < 6, stem


def loss_of(model, batch):
    output = call(model, **batch)
    return getattr(output, "loss", output)


def trains_as_one_device(stem):
    plan, reference = explorer.load(PLANS[stem]), model_for(stem)
    model = explorer.parallelize(reference, plan)
    for batch in (batch_of(1), batch_of(2, 7, 12)):  # as captured, and at a shape that the plan is carried over to
        assert_same_step(model, reference, partial(loss_of, batch=batch))


@pytest.mark.slow
def test_the_stored_plans_train():
    check_on(4, *(partial(trains_as_one_device, stem) for stem in PLANS))


def pipeline_trains_as_one_device():
    plan, reference = explorer.load(PIPELINE), model_of("pipeline")
    batches = [((), batch) for batch in (batch_of(1), batch_of(2, 7, 12), batch_of(3))]
    test_pipeline_training.assert_same_step(explorer.parallelize(reference, plan), reference, batches)


@pytest.mark.slow
def test_the_stored_pipeline_opens_replays_and_trains(tmp_path):
    plan, stored = explorer.load(PIPELINE), read(PIPELINE)["plan"]
    assert plan.schedule.step_time == pytest.approx(stored["step_time"])
    assert plan.stages().peak_memory.max() == stored["peak_memory"]
    assert {stage.cluster.within for stage in plan.stage_plans} == {plan.cluster.shape}
    assert "zero-bubble" in plan.to_html(tmp_path / "report.html").read_text()
    assert replay_all([plan])[0].max_error <= TOLERANCE
    check_on(4, pipeline_trains_as_one_device)


@pytest.mark.slow
def test_the_stored_fp8_plan_keeps_its_layers_and_software():
    plan = explorer.load(DATA / "fp8-v2.json")
    assert plan.fp8 and plan.settings.fp8_layers == {
        f"blocks.{i}.{name}" for i in range(3) for name in ("qkv", "up", "down")
    }
    assert plan.settings.software == explorer.Software(attention="flash3") and plan.cluster.gpu.kernels.attention
    assert plan.simulation.step_time == pytest.approx(plan.step_time) and replay_all([plan])[0].max_error < 0.1


@pytest.mark.slow
def test_source_from_the_stored_recipes_matches_one_device(tmp_path):
    cases = {}
    for stem, path in PLANS.items():
        if (plan := explorer.load(path)).recipe and not plan.recipe.beyond_stock:
            model, batch = model_for(stem), batch_of(1)
            job = {"model": model, "batch": batch, "one_device": one_device(model, (), batch), "sums": False}
            cases[stem] = plan, job | {"mesh": dict(plan.cluster.mesh), "source": plan.to_torch()}
    errors = {stem: result["error"] for stem, result in on_torchrun(cases, tmp_path).items()}
    assert "plan-v1-recipe" in errors and max(errors.values()) <= TOLERANCE, errors


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_a_stored_run_opens_whole_and_is_drawn(path, tmp_path):
    run, stored = explorer.load(path), read(path)["run"]
    for name in ("mode", "device", "step_time", "peak_memory", "loss", "max_error"):
        assert getattr(run, name) == stored[name]
    assert len(run.timeline) == len(stored["timeline"]["spans"]) and run.compute_time > 0
    assert "Largest misses" in run.to_html(tmp_path / "run.html").read_text()
    again = explorer.load(run.save(tmp_path / "run.json"))
    assert (again.timeline, again.plan.program, repr(again)) == (run.timeline, run.plan.program, repr(run))


@pytest.mark.parametrize("path", CALIBRATIONS, ids=lambda path: path.stem)
def test_a_stored_calibration_gives_its_measured_times(path):
    cluster, stored = explorer.Cluster(path, {"dp": 2}), read(path)
    largest = max((row for row in stored["collectives"] if row["kind"] == "all_gather"), key=lambda row: row["nbytes"])
    assert cluster.collective_time("all_gather", largest["nbytes"], "dp") == pytest.approx(largest["seconds"])
    assert cluster.gpu.memory == stored["memory"]


def test_a_calibration_whose_whole_numbers_have_a_point_reads_the_same(tmp_path):
    stored = DATA / "calibration-v1.json"
    (tmp_path / stored.name).write_text(json.dumps(json.loads(stored.read_text("utf-8"), parse_int=float)))
    assert explorer.Cluster(tmp_path / stored.name, {"dp": 2}) == explorer.Cluster(stored, {"dp": 2})


def test_each_version_of_each_format_has_a_file():
    stored = {(d["format"], d["version"]) for d in map(read, [*PLANS.values(), *RUNS, *CALIBRATIONS])}
    formats = plan_file.FORMAT, run_file.FORMAT, calibration_file.FORMAT
    assert stored == {(each.name, version) for each in formats for version in range(1, each.version + 1)}


@pytest.mark.parametrize("number", ["nan", "inf"])
def test_a_version_1_run_whose_loss_is_not_finite_opens(number, tmp_path):
    document = read(DATA / "run-v1.json")
    document["run"]["loss"] = {"type": "float", "value": number}
    (tmp_path / "run.json").write_text(json.dumps(document))
    assert str(explorer.load(tmp_path / "run.json").loss) == number
