"""What holds for recurrent attention and RWKV-8 alike."""

from itertools import pairwise

import numpy as np
import pytest

from dragonrt.inputs.dragon import ATTENTION, RWKV8, Shape
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more
from tests.ops.dragon.cases import assert_close, both, both_ways, check, run, tokens_of

SHAPE = Shape(2, 2, 70, 72, 40)


@both
@both_ways
@pytest.mark.parametrize("empty", ["batch", "tokens"])
def test_nothing_to_do_passes_the_states_through(anywhere, recurrence, backward, empty):
    x = recurrence.random(np, SHAPE._replace(**{empty: 0}))
    results = check(anywhere, recurrence, x, backward)
    sources = [x[f"grad_{name}" if backward else name] for name in recurrence.states]
    assert_same_bits([results[name] for name in recurrence.states], sources)


@both
@both_ways
@pytest.mark.parametrize("tokens", [63, 64, 65])
def test_ragged_lengths(backend, recurrence, backward, tokens):
    x = recurrence.random(np, SHAPE._replace(batch=1, tokens=tokens))
    check(backend, recurrence, x, backward)


@both
@pytest.mark.parametrize("cuts", [(0, 1, 2, 70), (0, 63, 64, 64, 70)], ids=str)
def test_a_state_carried_in_place_across_any_cuts(anywhere, recurrence, cuts):
    x = recurrence.random(np, SHAPE)
    states = {name: anywhere.array(x[name]) for name in recurrence.states}
    context, decay = (
        anywhere.array(np.full(SHAPE.of("context"), np.nan, FLOAT32)),
        anywhere.array(x["decay"]),
    )
    for start, end in pairwise(cuts):
        query, value = (anywhere.array(x[name])[:, :, start:end] for name in ("query", "value"))
        targets = {f"{name}_out": state for name, state in states.items()}
        result = recurrence.forward(
            query, value, decay=decay, out=context[:, :, start:end], **states, **targets
        )
        assert result.rho is states["rho"]
    results = {name: anywhere.numpy(y) for name, y in {"context": context, **states}.items()}
    assert_close(results, recurrence.in_arrays(x), recurrence.limits(FLOAT32, False))


@pytest.mark.more
@both
@both_ways
@pytest.mark.parametrize(
    "view",
    [
        views.transposed,
        views.every_second,
        views.from_element_one,
        views.reversed_second_axis,
        views.reversed_last_axis,
        views.padded_rows,
    ],
)
def test_views(backend, recurrence, backward, view):
    check(backend, recurrence, recurrence.random(np, SHAPE._replace(batch=1)), backward, view)


@pytest.mark.more
@both
@both_ways
def test_a_state_shared_by_the_batch_and_the_gradient_of_a_sum(backend, recurrence, backward):
    x = recurrence.random(np, SHAPE)
    x["rho"], x["grad_context"] = x["rho"][:1], np.ones((1, 1, 1, 1), FLOAT32)
    arrays = {name: backend.array(y) for name, y in x.items()}
    same_class = {} if backend.is_gpu else {"subok": True}
    for name in ("rho", "grad_context"):
        x[name] = np.broadcast_to(x[name], SHAPE.of(name))
        arrays[name] = np.broadcast_to(arrays[name], SHAPE.of(name), **same_class)
    results = {name: backend.numpy(y) for name, y in recurrence.call(arrays, backward).items()}
    assert_close(results, recurrence.in_arrays(x, backward), recurrence.limits(FLOAT32, backward))


@both
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("view", [more(views.transposed), views.padded_rows])
def test_outputs_that_are_views(backend, recurrence, tokens, view):
    x = recurrence.random(np, SHAPE._replace(tokens=tokens))
    expected = recurrence.in_arrays(x)
    targets = {
        name: view(backend, np.full(y.shape, np.nan, FLOAT32)) for name, y in expected.items()
    }
    keywords = {"out" if name == "context" else f"{name}_out": y for name, y in targets.items()}
    run(backend, recurrence, x, **keywords)
    results = {name: backend.numpy(y) for name, y in targets.items()}
    assert_close(results, expected, recurrence.limits(FLOAT32, False))


@both
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_decay_of_another_type(anywhere, recurrence, dtype):
    x = recurrence.random(np, SHAPE._replace(tokens=8))
    x["decay"] = x["decay"].astype(dtype)
    check(anywhere, recurrence, x)
    gradient = run(anywhere, recurrence, x, backward=True)["decay"]
    assert gradient.dtype == dtype
    assert_close({"decay": gradient}, recurrence.in_arrays(x, True), {"decay": 4e-3})


