"""The published runs with every kind of parallelism, and the command that rebuilds a table of them."""

import csv
import io
import math
import subprocess
import sys
from pathlib import Path

import pytest

import explorer
from explorer.hardware.published import PUBLISHED
from tests.benchmarks import choices, kernel_fits, parallel_runs, published, steps
from tests.benchmarks.run_settings import MEASURED, Row, layout_of, options_of, shape_of

TABLE = published.table("parallel_runs").set_index("id", drop=False)
SMALL = {"id": "small", "gpu": "h100", "gpus": "8", "layers": "4", "hidden": "256", "heads": "8", "vocab": "512"}
SMALL |= {"seq_len": "256", "global_batch": "16"}
MIXTURE = {"experts": "8", "expert_ffn": "128", "framework": "Megatron-LM"}


@pytest.mark.parametrize(
    "name, tolerance",
    [
        ("simu-llama3-70b-l12-tp1-pp2-dp4-mbc8", 0.1),
        ("simu-llama3-70b-l12-tp2-cp4-pp1-dp1-seq131072-mbc4", 0.1),
        ("simu-deepseekv2-tp1-ep8-pp1-dp8-l4-mbc8", 0.1),
        ("dgxc-grok1-x32-fp8", 0.1),
    ],
)
def test_a_published_run_is_predicted(name, tolerance):
    (plan, repeats), row = steps.rebuilt(name), TABLE.loc[name]
    assert 1e3 * repeats * plan.step_time == pytest.approx(row.step_time_ms, rel=tolerance)
    if row.peak_kind == "active":
        assert plan.peak_memory / 2**30 == pytest.approx(row.peak_gib, rel=0.04)
    assert name in [run.id for run in plan.similar_runs]


def test_every_row_has_settings_and_a_stored_error():
    for file in ("parallel_runs", "choices"):
        for row in parallel_runs.rows_in(published.FOLDER / f"{file}.csv"):
            mesh, _ = layout_of(row, shape := shape_of(row))
            assert explorer.Cluster("h100", mesh).n_gpus == row.count("gpus") and row.cells.keys().isdisjoint(MEASURED)
            assert options_of(row, shape)["grad_accum"] * row.flushes * row.batch == row.count("global_batch")
    assert [run.id for run in PUBLISHED] == steps.runs().id.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        {"family": "nemotron", "tp": "2", "cp": "2", "cp_kind": "p2p", "dp_sharding": "zero2", "recompute": "2_layers"},
        {
            "family": "gpt",
            "pp": "2",
            "pp_schedule": "gpipe",
            "tp": "2",
            "sequence_parallel": "0",
            "matmul_dtype": "fp16",
        },
        {"dp_sharding": "hsdp", "gpus_per_node": "4", "recompute": "every_2nd_layer", "matmul_dtype": "fp8"},
        MIXTURE | {"family": "gpt_oss", "ep": "8", "pp_schedule": "1f1b", "recompute": "moe_act"},
        MIXTURE | {"family": "deepseek_v3", "tp": "2", "ep": "4", "recompute": "mla_up_proj+mlp", "dense_layers": "1"},
        MIXTURE | {"family": "mixtral", "tp": "2", "cp": "2", "ep": "8", "sequence_parallel": "0", "recompute": "moe"},
        MIXTURE | {"pp": "2", "virtual_stages": "3", "pp_schedule": "interleaved_zero_bubble", "tp": "2"},
    ],
    ids=range(7),
)
@pytest.mark.slow
def test_settings_that_no_published_row_has_are_built(cells):
    _, time, peak, reason = parallel_runs.predicted(Row(SMALL | cells))
    assert not reason and float(time) > 0 and float(peak) >= 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "dp, cp, tp, ep, notes, of_one_expert",
    [(1, 4, 2, 4, "", 2), (2, 2, 2, 4, "experts also split by tp", 2), (2, 2, 2, 4, "", 1), (1, 2, 4, 2, "", 4)],
)
def test_experts_are_split_as_the_row_says(dp, cp, tp, ep, notes, of_one_expert):
    degrees = {"dp": str(dp), "cp": str(cp), "tp": str(tp), "ep": str(ep), "notes": notes}
    row = Row(SMALL | MIXTURE | degrees | {"layers": "1"})
    mesh, recipe = layout_of(row, shape_of(row))
    assert math.prod(mesh[axis] for axis in recipe.expert_axis) == ep
    assert (mesh["tp"] if recipe.expert_tensor_parallel else 1) == of_one_expert
    assert not parallel_runs.predicted(row)[-1]


@pytest.mark.slow
def test_the_command_prints_only_csv_and_reads_no_measurement(tmp_path):
    rows = [SMALL | {"step_time_ms": time} for time in ("1", "99999")]
    rows += [SMALL | {"id": "a, b", "gpu": "abacus"}, SMALL | {"hidden": ""}, SMALL | {"tp": "3"}]
    with open(path := tmp_path / "runs.csv", "w", encoding="utf-8-sig", newline="") as file:  # as Excel saves it
        writer = csv.DictWriter(file, [*SMALL, "step_time_ms", "tp"])
        writer.writerows([dict(zip(writer.fieldnames, writer.fieldnames, strict=True)), *rows, {}])
    command = [sys.executable, "-m", "tests.benchmarks.parallel_runs", str(path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    first, second, *refused = csv.DictReader(io.StringIO(done.stdout))
    assert list(first) == ["id", "step_time_ms", "peak_gib", "reason"] and first == second and not first["reason"]
    for row, cause in zip(refused, ("abacus", "hidden is blank", "gpus is not"), strict=True):
        assert cause in row["reason"] and not row["step_time_ms"]
    assert refused[0]["id"] == "a, b"


@pytest.mark.parametrize(
    "kind, most", [("attention", 0.06), ("fp8", 0.1), ("grouped", 0.15), ("layers", 0.15), ("loss", 0.1)]
)
def test_kernels_are_near_their_measurements(kind, most):
    rows = kernel_fits.rows_of(kind)
    assert (kernel_fits.times(rows) / rows.time_us - 1).abs().median() < most


def test_the_typical_error_is_that_of_runs_with_the_same_traits():
    dense, _ = steps.rebuilt("simu-llama3-70b-l12-tp4-pp1-dp2-mbc8")
    assert dense.traits == () and {run.traits for run in dense.similar_runs} == {()}
    errors = sorted(abs(run.error) for run in dense.similar_runs)
    assert errors[len(errors) // 2 - 1] <= dense.typical_error <= errors[len(errors) // 2]
    assert f"on {len(errors)} published runs like it" in repr(dense)
    unlike = explorer.solve(dense.graph, dense.cluster, **dense.options | {"optimizer": "adafactor"})
    assert not unlike.similar_runs and unlike.typical_error > 2 * dense.typical_error
    assert "no such work was measured" in repr(unlike)


@pytest.mark.sweep
def test_the_predicted_choice_is_near_the_best():
    assert choices.is_within_target(choices.studies(choices.predictions()))
