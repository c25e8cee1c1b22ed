"""The report of a plan, a frontier or a mesh comparison."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from markupsafe import Markup

from explorer.errors import ExplorerError
from explorer.plan.plan import Plan
from explorer.plan.summary import headline, rates
from explorer.plan.sweeps import Frontier, MeshComparison, Sweep
from explorer.progress import progress
from explorer.views.data import Data, graph_data, plan_data
from explorer.views.fragments import headline_html, inputs_html, rival_changes_html
from explorer.views.markup import packed_json, render
from explorer.views.page import Page
from explorer.views.rivals import RecipeShelf, Rivals, mesh_name, rejections

SCRIPTS = ("views", "spans", "timeline", "tree", "mesh", "selected", "runtime", "tradeoffs")


def write_report(thing: Plan | Sweep, path: str | os.PathLike[str]) -> Path:
    return _page(thing, framed=False).write(path)


def notebook_html(thing: Plan | Sweep) -> str:
    return _page(thing, framed=True).notebook_html()


def _page(thing: Plan | Sweep, *, framed: bool) -> Page:
    plans = [thing] if isinstance(thing, Plan) else list(thing)
    first = len(plans) - 1 if isinstance(thing, Frontier) else 0
    shown, controls, shelf = plans[first], Markup(), RecipeShelf()
    rows: dict[bool, Iterable[Plan]] = {shown.tf32: plans}
    if isinstance(thing, Frontier):
        rows[not shown.tf32] = map(_with_tf32_flipped, plans)
        controls = render("controls.html", meshes=(), count=len(plans))
    elif isinstance(thing, MeshComparison):
        controls = render("controls.html", meshes=[mesh_name(plan.cluster.mesh) for plan in plans])
    by_tf32: dict[bool, Data] = {}
    with progress("Writing the report", len(plans) * len(rows)) as bar:
        for tf32, row in rows.items():
            entries = []
            for plan in row:
                # A file draws its first plan as it loads. The others are unpacked when they are picked.
                entries.append(_entry(plan, shelf.rivals(plan), packed=framed or plan is not shown))
                bar.advance()
            by_tf32[tf32] = {"plans": entries, **_tradeoffs(thing, entries)}
    head = by_tf32[shown.tf32]["plans"][first]["html"]["headline"]
    data = {"graph": graph_data(shown.graph), "byTf32": by_tf32, "tf32": shown.tf32, "first": first}
    return Page(headline.title(shown), head, render("views.html"), (*SCRIPTS, "report"), data, controls)


def _entry(plan: Plan, rivals: Rivals, packed: bool) -> Data:
    html = {
        "headline": headline_html(plan, rivals),
        "changes": rival_changes_html(plan, rivals),
        "inputs": inputs_html(plan),
    }
    detail = plan_data(plan)
    return {"html": html, "detail": packed_json(detail) if packed else detail, **rivals.tradeoff(plan)}


def _tradeoffs(thing: Plan | Sweep, entries: Sequence[Data]) -> Data:
    points = [entry["current"] | {"index": index} for index, entry in enumerate(entries)]
    if isinstance(thing, MeshComparison):
        return {"curve": [], "meshes": {"meshes": points, "remark": rejections(thing.rejected)}}
    return {"curve": points if isinstance(thing, Frontier) else []}


def _with_tf32_flipped(plan: Plan) -> Plan:
    """At the same budget. If that can't be solved, the plan stays as it is and says why."""
    from explorer.solver.solve import solve_again

    if not rates.uses_tf32(plan.graph):
        return replace(plan, settings=replace(plan.settings, tf32=not plan.tf32))
    with suppress(ExplorerError):
        return solve_again(plan, tf32=not plan.tf32)
    return replace(plan, notes=(*plan.notes, "No plan was found for the other tf32 setting at this budget."))
