"""The array code of recurrent attention and RWKV-8, in float64."""

import numpy as np
import pytest

from dragonrt.inputs.dragon import ATTENTION, RWKV8, Shape
from dragonrt.reference import recurrent
from tests.ops.dragon.cases import both


def in_float64(recurrence, shape):
    return {name: x.astype(np.float64) for name, x in recurrence.random(np, shape).items()}


def test_attention_by_hand():
    query, value = np.float64([[[[1, 2], [3, 4]]]]), np.float64([[[[5], [6]]]])
    context, rho = recurrent.token_loop(query, value, np.float64([0.5]), np.ones((1, 1, 2, 1)))
    assert context.ravel().tolist() == [3, 3 * 3 + 4 * 5.5]
    assert rho.ravel().tolist() == [(3 + 18) / 2, (5.5 + 24) / 2]


def test_rwkv8_by_hand():
    x = {"query": [[[[1, 3], [2, 2]]]], "value": [[[[4], [8]]]], "decay": [[0.5, 0.25]]}
    x |= {"rho": [[[[2], [12]]]], "rho_norm": [[[2, 4]]]}
    context, rho, norm = RWKV8.in_arrays({name: np.float64(y) for name, y in x.items()}).values()
    np.testing.assert_allclose(context.ravel(), [1 / 4 + 9 / 4, 5 / 4 + 15 / 8], rtol=2e-6)
    assert (rho.ravel().tolist(), norm.ravel().tolist()) == ([18.5, 19.75], [3, 3])


def test_the_chunk_form_is_the_token_loop():
    arrays = ATTENTION.completed(
        in_float64(ATTENTION, Shape(2, 2, 530, 5, 3)), ATTENTION.inputs, np.float64
    )
    for chunked, looped in zip(
        recurrent.chunk_form(*arrays), recurrent.token_loop(*arrays), strict=True
    ):
        np.testing.assert_allclose(chunked, looped, atol=1e-11)


@both
@pytest.mark.parametrize("value_heads", [1, 2])
@pytest.mark.parametrize("decay", [None, 0, 1])
def test_gradients_match_finite_differences(recurrence, value_heads, decay):
    x = in_float64(recurrence, Shape(2, 2, 260, 3, 2, value_heads=value_heads))
    x["query"] += 0.1
    if decay is not None:
        x["decay"][...] = decay

    def loss(name, change):
        results = recurrence.in_arrays(x | {name: x[name] + change})
        return sum((result * x[f"grad_{key}"]).sum() for key, result in results.items())

    for name, gradient in recurrence.in_arrays(x, backward=True).items():
        for seed in range(2):
            step = 1e-6 * np.random.default_rng(seed).standard_normal(gradient.shape)
            difference = (loss(name, step) - loss(name, -step)) / 2
            assert (gradient * step).sum() == pytest.approx(difference, rel=1e-5, abs=1e-13), name
