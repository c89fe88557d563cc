"""Where a suite runs: the current GPU, or the CPU."""

import functools
import math
import os
import platform
from abc import ABC, abstractmethod
from enum import Enum
from typing import Any

import numpy as np

from dragonrt.bench.timing import Settings, device_time
from dragonrt.runtime import checks, driver, nvrtc
from dragonrt.runtime.cupy_device import current_gpu
from dragonrt.runtime.errors import GpuUnavailableError
from dragonrt.runtime.install import require_cupy
from dragonrt.runtime.sizes import ceil_div

_COPY_BYTES = 1 << 29
_BUSY_BYTES = 1 << 27


class Unit(Enum):
    """Operations that an SM does in a cycle: by compute capability, and on the rest."""

    FLOAT32 = ((70, 128), (72, 128), (75, 128), (80, 128)), 256
    DP4A = ((61, 256),), 512
    TENSOR_16 = ((80, 2048), (90, 4096), (100, 8192)), 1024
    TENSOR_INT8 = ((80, 4096), (90, 8192), (100, 16384)), 2048

    def rate(self, capability: int) -> int:
        known, otherwise = self.value
        return int(dict(known).get(capability, otherwise))


class Machine(ABC):
    xp: Any
    settings: Settings

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    @abstractmethod
    def free_bytes(self) -> int | None: ...

    def pool_bytes(self) -> dict[str, int]:
        return {"reserved_bytes": 0, "used_bytes": 0}

    def input_sets(self, moved_bytes: int) -> int:
        """How many copies of a case to rotate through, so that none is still in L2."""
        return 1

    @property
    def float_unit(self) -> Unit:
        """What multiplies floats fastest here."""
        return Unit.FLOAT32

    def shortage(self, needed_bytes: int) -> str | None:
        free = self.free_bytes()
        if free is None or needed_bytes <= free:
            return None
        return f"it needs {needed_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free"


class Cpu(Machine):
    def __init__(self, chosen: dict[str, int], reason: str, seconds: float) -> None:
        self.xp = np
        self.settings = Settings(**{"warmup": 0, "samples": 3, "iters": 1, **chosen})
        self.reason = reason
        self.seconds = seconds  # that a run should end within

    def describe(self) -> dict[str, Any]:
        name = f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
        return {"kind": "cpu", "name": name, "reason": self.reason, "numpy": np.__version__}

    def free_bytes(self) -> int | None:
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (AttributeError, ValueError):  # not on Windows
            return None


class Gpu(Machine):
    def __init__(self, chosen: dict[str, int]) -> None:
        self.settings = Settings(**chosen)
        self.xp = require_cupy()
        self.device = current_gpu()
        self.card = self.device.card
        self.device.check_runs(self.device.arch)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "cuda",
            "name": self.card.name,
            "arch": str(self.device.arch),
            "multiprocessors": self.card.sm_count,
            "l2_bytes": self.card.l2_bytes,
            "copy_gb_per_s": self.copy_bytes_per_s / 1e9,
            "driver_cuda": "{}.{}".format(*driver.cuda_version()),
            "nvrtc": ".".join(map(str, nvrtc.version() or ())),
            "cupy": self.xp.__version__,
        }

    def free_bytes(self) -> int:
        pool = self.xp.get_default_memory_pool()
        return int(self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes())

    def pool_bytes(self) -> dict[str, int]:
        pool = self.xp.get_default_memory_pool()
        return {"reserved_bytes": pool.total_bytes(), "used_bytes": pool.used_bytes()}

    @functools.cached_property
    def copy_bytes_per_s(self) -> float:
        """Bytes read plus bytes written, on an array many times the size of L2."""
        size = min(_COPY_BYTES, self.free_bytes() // 16 // 4 * 4)
        source = self.xp.random.default_rng(0).random(size // 4, dtype=np.float32)
        target, settings = self.xp.empty_like(source), Settings()

        def copy() -> None:
            for _ in range(settings.iters):
                target.data.copy_from_device_async(source.data, size)

        return 2 * size / (device_time(copy, settings).ms / 1e3)

    def floor_ms(self, moved_bytes: int, operations: int, unit: Unit) -> float:
        """The least time that memory and the arithmetic unit allow."""
        peak = unit.rate(self.card.capability) * self.card.sm_count * self.card.clock_hz
        return 1e3 * max(moved_bytes / self.copy_bytes_per_s, operations / peak)

    def keep_busy(self, ms: float) -> None:
        """Enqueues copies for about that long, so that the host can get ahead of the card."""
        source, target = self.xp.empty((2, _BUSY_BYTES), np.uint8)
        for _ in range(math.ceil(ms / 1e3 * self.copy_bytes_per_s / (2 * _BUSY_BYTES))):
            target.data.copy_from_device_async(source.data, _BUSY_BYTES)

    def input_sets(self, moved_bytes: int) -> int:
        return min(self.settings.iters, ceil_div(3 * self.card.l2_bytes, moved_bytes))

    @property
    def float_unit(self) -> Unit:
        return Unit.TENSOR_16 if self.device.arch.features["mma"] else Unit.FLOAT32


def choose_machine(
    device: str, chosen: dict[str, int], gpu_defaults: dict[str, int], cpu_seconds: float
) -> Machine:
    checks.one_of("device", device, ("auto", "cuda", "cpu"))
    if device == "cpu":
        return Cpu(chosen, "the CPU was asked for", cpu_seconds)
    try:
        return Gpu(gpu_defaults | chosen)
    except GpuUnavailableError as error:
        if device == "cuda":
            raise
        return Cpu(chosen, str(error), cpu_seconds)
