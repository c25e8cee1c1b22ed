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
    cards = []
    for name, (title, column) in _BESTS.items():
        if table[name].notna().any():
            first, *tied = comparison.leaders(name)
            detail = "; tied with ".join(names[index] for index in (first, *tied))
            cards.append(Figure(f"{title}, predicted", text[column][first], detail))
    sections = [Section("Clusters", _caveat(comparison), text)]
    for name in [name for name in _BARS if table[name].notna().any()][:2]:
        title = "Step time" if name == "step_time" else _BARS[name]
        sections.append(Section(f"{title}, predicted", content=_bars(table, name, text[_BARS[name]])))
    for name, plan in plans.items():
        batch = comparison.global_batch // plan.settings.grad_accum
        call = f"graph = capture_at(batch_size={batch})  # your capture() or capture_hf(), at this batch"
        words = f"{sentence(plan)} Batch: {batch_text(plan)}."
        sections.append(Section(f"What to run on {name}", words, code=f"{call}\n{solve_call(plan)}"))
    notes = [f"{name}: {offer.reason}" for name, offer in zip(names, comparison.offers, strict=True) if offer.reason]
    for note in dict.fromkeys(note for plan in plans.values() for note in plan.notes):
        about = [name for name, plan in plans.items() if note in plan.notes]
        notes.append(note if len(about) == len(plans) else f"{'; '.join(about)}: {note}")
    model = next((plan.graph.name for plan in plans.values()), "the job")
    summary = f"{len(plans)} of {len(table)} clusters can run {comparison.job}."
    return page_of(f"Which cluster for {model}", sections, sentence=summary, figures=cards, notes=notes)


def _caveat(comparison: ClusterComparison) -> str:
    if not (plans := list(filter(None, comparison.plans))):
        return ""
    return (
        f"Predictions ({error_text(*plans)}). A tie is within that error of the best. A price is for one GPU-hour. "
        "Days and cost count steps only: no restarts, evaluation or saving."
    )


def _bars(table: pd.DataFrame, column: str, texts: pd.Series) -> go.Figure:
    """Each bar has its value and name above it, which leaves it the whole width of a phone."""
    rows = table[table[column].notna()]
    bars = go.Bar(x=rows[column].tolist(), orientation="h", width=0.4, marker_color=BLUE, hoverinfo="skip")
    figure = go.Figure(bars, {"height": 60 + 48 * len(rows), "showlegend": False})
    for place, row in enumerate(rows.index):
        text = f"<b>{texts[row]}</b> on {label(rows.cluster[row])}"
        figure.add_annotation(text=text, x=0, y=place - 0.2, xanchor="left", yanchor="bottom", showarrow=False)
    return figure.update_yaxes(visible=False, range=[len(rows) - 0.6, -0.7]).update_xaxes(showgrid=False)
