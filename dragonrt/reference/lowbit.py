"""Quantisation, packing and the low-bit products. Scales are float32; sums are exact or float64."""

from typing import Any

import numpy as np

from dragonrt.reference.arrays import Array, namespace

LIMITS = {"int8": 127, "int4": 7, "ternary": 1, "binary": 1}
_SMALLEST_SCALE = np.float32(1e-8)


def uses_maximum(format: str, calibration: str) -> bool:
    return calibration == "max" and LIMITS[format] > 1


def scale_divisor(format: str, calibration: str, count: int) -> float:
    """The scale is the largest magnitude, or the sum of all, over this."""
    if uses_maximum(format, calibration):
        return LIMITS[format]
    return max(count, 1) * (LIMITS[format] / 2 if LIMITS[format] > 1 else 1)


def calibrate(x: Array, format: str, calibration: str, per_token: bool = False) -> Array:
    """One scale, or [B,1,T,1] for x [B,H,T,E]."""
    xp, size = namespace(x), abs(x.astype(np.float64))
    over = {"axis": (1, 3), "keepdims": True} if per_token else {}
    total = size.max(**over) if x.size and uses_maximum(format, calibration) else size.sum(**over)
    count = x.shape[1] * x.shape[3] if per_token else x.size
    with np.errstate(over="ignore"):
        scale = (total / scale_divisor(format, calibration, count)).astype(np.float32)
    return xp.asarray(xp.maximum(scale, _SMALLEST_SCALE))


def encode(x: Array, format: str, scale: Any) -> Array:
    xp = namespace(x)
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    sign = xp.where(x >= 0, 1, -1)
    if format == "binary":
        codes = sign
    elif format == "ternary":
        codes = xp.where(abs(x) >= scale, sign, 0)
    else:
        with np.errstate(all="ignore"):
            ratio = (x / scale).astype(np.float64)  # where adding a half is exact
        nearest = xp.copysign(xp.minimum(xp.floor(abs(ratio) + 0.5), LIMITS[format]), ratio)
        codes = xp.where(xp.isnan(ratio), 0, nearest)
    return xp.asarray(codes).astype(np.int8)


def decode(codes: Array, scale: Any) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        return namespace(codes).asarray(codes.astype(np.float32) * scale)


def pack_i8x4(codes: Array, axis: int) -> Array:
    xp = namespace(codes)
    rows = xp.moveaxis(codes, axis, -1)
    padded = xp.zeros((*rows.shape[:-1], -(-rows.shape[-1] // 4) * 4), np.int8)
    padded[..., : rows.shape[-1]] = xp.maximum(rows, -127)
    return xp.moveaxis(padded.view("<i4"), -1, axis).copy()


def unpack_i8x4(words: Array, length: int, axis: int) -> Array:
    xp = namespace(words)
    rows = xp.moveaxis(words, axis, -1).astype("<i4", order="C")
    return xp.moveaxis(rows.view(np.int8)[..., :length], -1, axis).copy()


def pack_state(rho: Array, block: int) -> tuple[Array, Array]:
    xp = namespace(rho)
    block = min(block, max(rho.size, 1))
    padded = xp.zeros((-(-rho.size // block), block), np.float32)
    padded.reshape(-1)[: rho.size] = rho.reshape(-1)
    scales = xp.maximum(abs(padded).max(axis=1) / np.float32(127), _SMALLEST_SCALE)
    return encode(padded, "int8", scales[:, None]).reshape(-1)[: rho.size], scales


def unpack_state(codes: Array, scales: Array, block: int) -> Array:
    each = namespace(codes).repeat(scales, min(block, codes.size))
    return decode(codes, each[: codes.size])


# The products, in the type of their operands. u is [H,L,D] here, and so is its gradient.


def lowrank(x: Array, w: Array) -> Array:
    return x @ w


def decoder_tail(y: Array, u: Array) -> Array:
    return (y @ u).sum(axis=1, keepdims=True)


def lowrank_grad_input(grad: Array, w: Array, input_heads: int) -> Array:
    by_head = grad @ w.swapaxes(1, 2)
    return by_head.sum(axis=1, keepdims=True) if input_heads == 1 else by_head


def decoder_tail_grad_input(grad: Array, u: Array) -> Array:
    return grad @ u.swapaxes(1, 2)


def grad_weight(x: Array, grad: Array) -> Array:
    """Of either product; whichever of the two has one head is shared by the other's."""
    x, grad = (
        m.swapaxes(0, 1).reshape(m.shape[1], m.shape[0] * m.shape[2], m.shape[3]) for m in (x, grad)
    )
    return x.swapaxes(1, 2) @ grad


def rescale(sums: Array, first: Any, second: Any = 1, relu_threshold: float | None = None) -> Array:
    """float32, each step rounded on its own."""
    with np.errstate(invalid="ignore", over="ignore"):
        # Adding zero turns the -0 that a float sum of integers can give into an integer's 0.
        result = (sums.astype(np.float32) + 0) * _float32(first) * _float32(second)
        if relu_threshold is None:
            return result
        above = result - np.float32(relu_threshold)
    return namespace(sums).where(above < 0, np.float32(0), above)


def _float32(scale: Any) -> Any:
    if not hasattr(scale, "dtype") or scale.dtype != np.float32:
        return np.float32(scale)
    return scale.reshape(()) if scale.size == 1 else scale
