"""`DeltaLayer`, forward and backward: against float64, and what it promises of bits."""

from itertools import pairwise

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn_layer import (
    Geometry,
    LayerInputs,
    gradient_errors,
    gradient_limit,
    output_limit,
)
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import assert_close

SMALL, ODD = Geometry(1, 2), Geometry(1, 2, 45, 68, 3)
BY_TOKEN = "x", "a", "b", "z", "grad_output"
BY_SEQUENCE = "history", "initial_state", "grad_history", "grad_state"


def inputs(batch, tokens, dtype=BFLOAT16, geometry=SMALL, sequences=None):
    return LayerInputs.random(np, geometry, batch, tokens, dtype, sequences)


def run(backend, method, x, view=views.dense, **options):
    if isinstance(options.get("cu_seqlens"), np.ndarray):
        options["cu_seqlens"] = backend.array(options["cu_seqlens"])
    moved = x.moved(lambda y: (view if y.ndim > 1 else views.dense)(backend, y))
    results = getattr(moved, method)(**options)
    return results._make(y if y is None else backend.numpy(y) for y in results)


def check(backend, x, view=views.dense, precision="highest", algorithm="auto", **options):
    """Both passes. Returns the results and the gradients."""
    dtype, kernels = x.x.dtype, {"precision": precision, "algorithm": algorithm}
    results = run(backend, "forward", x, view, **options, **kernels)
    assert [y.dtype for y in results] == [dtype, dtype, FLOAT32]
    assert_close(results, x.expected(**options), output_limit(dtype, precision))
    found = run(backend, "backward", x, view, **options, **kernels)
    for gradient, y in zip(found, x, strict=False):
        assert (
            gradient is None
            if y is None
            else (gradient.shape, gradient.dtype) == (y.shape, y.dtype)
        )
    for name, error in gradient_errors(found, x.expected_terms(**options)).items():
        assert error <= gradient_limit(name, dtype, precision), name
    return results, found


def part(x, rows, tokens, sequences):
    changes = {name: getattr(x, name)[rows, tokens] for name in BY_TOKEN}
    return x._replace(**changes, **{name: getattr(x, name)[sequences] for name in BY_SEQUENCE})


@pytest.mark.older_architectures
@pytest.mark.parametrize("tokens", [0, 1, 2, 70])
def test_both_passes(anywhere, tokens):
    check(anywhere, inputs(2, tokens))


def test_an_empty_batch_has_weight_gradients_of_zero(anywhere):
    _, found = check(anywhere, inputs(0, 5))
    assert not any(y.any() for y in found)


def test_without_bias_or_states(anywhere):
    x = inputs(1, 150).as_in_training()
    results, _ = check(anywhere, x)
    output, *states = run(anywhere, "forward", x, return_state=False)
    assert states == [None, None]
    assert_same_bits([output], [results.output])


@pytest.mark.parametrize(
    "options",
    [
        {"beta_scale": 2.0, "eps": 1e-2},
        {"lower_bound": -5.0},
        {"lower_bound": 0.0, "beta_scale": 0.5},
        more({"gate": "sigmoid", "eps": 0.0}),
        more({"algorithm": "token_fast"}),
    ],
    ids=str,
)
def test_options(anywhere, options):
    check(anywhere, inputs(1, 67), **options)


def test_cyclic_heads(anywhere):
    check(anywhere, inputs(1, 20, geometry=Geometry(2, 4)), head_map="cyclic")


@pytest.mark.parametrize(
    ("dtype", "geometry", "precision"),
    [
        (FLOAT32, ODD, "highest"),
        more(FLOAT32, SMALL, "highest"),
        more(FLOAT32, SMALL, "fast"),
        more(FLOAT16, SMALL, "highest"),
        more(BFLOAT16, Geometry(3, 3, 96, 192), "highest"),
        more(FLOAT16, Geometry(1, 1, 256, 256, 2), "highest"),
        more(FLOAT32, Geometry(2, 6, 16, 8, 16), "highest"),
        more(FLOAT32, Geometry(1, 1, 2, 3, 1), "highest"),
    ],
    ids=str,
)
def test_other_types_and_sizes(anywhere, dtype, geometry, precision):
    x = inputs(1, 80, dtype, geometry, sequences=3)
    check(anywhere, x, precision=precision, cu_seqlens=[0, 2, 9, 80])


