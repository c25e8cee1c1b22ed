"""Whether the search chunks the loss. That changes the graph, so each way is a MILP of its own."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from explorer.errors import ExplorerError
from explorer.graph import Graph, ops
from explorer.graph.chunked_loss import chunked
from explorer.graph.heads import logits_of
from explorer.hardware import Cluster
from explorer.plan.candidate import Candidate, OutOfTime
from explorer.plan.pins import pinned_nodes
from explorer.plan.plan import Request
from explorer.program.instructions import Compute
from explorer.program.settings import StepSettings
from explorer.solver.device_fit import DeviceFit
from explorer.solver.rivals import state_bytes
from explorer.solver.searches import search_for

_COPIES = 3  # of the logits, in an eager cross entropy's backward
_BYTES_FOR_A_LOGIT = 4 * _COPIES
_NOTABLE = 0.1  # of the memory
_LARGE = 0.15  # and from here on, the chunked loss is the likelier
_SHORT_OF_MEMORY = 0.01  # of a step spent recomputing
_CHEAP = 0.02  # of a step spent in the head's forward
_WORTH_A_SEARCH = 0.02  # of a step


def are_notable(logits: int, cluster: Cluster, memory: float) -> bool:
    return logits > 0 and _BYTES_FOR_A_LOGIT * logits / cluster.n_gpus >= _NOTABLE * memory


class LossChoice:
    """`graphs` are those that are worth a search, the likelier first."""

    def __init__(
        self, graph: Graph, device: DeviceFit, settings: StepSettings, request: Request, ranks: int = 1
    ) -> None:
        """`ranks` is a pipeline's, of which `device` is one."""
        self.device, self.settings, self.budget = device, settings, request.memory_budget
        self.request, cluster, found = request, device.cluster, logits_of(graph)
        self.least_logits = _COPIES * found.softmax_bytes / cluster.n_gpus if graph.training else 0
        logits = found.chunkable
        state = state_bytes("fsdp", graph, cluster, settings) / ranks if logits else 0
        memory, self._has_last_resort = max(self.budget, state), are_notable(logits, cluster, state)
        self.graphs = [graph] if _has_pins(graph, cluster, request) else []
        if (are_notable(logits, cluster, memory) or not self.graphs) and (other := chunked(graph)):
            if _has_pins(other, cluster, request):
                self.graphs.insert(0 if self.least_logits >= _LARGE * memory else 1, other)
        self.graphs = self.graphs or [graph]  # whose search says what is wrong with the pins

    def best(self, search: Callable[[Graph], Candidate]) -> Candidate:
        """The fastest that fits, or else the smallest."""
        first = search(self.graphs[0])
        if len(self.graphs) == 1 and not self._adds_last_resort(first):
            return first
        if (gain := self._most_to_gain(first)) <= _WORTH_A_SEARCH:
            return replace(first, gap=max(first.gap or 0.0, gain))
        with suppress(OutOfTime):
            second = search(self.graphs[1])
            best, other = sorted((second, first), key=self._rank)
            if self.device.accepts(other, self.budget):
                return replace(best, gap=max(best.gap or 0.0, other.gap_of(best)))
            return replace(best, is_least=best.is_least and other.is_least)
        return first

    def _adds_last_resort(self, first: Candidate) -> bool:
        """A smaller budget would have tried chunks, so the least memory that it reported may need them."""
        if self._has_last_resort and not first.graph.unchunked and not self.device.accepts(first, self.budget):
            if (other := chunked(first.graph)) and _has_pins(other, self.device.cluster, self.request):
                self.graphs.append(other)
        return len(self.graphs) > 1

    def _rank(self, candidate: Candidate) -> tuple[int, float]:
        return 0 if self.device.accepts(candidate, self.budget) else candidate.peak, candidate.time

    def _most_to_gain(self, first: Candidate) -> float:
        """The share of its step that the other graph may save, or infinity if only a search can tell.

        Chunks gain no more than the logits' memory would. Under torch.compile or in inference, that is unknown.
        """
        if self.settings.fuses or not first.graph.training:
            return math.inf
        if first.graph.unchunked:
            return 0.0 if self._needs_chunks(first) else math.inf
        if not self.device.accepts(first, self.budget):
            return math.inf
        milp = search_for(first.graph, self.device.cluster, self.settings, self.request).milp
        bound = milp.bound(limit := self.device.first_limit(self.budget))
        return 1 - milp.bound(limit + self.least_logits) / bound if bound < math.inf else math.inf

    def _needs_chunks(self, candidate: Candidate) -> bool:
        """Chunking costs the head's forward once more, and saves memory. Recomputing shows what memory is worth."""
        graph, program = candidate.graph, candidate.program
        if self.least_logits > max(self.budget, candidate.peak):
            return True
        if self.request.recompute != "auto" or not self.device.accepts(candidate, self.budget):
            return False
        again = (item for item in program.backward if type(item) is Compute and item.recomputed)
        heads = (i for i in program.forward if type(i) is Compute and graph.nodes[i.node].op == ops.CHUNKED_LOSS)
        recomputing, chunking = self._share(again, candidate), self._share(heads, candidate)
        waiting = candidate.simulation.exposed_comm_time / candidate.time  # in which recomputing may be free
        return recomputing > _SHORT_OF_MEMORY + waiting and chunking < max(_CHEAP, recomputing - waiting)

    def _share(self, instructions: Iterable[Compute], candidate: Candidate) -> float:
        return self.settings.grad_accum * sum(task.time for i in instructions for task in i.tasks) / candidate.time


def _has_pins(graph: Graph, cluster: Cluster, request: Request) -> bool:
    """A pin may name a node that only one of the graphs has."""
    try:
        pinned_nodes(request.pins, graph, cluster)
    except ExplorerError:
        return False
    return True
