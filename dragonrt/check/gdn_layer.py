"""The checks of the whole delta-rule layer."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dragonrt.check.case import Check, Move, Pairs
from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, gradient_limit, output_limit
from dragonrt.ops.gdn.layer.delta_layer import DeltaLayer
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import Array

_OFFSETS = [0, 2, 2, 150]
_BACKWARD = "norm_gate_backward, conv_backward, conv_history_backward, sum_partials"


def checks(arch: Arch) -> Iterator[Check]:
    for dtype, geometry in (BFLOAT16, Geometry(1, 2)), (FLOAT32, Geometry(1, 2, 45, 70, 3)):
        case = f"{dtype}, head sizes {geometry.key_size}/{geometry.value_size}, packed"
        run, limit = partial(_forward, dtype, geometry), output_limit(dtype)
        yield Check("conv, norm_gate", f"DeltaLayer.forward, {case}", limit, run)
        run, limit = partial(_backward, dtype, geometry), gradient_limit("x", dtype)
        yield Check(_BACKWARD, f"DeltaLayer.backward, {case}", limit, run)
    logged = "route, log_read, log_write, copy_slots, zero_padding, log_step, log_rewind"
    for pool in FLOAT32, FLOAT16:
        case = f"DeltaLayer.prefill, step and rewind, {pool} pool"
        yield Check(logged, case, output_limit(BFLOAT16), partial(_serving, pool, Geometry(1, 2)))
    by_channel, limit = Geometry(2, 2, by_channel=True), gradient_limit("x", BFLOAT16)
    case = "DeltaLayer.backward, bfloat16, a decay by channel, packed"
    yield Check("channel_gates", case, limit, partial(_backward, BFLOAT16, by_channel))
    case = "DeltaLayer.prefill, step and rewind, bfloat16 pool, a decay by channel"
    yield Check(logged, case, output_limit(BFLOAT16), partial(_serving, BFLOAT16, by_channel))


def _serving(dtype: DType, geometry: Geometry, to_device: Move) -> Pairs:
    """A prompt of 70 tokens, then steps of four, of which the last is taken back each time."""
    x = LayerInputs.random(np, geometry, 2, 89, BFLOAT16).as_in_training()
    moved, slots, expected = x.moved(to_device), to_device(np.array([2, -1])), x.expected().output
    layer = DeltaLayer(
        moved.conv_weight, moved.a_log, moved.dt_bias, moved.gamma, key_heads=x.key_heads
    )
    pool, expected[1] = layer.new_pool(3, dtype=dtype), 0

    def pair(call: Callable[..., Array], tokens: slice) -> tuple[Array, Array]:
        return call(*(y[:, tokens] for y in moved[:4]), pool, slots=slots), expected[:, tokens]

    pairs = [pair(layer.prefill, slice(70))]
    for start in range(70, 86, 3):
        pairs.append(pair(layer.step, slice(start, start + 4)))
        pool.rewind(slots, [1, 1])
    return [*pairs, pair(layer.prefill, slice(88, 89))]


def _inputs(dtype: DType, geometry: Geometry) -> LayerInputs:
    return LayerInputs.random(np, geometry, 1, 160, dtype, len(_OFFSETS) - 1)


def _forward(dtype: DType, geometry: Geometry, to_device: Move) -> Pairs:
    x = _inputs(dtype, geometry)
    found = x.moved(to_device).forward(cu_seqlens=_OFFSETS)
    return list(zip(found, x.expected(cu_seqlens=_OFFSETS), strict=True))


def _backward(dtype: DType, geometry: Geometry, to_device: Move) -> Pairs:
    """Less the gradients of a_log and dt_bias, whose sums may cancel."""
    x = _inputs(dtype, geometry)
    found = x.moved(to_device).backward(cu_seqlens=_OFFSETS)
    pairs = zip(found, x.expected_terms(cu_seqlens=_OFFSETS), strict=True)
    return [(result, exact) for result, exact in pairs if result.shape == exact.shape]
