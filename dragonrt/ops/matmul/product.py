"""The launches of a matrix product; kernels/matmul/product.cuh defines it."""

import dataclasses
import functools

from dragonrt.ops.matmul.choose import Operands
from dragonrt.ops.matmul.configs import (
    GRAM,
    GRAM_SECOND,
    AddSplitRows,
    AddSplits,
    ApplyEpilogue,
    Box,
    StreamedWgmma,
    Tiled,
)
from dragonrt.ops.matmul.params import (
    KEEP,
    SCALE_TERMS,
    STREAMED_MAPS,
    RowEpilogue,
    add_splits_call,
    apply_epilogue_call,
    product_call,
)
from dragonrt.runtime.dtypes import FLOAT32, INT8, INT32
from dragonrt.runtime.layout import ALIGNMENT, Layout
from dragonrt.runtime.params import Packed, Struct, TensorMap
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up

MAX_SIZE = 2**31 - 4096  # kernels count rows, columns, terms and tiles in 32 bits


def product(
    script: Script,
    config: Tiled,
    x: Operands,
    c: Layout,
    epilogue: Packed | None,
    *others: Packed | TensorMap | None,
) -> None:
    """One launch. c is [split, outer, inner, row, column]. `others` end the kernel's parameters."""
    boxes, (call, tiles) = config.boxes, pack_product(config, x, c, epilogue)
    blocks = min(tiles, script.target.sm_count) if boxes else tiles
    script.launch(config, blocks, call, *map(tensor_map, (x.a, x.b), boxes), *others)


def pack_product(
    config: Tiled, x: Operands, c: Layout, epilogue: Packed | None
) -> tuple[Packed, int]:
    """The kernel's first parameter, and the number of its tiles."""
    a, b, splits = x.a, x.b, c.shape[0]
    (outers, inners, addends, rows, terms), columns = a.shape, b.shape[3]
    tiles = splits * x.tiles(config.rows, config.columns)
    if max(outers, inners, addends, rows, columns, terms, tiles) > MAX_SIZE:
        sizes = outers, inners, addends, rows, columns, terms
        raise ValueError(f"expected sizes up to {MAX_SIZE}, got a product of {sizes}")
    call = product_call(config.epilogue)(
        a=a,
        b=b,
        c=c,
        outers=outers,
        inners=inners,
        addends=addends,
        rows=rows,
        columns=columns,
        terms=terms,
        splits=splits,
        tiles=tiles,
        epilogue=epilogue,
    )
    return call, tiles


def gram(script: Script, a: Layout, c: Layout, second: tuple[Layout, Layout] | None = None) -> None:
    """The lower triangle of a a^T. `second` is b and a float32 c for a b^T, with as many splits."""
    (call, tiles), a_map = (
        pack_product(GRAM, Operands(a, a, lower=True), c, None),
        tensor_map(a, *GRAM.boxes),
    )
    # Without a second product the kernel gets one of no splits.
    b, second_c = second or (a, c.sliced(0, 0, 0))
    second_call, second_tiles = pack_product(GRAM_SECOND, Operands(a, b), second_c, None)
    b_map = tensor_map(b, Box(64, 64, by_rows=True)) if second else a_map
    blocks = min(tiles + second_tiles, script.target.sm_count)
    script.launch(GRAM, blocks, call, a_map, second_call, b_map)


def streamed_product(
    script: Script, config: StreamedWgmma, x: Operands, c: Layout, twin: Layout, epilogue: Packed
) -> None:
    """c and its twin are [outer, inner, row, column]."""
    call, tiles = pack_product(config, x, c.batched(), epilogue)
    b = tensor_map(x.b, Box(64, 64, config.right_by_rows))
    c_map, twin_map = (tensor_map(y.with_axis(2), Box(64, 16)) for y in (c, twin))
    maps = STREAMED_MAPS(c=c_map, twin=twin_map)
    script.launch(config, min(tiles, script.target.sm_count), call, b, maps)


