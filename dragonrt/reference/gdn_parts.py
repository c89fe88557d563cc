"""The parts around the delta rule, with their gradients, computed in `dtype` on valid arguments."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dragonrt.reference.arrays import Array, namespace
from dragonrt.reference.gdn import sigmoid


def sequences(x: Array, cu_seqlens: Any) -> Iterator[tuple[int, slice]]:
    """The index of each sequence's tokens in an array [B,T,...]."""
    if cu_seqlens is None:
        return ((row, slice(0, x.shape[1])) for row in range(len(x)))
    return ((0, slice(*ends)) for ends in pairwise(map(int, cu_seqlens)))


def gates(
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    dtype: Any = np.float64,
    beta_scale: float = 1.0,
    lower_bound: float | None = None,
) -> tuple[Array, Array]:
    xp = namespace(a)
    a, b, a_log, dt_bias = (x.astype(dtype) for x in (a, b, a_log, dt_bias))
    rate, beta = _rate(a_log, dt_bias), beta_scale * sigmoid(b)
    if lower_bound is not None:
        return lower_bound * sigmoid(rate * (a + dt_bias)), beta
    with np.errstate(invalid="ignore"):
        return -rate * xp.logaddexp(a + dt_bias, 0), beta


def _rate(a_log: Array, dt_bias: Array) -> Array:
    """The channels of a head share it."""
    return namespace(a_log).exp(a_log[:, None] if dt_bias.ndim == 2 else a_log)


