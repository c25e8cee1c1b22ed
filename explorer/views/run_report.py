"""A measurement as HTML: a replay, a profiler trace, or a trace beside a plan."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from explorer.frames import data_frame
from explorer.plan.summary.headline import Figure
from explorer.runtime.replay.run import Run
from explorer.traces.compare import Comparison
from explorer.traces.rows import Row, largest
from explorer.traces.timeline import COMM_KINDS, COMPUTE_KINDS, MEMCPY, Timeline
from explorer.traces.trace import Trace
from explorer.units import format_bytes, format_time
from explorer.views.page import Page, Section, page_of
from explorer.views.run_figures import memory_figure, timelines_figure, times_figure

_PREDICTED = ("predicted compute", "predicted collectives")
_MEASURED = ("measured compute", "measured collectives")
_RED = "Red is time in which the device only waits for communication. Drag to zoom, double-click to reset."
_TOP = 15


def measurement_page(thing: Run | Comparison | Trace) -> Page:
    if isinstance(thing, Run):
        return _run_page(thing)
    return _comparison_page(thing) if isinstance(thing, Comparison) else _trace_page(thing)


def _difference(row: Row) -> str:
    if not row.difference or row.measured is None:
        return ""
    ratio = f" ({row.measured / row.predicted:,.2f}×)" if row.predicted and row.measured else ""
    return f"{'+' if row.difference > 0 else '-'}{format_time(abs(row.difference))}{ratio}"


def _table(rows: Sequence[Row], what: str) -> pd.DataFrame:
    measured = ["not measured" if row.measured is None else format_time(row.measured) for row in rows]
    return data_frame(
        {
            what: [row.name for row in rows],
            "Measured": measured,
            "Predicted": [format_time(row.predicted) for row in rows],
            "Difference": list(map(_difference, rows)),
        }
    )


def _calls(timeline: Timeline, kind: str) -> str:
    if kind not in COMM_KINDS:
        return ""
    sizes = [span.nbytes for span in timeline.by_kind.get(kind, ())]
    return f"{len(sizes):,}" + (f", of {format_bytes(sum(sizes))}" if sizes and all(sizes) else "")


def _kinds_section(rows: Sequence[Row], measured: Timeline | None, predicted: Timeline) -> Section:
    table = _table(rows, "Kind")
    table["Kind"] = [f"\xa0\xa0\xa0{row.name}" if row.name in COMPUTE_KINDS + COMM_KINDS else row.name for row in rows]
    if measured is not None and (measured.comm_time or predicted.comm_time):
        table["Calls, measured"] = [_calls(measured, row.name) for row in rows]
        table["Calls, predicted"] = [_calls(predicted, row.name) for row in rows]
    text = "A measured collective includes its wait for the slowest rank." if measured and measured.comm_time else ""
    return Section("Time by kind", text, table)


def _run_page(run: Run) -> Page:
    plan = run.plan
    if run.alone:
        lanes, about = ("measured compute", "modelled collectives"), "Measured kernels, in a simulated step."
    else:
        lanes = _MEASURED
        about = "The first rank, in a further step in which each instruction was watched. That slows it a little."
    counted = "peak of live storage" if run.device == "CPU" else "allocator's peak of live tensors"
    costliest = sorted(run.node_rows, key=lambda row: -max(row.measured or 0, row.predicted))[:_TOP]
    repeats = "A row with ×n stands for n repeats, and its time covers them all."
    sections = [
        Section("Timelines", f"{about} {_RED}", timelines_figure({_PREDICTED: run.predicted, lanes: run.timeline})),
        Section("Largest misses", repeats, _table(largest(run.node_rows, 10), "Node")),
        _kinds_section(run.rows, None if run.alone else run.timeline, run.predicted),
        Section("Time of the costliest nodes", "", times_figure(costliest)),
        Section(
            "Peak memory",
            f"Measured as the {counted}.",
            memory_figure(run.peak_memory, plan.peak_memory, plan.memory_budget),
        ),
    ]
    facts = [run.sentence]
    if len(run.step_times) > 1:
        ends = " to ".join(format_time(pick(run.step_times)) for pick in (min, max))
        facts.append(f"The {len(run.step_times)} timed steps took {ends}.")
    if run.loss is not None:
        facts.append(f"The first loss was {run.loss:.6g}.")
    if run.max_error is not None:
        facts.append(f"The largest relative error against {run.checked_against} is {run.max_error:.1e}.")
    return page_of(run.title, sections, sentence=" ".join(facts), figures=run.figures, notes=run.notes)


def _figures(measured: Timeline, predicted: Timeline | None, whole: str) -> list[Figure]:
    names = {
        whole: "duration",
        "Compute time": "compute_time",
        "Exposed communication": "exposed_comm_time",
        "Idle time": "idle_time",
    }
    return [
        Figure(
            f"{title}, measured",
            format_time(getattr(measured, name)),
            "" if predicted is None else f"{format_time(getattr(predicted, name))} predicted",
        )
        for title, name in names.items()
    ]


def _kernels_section(timeline: Timeline) -> Section:
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for span in timeline:
        if span.kind != MEMCPY:
            times[span.node, span.kind].append(span.time)
    top = sorted(times.items(), key=lambda item: -sum(item[1]))[:_TOP]
    rows = [
        (name if len(name) <= 120 else f"{name[:119]}…", kind, f"{len(each):,}", format_time(sum(each)))
        for (name, kind), each in top
    ]
    return Section("Costliest kernels", "", data_frame(rows, columns=["Kernel", "Kind", "Calls", "Measured"]))


def _comparison_page(comparison: Comparison) -> Page:
    measured, predicted, trace = comparison.measured, comparison.predicted, comparison.trace
    sections = [
        Section("Timelines", _RED, timelines_figure({_PREDICTED: predicted, _MEASURED: measured})),
        Section("Largest differences", "", times_figure(comparison.largest())),
        _kinds_section(comparison.rows, measured, predicted),
        _kernels_section(measured),
    ]
    where = f"Measured on {trace.device}" if trace.device else "The trace does not name its GPU"
    return page_of(
        comparison.title,
        sections,
        sentence=f"{where}; predicted for {comparison.plan.cluster.gpu.name}.",
        figures=_figures(measured, predicted, "Step time"),
        notes=[*(f"Does not match: {reason}" for reason in comparison.mismatches), *comparison.notes],
    )


def _trace_page(trace: Trace) -> Page:
    sections = [Section("Timeline", _RED, timelines_figure({("compute", "collectives"): trace}))]
    if trace.steps:
        figures = {number: _figures(step, None, "Step time") for number, step in trace.steps.items()}
        rows = [{"Step": number} | {f.label: f.value for f in of_step} for number, of_step in figures.items()]
        sections.append(Section("Steps", "", data_frame(rows)))
    sentence = f"Measured on {trace.device}." if trace.device else ""
    return page_of(
        trace.name,
        [*sections, _kernels_section(trace)],
        sentence=sentence,
        figures=_figures(trace, None, "Duration"),
        notes=trace.notes,
    )
