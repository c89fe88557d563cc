"""`MatmulPlan` against float64."""

import gc

import numpy as np
import pytest

from dragonrt import MatmulPlan
from dragonrt.reference.accuracy import errors
from dragonrt.reference.matmul import matmul
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import more

# Rounding the result is all the error there is.
LIMITS = {BFLOAT16: 2.5e-3, FLOAT16: 3e-4, FLOAT32: 2e-5}


def operands(m, n, k, dtype=BFLOAT16, out_dtype=BFLOAT16, seed=0):
    random = np.random.default_rng(seed)
    shapes = ((m, k), dtype), ((n, k), dtype), ((m, n), out_dtype)
    return [random.standard_normal(shape, np.float32).astype(t) for shape, t in shapes]


def check(backend, m, n, k, dtype=BFLOAT16, out_dtype=BFLOAT16, view=views.dense):
    plan, host = MatmulPlan(m, n, k, dtype, out_dtype), operands(m, n, k, dtype, out_dtype)
    a, b, c = (view(backend, x) for x in host)
    plan.execute(a, b, c, alpha=0.5, beta=-3)
    assert errors(backend.numpy(c), matmul(*host, 0.5, -3)).relative_l2 <= LIMITS[out_dtype]
    c[...] = np.nan
    plan.execute(a, b, c)
    assert errors(backend.numpy(c), matmul(*host)).relative_l2 <= LIMITS[out_dtype]


@pytest.mark.older_architectures
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 70, 2056),
        (8, 64, 8),
        more(9, 7, 1032),
        more(16, 130, 520),
        more(3, 50, 1),
        more(13, 50, 301),
        (129, 530, 328),
        more(17, 1, 8),
        more(140, 100, 456),
        (130, 131, 77),
        more(33, 65, 1),
    ],
)
def test_ragged_sizes(anywhere, m, n, k):
    check(anywhere, m, n, k)


@pytest.mark.more
@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("types", [(FLOAT16, FLOAT16), (BFLOAT16, FLOAT32)], ids=str)
def test_other_types(anywhere, m, types):
    check(anywhere, m, 70, 136, *types)


@pytest.mark.more
@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize(
    "view",
    [
        views.transposed,
        views.every_second,
        views.from_element_one,
        views.reversed_second_axis,
        views.padded_rows,
    ],
)
def test_views(backend, m, view):
    check(backend, m, 70, 100, view=view)


def test_the_multiply_add_kernel(backend, monkeypatch):
    monkeypatch.setenv("DRAGONRT_ARCH", "75")
    check(backend, 129, 200, 72)


def test_a_remembered_call_follows_its_arrays_and_numbers(backend):
    plan = MatmulPlan(1, 70, 64)
    a, b, c = map(backend.array, operands(1, 70, 64))
    for seed, alpha in enumerate([1, 1, 2, 2]):
        host = operands(1, 70, 64, seed=seed)
        a[...] = backend.array(host[0])
        del b  # the next array may get its id, and other memory
        b = backend.array(np.concatenate([host[1]] * (seed + 1)))[-70:]
        for _ in range(2):
            plan.execute(a, b, c, alpha)
            assert errors(backend.numpy(c), matmul(*host, alpha)).relative_l2 <= LIMITS[BFLOAT16]
    del a
    gc.collect()
    assert not plan._calls


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 1, 1), ValueError, "m: expected an integer from 1"),
        ((1, 1.0, 1), TypeError, "n: expected an integer, got float"),
        ((1, 1, 1, "float32"), TypeError, "dtype: expected bfloat16 or float16, got 'float32'"),
        ((1, 1, 1, "bf16"), TypeError, "dtype: expected bfloat16 or float16, got 'bf16'"),
        ((1, 1, 1, "float16", "bfloat16"), TypeError, "out_dtype: expected float16 or float32"),
    ],
)
def test_bad_plans(arguments, error, message):
    with pytest.raises(error, match=message):
        MatmulPlan(*arguments)


def test_bad_calls_leave_c_alone(anywhere):
    plan, host = MatmulPlan(8, 8, 16), operands(8, 8, 16)
    a, b, c = map(anywhere.array, host)
    for arguments, error, message in [
        ((a, b.T, c), ValueError, r"b: expected shape \[n,k\] = \[8, 16\], got \[16, 8\]"),
        ((a.view(FLOAT16), b, c), TypeError, "a: expected bfloat16, got float16"),
        ((a, b, a[:, :8]), ValueError, "c: expected memory of its own, got that of a"),
        ((a, b, c, [1.0]), TypeError, "alpha: expected a number, got list"),
        ((a, None, c), TypeError, "b: expected a NumPy array or a CUDA array, got NoneType"),
    ]:
        with pytest.raises(error, match=message):
            plan.execute(*arguments)
    if anywhere.device:
        with pytest.raises(TypeError, match="got one on the host"):
            plan.execute(a, host[1], c)
    assert anywhere.numpy(c).tobytes() == host[2].tobytes()
