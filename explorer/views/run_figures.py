"""The figures of a measurement: timelines on one axis, and bars beside the prediction's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from explorer.traces.rows import Row
from explorer.traces.timeline import COMM_KINDS, COMPUTE_KINDS, Span, Timeline
from explorer.units import binary_unit, format_bytes, format_time
from explorer.views.theme import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, YELLOW, label

_COLOURS = {"matmul": BLUE, "attention": PINK, "convolution": YELLOW, "other": SKY, "optimizer": GREY}
_COLOURS |= dict.fromkeys(COMM_KINDS, "#117733") | {"all_gather": GREEN, "reduce_scatter": "#999933"}
_COLOURS |= {"all_reduce": "#6655BB", "all_to_all": ORANGE, "exposed": RED}
_LEGEND = {"other": "other compute", "exposed": "exposed communication"}
_MOST_BARS = 3000  # in a lane
_LONGEST_NAME = 70


def _short(name: str) -> str:
    """A kernel's name can run to thousands of characters."""
    return label(name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…")


def _thinned(spans: Sequence[Span], duration: float) -> Iterator[Span]:
    """Where there are too many to draw, neighbours that are too short to see become one, of their main kind."""
    if len(spans) <= _MOST_BARS:
        yield from spans
        return
    least, group = duration / _MOST_BARS, list(spans[:1])
    for span in [*spans[1:], None]:
        if span is not None and span.end - group[0].start < least:
            group.append(span)
            continue
        times: dict[str, float] = defaultdict(float)
        for member in group:
            times[member.kind] += member.time
        name = group[0].node if len(group) == 1 else f"{group[0].node} and {len(group) - 1} more"
        yield Span(name, max(times, key=times.__getitem__), group[0].start, max(member.end for member in group))
        group = [span] if span else []


def timelines_figure(timelines: Mapping[tuple[str, str], Timeline]) -> go.Figure:
    """Two lanes for each timeline, whose key has their names: compute, and communication."""
    longest = max(timeline.duration for timeline in timelines.values())
    unit, scale = ("s", 1) if longest >= 10 else ("ms", 1e3) if longest >= 1e-3 else ("µs", 1e6)
    communicates = any(timeline.comm_time for timeline in timelines.values())
    lanes: dict[float, str] = {}
    bars: dict[str, list[tuple[float, Span]]] = {kind: [] for kind in ("exposed", *COMPUTE_KINDS, *COMM_KINDS)}
    for index, (names, timeline) in enumerate(timelines.items()):
        top = index * (2.4 if communicates else 1.2)
        stalls = [Span("waiting for communication", "exposed", *stall) for stall in timeline.stalls]
        compute = sorted([span for span in timeline if span.kind in COMPUTE_KINDS] + stalls, key=lambda s: s.start)
        collectives = [span for span in timeline if span.kind in COMM_KINDS]
        for lane, name, spans in zip((top, top + 1), names, [compute, collectives][: 1 + communicates], strict=False):
            lanes[lane] = name
            for span in _thinned(spans, timeline.duration):
                bars[span.kind].append((lane, span))
    figure = go.Figure()
    for kind, in_lanes in bars.items():
        if in_lanes:
            sizes = [f", {format_bytes(span.nbytes)}" if span.nbytes else "" for _, span in in_lanes]
            figure.add_bar(
                base=[round(span.start * scale, 6) for _, span in in_lanes],
                x=[round(span.time * scale, 6) for _, span in in_lanes],
                y=[lane for lane, _ in in_lanes],
                hovertext=[
                    f"{_short(span.node)}<br>{kind}, {format_time(span.time)}{size}"
                    for (_, span), size in zip(in_lanes, sizes, strict=True)
                ],
                hoverinfo="text",
                orientation="h",
                width=0.8,
                # plotly widens an opaque bar to a whole pixel, and the last kind would then hide the others.
                marker={"color": f"rgba{(*hex_to_rgb(_COLOURS[kind]), 0.99)}", "line": {"width": 0}},
                name=_LEGEND.get(kind, kind),
            )
    return figure.update_layout(
        height=110 + 36 * len(lanes),
        barmode="overlay",
        hovermode="closest",
        showlegend=True,
        xaxis={"title": f"time ({unit})", "range": [0, longest * scale]},
        yaxis={
            "tickvals": list(lanes),
            "ticktext": list(lanes.values()),
            "range": [max(lanes) + 0.6, -0.6],
            "showgrid": False,
            "fixedrange": True,
        },
    )


def _paired_figure(rows: Sequence[Row], scale: float, axis: str, texts: Sequence[Sequence[str]]) -> go.Figure:
    figure = go.Figure()
    for side, colour, text in zip(("measured", "predicted"), (BLUE, ORANGE), texts, strict=True):
        figure.add_bar(
            x=[(getattr(row, side) or 0) * scale for row in rows],
            y=list(range(len(rows))),
            text=list(text),
            textposition="outside",
            cliponaxis=False,
            hovertext=[f"{label(row.name)}<br>{value} {side}" for row, value in zip(rows, text, strict=True)],
            hoverinfo="text",
            orientation="h",
            marker_color=colour,
            name=side,
        )
    most = max((max(row.measured or 0, row.predicted) for row in rows), default=0) * scale
    ticks = {"tickvals": list(range(len(rows))), "ticktext": [_short(row.name) for row in rows]}
    return figure.update_layout(
        height=100 + 36 * len(rows),
        barmode="group",
        xaxis={"title": axis, "range": [0, 1.12 * most or 1]},
        yaxis=ticks | {"autorange": "reversed", "showgrid": False, "fixedrange": True},
    )


def times_figure(rows: Sequence[Row]) -> go.Figure:
    texts = [[format_time(row.measured or 0) for row in rows], [format_time(row.predicted) for row in rows]]
    return _paired_figure(rows, 1e3, "time in one step (ms)", texts)


def memory_figure(measured: int, predicted: int, budget: int) -> go.Figure:
    unit, size = binary_unit(max(measured, predicted))
    texts = [[format_bytes(measured)], [format_bytes(predicted)]]
    figure = _paired_figure([Row("peak", measured, predicted)], 1 / size, f"memory of one rank ({unit})", texts)
    if budget < 2 * max(measured, predicted):
        line = {"color": RED, "dash": "dash", "width": 1}
        figure.add_scatter(x=[budget / size] * 2, y=[-0.5, 0.5], mode="lines", line=line, name="budget")
        figure.update_xaxes(range=[0, 1.12 * max(measured, predicted, budget) / size])
    return figure.update_layout(height=150)
