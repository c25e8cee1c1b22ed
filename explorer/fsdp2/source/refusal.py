"""Why a plan can't be written for stock PyTorch, and the call that gives one which can."""

from collections.abc import Iterable

from explorer.fsdp2.structure import structure_of
from explorer.graph.module_tree import folded
from explorer.plan.plan import Plan
from explorer.plan.recipe import Recipe
from explorer.plan.summary.context import contexts
from explorer.plan.summary.experts import expert_axes
from explorer.program.instructions import Compute, Convert
from explorer.program.settings import StepSettings


def refusal(plan: Plan, call: str = "to_torch()") -> str:
    recipe = plan.request.recipe
    beyond = recipe.beyond_stock if isinstance(recipe, Recipe) else []
    pinned = recipe is not None and not beyond
    reasons = (
        [f"its pins, {_some(plan.request.pins)}, which depart from the recipe"] if pinned else beyond or _reasons(plan)
    )
    given: dict[str, object] = {"memory_budget": plan.memory_budget, "tf32": plan.tf32}
    given |= {"recipe": plan.request.recipe} if pinned else {}
    defaults = StepSettings().options | {"recompute": "none" if pinned else "auto"}
    del defaults["software"]  # stock PyTorch runs its own
    options = given | {key: plan.options[key] for key, default in defaults.items() if plan.options[key] != default}
    arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
    return "\n  ".join(
        [
            "stock PyTorch can't express this plan:",
            *(f"- {reason}" for reason in reasons),
            "Run it with explorer.parallelize(model, plan), or get one that it can express:",
            f'explorer.solve(plan.graph, plan.cluster, target="fsdp2", {arguments}).{call}',
        ]
    )


def _some(names: Iterable[str]) -> str:
    kinds = list(dict.fromkeys(names))
    return ", ".join(map(repr, kinds[:3])) + (f" and {len(kinds) - 3} more" if len(kinds) > 3 else "")


def _reasons(plan: Plan) -> list[str]:
    graph, model = plan.graph, structure_of(plan.graph)
    batch_axes = {axis for given in graph.inputs.values() for axes in plan.layout(given.node).dims for axis in axes}
    odd, storages = [], set()
    for name, parameter in graph.parameters.items():
        layout = plan.layout(parameter.node)
        split = [(dim, axis) for dim, axes in enumerate(layout.dims) for axis in axes]
        is_layer = name.rpartition(".")[0] in model.layers
        if any(dim if axis in batch_axes else not is_layer for dim, axis in split):
            odd.append(folded(name))
        storages.add(frozenset(axis for _, axis in split if axis in batch_axes))
    instructions = plan.program.forward + plan.program.backward
    recomputed = [graph.nodes[i.node] for i in instructions if isinstance(i, Compute) and i.recomputed and i.tasks]
    inside = [
        graph.nodes[i.node]
        for i in plan.program.forward
        if isinstance(i, Convert) and i.communicates and graph.nodes[i.node].is_op
        if plan.program.buffers[i.source].kind == "activations" and i.node not in model.layer_of
        if i.steps[0].kind in ("all_to_all", "all_gather")
    ]
    names, context = (
        plan.cluster.axis_names,
        min((axis for axes in contexts(plan).values() for axis in axes), default=None),
    )
    reasons = Recipe(
        expert_axis=tuple(names[axis] for axis in expert_axes(plan)),
        context_axis=None if context is None else names[context],
        chunked_loss=graph.unchunked is not None,
    ).beyond_stock
    if odd:
        reasons.append(f"weights split as neither fully_shard nor a column or row style splits them: {_some(odd)}")
    if len(storages) > 1:
        reasons.append("weights that are each sharded over their own axes, where a unit has one mesh")
    if inside:
        reasons.append(
            f"tensors that change their layout in the middle of a forward, at {_some(n.source for n in inside)}"
        )
    if recomputed:
        reasons.append(f"recomputation op by op, not by module: {_some(folded(node.name) for node in recomputed)}")
    return [*reasons, "its schedule, which starts and waits for each collective where it hides best, not unit by unit"]
