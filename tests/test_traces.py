import gzip
import json
import random

import pytest
import torch

import explorer
from explorer.traces.predicted import simulated_timeline
from explorer.traces.timeline import Span, Timeline
from tests.helpers import h100s, mlp_graph

EPOCH = 1_700_000_000_000_000  # microseconds
GEMM, ADD = "ampere_sgemm_128x64_nn", "void at::native::vectorized_elementwise_kernel<4, add>(int)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(category, name, start, length, thread=1, **args):
    """A whole number of microseconds counts from a date, as older profilers' do."""
    at = EPOCH + start if isinstance(start, int) else start
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, "ts": at, "dur": length, "args": args}


def kernel(name, start, length, launched=None, **args):
    """A kernel, and the host's call that launched it."""
    link = {"correlation": f"{name}{start}"}
    launch = [] if launched is None else [event("cuda_runtime", "cudaLaunchKernel", launched, 1, **link)]
    return [event("kernel", name, start, length, thread=7, **link, **args), *launch]


def step(number, start, length):
    return [event("user_annotation", f"ProfilerStep#{number}", start, length)]


@pytest.fixture
def write(tmp_path):
    def write(*groups, **top):
        path = tmp_path / "trace.json"
        path.write_text(json.dumps({"traceEvents": [item for group in groups for item in group], **top}))
        return path

    return write


def microseconds(timeline):
    times = timeline.compute_time, timeline.comm_time, timeline.exposed_comm_time, timeline.idle_time
    return [round(time * 1e6, 3) for time in times]


@pytest.mark.parametrize("seed", range(20))
def test_times_are_those_of_counting_each_microsecond(write, seed):
    rng = random.Random(seed)
    spans = [(rng.choice([GEMM, ADD, ALL_REDUCE]), rng.randrange(200), rng.randrange(25)) for _ in range(25)]
    busy = {name: {t for n, at, length in spans if n == name for t in range(at, at + length)} for name, *_ in spans}
    compute, comm = busy[GEMM] | busy[ADD], busy[ALL_REDUCE]
    first, last = min(at for _, at, _ in spans), max(at + length for _, at, length in spans)
    ignored = [event("gpu_memcpy", "Memcpy DtoD", first, last - first), event("gpu_user_annotation", "nccl:x", 0, 900)]
    trace = explorer.read_trace(write(ignored, *(kernel(*span) for span in spans)))
    assert microseconds(trace) == [len(compute), len(comm), len(comm - compute), last - first - len(compute | comm)]
    assert isinstance(trace, Timeline) and [span.start for span in trace] == sorted(span.start for span in trace)


def test_other_forms_of_the_file_read_alike(write):
    path = write(kernel(GEMM, 0, 10), kernel(ALL_REDUCE, 5, 10), [{"ph": "M", "name": "process_name"}, None])
    text, expected = path.read_text(), explorer.read_trace(path)
    old = [item | {"cat": "Kernel", "ts": str(item["ts"])} for item in json.loads(text)["traceEvents"][:2]]
    for data in (
        gzip.compress(text.encode()),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        json.dumps(old).encode(),
    ):
        path.write_bytes(data)
        assert explorer.read_trace(str(path)) == expected
    assert microseconds(expected) == [10, 10, 5, 0]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ncclAllReduceRingLLKernel_sum_f32(ncclColl)", "all_reduce"),
        ("ncclKernel_AllGather_RING_LL_Sum_int8_t(ncclWorkElem)", "all_gather"),
        ("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevComm*)", "reduce_scatter"),
        ("_Z40ncclDevKernel_Reduce_Sum_f32_RING_LL24ncclDevKernelArgsStorage", "reduce"),
        ("ncclSymkDevKernel_AllGather_STMC(ncclSymkDevWorkArgs4K)", "all_gather"),
        ("ncclDevKernel_SendRecv(ncclDevComm*)", "send_recv"),
        ("ncclDevKernel_Generic_4(ncclDevKernelArgsStorage<4096ul>)", "collective"),
        ("rccl_main_kernel(ncclDevComm*, unsigned long, ncclWork*)", "collective"),
        ("void rcclGenericKernel<2, false>(ncclDevKernelArgsStorage<4096ul>)", "collective"),
        ("mscclKernel_Sum_half_LL_false(ncclDevComm*)", "collective"),
        ("triton_poi_fused_all_reduce_mm_3", "other"),
        ("void fbgemm_gpu::permute_2D_data_kernel<int>(ncclKernelLike*)", "other"),
        ("void pytorch_flash::flash_fwd_kernel<cutlass::gemm::Shape>(Params)", "attention"),
        ("sm80_xmma_wgrad_implicit_gemm_indexed_tf32", "convolution"),
        ("void convert_kernel<float>()", "other"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "matmul"),
        ("Cijk_Alik_Bljk_SB_Bias_AS_SAV_UserArgs_MT64x16x32", "matmul"),
    ],
)
def test_a_kernel_is_known_by_its_name(write, name, kind):
    assert explorer.read_trace(write(kernel(name, 0, 5)))[0].kind == kind