@pytest.mark.more
def test_each_other_array_may_have_its_own_type(anywhere):
    x = inputs(2, 20)
    types = dict.fromkeys(("a", "conv_weight", "gamma", "history", "grad_history"), FLOAT32)
    types |= {"b": FLOAT16, "conv_bias": FLOAT16, "a_log": BFLOAT16, "dt_bias": FLOAT16}
    check(anywhere, x._replace(**{name: getattr(x, name).astype(y) for name, y in types.items()}))


@pytest.mark.more
@pytest.mark.parametrize("view", [views.transposed, views.from_element_one, views.padded_rows])
def test_views_have_the_bits_of_copies(backend, view):
    x = inputs(2, 40)
    for method in ("forward", "backward"):
        assert_same_bits(run(backend, method, x, view)[:4], run(backend, method, x)[:4])
    check(backend, x, view)


@pytest.mark.parametrize("view", [views.padded_rows, more(views.every_second)])
def test_out(anywhere, view):
    x = inputs(2, 20)
    out = view(anywhere, np.zeros_like(x.z))
    assert x.moved(anywhere.array).forward(out=out).output is out
    assert_same_bits([anywhere.numpy(out)], run(anywhere, "forward", x)[:1])


def test_it_follows_its_weights(anywhere):
    x = inputs(1, 5)
    moved = x.moved(anywhere.array)
    layer = dragonrt.DeltaLayer(moved.conv_weight, *moved[6:9], key_heads=1)
    before = anywhere.numpy(layer.forward(*moved[:4]).output)
    moved.gamma[...] = anywhere.array(-x.gamma)
    assert_same_bits([anywhere.numpy(layer.forward(*moved[:4]).output)], [-before])


@pytest.mark.older_architectures
def test_packed_sequences_have_the_bits_that_they_have_alone(backend):
    offsets = [0, 0, 1, 3, 3, 23, 100]
    x = inputs(1, 100, sequences=6)
    results, found = check(backend, x, cu_seqlens=offsets)
    for n, (start, end) in enumerate(pairwise(offsets)):
        tokens, own = np.s_[:, start:end], np.s_[n : n + 1]
        alone = part(x, *tokens, own)
        together = results.output[tokens], results.history[own], results.state[own]
        assert_same_bits(together, run(backend, "forward", alone))
        gradients = run(backend, "backward", alone)
        together = [y[tokens] for y in found[:4]] + [y[own] for y in found[-2:]]
        assert_same_bits(together, gradients[:4] + gradients[-2:])


def test_a_sequence_has_the_same_bits_in_a_batch(backend):
    x = inputs(3, 45)
    alone = part(x, np.s_[1:2], np.s_[:], np.s_[1:2])
    for method in ("forward", "backward"):
        together = [y[1:2] for y in run(backend, method, x)[:4]]
        assert_same_bits(together, run(backend, method, alone)[:4])


def test_a_sequence_cut_at_multiples_of_64_has_the_same_bits(backend):
    x = inputs(1, 150)
    whole, outputs = run(backend, "forward", x), []
    for start, end in pairwise([0, 64, 128, 150]):
        output, history, state = run(backend, "forward", part(x, np.s_[:], np.s_[start:end], ...))
        x = x._replace(history=history, initial_state=state)
        outputs.append(output)
    assert_same_bits([np.concatenate(outputs, 1), history, state], whole)


@pytest.mark.parametrize("dtype", [BFLOAT16, more(FLOAT16), more(FLOAT32)], ids=str)
@pytest.mark.parametrize("cut", [1, 37, 64])
def test_later_tokens_and_batch_mates_change_no_bit(backend, dtype, cut):
    x = inputs(2, 90, dtype)
    changed = x.moved(np.copy)
    for y in changed[:4]:
        y[0, cut:] *= 300
        y[1] *= 300
    assert_same_bits(*([run(backend, "forward", y).output[0, :cut]] for y in (x, changed)))