def split_count(config: Tiled, x: Operands, sm_count: int, longest_sum: int) -> int:
    """Enough to fill the card, and that no accumulator takes more than `longest_sum` terms."""
    step_terms = config.step_terms
    steps = x.a.shape[2] * ceil_div(x.a.shape[4], step_terms)
    needed = ceil_div(steps, longest_sum // step_terms)
    return max(needed, x.splits(config.rows, config.columns, sm_count * config.resident))


def split_product(
    script: Script,
    config: Tiled,
    x: Operands,
    c: Layout,
    epilogue: Packed,
    splits: int,
    *others: Packed | TensorMap,
) -> None:
    """A product whose sum is cut into parts, which a second kernel adds up. c has no split axis."""
    if splits == 1:
        product(script, config, x, c.batched(), epilogue, *others)
        return
    # The parts lie the way c does, so that adding them reads and writes whole cache lines.
    # Rows that the epilogue knows as such must stay rows.
    transposed = c.strides[2] < c.strides[3] and not _knows_rows(config.epilogue)
    c = c.transposed() if transposed else c
    outers, inners, rows, columns = c.shape
    sums = INT32 if config.left == INT8 else FLOAT32
    parts = script.scratch(sums, splits, outers, inners, rows, round_up(columns, 4))
    # The epilogue goes with the sum of the parts, unless it scales their terms.
    own, keep = (config.epilogue, epilogue), (KEEP, None)
    of_parts, of_sum = (own, keep) if config.epilogue is SCALE_TERMS else (keep, own)
    stores_parts = dataclasses.replace(config, output=sums, epilogue=of_parts[0])
    target = parts.transposed() if transposed else parts
    product(script, stores_parts, x, target, of_parts[1], *others)
    add, threads_each = AddSplits(sums, config.output, of_sum[0]), ceil_div(columns, 4)
    if isinstance(add.epilogue, RowEpilogue):
        threads_each = next(n for n in (32, 64, 128, 256) if n >= threads_each)
        add = AddSplitRows(sums, config.output, add.epilogue, threads_each)
    call = add_splits_call(add.epilogue)(
        parts=parts,
        c=c,
        splits=splits,
        outers=outers,
        inners=inners,
        rows=rows,
        columns=columns,
        epilogue=of_sum[1],
    )
    script.launch(add, ceil_div(outers * inners * rows * threads_each, add.threads), call)


def apply_epilogue(script: Script, sums: Layout, c: Layout, kind: Struct, epilogue: Packed) -> None:
    """A fused epilogue on sums that lie as c does, which is [outer, inner, row, column]."""
    outers, inners, rows, columns = c.shape
    call = apply_epilogue_call(kind)(
        sums=sums, c=c.batched(), inners=inners, rows=rows, columns=columns, epilogue=epilogue
    )
    script.launch(ApplyEpilogue(c.dtype, kind), outers * inners * rows, call)


@functools.cache
def _knows_rows(epilogue: Struct) -> bool:
    scales_rows = any(name == "row_scales" for name, _, _ in epilogue.members())
    return scales_rows or isinstance(epilogue, RowEpilogue)


def tensor_map(operand: Layout, box: Box) -> TensorMap:
    """A broadcast axis has one entry in it, and an axis of one entry a stride that TMA accepts."""
    outers, inners, addends, lines, items = operand.shape
    by_outer, by_inner, by_addend, by_line, by_item = operand.strides
    if box.by_rows:
        lines, items, by_line = items, lines, by_item
    outers, inners = outers if by_outer else 1, inners if by_inner else 1
    addends = addends if by_addend else 1
    strides = (
        by_line if lines > 1 else ALIGNMENT,
        by_addend if addends > 1 else ALIGNMENT,
        by_inner if inners > 1 else ALIGNMENT,
        by_outer if outers > 1 else ALIGNMENT,
    )
    sizes, extent = (items, lines, addends, inners, outers), (box.items, box.lines, 1, 1, 1)
    return operand.name, operand.offset, (operand.dtype.itemsize, sizes, strides, extent)
