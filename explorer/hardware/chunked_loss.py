"""The chunks of an output head and its cross entropy: their sizes, their kernels and their scratch."""

import math
from collections import Counter
from collections.abc import Sequence

from explorer.graph import Node, ops
from explorer.graph.dtypes import itemsize
from explorer.hardware.compute import matmul_time, streaming_time
from explorer.hardware.gpu import GPU

_MOST_LOGITS = 2**27  # in a chunk
_FEWEST_CHUNKS = 8
_ALIGNMENT = 128  # of a large chunk, for the matmuls' tiles
_OPS_FOR_A_CHUNK = 14


def chunk_size(length: int, other: int) -> int:
    """How much of one of the logits' dims a chunk has. It has all of the `other`."""
    size = max(min(_MOST_LOGITS // max(other, 1), -(-length // _FEWEST_CHUNKS)), 1)
    return size // _ALIGNMENT * _ALIGNMENT if size > 8 * _ALIGNMENT else -(-size // 8) * 8


class ChunkedLoss:
    """It follows `runtime/kernels/chunked_loss.py`, for a rank with these local shapes."""

    def __init__(self, node: Node, inputs: Sequence[tuple[int, ...]]) -> None:
        x, weight = (inputs[node.args[name].index] for name in ("x", "weight"))
        self.tokens, self.width, self.classes = math.prod(x[:-1]), x[-1], weight[node.args["transposed"]]
        self.dtype, self.backward = node.operand("x").dtype, node.op == ops.CHUNKED_LOSS_BACKWARD
        self.size, self.wide = itemsize(self.dtype), max(itemsize(self.dtype), 4)
        self.transforms = [name for name, _ in node.args["transforms"]]
        self.of_x, self.of_weight, self.of_bias = node.args.get("output_mask", (False,) * 3)
        length, other = (self.classes, self.tokens) if self.backward else (self.tokens, self.classes)
        step = chunk_size(length, other)
        sizes = Counter({step: length // step}) + Counter([length % step] if length % step else [])
        self.chunks = {(other, size) if self.backward else (size, other): count for size, count in sizes.items()}

    def time(self, gpu: GPU, tf32: bool) -> float:
        total = 0.0
        for (tokens, classes), count in self.chunks.items():
            matmuls = [(tokens, classes, self.width)]
            matmuls += [(tokens, self.width, classes)] * self.of_x + [(classes, self.width, tokens)] * self.of_weight
            traffic = [tokens * classes * nbytes for nbytes in self._passes()]
            traffic += [tokens * self.width * (self.size + 2 * self.wide)] * self.of_x
            device = sum(matmul_time(gpu, (1, *dims), self.dtype, tf32, True) for dims in matmuls)
            device += sum(streaming_time(gpu, nbytes) for nbytes in traffic)
            device /= gpu.kernels.chunk_efficiency
            host = _OPS_FOR_A_CHUNK * gpu.kernels.host
            total += count * (device + host if gpu.synchronous else max(device, host))
        return total

    def _passes(self) -> list[float]:
        """The bytes that each kernel over a chunk moves for one logit."""
        size, wide, passes = self.size, self.wide, [2.0 * self.size] * len(self.transforms)
        if not self.backward:  # the softmax reads its input twice, and the largest is taken of both
            return [*passes, 2 * size + wide, size, wide]
        undone = [2.0 * wide + size * (name == "tanh") for name in self.transforms]
        return [
            *passes,
            size + wide,
            2 * wide,
            2 * wide,
            *undone,
            *[size + wide] * (size < wide),
            *[size] * self.of_bias,
        ]

    def scratch(self) -> int:
        logits = max((tokens * classes for tokens, classes in self.chunks), default=0)
        if not self.backward:
            return logits * (self.size + self.wide)
        rows = self.tokens * self.width * self.of_x  # their sum is wide, and a chunk's term is as the result will be
        chunk = logits * (self.size * (1 + self.transforms.count("tanh")) + self.wide)
        return rows * (self.wide - self.size) + max(chunk, logits * self.size + rows * self.size)
