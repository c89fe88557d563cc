"""What the NumPy paths of the operations share."""

import numpy as np

from dragonrt.runtime.arrays import Array, Layout, Tensor
from dragonrt.runtime.dtypes import FLOAT32, FLOAT64, DType


def working_type(*arrays: Array | Layout | None) -> DType:
    """Of sums and states: float64 if one of these is, which only host arrays can be."""
    return FLOAT64 if any(x is not None and x.dtype == FLOAT64 for x in arrays) else FLOAT32


def deliver(result: Array, target: Tensor | None, dtype: DType) -> Array:
    """The result in the caller's array if there is one, else in a dense one of `dtype`."""
    array = np.empty(result.shape, dtype) if target is None else target.array
    with np.errstate(over="ignore"):  # out of range becomes infinite, as on the GPU
        array[...] = result
    return array
