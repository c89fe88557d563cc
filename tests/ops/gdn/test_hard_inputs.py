"""Legal inputs on which implementations of the delta rule are known to fail."""

import numpy as np
import pytest

import dragonrt
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import FLOAT32
from tests.comparisons import assert_same_bits
from tests.ops.gdn.cases import (
    HIGHEST,
    KDA,
    KDA_HIGHEST,
    MAIN,
    MMA,
    UNTIDY_OFFSETS,
    Variant,
    assert_close,
    expected,
    tidied,
    unit_rows,
    variants,
)

REPEATED_KEY_LIMITS = {2e-5: 1e-3, 2e-3: 3e-2, 6e-3: 0.3}


def repeated_key(variant, tokens, low_beta, high_beta):
    x = variant.inputs(tokens, heads=(1, 1))
    k = np.repeat(x.k[:, :1], tokens, axis=1)
    beta = np.random.default_rng(2).uniform(low_beta, high_beta, x.beta.shape).astype(FLOAT32)
    return x._replace(q=k, k=k, g=np.zeros_like(x.g), beta=beta)


@variants()
def test_repeated_key(anywhere, variant):
    x = repeated_key(variant, anywhere.size(512, 2048), 0.9, 1)
    variant.check(anywhere, x, REPEATED_KEY_LIMITS[variant.limit])


@variants()
def test_repeated_key_with_beta_near_two_stays_finite(anywhere, variant):
    x = repeated_key(variant, anywhere.size(512, 2048), 1.98, 2)
    assert all(np.isfinite(result).all() for result in variant.run(anywhere, x))


@variants()
def test_correlated_keys(anywhere, variant):
    x = variant.inputs(anywhere.size(400, 2048), heads=(1, 1))
    q, k = unit_rows(np.random.default_rng(3).random((2, *x.k.shape)), variant.dtype)
    variant.check(anywhere, x._replace(q=q, k=k, g=np.zeros_like(x.g)), 4 * variant.limit)


@variants()
@pytest.mark.parametrize("gate", [-20, np.log(1e-12), -np.inf])
def test_strong_decay(anywhere, variant, gate):
    x = variant.inputs(130, heads=(1, 1))
    variant.check(anywhere, x._replace(g=np.full_like(x.g, gate)))


@variants(main=[HIGHEST], more=[*MAIN[:4], KDA_HIGHEST])
def test_queries_that_nearly_miss_their_keys_after_a_strong_decay(anywhere, variant):
    x = variant.inputs(70, heads=(1, 1))
    q = x.q + (0.01 - (x.q * x.k).sum(-1, keepdims=True)) * x.k
    variant.check(anywhere, x._replace(q=q, g=np.full_like(x.g, -20)))


@variants(main=[HIGHEST], more=[KDA_HIGHEST])
@pytest.mark.parametrize("gate", [0, -1e-5])
def test_a_state_that_is_hardly_overwritten_does_not_wear_down(anywhere, variant, gate):
    x = variant.inputs(anywhere.size(200, 8192), heads=(1, 1))
    variant.check(anywhere, x._replace(g=np.full_like(x.g, gate), beta=x.beta / 1000))


@variants()
@pytest.mark.parametrize("gate", [0, -1e-5])
def test_no_decay(anywhere, variant, gate):
    x = variant.inputs(anywhere.size(400, 8192), heads=(1, 1))
    drifts = gate != 0 and variant.algorithm.startswith("token")
    limit = max(variant.limit, 2e-4) if drifts else variant.limit
    variant.check(anywhere, x._replace(g=np.full_like(x.g, gate)), limit)


@variants()
@pytest.mark.parametrize("reset", [-20, -1e4, -1e8, -np.inf])
def test_tokens_after_a_reset_keep_their_accuracy(anywhere, variant, reset):
    x = variant.inputs(192, heads=(1, 1))
    g = np.full_like(x.g, -0.01)
    g[:, [3, 64, 127, *range(130, 160)]] = reset
    x = x._replace(g=g)
    output = variant.check(anywhere, x).output
    assert errors(output[:, 160:], expected(x)[0][:, 160:]).relative_l2 <= variant.limit


@variants(more=[])
def test_a_reset_forgets_even_a_huge_state(anywhere, variant):
    x = variant.inputs(20, heads=(1, 1))
    x.g[:, 0] = -np.inf
    variant.check(anywhere, x._replace(state=x.state * 1e30))


@variants()
def test_beta_above_one_without_decay(anywhere, variant):
    x = variant.inputs(anywhere.size(400, 2048), heads=(1, 1))
    beta = np.random.default_rng(4).uniform(1.9, 2, x.beta.shape).astype(FLOAT32)
    variant.check(anywhere, x._replace(g=np.zeros_like(x.g), beta=beta), 4 * variant.limit)


@variants()
def test_cancellation_happens_in_float32(anywhere, variant):
    q, k, v, g, beta, state = (np.zeros_like(x) for x in variant.inputs(1, heads=(1, 1)))
    state[0, 0, 0], state[0, 0, 1] = 4096, 2
    k[..., :3], q[..., 2], v[...], beta[...] = 1, 1, 4096, 0.5
    options = {"initial_state": state, "scale": 1.0, **variant.options(anywhere)}
    output, final = anywhere.call(dragonrt.gated_delta_rule, q, k, v, g, beta, **options)
    assert (output == -1).all()
    assert (final[0, 0, :3] == [[4095], [1], [-1]]).all()


