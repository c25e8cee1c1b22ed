"""A `Run`: what it measures in each mode, its file and its report; and the options of a replay."""

import json
import math
import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import explorer
from explorer.cli import main
from explorer.runtime.collectives.cuts import cut_of
from explorer.runtime.collectives.staging import for_group
from explorer.runtime.kernels import compiled
from explorer.runtime.launch.spawn import on_ranks
from explorer.runtime.replay.measure import Job, measure
from explorer.sharding import conversion
from explorer.sharding.layout import Layout
from explorer.traces.timeline import COMM_KINDS
from tests.browser import BARS, chromium, watched_page
from tests.helpers import Step, assert_matches, h100s, mlp, mlp_graph, one_device, random_plan
from tests.models import MODELS, call
from tests.test_traces import GEMM, kernel, step

pytestmark = pytest.mark.slow

DATA = Path(__file__).parent / "data"
HOSTILE = "</script><img src=x onerror=alert(1)>"


@torch.library.custom_op("runs::slow", mutates_args=())
def slow(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.25)
    return x.clone()


slow.register_fake(torch.empty_like)


class Recording:
    """FSDP2's interface, on buffers that are reused and that start as NaN. Its calls return before they are done."""

    def __init__(self):
        self.buffers, self.calls = {}, []

    def allocate(self, size, *, dtype, device):
        return self.buffers.setdefault((*size, dtype), torch.empty(size, dtype=dtype, device=device)).fill_(math.nan)

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        ours = {buffer.untyped_storage().data_ptr() for buffer in self.buffers.values()}
        assert {output_tensor.untyped_storage().data_ptr(), input_tensor.untyped_storage().data_ptr()} <= ours
        self.calls.append(max(output_tensor.nbytes, input_tensor.nbytes))
        if op is None:
            return dist.all_gather(list(output_tensor.chunk(group.size())), input_tensor.clone(), group, async_op=True)
        dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


def example():
    torch.manual_seed(0)
    return mlp(6, 9, 9, 9, 5, bias=True, device="cpu"), (torch.randn(8, 6),), {}


def _on_two_ranks(plan, device):
    own = explorer.Communication(all_gather=Recording(), reduce_scatter=Recording())
    communications = {"plain": None, "own": own, "allocator": explorer.Communication(process_group_allocator=True)}
    found = {name: measure(plan, Job("all_ranks", 1, True, None, c), device) for name, c in communications.items()}
    # Tracing is ours to get right, and it is quick. The sweep lets torch.compile generate its code too.
    handed, torch.compile = [], lambda function, **options: handed.append(function) or function
    found["compiled"] = measure(
        replace(plan, settings=replace(plan.settings, compile=True)), Job("all_ranks", 1, True), device
    )
    return found, own.all_gather.calls, own.reduce_scatter.calls, len(handed)


@pytest.fixture(scope="module")
def plan():
    return explorer.solve(explorer.capture(*example()), h100s(2), recipe="fsdp", grad_accum=2)


@pytest.fixture(scope="module")
def pool(plan):
    found, *rest = on_ranks(partial(_on_two_ranks, plan), "cpu", 2, 2)
    return {name: explorer.Run(**vars(measured), plan=plan) for name, measured in found.items()}, *rest


@pytest.fixture
def run(pool):
    return pool[0]["plain"]


def planned(plan, kind):
    return plan.collectives().query("kind == @kind").bytes.tolist()


def test_the_timeline_has_the_plans_nodes_and_its_collectives_in_order(plan, run):
    for kind in ("all_gather", "reduce_scatter"):
        assert [span.nbytes for span in run.timeline if span.kind == kind] == 2 * planned(plan, kind)
    matmuls = [[span.node for span in side if span.kind == "matmul"] for side in (run.timeline, run.predicted)]
    assert matmuls[0] == matmuls[1] and all(0 <= s.start <= s.end <= run.timeline.duration for s in run.timeline)
    assert run.nodes().measured.sum() == pytest.approx(sum(s.time for s in run.timeline if s.kind not in COMM_KINDS))
    assert run.table().set_index("name").loc["step"].tolist()[:2] == [run.step_time, plan.step_time]
    assert run.not_measured == () and "measured on CPU and the plan is for H100" in repr(run)


def test_a_users_collectives_carry_every_gather_and_reduce_scatter(plan, pool):
    runs, gathers, reductions, _ = pool
    assert_matches(one_device(*example()), runs["own"])
    micro_steps = 2 * 3  # of the warm-up, the timed step and the watched one
    assert sorted(gathers) == sorted(micro_steps * planned(plan, "all_gather")) and gathers
    assert reductions == micro_steps * planned(plan, "reduce_scatter")


