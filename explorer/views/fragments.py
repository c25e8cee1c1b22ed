"""The parts of a view that are text: the headline, changes, alternatives and inputs."""

from typing import TYPE_CHECKING

from markupsafe import Markup

from explorer.plan.plan import Plan
from explorer.plan.summary import headline
from explorer.plan.summary.choices import placed
from explorer.plan.summary.diff import Diff, saving
from explorer.plan.summary.sentence import sentence
from explorer.units import format_bytes
from explorer.views.call import solve_call
from explorer.views.markup import render
from explorer.views.rivals import Rivals

if TYPE_CHECKING:
    from explorer.solver.explain import Explanation

_MOST_PINS_SHOWN = 4


def headline_html(plan: Plan, rivals: Rivals, recipe: str | None = None) -> Markup:
    lines = [f"Assumed: {headline.assumptions(plan)}."]
    if pins := [f"{glob} {placed(placement)}" for glob, placement in plan.request.pins.items()]:
        rest = f", and {len(pins) - _MOST_PINS_SHOWN} more" if len(pins) > _MOST_PINS_SHOWN else ""
        lines.append(f"Pinned: {'; '.join(pins[:_MOST_PINS_SHOWN])}{rest}.")
    return render(
        "head.html",
        title=headline.title(plan),
        sentence=sentence(plan),
        caption="Predicted, not measured",
        figures=headline.figures(plan) + rivals.figures(plan, recipe),
        lines=lines,
        notes=plan.notes,
    )


def changes_html(diff: Diff, title: str = "") -> Markup:
    return render("changes.html", diff=diff, title=title, saving=saving)


def rival_changes_html(plan: Plan, rivals: Rivals, recipe: str | None = None) -> Markup:
    if rivals.free and not recipe:
        return changes_html(plan.diff(rivals.free), "What stock PyTorch gives up: from this plan to the free search")
    if not (baseline := rivals.baseline(plan.memory_budget, recipe)):
        return Markup()
    over = ", which does not fit," if baseline.peak_memory > plan.memory_budget else ""
    return changes_html(baseline.diff(plan), f"From {headline.recipe_name(baseline)}{over} to this plan")


def explanation_html(explanation: "Explanation", *, pinnable: bool = False) -> Markup:
    axes = explanation.plan.cluster.axis_names
    return render("explanation.html", explanation=explanation, axes=axes, pinnable=pinnable)


def inputs_html(plan: Plan) -> Markup:
    graph, cluster = plan.graph, plan.cluster
    nodes = {name: graph.nodes[given.node] for name, given in graph.inputs.items()}
    passes = "forward and backward" if graph.training else "forward only"
    facts = {
        "Model": f"{graph.name}: {graph.n_parameters:,} parameters, {len(graph.nodes):,} nodes, {passes}",
        "Batch": ", ".join(f"{name} {list(node.shape)} {node.dtype}" for name, node in nodes.items()) or "none",
        "Cluster": f"{cluster}, {format_bytes(cluster.gpu.memory)} each, {cluster.gpus_per_node} in a node",
        "Bandwidth": f"{(cluster.link or cluster.gpu.link) / 1e9:g} GB/s for each GPU inside a node, "
        f"{cluster.node_network * 8e-9:g} Gb/s for each node",
    }
    return render("inputs.html", facts=facts, call=solve_call(plan))
