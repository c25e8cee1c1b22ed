"""The tasks and scratch of an attention that runs in tiles, on its slowest rank."""

import math
from collections.abc import Callable

from explorer.graph import Node, Operand, ops
from explorer.graph.dtypes import itemsize
from explorer.hardware import Cluster
from explorer.hardware.compute import streaming_time
from explorer.hardware.tiles import TilePrices
from explorer.hardware.work import Shapes
from explorer.program.instructions import Task
from explorer.program.settings import StepSettings
from explorer.sharding.context import SEQUENCE_DIM, Context
from explorer.sharding.strategy import Strategy


class TiledAttention:
    """It follows `runtime/kernels/context.py`. `send` prices a transfer of so many bytes to one peer."""

    def __init__(
        self,
        cluster: Cluster,
        node: Node,
        strategy: Strategy,
        inputs: Shapes,
        settings: StepSettings,
        send: Callable[[int], Task],
    ) -> None:
        self.cluster, self.send, self.backward = cluster, send, node.op == ops.ATTENTION_BACKWARD
        self.context = Context.of(node, strategy.inputs, cluster.shape)
        self.prices = TilePrices(cluster.gpu, node, inputs, settings.tf32, settings.software)
        size = self.context.size
        # Work rises or falls along the sequence, or is even.
        self.places = sorted({0, min(1, size - 1), size // 2, size - 1})
        names = [name for name, arg in node.args.items() if isinstance(arg, Operand)]
        nbytes = {name: math.prod(inputs[node.args[name].index]) * itemsize(node.operand(name).dtype) for name in names}
        split = (name for name in names if any(strategy.inputs[node.args[name].index].dims[SEQUENCE_DIM:]))
        self.keys = nbytes["key"] + nbytes["value"]
        self.traded = [nbytes[name] for name in split if name not in ("key", "value")]
        self.traded += [self.keys] * self.context.is_ring
        rows = math.prod(inputs[0][:3])
        width = inputs[node.args["query" if self.backward else "value"].index][3]
        self.results = [rows * width * itemsize(node.dtype), self.keys if self.backward else rows * self.prices.wide]
        self.widening = self.prices.merged // itemsize(node.dtype)
        self.trades = self.context.is_zigzag and not settings.software.fused_context

    def tasks(self) -> tuple[Task, ...]:
        context, prices = self.context, self.prices
        sums = sum(self.results[: 1 + self.backward]) * self.widening
        tasks = [self._copy(2 * self.keys)] * context.is_ring + self._trades(self.traded) + [self._copy(sums)]
        for step in range(context.steps):
            time = max(prices.time(prices.tiles(context.queries(at), context.keys(at, step))) for at in self.places)
            tasks.append(Task("compute", time))
            carries_sums = self.backward and step > 0
            sent = [self.keys] * (step + 1 < context.steps) + [self.keys * self.widening] * carries_sums
            tasks += [self._beside(self.send(sum(sent)), time)] if sent else []
            tasks += [self._copy(4 * self.keys * self.widening)] * carries_sums
        if self.backward and context.steps > 1:
            tasks.append(self.send(self.keys * self.widening))
        tasks.append(self._copy(sums + sums // self.widening))
        return (*tasks, *self._trades(self.results[: 1 + (context.is_ring or not self.backward)]))

    def scratch(self) -> int:
        """At its fullest: during a tile, or when the sums have been cast and are traded back."""
        context, prices, results = self.context, self.prices, sum(self.results)
        held = sum(self.traded) if self.trades else self.keys * context.is_ring
        sums = results * self.widening if self.backward else self.results[0] * self.widening + self.results[1]
        following = self.keys * (context.steps > 1 + self.backward)
        in_flight = following + 2 * self.keys * self.widening * (self.backward and context.steps > 1)
        steps = range(min(context.steps, 2))
        tiles = (t for at in self.places for s in steps for t in prices.tiles(context.queries(at), context.keys(at, s)))
        tile = max(map(prices.scratch, tiles), default=0)
        casts = results if self.widening > 1 else self.keys * self.backward
        trades = self.results[0] * 3 // 2 * self.trades
        return max(held + sums + in_flight + tile, sums + max(casts, trades)) - results

    def _copy(self, traffic: int) -> Task:
        return Task("compute", streaming_time(self.cluster.gpu, traffic))

    def _trades(self, sizes: list[int]) -> list[Task]:
        if not self.trades:
            return []
        return [task for size in sizes for task in (self.send(size // 2), self._copy(3 * size))]

    def _beside(self, transfer: Task, compute: float) -> Task:
        """What is left of a transfer when the tiles beside it end, and what it has taken from them."""
        hidden = min(transfer.time, compute) * (1 - self.cluster.compute_slowdown)
        return transfer._replace(time=transfer.time - hidden, hidden=hidden)
