"""Recurrent attention against float64, on each of its paths."""

import numpy as np
import pytest

from dragonrt.inputs.dragon import ATTENTION, Shape, sawtooth
from dragonrt.ops.recurrent import catalog
from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from dragonrt.runtime.sizes import ceil_div
from tests import views
from tests.backends import on_executor
from tests.comparisons import more
from tests.executor import Executor
from tests.ops.dragon.cases import assert_close, both_ways, check, run, without

ONE_TOKEN = Shape(2, 2, 1, 300, 72)
FUSED = Shape(1, 2, 150, 200, 136)
PRODUCTS = Shape(2, 2, 150, 72, 40, BFLOAT16)
LONG = Shape(1, 1, 471, 3464, 8, BFLOAT16)
SCANNED = Shape(1, 2, 210, 264, 24, BFLOAT16)
SEVERAL_STEPS = Shape(1, 1, 790, 1032, 128, BFLOAT16)  # of a product with a state
UNALIGNED = Shape(1, 2, 70, 37, 19, value_heads=2)

long_paths = pytest.mark.parametrize("path", ["scan", "sweep", "backward"])


def taking(path, backend, shape):
    """The forward pass takes the long sweep if its blocks fill the card, and else scans."""
    if path == "scan" and not backend.is_gpu:
        backend = on_executor(Executor(backend.device.compiler, sm_count=132))
    if path == "sweep":
        blocks = shape.heads * ceil_div(shape.latent, 512) * ceil_div(shape.embedding, 64)
        shape = shape._replace(batch=max(shape.batch, ceil_div(backend.device.sm_count, blocks)))
    return backend, shape


def long_memory(shape):
    """With a slow decay and both signs, every pair of tokens counts and differs from the others."""
    x = ATTENTION.random(np, shape)
    x["query"] = (x["query"].astype(FLOAT32) - 0.5).astype(shape.dtype)
    return x | {"decay": np.linspace(0.995, 0.999, shape.heads, dtype=FLOAT32)}


@pytest.mark.older_architectures
@pytest.mark.parametrize(
    "shape",
    [
        ONE_TOKEN,
        more(Shape(1, 1, 1, 33, 7, FLOAT16)),
        FUSED,
        more(Shape(1, 1, 2, 1096, 260)),
        more(Shape(1, 2, 70, 72, 8, BFLOAT16, value_heads=2)),
        more(Shape(1, 1, 130, 72, 8, FLOAT16)),
        PRODUCTS,
        UNALIGNED,
        more(UNALIGNED._replace(dtype=BFLOAT16)),
    ],
    ids=str,
)
def test_forward(anywhere, shape):
    check(anywhere, ATTENTION, ATTENTION.random(np, shape))


@pytest.mark.older_architectures
@pytest.mark.parametrize(
    "shape",
    [PRODUCTS, UNALIGNED, more(Shape(1, 2, 1, 72, 8)), more(Shape(1, 2, 72, 72, 40, FLOAT16))],
    ids=str,
)
def test_backward(anywhere, shape):
    check(anywhere, ATTENTION, ATTENTION.random(np, shape), backward=True)


@both_ways
@pytest.mark.parametrize("shape", [more(ONE_TOKEN), more(FUSED), PRODUCTS], ids=str)
@pytest.mark.parametrize(
    "missing", [("rho",), ("grad_rho", "decay"), ("rho", "grad_rho", "decay")], ids=str
)
def test_arguments_left_out(anywhere, shape, backward, missing):
    options = {} if backward or "grad_rho" not in missing else {"return_state": False}
    check(anywhere, ATTENTION, without(ATTENTION.random(np, shape), *missing), backward, **options)


@both_ways
@pytest.mark.parametrize(
    "shape",
    [
        LONG,
        more(Shape(2, 2, 1024, 1600, 8, BFLOAT16)),
        more(Shape(1, 1, 380, 4160, 8, BFLOAT16)),
    ],
    ids=str,
)
def test_the_longest_chunks(backend, backward, shape):
    # Without decay and with both signs, every pair of tokens counts and differs from the others.
    x = without(ATTENTION.random(np, shape, states=False), "decay")
    x["query"] = (x["query"].astype(FLOAT32) - 0.5).astype(shape.dtype)
    check(backend, ATTENTION, x, backward, **({} if backward else {"return_state": False}))


