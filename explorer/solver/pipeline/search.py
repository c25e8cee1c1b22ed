"""Choosing a pipeline's cuts and schedule, and fitting each rank's stages into its memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from explorer.errors import ExplorerError
from explorer.fsdp2.stages import StageRecipe
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.hardware.device_memory import must_fit
from explorer.pipeline.balance import StageModel, balanced, loads_of
from explorer.pipeline.cuts import named_cuts, possible_cuts
from explorer.pipeline.footprint import rank_footprints
from explorer.pipeline.options import MAX_FORWARDS, MAX_STAGES, Pipeline
from explorer.pipeline.schedules import forwards_only, in_flight, orders_of
from explorer.pipeline.sections import StageCost, cost_of
from explorer.pipeline.simulator import PipelineLinks, PipelineSimulation, simulate_pipeline
from explorer.pipeline.splitting import split
from explorer.plan.candidate import Candidate, OutOfTime
from explorer.plan.pins import pinned_nodes
from explorer.plan.pipelined import Arrangement, with_late_weights
from explorer.plan.plan import Request
from explorer.program.accumulation import saved_bytes
from explorer.program.footprint import Footprint, cached_bytes
from explorer.program.settings import StepSettings
from explorer.sharding.layout import ranks
from explorer.solver.device_fit import DeviceFit
from explorer.solver.loss_choice import LossChoice
from explorer.solver.pipeline.stages import RecipeStages, SearchedStages, StageSolver, with_in_flight

_TIGHTENINGS = 4
_MARGIN = 0.005  # of the budget, doubled at each tightening
_WORTH_SOLVING = 0.999  # of the best step so far
_FAR_OVER = 1.5
_LARGE_SEND = 2**26  # bytes, for the rate of a link
_FILLED = 0.4  # of 1F1B's bubble: what another schedule usually fills


class Stage(NamedTuple):
    """A solved stage, as its schedule runs it."""

    candidate: Candidate
    cost: StageCost


@dataclass(frozen=True)
class Staged:
    """An arrangement with its stages solved, and simulated."""

    arrangement: Arrangement
    stages: list[Stage]
    simulation: PipelineSimulation

    @property
    def time(self) -> float:
        return self.simulation.step_time

    @property
    def peak(self) -> int:
        return max(rank.peak for rank in self.simulation.ranks)


class PipelineSearch:
    """One request. Its `graphs` are the captured one and, where that may pay, the one with a chunked loss."""

    def __init__(
        self, graph: Graph, cluster: Cluster, settings: StepSettings, request: Request, deadline: float
    ) -> None:
        assert request.pipeline is not None
        self.cluster, self.settings, self.request, self.pipeline = cluster, settings, request, request.pipeline
        self.links, inside = PipelineLinks(cluster, self.pipeline.axis), cluster.stage(self.pipeline.axis)
        self.budget, self.mesh = request.memory_budget, inside.shape
        self.limit, self.shards = DeviceFit(cluster).first_limit(self.budget), inside.n_gpus
        self.recipe = StageRecipe(graph, inside, settings, request, self.pipeline.axis) if request.recipe else None
        self.solver: StageSolver
        if self.recipe:
            self.solver, self.graphs = RecipeStages(self.recipe), [self.recipe.graph]
            self.all_graphs = self.graphs
            self.shards //= ranks(self.recipe.whole.replicate, self.mesh)
        else:
            self.solver = SearchedStages(inside, settings, request, self.limit, deadline)
            self.graphs, self.all_graphs = (
                LossChoice(
                    graph, DeviceFit(inside), settings, replace(request, memory_budget=budget), self.links.size
                ).graphs
                for budget in (self.budget, 0)
            )
        pinned_nodes(request.pins, self.graphs[0], inside)  # its errors are the user's
        self._stages: dict[tuple[int, bool], tuple[Candidate, Stage]] = {}
        self._cached: dict[int, int] = {}

    def best(self) -> Staged:
        """The fastest that fits, or else the smallest."""
        arrangements, best = self.arrangements(self.limit), None
        try:
            arrangements = [each for each in arrangements if self._could_fit(each)] or arrangements[:1]
            every = dict.fromkeys([*arrangements, *map(self._recut, arrangements)])
            for bound, arrangement in sorted(((self._bound(each), each) for each in every), key=lambda x: x[0]):
                if best is None or bound < _WORTH_SOLVING * best.time:
                    best = self._fitted(arrangement, best.time if best else math.inf) or best
            if best:
                return best
            arrangements = self.arrangements(0)
            leanest = [each for each in arrangements if each.schedule == self._leanest(arrangements)]
            best = min((self._staged(each, [0] * self.links.size) for each in leanest), key=lambda each: each.peak)
            return (self._fitted(best.arrangement, best.time) or best) if self.fits(best) else best
        except OutOfTime:
            if best is None or not self.fits(best):
                raise
            return best

    @staticmethod
    def _leanest(arrangements: Sequence[Arrangement]) -> str:
        """Zero-bubble holds on to more than the schedule that it refines."""
        return min((each.schedule for each in arrangements), key=lambda name: name in ("zero_bubble", "gpipe"))

    def arrangements(self, limit: int) -> list[Arrangement]:
        """For each schedule that was asked for and has stages enough, with cuts that suit so much memory."""
        found, errors, size, count = [], [], self.links.size, self.settings.grad_accum
        for schedule, each in self.pipeline.choices(size):
            if size * each <= MAX_STAGES and size * each * count <= MAX_FORWARDS:
                orders = orders_of(schedule, size, each, count)
                for graph in self.graphs if limit else self.all_graphs:
                    own = orders if graph.training else forwards_only(orders)
                    try:
                        found.append(Arrangement(graph, schedule, own, self._cuts(graph, in_flight(own), limit)))
                    except ExplorerError as error:
                        errors.append(error)
        if not found:
            raise errors[0]
        return found

    def model(self, graph: Graph, places: tuple[int, ...]) -> StageModel:
        loads = loads_of(graph, places, self.cluster.with_mesh({"": 1}), self.settings)
        rate = max(self.links.time("send_recv", _LARGE_SEND, (at, at + 1)) for at in range(self.links.size - 1))
        return StageModel(loads, math.prod(self.mesh), self.shards, rate / _LARGE_SEND, self.request.recompute)

    def _cuts(self, graph: Graph, counts: list[int], limit: int) -> tuple[int, ...]:
        if self.pipeline.cuts is not None:
            return named_cuts(graph, self.pipeline.cuts)
        places = possible_cuts(graph, len(counts))
        return self._balanced(self.model(graph, places), places, counts, limit)

    def _balanced(self, model: StageModel, places: Sequence[int], counts: list[int], limit: int) -> tuple[int, ...]:
        starts = balanced(model, counts, limit * self.links.size / len(counts))
        return tuple(places[start - 1] for start in starts[1:-1])

    def _could_fit(self, arrangement: Arrangement) -> bool:
        """Not if the rough model has a stage far over the budget, even with all the recomputation that is allowed."""
        if self.pipeline.cuts is not None:
            return True
        graph, _, orders, cuts = arrangement
        model = self.model(graph, places := possible_cuts(graph, len(cuts) + 1))
        spans = zip(in_flight(orders), pairwise(_pieces(places, cuts)), strict=True)
        return all(model.memory(count)[0][span] <= _FAR_OVER * self.budget for count, span in spans)

    def _recut(self, arrangement: Arrangement) -> Arrangement:
        """With the rough model corrected by the stages that it led to, since layers don't all shard alike."""
        if self.pipeline.cuts is not None:
            return arrangement
        graph, _, orders, cuts = arrangement
        model = self.model(graph, places := possible_cuts(graph, len(cuts) + 1))
        times = [self._stage(candidate, False).cost.time for candidate in self._roomiest(arrangement)]
        loads = model.loads.corrected(_pieces(places, cuts), times)
        return arrangement._replace(
            cuts=self._balanced(replace(model, loads=loads), places, in_flight(orders), self.limit)
        )

    def _roomiest(self, arrangement: Arrangement) -> list[Candidate]:
        """Each stage as if it had a rank to itself, and one micro-batch in flight."""
        whole = arrangement.graph
        return [self.solver.solve(whole, stage, 1, self.limit) for stage in split(whole, arrangement.cuts)]

    def _bound(self, arrangement: Arrangement) -> float:
        """Less memory makes no stage faster. Of two that tie, the one that holds less comes first."""
        return float(f"{self._simulated(arrangement, self._roomiest(arrangement)).time:.4g}")

    def _simulated(self, arrangement: Arrangement, candidates: Sequence[Candidate]) -> Staged:
        is_split = arrangement.schedule == "zero_bubble" and arrangement.graph.training
        stages = [self._stage(candidate, is_split) for candidate in candidates]
        return Staged(arrangement, stages, simulate_pipeline(arrangement.orders, [s.cost for s in stages], self.links))

    def _stage(self, candidate: Candidate, is_split: bool) -> Stage:
        if (key := (id(candidate.program), is_split)) not in self._stages:
            run = with_late_weights(candidate, self.settings.grad_accum) if is_split else candidate
            self._stages[key] = candidate, Stage(run, cost_of(run.graph, run.program, self.mesh))
        stage = self._stages[key][1]
        return stage._replace(candidate=replace(stage.candidate, waiting=candidate.waiting))

    def _staged(self, arrangement: Arrangement, limits: Sequence[float]) -> Staged:
        """A rank's stages share its limit by what each would like to have."""
        whole, counts, size = arrangement.graph, in_flight(arrangement.orders), self.links.size
        graphs, shares = split(whole, arrangement.cuts), [float(limit) for limit in limits]
        if len(graphs) > size:
            liked = list(map(with_in_flight, self._roomiest(arrangement), counts))
            passing = [_passing_bytes(candidate) for candidate in liked]
            totals = [sum(candidate.peak for candidate in liked[rank::size]) for rank in range(size)]
            # Only one of them runs at a time.
            rooms = [limit and limit + sum(passing[r::size]) - max(passing[r::size]) for r, limit in enumerate(limits)]
            shares = [each.peak * min(rooms[at % size] / totals[at % size], 1) for at, each in enumerate(liked)]
        own = zip(graphs, counts, shares, strict=True)
        return self._simulated(arrangement, [self.solver.solve(whole, g, count, round(x)) for g, count, x in own])

    def _fitted(self, arrangement: Arrangement, cutoff: float) -> Staged | None:
        """None if it does not fit, or takes as long as `cutoff`. A rank that is over gets a lower limit."""
        limits, peaks = [float(self.limit)] * self.links.size, [-1] * self.links.size
        for tightening in range(_TIGHTENINGS + 1):
            staged = self._staged(arrangement, limits)
            if staged.time >= cutoff:
                return None
            if not (over := {rank: excess for rank, excess in enumerate(self._excesses(staged)) if excess > 0}):
                return staged
            for rank, excess in over.items():
                own = [stage.candidate.peak for stage in staged.stages[rank :: self.links.size]]
                peak, is_alone = staged.simulation.ranks[rank].peak, len(own) == 1
                if not limits[rank] or (is_alone and own[0] > limits[rank]):
                    return None
                less = min(limits[rank], own[0] if is_alone else peak) - excess - _MARGIN * 2**tightening * self.budget
                limits[rank] = max(less, 0) if tightening < _TIGHTENINGS - 1 and peak != peaks[rank] else 0
                peaks[rank] = peak
        return None

    def footprints(self, staged: Staged) -> list[Footprint]:
        candidates = [stage.candidate for stage in staged.stages]
        for each in candidates:
            if id(each.program) not in self._cached:
                self._cached[id(each.program)] = cached_bytes(each.program, self.cluster, each.simulation)
        cached = [self._cached[id(each.program)] for each in candidates]
        return rank_footprints(self.cluster, [each.program for each in candidates], cached, staged.simulation)

    def _excesses(self, staged: Staged) -> list[int]:
        """By how many bytes each rank is over the budget, or over the GPU where it must fit that too."""
        excesses, gpu = [rank.peak - self.budget for rank in staged.simulation.ranks], self.cluster.gpu
        if must_fit(gpu, self.budget) and max(excesses) <= 0:
            return [footprint.total - gpu.memory for footprint in self.footprints(staged)]
        return excesses

    def fits(self, staged: Staged) -> bool:
        return max(self._excesses(staged)) <= 0