def surround(array, value):
    margin = np.full((1, 64, *array.shape[2:]), value, array.dtype)
    return np.concatenate([margin, array, margin], axis=1)


@variants()
@pytest.mark.parametrize("tokens", [0, 1, 63, 64, 65, 289, 301])
def test_ragged_lengths_stay_inside_their_arrays(anywhere, variant, tokens):
    x = variant.inputs(tokens, heads=(1, 1))
    arrays, inside = map(anywhere.array, x[:5]), np.s_[:, 64 : 64 + tokens]
    if anywhere.is_gpu:  # the executor sees a stray load; here NaN on both sides shows it
        arrays = (anywhere.array(surround(a, np.nan))[inside] for a in x[:5])
    around = anywhere.array(surround(np.full_like(x.v, np.nan), 7))
    _, state = dragonrt.gated_delta_rule(
        *arrays,
        initial_state=anywhere.array(x.state),
        out=around[inside],
        **variant.options(anywhere),
    )
    around = anywhere.numpy(around)
    assert_close([around[inside], anywhere.numpy(state)], expected(x), variant.limit)
    assert (around[:, :64] == 7).all()
    assert (around[:, 64 + tokens :] == 7).all()


@variants()
def test_empty_batch(anywhere, variant):
    output, state = variant.run(anywhere, variant.inputs(5, batch=0))
    assert (output.shape, state.shape) == ((0, 5, 2, 128), (0, 2, 128, 128))


@variants()
@pytest.mark.parametrize("kind", ["list", "int32", "int64 view"])
def test_packed_sequences_with_empty_ones_and_a_tail(anywhere, variant, kind):
    offsets = [0, 0, 5, 5, 70]
    x = variant.inputs(80, sequences=4, heads=(1, 1))
    given = {
        "list": lambda: offsets,
        "int32": lambda: anywhere.array(np.array(offsets, np.int32)),
        "int64 view": lambda: anywhere.array(np.repeat(offsets, 2))[::2],
    }[kind]()
    result = variant.run(anywhere, x, cu_seqlens=given, out=np.full_like(x.v, np.nan))
    assert_close(result, expected(x, cu_seqlens=offsets), variant.limit)
    assert_same_bits([result.state[[0, 2]]], [x.state[[0, 2]]])
    assert not result.output[:, 70:].any()


@variants()
def test_nan_stays_in_its_own_sequence(anywhere, variant):
    offsets = [0, 5, 70, 100]
    x = variant.inputs(100, sequences=3, heads=(1, 1))
    clean = variant.run(anywhere, x, cu_seqlens=offsets)
    for array in x[:5]:
        array[:, 5:70] = np.nan
    output, state = variant.run(anywhere, x, cu_seqlens=offsets)
    others = np.r_[0:5, 70:100]
    assert_same_bits([output[:, others], state[::2]], [clean.output[:, others], clean.state[::2]])
    assert np.isnan(output[:, 5:70]).all()


@variants()
def test_a_nan_gate_is_not_mistaken_for_a_reset(anywhere, variant):
    x = variant.inputs(20, heads=(1, 1))
    x.g[0, 7] = np.nan
    assert np.isnan(variant.run(anywhere, x).output[:, 7:]).all()


@variants()
@pytest.mark.parametrize("offsets", UNTIDY_OFFSETS, ids=str)
def test_offsets_on_the_device_count_as_their_running_maximum(backend, variant, offsets):
    x = variant.inputs(140, sequences=len(offsets) - 1, heads=(1, 1))
    around = backend.array(np.full((1, 340, 1, 128), 7, variant.dtype))
    result = variant.run(backend, x, cu_seqlens=np.array(offsets), out=around[:, 100:240])
    tidy = tidied(offsets, 140)
    assert_close(result, expected(x, cu_seqlens=tidy), variant.limit)
    assert not np.delete(result.output, np.s_[tidy[0] : tidy[-1]], axis=1).any()
    assert (np.delete(backend.numpy(around), np.s_[100:240], axis=1) == 7).all()


@variants()
def test_a_growing_state_follows_the_formula(anywhere, variant):
    x = variant.inputs(100, heads=(1, 1))
    variant.check(anywhere, x._replace(g=np.full_like(x.g, 0.01)))


def test_new_lengths_batches_and_head_counts_compile_nothing(backend, monkeypatch):
    for variant in (MMA, Variant("token_fast", FLOAT32)):
        variant.run(backend, variant.inputs(backend.size(64, 1024)))
        with monkeypatch.context() as patch:
            patch.setattr(backend.device, "load", lambda _: pytest.fail("compiled again"))
            variant.check(backend, variant.inputs(backend.size(65, 1025), heads=(1, 3)))
            variant.check(backend, variant.inputs(backend.size(1, 512), batch=2, heads=(1, 1)))


@variants(main=[HIGHEST], more=[MMA, KDA, KDA_HIGHEST])
def test_the_range_of_float32_is_kept(backend, variant):
    x = variant.inputs(70, heads=(1, 1))
    for factor in (2.0**60, 2.0**-60):
        scaled = x._replace(v=(x.v * factor).astype(variant.dtype), state=x.state * factor)
        variant.check(backend, scaled)


@variants(main=[HIGHEST], more=[KDA_HIGHEST])
@pytest.mark.parametrize("length", [2.0**-40, 2.0**40])
def test_queries_and_keys_past_the_range_of_float16(backend, variant, length):
    x = variant.inputs(70, heads=(1, 1))
    beta = x.beta / max(length, 1) ** 2
    variant.check(backend, x._replace(q=x.q * length, k=x.k * length, beta=beta))