def test_a_backend_with_no_allocator_says_so(pool):
    assert_matches(one_device(*example()), pool[0]["allocator"])
    assert "the gloo backend has no allocator" in repr(pool[0]["allocator"]) and not pool[0]["plain"].warnings


def test_a_backend_with_an_allocator_gives_the_buffers():
    class Backend:
        def _get_backend(self, device):
            return self

        def supports_tensor_alloc(self, device):
            return True

        def allocate_tensor(self, size, *, dtype, device):
            return torch.full((size,), 7, dtype=dtype, device=device)

    own = for_group(explorer.Communication(process_group_allocator=True), Backend(), torch.device("cpu"))
    for comm in (own.all_gather, own.reduce_scatter):
        assert comm.allocate((2, 3), dtype=torch.int8, device="cpu").tolist() == [7] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"all_gather": print}, "`allocate` method"),
        ({"reduce_scatter": Recording}, "an instance"),
        ({"process_group_allocator": "yes"}, "True or False"),
        ({"process_group_allocator": True, "all_gather": Recording()}, "can't be combined"),
    ],
)
def test_bad_communication_options(options, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.Communication(**options)


def test_compiled_regions_match_one_device_and_keep_the_collectives(pool):
    runs, *_, handed = pool
    assert_matches(one_device(*example()), runs["compiled"])
    moved = [sorted(span.nbytes for span in runs[name].timeline if span.nbytes) for name in ("plain", "compiled")]
    assert handed and moved[0] == moved[1]


def _count_compiled(plans, device):
    runs = [measure(plan, Job("all_ranks", 1, True), device) for plan in plans]
    return runs, torch._dynamo.utils.counters["stats"]["unique_graphs"], len(compiled._FUNCTIONS)


@pytest.mark.sweep
def test_torch_compile_matches_one_device():
    names = ["transformer", "ignored_labels", "batch_norms"]
    plans = [explorer.solve(explorer.capture(*call(name)), h100s(2), recipe="fsdp", compile=True) for name in names]
    runs, graphs, regions = on_ranks(partial(_count_compiled, plans), "cpu", 2, 2)
    for name, run in zip(names, runs, strict=True):
        assert_matches(one_device(*call(name)), run)
    assert graphs == regions > 0


def _traced_only(plans, device):
    torch.compile = lambda function, **options: function
    return [measure(plan, Job("all_ranks", 1, True), device) for plan in plans]


@pytest.mark.sweep
def test_the_regions_of_any_model_and_plan_match_one_device():
    plans = [random_plan(explorer.capture(*call(name)), h100s(2), random.Random(0), compile=True) for name in MODELS]
    for name, run in zip(MODELS, on_ranks(partial(_traced_only, plans), "cpu", 2, 2), strict=True):
        assert_matches(one_device(*call(name)), run)
        assert not run.warnings, name


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
def test_one_rank_measures_its_kernels_and_takes_collectives_from_the_model():
    model = Step(lambda m, x: m.net(slow(x)), net=mlp(512, 512, 512))
    graph = explorer.capture(model, (torch.empty(512, 512, device="meta"),))
    plan = explorer.solve(graph, h100s(64, 8, network="1Mb/s"), recipe="fsdp+tp", grad_accum=2)
    with pytest.warns(explorer.ExplorerWarning, match="measured on CPU and the plan is for H100"):
        run = explorer.run_on_gpus(plan, device="cpu", mode="one_rank", steps=1)
    assert (run.mode, run.loss, run.measured) == ("one_rank", None, ("compute_time", "peak_memory"))
    assert run.compute_time >= 0.25 > plan.compute_time and run.misses().name[0].endswith("slow")
    # The network is so slow that the model's collectives take longer than this whole test.
    assert plan.exposed_comm_time > 100 and run.comm_time == pytest.approx(run.predicted.comm_time, rel=0.1)
    assert run.step_time >= max(run.comm_time, run.compute_time) and "step_time" in run.not_measured
    assert run.peak_memory == pytest.approx(plan.peak_memory, rel=0.05)
    assert run.table().set_index("name").measured.dropna().index.tolist() == ["compute", "matmul", "optimizer", "other"]
    assert "Step time, estimated" in repr(run) and "Communication was not measured" in repr(run)


def test_a_loaded_plan_replays_on_a_checkpoint(tmp_path):
    model, args, _ = example()
    save_file({name: 3 * tensor for name, tensor in model.state_dict().items()}, tmp_path / "model.safetensors")
    plan = explorer.solve(explorer.capture(model, args), h100s(2), recipe="fsdp")
    own = explorer.Communication(all_gather=Recording())
    run = explorer.run_on_gpus(plan, device="cpu", steps=1, check=True, checkpoint=tmp_path, communication=own)
    model.load_state_dict({name: 3 * tensor for name, tensor in model.state_dict().items()})
    assert_matches(one_device(model, args, {}), run)
    with pytest.raises(explorer.ExplorerError, match=r"net\.0\.weight is \[4, 4\], but was saved as \[9, 6\]"):
        explorer.run_on_gpus(explorer.solve(mlp_graph(4, 4, 4), h100s(2)), device="cpu", checkpoint=tmp_path)


@pytest.mark.parametrize(("loss", "error"), [(-2.5, None), (None, math.inf)])
def test_a_result_round_trips(run, tmp_path, loss, error):
    saved = replace(run, loss=loss, max_error=error)
    loaded = explorer.load(saved.save(tmp_path / "run.json"))
    assert (loaded.timeline, loaded.loss, loaded.max_error, loaded.gradients) == (run.timeline, loss, error, None)
    assert repr(loaded) == repr(saved) and loaded.plan.program == run.plan.program


def test_the_first_stored_result_opens():
    run = explorer.load(path := DATA / "run-v1.json")
    assert run.step_time == json.loads(path.read_text())["run"]["step_time"] and run.max_error < 1e-4
    assert run.comm_time > 0 and len(run.misses()) == 10 and "Largest misses" in run._repr_html_()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(version=99), "Upgrade Explorer"),
        (lambda document: document.pop("plan"), "'plan' is missing"),
        (lambda document: document["run"].update(step_time="fast"), "corrupt"),
        (lambda document: document["run"].update(loss="low"), "not a number"),
        (lambda document: document["run"].update(mode="some"), "corrupt"),
        (lambda document: document["run"]["timeline"]["spans"].append({"node": "x", "kind": "dance"}), "dance"),
    ],
)
def test_a_damaged_result_is_refused(run, tmp_path, damage, message):
    damage(document := json.loads(run.save(tmp_path / "run.json").read_text()))
    (tmp_path / "run.json").write_text(json.dumps(document))
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.load(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("extra", "message"),
    [(["--result", "plan.json"], "different files"), (["--result", "no/such.json"], "can't write")],
)
def test_the_shell_checks_its_output_before_it_runs(plan, tmp_path, monkeypatch, capsys, extra, message):
    monkeypatch.chdir(tmp_path)
    before = plan.save("plan.json").read_text()
    assert main(["replay", "plan.json", "--device", "cpu", *extra]) == 1
    assert message in capsys.readouterr().err and (tmp_path / "plan.json").read_text() == before