def gates_backward(
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    grad_g: Array,
    grad_beta: Array,
    beta_scale: float = 1.0,
    lower_bound: float | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of a and b, and each token's term of a_log's. dt_bias's terms are a's."""
    xp = namespace(a)
    a, b, a_log, dt_bias = (x.astype(grad_g.dtype) for x in (a, b, a_log, dt_bias))
    rate, x = _rate(a_log, dt_bias), a + dt_bias
    with np.errstate(invalid="ignore"):
        if lower_bound is None:
            by_a, by_a_log = -rate * sigmoid(x), -rate * xp.logaddexp(x, 0)
        else:
            by_a = lower_bound * rate * sigmoid(rate * x) * sigmoid(-rate * x)
            by_a_log = by_a * x
        terms = xp.where(grad_g == 0, 0, grad_g * by_a_log)  # a reset, g = -inf, has no gradient
    terms = terms.sum(-1) if dt_bias.ndim == 2 else terms
    return grad_g * by_a, grad_beta * beta_scale * sigmoid(b) * sigmoid(-b), terms


class Convolution(NamedTuple):
    """A causal convolution of each channel, SiLU, and the L2 norm of the first rows.

    Its methods take the inputs [W-1+T,C] of one sequence, which start with its history.
    """

    weight: Array
    bias: Array = None
    row_size: int = 1
    normalized_rows: int = 0
    eps: float = 1e-6
    silu: bool = True

    def forward(self, inputs: Array) -> Array:
        y = self._sums(inputs)
        y = y * sigmoid(y) if self.silu else y
        rows = self._rows(y)
        rows *= self._inverse_norms(rows)
        return y

    def backward(self, inputs: Array, grad: Array) -> tuple[Array, Array, Array]:
        """The gradients of the inputs, the weight and the bias."""
        xp, p, grad = namespace(inputs), self._sums(inputs), grad.astype(inputs.dtype, order="C")
        gate = sigmoid(p) if self.silu else 1
        rows, grad_rows = self._rows(p * gate), self._rows(grad)
        inverse = self._inverse_norms(rows)
        grad_rows -= rows * inverse**2 * (rows * grad_rows).sum(-1, keepdims=True)
        grad_rows *= inverse
        grad *= gate * (1 + p * (1 - gate))
        grad_inputs, by_tap = xp.zeros_like(inputs), []
        for tap, weights in enumerate(self.weight.T.astype(inputs.dtype)):
            grad_inputs[tap : tap + len(p)] += grad * weights
            by_tap.append((grad * inputs[tap : tap + len(p)]).sum(0))
        return grad_inputs, xp.stack(by_tap, 1), grad.sum(0)

    def _sums(self, inputs: Array) -> Array:
        taps = self.weight.T.astype(inputs.dtype)
        p = namespace(inputs).zeros((len(inputs) - len(taps) + 1, inputs.shape[1]), inputs.dtype)
        if self.bias is not None:
            p += self.bias.astype(inputs.dtype)
        for tap, weights in enumerate(taps):
            p += inputs[tap : tap + len(p)] * weights
        return p

    def _rows(self, y: Array) -> Array:
        """A view of those that have a norm."""
        shape = len(y), self.normalized_rows, self.row_size
        return y[:, : self.normalized_rows * self.row_size].reshape(shape)

    def _inverse_norms(self, rows: Array) -> Array:
        return 1 / namespace(rows).sqrt((rows * rows).sum(-1, keepdims=True) + self.eps)


def with_history(history: Array, x: Array, dtype: Any) -> Array:
    """A sequence's inputs, from its history [C,W-1] and its tokens [T,C]."""
    return namespace(x).concatenate([history.T.astype(dtype), x.astype(dtype)])


def conv(
    convolution: Convolution, x: Array, history: Array, cu_seqlens: Any, dtype: Any = np.float64
) -> tuple[Array, Array]:
    """The output [B,T,C] and the new history [N,C,W-1]. The old one may be None."""
    history = _histories(convolution, x, history, cu_seqlens, dtype)
    y = namespace(x).zeros(x.shape, dtype)
    for n, tokens in enumerate(sequences(x, cu_seqlens)):
        inputs = with_history(history[n], x[tokens], dtype)
        y[tokens] = convolution.forward(inputs)
        history[n] = inputs[len(y[tokens]) :].T
    return y, history


def conv_backward(
    convolution: Convolution,
    x: Array,
    history: Array,
    cu_seqlens: Any,
    grad_output: Array,
    grad_history: Array = None,
    dtype: Any = np.float64,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of x, the weight, the bias and the history."""
    xp, (channels, taps) = namespace(x), convolution.weight.shape
    history = _histories(convolution, x, history, cu_seqlens, dtype)
    grad_x, grad_weight, grad_bias = (
        xp.zeros(n, dtype) for n in (x.shape, (channels, taps), channels)
    )
    for n, tokens in enumerate(sequences(x, cu_seqlens)):
        inputs = with_history(history[n], x[tokens], dtype)
        grad_inputs, by_weight, by_bias = convolution.backward(inputs, grad_output[tokens])
        if grad_history is not None:
            grad_inputs[len(x[tokens]) :] += grad_history[n].T.astype(dtype)
        history[n], grad_x[tokens] = grad_inputs[: taps - 1].T, grad_inputs[taps - 1 :]
        grad_weight += by_weight
        grad_bias += by_bias
    return grad_x, grad_weight, grad_bias, history


def _histories(
    convolution: Convolution, x: Array, history: Array, cu_seqlens: Any, dtype: Any
) -> Array:
    """A copy, or zeros."""
    if history is not None:
        return history.astype(dtype)
    channels, taps = convolution.weight.shape
    count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    return namespace(x).zeros((count, channels, taps - 1), dtype)


def norm_and_gate_backward(
    o: Array, z: Array, gamma: Array, eps: float, gate: str, grad: Array
) -> tuple[Array, Array, Array]:
    """The gradients of the first three arguments of `gdn.norm_and_gate`, in o's type."""
    z, gamma, grad = (x.astype(o.dtype) for x in (z, gamma, grad))
    inverse_rms = 1 / namespace(o).sqrt((o * o).mean(-1, keepdims=True) + eps)
    normed, value, derivative = o * inverse_rms, sigmoid(z), sigmoid(z) * sigmoid(-z)
    if gate == "silu":
        value, derivative = z * value, value + z * derivative
    grad_normed = grad * gamma * value
    grad_o = inverse_rms * (grad_normed - normed * (normed * grad_normed).mean(-1, keepdims=True))
    grad_gamma = (grad * normed * value).sum(tuple(range(o.ndim - 1)))
    return grad_o, grad * gamma * normed * derivative, grad_gamma
