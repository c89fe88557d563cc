"""A `Device` whose memory is NumPy's and whose kernels run on the CPU."""

import array
import contextlib
import ctypes
import itertools
import math
import struct
import threading
import weakref

import numpy as np

from dragonrt.runtime.device import Device, Function
from dragonrt.runtime.library import Library
from dragonrt.runtime.readers import READERS
from dragonrt.runtime.signature import decode_codes
from dragonrt.runtime.streams import stream_handle

_GUARD_BYTES = 4096  # between arrays, so that an overrun lands in none
_ONE_LAUNCH = threading.Lock()  # the core keeps its state in globals


class KernelFaultError(Exception):
    """A deadlock, an access out of bounds, or a misused instruction."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("cluster_blocks", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("pdl", ctypes.c_bool),
        ("arrays", ctypes.c_void_p),
        ("array_count", ctypes.c_size_t),
    )


class _Function(Function):
    def __init__(self, executor, library, name):
        codes = library[f"{name}_codes"]
        codes.restype = ctypes.POINTER(ctypes.c_int)
        listed = list(itertools.takewhile(lambda code: code >= 0, codes()))
        max_threads = library[f"{name}_max_threads"]()
        super().__init__(name, decode_codes(listed), max_threads, executor.arch.shared_bytes)
        self._executor = executor
        self._entry = ctypes.cast(library[f"{name}_entry"], ctypes.c_void_p)
        self._cluster_blocks = library[f"{name}_cluster_blocks"]()

    def launch(self, sizes, pdl, stream, packed):
        grid, block, shared_bytes = sizes[:3], sizes[3:6], sizes[6]
        if grid[0] % self._cluster_blocks:
            raise KernelFaultError(f"{self.name}: the grid {grid} holds no whole clusters")
        arrays = np.array(sorted(self._executor.allocations.copy().items()), np.uintp)
        shape = grid, block, self._cluster_blocks, shared_bytes, pdl
        launch = _Launch(self._entry, bytes(packed), *shape, arrays.ctypes.data, len(arrays))
        with _ONE_LAUNCH:
            fault = self._executor.compiler.core.executor_run(ctypes.byref(launch))
        self._executor.launched.append((self.name, stream))
        if fault:
            raise KernelFaultError(f"{self.name}: {fault.decode()}")


class _Deferred(Function):
    """Is built at its first launch, since many kernels are compiled ahead and never launched."""

    def __init__(self, executor, program, name):
        super().__init__(name, (), 1024, executor.arch.shared_bytes)
        self._built = lambda: executor.functions(program)[name]

    def launch(self, sizes, *others):
        self._built().check_sizes(sizes)
        self._built().launch(sizes, *others)


class _Arrays(Library):
    def __init__(self, executor):
        self._executor = executor

    def device(self, index):
        return self._executor


class Executor(Device):
    """Its arrays are a subclass of NumPy's, so views of them are its arrays too."""

    def __init__(self, compiler, capability=90, replaced_headers=None, sm_count=2):
        super().__init__("the CPU executor", capability, sm_count)
        self.compiler = compiler
        self.allocations = {}  # first address -> end
        self.launched = []  # (kernel, stream)
        self.capturing = False
        self._replaced_headers = replaced_headers or {}
        self._array_type = type("ExecutorArray", (np.ndarray,), {})
        READERS.known[self._array_type] = _Arrays(self).read

    def array(self, host):
        copy = self._allocate(host.shape, host.dtype)
        copy[...] = host
        return copy

    def on(self, stream):
        return contextlib.nullcontext(0 if stream is None else stream_handle(stream))

    def empty(self, shape, dtype):
        x = self._allocate(shape, dtype)
        return x.ctypes.data, x

    def upload(self, host):
        x = self.array(host)
        return x.ctypes.data, x

    def is_capturing(self, stream):
        return self.capturing

    def tensor_map(self, address, shape):
        """Refuses what the driver refuses."""
        item_bytes, sizes, strides, box = shape
        assert address % 16 == 0
        assert all(0 < size <= 2**32 for size in sizes)
        assert all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides)
        assert all(0 < size <= 256 for size in box)
        assert box[0] * item_bytes % 16 == 0
        padding = (0,) * (5 - len(sizes))
        fields = [n for axis in (sizes, (item_bytes, *strides), box) for n in (*axis, *padding)]
        packed = struct.pack("=13Q5I4x", address, item_bytes, len(sizes), *fields)
        return array.array("Q", packed)

    def _allocate(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        memory = np.full(size + 2 * _GUARD_BYTES, 0xFF, np.uint8)  # reads as NaN
        skip = _GUARD_BYTES - memory.ctypes.data % 256
        start = memory.ctypes.data + skip
        self.allocations[start] = start + size
        weakref.finalize(memory, self.allocations.pop, start)
        return np.ndarray.__new__(self._array_type, shape, dtype, memory, skip)

    def entry(self, config, arch):
        return _Deferred(self, config.render(arch), config.name)

    def load(self, program):
        library = self.compiler.library(program, self._replaced_headers)
        return {name: _Function(self, library, name) for name in program.kernels}
