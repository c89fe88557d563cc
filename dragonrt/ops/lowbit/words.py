"""Four codes to an int32 word, as dp4a takes them."""

import math

from dragonrt.ops import checks
from dragonrt.ops.call import Plan, take
from dragonrt.ops.flat import Flat
from dragonrt.ops.lowbit.configs import Words
from dragonrt.ops.script import Pointer, Ref, Script, wide
from dragonrt.ops.sizes import ceil_div
from dragonrt.reference import lowbit as reference
from dragonrt.runtime.arrays import Array, Layout, dense_layout
from dragonrt.runtime.device import Device, Stream, cached_plan
from dragonrt.runtime.dtypes import INT8, INT32


def pack_i8x4(codes: Array, axis: int = -1, *, stream: Stream = None) -> Array:
    """int8 codes [...,N,...] as int32 words [...,ceil(N/4),...], along `axis`.

    Code 4p + j, clamped to +-127, is byte j of word p. The last word is padded with zeros.
    """
    tensors = take({"codes": codes})
    layout = tensors["codes"].layout
    checks.dtype("codes", layout, INT8)
    axis = _axis("codes", layout, axis)
    plan = _plan("codes", layout, axis, layout.shape[axis])
    return plan.execute(tensors, stream, lambda _: [reference.pack_i8x4(codes, axis)])[0]


def unpack_i8x4(words: Array, length: int, axis: int = -1, *, stream: Stream = None) -> Array:
    """The first int8 codes [...,length,...] of the int32 words [...,W,...], along `axis`."""
    tensors = take({"words": words})
    layout = tensors["words"].layout
    checks.dtype("words", layout, INT32)
    axis = _axis("words", layout, axis)
    length = checks.integer("length", length, 0, 4 * layout.shape[axis])
    plan = _plan("words", layout, axis, length)
    return plan.execute(tensors, stream, lambda _: [reference.unpack_i8x4(words, length, axis)])[0]


def _axis(name: str, layout: Layout, axis: int) -> int:
    rank = len(layout.shape)
    if rank == 0:
        raise ValueError(f"{name}: expected at least one axis, got shape []")
    return checks.integer("axis", axis, -rank, rank - 1) % rank


@cached_plan
def _plan(name: str, source: Layout, axis: int, codes: int) -> Plan:
    """From "codes" to words, or from "words" to so many codes."""
    shape, pack = source.shape, name == "codes"
    words = ceil_div(codes, 4) if pack else shape[axis]
    out_shape = (*shape[:axis], words if pack else codes, *shape[axis + 1 :])
    out = dense_layout(source.device, out_shape, INT32 if pack else INT8)

    def write(_: Device) -> Script:
        script, flat = Script(), Flat(name, source)
        config = Words(flat.dense, pack)
        script.launch(
            config,
            ceil_div(out.size, config.threads),
            *(Pointer(Ref(name, source)), flat.axes, Pointer(Ref("out", out))),
            *map(wide, (out.size, codes, words, math.prod(shape[axis + 1 :]))),
        )
        return script

    return Plan.of(source.device, {"out": out}, write)
