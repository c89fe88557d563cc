"""`dragonrt.gated_delta_rule_backward`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.backward.arguments import Arguments, Options
from dragonrt.ops.gdn.backward.launches import backward
from dragonrt.ops.gdn.sequences import find_sequences
from dragonrt.reference import gdn_backward as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.layout import Array, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream


class DeltaRuleGradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    initial_state: Array


def gated_delta_rule_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    grad_output: Array,
    *,
    grad_state: Array = None,
    scale: float | None = None,
    initial_state: Array = None,
    cu_seqlens: Array = None,
    normalize_qk: bool = False,
    head_map: str = "grouped",
    state_layout: str = "kv",
    precision: str = "highest",
    algorithm: str = "auto",
    split_sequence: bool = False,
    stream: Stream = None,
) -> DeltaRuleGradients:
    """The gradients of `gated_delta_rule`'s (q, k, v, g, beta, initial_state), each like its input.

    It needs nothing from the forward call but that call's arguments. Without `initial_state` that
    gradient is None. Tokens outside every packed sequence get zeros.

    Args:
        q, k: [B,T,Hk,K]. v: [B,T,Hv,V]. g: [B,T,Hv] or [B,T,Hv,K]. beta: [B,T,Hv].
        initial_state: [N,Hv,K,V].
        grad_output: [B,T,Hv,V], the output's gradient, of the output's type.
        grad_state: float32, the final state's gradient, laid out like a state; zeros by default.
        precision: accepted so that both calls can share their keywords. "fast" runs the same
            kernels as "highest", and gives the same bits.
        algorithm: "chunk_mma" runs on tensor cores, as "auto" does from 8.0 on. The forward's
            other names all mean the chunk form in float32 multiply-adds.
        split_sequence: as in the forward call, but the two need not agree.

    The other arguments are the forward call's.
    """
    offsets = None if cu_seqlens is None else validate.index_array("cu_seqlens", cu_seqlens)
    arguments = q, k, v, g, beta, grad_output, initial_state, grad_state, offsets, scale
    options = head_map, state_layout, precision, algorithm, bool(normalize_qk), bool(split_sequence)
    return DeltaRuleGradients(*DELTA_RULE_BACKWARD.run(arguments, options, stream))


class _Backward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = tuple(f"{name}_gradient" for name in DeltaRuleGradients._fields)
    uploads = ("cu_seqlens",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return list(map(like, (*x[:5], x.initial_state)))

    def check(self, x: Arguments, options: Options) -> None:
        head_map, state_layout, precision, algorithm = options[:4]
        validate.options(head_map, precision, algorithm, state_layout)
        validate.rows(x.q, x.k, x.v, x.g, x.beta)
        validate.serves(algorithm, x.g)
        checks.dtype(x.grad_output, x.q.dtype)
        checks.shape(x.grad_output, "B,T,Hv,V", x.v.shape)
        validate.states(x.q, x.v, x.cu_seqlens, state_layout, x.initial_state, x.grad_state)

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.q, "B,T,Hk,K")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        if options.state_layout == "vk":
            states = "initial_state", "grad_state", "initial_state_gradient"
            x = x._replace(**{name: (y := getattr(x, name)) and y.transposed() for name in states})
        by_token = x.q_gradient, x.k_gradient, x.v_gradient, x.g_gradient, x.beta_gradient
        backward(script, x, find_sequences(script, x.cu_seqlens, *by_token), options)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        return reference.gated_delta_rule_backward(
            *x[:6],
            grad_state=x.grad_state,
            scale=x.scale,
            initial_state=x.initial_state,
            cu_seqlens=x.cu_seqlens,
            normalize_qk=options.normalize_qk,
            head_map=options.head_map,
            state_layout=options.state_layout,
            dtype=working_type(*x[:8]),
        )


DELTA_RULE_BACKWARD = _Backward()
