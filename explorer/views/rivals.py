"""The plans that a plan is shown beside: the recipes, and for stock PyTorch the free search."""

from contextlib import suppress
from dataclasses import dataclass

from explorer.errors import ExplorerError
from explorer.plan.headline import Figure, percent, recipe_name
from explorer.plan.plan import Plan
from explorer.plan.sentence import sentence
from explorer.units import format_bytes, format_time
from explorer.views.data import Data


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
            label = f"Against {recipe or 'the best recipe'}"
            if baseline.peak_memory > plan.memory_budget:
                need = f"{recipe_name(baseline)} needs {format_bytes(baseline.peak_memory, round_up=True)}"
                found.append(Figure(label, "does not fit" if recipe else "none fits", need))
            else:
                found.append(_against(label, plan, baseline, recipe_name(baseline)))
        if self.free:
            found.append(_against("Against the free search", plan, self.free, "with Explorer's runtime"))
        return found

    def points(self) -> list[Data]:
        return [point(plan, recipe_name(plan)) | {"recipe": plan.request.recipe} for plan in self.recipes]


def _against(label: str, plan: Plan, other: Plan, name: str) -> Figure:
    change = plan.step_time / other.step_time - 1 if other.step_time else 0.0
    value = "the same" if abs(change) < 5e-4 else f"{percent(abs(change))} {'more' if change > 0 else 'less'} time"
    return Figure(label, value, f"{name}: {format_time(other.step_time)}")


def rivals_of(plan: Plan) -> Rivals:
    """Those that can't be solved here are left out: a loaded plan may be where the solver is not."""
    recipes: list[Plan] = []
    free = None
    with suppress(ImportError, ExplorerError):
        from explorer.solver.again import solve_again
        from explorer.solver.baselines import recipe_plans

        recipes = recipe_plans(plan)
        if plan.request.target == "fsdp2" and plan.gap is not None:
            free = solve_again(plan, target="explorer")
    return Rivals(tuple(recipes), free)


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
