"""The plotly figures, shared by the report and the widget."""

import html
from collections import defaultdict
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from explorer.plan.plan import Plan
from explorer.schedule.program import MEMORY_KINDS, Compute
from explorer.units import binary_unit
from explorer.views.folded import TIMES

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, SKY, GREEN, ORANGE, RED, PINK, GREY = "#0072B2", "#56B4E9", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#8A8F98"
_COLOURS = {
    "forward": BLUE,
    "backward": SKY,
    "recompute": ORANGE,
    "optimizer": GREY,
    "communication": GREEN,
    "exposed": RED,
}
_MEMORY_COLOURS = {
    "weights": "#332288",
    "gradients": "#882255",
    "optimizer": GREY,
    "activations": PINK,
    "buffers": "#DDCC77",
}
_TOP_NODES = 20
_MOST_KERNELS = 2500  # drawn one by one; beyond that, a module's consecutive kernels are one bar
_MEMORY_POINTS = 1200


def _text(name: str) -> str:
    """plotly reads tags in labels."""
    return html.escape(name, quote=False)


def _figure(height: int) -> go.Figure:
    """Mid-grey on no background reads on a light page and on a dark one."""
    return go.Figure(
        layout={
            "template": {
                "layout": {
                    name: {
                        "gridcolor": "rgba(128,128,128,0.2)",
                        "zeroline": False,
                        "automargin": True,
                        "ticklabelstandoff": 6,
                    }
                    for name in ("xaxis", "yaxis")
                }
            },
            "height": height,
            "autosize": True,
            "margin": {"l": 10, "r": 20, "t": 10, "b": 10},
            "font": {"family": "system-ui, sans-serif", "color": "#7f8690", "size": 12},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "legend": {"orientation": "h", "y": 1.0, "yanchor": "bottom", "x": 0, "traceorder": "normal"},
            "uirevision": "keep",
        }
    )


def runtime_figure(nodes: pd.DataFrame) -> go.Figure:
    """The folded nodes that take the most time."""
    top = nodes[nodes.total > 0].nlargest(_TOP_NODES, "total")
    labels = [
        _text(name) + (f" ×{count}" if count > 1 else "") for name, count in zip(top.name, top["count"], strict=True)
    ]
    figure = _figure(90 + 22 * len(top))
    for column, label, colour in zip(
        TIMES, ("compute", "recompute", "exposed communication"), (BLUE, ORANGE, RED), strict=True
    ):
        figure.add_bar(
            x=(top[column] * 1e3).tolist(),
            y=list(range(len(top))),
            customdata=labels,
            orientation="h",
            name=label,
            marker_color=colour,
            hovertemplate="%{customdata}<br>%{x:.4g} ms",
        )
    ticks = {"tickvals": list(range(len(top))), "ticktext": labels, "autorange": "reversed", "showgrid": False}
    return figure.update_layout(barmode="stack", xaxis_title="predicted time (ms)", yaxis=ticks)


@dataclass
class _Bar:
    lane: str
    label: str
    start: float
    end: float


def _bars(plan: Plan) -> dict[str, list[_Bar]]:
    """By colour. Compute has one lane, and each set of mesh axes that a collective uses has another."""
    events, graph = plan.simulation.events, plan.graph
    merge = sum(not event.task.link for event in events) > _MOST_KERNELS
    bars: dict[str, list[_Bar]] = defaultdict(list)
    last = None
    for event in events:
        node = graph.nodes[event.instruction.node]
        if event.task.link:
            axes = " × ".join(plan.cluster.axis_names[axis] for axis in event.task.axes)
            bars["communication"].append(
                _Bar(f"over {axes}", f"{event.task.kind} of {plan.subject(event).name}", event.start, event.end)
            )
        elif not event.background:
            again = isinstance(event.instruction, Compute) and event.instruction.recomputed
            kind = "recompute" if again else event.section
            label = node.name if not merge else "optimizer" if kind == "optimizer" else node.module or graph.name
            if last == (kind, label) and event.start == bars[kind][-1].end:
                bars[kind][-1].end = event.end
            else:
                bars[kind].append(_Bar("compute", label, event.start, event.end))
            last = kind, label
    bars["exposed"] = [_Bar("compute", "waiting for communication", *stall) for stall in plan.simulation.stalls]
    return bars


def timeline_figure(plan: Plan) -> go.Figure:
    """Compute and communication, with memory under them on the same time axis."""
    bars = _bars(plan)
    lanes = ["compute", *sorted({bar.lane for bar in bars["communication"]})]
    lane_height, memory_height = 36 * len(lanes), 220
    figure = _figure(lane_height + memory_height + 130)
    for kind, colour in _COLOURS.items():
        if found := bars[kind]:
            figure.add_bar(
                base=[round(bar.start * 1e3, 5) for bar in found],
                x=[round((bar.end - bar.start) * 1e3, 5) for bar in found],
                y=[lanes.index(bar.lane) for bar in found],
                customdata=[_text(bar.label) for bar in found],
                orientation="h",
                width=0.7,
                marker={"color": colour, "line": {"width": 0}},
                name="exposed communication" if kind == "exposed" else kind,
                hovertemplate="%{customdata}<br>from %{base:.5g} to %{x:.5g} ms",
            )
    unit, scale = binary_unit(plan.peak_memory)
    memory = plan.memory()
    # Keep the fullest moment of each stretch, so that the peak is always drawn.
    memory = memory.loc[
        [0, *memory.groupby(memory.index * _MEMORY_POINTS // len(memory)).total.idxmax(), len(memory) - 1]
    ]
    for kind in MEMORY_KINDS:
        figure.add_scatter(
            x=(memory.time * 1e3).round(5).tolist(),
            y=(memory[kind] / scale).round(4).tolist(),
            yaxis="y2",
            legend="legend2",
            name="optimizer state" if kind == "optimizer" else kind,
            stackgroup="memory",
            mode="none",
            line_shape="hv",
            fillcolor=_MEMORY_COLOURS[kind],
            hovertemplate=f"%{{y:.3g}} {unit}",
        )
    top = plan.peak_memory
    if plan.memory_budget < 2 * top:
        top = plan.memory_budget
        figure.add_scatter(
            x=[0, memory.time.iloc[-1] * 1e3],
            y=[top / scale] * 2,
            yaxis="y2",
            legend="legend2",
            name="budget",
            mode="lines",
            line={"color": RED, "dash": "dash", "width": 1},
        )
    split = memory_height / (lane_height + memory_height + 40)
    return figure.update_layout(
        barmode="overlay",
        hovermode="closest",
        xaxis={"title": "predicted time (ms)", "anchor": "y2", "rangemode": "tozero"},
        yaxis={
            "domain": [1 - lane_height / (lane_height + memory_height + 40), 1],
            "range": [len(lanes) - 0.5, -0.5],
            "tickvals": list(range(len(lanes))),
            "ticktext": list(map(_text, lanes)),
            "showgrid": False,
            "fixedrange": True,
        },
        yaxis2={
            "domain": [0, split],
            "title": f"memory ({unit})",
            "range": [0, 1.05 * top / scale],
            "fixedrange": True,
        },
        legend2={"orientation": "h", "y": split, "yanchor": "bottom", "x": 0, "traceorder": "normal"},
    )
