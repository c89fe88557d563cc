"""Inputs and results in range, where an operand of the tensor cores would be outside float16's."""

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import DeltaRuleInputs, Generator
from dragonrt.inputs.gdn_backward import BackwardInputs, gradient_limits
from dragonrt.reference import gdn as reference
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32
from tests.comparisons import assert_same_bits
from tests.ops.gdn import backward_cases, cases

HALF = cases.Variant("chunk_mma", FLOAT16)
forwards = cases.variants(main=[HALF], more=[HALF._replace(arch="80")])
HALF_BACKWARD = backward_cases.Variant(FLOAT16)
backwards = cases.variants(main=[HALF_BACKWARD], more=[HALF_BACKWARD._replace(arch="80")])
MIXED = None  # every row has a size of its own, from 1e-2 to 1e3


def normal_inputs(
    dtype, q=1, k=1, v=1, grad=1, state=0, grad_state=0, tokens=192, heads=1, size=128
):
    """Each array is normal, times its argument."""
    random = np.random.default_rng(0)

    def rows(factor, heads):
        factor = 10 ** random.uniform(-2, 3, (1, tokens, heads, 1)) if factor is MIXED else factor
        return (factor * random.standard_normal((1, tokens, heads, size))).astype(dtype)

    beta = random.random((1, tokens, heads), FLOAT32)
    states = [
        x * random.standard_normal((1, heads, size, size), FLOAT32) for x in (state, grad_state)
    ]
    arrays = rows(q, 1), rows(k, 1), rows(v, heads), -0.01 * beta, beta, rows(grad, heads)
    return BackwardInputs(*arrays, *states)


def of_forward(x):
    return DeltaRuleInputs(*x[:5], x.initial_state)


def assert_close(results, exact, limits):
    """Within the limit, plus what rounding the true result to its type costs."""
    for (name, limit), result, true in zip(limits.items(), results, exact, strict=True):
        rounding = errors(true.astype(result.dtype), true).relative_l2
        assert rounding < 1.01, f"the true {name} is out of range"
        assert errors(result, true).relative_l2 <= limit + rounding, name


def check_forward(backend, variant, x, **options):
    results = variant.run(backend, of_forward(x), **options)
    limits = dict.fromkeys(("output", "state"), variant.limit)
    assert_close(results, cases.expected(of_forward(x), **options), limits)
    return results


def check_backward(backend, variant, x, **options):
    exact = backward_cases.expected(x, **options)
    assert_close(variant.run(backend, x, **options), exact, gradient_limits(FLOAT16))


@forwards
@pytest.mark.parametrize("v", [1e-3, 1e3])
@pytest.mark.parametrize(("q", "k"), [(1e3, 1e-2), (1e-2, 1e3), (MIXED, MIXED)])
def test_forward_at_any_size(backend, variant, q, k, v):
    check_forward(backend, variant, normal_inputs(variant.dtype, q, k, v), normalize_qk=True)


@forwards
@pytest.mark.parametrize("entry", [70_000, 1e6])
def test_a_large_entry_of_the_state_is_read_and_kept(backend, variant, entry):
    x = normal_inputs(variant.dtype, v=0, tokens=70)
    x.q[...], x.k[...], x.g[...], x.beta[...], x.initial_state[0, 0, 3, 5] = 1, 1, 0, 0, entry
    output, state = check_forward(backend, variant, x, normalize_qk=True)
    assert output[0, :, 0, 5] == pytest.approx(entry / 128, rel=2e-3)
    assert (state == x.initial_state).all()


@forwards
@pytest.mark.parametrize("state", [1e-7, 2e5])
def test_a_state_of_any_size_is_rewritten(backend, variant, state):
    x = normal_inputs(variant.dtype, v=0.01, state=state)
    check_forward(backend, variant, x, normalize_qk=True, scale=0.05)


@forwards
def test_small_values_keep_their_digits_once_a_large_state_is_forgotten(backend, variant):
    x = normal_inputs(variant.dtype, v=1e-3, state=1e6)
    x.g[:, 0] = -np.inf
    check_forward(backend, variant, x, normalize_qk=True)


@forwards
def test_values_near_the_largest_float16(backend, variant):
    """One key, whose value changes sign: the error is twice the value."""
    x = normal_inputs(variant.dtype, tokens=70)
    x.k[...], x.beta[...], x.v[:, ::2], x.v[:, 1::2] = x.k[:, :1], 1, 6e4, -6e4
    output = variant.run(backend, of_forward(x._replace(q=x.k)), normalize_qk=True).output
    assert errors(output, x.v.astype(float) / 128**0.5).relative_l2 <= 3e-2


@forwards
def test_a_nearly_zero_key_beside_a_large_value(backend, variant):
    x = normal_inputs(variant.dtype, v=300)
    x.k[:, 7], x.k[:, 100] = 1e-4 * x.k[:, 7], 0
    check_forward(backend, variant, x, normalize_qk=True)


