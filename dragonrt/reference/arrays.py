"""What lets one piece of array code serve NumPy and CuPy."""

import importlib
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else importlib.import_module(type(array).__module__)
