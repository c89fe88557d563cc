"""How far a result is from the float64 one, and how far it may be."""

import math
from typing import Any, NamedTuple

import numpy as np

from dragonrt.reference.arrays import Array

_PIECE = 1 << 22  # elements widened at a time


class Errors(NamedTuple):
    relative_l2: float
    max_abs: float
    mean_abs: float
    rmse: float


def errors(result: Array, reference: Array) -> Errors:
    """NaN anywhere gives NaN, which is within no limit."""
    if result.shape != reference.shape:
        raise ValueError(f"result: expected shape {reference.shape}, got {result.shape}")
    result, reference = result.reshape(-1), reference.reshape(-1)
    squares = norm = total = largest = 0.0
    for start in range(0, result.size, _PIECE):
        exact = reference[start : start + _PIECE].astype(np.float64)
        difference = abs(result[start : start + _PIECE].astype(np.float64) - exact)
        squares += float((difference * difference).sum())
        norm += float((exact * exact).sum())
        total += float(difference.sum())
        largest = float(np.maximum(largest, float(difference.max())))
    relative = math.sqrt(squares / norm) if norm else (0.0 if squares == 0 else math.inf)
    count = max(result.size, 1)
    return Errors(relative, largest, total / count, math.sqrt(squares / count))


def error_limit(dtype: Any, precision: str = "highest") -> float:
    """The relative L2 error that outputs and states may have."""
    name = np.dtype(dtype).name
    if name == "bfloat16":
        return 6e-3
    return 2e-3 if name == "float16" or precision == "fast" else 2e-5


def gradient_error_limit(precision: str, dtype: Any = np.float32, of: str = "input") -> float:
    """The same for the gradient of an "input", of a "decay", or of RWKV-8's "channel decay"."""
    limits = {2e-5: (1e-4, 5e-4, 5e-4), 2e-3: (5e-3, 1e-2, 1e-2), 6e-3: (1e-2, 2e-2, 5e-2)}
    return limits[error_limit(dtype, precision)][("input", "decay", "channel decay").index(of)]
