"""The report of a plan, a frontier or a mesh comparison."""

import itertools
from collections.abc import Sequence

from markupsafe import Markup

from explorer.plan.baseline import Baseline
from explorer.plan.plan import Plan
from explorer.plan.summary import headline
from explorer.plan.summary.verdict import mesh_ties
from explorer.plan.sweeps import Compared, Frontier, MeshComparison, Sweep
from explorer.progress import progress
from explorer.views.data import Data, graphs_data
from explorer.views.fragments import baseline_changes_html, headline_html, inputs_html
from explorer.views.markup import packed_json, render
from explorer.views.page import Page
from explorer.views.schedule import detail_data
from explorer.views.tradeoffs import plan_name, rejections, tradeoff

SCRIPTS = ("views", "spans", "timeline", "schedule", "tree", "mesh", "selected", "runtime", "tradeoffs")


def report_page(thing: Plan | Sweep, rows: Sequence[Sequence[Compared]], *, framed: bool) -> Page:
    """`rows` has the thing's own plans with their baselines, and for a frontier those that `toggled` gives."""
    plans = [plan for plan, _ in rows[0]]
    first = len(plans) - 1 if isinstance(thing, Frontier) else 0
    shown, controls = plans[first], Markup()
    if isinstance(thing, Frontier):
        controls = render("controls.html", meshes=(), count=len(plans), has_fp8=len(rows) > 2)
    elif isinstance(thing, MeshComparison):
        controls = render("controls.html", meshes=list(map(plan_name, plans)))
    # A toggle that changes nothing leaves a plan its programs, and at one budget such plans share their drawing.
    details: dict[tuple[int, int], Data | str] = {}
    settings = itertools.product((shown.fp8, not shown.fp8), (shown.tf32, not shown.tf32))
    variants: list[Data] = []
    with progress("Writing the report", len(plans) * len(rows)) as bar:
        for (fp8, tf32), row in zip(settings, rows, strict=False):
            entries = []
            for plan, baselines in row:
                if (key := (id(plan.programs), plan.memory_budget)) not in details:
                    # A file draws its first plan as it loads. The others are unpacked when they are picked.
                    details[key] = packed_json(detail_data(plan)) if framed or plan is not shown else detail_data(plan)
                entries.append(_entry(plan, baselines) | {"detail": list(details).index(key)})
                bar.advance()
            variants.append({"tf32": tf32, "fp8": fp8, "plans": entries, **_tradeoffs(thing, entries)})
    head = variants[0]["plans"][first]["html"]["headline"]
    graphs = graphs_data(plan.graph for row in rows for plan, _ in row if not plan.pipeline)
    data = {"graphs": graphs, "variants": variants, "details": list(details.values()), "first": first}
    return Page(headline.title(shown), head, render("views.html"), (*SCRIPTS, "report"), data, controls)


def _entry(plan: Plan, baselines: Sequence[Baseline]) -> Data:
    html = {
        "headline": headline_html(plan, baselines),
        "changes": baseline_changes_html(plan, baselines),
        "inputs": inputs_html(plan),
    }
    return {"html": html, **tradeoff(plan, baselines)}


def _tradeoffs(thing: Plan | Sweep, entries: Sequence[Data]) -> Data:
    points = [entry["current"] | {"index": index} for index, entry in enumerate(entries)]
    if isinstance(thing, MeshComparison):
        return {"curve": [], "meshes": {"meshes": points, "remark": f"{mesh_ties(thing)} {rejections(thing.rejected)}"}}
    return {"curve": points if isinstance(thing, Frontier) else []}
