"""The packed layer."""

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.reference import gdn as reference
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.comparisons import assert_same_bits
from tests.ops.gdn.cases import FAST, HIGHEST, MAIN, MMA, Variant, assert_close, variants
from tests.views import every_second, from_element_one, transposed

MORE = [
    FAST,
    Variant("chunk_mma", FLOAT32, "fast", arch="80"),
    Variant("chunk_mma", FLOAT16),
    Variant("token_fast", BFLOAT16),
]


def layer(dtype, tokens, size=128):
    return Generator(np, 0, 2, 4, size, size).recurrence(tokens, dtype)


def run(backend, variant, x, view=None, **options):
    state, *rest = (view(backend, a) if view else backend.array(a) for a in x)
    y, y16 = dragonrt.gdn_recurrence(state, *rest, **variant.options(backend), **options)
    return [backend.numpy(result) for result in (y, state, y16)]


def check(backend, variant, x, **options):
    y, state, y16 = run(backend, variant, x, **options)
    exact = reference.gdn_recurrence(*x, form=reference.token_loop, **options)
    assert_close([y, state], exact, variant.limit)
    assert y.dtype == FLOAT32
    assert_same_bits([y16], [y.astype(FLOAT16)])


@variants(more=MORE)
@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_against_float64(anywhere, variant, tokens):
    check(anywhere, variant, layer(variant.dtype, tokens))


@variants(main=[MMA, HIGHEST], more=[FAST])
@pytest.mark.parametrize("gates", [[-20], [0], [-0.01, -np.inf, -0.01, -1e8, -0.01]], ids=str)
def test_strong_decay_no_decay_and_resets(anywhere, variant, gates):
    x = layer(variant.dtype, 70)
    check(anywhere, variant, x._replace(g=np.resize(np.float32(gates), x.g.shape)))


@variants(main=[], more=[MAIN[2], FAST, HIGHEST])
def test_silu_grouped_heads_and_eps(anywhere, variant):
    x = layer(variant.dtype, 20)
    x.z[0, 0, :2] = -200, 200
    check(anywhere, variant, x, gate="silu", head_map="grouped", eps=1e-3)


@variants(main=[HIGHEST], more=[FAST])
def test_a_sequence_that_laps_every_ring(backend, variant):
    x = Generator(np, 0, 1, 1).recurrence(550)
    check(backend, variant, x)


@variants(main=[], more=[HIGHEST])
def test_gates_and_gamma_of_other_types(backend, variant):
    x = layer(variant.dtype, 40)
    check(backend, variant, x._replace(beta=x.beta.astype(FLOAT16), gamma=x.gamma.astype(BFLOAT16)))


@variants(main=[MAIN[2], HIGHEST], more=[FAST])
def test_a_ragged_end_writes_no_further_row(backend, variant):
    x = layer(variant.dtype, 33)
    out, out16 = (backend.array(np.full((64, 4, 128), 7, t)) for t in (FLOAT32, FLOAT16))
    run(backend, variant, x, out=out[:33], out16=out16[:33])
    assert all((backend.numpy(array)[33:] == 7).all() for array in (out, out16))


@pytest.mark.more
@pytest.mark.parametrize("size", [6, 200])
def test_other_head_sizes(anywhere, size):
    check(anywhere, Variant("auto", FLOAT32), layer(FLOAT32, 20, size))


@variants(main=[MAIN[2], MMA], more=[FAST, HIGHEST])
@pytest.mark.parametrize("view", [transposed, every_second, from_element_one])
def test_views_have_the_bits_of_copies(backend, variant, view):
    x = layer(variant.dtype, 20)
    assert_same_bits(run(backend, variant, x, view), run(backend, variant, x))


@variants(main=[MAIN[2]], more=[FAST])
def test_writes_into_the_callers_views(anywhere, variant):
    x = layer(variant.dtype, 20)
    out, out16 = (every_second(anywhere, np.zeros(x.z.shape, t)) for t in (FLOAT32, FLOAT16))
    result = run(anywhere, variant, x, out=out, out16=out16)
    assert_same_bits(map(anywhere.numpy, (out, out16)), result[::2])
    assert_same_bits(result, run(anywhere, variant, x))