@pytest.mark.parametrize(
    ("shape", "backward"),
    [
        (LONG._replace(embedding=136), False),
        more(Shape(1, 2, 600, 2376, 264, BFLOAT16), True),
    ],
    ids=str,
)
def test_the_longest_chunks_with_a_wide_state(backend, shape, backward):
    x = ATTENTION.random(np, shape) | {"decay": np.full(shape.heads, 0.999, FLOAT32)}
    x["query"] = (x["query"].astype(FLOAT32) - 0.5).astype(shape.dtype)
    check(backend, ATTENTION, x, backward)


@long_paths
@pytest.mark.parametrize(
    ("shape", "missing"),
    [
        (SCANNED, ()),
        (SCANNED._replace(batch=2, heads=1, tokens=256), ("rho", "grad_rho", "decay")),
        more(SCANNED._replace(batch=3, tokens=193, value_heads=2), ()),
        more(Shape(1, 1, 450, 520, 64, BFLOAT16), ("rho",)),
        more(SEVERAL_STEPS._replace(embedding=72), ()),
    ],
    ids=str,
)
def test_long_calls(backend, path, shape, missing):
    backend, shape = taking(path, backend, shape)
    options = {"return_state": False} if "decay" in missing and path != "backward" else {}
    check(backend, ATTENTION, without(long_memory(shape), *missing), path == "backward", **options)


@pytest.mark.more
@long_paths
def test_long_calls_with_extreme_decays_and_turned_states(backend, path):
    backend, shape = taking(path, backend, SCANNED._replace(latent=261))
    x = ATTENTION.random(np, shape) | {"decay": np.float32([0, 1])}

    def view(backend, array):
        return (views.transposed if array.dtype == FLOAT32 else views.padded_rows)(backend, array)

    check(backend, ATTENTION, x, path == "backward", view)


@pytest.mark.more
def test_the_long_sweep_in_place_and_into_a_turned_context(backend):
    x = long_memory(taking("sweep", backend, SCANNED)[1])
    arrays = {name: views.dense(backend, x[name]) for name in ATTENTION.inputs}
    out = views.transposed(backend, x["grad_context"])
    ATTENTION.call(arrays, out=out, rho_out=arrays["rho"])
    results = {"context": backend.numpy(out), "rho": backend.numpy(arrays["rho"])}
    assert_close(results, ATTENTION.in_arrays(x), ATTENTION.limits(BFLOAT16, False))


def test_the_long_sweep_on_constants(backend):
    # The roundings of these constants all go the same way.
    shape = taking("sweep", backend, SCANNED._replace(tokens=256, embedding=8))[1]
    constants = {"query": 0.54296875, "value": 0.640625}
    check(backend, ATTENTION, {n: np.full(shape.of(n), x, BFLOAT16) for n, x in constants.items()})


@pytest.mark.parametrize("dtype", [BFLOAT16, more(FLOAT32)], ids=str)
@pytest.mark.parametrize(
    ("path", "shape", "query", "value", "decay"),
    [
        ("products", Shape(1, 1, 300, 72, 8), 0.76953125, 0.97265625, 0.024054630),
        more("scan", Shape(1, 1, 1024, 520, 8), 0.703125, 0.63671875, 0.54568130),
        more("sweep", Shape(1, 1, 1024, 520, 8), 0.703125, 0.52734375, 0.12138876),
    ],
    ids=["products", "scan", "sweep"],
)
def test_the_worst_constants_with_a_decay(backend, dtype, path, shape, query, value, decay):
    # Each is the worst of over a thousand random draws. In bfloat16 they miss the common limit,
    # but nothing may add to the error of their three roundings.
    backend, shape = taking(path, backend, shape)
    x = {n: np.full(shape.of(n), y, dtype) for n, y in (("query", query), ("value", value))}
    x["decay"] = np.float32([decay])
    limits = ATTENTION.limits(dtype, False) | ({"context": 3 * 2**-8} if dtype == BFLOAT16 else {})
    assert_close(run(backend, ATTENTION, x), ATTENTION.in_arrays(x), limits)


