"""`dragonrt.DeltaLayer`."""

from typing import NamedTuple

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.problem import checked_options
from dragonrt.reference.gdn_layer import Gradients
from dragonrt.runtime.layout import Array
from dragonrt.runtime.streams import Stream


class LayerResult(NamedTuple):
    output: Array
    history: Array
    state: Array


class LayerDefinition:
    """A layer's weights and options, whichever library's arrays it takes."""

    def __init__(
        self,
        conv_weight: Array,
        a_log: Array,
        dt_bias: Array,
        gamma: Array,
        *,
        key_heads: int,
        conv_bias: Array = None,
        gate: str = "silu",
        eps: float = 1e-6,
        beta_scale: float = 1.0,
        lower_bound: float | None = None,
        head_map: str = "grouped",
        precision: str = "highest",
        algorithm: str = "auto",
    ) -> None:
        self._weights = conv_weight, conv_bias, a_log, dt_bias, gamma
        self._options = checked_options(
            key_heads, gate, eps, beta_scale, lower_bound, head_map, precision, algorithm
        )


class DeltaLayer(LayerDefinition):
    """Everything between the projections of a linear-attention layer such as Qwen3.5's.

        q, k, v = silu(conv(x) + conv_bias), with each head of q and k normalised
        g = -exp(a_log) softplus(a + dt_bias);   beta = beta_scale sigmoid(b)
        o = gated_delta_rule(q, k, v, g, beta);  output = o rsqrt(mean(o^2) + eps) gamma silu(z)

    It refers to its weights, which may have any float type, and never copies them.

    Args:
        conv_weight, conv_bias: [C,W], W up to 16, and [C]. C is 2 Hk K + Hv V, which gives K.
        a_log, dt_bias, gamma: [Hv], [Hv] and [V].
        key_heads: Hk, which divides Hv.
        gate: "sigmoid" gates the output by sigmoid(z).
        beta_scale: from 0 to 2.
        lower_bound: at most 0. With it, g = lower_bound sigmoid(exp(a_log) (a + dt_bias)).
        head_map, precision, algorithm: as in `gated_delta_rule`.
    """

    def forward(
        self,
        x: Array,
        a: Array,
        b: Array,
        z: Array,
        *,
        cu_seqlens: Array = None,
        history: Array = None,
        initial_state: Array = None,
        return_state: bool = True,
        out: Array = None,
        stream: Stream = None,
    ) -> LayerResult:
        """Whole sequences. Returns (output, history, state); the last two continue them.

        Args:
            x: [B,T,C]. a, b: [B,T,Hv]. z: [B,T,Hv,V], of x's type. The output is like z.
            cu_seqlens: as in `gated_delta_rule`. No tap crosses from one sequence into the next.
            history: [N,C,W-1], the inputs before x, oldest first; zeros by default.
            initial_state: float32 [N,Hv,K,V]; zeros by default.
            return_state: if false, the new history and state are None.
            out: an array to write the output to.
            stream: CuPy's current stream by default. The call only enqueues.
        """
        offsets = validate.offsets_array(cu_seqlens)
        arguments = x, a, b, z, *self._weights, history, initial_state, offsets, out
        options = *self._options, bool(return_state)
        return LayerResult(*LAYER_FORWARD.run(arguments, options, stream)[:3])

    def backward(
        self,
        x: Array,
        a: Array,
        b: Array,
        z: Array,
        grad_output: Array,
        *,
        cu_seqlens: Array = None,
        history: Array = None,
        initial_state: Array = None,
        grad_history: Array = None,
        grad_state: Array = None,
        stream: Stream = None,
    ) -> Gradients:
        """The gradients of `forward`'s inputs, weights and states, each like its array or None.

        It needs nothing from the forward call but that call's arguments. `grad_output` [B,T,Hv,V],
        `grad_history` and `grad_state` are the gradients of its results; the last two may be None.
        """
        offsets = validate.offsets_array(cu_seqlens)
        inputs = x, a, b, z, *self._weights, history, initial_state, offsets
        arguments = *inputs, grad_output, grad_history, grad_state
        return Gradients(*LAYER_BACKWARD.run(arguments, self._options, stream))
