"""The one procedure that turns cases into rows: check, then time."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from dragonrt.bench.machine import Cpu, Gpu, Machine
from dragonrt.bench.timing import Settings, Timing, captured, device_time, host_time, wall_time
from dragonrt.bench.workload import Case, Progress, Results, Row, Variant, Workload
from dragonrt.reference.accuracy import errors

# Of a run's seconds on the CPU; the rest goes to inputs and references.
_TIMED_SHARE, _SHARE_OF_ONE_CALL = 0.6, 0.25
_CPU_ROW_SECONDS = 2  # no more samples after this
_LOOP_SETTINGS = Settings(warmup=1, samples=3, iters=1)


def measure_cases(machine: Machine, cases: Sequence[Case], progress: Progress) -> list[Row]:
    rows: list[list[Row]] = [[] for _ in cases]
    total = sum(len(case.variant_names) for case in cases)
    budget = _CpuBudget(machine.seconds) if isinstance(machine, Cpu) else None

    def announce(case: Case, variant: str, done: int) -> None:
        progress(f"{case.operation} {case.name} {variant}", sum(map(len, rows)) + done, total)

    order = list(range(len(cases)))
    if budget:  # small cases first, or one operation's large ones leave no time for the others
        order.sort(key=lambda index: cases[index].operations)
    for index in order:
        rows[index] = _measure_case(machine, cases[index], budget, announce)
    return [row for of_case in rows for row in of_case]


class _CpuBudget:
    """Leaves out what would not end in time, judging by how fast each variant has been."""

    _FIRST_GUESS = 4e9  # operations a second

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + _TIMED_SHARE * seconds
        self._rates: dict[str, float] = {}

    def obstacle(self, case: Case, variant: str) -> str | None:
        seconds = case.operations / self._rates.get(variant, self._FIRST_GUESS)
        if seconds <= min(self._deadline - time.monotonic(), _SHARE_OF_ONE_CALL * self._seconds):
            return None
        return f"no time for about {math.ceil(seconds)} s more in a run of {self._seconds:.0f} s"

    def learn(self, case: Case, variant: str, timing: Timing) -> None:
        self._rates[variant] = case.operations / (timing.ms / 1e3)


def _measure_case(
    machine: Machine,
    case: Case,
    budget: _CpuBudget | None,
    announce: Callable[[Case, str, int], None],
) -> list[Row]:
    rows: list[Row] = []
    workload = expected = baseline = None
    shortage = machine.shortage(case.needed_bytes)
    for index, name in enumerate(case.variant_names):
        announce(case, name, index)
        row: Row = {"operation": case.operation, "case": case.name, "variant": name}
        row |= {"shape": case.shape, "ms": None}
        rows.append(row)
        obstacle = shortage or (budget.obstacle(case, name) if budget else None)
        if obstacle is None:
            workload = workload or case.make()
            variant = workload.variants[index]
            obstacle = variant.obstacle
        if obstacle is not None or workload is None:
            row["skipped"] = obstacle
            continue

        expected = expected or workload.expected()
        workload.reset()
        start = time.perf_counter()
        results = variant.call(0)
        first_seconds = time.perf_counter() - start
        row |= accuracy(results, expected, variant.error_limit)
        main = next(iter(results.values()))
        if index == 0:
            baseline = main.copy()
        if baseline is not None:
            row["max_abs_from_baseline"] = errors(main, baseline).max_abs

        if isinstance(machine, Gpu):
            timing = _time_on_gpu(machine, case, workload, variant, row)
        else:
            timing = _time_on_cpu(machine, workload, variant, first_seconds)
        if budget:
            budget.learn(case, name, timing)
        row |= {"ms": timing.ms, "spread": timing.spread, "samples": timing.samples}
        row["speedup"] = rows[0]["ms"] and rows[0]["ms"] / timing.ms
        if case.tokens:
            row["tokens_per_s"] = case.tokens / timing.ms * 1e3
        row["gb_per_s"] = case.moved_bytes / timing.ms / 1e6
    return rows


def accuracy(results: Results, expected: Results, limit: float | Mapping[str, float]) -> Row:
    each = {name: errors(result, expected[name]) for name, result in results.items()}
    limits = {name: limit[name] if isinstance(limit, Mapping) else limit for name in each}
    return {
        **next(iter(each.values()))._asdict(),
        "errors": {
            name: {**error._asdict(), "limit": limits[name]} for name, error in each.items()
        },
        "error_limit": next(iter(limits.values())),
        "passed": all(error.relative_l2 <= limits[name] for name, error in each.items()),
    }


def _time_on_gpu(gpu: Gpu, case: Case, workload: Workload, variant: Variant, row: Row) -> Timing:
    call, calls = partial(variant.call, 0), gpu.settings.iters
    if variant.is_loop:
        timing = device_time(captured(variant.call, 1).launch, _LOOP_SETTINGS, workload.reset)
    elif variant.capturable:
        timing = device_time(captured(variant.call, calls).launch, gpu.settings, workload.reset)
    else:
        host = host_time(call, calls=5, samples=3)
        timing = device_time(
            lambda: all(variant.call(i) for i in range(calls)),
            gpu.settings,
            lambda: gpu.keep_busy(1.5 * calls * host.ms),
        )
    floor = gpu.floor_ms(case.moved_bytes, case.operations, variant.unit)
    row["share_of_limit"] = floor / timing.ms
    if not variant.is_loop:
        row["host_us"] = 1e3 * host_time(call, calls=5, samples=3).ms
        row["wall_us"] = 1e3 * wall_time(call).ms
    row["fits_in_l2"] = case.moved_bytes <= gpu.card.l2_bytes
    row["input_sets"] = workload.input_sets
    return timing


def _time_on_cpu(
    cpu: Machine, workload: Workload, variant: Variant, first_seconds: float
) -> Timing:
    """A slow call is not repeated: the checked one is its only sample."""
    settings = cpu.settings
    if first_seconds * settings.iters * (settings.warmup + 1) > _CPU_ROW_SECONDS:
        return Timing.of([first_seconds * 1e3])
    deadline = time.perf_counter() + _CPU_ROW_SECONDS
    samples: list[float] = []
    while len(samples) < settings.warmup + settings.samples:
        workload.reset()
        start = time.perf_counter()
        for index in range(settings.iters):
            variant.call(index)
        samples.append((time.perf_counter() - start) * 1e3 / settings.iters)
        if len(samples) > settings.warmup and time.perf_counter() > deadline:
            break
    return Timing.of(samples[settings.warmup :])
