"""A recurrent state as int8 blocks, at little more than a quarter of its size."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dragonrt.ops.lowbit import configs
from dragonrt.ops.lowbit.operands import PackedState
from dragonrt.ops.lowbit.quantize import decode
from dragonrt.ops.params import Flat
from dragonrt.reference import lowbit as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import FLOAT32, INT8
from dragonrt.runtime.layout import Array, Layout, Shape
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.readers import shape_of
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div
from dragonrt.runtime.streams import Stream

_LONGEST_BLOCK = 2**40
_WARP_BLOCKS = (4, 8, 16, 32, 64, 128)  # which some lanes of a warp hold at once


def pack_state(rho: Array, block: int = 32, *, stream: Stream = None) -> PackedState:
    """Flattens `rho` and gives each `block` elements int8 codes and the scale max |x| / 127.

    For N elements in any shape, the codes are [N] and the scales [ceil(N/block)]. The last block
    may be short. No scale is below 1e-8.
    """
    block = checks.integer("block", block, 1, _LONGEST_BLOCK)
    codes, scales = PACK_STATE.run((rho,), (block,), stream)
    return PackedState(codes, scales, shape_of(rho), block)


def unpack_state(packed: PackedState, *, stream: Stream = None) -> Array:
    """The float32 state of `packed.shape`, from codes [N] and scales [ceil(N/block)]."""
    if not isinstance(packed, tuple) or len(packed) != 4:
        raise TypeError(f"packed: expected a PackedState, got {type(packed).__name__}")
    if not isinstance(packed[2], Iterable):
        raise TypeError(f"packed.shape: expected a tuple of sizes, got {packed[2]!r}")
    shape = tuple([checks.integer("packed.shape", n, 0, _LONGEST_BLOCK) for n in packed[2]])
    block = checks.integer("packed.block", packed[3], 1, _LONGEST_BLOCK)
    return UNPACK_STATE.run(packed[:2], (block, shape), stream)[0]


class Options(NamedTuple):
    block: int
    shape: Shape = ()  # of the state to unpack


class _ToPack(NamedTuple):
    rho: Layout
    codes: Layout
    scales: Layout


class _Pack(Operation[_ToPack, Options]):
    arguments, options = _ToPack, Options
    results = "codes", "scales"

    def shapes(self, x: _ToPack, options: Options) -> Sequence[Result]:
        blocks = ceil_div(x.rho.size, options.block)
        return Result("elements", (x.rho.size,), INT8), Result("blocks", (blocks,), FLOAT32)

    def check(self, x: _ToPack, options: Options) -> None:
        checks.floating(x.rho)

    def launches(self, script: Script, x: _ToPack, options: Options) -> None:
        flat, run = Flat(x.rho), options.block
        config = configs.PackState(x.rho.dtype, flat.dense, run // 4 if run in _WARP_BLOCKS else 0)
        blocks = flat.blocks if config.run_lanes else ceil_div(x.scales.size, config.threads // 32)
        call = configs.PACK_STATE(x=flat.packed, codes=x.codes, scales=x.scales, run=run)
        script.launch(config, blocks, call)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        return reference.pack_state(x.rho, options.block)


class _ToUnpack(NamedTuple):
    codes: Layout
    scales: Layout
    rho: Layout


class _Unpack(Operation[_ToUnpack, Options]):
    arguments, options = _ToUnpack, Options
    results = ("rho",)

    def shapes(self, x: _ToUnpack, options: Options) -> Sequence[Result]:
        return [Result("...", options.shape, FLOAT32)]

    def check(self, x: _ToUnpack, options: Options) -> None:
        elements = math.prod(options.shape)
        checks.dtype(x.codes, INT8)
        checks.dtype(x.scales, FLOAT32)
        checks.shape(x.codes, "elements", (elements,))
        checks.shape(x.scales, "blocks", (ceil_div(elements, options.block),))

    def launches(self, script: Script, x: _ToUnpack, options: Options) -> None:
        decode(script, x.codes, x.scales, x.rho, options.block)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        return [reference.unpack_state(x.codes, x.scales, options.block)]


PACK_STATE = _Pack()
UNPACK_STATE = _Unpack(codes="packed.codes", scales="packed.scales")
