"""A recipe inside one stage of a pipeline. It is worked out for the whole model, and the stage takes its part."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from explorer.errors import ExplorerError
from explorer.fsdp2.pricing import recipe_notes, scheduled
from explorer.fsdp2.resolve import ResolvedRecipe, resolve, with_chunked_loss
from explorer.fsdp2.strategies import strategies_of, weight_layout
from explorer.fsdp2.structure import structure_of
from explorer.graph import Graph, Node, ops
from explorer.hardware import Cluster
from explorer.plan.candidate import Candidate
from explorer.plan.pins import pinned_nodes
from explorer.plan.plan import Request
from explorer.plan.recipe import Recipe
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.sharding.layout import Layout
from explorer.sharding.strategy import Strategy, replicated


class StageRecipe:
    """One recipe for all stages. Each may run it in its own variant, since those have the same layouts.

    Args:
        cluster: Of one stage.
    """

    def __init__(self, graph: Graph, cluster: Cluster, settings: StepSettings, request: Request, axis: str) -> None:
        assert request.recipe is not None
        self.cluster, self.settings, self.request, self._captured = cluster, settings, request, graph
        others = {name: size for name, size in cluster.mesh.items() if name != axis} or cluster.mesh
        recipe = request.recipe
        self.recipe = Recipe.named(recipe, cluster.with_mesh(others)) if isinstance(recipe, str) else recipe
        named = (*self.recipe.replicate, *(self.recipe.shard or ()), *self.recipe.expert_axis)
        if isinstance(recipe, Recipe) and axis in (*named, recipe.tensor_axis, recipe.context_axis):
            raise ExplorerError(f"the Recipe uses {axis!r}, which is the pipeline's axis. Give it only the others.")
        self._resolved: dict[tuple[Recipe, str], ResolvedRecipe] = {}
        self.whole = self._resolve(self.recipe, "none" if request.recompute == "auto" else request.recompute)
        self.graph, self.notes = self.whole.model.graph, recipe_notes(self.whole)
        shard = tuple(name for name in self.whole.recipe.shard or () if name != axis)
        self.explicit = replace(self.whole.recipe, shard=shard)

    def _resolve(self, recipe: Recipe, recompute: str) -> ResolvedRecipe:
        if (recipe, recompute) not in self._resolved:
            resolved = resolve(self._captured, self.cluster, self.settings, recipe, recompute)
            self._resolved[recipe, recompute] = with_chunked_loss(resolved) if recipe.chunked_loss else resolved
        return self._resolved[recipe, recompute]

    def variants(self) -> Iterator[ResolvedRecipe]:
        """From the fastest to the smallest. What stays gathered after a forward stays so for the step, as in
        torch.distributed.pipelining, and reductions wait for its end. A named recipe may keep all of its units."""
        held = replace(self.recipe, reshard_after_backward=False)
        recipes = [replace(held, no_sync=held.no_sync or True), held]
        if isinstance(self.request.recipe, str):
            kept = [replace(recipe, reshard_after_forward=False) for recipe in recipes]
            recipes = [kept[0], *([] if held.no_sync else kept[1:]), *recipes]
        has_own = self.recipe.checkpoint or self.recipe.selective_checkpoint
        policies = ["none", "selective", "full"][: 1 if has_own else 3]
        for recompute in policies if self.request.recompute == "auto" else [self.request.recompute]:
            for recipe in dict.fromkeys(recipes if self.settings.grad_accum > 1 else [self.recipe]):
                yield self._resolve(recipe, recompute)

    @cached_property
    def _strategies(self) -> dict[str, Strategy]:
        pins = pinned_nodes(self.request.pins, self.graph, self.cluster)
        strategies = strategies_of(self.whole, self.cluster, pins)
        return {node.name: strategy for node, strategy in zip(self.graph.nodes, strategies, strict=True)}

    def _strategy(self, node: Node) -> Strategy:
        """A tensor is sent as it was made."""
        if node.op not in (ops.SEND, ops.RECEIVE):
            return self._strategies.get(node.name) or replicated(node)
        maker = self.graph.producer[node.value.id]
        layout = self._strategies[maker.name].outputs[maker.outputs.index(node.value)]
        return Strategy((layout,), ()) if node.op == ops.SEND else Strategy((), (layout,))

    def priced(self, stage: Graph, variant: ResolvedRecipe) -> Candidate:
        def gathered(weight: Node) -> Layout:
            return weight_layout(variant, self.graph.nodes[self.graph.parameters[weight.name].node], self.cluster.shape)

        own = replace(
            variant,
            model=structure_of(stage),
            tensor_parallel=None,
            units=[path for path in variant.units if path in stage.modules],
            checkpoints={path: how for path, how in variant.checkpoints.items() if path in stage.modules},
        )
        pricer = Pricer(stage, self.cluster, replace(self.settings, reduce_dtype=variant.reduce_dtype), is_stock=True)
        candidate = scheduled(own, pricer, list(map(self._strategy, stage.nodes)), gathered)
        return replace(candidate, program=replace(candidate.program, reserved=()))
