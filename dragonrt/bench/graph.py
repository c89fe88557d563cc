"""`dragonrt bench graph`: a decoder's chain of one-row products, direct and as a graph."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from dragonrt.bench.machine import Gpu, Machine, Unit
from dragonrt.bench.measure import accuracy
from dragonrt.bench.timing import device_time, host_time
from dragonrt.bench.workload import Progress, Row, Suite
from dragonrt.ops.matmul.plan import MatmulPlan
from dragonrt.reference.accuracy import error_limit
from dragonrt.reference.matmul import matmul
from dragonrt.runtime.dtypes import BFLOAT16
from dragonrt.runtime.graph import capture
from dragonrt.runtime.layout import Array

PRODUCTS, SIZE = 32, 4096
_WEIGHT_BYTES = 2 * SIZE * SIZE
_CASES = {"one weight": 1, f"{PRODUCTS} weights": PRODUCTS}


def suite(machine: Machine) -> Suite:
    assert isinstance(machine, Gpu)
    return Suite(partial(_measure, machine), needed_bytes=(PRODUCTS + 12) * _WEIGHT_BYTES)


def normal_matrices(gpu: Gpu, count: int, rows: int, columns: int, seed: int) -> list[Array]:
    random = gpu.xp.random.default_rng(seed)
    draw = partial(random.standard_normal, (rows, columns), dtype=np.float32)
    return [draw().astype(BFLOAT16) for _ in range(count)]


def _measure(gpu: Gpu, progress: Progress) -> list[Row]:
    rows: list[Row] = []
    # The stream is current too, so that the events and the checks are ordered on it.
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        (a,) = normal_matrices(gpu, 1, 1, SIZE, gpu.settings.seed)
        weights = normal_matrices(gpu, PRODUCTS, SIZE, SIZE, gpu.settings.seed + 1)
        results = gpu.xp.empty((PRODUCTS, 1, SIZE), BFLOAT16)
        plan = MatmulPlan(1, SIZE, SIZE)
        for case, count in _CASES.items():
            pairs = [(weights[i % count], results[i]) for i in range(PRODUCTS)]

            def direct(pairs: list[tuple[Array, Array]] = pairs) -> None:
                for weight, result in pairs:
                    plan.execute(a, weight, result, stream=stream)

            with capture(stream) as graph:
                direct()
            expected = {"c": gpu.xp.stack([matmul(a, weight) for weight, _ in pairs])}
            for variant, replay in (("direct", direct), ("graph", partial(graph.launch, stream))):
                progress(f"MatmulPlan {case} {variant}", len(rows), 2 * len(_CASES))
                results.fill(np.nan)
                replay()
                row: Row = {"operation": "MatmulPlan", "case": case, "variant": variant}
                row |= accuracy({"c": results}, expected, error_limit(BFLOAT16))
                rows.append(row | _time(gpu, replay, count))
            for row in rows[-2:]:
                row["speedup"] = rows[-2]["ms"] / row["ms"]
    return rows


def _time(gpu: Gpu, replay: Callable[[], None], weights: int) -> Row:
    def sample() -> None:
        for _ in range(gpu.settings.iters):
            replay()

    timing, host = device_time(sample, gpu.settings), host_time(replay, calls=10)
    cached = weights * _WEIGHT_BYTES <= gpu.card.l2_bytes
    row = {
        "shape": {"products": PRODUCTS, "m": 1, "n": SIZE, "k": SIZE, "dtype": "bfloat16"},
        **dataclasses.asdict(timing),
        "us_per_replay": 1e3 * timing.ms,
        "us_per_product": 1e3 * timing.ms / PRODUCTS,
        "host_us": 1e3 * host.ms,
        "host_ns_per_product": 1e6 * host.ms / PRODUCTS,
        "gb_per_s": PRODUCTS * _WEIGHT_BYTES / timing.ms / 1e6,
        "fits_in_l2": cached,
        "input_sets": weights,
    }
    if not cached:
        row["share_of_limit"] = (
            gpu.floor_ms(PRODUCTS * _WEIGHT_BYTES, 0, Unit.TENSOR_16) / timing.ms
        )
    return row