@pytest.mark.parametrize("term", ["q rho . G", "rho . A"])
@pytest.mark.parametrize(
    "shape",
    [
        SCANNED,
        more(SEVERAL_STEPS),
        more(SEVERAL_STEPS._replace(heads=2)),  # a GPU takes other tiles for it
        more(Shape(1, 1, 1700, 2056, 200, BFLOAT16)),
    ],
    ids=str,
)
def test_all_chunks_at_once_give_each_term_of_the_decay_gradient(backend, shape, term):
    # Only this term is left, and all of its addends are positive, so none can be lost unseen.
    x = {name: abs(y) for name, y in ATTENTION.random(np, shape).items()}
    x["decay"][...], x["value"][...] = 0.9995, 0
    x["grad_rho" if "G" in term else "grad_context"][...] = 0
    for name in "query", "rho":  # or one step's addends could stand in for another's
        slope = np.outer(*(np.linspace(0, 2, size) for size in x[name].shape[2:]))
        x[name] = (x[name] * slope).astype(x[name].dtype)
    found, exact = run(backend, ATTENTION, x, True), ATTENTION.in_arrays(x, True)
    assert_close({"decay": found["decay"]}, exact, {"decay": 1e-3})


@pytest.mark.more
@pytest.mark.parametrize(
    ("sm_count", "shape"),
    [(60, SEVERAL_STEPS), (300, Shape(20, 4, 200, 264, 8, BFLOAT16))],
    ids=["square tiles", "more SMs than slots of the decay's gradient"],
)
def test_all_chunks_at_once_on_other_cards(compiler, sm_count, shape):
    backend = on_executor(Executor(compiler, sm_count=sm_count))
    check(backend, ATTENTION, long_memory(shape), backward=True)


@pytest.mark.more
@pytest.mark.parametrize("view", [views.dense, views.padded_rows, views.transposed])
@pytest.mark.parametrize("latent", [264, 261])
def test_all_chunks_at_once_with_any_rows_of_the_gradients(backend, latent, view):
    x = ATTENTION.random(np, SCANNED._replace(latent=latent))

    def place(backend, array):
        return (view if array is x["grad_context"] else views.padded_rows)(backend, array)

    check(backend, ATTENTION, x, True, place)


@both_ways
@pytest.mark.parametrize("decay", [(0, 1), (1e-12, 0.5)], ids=str)
def test_extreme_decays(anywhere, backward, decay):
    x = ATTENTION.random(np, UNALIGNED if backward else FUSED) | {"decay": np.float32(decay)}
    results = check(anywhere, ATTENTION, x, backward)
    if backward:  # each head on its own, or the larger would hide the smaller
        np.testing.assert_allclose(
            results["decay"], ATTENTION.in_arrays(x, True)["decay"], rtol=5e-4
        )


@pytest.mark.more
@pytest.mark.parametrize("latent", [1024, 1023])
def test_float16_survives_products_past_its_range(anywhere, latent):
    x = sawtooth(np, Shape(1, 1, 40, latent, 8, FLOAT16))
    x["query"], x["value"] = 32 * x["query"], x["value"] / 1024
    assert (x["query"].astype(FLOAT32) ** 2).sum(-1).min() > 65504
    check(anywhere, ATTENTION, x)


@pytest.mark.parametrize(
    ("path", "shape", "kernels"),
    [
        ("one token", ONE_TOKEN, {"one_token", "finish"}),
        ("fused", FUSED, {"fused_chunk", "finish"}),
        ("scan", SCANNED, {"state_scan", "tiled_wgmma", "causal_mask", "weigh"}),
        ("sweep", SCANNED, {"long_sweep", "long_finish"}),
    ],
    ids=["one token", "fused", "scanned", "long sweep"],
)
def test_the_state_is_passed_over_once(executor, monkeypatch, path, shape, kernels):
    monkeypatch.setenv("DRAGONRT_ARCH", "90")
    backend, shape = taking(path, on_executor(executor), shape)
    backend.device.launched.clear()
    check(backend, ATTENTION, ATTENTION.random(np, shape))
    assert {name for name, _ in backend.device.launched} == kernels


