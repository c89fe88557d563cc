"""The NVIDIA driver through ctypes, which needs no CuPy and costs least for each call."""

import ctypes
import functools
import itertools
import shutil
import struct
import subprocess
import sys
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dragonrt.runtime.errors import GpuUnavailableError
from dragonrt.runtime.params import TENSOR_MAP, WORD, TensorMapShape

_NO_DEVICE = 100
_CAPTURE_RELAXED, _POINTER_DEVICE = 2, 9
_CLOCK_KHZ, _SM_COUNT, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES = 13, 16, 38, 75, 76, 97
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by size
_SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 3, 2
_EVERY_ELEMENT = array("i", [1] * 5).tobytes()  # a tensor map's element strides
_PACK_LONGS, _PACK_INTS = ([struct.Struct(f"={n}{kind}").pack for n in range(6)] for kind in "qi")


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    sm_count: int
    clock_hz: int
    l2_bytes: int
    shared_bytes: int


# CUlaunchConfig: the grid, block and shared memory; the stream; the attributes and their count.
LAUNCH_CONFIG = struct.Struct("=7I4xQQI4x")
# The one attribute that a launch may have, PROGRAMMATIC_STREAM_SERIALIZATION, set to 1.
_PDL = (ctypes.c_int * 18)(6, 0, 1)
PDL_ATTRIBUTE = ctypes.addressof(_PDL)


def argument_table(sizes: Sequence[int]) -> tuple[Any, bytes]:
    """A buffer for a launch's arguments, end to end, and the pointers to each of them."""
    *offsets, total = itertools.accumulate(sizes, initial=0)
    buffer = ctypes.create_string_buffer(total)
    start = ctypes.addressof(buffer)
    # ctypes passes bytes faster than its own arrays.
    return buffer, array("Q", [start + offset for offset in offsets]).tobytes()


@functools.cache
def _library() -> ctypes.CDLL:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        raise GpuUnavailableError(
            f"no NVIDIA driver was found ({name} does not load). Install the driver, or in a "
            "container pass the GPU in (docker run --gpus all)"
        ) from None
    status = library.cuInit(0)
    if status == _NO_DEVICE:
        raise GpuUnavailableError(
            "the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    if status:
        raise GpuUnavailableError(
            f"the NVIDIA driver does not start (CUDA error {status}). Check nvidia-smi; after a "
            "driver update, reboot"
        )
    return library


def launch_function() -> Callable[..., int]:
    """cuLaunchKernelEx(config, function, arguments, None)."""
    return _library().cuLaunchKernelEx


def resident_clusters(function: Any, config: bytes) -> int:
    count = ctypes.c_int()
    status = _library().cuOccupancyMaxActiveClusters(ctypes.byref(count), function, config)
    _check(status, "counting clusters")
    return count.value


def error_name(status: int) -> str:
    name = ctypes.c_char_p()
    _library().cuGetErrorName(status, ctypes.byref(name))
    return (name.value or b"an unknown error").decode()


class TensorMapEncoder(threading.local):
    """Keeps the driver's arguments converted, since a new length needs several maps."""

    def __init__(self) -> None:
        self._encode = _library().cuTensorMapEncodeTiled
        self._words = array("Q", bytes(TENSOR_MAP.size + TENSOR_MAP.alignment))
        start = self._words.buffer_info()[0]
        skipped = -start % TENSOR_MAP.alignment
        self._map = slice(skipped // WORD, (skipped + TENSOR_MAP.size) // WORD)
        self._pointer = ctypes.c_void_p.from_param(start + skipped)

    def __call__(self, address: int, shape: TensorMapShape) -> "array[int]":
        """The 16 words that a kernel takes as a ptx::TensorMap."""
        item_bytes, sizes, strides, box = shape
        rank = len(sizes)
        status = self._encode(
            self._pointer,
            _UNSIGNED_TYPES[item_bytes],
            rank,
            ctypes.c_void_p(address),
            _PACK_LONGS[rank](*sizes),
            _PACK_LONGS[rank - 1](*strides),
            _PACK_INTS[rank](*box),
            _EVERY_ELEMENT,
            0,  # no interleaving
            _SWIZZLE_128_BYTES if box[0] * item_bytes == 128 else 0,
            _PROMOTE_128_BYTES,
            0,  # elements outside the tensor read as zeros
        )
        if status:
            raise RuntimeError(f"the driver refused the tensor map {shape}: {error_name(status)}")
        return self._words[self._map]


def primary_context(card: int) -> int:
    """The one that CuPy and PyTorch use. This makes it, if need be, and keeps it for good."""
    context = ctypes.c_void_p()
    _check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(context), card), f"GPU {card}")
    return context.value or 0


@contextmanager
def pushed(context: int) -> Iterator[None]:
    """Afterwards the thread has its former context, or none. Restoring "the current device"
    instead would make a context on card 0 for a thread that had none.
    """
    _check(_library().cuCtxPushCurrent_v2(ctypes.c_void_p(context)), "switching to a GPU")
    try:
        yield
    finally:
        _library().cuCtxPopCurrent_v2(None)


@contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread wait and free memory, which would otherwise end a strict capture."""
    mode = ctypes.c_int(_CAPTURE_RELAXED)
    _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def card_of(address: int) -> int:
    """The index of the card that has this memory. Asking needs no context."""
    card = ctypes.c_int()
    arguments = ctypes.byref(card), _POINTER_DEVICE, ctypes.c_void_p(address)
    _check(_library().cuPointerGetAttribute(*arguments), f"the array at {address:#x}")
    return card.value


def _check(status: int, subject: str) -> None:
    if status:
        raise RuntimeError(f"{subject}: the driver failed with {error_name(status)}")


def cuda_version() -> tuple[int, int]:
    """The newest CUDA release that the driver supports."""
    version = ctypes.c_int()
    _library().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def current_device() -> int:
    """The device of this thread's context, or 0 before it has one."""
    device = ctypes.c_int()
    return 0 if _library().cuCtxGetDevice(ctypes.byref(device)) else device.value


@functools.cache
def card(device: int) -> Card:
    library, count = _library(), ctypes.c_int()
    library.cuDeviceGetCount(ctypes.byref(count))
    if not 0 <= device < count.value:
        raise ValueError(f"device: expected 0 to {count.value - 1}, got {device}")

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        library.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    name = ctypes.create_string_buffer(256)
    library.cuDeviceGetName(name, len(name), device)
    return Card(
        name=name.value.decode(),
        capability=10 * attribute(_MAJOR) + attribute(_MINOR),
        sm_count=attribute(_SM_COUNT),
        clock_hz=1000 * attribute(_CLOCK_KHZ),
        l2_bytes=attribute(_L2_BYTES),
        shared_bytes=attribute(_SHARED_BYTES),
    )


def capability_from_nvidia_smi(device: int) -> str | None:
    """Such as "9.0". The tool can answer where the driver's library is missing."""
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return None
    query = [tool, f"--id={device}", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    capability = answer.stdout.strip()
    return capability if capability.replace(".", "", 1).isdigit() else None
