"""Pure functions from a product's layouts to the kernel for it.

Operands are [outer, inner, addend, row, term], as in kernels/matmul/product.cuh.
"""

from collections.abc import Iterable
from typing import NamedTuple

from dragonrt.ops.matmul.configs import (
    GRAM,
    GRAM_SECOND,
    Access,
    Loaded,
    MixedStrips,
    MixedWgmma,
    Skinny,
    StreamedWgmma,
    Tiled,
    TiledFma,
    TiledMma,
    TiledWgmma,
    Types,
)
from dragonrt.ops.matmul.params import SCALE_TERMS, FusedEpilogue
from dragonrt.runtime.arch import HOPPER, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, INT8
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.sizes import ceil_div, round_up

SKINNY_ROWS = 16
# Tiles from the largest to the smallest, with their stages.
_WGMMA_TILES = {(128, 256): 4, (128, 128): 6, (64, 64): 6}
_MIXED_TILES = {(128, 256): 3, (64, 64): 4}
_STREAMED_TILES = [(128, 2048), (128, 512)]
_FEWEST_USES_OF_A_STRIP = 3
_LOADED_TILES = [(128, 128), (64, 64)]
# For each row of a tile, the fewest bytes of terms in one part of a split sum, and in a sum that is
# worth the extra kernel which adds the parts up.
_PART_BYTES_PER_ROW, _SPLIT_BYTES_PER_ROW = 16, 64


