"""Running a bucket: several conversions through one flat buffer."""

import math
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from explorer.graph.dtypes import torch_dtype
from explorer.program.instructions import Convert
from explorer.runtime.collectives.redistribute import Collectives
from explorer.sharding.conversion import Step
from explorer.sharding.layout import Shape, ranks

Stages = Generator[tuple[Tensor, ...], None, list[Tensor]]


def wire_dtype(convert: Convert) -> torch.dtype:
    """A stored plan may name a real `reduce_dtype` for a complex gradient, which would lose its imaginary part."""
    return torch_dtype(convert.dtype if torch_dtype(convert.dtype).is_complex else convert.wire_dtype)


def run_bucket(stream: Collectives, bucket: Convert, tensors: list[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
    """The result of each part. Those of a reduction are views of one buffer."""
    return finished(bucket_stages(stream, bucket, tensors, shapes))


def finished(stages: Stages) -> list[Tensor]:
    try:
        while True:
            next(stages)
    except StopIteration as stop:
        return stop.value


def bucket_stages(stream: Collectives, bucket: Convert, tensors: list[Tensor], shapes: Sequence[Shape]) -> Stages:
    """Pauses once the sources are copied in and let go, and again before a gather copies out.

    It yields what it has allocated, which must be held until the collective is done.
    """
    wire, dtype = wire_dtype(bucket), torch_dtype(bucket.dtype)
    tensors = [tensor.resolve_conj().resolve_neg() for tensor in tensors]
    flat: Tensor | None = None  # the buffer that `tensors` are views of, if they are
    for steps in zip(*(part.steps for part in bucket.parts), strict=True):
        if steps[0].kind == "all_gather":
            flat, tensors = None, (yield from _gather(stream, steps, tensors, shapes, wire))
        elif steps[0].kind == "reduce_scatter":
            flat, tensors = yield from _reduce_scatter(stream, steps, tensors, shapes, wire)
        else:
            if flat is None:
                sizes = [tensor.numel() for tensor in tensors]
                flat = torch.cat([t.reshape(-1) for t in tensors], out=tensors[0].new_empty(sum(sizes), dtype=wire))
                tensors = [part.view(t.shape) for part, t in zip(flat.split(sizes), tensors, strict=True)]
                yield (flat,)
            stream.all_reduce(steps[0].axes, flat)
    if flat is None:
        return [tensor.to(dtype) for tensor in tensors]
    start, cast = flat.storage_offset(), flat.to(dtype)
    return [cast.as_strided(t.shape, t.stride(), cast.storage_offset() + t.storage_offset() - start) for t in tensors]


def _gather(
    stream: Collectives, steps: Sequence[Step], tensors: list[Tensor], shapes: Sequence[Shape], wire: torch.dtype
) -> Stages:
    axes, cuts = steps[0].axes, [stream.gathered(step, shape) for step, shape in zip(steps, shapes, strict=True)]
    padded = [cut.padded(tensor) for cut, tensor in zip(cuts, tensors, strict=True)]
    sizes, count = [tensor.numel() for tensor in padded], ranks(axes, stream.mesh)
    flat = tensors[0].new_empty(count, sum(sizes), dtype=wire)
    own = torch.cat([tensor.view(-1) for tensor in padded], out=flat[stream.group(axes).rank()])
    yield (flat,)
    stream.all_gather(axes, flat, own)
    yield ()
    pieces = torch.ops.aten.split_with_sizes_copy(flat, sizes, 1)
    del flat, own
    return [cut.unpack(piece.view(count, *row.shape)) for cut, piece, row in zip(cuts, pieces, padded, strict=True)]


def _reduce_scatter(
    stream: Collectives, steps: Sequence[Step], tensors: list[Tensor], shapes: Sequence[Shape], wire: torch.dtype
) -> Generator[tuple[Tensor, ...], None, tuple[Tensor, list[Tensor]]]:
    axes, cuts = steps[0].axes, [stream.scattered(step, shape) for step, shape in zip(steps, shapes, strict=True)]
    packed = [cut.pack(tensor) for cut, tensor in zip(cuts, tensors, strict=True)]
    padded = [tensor.shape[1:] for tensor in packed]
    sizes, count = [math.prod(shape) for shape in padded], ranks(axes, stream.mesh)
    sent = tensors[0].new_empty(count, sum(sizes), dtype=wire)
    torch.cat([tensor.view(count, size) for tensor, size in zip(packed, sizes, strict=True)], dim=1, out=sent)
    del packed
    tensors.clear()
    flat = sent.new_empty(sum(sizes))
    yield sent, flat
    stream.reduce_scatter(axes, flat, sent)
    parts = zip(flat.split(sizes), padded, cuts, strict=True)
    return flat, [part.view(size).narrow(cut.dim, 0, cut.own) for part, size, cut in parts]