def _pieces(places: Sequence[int], cuts: Sequence[int]) -> list[int]:
    """The piece at which each stage starts, and one past the last."""
    return [0, *(places.index(cut) + 1 for cut in cuts), len(places) + 1]


def _passing_bytes(candidate: Candidate) -> int:
    """What a stage holds only while it runs."""
    program = candidate.program
    weights = sum(program.buffers[b].nbytes for b in program.sources.values() if program.buffers[b].kind == "weights")
    standing = weights + program.resident_bytes + program.accumulator_bytes + program.optimizer_bytes
    return max(candidate.peak - candidate.waiting - standing - saved_bytes(program), 0)


def pipeline_estimate(graph: Graph, cluster: Cluster, settings: StepSettings, request: Request) -> float:
    """Roughly the step's time: one stage's estimate, scaled to the others by their rough model."""
    assert request.pipeline is not None
    request = replace(request, pipeline=Pipeline(request.pipeline.axis, "1f1b"))
    search = PipelineSearch(graph, cluster, settings, request, math.inf)
    whole, _, orders, cuts = search.arrangements(search.limit)[0]
    model, count, index = search.model(whole, cuts), settings.grad_accum, min(len(cuts) - 1, 1)
    own = search.solver.estimate(whole, split(whole, cuts)[index], in_flight(orders)[index], search.limit) / count
    loads = [later - earlier for earlier, later in pairwise(model.loads.time)]
    sending = 2 * model.loads.width.max() * model.seconds_per_byte / model.gpus
    slowest = own * max(loads) / loads[index] + sending
    return float(count * slowest + (1 - _FILLED) * len(cuts) * (own * sum(loads) / len(loads) / loads[index] + sending))
