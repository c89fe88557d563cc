"""`dragonrt.gdn_recurrence`: the packed layer, from the convolution's output to the gated norm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.gdn import choose, validate
from dragonrt.ops.gdn.choose import Kernels
from dragonrt.ops.gdn.forward.launches import forward, tensor_core_type
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages.norm import GatedNorm, RawScales, norm_gate
from dragonrt.reference import gdn as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32
from dragonrt.runtime.layout import Array, Layout, Scalar, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div
from dragonrt.runtime.streams import Stream


class RecurrenceResult(NamedTuple):
    y: Array
    y16: Array


def gdn_recurrence(
    state: Array,
    h: Array,
    g: Array,
    beta: Array,
    z: Array,
    gamma: Array,
    *,
    eps: float = 1e-5,
    gate: str = "sigmoid",
    head_map: str = "cyclic",
    precision: str = "highest",
    algorithm: str = "auto",
    out: Array = None,
    out16: Array = None,
    stream: Stream = None,
) -> RecurrenceResult:
    """One sequence through the gated delta rule, an RMS norm and an output gate.

    With o the output of `gated_delta_rule`, y = o rsqrt(mean(o^2) + eps) gamma sigmoid(z).
    Returns y [T,Hv,S] in float32 and y16, the same rounded to float16.

    Args:
        state: float32 [S,Hv,S] = [key index, value head, value index], updated in place.
        h: [T,(2 Hk + Hv) S]: q, then k, then v, with q and k already normalised.
        g, beta: [T,Hv], as in `gated_delta_rule`.
        z: [T,Hv,S], of h's type.
        gamma: [S].
        gate: "silu" gates by z sigmoid(z).
        head_map, precision, algorithm, stream: as in `gated_delta_rule`.
        out, out16: arrays to receive y and y16.
    """
    arguments = state, h, g, beta, z, gamma, eps, out, out16
    options = gate, head_map, precision, algorithm
    return RecurrenceResult(*RECURRENCE.run(arguments, options, stream))


class Arguments(NamedTuple):
    state: Layout
    h: Layout
    g: Layout
    beta: Layout
    z: Layout
    gamma: Layout
    eps: Scalar
    out: Layout
    out16: Layout


class Options(NamedTuple):
    gate: str = "sigmoid"
    head_map: str = "cyclic"
    precision: str = "highest"
    algorithm: str = "auto"


class _Recurrence(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "out", "out16"
    updates = ("state",)
    number_checks = {"eps": validate.epsilon}

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        size, heads, _ = checks.rank(x.state, "S,Hv,S")
        rows = checks.rank(x.h, "T,(2*Hk+Hv)*S")[0], heads, size
        return [Result("T,Hv,S", rows, dtype) for dtype in (working_type(x.h, x.state), FLOAT16)]

    def check(self, x: Arguments, options: Options) -> None:
        validate.options(options.head_map, options.precision, options.algorithm)
        checks.one_of("gate", options.gate, validate.GATES)
        (size, heads, _), (tokens, width) = x.state.shape, x.h.shape
        checks.state_dtype(x.state)
        checks.shape(x.state, "S,Hv,S", (size, heads, size))
        validate.head_size("state", size)
        checks.floating(x.h)
        key_heads, rest = divmod(width - heads * size, 2 * size)
        if rest or key_heads < 1:
            raise ValueError(
                f"h: expected a width of (2*Hk + {heads}) * {size} for this state, got {width}"
            )
        validate.head_counts("state", key_heads, heads)
        validate.token_count("h (tokens times heads)", tokens * heads)
        validate.gates(x.g, x.beta, "T,Hv", (tokens, heads))
        checks.floating(x.gamma)
        checks.shape(x.gamma, "S", (size,))
        checks.dtype(x.z, x.h.dtype)
        checks.shape(x.z, "T,Hv,S", (tokens, heads, size))

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        size, precision = x.state.shape[0], options.precision
        design = choose.design(script.target, x.h.dtype, (size, size), options.algorithm, precision)
        norm = GatedNorm(x.z.batched(), x.gamma, x.eps, options.gate == "silu", x.out16.batched())
        if design.kernels is Kernels.SM90_FP32:
            forward(script, design, _rule(x, x.out, size**-0.5, options), precision, norm)
            return
        # The raw output waits for its norm in y or, from tensor cores, in the memory of y16, which
        # halves its bytes.
        raw, scales = x.out, None
        if design.kernels is not Kernels.MULTIPLY_ADD:
            raw = x.out16._replace(dtype=tensor_core_type(x.h.dtype))
        if raw.dtype == FLOAT16:
            chunk = choose.SM90_CHUNK if design.kernels is Kernels.SM90 else choose.SM80_CHUNK
            shape = ceil_div(raw.shape[0], chunk), raw.shape[1], ceil_div(size, 16)
            scales = RawScales(script.scratch(FLOAT32, *shape), chunk)
        rule = _rule(x, raw, 1.0, options)._replace(out_scales=scales.factors if scales else None)
        forward(script, design, rule, precision)
        norm_gate(script, rule.out, norm, rule.sequences, x.out.batched(), size**-0.5, scales)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        y, x.state[...] = reference.gdn_recurrence(
            *x[:6],
            eps=x.eps,
            gate=options.gate,
            head_map=options.head_map,
            dtype=working_type(x.h, x.state),
        )
        return y, y


def _rule(x: Arguments, out: Layout, scale: float, options: Options) -> Rule:
    """The delta rule on views of h and of the state."""
    (tokens, heads, size), (by_token, by_channel) = x.z.shape, x.h.strides
    all_heads = x.h.shape[1] // size
    key_heads = (all_heads - heads) // 2
    h = x.h.view((1, tokens, all_heads, size), (0, by_token, size * by_channel, by_channel))
    q, k, v = (h.sliced(2, i * key_heads, n) for i, n in enumerate((key_heads, key_heads, heads)))
    state = x.state.permuted(1, 0, 2).batched()
    arrays = q, k, v, x.g.batched(), x.beta.batched(), out.batched(), state, state
    return Rule(*arrays, Sequences(1, tokens), scale, False, options.head_map == "cyclic")


RECURRENCE = _Recurrence()
