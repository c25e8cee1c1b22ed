"""`compile=True`: each stretch of local ops between collectives is one function for torch.compile.

Collectives stay outside, so they keep the plan's order. Stretches that are alike, as in repeated blocks, compile once.
"""

import itertools
import warnings
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.graph import Graph, ops
from explorer.graph.calls import is_random
from explorer.graph.determinism import is_nondeterministic
from explorer.program.instructions import Compute, Free, Instruction
from explorer.runtime.kernels.dispatch import Kernel
from explorer.runtime.kernels.indices import reads_indices
from explorer.sharding.layout import Box

# Attention is one fused kernel already, a loop of chunks would be unrolled, and experts' sizes depend on the data.
# The compiler has no code for complex numbers, and may overlook a pending conjugation or negation. It may add up
# the last two in any order.
_EAGER = {*ops.ATTENTIONS, *ops.CHUNKED_LOSSES, ops.GROUPED_MATMUL, "aten._neg_view.default"}
_EAGER |= {ops.EMBEDDING_BACKWARD, "aten.max_pool2d_with_indices_backward.default"}
_MOST_OPS = 256  # a region's inputs live until it ends
_FUNCTIONS: dict[Hashable, Kernel] = {}


class CompiledRegion:
    """A stretch of local ops that torch.compile runs.

    `parts` as one kernel. `outputs` are the buffers that outlive it.
    """

    def __init__(
        self,
        parts: list[Compute],
        freed: set[int],
        graph: Graph,
        kernels: Mapping[int, Kernel],
        box: Callable[[int], Box],
    ) -> None:
        self.parts, self.node, self._kernels = parts, parts[0].node, [kernels[part.node] for part in parts]
        made = dict.fromkeys(buffer for part in parts for buffer in part.outputs)
        self.inputs = tuple(dict.fromkeys(buffer for part in parts for buffer in part.inputs if buffer not in made))
        self.outputs = tuple(buffer for buffer in made if buffer not in freed)
        self.frees = [Free(buffer) for buffer in sorted(freed - made.keys())]
        index = {buffer: at for at, buffer in enumerate([*self.inputs, *made])}
        nodes = [graph.nodes[part.node] for part in parts]
        self._name = nodes[0].name
        self._form = repr(
            [
                [(node.op, node.args, [(v.shape, v.dtype) for v in node.inputs + node.outputs]) for node in nodes],
                [[index[buffer] for buffer in part.inputs] for part in parts],
                [index[buffer] for buffer in self.outputs],
                [box(buffer) for buffer in index],
            ]
        )

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [tensor.detach().resolve_neg() for tensor in tensors]
        # A trace decides from the strides whether a reshape copies.
        key = self._form, tuple((tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors)
        if key not in _FUNCTIONS:
            _FUNCTIONS[key] = self._compile(tensors)
        return _FUNCTIONS[key](tensors)

    def _eager(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        slots = dict(zip(self.inputs, tensors, strict=True))
        for part, kernel in zip(self.parts, self._kernels, strict=True):
            slots.update(zip(part.outputs, kernel([slots[buffer] for buffer in part.inputs]), strict=True))
        return [slots[buffer] for buffer in self.outputs]

    def _compile(self, tensors: list[Tensor]) -> Kernel:
        from torch._dynamo.exc import TorchDynamoException
        from torch.fx.experimental.proxy_tensor import make_fx

        try:
            traced: Any = make_fx(lambda *inputs: self._eager(inputs), tracing_mode="fake")(*tensors)
        except RuntimeError as error:  # an op whose output depends on its data
            message = f"The ops from {self._name} on run eagerly, since they can't be traced: {error!s:.200}"
            warnings.warn(message, ExplorerWarning, stacklevel=2)
            return self._eager
        # Each rank would else time its own variants of a reduction, and replicas would round differently.
        function = torch.compile(traced.forward, dynamic=False, fullgraph=True, options={"deterministic": True})
        try:
            shared = _shares_memory(tensors, function(*tensors))
        except TorchDynamoException as error:
            raise ExplorerError(
                f"torch.compile failed on the ops from {self._name} on: {error!s:.500}\n"
                "It needs a C++ compiler on a CPU and Triton on a GPU. Without them, solve with compile=False."
            ) from error
        # An all-reduce may overwrite an output, so one that the compiler found equal to another tensor is copied.
        fakes = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
        results = [node.meta["val"] for node in traced.graph.output_node().args[0]]
        copies = [now and not meant for now, meant in zip(shared, _shares_memory(fakes, results), strict=True)]
        return lambda inputs: [r.clone() if copy else r for r, copy in zip(function(*inputs), copies, strict=True)]


def _shares_memory(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[bool]:
    """For each output, whether it has the storage of an input or of an earlier output."""
    storages = [tensor.untyped_storage() for tensor in (*inputs, *outputs)]
    return [any(storages[at] is other for other in storages[:at]) for at in range(len(inputs), len(storages))]


def with_regions(
    section: Sequence[Instruction],
    graph: Graph,
    kernels: Mapping[int, Kernel],
    box: Callable[[int], Box],
    on_cpu: bool,
    eager: Container[int],
) -> list[Instruction | CompiledRegion]:
    """The `eager` nodes stay outside. So do lookups on a CPU: compiled, a bad index may abort the process."""

    def is_local(instruction: Instruction) -> bool:
        if isinstance(instruction, Compute):
            node = graph.nodes[instruction.node]
            known = ops.is_built_in(node.op) and node.op not in _EAGER and not (on_cpu and reads_indices(node))
            known = known and not node.is_routed and node.id not in eager
            real = not any("complex" in value.dtype for value in node.inputs + node.outputs)
            if known and real and not (instruction.exchange or is_random(node) or is_nondeterministic(node)):
                return True
        return isinstance(instruction, Free)

    result: list[Instruction | CompiledRegion] = []
    for local, group in itertools.groupby(section, is_local):
        stretch: list[Any] = list(group)
        for piece in _pieces(stretch) if local else [stretch]:
            parts = [part for part in piece if isinstance(part, Compute)]
            if local and any(not graph.nodes[part.node].is_view for part in parts):
                # Frees that come before the first op need not wait for the last.
                first = piece.index(parts[0])
                freed = {part.buffer for part in piece[first:] if isinstance(part, Free)}
                region = CompiledRegion(parts, freed, graph, kernels, box)
                result += [*piece[:first], region, *region.frees]
            else:
                result += piece
    return result


def _pieces(stretch: list[Instruction]) -> list[list[Instruction]]:
    starts = [at for at, instruction in enumerate(stretch) if isinstance(instruction, Compute)][_MOST_OPS::_MOST_OPS]
    return [stretch[start:stop] for start, stop in itertools.pairwise([0, *starts, len(stretch)])]
