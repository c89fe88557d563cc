"""The layer's reference: against the parts that it is made of, and its gradients by differences."""

import numpy as np
import pytest

from dragonrt.inputs.gdn_layer import Geometry, LayerInputs
from dragonrt.reference import gdn, gdn_parts, gdn_serving

GEOMETRY = Geometry(2, 4, 5, 5, 3)


def inputs(sequences=None):
    x = LayerInputs.random(np, GEOMETRY, 1, 9, np.float64, sequences)
    return x.moved(lambda y: y.astype(np.float64))


def test_it_is_the_convolution_the_gates_and_the_recurrence():
    x = inputs()
    history = x.history.copy()
    h = gdn_serving.conv(x.x, x.conv_weight, history, 2, 5, 1e-6, bias=x.conv_bias)
    g, beta = gdn_parts.gates(x.a, x.b, x.a_log, x.dt_bias)
    options = {"eps": 1e-6, "gate": "silu", "head_map": "grouped", "form": gdn.token_loop}
    arrays = x.initial_state[0].swapaxes(0, 1), h[0], g[0], beta[0], x.z[0], x.gamma
    y, state = gdn.gdn_recurrence(*arrays, **options)
    for result, expected in zip(x.expected(), (y, history[0], state.swapaxes(0, 1)), strict=True):
        np.testing.assert_allclose(result[0], expected, atol=1e-12)


def test_the_bounded_gate_by_hand():
    logits = np.array([[0.5], [0], [np.log(2)], [np.log(3) / 2 - 0.5]])
    g, beta = gdn_parts.gates(*logits, beta_scale=2, lower_bound=-4)
    np.testing.assert_allclose([g[0], beta[0]], [-3, 1])


@pytest.mark.parametrize(
    "options", [{}, {"gate": "sigmoid", "beta_scale": 2, "lower_bound": -3, "head_map": "cyclic"}]
)
def test_gradients_by_differences(options):
    x, options = inputs(sequences=3), options | {"cu_seqlens": [0, 1, 1, 8]}
    found = x.backward(**options)

    def loss(name, change):
        results = x._replace(**{name: getattr(x, name) + change}).expected(**options)
        return sum((y * weights).sum() for y, weights in zip(results, x[11:14], strict=True))

    for name, gradient in found._asdict().items():
        step = 1e-6 * np.random.default_rng(0).standard_normal(gradient.shape)
        difference = (loss(name, step) - loss(name, -step)) / 2
        assert difference == pytest.approx((gradient * step).sum(), rel=1e-5), name
