"""What `plan.explain` gives: a tensor's other placements, and what each would cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from explorer import deferred
from explorer.frames import data_frame
from explorer.graph import Node
from explorer.plan.pins import Pins, pinned_nodes
from explorer.plan.plan import Plan
from explorer.plan.summary.choices import placed, stage_placements
from explorer.plan.summary.roles import node_layouts
from explorer.plan.summary.verdict import percent
from explorer.sharding.layout import Layout
from explorer.units import format_bytes, format_time

if TYPE_CHECKING:
    import pandas as pd


class Alternative(NamedTuple):
    """The best plan with `placement` pinned, which `solve(..., pins=pins)` gives. With none, `problem` says why.

    `cost` is the seconds that it adds to a step.
    """

    placement: dict[str, str]
    chosen: bool
    step_time: float | None
    cost: float | None
    peak_memory: int | None
    exposed_comm_time: float | None
    problem: str
    pins: Pins


@dataclass(frozen=True, repr=False)
class Explanation:
    """A tensor's placement beside the others that it could have.

    `alternatives` has the plan's own placement first, and then the others, fastest first.
    """

    plan: Plan
    name: str
    nodes: tuple[Node, ...]
    alternatives: tuple[Alternative, ...]
    untried: int = 0

    @property
    def summary(self) -> str:
        own, *others = self.alternatives
        count = f" ×{len(self.nodes)}" if len(self.nodes) > 1 else ""
        text = f"{self.name} {list(self.nodes[0].shape)}{count} is {placed(own.placement)}"
        text += "." if len(placements_of(self.plan, self.nodes)) == 1 else " in the first, and not in all."
        if self.untried:
            return f"{text} Solving with each of {self.untried} more placements pinned…"
        if not (costs := [other.cost for other in others if other.cost is not None]):
            return f"{text} No other placement {'gives a plan' if others else 'is possible'}."
        if min(costs) < 0:
            return f"{text} Another placement is faster by {self.share(-min(costs))}. {self._why_not_chosen}."
        return f"{text} The next best adds {self.share(min(costs))} to a step, once its neighbours adapt."

    @property
    def _why_not_chosen(self) -> str:
        plan = self.plan
        if self.nodes[0].id in pinned_nodes(plan.request.pins, plan.graph, plan.cluster):
            return "A pin holds it there"
        return "The recipe holds it there" if plan.gap is None else "The search had pruned it, or stopped short"

    def share(self, cost: float) -> str:
        return f"{format_time(cost)} ({percent(cost / (self.plan.step_time or 1))})"

    def verdict(self, alternative: Alternative) -> str:
        if alternative.cost is None or alternative.chosen:
            return alternative.problem or "chosen"
        return ("+" if alternative.cost >= 0 else "") + self.share(alternative.cost)

    def table(self) -> "pd.DataFrame":
        return data_frame(self.alternatives, columns=list(Alternative._fields))

    def __repr__(self) -> str:
        width = max(len(placed(each.placement)) for each in self.alternatives)
        lines = [self.summary, "Predicted step time and peak memory with each placement pinned:"]
        for each in self.alternatives:
            figures = f"{format_time(each.step_time or 0):>9} {format_bytes(each.peak_memory or 0):>10}  "
            lines.append(f"  {placed(each.placement):<{width}} {'' if each.problem else figures}{self.verdict(each)}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return deferred.styled(deferred.explanation_html(self))


def placements_of(plan: Plan, nodes: Sequence[Node]) -> list[dict[str, str]]:
    """Each once. In a pipeline they are those inside the stages that have these nodes."""
    found: dict[str, dict[Layout, Plan]] = {node.name: {} for node in nodes}
    for stage in plan.stage_plans:
        for node, layout in node_layouts(stage).items():
            found.get(stage.graph.nodes[node].name, {}).setdefault(layout, stage)
    layouts = {layout: stage for own in found.values() for layout, stage in own.items()}
    return [stage_placements(stage, layout) for layout, stage in layouts.items()]
