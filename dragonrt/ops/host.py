"""What the NumPy paths of the operations share."""

import numpy as np

from dragonrt.runtime.arrays import Array, Tensor
from dragonrt.runtime.dtypes import DType


def deliver(result: Array, target: Tensor | None, dtype: DType) -> Array:
    """The result in the caller's array if there is one, else in a dense one of `dtype`."""
    array = np.empty(result.shape, dtype) if target is None else target.array
    with np.errstate(over="ignore"):  # out of range becomes infinite, as on the GPU
        array[...] = result
    return array
