"""Relations between calls, on seeded random shapes."""

from itertools import pairwise

import numpy as np
import pytest

import dragonrt
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import assert_close, expected, variants
from tests.views import (
    every_second,
    from_element_one,
    middle_axes_swapped,
    reversed_second_axis,
    transposed,
)

SEEDS = pytest.mark.parametrize("seed", range(2))


def tokens_of(x, start, end, state):
    return type(x)(*(array[:, start:end] for array in x[:5]), state)


@variants()
@SEEDS
def test_splitting_anywhere_and_carrying_the_state(backend, variant, seed):
    random = np.random.default_rng(seed)
    tokens = int(random.integers(2, backend.size(200, 1500)))
    x = variant.inputs(tokens, heads=(1, 1), seed=seed)
    outputs, state = [], x.state
    for start, end in pairwise([0, *sorted(random.integers(0, tokens, 3)), tokens]):
        output, state = variant.run(backend, tokens_of(x, start, end, state))
        outputs.append(output)
    assert_close([np.concatenate(outputs, axis=1), state], expected(x), variant.limit)


@variants()
@SEEDS
def test_packed_sequences_have_the_bits_of_separate_calls(backend, variant, seed):
    lengths = np.random.default_rng(seed).integers(0, backend.size(100, 700), backend.size(3, 12))
    offsets = [0, *np.cumsum(lengths).tolist()]
    x = variant.inputs(offsets[-1], sequences=len(lengths), heads=(1, 1), seed=seed)
    output, state = variant.run(backend, x, cu_seqlens=offsets)
    for n, (start, end) in enumerate(pairwise(offsets)):
        alone = variant.run(backend, tokens_of(x, start, end, x.state[n : n + 1]))
        assert_same_bits(alone, [output[:, start:end], state[n : n + 1]])


@variants()
def test_a_batch_has_the_bits_of_its_rows(backend, variant):
    x = variant.inputs(70, batch=2, heads=(1, 1))
    batch = variant.run(backend, x)
    for row in (np.s_[:1], np.s_[1:]):
        alone = variant.run(backend, type(x)(*(array[row] for array in x)))
        assert_same_bits(alone, [result[row] for result in batch])


# A 16-bit output that TMA cannot store is a further configuration of chunk_mma.
@variants()
@pytest.mark.parametrize("outputs_too", [False, more(True)])
@pytest.mark.parametrize(
    "view", [transposed, every_second, from_element_one, reversed_second_axis, middle_axes_swapped]
)
def test_views_have_the_bits_of_copies(backend, variant, view, outputs_too):
    x = variant.inputs(70, batch=2, heads=(2, 2))
    *arrays, state = (view(backend, array) for array in x)
    out = view(backend, np.full_like(x.v, np.nan)) if outputs_too else None
    output, _ = dragonrt.gated_delta_rule(
        *arrays, initial_state=state, state_out=state, out=out, **variant.options(backend)
    )
    assert_same_bits(map(backend.numpy, (output, state)), variant.run(backend, x))


@variants()
@pytest.mark.parametrize("transpose", [False, True])
def test_slices_of_one_projection_have_the_bits_of_copies(backend, variant, transpose):
    x = variant.inputs(70)
    rows = np.concatenate(x[:3], axis=2).reshape(1, 70, -1)
    heads = (transposed(backend, rows) if transpose else backend.array(rows)).reshape(1, 70, 4, 128)
    views = x._replace(q=heads[:, :, :1], k=heads[:, :, 1:2], v=heads[:, :, 2:])
    assert_same_bits(variant.run(backend, views), variant.run(backend, x))


@variants()
def test_a_broadcast_key(backend, variant):
    x = variant.inputs(20, batch=2)
    x = x._replace(k=np.broadcast_to(x.k[:1], x.k.shape))
    key = backend.array(x.k[:1])
    key = np.broadcast_to(key, x.k.shape, **({} if backend.is_gpu else {"subok": True}))
    assert_same_bits(variant.run(backend, x._replace(k=key)), variant.run(backend, x))
