"""The real `Device`: CuPy for memory and compilation, the driver's own call for launches.

Importing this module raises GpuUnavailableError where the GPU cannot be used.
"""

import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonrt.runtime import arch, driver, nvrtc
from dragonrt.runtime.arrays import (
    ADAPTERS,
    ALIGNMENT,
    RECORDINGS,
    Array,
    Layout,
    Shape,
    Tensor,
    layout_of,
)
from dragonrt.runtime.device import (
    Device,
    Dim3,
    Function,
    Launch,
    Stream,
    Submit,
    TensorMapShape,
    stream_handle,
)
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.errors import CompileError
from dragonrt.runtime.install import require_cupy, unwritable_cache
from dragonrt.runtime.parameters import Parameter, decode_mangled
from dragonrt.runtime.render import Program

cupy = require_cupy()
cuda = importlib.import_module("cuda.bindings.driver")

_NO_OPT_IN_BYTES = 48 * 1024
_current_context = cupy.cuda.driver.ctxGetCurrent
_current_stream = cupy.cuda.get_current_stream
_Stream = cupy.cuda.Stream


class _Function(Function):
    """Launches through the driver, at half the host time of a RawKernel call."""

    def __init__(self, kernel: Any, parameters: Sequence[Parameter], shared_bytes: int) -> None:
        dynamic_bytes = shared_bytes - kernel.shared_size_bytes
        super().__init__(kernel.name, parameters, kernel.max_threads_per_block, dynamic_bytes)
        if shared_bytes > _NO_OPT_IN_BYTES:
            kernel.max_dynamic_shared_size_bytes = dynamic_bytes
        self._kernel = kernel  # keeps the module loaded
        self._handle = ctypes.c_void_p(kernel.kernel.ptr)
        self._table = driver.argument_table([p.size for p in parameters])
        self._lock = threading.Lock()

    def submitter(self, grid: Dim3, block: Dim3, shared_bytes: int, overlaps: bool) -> Submit:
        config = driver.LaunchConfig.of(grid, block, shared_bytes, overlaps)
        launch = functools.partial(
            driver.launch_function(), ctypes.byref(config), self._handle, self._table, None
        )
        lock, arguments = self._lock, self._table.arguments

        def submit(stream: int, packed: bytes) -> None:
            with lock:  # the driver has copied both when it returns
                config.stream = stream
                arguments.raw = packed
                status = launch()
            if status:
                raise self.failure(status)

        return submit

    def frozen(self, launch: Launch, packed: bytes, stream: int) -> Callable[[], int]:
        """The driver's call with arguments of its own, which need no copying and no lock."""
        config = driver.LaunchConfig.of(*launch.shape)
        table = driver.argument_table([p.size for p in self.parameters])
        config.stream, table.arguments.raw = stream, packed
        return functools.partial(
            driver.launch_function(), ctypes.byref(config), self._handle, table, None
        )

    def failure(self, status: int) -> RuntimeError:
        return RuntimeError(f"{self.name}: launch failed with {cuda.CUresult(status).name}")


class _Handle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def _require_capture(stream: Any) -> None:
    """Inside `capture`, work on another stream would run at once and be missing from replays."""
    if any(thread == threading.get_ident() for thread, _ in RECORDINGS) and not (
        stream.ptr and stream.is_capturing()
    ):
        raise ValueError("stream: expected one that is being captured, inside `capture`")


class _Scope:
    """Switches device and stream only where they differ, as they seldom do."""

    __slots__ = ("_device", "_previous_device", "_stream")

    def __init__(self, device: "CupyDevice", stream: Stream) -> None:
        self._device = device
        self._stream = stream
        self._previous_device: int | None = None

    def __enter__(self) -> int:
        if _current_context() != self._device.context:
            self._previous_device = cupy.cuda.runtime.getDevice()
            cupy.cuda.runtime.setDevice(self._device.index)
        try:
            if self._stream is None:
                stream = _current_stream(self._device.index)
            else:
                stream = self._stream = self._device.cupy_stream(self._stream)
            if RECORDINGS:
                _require_capture(stream)
            if self._stream is not None:
                stream.__enter__()
        except BaseException:
            self._stream = None
            self.__exit__()
            raise
        return int(stream.ptr)

    def __exit__(self, *error: object) -> None:
        if self._stream is not None:
            self._stream.__exit__(*error)
        if self._previous_device is not None:
            cupy.cuda.runtime.setDevice(self._previous_device)


class CupyDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self.card = driver.card(index)
        self._own_ids = index, -1  # default and foreign streams have no device
        super().__init__(f"GPU {index}", self.card.capability, self.card.multiprocessors)
        with cupy.cuda.Device(index):
            cupy.cuda.runtime.setDevice(index)
            self.context = cupy.cuda.driver.ctxGetCurrent()
        self._tensor_map = functools.lru_cache(maxsize=1024)(_encode_tensor_map)

    def on(self, stream: Stream) -> _Scope:
        return _Scope(self, stream)

    def is_current(self) -> bool:
        """Comparing contexts, not devices, also catches a new thread that has none yet."""
        return _current_context() == self.context  # type: ignore[no-any-return]

    def current_stream(self) -> int | None:
        return _current_stream(self.index).ptr if _current_context() == self.context else None

    def owns(self, stream: Any) -> bool:
        return stream.device_id in self._own_ids

    def cupy_stream(self, stream: Stream) -> Any:
        if not isinstance(stream, _Stream | cupy.cuda.ExternalStream):
            return _Stream.from_external(_Handle(stream_handle(stream)))
        if not self.owns(stream):
            raise ValueError(f"stream: expected one on {self}, got one on GPU {stream.device_id}")
        return stream

    def repeater(self, launch: Launch, packed: bytes) -> Callable[[Stream], None]:
        carefully, function = super().repeater(launch, packed), launch.function
        assert isinstance(function, _Function)
        index, context, own_ids = self.index, self.context, self._own_ids
        by_stream: dict[int, Callable[[], int]] = {}

        def enqueue(stream: Stream) -> None:
            if stream is None:
                stream = _current_stream(index)
            ours = type(stream) is _Stream and stream.device_id in own_ids
            if not ours or RECORDINGS or _current_context() != context:
                carefully(stream)
                return
            try:
                frozen = by_stream[stream.ptr]
            except KeyError:
                frozen = by_stream[stream.ptr] = function.frozen(launch, packed, stream.ptr)
            if status := frozen():
                raise function.failure(status)

        return enqueue

    def empty(self, layout: Layout) -> Tensor:
        array = cupy.ndarray(layout.shape, layout.dtype)
        return Tensor(array.data.ptr, layout, array)

    def scratch(self, size: int) -> tuple[int, object]:
        memory = cupy.cuda.alloc(size)
        return memory.ptr, memory

    def upload(self, array: np.ndarray[Any, Any]) -> Tensor:
        return _describe(cupy.asarray(array))

    def is_capturing(self) -> bool:
        return bool(cupy.cuda.get_current_stream(self.index).is_capturing())

    def tensor_map(self, address: int, shape: TensorMapShape) -> bytes:
        return self._tensor_map(address, shape)

    def _compile(self, program: Program) -> dict[str, Function]:
        # CuPy names the card's own target, which lacks wgmma; of two targets NVRTC takes ours.
        target = (nvrtc.target(program.arch),) if program.arch == arch.HOPPER else ()
        shared_bytes = min(self.card.shared_bytes, arch.Arch(program.arch).shared_bytes)
        functions: dict[str, Function] = {}
        with cupy.cuda.Device(self.index):
            cupy.cuda.runtime.setDevice(self.index)  # a new thread has no context yet
            module = cupy.RawModule(
                code=program.source,
                options=(*program.options, *target),
                name_expressions=tuple(program.probes.values()),
            )
            try:
                module.compile()
            except cupy.cuda.compiler.CompileException as error:
                raise CompileError(str(error).strip()) from None
            except OSError as error:
                raise unwritable_cache(error) from None
            for name, probe in program.probes.items():
                parameters = decode_mangled(module.get_function(probe).name)
                if parameters is not None:
                    functions[name] = _Function(_entry(module, name), parameters, shared_bytes)
        return functions


_device = functools.cache(CupyDevice)


def device(index: int | None = None) -> CupyDevice:
    """By default the current one."""
    return _device(cupy.cuda.runtime.getDevice() if index is None else index)


def describe_any(array: Array) -> Tensor:
    """Another library's array becomes a CuPy view; its caller has ordered it on the stream."""
    if isinstance(array, cupy.ndarray):
        return _describe(array)
    if not hasattr(array, "__dlpack__"):
        return _describe(cupy.asarray(array))
    # DLPack, because the CUDA array interface has no name for bfloat16.
    with cupy.cuda.Device(array.__dlpack_device__()[1]):
        # PyTorch exports no tensor that wants a gradient; -1, which JAX refuses, adds no wait.
        exported = array.detach().__dlpack__(stream=-1) if hasattr(array, "detach") else array
        return _describe(cupy.from_dlpack(exported))


@functools.lru_cache(maxsize=4096)
def _layout(index: int, shape: Shape, strides: Shape, dtype: DType, misalignment: int) -> Layout:
    """In front of `layout_of`'s own cache, to save each array the look-up of its device."""
    return layout_of(_device(index), shape, strides, dtype, misalignment)


def _describe(array: Any) -> Tensor:
    memory = array.data
    address, index = memory.ptr, memory.device_id
    if index < 0:  # an empty array has no memory, and so no device of its own
        index = device().index
    layout = _layout(index, array.shape, array.strides, array.dtype, address % ALIGNMENT)
    return Tensor(address, layout, array)


ADAPTERS[cupy.ndarray] = _describe


def _entry(module: Any, name: str) -> Any:
    try:
        return module.get_function(name)
    except cupy.cuda.driver.CUDADriverError:
        raise CompileError(f'the kernel {name} must be declared extern "C"') from None


def _encode_tensor_map(address: int, shape: TensorMapShape) -> bytes:
    types, swizzles = cuda.CUtensorMapDataType, cuda.CUtensorMapSwizzle
    swizzled = shape.box[0] * shape.item_bytes == 128
    by_size = {
        1: types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4: types.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    }
    status, encoded = cuda.cuTensorMapEncodeTiled(
        by_size[shape.item_bytes],
        len(shape.sizes),
        address,
        [cuda.cuuint64_t(size) for size in shape.sizes],
        [cuda.cuuint64_t(stride) for stride in shape.strides],
        [cuda.cuuint32_t(size) for size in shape.box],
        [cuda.cuuint32_t(1)] * len(shape.box),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B if swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"the driver refused the tensor map {shape}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), 128)
