"""`dragonrt.gated_delta_rule`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import choose, validate
from dragonrt.ops.gdn.forward.launches import forward
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.sequences import find_sequences
from dragonrt.reference import gdn as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.layout import Array, Layout, Scalar, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream


class DeltaRuleResult(NamedTuple):
    output: Array
    state: Array


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array = None,
    cu_seqlens: Array = None,
    normalize_qk: bool = False,
    head_map: str = "grouped",
    state_layout: str = "kv",
    precision: str = "highest",
    algorithm: str = "auto",
    split_sequence: bool = False,
    return_state: bool = True,
    out: Array = None,
    state_out: Array = None,
    stream: Stream = None,
) -> DeltaRuleResult:
    """The gated delta rule over whole sequences. Returns (output, final state).

    Per value head and token, with the state S [K,V]:

        S = exp(g) S;   S += k (x) beta (v - k S);   o = scale q S

    Args:
        q, k: [B,T,Hk,K], float32, float16 or bfloat16; K from 1 to 256.
        v: [B,T,Hv,V], of the same type; Hv is a multiple of Hk. The output is like v.
        g: [B,T,Hv], the logarithm of the decay, at most 0; -inf resets the state. With
            [B,T,Hv,K], each row of the state has a decay of its own (Kimi's KDA).
        beta: [B,T,Hv], from 0 to 2.
        scale: K ** -0.5 by default.
        initial_state: float32 [N,Hv,K,V], zeros by default; N is B, or the packed sequences.
        cu_seqlens: [N+1] offsets, from 0, of N sequences packed into B = 1. Outputs outside
            them are zero.
        normalize_qk: multiply each row of q and k by rsqrt(sum of squares + 1e-6) first.
        head_map: value head n reads key head n // (Hv/Hk) ("grouped") or n % Hk ("cyclic").
        state_layout: "vk" makes the states [N,Hv,V,K].
        precision: "fast" lets float32 inputs be rounded to float16 for the tensor cores.
        algorithm: "auto", "token_pipe", "token_warp", "token_fast", "chunk_fma" or "chunk_mma".
        split_sequence: allows long sequences with few heads to be split among blocks, exactly.
            Their bits then depend on the batch and the length.
        return_state: if false, the final state is not written, and is None.
        out, state_out: arrays to write to. They may be v and initial_state.
        stream: CuPy's current stream by default. The call only enqueues.
    """
    offsets = None if cu_seqlens is None else validate.index_array("cu_seqlens", cu_seqlens)
    arguments = q, k, v, g, beta, initial_state, offsets, scale, out, state_out
    flags = bool(normalize_qk), bool(split_sequence), bool(return_state)
    options = head_map, state_layout, precision, algorithm, *flags
    return DeltaRuleResult(*DELTA_RULE.run(arguments, options, stream))


class Arguments(NamedTuple):
    q: Layout
    k: Layout
    v: Layout
    g: Layout
    beta: Layout
    initial_state: Layout | None
    cu_seqlens: Layout | None
    scale: Scalar | None
    out: Layout
    state_out: Layout | None


class Options(NamedTuple):
    head_map: str = "grouped"
    state_layout: str = "kv"
    precision: str = "highest"
    algorithm: str = "auto"
    normalize_qk: bool = False
    split_sequence: bool = False
    return_state: bool = True


class _DeltaRule(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "out", "state_out"
    in_place = {"out": "v", "state_out": "initial_state"}
    uploads = ("cu_seqlens",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        axes, shape = validate.state_shape(x.q, x.v, x.cu_seqlens, options.state_layout)
        dtype = x.state_out.dtype if x.state_out else working_type(x.q, x.initial_state)
        state = Result(axes, shape, dtype) if options.return_state else None
        return Result("B,T,Hv,V", x.v.shape, x.v.dtype), state

    def check(self, x: Arguments, options: Options) -> None:
        head_map, state_layout, precision, algorithm = options[:4]
        validate.options(head_map, precision, algorithm, state_layout)
        validate.rows(x.q, x.k, x.v, x.g, x.beta)
        validate.serves(algorithm, x.g)
        validate.states(x.q, x.v, x.cu_seqlens, state_layout, x.initial_state, x.state_out)

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.q, "B,T,Hk,K")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        first, last = x.initial_state, x.state_out
        if options.state_layout == "vk":
            first, last = first and first.transposed(), last and last.transposed()
        sizes, sequences = (x.q.shape[3], x.v.shape[3]), find_sequences(script, x.cu_seqlens, x.out)
        scale, cyclic = x.scale or sizes[0] ** -0.5, options.head_map == "cyclic"
        rule = Rule(*x[:5], x.out, first, last, sequences, scale, options.normalize_qk, cyclic)
        design = choose.design(
            script.target,
            x.q.dtype,
            sizes,
            options.algorithm,
            options.precision,
            by_channel=rule.by_channel,
            may_split=(rule.heads, sequences.tokens) if options.split_sequence else None,
        )
        forward(script, design, rule, options.precision)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        return reference.gated_delta_rule(
            *x[:5],
            scale=x.scale,
            initial_state=x.initial_state,
            cu_seqlens=x.cu_seqlens,
            normalize_qk=options.normalize_qk,
            head_map=options.head_map,
            state_layout=options.state_layout,
            dtype=working_type(x.q, x.initial_state if x.state_out is None else x.state_out),
        )


DELTA_RULE = _DeltaRule()
