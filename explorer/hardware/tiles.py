"""The time and scratch of attention's tiles, where a sequence is split or packed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from explorer.graph import Node, ops
from explorer.graph.dtypes import itemsize
from explorer.graph.tiles import Tile, band_for, even_ends, packed_tiles, pairs_in, tiles_of
from explorer.hardware.attention import AttentionCall, platform_of, scratch_bytes
from explorer.hardware.compute import kernel_time, streaming_time
from explorer.hardware.gpu import GPU
from explorer.hardware.software import Software
from explorer.hardware.work import Shapes, attention_call, attention_work

_OPS_FOR_A_TILE = 8  # its slices, its kernel, and adding its result to the others'


class TilePrices:
    """For one attention node, with this rank's samples and heads."""

    def __init__(self, gpu: GPU, node: Node, inputs: Shapes, tf32: bool, software: Software) -> None:
        self.gpu, self.tf32, self.band = gpu, tf32, band_for(node)
        self.backward, self.has_mask = node.op == ops.ATTENTION_BACKWARD, node.args["mask"] is not None
        self.call = attention_call(node, inputs, software.attention)._replace(
            is_tile=True, varies="documents" in node.args
        )
        self.size, self.wide = itemsize(node.dtype), max(itemsize(node.dtype), 4)
        self.is_fused = software.fused_context
        self.merged = self.size if self.is_fused else self.wide  # the bytes of an element of the tiles' sum
        self.ends, self.samples = None, 1
        if "documents" in node.args:  # each sample has its own tiles
            self.ends = even_ends(node.operand("query").shape[2], node.args["document_length"])
            self.samples = max(inputs[0][0], 1)
            self.call = self.call._replace(
                heads=self.call.heads // self.samples, key_heads=self.call.key_heads // self.samples
            )

    def tiles(self, queries: Sequence[range], keys: Sequence[range]) -> Iterator[Tile]:
        for rows in queries:
            for columns in keys:
                if self.ends:
                    yield from packed_tiles(rows, columns, self.band, self.ends)
                else:
                    yield from tiles_of(rows, columns, self.band, self.has_mask)

    def time(self, tiles: Iterable[Tile]) -> float:
        if self.is_fused and not (self.ends or self.has_mask):
            return self._fused_time(list(tiles))
        alike = Counter(Tile(range(len(tile.queries)), range(len(tile.keys)), tile.kind) for tile in tiles)
        return self.samples * sum(count * self._time(tile) for tile, count in alike.items())

    def scratch(self, tile: Tile) -> int:
        """Its results, and what its kernel allocates beside them."""
        call = self._call(tile)
        band_mask = call.rows * call.columns * (tile.kind == "masked" and not self.has_mask)
        return self._results(call) * self.size + scratch_bytes(platform_of(self.gpu), call, self.backward) + band_mask

    def _call(self, tile: Tile) -> AttentionCall:
        planes = (self.call.mask_planes or 1) * (tile.kind == "masked")
        shape = {"rows": len(tile.queries), "columns": len(tile.keys)}
        return self.call._replace(**shape, mask_planes=planes, is_causal=tile.kind == "causal")  # type: ignore[arg-type]

    def _results(self, call: AttentionCall) -> int:
        keys = call.key_heads * call.columns * (call.width + call.value_width)
        return (
            call.heads * call.rows * call.width + keys if self.backward else call.heads * call.rows * call.value_width
        )

    def _fused_time(self, tiles: list[Tile]) -> float:
        """One kernel takes them all."""
        if not tiles:
            return 0.0
        rows, columns = sum(map(len, {tile.queries for tile in tiles})), sum(map(len, {tile.keys for tile in tiles}))
        return self._kernel_time(self._call(Tile(range(rows), range(columns), "full")), sum(map(pairs_in, tiles)))

    def _time(self, tile: Tile) -> float:
        return self._kernel_time(self._call(tile), pairs_in(tile))

    def _kernel_time(self, call: AttentionCall, pairs: int) -> float:
        keys = call.key_heads * call.columns * (call.width + call.value_width)
        read = (call.heads * call.rows * (call.width + call.value_width) + keys) * self.size * (1 + self.backward)
        read += call.mask_planes * call.rows * call.columns * (1 + 2 * self.size)
        kernel = kernel_time(self.gpu, attention_work(call, pairs, read, self.backward), self.tf32)
        device = kernel + streaming_time(self.gpu, self._results(call) * (self.size + 2 * self.merged))
        host = _OPS_FOR_A_TILE * self.gpu.kernels.host
        return device + host if self.gpu.synchronous else max(device, host)
