"""The one object through which a call reaches a card. `cupy_device` has the real one."""

import math
import os
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dragonrt.runtime.arch import HOPPER, Arch, Target, parse, requested
from dragonrt.runtime.config import KernelConfig
from dragonrt.runtime.dtypes import INT8, DType
from dragonrt.runtime.layout import Array, Shape
from dragonrt.runtime.params import TensorMapShape
from dragonrt.runtime.render import Program
from dragonrt.runtime.signature import Parameter
from dragonrt.runtime.streams import Stream

# The three sizes of the grid, the three of the block, and the bytes of shared memory.
LaunchSizes: TypeAlias = tuple[int, int, int, int, int, int, int]

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)


class Function(ABC):
    """A compiled kernel on one device."""

    def __init__(
        self, name: str, parameters: Sequence[Parameter], max_threads: int, max_shared_bytes: int
    ) -> None:
        self.name = name
        self.parameters = parameters
        self.max_threads = max_threads
        self.max_shared_bytes = max_shared_bytes

    def check_sizes(self, launch: LaunchSizes) -> None:
        grid, block, shared_bytes = launch[:3], launch[3:6], launch[6]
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

    @abstractmethod
    def launch(self, sizes: LaunchSizes, pdl: bool, stream: int, arguments: Any) -> None:
        """Inside `Device.on`. With `pdl` it may start before the previous kernel has ended."""


class Kernel(NamedTuple):
    """One of the project's kernels, compiled, and all of its launch's sizes but the grid."""

    function: Function
    threads: int
    shared_bytes: int
    pdl: bool
    argument_bytes: int

    def sizes(self, blocks: int) -> LaunchSizes:
        sizes = blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
        if blocks > _MAX_GRID[0]:
            self.function.check_sizes(sizes)
        return sizes


class Device(ABC):
    """A card: its limits, its memory and its kernels."""

    def __init__(self, name: str, capability: int, sm_count: int) -> None:
        self.name = name
        self.capability = capability
        self.sm_count = sm_count
        self._own_arch = Arch(capability, "driver")
        self._programs: dict[Program, dict[str, Function]] = {}
        self._kernels: dict[int, dict[KernelConfig, Kernel]] = defaultdict(dict)

    def __str__(self) -> str:
        return self.name

    @property
    def arch(self) -> Arch:
        """What kernels are rendered for: the user's choice, else the card's own."""
        request = requested()
        return parse(*request).fitted_to(self.capability) if request else self._own_arch

    @property
    def target(self) -> Target:
        return Target(self.arch, self.sm_count, self.clusters_of_four)

    def clusters_of_four(self) -> int:
        return self.sm_count // 4

    def check_runs(self, arch: Arch) -> None:
        if not arch.runs_on(self.capability):
            origin = f" (from {self.arch.source})" if arch.number == self.arch.number else ""
            raise ValueError(
                f"kernels for {arch}{origin} cannot run on {self}, which is "
                f"compute_{self.capability}. A card runs its own architecture's kernels and older "
                "ones', except that those for compute_90 run on 9.0 alone"
            )

    def functions(self, program: Program) -> dict[str, Function]:
        """The program's kernels, compiled on first use."""
        if program not in self._programs:
            self.check_runs(Arch(program.arch))
            self._programs[program] = self.load(program)
        return self._programs[program]

    def kernels(self, arch: Arch) -> dict[KernelConfig, Kernel]:
        """Those that have been compiled."""
        return self._kernels[arch.number]

    def compile(self, configs: Iterable[KernelConfig], arch: Arch) -> None:
        """Side by side: NVRTC takes seconds for each, on one core, and releases the GIL."""
        self.check_runs(arch)
        kernels = self.kernels(arch)
        missing = [config for config in configs if config not in kernels]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = list(pool.map(lambda config: self.entry(config, arch), missing))
        for config, function in zip(missing, compiled, strict=True):
            pdl, size = config.pdl and arch.number >= HOPPER, sum(x.size for x in config.parameters)
            kernel = Kernel(function, config.threads, config.shared_bytes, pdl, size)
            function.check_sizes(kernel.sizes(1))
            kernels[config] = kernel

    def entry(self, config: KernelConfig, arch: Arch) -> Function:
        return self.functions(config.render(arch))[config.name]

    def repeater(
        self, function: Function, sizes: LaunchSizes, pdl: bool, arguments: bytes
    ) -> Callable[[Stream], None]:
        """Enqueues one launch, always with these arguments, on the stream that it is given."""

        def enqueue(stream: Stream) -> None:
            with self.on(stream) as handle:
                function.launch(sizes, pdl, handle, arguments)

        return enqueue

    @abstractmethod
    def on(self, stream: Stream) -> AbstractContextManager[int]:
        """Makes this device and `stream` current for the methods below; gives the handle."""

    def current_stream(self) -> int | None:
        """The handle that `on(None)` would give, if it is known to have nothing to switch."""
        return None

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> tuple[int, Array]:
        """A dense array and its address. Its memory belongs to the current stream."""

    def scratch(self, size: int) -> tuple[int, object]:
        """The address of so many bytes, and what keeps them."""
        return self.empty((size,), INT8)

    @abstractmethod
    def upload(self, host: np.ndarray[Any, Any]) -> tuple[int, Array]:
        """A copy of a dense host array, made without waiting for the device."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool:
        """Whether the stream is recording a graph."""

    def check_memory_lasts(self, stream: int) -> None:  # noqa: B027
        """Raises if the stream is recording a graph that would not keep what a call allocates."""

    def order(self, first: int, then: int) -> None:
        """Makes the stream `then` wait for all that is on `first` by now."""
        raise NotImplementedError

    def hold(self, stream: int, objects: object) -> None:
        """Keeps a reference until the stream has done all that is on it by now."""
        raise NotImplementedError

    @abstractmethod
    def tensor_map(self, address: int, shape: TensorMapShape) -> "array[int]":
        """The 16 words that a kernel takes as a ptx::TensorMap."""

    @abstractmethod
    def load(self, program: Program) -> dict[str, Function]:
        """Compiles it, or reads it from the disk cache. Any thread may call this."""
