"""Random ops: replicas draw the same numbers, shards different ones, and a recomputed op its first ones again."""

import hashlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from explorer.graph import Node, ops
from explorer.runtime.kernels.dispatch import Kernel, Local, kernel_for


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def random_kernel(
    node: Node, local: Local, device: torch.device, seed: Callable[[], int], as_one_device: bool
) -> Kernel:
    """With `as_one_device` each rank draws the whole tensor and keeps its part, so that a check has an answer."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    drawn_by = node.origin if node.op == ops.ATTENTION_BACKWARD else node.id
    kernel = kernel_for(node, Local.whole(node) if as_one_device else local, device)
    corner = () if as_one_device else tuple(part.start for part in local.outputs[0])

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        state = generator.get_state()  # the user's own draws go on from where they were
        try:
            generator.manual_seed(seed_of(seed(), drawn_by, corner))
            return draw(tensors)
        finally:
            generator.set_state(state)

    def draw(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not as_one_device:
            # Random kernels fill memory in order, so the same draw needs the same strides.
            return kernel(tensors if node.op in ops.OWN else [tensor.contiguous() for tensor in tensors])
        whole = [tensor.new_zeros(value.shape) for tensor, value in zip(tensors, node.inputs, strict=True)]
        for padded, box, tensor in zip(whole, local.inputs, tensors, strict=True):
            padded[box] = tensor
        return [result[box].clone() for result, box in zip(kernel(whole), local.outputs, strict=True)]

    return run
