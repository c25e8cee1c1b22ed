"""A plan as HTML: the parts, and the whole page."""

import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import torch
from plotly.offline import get_plotlyjs

from explorer.files import write_atomically
from explorer.graph import ops
from explorer.plan import headline
from explorer.plan.plan import Plan
from explorer.units import format_time
from explorer.version import __version__
from explorer.views.figures import runtime_figure, timeline_figure
from explorer.views.folded import folded_nodes

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("explorer.views", "assets"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def _shape(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


_TEMPLATES.filters.update(time=lambda seconds: format_time(seconds) if seconds else "", shape=_shape, op=ops.short_name)


def asset(name: str) -> str:
    return resources.files("explorer.views").joinpath("assets", name).read_text(encoding="utf-8")


def _render(template: str, **context: Any) -> str:
    return _TEMPLATES.get_template(template).render(**context)


def headline_html(plan: Plan) -> str:
    return _render("headline.html", plan=plan, headline=headline)


def placements_html(plan: Plan, nodes: pd.DataFrame) -> str:
    stored = nodes.op.isin(["parameter", "input"])
    sections = {"Weights and inputs": nodes[stored]}
    for phase in ("forward", "backward"):
        sections[f"{phase.capitalize()} nodes"] = nodes[~stored & (nodes.phase == phase)]
    rows = {title: section.to_dict("records") for title, section in sections.items() if len(section)}
    return _render("placements.html", sections=rows, axes=plan.cluster.axis_names, dict=dict)


def report_html(plan: Plan, *, with_headline: bool = True) -> str:
    nodes = folded_nodes(plan)
    return _render(
        "report.html",
        title=headline.title(plan),
        headline=headline_html(plan) if with_headline else "",
        placements=placements_html(plan, nodes),
        figures={"timeline": timeline_figure(plan).to_plotly_json(), "runtime": runtime_figure(nodes).to_plotly_json()},
        style=asset("style.css"),
        script=asset("report.js"),
        plotly=get_plotlyjs(),
        versions=f"Explorer {__version__}, torch {torch.__version__}",
    )


def write_report(plan: Plan, path: str | os.PathLike[str]) -> Path:
    return write_atomically(path, report_html(plan))


def notebook_html(plan: Plan) -> str:
    """The figures are in a frame with their own plotly, so they show in any front end, with no kernel or network."""
    return _render(
        "old-notebook.html",
        style=asset("style.css"),
        headline=headline_html(plan),
        page=report_html(plan, with_headline=False),
    )
