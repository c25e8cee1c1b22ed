"""The report of a plan, a frontier or a mesh comparison."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from markupsafe import Markup

from explorer.errors import ExplorerError
from explorer.plan import headline, rates
from explorer.plan.plan import Plan
from explorer.plan.sweeps import Frontier, MeshComparison, Sweep
from explorer.progress import progress
from explorer.views.data import Data, graph_data, plan_data
from explorer.views.fragments import headline_html, inputs_html, rival_changes_html
from explorer.views.markup import packed_json, render
from explorer.views.page import Page
from explorer.views.rivals import RecipeShelf, Rivals, mesh_name, rejections

SCRIPTS = ("views", "spans", "timeline", "tree", "mesh", "selected", "runtime", "tradeoffs")


def write_report(thing: Plan | Sweep, path: str | os.PathLike[str]) -> Path:
    return _page(thing).write(path)


def notebook_html(thing: Plan | Sweep) -> str:
    return _page(thing).notebook_html()


def _page(thing: Plan | Sweep) -> Page:
    plans = [thing] if isinstance(thing, Plan) else list(thing)
    first = len(plans) - 1 if isinstance(thing, Frontier) else 0
    shown, controls, shelf = plans[first], Markup(), RecipeShelf()
    with progress("Writing the report", len(plans) * (1 + isinstance(thing, Frontier))) as bar:
        rows = {shown.tf32: plans}
        if isinstance(thing, Frontier):
            rows[not shown.tf32] = [_with_tf32_flipped(plan) for plan in plans]
            controls = render("controls.html", meshes=(), count=len(plans))
        elif isinstance(thing, MeshComparison):
            controls = render("controls.html", meshes=[mesh_name(plan.cluster.mesh) for plan in plans])
        entries: dict[bool, Data] = {}
        details: dict[tuple[int, int], str] = {}
        for tf32, row in rows.items():
            found = []
            for plan in row:
                # The first plan is drawn as the page loads. The others are unpacked when they are picked.
                if plan is not shown and (key := (id(plan.program), plan.memory_budget)) not in details:
                    details[key] = packed_json(plan_data(plan))
                found.append(
                    _entry(plan, shelf.rivals(plan)) | {"detail": plan_data(plan) if plan is shown else details[key]}
                )
                bar.advance()
            entries[tf32] = {"plans": found, **_tradeoffs(thing, found)}
    head = entries[shown.tf32]["plans"][first]["html"]["headline"]
    data = {"graph": graph_data(shown.graph), "byTf32": entries, "tf32": shown.tf32, "first": first}
    return Page(headline.title(shown), head, render("views.html"), (*SCRIPTS, "report"), data, controls)


def _entry(plan: Plan, rivals: Rivals) -> Data:
    html = {
        "headline": headline_html(plan, rivals),
        "changes": rival_changes_html(plan, rivals),
        "inputs": inputs_html(plan),
    }
    return {"html": html, **rivals.tradeoff(plan)}


def _tradeoffs(thing: Plan | Sweep, entries: Sequence[Data]) -> Data:
    points = [entry["current"] | {"index": index} for index, entry in enumerate(entries)]
    if isinstance(thing, MeshComparison):
        return {"curve": [], "meshes": {"meshes": points, "remark": rejections(thing.rejected)}}
    return {"curve": points if isinstance(thing, Frontier) else []}


def _with_tf32_flipped(plan: Plan) -> Plan:
    """At the same budget. If that can't be solved, the plan stays as it is and says why."""
    from explorer.solver.again import solve_again

    if not rates.uses_tf32(plan.graph):
        return replace(plan, settings=replace(plan.settings, tf32=not plan.tf32))
    with suppress(ExplorerError):
        return solve_again(plan, tf32=not plan.tf32)
    return replace(plan, notes=(*plan.notes, "No plan was found for the other tf32 setting at this budget."))
