"""The one object through which operations reach a card. `cupy_device` has the real one."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np

from dragonrt.runtime.arch import HOPPER, Arch, parse, requested
from dragonrt.runtime.arrays import Layout, Shape, Tensor, dense_layout
from dragonrt.runtime.dtypes import CUDA_NAMES, INT8
from dragonrt.runtime.parameters import Parameter
from dragonrt.runtime.render import KERNELS, Program, render_file

Stream: TypeAlias = Any  # a CuPy stream, an object with __cuda_stream__, a handle, or None
Dim3: TypeAlias = tuple[int, int, int]
Submit: TypeAlias = Callable[[int, bytes], None]  # takes a stream and the packed arguments
T = TypeVar("T")

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)


def stream_handle(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int | np.integer) and not isinstance(stream, bool) and stream >= 0:
        return int(stream)
    raise TypeError(
        "stream: expected a CuPy stream, an object with __cuda_stream__ or an integer handle, "
        f"got {stream!r}"
    )


def cached_plan(plan: Callable[..., T]) -> Callable[..., T]:
    """Caches by positional arguments, and by the architecture that the user asks for."""

    @functools.lru_cache(maxsize=1024)
    def cached(_request: object, *arguments: object) -> T:
        return plan(*arguments)

    return lambda *arguments: cached(requested(), *arguments)


@dataclass(frozen=True)
class KernelConfig:
    """Everything that one of the project's kernels is compiled for; the template sees each field.

    A subclass names its template, "family/kernel", whose entry point is called "kernel".
    """

    template: ClassVar[str]
    overlaps: ClassVar[bool] = False  # it calls wait_for_previous_kernel before touching memory
    derived: ClassVar[tuple[str, ...]] = ()  # other attributes that the template sees

    @property
    def name(self) -> str:
        return self.template.rpartition("/")[2]

    @property
    def threads(self) -> int:
        return 256

    @property
    def shared_bytes(self) -> int:
        return 0

    def render(self, arch: Arch) -> Program:
        values = {name: getattr(self, name) for name in ("shared_bytes", *self.derived)}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            values[field.name] = CUDA_NAMES[value] if isinstance(value, np.dtype) else value
        return render_file(KERNELS / f"{self.template}.cu.j2", arch.number, values)


@dataclass(frozen=True)
class OverlappingConfig(KernelConfig):
    overlaps = True


class TensorMapShape(NamedTuple):
    """A tiled TMA descriptor less its address, innermost axis first. Lines of 128 bytes swizzle."""

    item_bytes: int
    sizes: Shape
    strides: Shape  # in bytes, from the second axis on
    box: Shape


class Function(ABC):
    """A compiled kernel on one device."""

    def __init__(
        self, name: str, parameters: Sequence[Parameter], max_threads: int, max_shared_bytes: int
    ) -> None:
        self.name = name
        self.parameters = parameters
        self.max_threads = max_threads
        self.max_shared_bytes = max_shared_bytes
        # The project's kernels take only structures, which need no more than their sizes checked.
        self._structure_sizes = [p.size if p.is_structure else None for p in parameters]

    def check_shape(self, grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        for what, sizes, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
            if not all(0 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                raise ValueError(f"{self.name}: {what} must lie within {limits}, got {sizes}")
        if not 0 < math.prod(block) <= self.max_threads:
            raise ValueError(
                f"{self.name}: block must have 1 to {self.max_threads} threads, got {block}"
            )
        if not 0 <= shared_bytes <= self.max_shared_bytes:
            raise ValueError(
                f"{self.name}: shared_bytes must be 0 to {self.max_shared_bytes} on this card, "
                f"got {shared_bytes}"
            )

    def pack(self, arguments: Sequence[object]) -> bytes:
        """The arguments in the kernel's own types, end to end."""
        if self._structure_sizes == [type(x) is bytes and len(x) for x in arguments]:
            return b"".join(arguments)  # type: ignore[arg-type]
        if len(arguments) != len(self.parameters):
            raise TypeError(
                f"{self.name}: expected {len(self.parameters)} arguments, got {len(arguments)}"
            )
        packed = []
        try:
            for parameter, argument in zip(self.parameters, arguments, strict=True):
                packed.append(parameter.pack(argument))
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{self.name}, argument {len(packed)}: expected {parameter}, got {error}"
            ) from None
        return b"".join(packed)

    @abstractmethod
    def submitter(self, grid: Dim3, block: Dim3, shared_bytes: int, overlaps: bool) -> Submit:
        """With `overlaps`, the kernel may start before the previous one ends (ptx/pdl.cuh)."""


