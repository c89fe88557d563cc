"""Legal inputs on which implementations of the delta rule's backward pass are known to fail."""

import numpy as np
import pytest

from dragonrt.inputs.gdn_backward import gradient_limits
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import FLOAT32
from tests.comparisons import assert_same_bits
from tests.ops.gdn.backward_cases import (
    FAST,
    HIGHEST,
    KDA,
    KDA_HIGHEST,
    MMA_SYNC,
    NATIVE,
    OLD_CARD,
    expected,
    tokens_of,
    variants,
)
from tests.ops.gdn.cases import UNTIDY_OFFSETS, tidied, unit_rows
from tests.ops.gdn.test_hard_inputs import surround


def without_decay(x):
    return x._replace(g=np.zeros_like(x.g))


def random_beta(x, low, high):
    return x._replace(
        beta=np.random.default_rng(2).uniform(low, high, x.beta.shape).astype(FLOAT32)
    )


def all_finite(gradients):
    return all(np.isfinite(gradient).all() for gradient in gradients)


@variants()
@pytest.mark.parametrize("betas", [(0.9, 1), (1.98, 2)], ids=str)
def test_repeated_key(anywhere, variant, betas):
    x = variant.inputs(anywhere, anywhere.size(256, 2048))
    k = np.repeat(x.k[:, :1], x.k.shape[1], axis=1)
    assert all_finite(
        variant.run(anywhere, random_beta(without_decay(x), *betas)._replace(q=k, k=k))
    )


@variants()
def test_correlated_keys(anywhere, variant):
    x = variant.inputs(anywhere, anywhere.size(200, 2048))
    q, k = unit_rows(np.random.default_rng(3).random((2, *x.k.shape)), variant.dtype)
    variant.check(anywhere, without_decay(x)._replace(q=q, k=k), slack=4)


@variants()
def test_beta_above_one_without_decay(anywhere, variant):
    x = variant.inputs(anywhere, anywhere.size(200, 2048))
    variant.check(anywhere, random_beta(without_decay(x), 1.9, 2), slack=4)


@variants()
@pytest.mark.parametrize("tokens", [np.s_[::3], np.s_[:]], ids=["some", "all"])
def test_beta_of_zero_still_has_a_gradient(anywhere, variant, tokens):
    x = variant.inputs(anywhere, 70)
    x.beta[:, tokens] = 0
    assert variant.check(anywhere, x).beta.all()


@variants()
@pytest.mark.parametrize("gate", [-20, np.log(1e-12), -np.inf])
def test_strong_decay(anywhere, variant, gate):
    """Two gradients vanish, and are measured against their size without decay."""
    x = variant.inputs(anywhere, 130)
    x.g[...] = gate
    exact, gradients = expected(x), variant.run(anywhere, x)
    sizes = expected(without_decay(x))._asdict()
    for name in "g", "initial_state":
        shifted = getattr(gradients, name) - getattr(exact, name) + sizes[name]
        gradients, exact = (
            gradients._replace(**{name: shifted}),
            exact._replace(**{name: sizes[name]}),
        )
    variant.assert_close(gradients, exact)


@variants(main=[MMA_SYNC, HIGHEST, OLD_CARD, KDA], more=[KDA_HIGHEST])
def test_under_strong_decay_the_gates_gradient_keeps_its_own_digits(anywhere, variant):
    x = variant.inputs(anywhere, 130)
    variant.check(anywhere, x._replace(g=x.g - 20))


@variants()
@pytest.mark.parametrize("gate", [0, -1e-5])
def test_no_decay(anywhere, variant, gate):
    x = variant.inputs(anywhere, anywhere.size(200, 8192))
    variant.check(anywhere, x._replace(g=np.full_like(x.g, gate)))


@variants()
@pytest.mark.parametrize("reset", [-20, -1e4, -1e8, -np.inf])
def test_tokens_after_a_reset_keep_their_accuracy(anywhere, variant, reset):
    x = variant.inputs(anywhere, 192)
    x.g[...] = -0.01
    x.g[:, [3, 64, 127, *range(130, 160)]] = reset
    after = (tokens_of(a, slice(160, None)) for a in (variant.check(anywhere, x), expected(x)))
    variant.assert_close(*after)


@variants(main=[NATIVE, MMA_SYNC, HIGHEST], more=[FAST, KDA])
@pytest.mark.parametrize("factor", [2.0**40, 2.0**-40])
def test_all_but_float16_keep_float32s_range(backend, variant, factor):
    x = variant.inputs(backend, 70)
    for names in ("v", "initial_state"), ("grad_output", "grad_state"):
        scaled = {name: (a := getattr(x, name)) * a.dtype.type(factor) for name in names}
        variant.check(backend, x._replace(**scaled))


