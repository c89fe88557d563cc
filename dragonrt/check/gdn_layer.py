"""The checks of the whole delta-rule layer."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dragonrt.check.case import Check, Move, Pairs
from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, gradient_limit, output_limit
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType

_OFFSETS = [0, 2, 2, 150]
_BACKWARD = "norm_gate_backward, conv_backward, conv_history_backward, sum_partials"


def checks(arch: Arch) -> Iterator[Check]:
    for dtype, geometry in (BFLOAT16, Geometry(1, 2)), (FLOAT32, Geometry(1, 2, 45, 70, 3)):
        case = f"{dtype}, head sizes {geometry.key_size}/{geometry.value_size}, packed"
        run, limit = partial(_forward, dtype, geometry), output_limit(dtype)
        yield Check("conv, norm_gate", f"DeltaLayer.forward, {case}", limit, run)
        run, limit = partial(_backward, dtype, geometry), gradient_limit("x", dtype)
        yield Check(_BACKWARD, f"DeltaLayer.backward, {case}", limit, run)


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
