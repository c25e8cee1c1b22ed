"""Choosing cuts by dynamic programming, over a rough model of each stage's time and memory."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from explorer.arrays import np
from explorer.caches import cached
from explorer.graph import Graph
from explorer.graph.dtypes import itemsize
from explorer.hardware import Cluster
from explorer.pipeline.flow import flow_of
from explorer.program.pricing import Pricer, lasting_bytes
from explorer.program.settings import StepSettings
from explorer.sharding.layout import Layout
from explorer.sharding.strategy import replicated

_FORWARD = 1 / 3  # of a micro-batch's time, and so the most that recomputing adds
_OVER_BUDGET = 1e3  # times its share over, for the time of a stage that can't fit
_AS_FAST = 1.015  # within the error of the model
_MEMORY = 0.3  # the weight of even memory, beside that of even time
_ACCUMULATING = 3  # passes over a gradient


@dataclass(frozen=True)
class Loads:
    """Running sums over the pieces between possible cuts, for one micro-batch on one device.

    Attributes:
        state: The bytes of the weights, gradients and optimizer state.
        saved: The bytes that the backward reads, with no recomputation.
        boundaries: Those that cross the cuts, which are all that full recomputation holds.
        width: Not a sum: those that cross each cut.
    """

    time: "np.ndarray"
    state: "np.ndarray"
    saved: "np.ndarray"
    boundaries: "np.ndarray"
    width: "np.ndarray"

    def corrected(self, starts: Sequence[int], times: Sequence[float]) -> "Loads":
        """Given what the stages between these pieces turned out to take, in any unit. The middle ones set the scale,
        and what the two at the ends take beyond that goes to the first piece and to the last."""
        rough = np.maximum(np.diff(self.time[list(starts)]), 1e-12)
        ratios = np.array(times) / rough
        scale = max(np.median(ratios[1:-1]) if len(times) > 2 else ratios.min(), 1e-12)
        pieces = np.diff(self.time)
        pieces[[0, -1]] = np.maximum(pieces[[0, -1]] + ((ratios / scale - 1) * rough)[[0, -1]], 0)
        return replace(self, time=np.r_[0, pieces.cumsum()])


@cached(keep=8)
def loads_of(graph: Graph, places: tuple[int, ...], device: Cluster, settings: StepSettings) -> Loads:
    """`device` is a cluster of one GPU."""
    flow, pricer = flow_of(graph), Pricer(graph, device, settings)
    time, state, saved = (np.zeros(len(places) + 2) for _ in range(3))
    wanted: dict[int, int] = {}
    times: dict[object, float] = {}
    for node in graph.nodes:
        if node.is_op and not node.is_view:
            if (form := node.form()) not in times:
                times[form] = sum(task.time for task in pricer.node(node, replicated(node)))
            time[flow.stage_of(node, places) + 1] += times[form]
            for value in node.inputs if node.phase == "backward" else ():
                if (maker := flow.maker(value)).phase == "forward" and maker.is_op:
                    nbytes = value.nbytes if value in maker.outputs else maker.outputs[0].nbytes
                    wanted[maker.id] = max(wanted.get(maker.id, 0), nbytes)
    for maker_id, nbytes in wanted.items():
        saved[flow.stage_of(graph.nodes[maker_id], places) + 1] += nbytes
    for parameter in graph.parameters.values():
        node = graph.nodes[parameter.node]
        for piece in {bisect.bisect_right(places, at) + 1 for at in flow.readers.get(node.id, ())}:
            state[piece] += lasting_bytes(graph, parameter, settings)
            if parameter.has_gradient:
                time[piece] += pricer.update(node, Layout.replicated(len(node.shape))).time / settings.grad_accum
                time[piece] += pricer.copy(_ACCUMULATING * node.outputs[0].numel * itemsize(parameter.dtype)).time
    width = np.r_[0, flow.width[list(places)], 0]
    return Loads(time.cumsum(), state.cumsum(), saved.cumsum(), np.r_[0, width[:-1].cumsum()], width)


@dataclass(frozen=True)
class StageModel:
    """The rough model. A stage is the pieces from a first up to a last, and its figures are matrices by those two.

    Attributes:
        gpus: Those of one stage, which share its work.
        shards: Those of them that share its weights.
        seconds_per_byte: Of a send.
        recompute: As `solve` takes it.
    """

    loads: Loads
    gpus: int
    shards: int
    seconds_per_byte: float
    recompute: str

    def memory(self, in_flight: int) -> tuple["np.ndarray", "np.ndarray"]:
        """The least, and the most that is of any use."""
        loads, pieces = self.loads, len(self.loads.time) - 1
        state, saved = _spans(loads.state) / self.shards, _spans(loads.saved) / self.gpus
        own = np.r_[0, np.diff(loads.saved)] / self.gpus
        largest = np.maximum.accumulate(np.triu(np.broadcast_to(own, (pieces + 1, pieces + 1)), 1), axis=1)
        most = state + in_flight * saved
        least = np.minimum(state + in_flight * _spans(loads.boundaries) / self.gpus + largest, most)
        some = (least + most) / 2
        return {"none": (most, most), "full": (least, least), "selective": (some, some)}.get(
            self.recompute, (least, most)
        )

    def time(self, in_flight: int, budget: float) -> "np.ndarray":
        """Of one micro-batch. Recomputing spares the cheapest bytes first."""
        least, most = self.memory(in_flight)
        short = np.clip((most - budget) / np.maximum(most - least, 1), 0, 1) * (most > least)
        sending = self.loads.width * self.seconds_per_byte / self.gpus
        time = _spans(self.loads.time) / self.gpus * (1 + _FORWARD * short**2) + sending[:, None] + sending
        return np.where(least > budget, self.loads.time[-1] * _OVER_BUDGET * least / max(budget, 1), time)


def _spans(sums: "np.ndarray") -> "np.ndarray":
    return sums - sums[:, None]


def balanced(model: StageModel, in_flight: Sequence[int], budget: float) -> list[int]:
    """The pieces at which the stages start, and one past the last.

    The slowest stage is as fast as it can be, and then time and memory are spread as evenly as that allows. With no
    budget at all, the fullest stage is as small as it can be.
    """
    times = {count: model.time(count, budget) for count in set(in_flight)}
    slowest, _ = _best([times[count] for count in in_flight], np.maximum)
    memory = {count: model.memory(count)[1] for count in times}
    scale = max(memory[max(times)][0, -1] / len(in_flight), 1)
    evenness = {
        count: np.where(
            time <= slowest * _AS_FAST, (time / (slowest or 1)) ** 2 + _MEMORY * (memory[count] / scale) ** 2, np.inf
        )
        for count, time in times.items()
    }
    return _best([evenness[count] for count in in_flight], np.add)[1]


def _best(costs: Sequence["np.ndarray"], combine: Callable[..., "np.ndarray"]) -> tuple[float, list[int]]:
    edges = len(costs[0])
    is_empty = np.tri(edges, dtype=bool)
    best, choices = np.r_[0.0, np.full(edges - 1, np.inf)], []
    for cost in costs:
        totals = np.where(is_empty, np.inf, combine(best[:, None], cost))
        best = totals.min(0)
        choices.append(totals.argmin(0))
    starts = [edges - 1]
    for choice in reversed(choices):
        starts.insert(0, int(choice[starts[0]]))
    return float(best[-1]), starts
