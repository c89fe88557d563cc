"""`dragonrt.DeltaLayer`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.prefill import LAYER_PREFILL
from dragonrt.ops.gdn.layer.problem import Options, checked_key_size, checked_options
from dragonrt.ops.gdn.layer.step import LAYER_STEP
from dragonrt.ops.gdn.pool import either
from dragonrt.ops.gdn.pool.operations import NEW_POOL
from dragonrt.ops.gdn.pool.state_pool import StatePool, arguments_of, with_log
from dragonrt.reference.gdn_layer import Gradients
from dragonrt.reference.gdn_pool import DECAYS, LogFormat
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import GPU_FLOATS
from dragonrt.runtime.layout import Array, Shape
from dragonrt.runtime.readers import shape_of
from dragonrt.runtime.streams import Stream

_MOST_SLOTS = 2**31 - 1
_MOST_BYTES = 2**44  # that one launch can zero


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
        self.weights = conv_weight, conv_bias, a_log, dt_bias, gamma
        self._options = checked_options(
            key_heads, gate, eps, beta_scale, lower_bound, head_map, precision, algorithm
        )

    def _new_pool(
        self, size: int, dtype: Any, shapes: Sequence[Shape], allocate: Callable[[int, str], Array]
    ) -> tuple[Array, str]:
        """Its memory and its format, from the shapes of conv_weight, a_log, gamma and dt_bias."""
        size = checks.integer("size", size, 0, _MOST_SLOTS)
        dtype, options = checks.dtype_argument("dtype", dtype, *GPU_FLOATS), Options(*self._options)
        *shapes, dt_bias = shapes
        if [len(shape) for shape in shapes] != [2, 1, 1]:
            raise ValueError(
                "conv_weight, a_log and gamma: expected shapes [C,W], [Hv] and [V], got "
                + ", ".join(str(list(shape)) for shape in shapes)
            )
        (channels, taps), (heads,), (value_size,) = shapes
        key_size = checked_key_size("conv_weight", channels, options.key_heads, heads, value_size)
        checks.integer("conv_weight's taps", taps, 1, validate.MAX_TAPS)
        sizes = options.key_heads, heads, key_size, value_size, taps
        if dt_bias not in ((heads,), (heads, key_size)):
            raise ValueError(
                f"dt_bias: expected shape [Hv] = [{heads}] or [Hv,K] = [{heads}, {key_size}], "
                f"got {list(dt_bias)}"
            )
        format = LogFormat(*sizes, options.head_map, dtype.name, DECAYS[len(dt_bias) == 2])
        each, text = format.record.itemsize, either.as_text(format)
        with suppress(MemoryError):
            if size * each <= _MOST_BYTES:
                return allocate(size, text), text
        raise ValueError(
            f"size: {size} slots of {each / 1e6:.1f} MB take {size * each / 1e9:.1f} GB, "
            "which is more than is free"
        )


class DeltaLayer(LayerDefinition):
    """Everything between the projections of a linear-attention layer such as Qwen3.5's.

        q, k, v = silu(conv(x) + conv_bias), with each head of q and k normalised
        g = -exp(a_log) softplus(a + dt_bias);   beta = beta_scale sigmoid(b)
        o = gated_delta_rule(q, k, v, g, beta);  output = o rsqrt(mean(o^2) + eps) gamma silu(z)

    It refers to its weights, which may have any float type, and never copies them.

    Args:
        conv_weight, conv_bias: [C,W], W up to 16, and [C]. C is 2 Hk K + Hv V, which gives K.
        a_log, gamma: [Hv] and [V].
        dt_bias: [Hv], or [Hv,K] for a decay by channel (Kimi's KDA). `a` is then [B,T,Hv,K].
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
        split_sequence: bool = False,
        return_state: bool = True,
        out: Array = None,
        stream: Stream = None,
    ) -> LayerResult:
        """Whole sequences. Returns (output, history, state); the last two continue them.

        Args:
            x: [B,T,C]. a: [B,T,Hv] or [B,T,Hv,K], as dt_bias has it. b: [B,T,Hv].
            z: [B,T,Hv,V], of x's type. The output is like z.
            cu_seqlens: as in `gated_delta_rule`. No tap crosses from one sequence into the next.
            history: [N,C,W-1], the inputs before x, oldest first; zeros by default.
            initial_state: float32 [N,Hv,K,V]; zeros by default.
            split_sequence: as in `gated_delta_rule`, for long sequences with few heads.
            return_state: if false, the new history and state are None.
            out: an array to write the output to.
            stream: CuPy's current stream by default. The call only enqueues.
        """
        offsets = validate.index_array("cu_seqlens", cu_seqlens)
        arguments = x, a, b, z, *self.weights, history, initial_state, offsets, out
        options = *self._options, bool(split_sequence), bool(return_state)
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
        split_sequence: bool = False,
        stream: Stream = None,
    ) -> Gradients:
        """The gradients of `forward`'s inputs, weights and states, each like its array or None.

        It needs nothing from the forward call but that call's arguments. `grad_output` [B,T,Hv,V],
        `grad_history` and `grad_state` are the gradients of its results; the last two may be None.
        """
        offsets = validate.index_array("cu_seqlens", cu_seqlens)
        inputs = x, a, b, z, *self.weights, history, initial_state, offsets
        arguments = *inputs, grad_output, grad_history, grad_state
        options = *self._options, bool(split_sequence)
        return Gradients(*LAYER_BACKWARD.run(arguments, options, stream))

    def new_pool(self, size: int, *, dtype: Any = "float32", stream: Stream = None) -> StatePool:
        """A zeroed pool where the weights are, with P = `size` states [P,Hv,K,V] of `dtype`.

        It logs recent tokens in place of writing the state at each step, and so can `rewind`.
        """
        weight, _, a_log, dt_bias, gamma = self.weights
        names = "conv_weight", "a_log", "gamma", "dt_bias"
        shapes = list(map(shape_of, (weight, a_log, gamma, dt_bias), names))

        def allocate(*options: Any) -> Array:
            return NEW_POOL.run((weight,), options, stream)[0]

        return with_log(StatePool, *self._new_pool(size, dtype, shapes, allocate))

    def prefill(
        self,
        x: Array,
        a: Array,
        b: Array,
        z: Array,
        pool: StatePool,
        *,
        slots: Array = None,
        cu_seqlens: Array = None,
        write_slots: Array = None,
        fresh: Array = None,
        split_sequence: bool = False,
        out: Array = None,
        stream: Stream = None,
    ) -> Array:
        """`forward` on N sequences of any lengths, each from its slot and into it.

        Args:
            slots: [N]; n by default. One outside the pool marks padding, whose output is zero.
            write_slots: [N], where the sequences end instead. Their starting slots are kept.
            fresh: bool [N]. Where it is true, a sequence starts from zeros, not from its slot.
        """
        arrays, format = arguments_of(pool)
        offsets = validate.index_array("cu_seqlens", cu_seqlens)
        arguments = x, a, b, z, *self.weights, *arrays, slots, write_slots, fresh, offsets, out
        options = *self._options, bool(split_sequence), True, False, format
        return LAYER_PREFILL.run(arguments, options, stream)[0]

    def step(
        self,
        x: Array,
        a: Array,
        b: Array,
        z: Array,
        pool: StatePool,
        *,
        slots: Array = None,
        write_slots: Array = None,
        out: Array = None,
        stream: Stream = None,
    ) -> Array:
        """`forward` on up to 8 tokens a row, in float32, each row from its slot and into it.

        Args:
            slots: [B], as in `prefill`.
            write_slots: [B] for the last history and state, or [B,T] for those after each token.
                Only a pool on the caller's arrays takes it.
        """
        arrays, format = arguments_of(pool)
        arguments = x, a, b, z, *self.weights, *arrays, slots, write_slots, out
        return LAYER_STEP.run(arguments, (*self._options, False, True, False, format), stream)[0]
