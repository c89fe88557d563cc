"""A program's kernels on the current card: loaded by CuPy, launched through the driver."""

import ctypes
import functools
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dragonrt.runtime import build_cache, driver, nvrtc
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.device import Function, LaunchSizes
from dragonrt.runtime.driver import LAUNCH_CONFIG, PDL_ATTRIBUTE
from dragonrt.runtime.errors import CompileError
from dragonrt.runtime.install import require_cupy, unwritable_cache
from dragonrt.runtime.render import Program
from dragonrt.runtime.signature import Parameter, decode_mangled

_NO_OPT_IN_BYTES = 48 * 1024  # of shared memory
_pack_config = LAUNCH_CONFIG.pack


class CupyFunction(Function):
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

    def resident_clusters(self, size: int) -> int:
        """For a kernel with clusters of this size, whose blocks take all of the shared memory."""
        shared_bytes = self._kernel.max_dynamic_shared_size_bytes
        config = _pack_config(size, 1, 1, 32, 1, 1, shared_bytes, 0, 0, 0)
        return driver.resident_clusters(self._handle, config)

    def failure(self, status: int) -> RuntimeError:
        return RuntimeError(f"{self.name}: launch failed with {driver.error_name(status)}")


def load(program: Program, card: driver.Card) -> dict[str, Function]:
    """Compiles it, or reads it from the disk cache."""
    obtain = _compiled_by_cupy if nvrtc.cupy_can_compile(program.arch) else _compiled_by_nvrtc
    shared_bytes = min(card.shared_bytes, Arch(program.arch).shared_bytes)
    try:
        with obtain(program) as (module, signatures):
            return {
                name: CupyFunction(_entry(module, name), parameters, shared_bytes)
                for name, signature in signatures.items()
                if (parameters := decode_mangled(signature)) is not None
            }
    except OSError as error:
        raise unwritable_cache(error) from None


@contextmanager
def _compiled_by_cupy(program: Program) -> Iterator[tuple[Any, dict[str, str]]]:
    """A RawModule, and the mangled probe of each kernel."""
    cupy = require_cupy()
    module = cupy.RawModule(
        code=program.source,
        options=nvrtc.options_for_cupy(program),
        name_expressions=tuple(program.probes.values()),
    )
    try:
        module.compile()
    except cupy.cuda.compiler.CompileException as error:
        raise CompileError(str(error).strip()) from None
    yield module, {name: module.get_function(probe).name for name, probe in program.probes.items()}


@contextmanager
def _compiled_by_nvrtc(program: Program) -> Iterator[tuple[Any, dict[str, str]]]:
    """The same. A RawModule takes a cubin only as a file, which it reads at its first use."""
    built = build_cache.build(program)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cubin")
        path.write_bytes(built.cubin)
        yield require_cupy().RawModule(path=str(path)), built.signatures


def _entry(module: Any, name: str) -> Any:
    try:
        return module.get_function(name)
    except require_cupy().cuda.driver.CUDADriverError:
        raise CompileError(f'the kernel {name} must be declared extern "C"') from None
