"""The plans that a plan is shown beside: the recipes, and for stock PyTorch the free search."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from explorer.errors import ExplorerError
from explorer.hardware import Cluster
from explorer.plan.plan import Plan
from explorer.plan.summary.headline import Figure, percent, recipe_name
from explorer.plan.summary.sentence import sentence
from explorer.program.pricing import StepSettings
from explorer.units import format_bytes, format_time
from explorer.views.data import Data

_KEPT = 2  # sets of recipes: one for each side of the tf32 toggle


@dataclass(frozen=True)
class Rivals:
    recipes: tuple[Plan, ...] = ()
    free: Plan | None = None

    def baseline(self, budget: int, recipe: str | None = None) -> Plan | None:
        """The fastest that fits, of one recipe or of all. If none does, the smallest."""
        found = [plan for plan in self.recipes if recipe in (None, plan.request.recipe)]
        fitting = [plan for plan in found if plan.peak_memory <= budget]
        if fitting:
            return min(fitting, key=lambda plan: plan.step_time)
        return min(found, key=lambda plan: plan.peak_memory, default=None)

    def figures(self, plan: Plan, recipe: str | None = None) -> list[Figure]:
        found = []
        if baseline := self.baseline(plan.memory_budget, recipe):
            label = f"Time vs. {recipe or 'best recipe'}"
            if baseline.peak_memory > plan.memory_budget:
                need = f"{recipe_name(baseline)} needs {format_bytes(baseline.peak_memory, round_up=True)}"
                found.append(Figure(label, "does not fit" if recipe else "none fits", need))
            else:
                found.append(_against(label, plan, baseline, recipe_name(baseline)))
        if self.free:
            found.append(_against("Time vs. free search", plan, self.free, "with Explorer's runtime"))
        return found

    def tradeoff(self, plan: Plan) -> Data:
        recipes = [point(each, recipe_name(each)) | {"recipe": each.request.recipe} for each in self.recipes]
        return {"current": point(plan), "budget": plan.memory_budget, "recipes": recipes}


def _against(label: str, plan: Plan, other: Plan, name: str) -> Figure:
    change = plan.step_time / other.step_time - 1 if other.step_time else 0.0
    value = "the same" if abs(change) < 5e-4 else f"{percent(abs(change))} {'more' if change > 0 else 'less'}"
    return Figure(label, value, f"{name}: {format_time(other.step_time)}")


class RecipeShelf:
    """The recipes, which no budget or pin changes, priced once for many plans of one graph.

    What can't be solved is left out: a loaded plan may be where the solver is not.
    """

    def __init__(self) -> None:
        self._recipes: dict[tuple[Cluster, StepSettings], tuple[Plan, ...]] = {}

    def known(self, plan: Plan) -> Rivals:
        return Rivals(self._recipes.get((plan.cluster, plan.settings), ()))

    def pricing(self, plan: Plan) -> Iterator[None]:
        """Pauses after each recipe."""
        if (key := (plan.cluster, plan.settings)) in self._recipes:
            return
        found = []
        with suppress(ImportError):
            from explorer.solver.baselines import recipe_plans

            for recipe in recipe_plans(plan):
                found.append(recipe)
                yield
        self._recipes = dict([*self._recipes.items(), (key, tuple(found))][-_KEPT:])

    def rivals(self, plan: Plan) -> Rivals:
        for _ in self.pricing(plan):
            pass
        if plan.request.target == "fsdp2":
            with suppress(ImportError, ExplorerError):
                from explorer.solver.solve import solve_again

                return replace(self.known(plan), free=solve_again(plan, target="explorer", recipe=None))
        return self.known(plan)


def rejections(rejected: Iterable[tuple[Cluster, str]]) -> str:
    return " ".join(f"On {mesh_name(cluster.mesh)}, {why.splitlines()[0].rstrip('.')}." for cluster, why in rejected)


def point(plan: Plan, text: str = "") -> Data:
    """A plan as a point of a trade-off."""
    return {
        "name": mesh_name(plan.cluster.mesh),
        "time": plan.step_time,
        "exposed": plan.exposed_comm_time,
        "peak": plan.peak_memory,
        "budget": plan.memory_budget,
        "text": text or sentence(plan),
    }


def mesh_name(mesh: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in mesh.items())