def test_the_call_that_launched_a_kernel_says_more_than_its_name(write):
    sizes = {
        "Collective name": "_reduce_scatter_base",
        "In msg nelems": 800,
        "Out msg nelems": 100,
        "dtype": "BFloat16",
    }
    path = write(
        [event("cpu_op", "aten::convolution", 0, 10), event("cpu_op", "aten::mm", 2, 5)],
        kernel(GEMM, 100, 5, launched=3),
        [event("cpu_op", "aten::convolution", 11, 10, thread=2)],
        kernel(GEMM, 110, 5, launched=12),
        [event("user_annotation", "nccl:all_to_all", 30, 5)],
        kernel("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 120, 5, launched=31),
        kernel("rccl_main_kernel", 130, 5, **sizes),
        [event("user_annotation", "Optimizer.step#AdamW.step", 40, 5)],
        kernel(ADD, 140, 5, launched=41),
    )
    found = [(span.kind, span.nbytes) for span in explorer.read_trace(path)]
    assert found == [("convolution", 0), ("matmul", 0), ("all_to_all", 0), ("reduce_scatter", 1600), ("optimizer", 0)]


def test_a_kernel_belongs_to_the_step_that_launched_it(write):
    behind = [
        kernel(GEMM, 10, 140, launched=5),
        kernel(ADD, 150, 30, launched=90),
        kernel(GEMM, 185, 100, launched=110),
    ]
    trace = explorer.read_trace(write(step(7, 0, 100), step(8, 100, 100), step(9, 200, 1), *behind))
    assert {number: microseconds(found) for number, found in trace.steps.items()} == {
        7: [170, 0, 0, 10],
        8: [100, 0, 0, 5],
    }


def test_with_no_marks_the_optimizer_ends_a_step(write):
    calls = [event("user_annotation", f"Optimizer.step#{name}.step", at, 2) for at, name in enumerate("A  B      A  B")]
    kernels = [kernel(GEMM, 20 + 10 * at, at + 1, launched=at) for at in (0, 3, 8)]
    trace = explorer.read_trace(write([call for call in calls if "# ." not in call["name"]], *kernels))
    assert [len(found) for found in trace.steps.values()] == [2, 1]


def test_one_of_several_gpus_is_read(write):
    path = write(kernel(GEMM, 0, 5, device=0), kernel(GEMM, 1, 9, device=3), deviceProperties=[{"id": 3, "name": "T4"}])
    trace = explorer.read_trace(path)
    assert (microseconds(trace)[0], trace.device) == (9, "T4") and "GPU 3" in trace.notes[0]
    assert microseconds(explorer.read_trace(path, device=0))[0] == 5
    with pytest.raises(explorer.ExplorerError, match="Use one of: 0, 3"):
        explorer.read_trace(path, device=1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (b'{"traceEvents": [{"ph"', "cut short"),
        (b"[" * 10**6, "not JSON"),
        (gzip.compress(b"{}" * 999)[:20], "gzip file that is cut short"),
        (b'{"format": "explorer-plan"}', "not a profiler trace"),
        (b'[{"ph": "X", "cat": "kernel", "name": "k", "ts": 1, "dur": NaN}]', "event 0, the kernel 'k'"),
        (b'[{"ph": "X", "cat": "kernel", "name": "k", "ts": 1e308, "dur": 1e308}]', "the kernel 'k'"),
        (b'[{"ph": "X", "name": "ProfilerStep#2", "ts": 1, "dur": null}]', "the mark 'ProfilerStep#2'"),
        (None, "can't read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_says_what_is_wrong(tmp_path, data, message):
    if data is not None:
        (tmp_path / "trace.json").write_bytes(data)
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.read_trace(tmp_path / "trace.json")


def test_a_real_trace_of_a_cpu_says_what_to_record(tmp_path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.ones(4, 4) @ torch.ones(4, 4)
    profiler.export_chrome_trace(str(tmp_path / "cpu.json"))
    with pytest.raises(explorer.ExplorerError, match=r"no GPU kernels.*ProfilerActivity\.CUDA"):
        explorer.read_trace(tmp_path / "cpu.json")
    with pytest.raises(explorer.ExplorerError, match=r"is a folder.*cpu\.json"):
        explorer.read_trace(tmp_path)


@pytest.fixture(scope="module")
def plan():
    return explorer.solve(mlp_graph(4096, *[2048] * 4), h100s(8), recipe="fsdp", grad_accum=2)


def traced(plan, number, start, slow_matmuls=1.0):
    """The events of a step that goes as predicted, but for its matmuls."""
    names = {"matmul": GEMM, "other": ADD, "optimizer": "multi_tensor_apply_kernel<FusedAdamMathFunctor>"}
    events = step(number, start, plan.step_time * 1e6)
    for span in simulated_timeline(plan, plan.simulation):
        length = span.time * 1e6 * (slow_matmuls if span.kind == "matmul" else 1)
        events += kernel(names.get(span.kind, f"ncclDevKernel_{span.kind}"), start + span.start * 1e6, length)
    return events


def test_the_predicted_timeline_has_the_plans_figures(plan):
    timeline = simulated_timeline(plan, plan.simulation)
    assert [timeline.duration, timeline.compute_time, timeline.exposed_comm_time, timeline.idle_time] == pytest.approx(
        [plan.step_time, plan.compute_time, plan.exposed_comm_time, 0]
    )
    assert sum(span.nbytes for span in timeline) == 2 * plan.collectives().bytes.sum()
    assert max(span.end for span in timeline) == pytest.approx(plan.step_time)


def test_a_step_is_compared_kind_by_kind(write, plan, recwarn):
    about = {"distributedInfo": {"world_size": 8}, "deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]}
    path = write(traced(plan, 3, 0.0), traced(plan, 4, 1e6, slow_matmuls=0.5), **about)
    same = plan.compare(path, step=3)
    table = same.table().set_index("name")
    assert same.matched and not recwarn and table.difference.abs().max() < 1e-8
    assert {"matmul", "optimizer", "all_gather", "reduce_scatter", "exposed communication", "idle"} < set(table.index)
    faster = plan.compare(explorer.read_trace(path), step=4)
    assert faster.table().set_index("name").measured["matmul"] == pytest.approx(table.predicted["matmul"] / 2)
    assert faster.differences().name[0] == "matmul" and "Step 4 of trace.json" in repr(faster)
    with pytest.raises(explorer.ExplorerError, match=r"no step 0 .*Use one of: 3, 4"):
        plan.compare(path, step=0)
    with pytest.raises(explorer.ExplorerError, match="takes a profiler trace's path"):
        plan.compare(Timeline((Span("x", "other", 0, 1),), 1))


def test_a_trace_of_another_job_says_why_it_does_not_match(write, plan):
    about = {"distributedInfo": {"world_size": 128}, "deviceProperties": [{"id": 0, "name": "NVIDIA A100-SXM4-40GB"}]}
    path = write(kernel("cudnn_fprop", 0, 10**6), kernel("ncclKernel_SendRecv", 2 * 10**6, 10**6), **about)
    with pytest.warns(explorer.ExplorerWarning, match="does not match"):
        found = plan.compare(path)
    reasons = ["on NVIDIA A100", "128 ranks", "convolution and the plan none", "matmul and the trace none", "pipeline"]
    assert not found.matched and all(reason in " ".join(found.mismatches) for reason in [*reasons, "grad_accum=2"])
    assert all(note in " ".join(found.notes) for note in ("marks no steps", "no optimizer step", "idle for 33%"))
    with pytest.raises(explorer.ExplorerError, match="marks no steps"):
        plan.compare(path, step=1)
