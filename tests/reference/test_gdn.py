"""The references against arithmetic done by hand, and against each other."""

import numpy as np
import pytest

from dragonrt.reference import gdn
from dragonrt.reference.accuracy import errors
from tests.ops.gdn.cases import inputs


@pytest.mark.parametrize("form", [gdn.token_loop, gdn.chunk_form])
def test_two_tokens_by_hand(form):
    # S = (1, 2) -> delta = 0.5 (3 - 1) -> (2, 2) -> decayed (1, 1) -> delta = 2 (5 - 2) -> (7, 7)
    q, k = np.array([[[1.0, 1], [1, 2]], [[1, 0], [1, 1]]]).reshape(2, 1, 2, 1, 2)
    v, g, beta = np.array([[3, 5], np.log([1, 0.5]), [0.5, 2]]).reshape(3, 1, 2, 1, 1)
    output, state = form(q, k, v, g, beta, np.array([1.0, 2]).reshape(1, 1, 2, 1))
    np.testing.assert_allclose(output.ravel(), [4, 21])
    np.testing.assert_allclose(state.ravel(), [7, 7])


@pytest.mark.parametrize(
    ("head_map", "read"), [("grouped", [1, 1, 2, 2]), ("cyclic", [1, 2, 1, 2])]
)
def test_head_maps(head_map, read):
    q, ones = np.array([1.0, 2]).reshape(1, 1, 2, 1), np.ones((1, 1, 4))
    output, _ = gdn.gated_delta_rule(q, q / q, ones[..., None], 0 * ones, ones, head_map=head_map)
    assert output.ravel().tolist() == read


@pytest.mark.parametrize(("gate", "opening"), [("sigmoid", 0.75), ("silu", 0.75 * np.log(3))])
def test_the_packed_layer_by_hand(gate, opening):
    # q = k = (1, 0) and v = (3, 4) leave o = v / sqrt(2), whose mean square is 6.25.
    h, z, one = np.array([[1.0, 0, 1, 0, 3, 4]]), np.full((1, 1, 2), np.log(3)), np.ones((1, 1))
    y, state = gdn.gdn_recurrence(
        np.zeros((2, 1, 2)), h, 0 * one, one, z, np.array([1.0, 2]), eps=2.75, gate=gate
    )
    np.testing.assert_allclose(y.ravel(), np.array([3, 8]) / 2**0.5 / 3 * opening)
    assert state[:, 0].tolist() == [[3, 4], [0, 0]]


@pytest.mark.parametrize("tokens", [1, 63, 64, 200])
def test_the_chunk_form_is_the_token_loop(tokens):
    x = inputs(np.float64, tokens, batch=2, sizes=(20, 12))
    x.g[:, 40:41] = -np.inf
    chunked, looped = (
        gdn.gated_delta_rule(*x[:5], initial_state=x.state, form=form)
        for form in (gdn.chunk_form, gdn.token_loop)
    )
    assert all(errors(a, b).relative_l2 < 1e-12 for a, b in zip(chunked, looped, strict=True))


def test_errors():
    assert errors(np.array([3.0, 5]), np.array([3.0, 4])) == (0.2, 1, 0.5, 0.5**0.5)
    assert np.isnan(errors(np.array([np.nan, 4]), np.array([3.0, 4]))).all()
    assert errors(np.ones(2), np.zeros(2)).relative_l2 == np.inf
