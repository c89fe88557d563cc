"""Where a kernel test runs. Tests make NumPy inputs and read NumPy results either way."""

import numpy as np
import pytest

from dragonrt.runtime.cupy_device import current_gpu
from dragonrt.runtime.install import require_cupy


class Backend:
    """`device` is dragonrt's; `array` and `numpy` copy to and from it."""

    def __init__(self, device, array, numpy, is_gpu):
        self.device = device
        self.arch = device and device.arch
        self.array = array
        self.numpy = numpy
        self.is_gpu = is_gpu

    def size(self, small, full):
        return full if self.is_gpu else small

    def call(self, operation, *arrays, **options):
        """With every NumPy argument copied to the device, and every result copied back."""
        moved = {name: self._moved(value) for name, value in options.items()}
        results = operation(*map(self._moved, arrays), **moved)
        return type(results)(*(x if x is None else self.numpy(x) for x in results))

    def _moved(self, value):
        return self.array(value) if type(value) is np.ndarray else value


def on_executor(executor):
    return Backend(executor, executor.array, np.array, is_gpu=False)


def on_gpu():
    cupy = require_cupy()
    return Backend(current_gpu(), lambda x: cupy.asarray(x, order="C"), cupy.asnumpy, is_gpu=True)


def on_host():
    return Backend(None, lambda x: np.array(x, order="C"), np.array, is_gpu=False)


def needs_memory(cupy, gigabytes):
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.runtime.memGetInfo()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")
