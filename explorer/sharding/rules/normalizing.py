"""Ops that mix the elements along some dims: norms, softmax, scans, sorts, pooling and resampling."""

import re
from dataclasses import replace

from explorer.graph import Node, Operand, ops
from explorer.sharding.rules.terms import aligned, dims_of, leading, named
from explorer.sharding.signature import Signature, Term, rule

_AFFINE = ("weight", "bias")


@rule("_softmax _safe_softmax _softmax_backward_data cumsum cumprod cummax cummin logcumsumexp sort topk")
def along_a_dim(node: Node) -> Signature:
    return aligned(node, dims_of(node.args["dim"], len(node.shape)))


@rule("_weight_norm_interface _weight_norm_interface_backward")
def weight_norm(node: Node) -> Signature:
    rank = len(node.shape)
    return aligned(node, set(range(rank)) - dims_of(node.args["dim"], rank))


@rule("_fft_r2c _fft_c2r _fft_c2c")
def fourier(node: Node) -> Signature:
    return aligned(node, dims_of(node.args["dim"], len(node.shape)))


@rule("_log_softmax _log_softmax_backward_data")
def log_softmax(node: Node) -> Signature:
    """The classes may be split, so a loss never has to gather the logits."""
    exchanged = frozenset(f"d{dim}" for dim in dims_of(node.args["dim"], len(node.shape)))
    return replace(aligned(node, ()), exchanged=exchanged)


def _per_row(node: Node, rows: Term) -> Signature:
    """The affine weights are whole. Their gradients, which a backward op returns after the input's, sum over rows."""
    affine = {arg.index for name, arg in node.args.items() if name in _AFFINE and isinstance(arg, Operand)}
    inputs = [leading(() if index in affine else rows, value) for index, value in enumerate(node.inputs)]
    with_rows = int(node.args["output_mask"][0]) if "output_mask" in node.args else len(node.outputs)
    return Signature(inputs, [leading(rows if i < with_rows else (), value) for i, value in enumerate(node.outputs)])


@rule("native_layer_norm native_layer_norm_backward", ops.RMS_NORM, ops.RMS_NORM_BACKWARD)
def layer_norm(node: Node) -> Signature:
    normalized = node.args["dims"] if "dims" in node.args else len(node.args["normalized_shape"])
    return _per_row(node, named(len(node.inputs[0].shape) - normalized))


@rule("native_group_norm native_group_norm_backward")
def group_norm(node: Node) -> Signature:
    return _per_row(node, ("batch",))


@rule(ops.BATCH_NORM, ops.BATCH_NORM_BACKWARD)
def batch_norm(node: Node) -> Signature:
    """The statistics are those of the global batch."""
    inputs, outputs = (
        [("channels",) if len(value.shape) == 1 else leading(("batch", "channels"), value) for value in values]
        for values in (node.inputs, node.outputs)
    )
    return Signature(inputs, outputs, exchanged=frozenset({"batch"}))


_SPATIAL = """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""


@rule(_SPATIAL, "max_unpool2d max_unpool3d", *(f"{name}_backward" for name in _SPATIAL.split()))
def spatial(node: Node) -> Signature:
    rank, count = len(node.shape), int(re.findall(r"(\d)d", node.op)[0])
    return aligned(node, range(rank - count, rank))


@rule("im2col col2im grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward")
def per_image(node: Node) -> Signature:
    batch: Term = ("batch",) if min(len(value.shape) for value in node.inputs + node.outputs) > 2 else ()
    return Signature(
        [leading(batch, value) for value in node.inputs], [leading(batch, value) for value in node.outputs]
    )