@pytest.mark.parametrize(
    ("heads", "columns", "kernel"),
    [
        (1, 256, "state_scan"),  # half of a wave
        (2, 256, "long_sweep"),
        (3, 256, "state_scan"),  # the second wave would be less than half full
        (4, 256, "long_sweep"),
        (2, 64, "state_scan"),
        (3, 64, "long_sweep"),  # a narrow value hardly shortens the scan
    ],
)
def test_a_long_call_takes_the_sweep_where_its_waves_pay(heads, columns, kernel):
    script = catalog.script(
        Target(Arch(90), 132), BFLOAT16, 8192, columns=columns, batch=1, heads=heads
    )
    assert {config.name for config in script.configs} & {"state_scan", "long_sweep"} == {kernel}


def test_a_third_chunk_compiles_nothing(compiler, monkeypatch):
    backend = on_executor(Executor(compiler))

    def gradients(tokens):
        x = ATTENTION.random(np, PRODUCTS._replace(tokens=tokens), states=False)
        check(backend, ATTENTION, x, backward=True)

    gradients(128)
    monkeypatch.setattr(backend.device, "entry", lambda *_: pytest.fail("compiled again"))
    gradients(129)


def test_a_value_that_many_heads_share(backend):
    x = ATTENTION.random(np, UNALIGNED._replace(heads=19, value_heads=1))
    check(backend, ATTENTION, x, backward=True)


def test_a_decay_gradient_that_cancels_is_accurate_beside_its_terms(backend):
    x = ATTENTION.random(np, PRODUCTS._replace(batch=2, heads=1), states=False)
    x = {name: np.repeat(y[:1], 2, axis=0) if y.ndim > 1 else y for name, y in x.items()}
    # The two rows' shares cancel, though each is rounded in its own way.
    x["value"][1] = (1.5 * x["value"][1].astype(FLOAT32)).astype(BFLOAT16)
    x["grad_context"][1] = (x["grad_context"][1].astype(FLOAT32) / -1.5).astype(BFLOAT16)
    error = run(backend, ATTENTION, x, True)["decay"] - ATTENTION.in_arrays(x, True)["decay"]
    one_row = {name: y[:1] for name, y in x.items()}
    share = ATTENTION.in_arrays(one_row, True)["decay"]
    assert abs(error) <= ATTENTION.limits(BFLOAT16, True)["decay"] * abs(share)


def check_cancellation(backend, shape):
    x = {name: np.zeros_like(y) for name, y in ATTENTION.random(np, shape).items()}
    x["query"][..., :2], x["value"][...], x["rho"][:, :, 0], x["rho"][:, :, 1] = 1, -2048, 4096, 2
    assert (run(backend, ATTENTION, without(x, "decay"))["context"][:, :, 1] == 2).all()


@pytest.mark.parametrize("dtype", [BFLOAT16, more(FLOAT16)], ids=str)
def test_the_state_and_the_chunk_cancel_in_float32(anywhere, dtype):
    check_cancellation(anywhere, Shape(1, 1, 2, 7, 8, dtype))


@pytest.mark.parametrize("path", ["scan", "sweep"])
def test_they_cancel_in_long_calls_too(backend, path):
    check_cancellation(*taking(path, backend, SCANNED))


@both_ways
@pytest.mark.parametrize("states", [True, False], ids=["states", "no states"])
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_new_lengths_need_no_new_kernel(arch, dtype, backward, states):
    first, *later = (
        catalog.script(Target(Arch(arch), 132), dtype, t, backward, states=states)
        for t in (1024, 1025, 1100, 512)
    )
    assert all(set(script.configs) <= set(first.configs) for script in later)


@both_ways
def test_a_short_last_chunk_of_a_long_call_needs_no_new_kernel(backward):
    first, *later = (
        catalog.script(Target(Arch(90), 132), BFLOAT16, t, backward, batch=1, heads=1)
        for t in (2048, 2049, 2500)
    )
    assert "state_scan" in {config.name for config in first.configs}
    assert all(set(script.configs) <= set(first.configs) for script in later)


@pytest.mark.more
@pytest.mark.older_architectures
@both_ways
@pytest.mark.parametrize("view", [views.dense, views.transposed])
def test_a_last_chunk_of_one_token(backend, backward, view):
    x = ATTENTION.random(np, Shape(8, 1, 65, 72, 40, BFLOAT16))
    check(backend, ATTENTION, x, backward, view, **({} if backward else {"return_state": False}))