@pytest.mark.parametrize("offsets", [[0, 20, 50], [7, 20, 50, 0, 0]], ids=str)
def test_tokens_outside_every_sequence_change_nothing(backend, offsets):
    x, first = inputs(1, 70, sequences=len(offsets) - 1), offsets[0]
    inside = np.maximum.accumulate(offsets) - first
    clean = check(backend, part(x, np.s_[:], np.s_[first:50], ...), cu_seqlens=inside)
    for name in BY_TOKEN:
        getattr(x, name)[:, :first] = getattr(x, name)[:, 50:] = np.nan
    for method, expected, by_token in zip(("forward", "backward"), clean, (1, 4), strict=True):
        found = run(backend, method, x, cu_seqlens=np.array(offsets))
        assert not any(y[:, :first].any() or y[:, 50:].any() for y in found[:by_token])
        assert_same_bits([y[:, first:50] for y in found[:by_token]], expected[:by_token])
        assert_close(found[by_token:], [y.astype(float) for y in expected[by_token:]], 4e-3)


def test_padding_as_documents_of_one_token_changes_no_gradient(anywhere):
    x = inputs(1, 60).as_in_training()
    x.grad_output[:, 40:] = 0
    padded = run(anywhere, "backward", x, cu_seqlens=[0, *range(40, 61)])
    real = x._replace(**{name: getattr(x, name)[:, :40] for name in BY_TOKEN})
    assert not any(y[:, 40:].any() for y in padded[:4])
    padded = padded._make([*(y[:, :40] for y in padded[:4]), *padded[4:]])
    for name, error in gradient_errors(padded, real.expected_terms()).items():
        assert error <= gradient_limit(name, BFLOAT16), name


def test_a_nan_stays_in_its_sequence(anywhere):
    x, offsets = inputs(1, 60, sequences=3), [0, 20, 41, 60]
    spoiled = x.moved(np.copy)
    for name in BY_TOKEN:
        getattr(spoiled, name)[:, 20:41] = np.nan
    others = np.r_[:20, 41:60]
    for method, by_token in (("forward", 1), ("backward", 4)):
        with np.errstate(invalid="ignore"):
            both = [run(anywhere, method, y, cu_seqlens=offsets)[:by_token] for y in (x, spoiled)]
        assert_same_bits(*([y[:, others] for y in results] for results in both))


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_saturated_gates(anywhere, lower_bound):
    x = inputs(1, 70, FLOAT32, ODD)
    x.a[0, 5::7], x.a[0, 3::7], x.b[0, ::5], x.b[0, 1::5] = 3e4, -3e4, 200, -200
    x.z[0, ::9, :, ::2], x.x[0, 30, ::3] = -300, -300
    check(anywhere, x, lower_bound=lower_bound)


@pytest.mark.parametrize("logit", [8, 79, 1e4, np.inf])
def test_resets_leave_no_rounding_error_in_the_gradient_of_a_log(anywhere, logit):
    x = inputs(1, 140)
    x.a[0, 5::20], x.a_log[:] = logit, 0
    found, terms = run(anywhere, "backward", x), x.expected_terms()
    assert gradient_errors(found, terms)["a_log"] <= gradient_limit("a_log", BFLOAT16)


