"""Matrix plans beside cuBLAS, and graphs beside CuPy's own."""

import dataclasses

import numpy as np

import dragonrt
from bench import peers
from bench.measurement import Measurement, worst_error
from dragonrt.bench.graph import PRODUCTS, normal_matrices
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import captured, device_time
from dragonrt.reference.accuracy import error_limit
from dragonrt.reference.matmul import matmul
from dragonrt.runtime.dtypes import BFLOAT16

_EMPTY_KERNEL = 'extern "C" __global__ void empty(void* a, void* b, void* c, float x, float y) {}'
_SMALL = 256  # so that the card keeps up with the host


def product(gpu: Gpu, m: int, size: int, weights: int) -> Measurement:
    import torch

    (a,), b = normal_matrices(gpu, 1, m, size, 0), normal_matrices(gpu, weights, size, size, 1)
    c, plan = gpu.xp.empty_like(a), dragonrt.MatmulPlan(m, size, size)
    plan.execute(a, b[0], c)
    error = worst_error([c], [matmul(a, b[0])])
    settings = dataclasses.replace(gpu.settings, iters=PRODUCTS) if m < size else gpu.settings
    graph = captured(lambda i: plan.execute(a, b[i % weights], c), settings.iters)
    ours = device_time(graph.launch, settings)
    left, out, *right = map(torch.from_dlpack, (a, c, *b))
    theirs = peers.replayed(lambda i: torch.mm(left, right[i % weights].T, out=out), settings)
    case = f"`MatmulPlan` {m} x {size} x {size}, {weights} weight{'s' * (weights > 1)}"
    return Measurement(
        case, "us", 1e3 * ours.ms, "cuBLAS", 1e3 * theirs.ms, error, error_limit(BFLOAT16)
    )


def execute_host_time(gpu: Gpu) -> Measurement:
    (a, c), (b,) = normal_matrices(gpu, 2, 1, _SMALL, 0), normal_matrices(gpu, 1, _SMALL, _SMALL, 1)
    plan, kernel = dragonrt.MatmulPlan(1, _SMALL, _SMALL), gpu.xp.RawKernel(_EMPTY_KERNEL, "empty")
    arguments = a, b, c, np.float32(1), np.float32(0)
    ours, theirs = peers.host_microseconds(
        lambda: plan.execute(a, b, c), lambda: kernel((16,), (256,), arguments)
    )
    return Measurement("Host time of `plan.execute`", "us", ours, "`RawKernel`", theirs)


def replay_host_time(gpu: Gpu) -> Measurement:
    (a, c), (b,) = normal_matrices(gpu, 2, 1, _SMALL, 0), normal_matrices(gpu, 1, _SMALL, _SMALL, 1)
    plan = dragonrt.MatmulPlan(1, _SMALL, _SMALL)
    graph = captured(lambda _: plan.execute(a, b, c), PRODUCTS)
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(PRODUCTS):
            plan.execute(a, b, c)
        plain = stream.end_capture()
    ours, theirs = peers.host_microseconds(graph.launch, plain.launch)
    return Measurement("Host time of a graph replay", "us", ours, "CuPy's `Graph.launch`", theirs)


def memory_growth(gpu: Gpu, graphs: int, replays: int) -> Measurement:
    """The card's memory in use, as the driver counts it, after a first round and after all."""
    plan = dragonrt.MatmulPlan(1, _SMALL, _SMALL)
    (a,), (b,) = normal_matrices(gpu, 1, 1, _SMALL, 0), normal_matrices(gpu, 1, _SMALL, _SMALL, 1)

    def in_use_after(graphs: int, replays: int) -> float:
        for _ in range(graphs):
            graph = captured(lambda _: plan.execute(a, b * b, gpu.xp.empty_like(a)), 2)
            for _ in range(replays):
                graph.launch()
        gpu.xp.cuda.Device().synchronize()
        free, total = gpu.xp.cuda.runtime.memGetInfo()
        return float(total - free) / 1e6

    before = in_use_after(min(graphs, 2), 1)
    case = f"Memory after {replays:,} replays" if graphs == 1 else f"Memory after {graphs:,} graphs"
    return Measurement(case, "MB", in_use_after(graphs, replays), "before", before)
