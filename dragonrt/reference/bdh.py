"""The Dragon Hatchling layer. It computes in the type of its arrays, which is one for all."""

from typing import NamedTuple

import numpy as np

from dragonrt.reference import recurrent
from dragonrt.reference.arrays import Array, namespace

EPSILON = 1e-5
_DROPOUT_LEVELS = 2**16


class Results(NamedTuple):
    output: Array
    rho: Array
    context: Array  # a
    update: Array  # the sum over the heads of Y U
    query: Array
    fired: Array  # X
    gate: Array  # relu(LN(a) Ey)
    kept: Array  # dropout's factors


class Gradients(NamedTuple):
    x: Array
    encoder: Array
    encoder_v: Array
    decoder: Array
    rho: Array


def dropout_threshold(dropout: float) -> int:
    return min(round(dropout * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)


def dropout_mask(like: Array, dropout: float, seed: int) -> Array:
    """Which elements of [B,H,T,N] are kept; see kernels/bdh/dropout.cuh."""
    xp, (batch, heads, tokens, neurons) = namespace(like), like.shape
    quads = -(-neurons // 4)
    a = xp.arange(heads * quads, dtype=np.uint32).reshape(heads, 1, quads)
    b = xp.arange(batch * tokens, dtype=np.uint32).reshape(batch, 1, tokens, 1)
    for step in range(7):
        key = ((seed ^ 0x9E3779B97F4A7C15) >> step % 2 * 32) % 2**32
        product = a.astype(np.uint64) * np.uint64(0xD256D193)
        a = (product >> np.uint64(32)).astype(np.uint32) ^ b ^ np.uint32(key)
        b = product.astype(np.uint32)
    bits = xp.stack([a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16], -1)
    return bits.reshape(batch, heads, tokens, 4 * quads)[..., :neurons] >= dropout_threshold(
        dropout
    )


def rope(x: Array, positions: Array, theta: float, sign: int = 1) -> Array:
    """x is [B,H,T,N], and `positions` [B]. The angles are float64."""
    xp, (_, _, tokens, neurons) = namespace(x), x.shape
    frequencies = theta ** (xp.arange(0, neurons, 2) / -neurons)
    angles = sign * (positions[:, None] + xp.arange(tokens))[:, None, :, None] * frequencies
    cos, sin = xp.cos(angles).astype(x.dtype), xp.sin(angles).astype(x.dtype)
    u, w = x[..., ::2], x[..., 1::2]
    return xp.stack([u * cos - w * sin, w * cos + u * sin], -1).reshape(x.shape)


def layer_norm(x: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) / _deviation(x)


def _deviation(x: Array) -> Array:
    return (x.var(-1, keepdims=True) + EPSILON) ** 0.5


def _through_norm(x: Array, grad: Array) -> Array:
    y = layer_norm(x)
    slope = (grad * y).mean(-1, keepdims=True)
    return (grad - grad.mean(-1, keepdims=True) - slope * y) / _deviation(x)


def _over_tokens(a: Array, b: Array) -> Array:
    """a^T b for each head, summed over the batch."""
    a, b = (x.swapaxes(0, 1).reshape(x.shape[1], len(x) * x.shape[2], x.shape[3]) for x in (a, b))
    return a.swapaxes(1, 2) @ b


class Layer(NamedTuple):
    encoder: Array
    encoder_v: Array
    decoder: Array
    theta: float = 65536.0

    def forward(
        self, x: Array, rho: Array, positions: Array, dropout: float = 0.0, seed: int = 0
    ) -> Results:
        xp, rows = namespace(x), x[:, None]
        fired = xp.maximum(rows @ self.encoder, 0)
        query = rope(fired, positions, self.theta)
        context, rho = recurrent.chunk_form(query, rows, self._no_decay, rho)
        gate = xp.maximum(layer_norm(context) @ self.encoder_v, 0)
        kept = dropout_mask(fired, dropout, seed) / x.dtype.type(1 - dropout) if dropout else 1
        update = (fired * gate * kept @ self._decoders).sum(1)
        output = layer_norm(x + layer_norm(update))
        return Results(output, rho, context, update, query, fired, gate, kept)

    def backward(
        self,
        x: Array,
        rho: Array,
        positions: Array,
        grad_output: Array,
        grad_rho: Array,
        dropout: float = 0.0,
        seed: int = 0,
    ) -> Gradients:
        _, _, context, update, query, fired, gate, kept = self.forward(
            x, rho, positions, dropout, seed
        )
        rows, d_sum = x[:, None], _through_norm(x + layer_norm(update), grad_output)
        d_update = _through_norm(update, d_sum)[:, None]
        d_product = d_update @ self._decoders.swapaxes(1, 2) * kept
        d_gate = d_product * fired * (gate > 0)
        d_context = _through_norm(context, d_gate @ self.encoder_v.swapaxes(1, 2))
        d_query, d_value, _, d_rho = recurrent.backward(
            query, rows, self._no_decay, rho, d_context, grad_rho
        )
        d_fired = (d_product * gate + rope(d_query, positions, self.theta, -1)) * (fired > 0)
        return Gradients(
            d_sum + d_value[:, 0] + (d_fired @ self.encoder.swapaxes(1, 2)).sum(1),
            _over_tokens(rows, d_fired),
            _over_tokens(layer_norm(context), d_gate),
            _over_tokens(fired * gate * kept, d_update).reshape(self.decoder.shape),
            d_rho,
        )

    @property
    def _decoders(self) -> Array:
        heads, width, neurons = self.encoder.shape
        return self.decoder.reshape(heads, neurons, width)

    @property
    def _no_decay(self) -> Array:
        return namespace(self.encoder).ones(len(self.encoder), self.encoder.dtype)