def test_left_padding_of_zeros_changes_no_real_token(anywhere):
    """Models zero the padding before their projections, which have no bias."""
    real = inputs(1, 40).as_in_training()
    padding = {name: np.zeros_like(getattr(real, name)[:, :9]) for name in BY_TOKEN}
    x = real._replace(**{k: np.concatenate([y, getattr(real, k)], 1) for k, y in padding.items()})
    results, _ = check(anywhere, x)
    assert_close([results.output[:, 9:]], real.expected()[:1], output_limit(BFLOAT16))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"gate": "tanh"}, ValueError, "gate: expected 'sigmoid' or 'silu'"),
        ({"lower_bound": 0.5}, ValueError, "lower_bound: expected None or a number of at most 0"),
        ({"lower_bound": -np.inf}, ValueError, "lower_bound: expected a finite number"),
        ({"beta_scale": 2.5}, ValueError, "beta_scale: expected a number from 0 to 2, got 2.5"),
        ({"beta_scale": -1}, ValueError, "beta_scale: expected a number from 0 to 2"),
        ({"beta_scale": np.nan}, ValueError, "beta_scale: expected a finite number"),
        ({"eps": -1.0}, ValueError, "eps: expected a number of at least 0"),
        ({"key_heads": 0}, ValueError, "key_heads: expected an integer from 1"),
        ({"key_heads": 1.0}, TypeError, "key_heads: expected an integer"),
        ({"head_map": "shuffled"}, ValueError, "head_map: expected"),
    ],
)
def test_bad_options_are_refused_when_it_is_made(options, kind, message):
    x = inputs(1, 1)
    with pytest.raises(kind, match=message):
        dragonrt.DeltaLayer(x.conv_weight, *x[6:9], **{"key_heads": 1} | options)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("x", (3, 512), r"x: expected shape \[B,T,C\]"),
        ("x", (2, 3, 511), r"x: expected 2 \* 1 \* K \+ 2 \* 128 channels"),
        ("x", (2, 3, 256), r"x: expected 2 \* 1 \* K \+ 2 \* 128 channels"),
        ("x", (2, 3, 856), "x: expected a head size from 1 to 256, got 300"),
        ("a", (2, 3, 1), r"a: expected shape \[B,T,Hv\] = \[2, 3, 2\]"),
        ("z", (2, 3, 256), r"z: expected shape \[B,T,Hv,V\]"),
        ("z", (2, 4, 2, 128), r"z: expected shape \[B,T,Hv,V\] = \[2, 3, 2, 128\]"),
        ("conv_weight", (512, 1, 4), r"conv_weight: expected shape \[C,W\]"),
        ("conv_weight", (512, 17), "conv_weight: expected from 1 to 16 taps"),
        ("conv_bias", (256,), r"conv_bias: expected shape \[C\] = \[512\]"),
        ("a_log", (1,), r"a_log: expected shape \[Hv\]"),
        ("dt_bias", (2, 128), r"dt_bias: expected shape \[Hv\]"),
        ("gamma", (256,), r"gamma: expected shape \[V\]"),
        ("history", (2, 512, 4), r"history: expected shape \[N,C,W-1\] = \[2, 512, 3\]"),
        ("initial_state", (1, 2, 128, 128), r"initial_state: expected shape \[N,Hv,K,V\]"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(anywhere, name, shape, message):
    x = inputs(2, 3)
    out = anywhere.array(np.ones_like(x.z))
    x = x._replace(**{name: np.zeros(shape, getattr(x, name).dtype)}).moved(anywhere.array)
    with pytest.raises(ValueError, match=message):
        x.forward(out=out)
    with pytest.raises(ValueError, match=message):
        x.backward()
    assert (anywhere.numpy(out) == 1).all()


def test_other_bad_input(anywhere):
    x = inputs(2, 3).moved(anywhere.array)
    with pytest.raises(TypeError, match="z: expected bfloat16, got float32"):
        x._replace(z=x.z.astype(FLOAT32)).forward()
    with pytest.raises(TypeError, match="initial_state: expected float32"):
        x._replace(initial_state=x.initial_state.astype(FLOAT16)).forward()
    with pytest.raises(
        ValueError, match="key_heads: expected value heads that are a positive multiple"
    ):
        x._replace(key_heads=3).forward()
    with pytest.raises(ValueError, match="x: expected B = 1 with cu_seqlens"):
        x.forward(cu_seqlens=[0, 1, 3])
    with pytest.raises(ValueError, match="out: expected memory of its own, got that of z"):
        x.forward(out=x.z)
    with pytest.raises(ValueError, match=r"grad_history: expected shape \[N,C,W-1\]"):
        x._replace(grad_history=x.grad_history[:1]).backward()
