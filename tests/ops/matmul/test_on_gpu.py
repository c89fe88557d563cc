"""Full sizes, and products that overlap."""

import numpy as np
import pytest

import dragonrt
from dragonrt.reference.accuracy import errors
from dragonrt.reference.matmul import matmul
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32

pytestmark = pytest.mark.gpu


def normal(cupy, seed, *shape):
    return cupy.random.default_rng(seed).standard_normal(shape, dtype=np.float32).astype(BFLOAT16)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 4096, 4096),
        (16, 151_936, 1024),
        (4096, 4096, 4096),
        (1500, 1500, 1001),
        (70_000, 64, 72),
        (1200, 1500, 512),
    ],
)
def test_full_sizes(cupy, m, n, k):
    a, b, c = normal(cupy, 0, m, k), normal(cupy, 1, n, k), cupy.full((m, n), np.nan, FLOAT32)
    dragonrt.MatmulPlan(m, n, k, out_dtype="float32").execute(a, b, c)
    assert errors(c, matmul(a, b)).relative_l2 <= 2e-5


@pytest.mark.parametrize("m", [1, 200])
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_weight_that_the_previous_kernel_wrote(cupy, m, in_graph):
    size, rounds = 2048, 8
    make, use = (
        dragonrt.MatmulPlan(size, size, 64),
        dragonrt.MatmulPlan(m, size, size, BFLOAT16, FLOAT32),
    )
    lefts, right = normal(cupy, 0, rounds, size, 64), normal(cupy, 1, size, 64)
    x, weight = normal(cupy, 2, m, size), cupy.zeros((size, size), BFLOAT16)
    results = cupy.zeros((rounds, m, size), FLOAT32)

    def chain():
        for left, result in zip(lefts, results, strict=True):
            make.execute(left, right, weight)
            use.execute(x, weight, result)

    if in_graph:
        with dragonrt.capture() as graph:
            chain()
        graph.launch()
    else:
        chain()
    for left, result in zip(lefts, results, strict=True):
        assert errors(result, matmul(x, matmul(left, right))).relative_l2 <= 3e-3


def test_a_plan_has_compiled_its_kernel_and_execute_allocates_nothing(cupy, gpu, monkeypatch):
    a, b, c = normal(cupy, 0, 40, 64), normal(cupy, 1, 24, 64), cupy.empty((40, 24), BFLOAT16)
    plan = dragonrt.MatmulPlan(40, 24, 64)
    monkeypatch.setattr(gpu.device, "load", lambda _: pytest.fail("compiled"))
    with cupy.cuda.using_allocator(lambda _: pytest.fail("allocated")):
        plan.execute(a, b, c)
    assert errors(c, matmul(a, b)).relative_l2 <= 3e-3


def test_a_repeated_call_goes_to_the_stream_that_it_names(cupy):
    a, b, c = normal(cupy, 0, 4, 64), normal(cupy, 1, 24, 64), cupy.empty((4, 24), BFLOAT16)
    plan, stream = dragonrt.MatmulPlan(4, 24, 64), cupy.cuda.Stream(non_blocking=True)
    for _ in range(2):
        plan.execute(a, b, c)
    c.fill(0)
    cupy.cuda.Device().synchronize()
    stream.begin_capture()
    plan.execute(a, b, c, stream=stream)
    graph = stream.end_capture()
    assert not c.astype(FLOAT32).any()
    graph.launch()
    assert errors(c, matmul(a, b)).relative_l2 <= 3e-3
