"""The delta-rule layer and its gradients, computed in `dtype` on valid arguments."""

from typing import Any, NamedTuple

import numpy as np

from dragonrt.reference import gdn, gdn_backward, gdn_parts
from dragonrt.reference.arrays import Array, namespace

QK_EPS = 1e-6


class Forward(NamedTuple):
    """The results, and then what the backward pass needs."""

    output: Array
    history: Array
    state: Array
    o: Array  # the delta rule's output
    h: Array  # q, k and v
    g: Array
    beta: Array


class Gradients(NamedTuple):
    x: Array
    a: Array
    b: Array
    z: Array
    conv_weight: Array
    conv_bias: Array
    a_log: Array
    dt_bias: Array
    gamma: Array
    history: Array
    initial_state: Array


class Terms(Gradients):
    """The gradients, with those of a_log and dt_bias not yet summed over the tokens."""

    def summed(self) -> Gradients:
        return Gradients(*self)._replace(
            a_log=self.a_log.sum((0, 1)), dt_bias=self.dt_bias.sum((0, 1))
        )


class Layer(NamedTuple):
    conv_weight: Array
    a_log: Array
    dt_bias: Array
    gamma: Array
    key_heads: int
    conv_bias: Array = None
    gate: str = "silu"
    eps: float = 1e-6
    beta_scale: float = 1.0
    lower_bound: float | None = None
    head_map: str = "grouped"
    dtype: Any = np.float64

    def forward(
        self,
        x: Array,
        a: Array,
        b: Array,
        z: Array,
        *,
        cu_seqlens: Any = None,
        history: Array = None,
        initial_state: Array = None,
    ) -> Forward:
        h, g, beta, history = self.before_rule(x, a, b, history, cu_seqlens)
        o, state = gdn.gated_delta_rule(
            *self.split(h), g, beta, **self._rule(initial_state, cu_seqlens)
        )
        output, inside = namespace(x).zeros_like(o), _inside(cu_seqlens)
        norm = z[inside], self.gamma, self.eps, self.gate
        output[inside] = gdn.norm_and_gate(o[inside], *norm)
        return Forward(output, history, state, o, h, g, beta)

    def backward(
        self,
        x: Array,
        a: Array,
        b: Array,
        z: Array,
        grad_output: Array,
        *,
        cu_seqlens: Any = None,
        history: Array = None,
        initial_state: Array = None,
        grad_history: Array = None,
        grad_state: Array = None,
    ) -> Terms:
        xp, inside = namespace(x), _inside(cu_seqlens)
        given = {"cu_seqlens": cu_seqlens, "history": history, "initial_state": initial_state}
        o, h, g, beta = self.forward(x, a, b, z, **given)[3:]
        grad_o, grad_z, grad_a, grad_b, a_log_terms = map(xp.zeros_like, (o, o, g, beta, beta))
        norm = z[inside], self.gamma, self.eps, self.gate
        grad_o[inside], grad_z[inside], grad_gamma = gdn_parts.norm_and_gate_backward(
            o[inside], *norm, grad_output[inside]
        )
        *grad_rows, grad_g, grad_beta, grad_initial = gdn_backward.gated_delta_rule_backward(
            *(*self.split(h), g, beta, grad_o),
            grad_state=grad_state,
            **self._rule(initial_state, cu_seqlens),
        )
        grad_a[inside], grad_b[inside], a_log_terms[inside] = gdn_parts.gates_backward(
            *(a[inside], b[inside], self.a_log, self.dt_bias, grad_g[inside], grad_beta[inside]),
            *(self.beta_scale, self.lower_bound),
        )
        flat = [y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]) for y in grad_rows]
        grad_x, grad_weight, grad_bias, grad_past = gdn_parts.conv_backward(
            *(self._convolution, x, history, cu_seqlens),
            *(xp.concatenate(flat, axis=2), grad_history, self.dtype),
        )
        return Terms(
            *(grad_x, grad_a, grad_b, grad_z, grad_weight),
            conv_bias=None if self.conv_bias is None else grad_bias,
            a_log=a_log_terms,
            dt_bias=grad_a,
            gamma=grad_gamma,
            history=None if history is None else grad_past,
            initial_state=grad_initial,
        )

    def before_rule(
        self, x: Array, a: Array, b: Array, history: Array, cu_seqlens: Any
    ) -> tuple[Array, Array, Array, Array]:
        """h, g, beta and the new history."""
        h, history = gdn_parts.conv(self._convolution, x, history, cu_seqlens, self.dtype)
        weights = self.a_log, self.dt_bias
        g, beta = gdn_parts.gates(a, b, *weights, self.dtype, self.beta_scale, self.lower_bound)
        return h, g, beta, history

    def split(self, h: Array) -> tuple[Array, Array, Array]:
        """q, k and v."""
        keys, rows = self.key_heads * self._key_size, h.shape[:2]
        q, k, v = namespace(h).split(h, [keys, 2 * keys], axis=2)
        q, k = (y.reshape(*rows, self.key_heads, self._key_size) for y in (q, k))
        return q, k, v.reshape(*rows, len(self.a_log), len(self.gamma))

    @property
    def _key_size(self) -> int:
        values = len(self.a_log) * len(self.gamma)
        return (len(self.conv_weight) - values) // (2 * self.key_heads)

    @property
    def _convolution(self) -> gdn_parts.Convolution:
        norm = self._key_size, 2 * self.key_heads, QK_EPS
        return gdn_parts.Convolution(self.conv_weight, self.conv_bias, *norm)

    def _rule(self, initial_state: Array, cu_seqlens: Any) -> dict[str, Any]:
        given = {"initial_state": initial_state, "cu_seqlens": cu_seqlens}
        return given | {"head_map": self.head_map, "dtype": self.dtype}


def _inside(cu_seqlens: Any) -> tuple[slice, slice]:
    """The tokens of all sequences. The others may hold anything."""
    tokens = slice(None) if cu_seqlens is None else slice(int(cu_seqlens[0]), int(cu_seqlens[-1]))
    return slice(None), tokens