@variants()
def test_rows_of_zeros_with_normalize_qk(anywhere, variant):
    x = variant.inputs(anywhere, 20)
    x.q[:, 3], x.k[:, 5:7] = 0, 0
    variant.check(anywhere, x, normalize_qk=True)


@variants()
def test_cancellation_happens_in_float32(anywhere, variant):
    """The state reads back as 4098 where v is 4096, and beta's gradient is their difference."""
    x = variant.inputs(anywhere, 1)
    x = x._make(map(np.zeros_like, x))
    x.initial_state[0, 0, :2, 0], x.v[..., 0], x.beta[...] = (4096, 2), 4096, 0.5
    x.k[..., :3], x.q[..., 2], x.grad_output[..., 0] = 1, 1, 1
    assert variant.run(anywhere, x, scale=1.0).beta.item() == -2


@pytest.mark.gpu
@variants()
@pytest.mark.parametrize("tokens", [1, 65, 301])
def test_nothing_around_the_arrays_is_used(gpu, variant, tokens):
    """The executor sees a stray load; here NaN on both sides shows it."""
    x = variant.inputs(gpu, tokens)
    inside = [gpu.array(surround(a, np.nan))[:, 64 : 64 + tokens] for a in x[:6]]
    assert_same_bits(variant.run(gpu, x._make((*inside, *x[6:]))), variant.run(gpu, x))


@variants()
@pytest.mark.parametrize(
    ("kind", "offsets"),
    [(list, [0, 0, 5, 5, 70]), (np.int32, [0, 64, 193, 194]), (np.int64, [0, 0])],
    ids=str,
)
def test_packed_sequences_with_empty_ones_and_a_tail(anywhere, variant, kind, offsets):
    x = variant.inputs(anywhere, offsets[-1] + 10, sequences=len(offsets) - 1)
    for array in x[:6]:
        array[:, offsets[-1] :] = np.nan
    given = offsets if kind is list else anywhere.array(np.repeat(offsets, 2).astype(kind))[::2]
    gradients = variant.run(anywhere, x, cu_seqlens=given)
    variant.assert_close(gradients, expected(x, cu_seqlens=offsets))
    empty = np.diff(offsets) == 0
    assert_same_bits([gradients.initial_state[empty]], [x.grad_state[empty]])
    assert not any(gradient[:, offsets[-1] :].any() for gradient in gradients[:5])


@variants(more=[])
def test_no_packed_sequence_at_all(anywhere, variant):
    gradients = variant.run(anywhere, variant.inputs(anywhere, 5, sequences=0), cu_seqlens=[0])
    assert not any(gradient.any() for gradient in gradients)


@variants()
def test_nan_stays_in_its_own_sequence(anywhere, variant):
    offsets = [0, 5, 70, 100]
    x = variant.inputs(anywhere, 100, sequences=3)
    clean = variant.run(anywhere, x, cu_seqlens=offsets)
    for array in tokens_of(x, slice(5, 70), 1):
        array[...] = np.nan
    spoilt = variant.run(anywhere, x, cu_seqlens=offsets)
    assert_same_bits(*(tokens_of(a, np.r_[0:5, 70:100], [0, 2]) for a in (spoilt, clean)))
    assert all(np.isnan(a).all() for a in tokens_of(spoilt, slice(5, 70), 1))


@variants(more=[])
def test_a_nan_gate_is_no_reset_and_stays_in_its_own_head(anywhere, variant):
    x = variant.inputs(anywhere, 20, heads=(2, 2))
    exact = expected(x)
    x.g[0, 7, 0] = np.nan
    gradients = variant.run(anywhere, x)
    assert np.isnan(gradients.v[:, :7, 0]).all()
    assert (
        errors(gradients.g[:, :, 1], exact.g[:, :, 1]).relative_l2
        <= gradient_limits(x.q.dtype)["g"]
    )


@variants()
@pytest.mark.parametrize("offsets", UNTIDY_OFFSETS, ids=str)
def test_offsets_on_the_device_count_as_their_running_maximum(backend, variant, offsets):
    x = variant.inputs(backend, 140, sequences=len(offsets) - 1)
    gradients, tidy = variant.run(backend, x, cu_seqlens=np.array(offsets)), tidied(offsets, 140)
    variant.assert_close(gradients, expected(x, cu_seqlens=tidy))
    for gradient in gradients[:5]:
        assert not np.delete(gradient, np.s_[tidy[0] : tidy[-1]], axis=1).any()


@variants()
def test_a_growing_state_follows_the_formula(anywhere, variant):
    x = variant.inputs(anywhere, 100)
    variant.check(anywhere, x._replace(g=np.full_like(x.g, 0.01)))