@pytest.mark.filterwarnings("ignore:.*does not match")
def test_the_reports_draw_both_timelines_and_keep_names_as_text(plan, run, tmp_path):
    events = step(1, 0, 50) + kernel(HOSTILE, 0, 9) + kernel(GEMM, 9, 9) + kernel("ncclKernel_AllReduce", 15, 20)
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events, "deviceProperties": [{"name": HOSTILE}]}))
    trace, both = explorer.read_trace(tmp_path / "trace.json"), {"predicted compute", "measured compute"}
    with chromium() as browser:
        for thing, lanes in [(replace(run, device=HOSTILE), both), (plan.compare(trace), both), (trace, {"compute"})]:
            page = watched_page(browser)
            page.goto(thing.to_html(tmp_path / "report.html").as_uri())
            timelines = page.locator(".js-plotly-plot").first
            timelines.locator(BARS).first.wait_for(state="attached")
            assert lanes <= set(timelines.locator(".ytick text").all_text_contents())
            assert HOSTILE in page.inner_text("body") and page.locator("img").count() == 0
            assert page.problems == [] and len(page.requests_made) == 1


@pytest.mark.parametrize("rows", [512 * 3, 50_257, 100])
def test_uneven_shards_of_many_ranks_take_a_few_copies(rows):
    split, whole = Layout(((0,), ()), (1, 1)), torch.randn(rows, 2)
    cut = cut_of(conversion.Step("all_gather", (0,), split, Layout.replicated(2)), True, (rows, 2), (512,), (0,))
    packed = cut.pack(whole)
    assert all(torch.equal(row[: len(chunk)], chunk) for row, chunk in zip(packed, whole.chunk(512), strict=False))
    assert torch.equal(cut.unpack(packed), whole) and len(cut.stretches) <= 2
