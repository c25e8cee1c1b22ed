"""The report of a comparison of clusters."""

import pandas as pd
import plotly.graph_objects as go

from explorer.plan.offers import ClusterComparison
from explorer.plan.summary.headline import Figure
from explorer.plan.summary.sentence import sentence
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
    plans = {offer: offer.plan for offer in comparison.offers if offer.plan}
    cards = [
        Figure(f"{title}, predicted", text[column][row := table[name].idxmin()], table.cluster[row])
        for name, (title, column) in _BESTS.items()
        if table[name].notna().any()
    ]
    error = max((plan.typical_error for plan in plans.values()), default=0.0)
    caveat = (
        f"Predictions, typically {error:.0%} off. Days and cost count steps only: no restarts, evaluation or saving."
    )
    sections = [Section("Clusters", caveat if plans else "", text)]
    for name in [name for name in _BARS if table[name].notna().any()][:2]:
        title = "Seconds a step" if name == "step_time" else _BARS[name]
        sections.append(Section(f"{title}, predicted", content=_bars(table, name, text[_BARS[name]])))
    if plans:
        rows = [(offer.name, sentence(plan)) for offer, plan in plans.items()]
        sections.append(Section("What to run", content=pd.DataFrame(rows, columns=["Cluster", "Plan"])))
    notes = [f"{offer.name}: {offer.reason}" for offer in comparison.offers if offer.reason]
    notes += dict.fromkeys(note for plan in plans.values() for note in plan.notes)
    model = next((plan.graph.name for plan in plans.values()), "the job")
    summary = f"{len(plans)} of {len(table)} clusters can run a global batch of {comparison.global_batch:,}."
    return page_of(f"Which cluster for {model}", sections, sentence=summary, figures=cards, notes=notes)


def _bars(table: pd.DataFrame, column: str, texts: pd.Series) -> go.Figure:
    """Rows go by number, since two clusters may have one name."""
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
