"""What every comparison gives back, and the steps that they share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from bench.peers import Call
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import captured, device_time
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.arrays import Array


@dataclass(frozen=True)
class Measurement:
    case: str
    unit: str
    ours: float
    reference_name: str
    reference: float
    error: float | None = None  # the largest relative L2 error of dragonrt's results
    error_limit: float | None = None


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


def worst_error(results: Iterable[Array], expected: Iterable[Array]) -> float:
    """NaN if any is."""
    each = [errors(*pair).relative_l2 for pair in zip(results, expected, strict=True)]
    return max(each, key=lambda x: (x != x, x))
