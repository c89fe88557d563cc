"""The real `Device`: CuPy for memory and compilation, the driver's own call for launches."""

import ctypes
import functools
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonrt.runtime import driver, nvrtc
from dragonrt.runtime.arch import HOPPER, Arch
from dragonrt.runtime.device import Device, Function, LaunchSizes
from dragonrt.runtime.driver import LAUNCH_CONFIG, PDL_ATTRIBUTE
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.errors import CompileError
from dragonrt.runtime.install import require_cupy, unwritable_cache
from dragonrt.runtime.layout import Array, Shape
from dragonrt.runtime.params import TensorMapShape
from dragonrt.runtime.recording import RECORDINGS, in_capture
from dragonrt.runtime.render import Program
from dragonrt.runtime.signature import Parameter, decode_mangled
from dragonrt.runtime.streams import Stream, stream_handle

_NO_OPT_IN_BYTES = 48 * 1024  # of shared memory
_pack_config = LAUNCH_CONFIG.pack


class _Function(Function):
    """Launches through the driver, at half the host time of a RawKernel call."""

    def __init__(self, kernel: Any, parameters: Sequence[Parameter], shared_bytes: int) -> None:
        dynamic_bytes = shared_bytes - kernel.shared_size_bytes
        super().__init__(kernel.name, parameters, kernel.max_threads_per_block, dynamic_bytes)
        if shared_bytes > _NO_OPT_IN_BYTES:
            kernel.max_dynamic_shared_size_bytes = dynamic_bytes
        self._kernel = kernel  # keeps the module loaded
        self._handle = ctypes.c_void_p.from_param(kernel.kernel.ptr)  # converted only once
        self._buffer, self._table = driver.argument_table([p.size for p in parameters])
        self._lock = threading.Lock()
        self._launch = driver.launch_function()

    def launch(self, sizes: LaunchSizes, pdl: bool, stream: int, arguments: Any) -> None:
        config = _pack_config(*sizes, stream, PDL_ATTRIBUTE, pdl)
        with self._lock:  # the driver has copied the buffer when it returns
            self._buffer.raw = arguments
            status = self._launch(config, self._handle, self._table, None)
        if status:
            raise self.failure(status)

    def frozen(
        self, sizes: LaunchSizes, pdl: bool, stream: int, arguments: bytes
    ) -> Callable[[], int]:
        """The driver's call with a table of its own, which needs no copying and no lock."""
        buffer, table = driver.argument_table([p.size for p in self.parameters])
        buffer.raw = arguments
        config = _pack_config(*sizes, stream, PDL_ATTRIBUTE, pdl)
        call = functools.partial(self._launch, config, self._handle, table, None)
        vars(call)["buffer"] = buffer  # the table points into it
        return call

    def failure(self, status: int) -> RuntimeError:
        return RuntimeError(f"{self.name}: launch failed with {driver.error_name(status)}")


class _Handle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _Scope:
    """Switches device and stream only where they differ, as they seldom do."""

    __slots__ = ("_device", "_previous_device", "_stream")

    def __init__(self, device: "CupyDevice", stream: Stream) -> None:
        self._device = device
        self._stream = stream
        self._previous_device: int | None = None

    def __enter__(self) -> int:
        device, cuda = self._device, self._device.cuda
        if not device.is_current():
            self._previous_device = cuda.runtime.getDevice()
            cuda.runtime.setDevice(device.index)
        try:
            if self._stream is None:
                stream = cuda.get_current_stream(device.index)
            else:
                stream = self._stream = device.cupy_stream(self._stream)
            # Work on another stream would run at once, and be missing from the graph's replays.
            if RECORDINGS and in_capture() and not (stream.ptr and stream.is_capturing()):
                raise ValueError("stream: expected one that is being captured, inside `capture`")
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
            self._device.cuda.runtime.setDevice(self._previous_device)


