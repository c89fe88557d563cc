"""The product behind MatmulPlan."""

from typing import Any

import numpy as np

from dragonrt.reference.arrays import Array


def matmul(
    a: Array,
    b: Array,
    c: Array = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dtype: Any = np.float64,
) -> Array:
    """alpha a b^T + beta c, computed in `dtype`. With beta = 0, c is not read."""
    product = alpha * (a.astype(dtype) @ b.astype(dtype).T)
    return product + beta * c.astype(dtype) if beta else product
