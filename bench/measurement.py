"""What every comparison gives back, and the steps that they share."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from bench.peers import Call
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import captured, device_time
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.layout import Array


@dataclass(frozen=True)
class Measurement:
    case: str
    unit: str
    ours: float
    reference_name: str
    reference: float
    error: float | None = None  # the largest relative L2 error of dragonrt's results
    error_limit: float | None = None
    slower_peers: dict[str, float] = field(default_factory=dict, kw_only=True)


def against_fastest(
    case: str, ours: float, times: dict[str, float], error: float, error_limit: float
) -> Measurement:
    """`times` has each peer's microseconds."""
    fastest, *slower = sorted(times.items(), key=lambda pair: pair[1])
    return Measurement(case, "us", ours, *fastest, error, error_limit, slower_peers=dict(slower))


def microseconds(gpu: Gpu, call: Call) -> float:
    return 1e3 * device_time(captured(call, gpu.settings.iters).launch, gpu.settings).ms


def scratch_megabytes(
    gpu: Gpu, inputs: Iterable[Array], call: Callable[[], Sequence[Array]]
) -> tuple[float, float]:
    """Everything that the call allocates less its results, and its inputs and results together."""
    pool = gpu.xp.cuda.MemoryPool()
    with gpu.xp.cuda.using_allocator(pool.malloc):
        results = call()
    returned = sum(x.nbytes for x in results)
    return (pool.total_bytes() - returned) / 1e6, (returned + sum(x.nbytes for x in inputs)) / 1e6


def cold_seconds(program: str, *arguments: str) -> float:
    """What a program prints in a new process, with CuPy's and the driver's caches empty."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", program, *arguments]
        return float(subprocess.check_output(command, env=environment))


def memory_floor(gpu: Gpu, moved_bytes: int) -> float:
    """In microseconds."""
    return 1e6 * moved_bytes / gpu.copy_bytes_per_s


def worst_error(results: Iterable[Array], expected: Iterable[Array]) -> float:
    """NaN if any is."""
    return nearest_to_limit((*pair, 1) for pair in zip(results, expected, strict=True))[0]


def nearest_to_limit(checks: Iterable[tuple[Array, Array, float]]) -> tuple[float, float]:
    """The error and the limit of the worst (result, expected, limit). A NaN is the worst of all."""
    each = [(errors(result, exact).relative_l2, limit) for result, exact, limit in checks]
    return max(each, key=lambda pair: (math.isnan(pair[0]), pair[0] / pair[1]))
