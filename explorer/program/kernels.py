"""The time and scratch of one node's kernel, under a step's settings and software."""

import math
from collections.abc import Hashable

from explorer.caches import cached
from explorer.graph import Graph, Node, ops
from explorer.graph.dtypes import itemsize
from explorer.graph.fp8 import Role, fp8_roles
from explorer.hardware import Cluster
from explorer.hardware.chunked_loss import ChunkedLoss
from explorer.hardware.compiled_memory import fused_shares
from explorer.hardware.compute import accumulating_time, kernel_time, streamed_experts_time
from explorer.hardware.fp8 import Fp8Matmul
from explorer.hardware.fused_loss import fused_loss
from explorer.hardware.fusion import base_of, fuse
from explorer.hardware.host import host_wait
from explorer.hardware.work import WITH_SCRATCH, Shapes, Work, scratch_of, work_of
from explorer.program.settings import StepSettings


class KernelPrices:
    """For one graph's nodes, at a rank's shapes.

    Attributes:
        shares: By value, the share of its bytes that counts, where a fused kernel does not store all of it.
        wait: For the host.

    Args:
        is_stock: Stock PyTorch runs the step, and not Explorer's runtime.
    """

    def __init__(self, graph: Graph, cluster: Cluster, settings: StepSettings, is_stock: bool) -> None:
        self.graph, self.gpu, self.n_gpus = graph, cluster.gpu, cluster.n_gpus
        self.settings, self.software = settings, settings.software
        parts, shares = fused_loss(graph) if self.software.fused_loss else ({}, {})
        self._fused = parts | (fuse(graph) if settings.fuses else {})
        self.shares = (fused_shares(graph) if settings.fuses else {}) | shares
        self.wait = host_wait(graph, self.gpu, self.n_gpus, settings.compile, self.software.fused_ops)
        self._roles = fp8_roles(graph, settings.fp8_layers) if self.gpu.fp8_tflops else {}
        if settings.fp8 and self.gpu.fp8_tflops and self.software.fp8_experts:
            self._roles = self._roles | _expert_roles(graph)
        self._accumulating = weight_gradients(graph) if self.software.flat_buffers else frozenset()
        self._caster = settings.fp8_caster(is_stock)

    def key(self, node: Node) -> Hashable:
        """Equal for nodes that cost alike under one strategy."""
        return node.form(), self._fused.get(node.id), self._roles.get(node.id), node.id in self._accumulating

    def has_scratch(self, node: Node) -> bool:
        return node.op in WITH_SCRATCH or node.id in self._roles

    def time(self, node: Node, inputs: Shapes, outputs: Shapes) -> float:
        gpu, tf32, wait = self.gpu, self.settings.tf32, self.wait.per_kernel
        if node.op in ops.CHUNKED_LOSSES:
            return ChunkedLoss(node, inputs).time(gpu, tf32)
        if part := self._fused.get(node.id):
            work, is_compiled = part.work(node, inputs, outputs), self.settings.compile and not gpu.synchronous
            nbytes = work.nbytes / (gpu.kernels.compiled_efficiency if is_compiled else 1)
            time = kernel_time(gpu, work._replace(nbytes=nbytes), False)
            return time + wait if part.launches else time - gpu.kernels.launch
        work, casts = work_of(node, inputs, outputs), 0.0
        if work.attention:
            work = work._replace(attention=work.attention._replace(asked=self.software.attention))
        if node.id in self._roles:
            fp8 = self._fp8(node, work, inputs)
            time, casts = fp8.matmul_time(gpu, self.software), fp8.casts_time(gpu, self.software)
        elif node.op == ops.EXPERT_MATMUL and self.software.expert_streams:
            time = streamed_experts_time(gpu, work.dims, work.dtype, tf32, True)
        else:
            time = kernel_time(gpu, work, tf32)
        if node.id in self._accumulating:
            time += accumulating_time(gpu, math.prod(outputs[0]), self.settings.reduce_dtype or "float32")
        return wait + time + casts

    def scratch(self, node: Node, inputs: Shapes, outputs: Shapes) -> int:
        if node.op in ops.CHUNKED_LOSSES:
            return ChunkedLoss(node, inputs).scratch()
        if node.id in self._roles:
            bias = math.prod(outputs[0]) * itemsize(node.dtype) * (node.args.get("bias") is not None)
            return max(self._fp8(node, work_of(node, inputs, outputs), inputs).scratch(), bias)
        return scratch_of(self.gpu, node, inputs, self.software.attention)

    def _fp8(self, node: Node, work: Work, inputs: Shapes) -> Fp8Matmul:
        role, indices = self._roles[node.id], [node.args[name].index for name in ("a", "b")]
        numels = [math.prod(inputs[index]) for index in indices]
        shares = [1.0, 1.0]
        if self.software.fp8_gather:  # each rank casts the part that it sends
            wholes = (node.inputs[index].numel for index in indices)
            shares = [min(whole / self.n_gpus / max(own, 1), 1) for whole, own in zip(wholes, numels, strict=True)]
        if self.software.fp8_scaling == "delayed" and role != "weight":  # a weight is cast once a step, and kept
            numels[1], shares[1] = numels[1] // self.settings.grad_accum, 1.0
        return Fp8Matmul(role, work.dims, work.dtype, tuple(numels), tuple(shares), self._caster)


def _expert_roles(graph: Graph) -> dict[int, Role]:
    return {
        node.id: "forward" if node.phase == "forward" else "input" if node.value.is_routed else "weight"
        for node in graph.nodes
        if node.op == ops.EXPERT_MATMUL
    }


@cached()
def weight_gradients(graph: Graph) -> frozenset[int]:
    """The matmuls whose result is a weight's gradient."""
    makers = (graph.producer[base_of(graph, node.inputs[0]).id] for node in graph.nodes if node.op == "gradient")
    return frozenset(node.id for node in makers if node.op in (ops.MATMUL, ops.EXPERT_MATMUL))
