"""Recurrent attention and RWKV-8 at full sizes, in graphs and on streams."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import dragonrt
from dragonrt.inputs.dragon import ATTENTION, RWKV8, Shape, sawtooth
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.ops.dragon.cases import assert_close, both, both_ways, tokens_of

pytestmark = pytest.mark.gpu


def check(recurrence, x, backward, **options):
    results = recurrence.call(x, backward, **options)
    limits = recurrence.limits(x["query"].dtype, backward, options.get("precision", "highest"))
    assert_close(results, recurrence.in_arrays(x, backward), limits)
    again = recurrence.call(x, backward, **options)
    assert all(again[name].tobytes() == y.tobytes() for name, y in results.items())


@both_ways
@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 1, 1, 65536, 256),
        Shape(1, 1, 128, 65536, 256),
        Shape(2, 4, 1100, 8192, 256),
        Shape(2, 4, 1100, 8192, 256, BFLOAT16),
        Shape(2, 4, 2700, 8192, 256, BFLOAT16),
        Shape(1, 1, 2700, 8192, 256, BFLOAT16),
        Shape(3, 4, 2100, 2600, 136, BFLOAT16, value_heads=4),
    ],
    ids=str,
)
def test_attention(cupy, shape, backward):
    check(ATTENTION, ATTENTION.random(cupy, shape), backward)


@both_ways
@pytest.mark.parametrize("precision", ["highest", "fast"])
def test_long_sums_of_one_sign(cupy, precision, backward):
    x = sawtooth(cupy, Shape(2, 8, 256, 65536, 64))
    check(ATTENTION, x, backward, precision=precision)


def test_a_long_sum_over_heads_of_one_sign(cupy):
    x = ATTENTION.random(cupy, Shape(1, 128, 512, 3072, 8), states=False)
    x["decay"][...], x["grad_context"] = 1, abs(x["grad_context"])
    check(ATTENTION, x, backward=True)


@both_ways
@pytest.mark.parametrize(
    "shape",
    [
        Shape(8, 4, 2048, 128, 128, BFLOAT16),
        Shape(1, 4, 1000, 8192, 256),
        Shape(1, 2, 301, 128, 128, FLOAT16),
    ],
    ids=str,
)
def test_rwkv8(cupy, shape, backward):
    check(RWKV8, RWKV8.random(cupy, shape, states=shape.dtype != BFLOAT16), backward)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize(
    ("recurrence", "backward"),
    [(ATTENTION, False), (ATTENTION, True), (RWKV8, False)],
    ids=["attention", "its backward", "rwkv8"],
)
def test_no_decay(cupy, recurrence, backward, dtype):
    x = recurrence.random(cupy, Shape(1, 2, 8192, 128, 128, dtype))
    x["decay"][...] = 1
    check(recurrence, x, backward)


@both
@both_ways
def test_many_sequences(cupy, recurrence, backward):
    check(recurrence, recurrence.random(cupy, Shape(2050, 48, 3, 8, 8)), backward)


@both
def test_past_two_to_the_31_elements(cupy, recurrence):
    shape = Shape(1, 1, 70_000, 32768, 8, BFLOAT16)
    x = recurrence.random(cupy, shape._replace(tokens=200), states=False)
    x["decay"][...] = 0.5
    long = {name: cupy.zeros(shape.of(name), BFLOAT16) for name in ("query", "value")}
    for name, array in long.items():
        array[:, :, -200:] = x[name]
    context = recurrence.call(x | long)["context"][:, :, -200:]
    assert_close({"context": context}, recurrence.in_arrays(x), recurrence.limits(BFLOAT16, False))


@both
def test_decoding_in_a_graph(cupy, recurrence):
    x = recurrence.random(cupy, Shape(2, 4, 5, 1024, 256))
    expected, token = (
        recurrence.in_arrays(x),
        {name: y.copy() for name, y in tokens_of(x, slice(1)).items()},
    )
    with dragonrt.capture() as graph:
        step = recurrence.call(token, **{f"{name}_out": token[name] for name in recurrence.states})
    contexts = []
    for t in range(5):
        for name in ("query", "value"):
            token[name][...] = x[name][:, :, t : t + 1]
        graph.launch()
        contexts.append(step["context"].copy())
    assert_close(
        step | {"context": cupy.concatenate(contexts, 2)},
        expected,
        recurrence.limits(FLOAT32, False),
    )


@both
@both_ways
@pytest.mark.parametrize(
    "shape", [Shape(1, 2, 600, 4096, 256), Shape(4, 2, 512, 64, 64, BFLOAT16)], ids=str
)
def test_scratch_is_within_twice_the_arrays(cupy, recurrence, shape, backward):
    x, pool = recurrence.random(cupy, shape, states=False), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        returned = sum(y.nbytes for y in recurrence.call(x, backward).values())
    given = sum(y.nbytes for name, y in x.items() if backward or name in recurrence.inputs)
    assert pool.total_bytes() - returned <= 2 * (given + returned)


@both
@both_ways
def test_two_threads_on_two_streams_share_no_scratch(cupy, recurrence, backward):
    cases = [recurrence.random(cupy, Shape(2, 2, 150, 72, 40), seed) for seed in range(2)]
    alone = [recurrence.call(x, backward) for x in cases]
    cupy.cuda.Device().synchronize()

    def work(x):
        stream = cupy.cuda.Stream(non_blocking=True)
        results = [recurrence.call(x, backward, stream=stream) for _ in range(20)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results, expected in zip(pool.map(work, cases), alone, strict=True):
            assert all((x[name] == expected[name]).all() for x in results for name in x)