class Operands(NamedTuple):
    a: Layout
    b: Layout
    may_split: bool = False
    lower: bool = False  # only the tiles that reach the lower triangle are wanted

    def tiles(self, rows: int, columns: int) -> int:
        outers, inners, _, all_rows, _ = self.a.shape
        if self.lower:
            return outers * inners * sum(top // columns + 1 for top in range(0, all_rows, rows))
        return outers * inners * ceil_div(all_rows, rows) * ceil_div(self.b.shape[3], columns)

    def splits(self, rows: int, columns: int, resident: int) -> int:
        """Enough to give a tile to each of the card's resident blocks, if the sum is that long."""
        term_bytes = self.a.shape[2] * self.a.shape[4] * self.a.dtype.itemsize
        if not self.may_split or term_bytes < _SPLIT_BYTES_PER_ROW * rows:
            return 1
        most = term_bytes // (_PART_BYTES_PER_ROW * rows)
        return max(1, min(most, resident // max(self.tiles(rows, columns), 1)))

    def largest_tile(self, tiles: Iterable[tuple[int, int]], sm_count: int) -> tuple[int, int]:
        """The first that is more than half used and still gives most SMs work; else the last."""
        for rows, columns in tiles:
            if 2 * self.a.shape[3] > rows and 2 * self.b.shape[3] > columns:
                blocks = self.tiles(rows, columns) * self.splits(rows, columns, sm_count)
                if 4 * blocks >= 3 * sm_count:
                    break
        return rows, columns


def tileable(operand: Layout) -> bool:
    """Whether TMA can load it. A broadcast batch axis is no obstacle: its map has one entry."""
    (outers, inners, addends, rows, terms), strides = operand.shape, operand.strides
    if not outers * inners * addends * rows * terms:
        return False
    if (
        (outers > 1 and not strides[0])
        or (inners > 1 and not strides[1])
        or (addends > 1 and not strides[2])
    ):
        batches = [
            n if stride else 1 for n, stride in zip(operand.shape[:3], strides, strict=False)
        ]
        return operand.view((*batches, rows, terms), strides).tileable
    return operand.tileable


def access(operand: Layout) -> Access:
    if tileable(operand) and operand.shape[4] % (16 if operand.dtype == INT8 else 8) == 0:
        return Access.VECTORS
    by_row, by_term = map(abs, operand.strides[3:])
    return Access.ALONG_ROWS if operand.shape[3] > 1 and by_row < by_term else Access.ALONG_TERMS


def tensor_core_kernel(target: Target, types: Types, x: Operands) -> Tiled:
    by_rows = not tileable(x.a), not tileable(x.b)
    if (
        target.arch.features["wgmma"]
        and (not by_rows[0] or tileable(x.a.transposed()))
        and (not by_rows[1] or tileable(x.b.transposed()))
    ):
        if types.left == types.right != FLOAT32 and not (types.left == INT8 and any(by_rows)):
            # Beside the widest tile's sums, the registers hold one array that is read ahead.
            crowded = isinstance(types.epilogue, FusedEpilogue) and types.epilogue.reads > 1
            tile = x.largest_tile(list(_WGMMA_TILES)[crowded:], target.sm_count)
            return TiledWgmma(*types, *tile, _WGMMA_TILES[tile], *by_rows)
        # Scaled terms are float32, whatever their type in memory.
        if types.right == INT8 and (types.left == FLOAT32 or types.epilogue is SCALE_TERMS):
            tile = x.largest_tile(_MIXED_TILES, target.sm_count)
            kind = MixedStrips if _strips_pay(target, x, *tile) else MixedWgmma
            return kind(*types, *tile, _MIXED_TILES[tile], *by_rows)
    return _loaded_kernel(TiledMma, target, types, x)


def streamed_kernel(target: Target, types: Types, x: Operands) -> StreamedWgmma | None:
    """For a fused epilogue that reads, if that kernel can serve and its tiles are well used."""
    (_, _, addends, rows, terms), columns, least = x.a.shape, x.b.shape[3], _STREAMED_TILES[-1]
    by_rows, most = not tileable(x.b), StreamedWgmma.most_terms
    serves = (
        target.arch.features["wgmma"]
        and types.left == types.right == types.output == BFLOAT16
        and tileable(x.a)
        and (not by_rows or tileable(x.b.transposed()))
        and addends == 1
        and most // 2 < terms <= most
        and terms % 8 == columns % 8 == 0
        and 2 * rows > least[0]
        and 2 * columns > least[1]
    )
    tile = x.largest_tile(_STREAMED_TILES, target.sm_count)
    return StreamedWgmma(*types, *tile, by_rows) if serves else None


def _strips_pay(target: Target, x: Operands, rows: int, columns: int) -> bool:
    """Whether a block can keep its columns of b, and use them for several tiles."""
    outers, _, addends, all_rows, terms = x.a.shape
    shared = outers == 1 or x.b.strides[0] == 0
    uses = min(outers * ceil_div(all_rows, rows), x.tiles(rows, columns) // target.sm_count)
    fits = columns == 256 and addends == 1 and terms <= MixedStrips.most_terms
    return x.a.dtype == FLOAT32 and fits and shared and uses >= _FEWEST_USES_OF_A_STRIP


def gram_serves(target: Target, a: Layout) -> bool:
    """Whether GRAM can take a a^T, and has enough terms to make up for its large tiles."""
    *_, rows, terms = a.shape
    fits = GRAM.columns - GRAM.rows < rows <= GRAM.columns and terms >= GRAM.columns
    return target.arch.features["wgmma"] and a.dtype == GRAM.left and tileable(a) and fits


def gram_serves_second(b: Layout) -> bool:
    """Whether GRAM can take a b^T too, and would use more than half of those tiles."""
    wide = 2 * b.shape[3] > GRAM_SECOND.columns
    return wide and b.dtype == GRAM.right and tileable(b.transposed())


def multiply_add_kernel(target: Target, types: Types, x: Operands) -> Tiled:
    """dp4a where both operands are int8."""
    return _loaded_kernel(TiledFma, target, types._replace(limbs=1), x)


def matmul_kernel(target: Target, types: Types, x: Operands) -> Tiled:
    """For one product of 16-bit operands."""
    tensor_cores = target.arch.features["mma"]
    rows, accesses = round_up(x.a.shape[3], 8), (access(x.a), access(x.b))
    # Without tensor cores a lane holds every row of a, and single elements take more registers.
    if rows > (SKINNY_ROWS if tensor_cores or accesses[0] == Access.VECTORS else 8):
        return (tensor_core_kernel if tensor_cores else multiply_add_kernel)(target, types, x)
    tuned = tensor_cores and set(accesses) == {Access.VECTORS}
    # Every block reads all of a, so with more rows it pays to have half as many blocks.
    tiles = [(16, 32), (16, 16)] if tuned and rows == 16 else [(8, 16)]
    _, columns = x.largest_tile(tiles, target.sm_count)
    return Skinny(*types, rows, columns, *accesses, 2 if tuned and rows == 8 else 1)


def _loaded_kernel(kind: type[Loaded], target: Target, types: Types, x: Operands) -> Loaded:
    accesses = access(x.a), access(x.b)
    tile = x.largest_tile(_LOADED_TILES, target.sm_count)
    # Loads of single elements, floats, limbs and fused epilogues need the registers of two blocks;
    # so does the compiler's schedule for cards after Hopper.
    lean = set(accesses) == {Access.VECTORS} and types.left == types.right != FLOAT32
    lean = lean and not isinstance(types.epilogue, FusedEpilogue)
    return kind(*types, *tile, *accesses, 2 if lean and target.arch.number <= HOPPER else 1)