@both
@both_ways
def test_a_nan_stays_in_its_batch_row_and_bits_repeat(backend, recurrence, backward):
    x = recurrence.random(np, SHAPE)
    clean = run(backend, recurrence, x, backward)
    x["query"][0, :, -1] = x["value"][0, :, -1] = np.nan
    spoiled = run(backend, recurrence, x, backward)
    names = [name for name in clean if name != "decay"]
    assert_same_bits([spoiled[name][1] for name in names], [clean[name][1] for name in names])
    assert np.isnan(spoiled["query" if backward else "rho"][0]).any()


@both
def test_float64_on_the_host(recurrence):
    x = {name: y.astype(np.float64) for name, y in recurrence.random(np, SHAPE).items()}
    for backward in (False, True):
        results = recurrence.call(x, backward)
        assert {y.dtype.name for y in results.values()} == {"float64"}
        assert_close(results, recurrence.in_arrays(x, backward), dict.fromkeys(results, 1e-14))


BAD = {
    "value heads": (
        "value",
        (2, 3, 4, 40),
        FLOAT32,
        ValueError,
        r"value: .*\[B,1 or H,T,E\].*got \[2, 3, 4, 40\]",
    ),
    "value tokens": ("value", (2, 1, 5, 40), FLOAT32, ValueError, "value: expected shape"),
    "value type": (
        "value",
        (2, 1, 4, 40),
        FLOAT16,
        TypeError,
        "value: expected float32, got float16",
    ),
    "query rank": ("query", (2, 4, 72), FLOAT32, ValueError, r"query: expected shape \[B,H,T,L\]"),
    "query type": ("query", (2, 2, 4, 72), np.int32, TypeError, "query: expected float32"),
    "no channels": (
        "query",
        (2, 2, 4, 0),
        FLOAT32,
        ValueError,
        "query: expected H, L and E from 1",
    ),
    "state shape": ("rho", (2, 2, 40, 72), FLOAT32, ValueError, r"rho: .*\[2, 2, 72, 40\], got"),
    "state type": ("rho", (2, 2, 72, 40), FLOAT16, TypeError, "rho: expected float32"),
    "decay shape": ("decay", (3,), FLOAT32, ValueError, r"decay: expected shape \[H.*got \[3\]"),
}


@both
@both_ways
@pytest.mark.parametrize("fault", BAD)
def test_bad_input(anywhere, recurrence, backward, fault):
    name, shape, dtype, kind, message = BAD[fault]
    x = recurrence.random(np, SHAPE._replace(tokens=4)) | {name: np.zeros(shape, dtype)}
    with pytest.raises(kind, match=message):
        run(anywhere, recurrence, x, backward)


@both
def test_bad_options_leave_the_state_alone(anywhere, recurrence):
    host = recurrence.random(np, SHAPE._replace(tokens=4, latent=40, value_heads=2))
    x = {name: anywhere.array(y) for name, y in host.items()}
    for options, message in (
        ({"precision": "low"}, "precision: expected 'highest' or 'fast'"),
        ({"return_state": False}, "rho_out: expected None with return_state=False"),
        ({"out": x["value"]}, "out: expected memory of its own, got that of value"),
        ({"out": x["grad_context"][:, :, :3]}, "out: expected shape"),
        ({"rho_out": x["rho"].swapaxes(2, 3)}, "rho_out: .*rho, with other strides"),
    ):
        with pytest.raises(ValueError, match=message):
            recurrence.call(x, **{"rho_out": x["rho"], **options})
    with pytest.raises(ValueError, match="grad_context: expected shape"):
        recurrence.call(x | {"grad_context": x["grad_context"][:, :1]}, backward=True)
    assert_same_bits([anywhere.numpy(x["rho"])], [host["rho"]])


def test_a_norm_of_another_shape(anywhere):
    x = RWKV8.random(np, SHAPE) | {"rho_norm": np.zeros((2, 72), FLOAT32)}
    with pytest.raises(ValueError, match=r"rho_norm: expected shape \[B,H,L\]"):
        run(anywhere, RWKV8, x)


def test_host_and_device_arrays_do_not_mix(backend):
    x = tokens_of(ATTENTION.random(np, SHAPE), slice(4))
    with pytest.raises(TypeError, match="value: expected an array on"):
        ATTENTION.forward(backend.array(x["query"]), x["value"])


@both
@both_ways
@pytest.mark.more
@pytest.mark.parametrize(("query", "value"), [(100, 1e-3), (1e-3, 1e3)])
def test_float16_intermediates_have_the_range_of_float32(
    backend, recurrence, backward, query, value
):
    """The queries' products with each other are outside float16's range, and the results inside."""
    x = recurrence.random(np, Shape(1, 2, 70, 72, 40, FLOAT16))
    x["query"] *= query
    x["value"] *= value
    x["grad_context"] *= 0.1
    check(backend, recurrence, x, backward)
