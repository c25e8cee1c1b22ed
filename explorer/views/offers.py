"""The report of a comparison of clusters."""

import pandas as pd
import plotly.graph_objects as go

from explorer.plan.offers import ClusterComparison
from explorer.plan.summary.batch import batch_text
from explorer.plan.summary.headline import Figure, error_text
from explorer.plan.summary.sentence import sentence
from explorer.views.call import solve_call
from explorer.views.page import Page, Section, page_of
from explorer.views.theme import BLUE, label

_BESTS = {
    "step_time": ("Fastest", "Step"),
    "gpu_hours": ("Fewest GPU-hours", "GPU-hours"),
    "cost": ("Cheapest", "Cost"),
}
_BARS = {"cost": "Cost", "days": "Days", "step_time": "Step"}


def offers_page(comparison: ClusterComparison) -> Page:
    table, text = comparison.table(), comparison.readable()
    names = comparison.names
    plans = {name: plan for name, plan in zip(names, comparison.plans, strict=True) if plan}
    cards = [
        Figure(f"{title}, predicted", text[column][leaders[0]], names[leaders[0]])
        for name, (title, column) in _BESTS.items()
        if table[name].notna().any() and (leaders := comparison.leaders(name))
    ]
    sections = [Section("Clusters", _caveat(comparison), text)]
    for name in [name for name in _BARS if table[name].notna().any()][:2]:
        title = "Step time" if name == "step_time" else _BARS[name]
        sections.append(Section(f"{title}, predicted", content=_bars(table, name, text[_BARS[name]])))
    for name, plan in plans.items():
        call = f"graph = capture_at(batch_size={comparison.global_batch // plan.settings.grad_accum})"
        words = f"{sentence(plan)} Batch: {batch_text(plan)}."
        sections.append(Section(f"What to run on {name}", words, code=f"{call}\n{solve_call(plan)}"))
    notes = [f"{name}: {offer.reason}" for name, offer in zip(names, comparison.offers, strict=True) if offer.reason]
    for note in dict.fromkeys(note for plan in plans.values() for note in plan.notes):
        about = [name for name, plan in plans.items() if note in plan.notes]
        notes.append(note if len(about) == len(plans) else f"{'; '.join(about)}: {note}")
    model = next((plan.graph.name for plan in plans.values()), "the job")
    summary = " ".join([f"{len(plans)} of {len(table)} clusters can run {comparison.job}.", *comparison.verdicts])
    return page_of(f"Which cluster for {model}", sections, sentence=summary, figures=cards, notes=notes)


def _caveat(comparison: ClusterComparison) -> str:
    if not (plans := list(filter(None, comparison.plans))):
        return ""
    return (
        f"Predictions ({error_text(*plans)}). A price is for one GPU-hour. Days and cost count steps only: no "
        "restarts, evaluation or saving. Below, capture_at is the function that was compared: from a shell, "
        "capture_hf with your model and options."
    )


def _bars(table: pd.DataFrame, column: str, texts: pd.Series) -> go.Figure:
    rows = list(range(len(table)))
    bars = go.Bar(
        x=table[column].tolist(),
        y=rows,
        text=list(texts),
        orientation="h",
        textposition="outside",
        cliponaxis=False,
        marker_color=BLUE,
        hoverinfo="skip",
    )
    figure = go.Figure(bars, {"height": 80 + 36 * len(rows), "showlegend": False})
    names = [label(name) for name in table.cluster]
    return figure.update_yaxes(
        tickvals=rows, ticktext=names, range=[len(rows) - 0.5, -0.5], automargin=True, zeroline=False, showgrid=False
    )