class Launch:
    """A kernel with a checked grid, block and shared memory, to be enqueued any number of times."""

    def __init__(
        self, function: Function, grid: Dim3, block: Dim3, shared_bytes: int, overlaps: bool = False
    ) -> None:
        function.check_shape(grid, block, shared_bytes)
        self.function, self.shape = function, (grid, block, shared_bytes, overlaps)
        self.pack = function.pack
        self.submit: Submit = (lambda *_: None) if 0 in grid else function.submitter(*self.shape)

    def __call__(self, stream: int, *arguments: object) -> None:
        """Inside `Device.on`."""
        self.submit(stream, self.pack(arguments))


class Device(ABC):
    """A card: its limits, its memory and its kernels."""

    def __init__(self, name: str, capability: int, multiprocessors: int) -> None:
        self.name = name
        self.capability = capability
        self.multiprocessors = multiprocessors
        self._programs: dict[Program, dict[str, Function]] = {}
        self._configs: dict[tuple[KernelConfig, Arch], Function] = {}

    @property
    def arch(self) -> Arch:
        """What kernels are rendered for: the user's choice, else the card's own."""
        request = requested()
        return parse(*request) if request else Arch(self.capability, "driver")

    def check_runs(self, arch: Arch) -> None:
        if not arch.runs_on(self.capability):
            origin = f" (from {self.arch.source})" if arch == self.arch else ""
            raise ValueError(
                f"kernels for {arch}{origin} cannot run on {self}, which is "
                f"compute_{self.capability}. A card runs its own architecture's kernels and older "
                "ones', except that those for compute_90 run on 9.0 alone"
            )

    def __str__(self) -> str:
        return self.name

    def functions(self, program: Program) -> dict[str, Function]:
        """The program's kernels, compiled on first use."""
        if program not in self._programs:
            self.check_runs(Arch(program.arch))
            self._programs[program] = self._compile(program)
        return self._programs[program]

    def prepare(self, config: KernelConfig, blocks: int, may_overlap: bool = True) -> Launch:
        """One of the project's kernels on a grid of `blocks`."""
        key = config, self.arch
        if key not in self._configs:
            self._configs[key] = self.functions(config.render(self.arch))[config.name]
        grid, block = (blocks, 1, 1), (config.threads, 1, 1)
        overlaps = may_overlap and config.overlaps and self.arch.number >= HOPPER
        return Launch(self._configs[key], grid, block, config.shared_bytes, overlaps)

    def repeater(self, launch: Launch, packed: bytes) -> Callable[[Stream], None]:
        """Enqueues one launch, always with these arguments, on the stream that it is given."""

        def enqueue(stream: Stream) -> None:
            with self.on(stream) as handle:
                launch.submit(handle, packed)

        return enqueue

    @abstractmethod
    def on(self, stream: Stream) -> AbstractContextManager[int]:
        """Makes this device and `stream` current for the methods below; gives the handle."""

    def current_stream(self) -> int | None:
        """The handle that `on(None)` would give, if it is known to have nothing to switch."""
        return None

    @abstractmethod
    def empty(self, layout: Layout) -> Tensor:
        """Memory for a dense layout. It belongs to the current stream."""

    def scratch(self, size: int) -> tuple[int, object]:
        """The address of so many bytes, and what keeps them. Cheaper than an array."""
        tensor = self.empty(dense_layout(self, (size,), INT8))
        return tensor.address, tensor

    @abstractmethod
    def upload(self, array: np.ndarray[Any, Any]) -> Tensor:
        """A copy of a host array, made without waiting for the device."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is recording a graph."""

    @abstractmethod
    def tensor_map(self, address: int, shape: TensorMapShape) -> bytes:
        """The 128 bytes that a kernel takes as a ptx::TensorMap."""

    @abstractmethod
    def _compile(self, program: Program) -> dict[str, Function]: ...