class CupyDevice(Device):
    def __init__(self, index: int) -> None:
        self._cupy = require_cupy()
        self.cuda = self._cupy.cuda
        self.index = index
        self.card = driver.card(index)
        super().__init__(f"GPU {index}", self.card.capability, self.card.sm_count)
        self._own_ids = index, -1  # default and foreign streams have no device
        self._current_context = self.cuda.driver.ctxGetCurrent
        self._current_stream = self.cuda.get_current_stream
        self._ndarray, self._alloc = self._cupy.ndarray, self.cuda.alloc
        with self.cuda.Device(index):
            self.cuda.runtime.setDevice(index)
            self._context = self._current_context()
        self._tensor_map = functools.lru_cache(maxsize=1024)(driver.encode_tensor_map)

    def on(self, stream: Stream) -> _Scope:
        return _Scope(self, stream)

    def is_current(self) -> bool:
        """Comparing contexts, not devices, also catches a new thread that has none yet."""
        return self._current_context() == self._context  # type: ignore[no-any-return]

    def current_stream(self) -> int | None:
        if self._current_context() == self._context:
            return self._current_stream(self.index).ptr  # type: ignore[no-any-return]
        return None

    def owns(self, stream: Any) -> bool:
        return stream.device_id in self._own_ids

    def cupy_stream(self, stream: Stream) -> Any:
        if not isinstance(stream, (self.cuda.Stream, self.cuda.ExternalStream)):
            return self.cuda.Stream.from_external(_Handle(stream_handle(stream)))
        if not self.owns(stream):
            raise ValueError(f"stream: expected one on {self}, got one on GPU {stream.device_id}")
        return stream

    def repeater(
        self, function: Function, sizes: LaunchSizes, pdl: bool, arguments: bytes
    ) -> Callable[[Stream], None]:
        assert isinstance(function, _Function)
        carefully = super().repeater(function, sizes, pdl, arguments)
        index, context, own_ids = self.index, self._context, self._own_ids
        current_stream, current_context = self._current_stream, self._current_context
        stream_type = self.cuda.Stream
        by_stream: dict[int, Callable[[], int]] = {}

        def enqueue(stream: Stream) -> None:
            if stream is None:
                stream = current_stream(index)
            ours = type(stream) is stream_type and stream.device_id in own_ids
            if not ours or RECORDINGS or current_context() != context:
                carefully(stream)
                return
            try:
                frozen = by_stream[stream.ptr]
            except KeyError:
                frozen = by_stream[stream.ptr] = function.frozen(sizes, pdl, stream.ptr, arguments)
            if status := frozen():
                raise function.failure(status)

        return enqueue

    def empty(self, shape: Shape, dtype: DType) -> tuple[int, Array]:
        x = self._ndarray(shape, dtype)
        return x.data.ptr, x

    def scratch(self, size: int) -> tuple[int, object]:
        memory = self._alloc(size)  # which is cheaper than an array
        return memory.ptr, memory

    def upload(self, host: np.ndarray[Any, Any]) -> tuple[int, Array]:
        x = self._cupy.asarray(host)
        return x.data.ptr, x

    def is_capturing(self) -> bool:
        return bool(self._current_stream(self.index).is_capturing())

    def tensor_map(self, address: int, shape: TensorMapShape) -> "array[int]":
        return self._tensor_map(address, shape)

    def load(self, program: Program) -> dict[str, Function]:
        # CuPy names the card's own target, which lacks wgmma; of two targets NVRTC takes ours.
        target = (nvrtc.target(program.arch),) if program.arch == HOPPER else ()
        shared_bytes = min(self.card.shared_bytes, Arch(program.arch).shared_bytes)
        functions: dict[str, Function] = {}
        with self.cuda.Device(self.index):
            self.cuda.runtime.setDevice(self.index)  # a new thread has no context yet
            module = self._cupy.RawModule(
                code=program.source,
                options=(*program.options, *target),
                name_expressions=tuple(program.probes.values()),
            )
            try:
                module.compile()
            except self.cuda.compiler.CompileException as error:
                raise CompileError(str(error).strip()) from None
            except OSError as error:
                raise unwritable_cache(error) from None
            for name, probe in program.probes.items():
                parameters = decode_mangled(module.get_function(probe).name)
                if parameters is not None:
                    functions[name] = _Function(self._entry(module, name), parameters, shared_bytes)
        return functions

    def _entry(self, module: Any, name: str) -> Any:
        try:
            return module.get_function(name)
        except self.cuda.driver.CUDADriverError:
            raise CompileError(f'the kernel {name} must be declared extern "C"') from None


gpu = functools.cache(CupyDevice)


def current_gpu() -> CupyDevice:
    """Raises GpuUnavailableError where the GPU cannot be used."""
    return gpu(require_cupy().cuda.runtime.getDevice())
