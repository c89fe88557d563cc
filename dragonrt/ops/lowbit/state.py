"""A recurrent state as int8 blocks, at little more than a quarter of its size."""

import math
from collections.abc import Iterable, Mapping

from dragonrt.ops import checks
from dragonrt.ops.call import Plan, take
from dragonrt.ops.flat import Flat
from dragonrt.ops.lowbit.configs import PackState
from dragonrt.ops.lowbit.operands import PackedState, Scale
from dragonrt.ops.lowbit.quantize import decode
from dragonrt.ops.script import Pointer, Script, refs, wide
from dragonrt.ops.sizes import ceil_div
from dragonrt.reference import lowbit as reference
from dragonrt.runtime.arrays import Array, Layout, as_tensor, dense_layout
from dragonrt.runtime.device import Stream, cached_plan
from dragonrt.runtime.dtypes import FLOAT32, INT8

_LONGEST_BLOCK = 2**40
_WARP_BLOCKS = (4, 8, 16, 32, 64, 128)


def pack_state(rho: Array, block: int = 32, *, stream: Stream = None) -> PackedState:
    """Flattens `rho` and gives each `block` elements int8 codes and the scale max |x| / 127.

    For N elements in any shape, the codes are [N] and the scales [ceil(N/block)]. The last block
    may be short. No scale is below 1e-8.
    """
    block = checks.integer("block", block, 1, _LONGEST_BLOCK)
    tensors = take({"rho": rho})
    layout = tensors["rho"].layout
    codes, scales = _plan(layout, block).execute(
        tensors, stream, lambda _: reference.pack_state(rho, block)
    )
    return PackedState(codes, scales, layout.shape, block)


@cached_plan
def _plan(rho: Layout, block: int) -> Plan:
    checks.floating("rho", rho)
    results = {
        "codes": dense_layout(rho.device, (rho.size,), INT8),
        "scales": dense_layout(rho.device, (ceil_div(rho.size, block),), FLOAT32),
    }
    return Plan.of(rho.device, results, lambda _: _script({"rho": rho, **results}, block))


def _script(layouts: Mapping[str, Layout], block: int) -> Script:
    x, script, flat = refs(layouts), Script(), Flat("rho", layouts["rho"])
    config = PackState(layouts["rho"].dtype, flat.dense, block // 4 if block in _WARP_BLOCKS else 0)
    blocks = flat.spans if config.run_lanes else ceil_div(flat.count, block * config.threads // 32)
    results = Pointer(x["codes"]), Pointer(x["scales"])
    script.launch(config, blocks, Pointer(x["rho"]), flat.axes, *results, wide(block))
    return script


def unpack_state(packed: PackedState, *, stream: Stream = None) -> Array:
    """The float32 state of `packed.shape`, from codes [N] and scales [ceil(N/block)]."""
    if not isinstance(packed, tuple) or len(packed) != 4:
        raise TypeError(f"packed: expected a PackedState, got {type(packed).__name__}")
    codes, scales = as_tensor("packed.codes", packed[0]), as_tensor("packed.scales", packed[1])
    if not isinstance(packed[2], Iterable):
        raise TypeError(f"packed.shape: expected a tuple of sizes, got {packed[2]!r}")
    shape = tuple(checks.integer("packed.shape", n, 0, _LONGEST_BLOCK) for n in packed[2])
    block = checks.integer("packed.block", packed[3], 1, _LONGEST_BLOCK)
    device = checks.common_device({"packed.codes": codes.layout, "packed.scales": scales.layout})
    checks.dtype("packed.codes", codes.layout, INT8)
    checks.dtype("packed.scales", scales.layout, FLOAT32)
    checks.shape("packed.codes", codes.layout, "elements", (math.prod(shape),))
    checks.shape("packed.scales", scales.layout, "blocks", (ceil_div(math.prod(shape), block),))
    if device is None:
        return reference.unpack_state(codes.array, scales.array, block).reshape(shape)
    return decode(device, codes, Scale(tensor=scales), shape, stream, block)