@forwards
@pytest.mark.parametrize(("q", "k", "v"), [(1e3, 1e-3, 1e-3), (1e-2, 1e-2, 1e3), (30, 30, 1e-3)])
def test_forward_without_norms(backend, variant, q, k, v):
    x = normal_inputs(variant.dtype, q, k, v)
    check_forward(backend, variant, x._replace(beta=x.beta / max(1, 128 * k**2)))


@forwards
def test_keys_so_long_that_the_state_grows(backend, variant):
    x = normal_inputs(variant.dtype, q=0.01, v=0.01, tokens=10)
    check_forward(backend, variant, x)


@forwards
@pytest.mark.parametrize("normalize", [False, True])
def test_the_size_of_later_tokens_changes_no_bit(backend, variant, normalize):
    """The small outputs are partly subnormal, where a scale would show."""
    x = normal_inputs(variant.dtype, q=0.1, k=0.05, v=1e-4, state=1e-5, tokens=128)
    before = variant.run(backend, of_forward(x), normalize_qk=normalize).output
    for array, factor in (x.q, 1e3), (x.k, 1e3 if normalize else 1.5), (x.v, 1e4), (x.v, 1e3):
        array[:, 90:] *= factor
    after = variant.run(backend, of_forward(x), normalize_qk=normalize).output
    assert_same_bits([before[:, :90]], [after[:, :90]])


@forwards
@pytest.mark.parametrize(("v", "state", "size"), [(1, 2e7, 128), (1e-4, 0, 128), (1, 2e7, 72)])
def test_the_layers_output_has_any_size_before_its_norm(backend, variant, v, state, size):
    """A reset in the middle changes that size."""
    x = Generator(np, 0, 1, 2, size, size).recurrence(200, FLOAT16)
    x.h[:, 2 * size :] *= v
    x.state[...] *= state
    x.g[128] = -np.inf
    exact = reference.gdn_recurrence(*x, form=reference.token_loop)
    arrays = list(map(backend.array, x))
    y = dragonrt.gdn_recurrence(*arrays, **variant.options(backend)).y
    cases.assert_close(map(backend.numpy, (y, arrays[0])), exact, variant.limit)


@backwards
@pytest.mark.parametrize(
    ("q", "k", "v", "grad"),
    [
        (4, 4, 0.1, 0.01),
        (16, 16, 0.1, 0.01),
        (1e3, 1e3, 1e-3, 1e-3),
        (1e3, 1e3, 1e3, 1e3),
        (1e-2, 1e-2, 1e-3, 1e-3),
        (1e-2, 1e3, 1e3, 1e-3),
        (1e3, 1e-2, 1e-3, 1e3),
        (MIXED, MIXED, 1, 1),
    ],
)
def test_backward_at_any_size(backend, variant, q, k, v, grad):
    check_backward(backend, variant, normal_inputs(FLOAT16, q, k, v, grad), normalize_qk=True)


@backwards
def test_backward_of_a_zero_key_beside_a_large_value(backend, variant):
    x = normal_inputs(FLOAT16, v=0.1, grad=0.01)
    x.k[:, 70], x.v[:, 70] = 0, 300
    check_backward(backend, variant, x, normalize_qk=True)


@cases.variants(main=[], more=[HALF_BACKWARD, HALF_BACKWARD._replace(arch="61")])
@pytest.mark.parametrize("size", [20, 45])
def test_subnormal_gradients_are_rounded_once(backend, variant, size):
    x = normal_inputs(FLOAT16, v=0.01, grad=1e-3, q=10, k=10, tokens=70, size=size)
    check_backward(backend, variant, x, normalize_qk=True)


@backwards
@pytest.mark.parametrize(
    "sizes",
    [
        {"state": 1e6, "grad": 1e-2},
        {"grad_state": 1e5, "v": 1e-2, "grad": 1e-2},
        {"grad_state": 1e-8, "v": 1e3, "grad": 0},
    ],
    ids=str,
)
def test_backward_with_states_of_any_size(backend, variant, sizes):
    x = normal_inputs(FLOAT16, **sizes)
    check_backward(backend, variant, x._replace(beta=x.beta / 10), normalize_qk=True)


@backwards
def test_backward_of_heads_and_columns_that_differ_in_size(backend, variant):
    x = normal_inputs(FLOAT16, heads=3, tokens=150)
    x.v[...] *= np.array([[0.1], [10], [1]]) * np.logspace(-2, 1, 128)
    x.grad_output[...] *= np.logspace(1, -2, 128) * np.logspace(-1, 1, 150)[:, None, None]
    check_backward(backend, variant, x, normalize_qk=True)


@backwards
@pytest.mark.parametrize(
    ("q", "k", "v", "grad"),
    [(1e-3, 1e-3, 1e3, 1e-3), (1e3, 1e-2, 1e-3, 1e-3), (1e3, 30, 1, 1e-2), (1e-2, 1e-2, 1e2, 1e3)],
)
def test_backward_without_norms(backend, variant, q, k, v, grad):
    x = normal_inputs(FLOAT16, q, k, v, grad)
    check_backward(backend, variant, x._replace(beta=x.beta / max(1, 128 * k**2)))
