"""`dragonrt.recurrent_attention` and its backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.matmul.batched import Setting
from dragonrt.ops.recurrent import backward, common, forward, sweep
from dragonrt.ops.recurrent.params import pack_decay
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.reference import recurrent as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream


class AttentionResult(NamedTuple):
    context: Array
    rho: Array


class AttentionGradients(NamedTuple):
    query: Array
    value: Array
    decay: Array
    rho: Array


def recurrent_attention(
    query: Array,
    value: Array,
    *,
    decay: Array = None,
    rho: Array = None,
    precision: str = "highest",
    return_state: bool = True,
    out: Array = None,
    rho_out: Array = None,
    stream: Stream = None,
) -> AttentionResult:
    """Dragon Hatchling's attention, in which the query is the key. Returns (context, final rho).

    Per head and token:  context = q rho;   rho = decay (rho + q (x) v)

    Args:
        query: [B,H,T,L], float32, float16 or bfloat16.
        value: [B,1 or H,T,E], of the same type. The context is [B,H,T,E].
        decay: [H], factors from 0 to 1; ones by default.
        rho: float32 [B,H,L,E]; zeros by default.
        precision: "fast" lets float32 sums run longer on the tensor cores.
        return_state: if false, the final state is not written, and is None.
        out, rho_out: arrays to write to. `rho_out` may be `rho`.
        stream: CuPy's current stream by default. The call only enqueues.
    """
    arrays, options = (query, value, decay, rho, out, rho_out), (precision, bool(return_state))
    return AttentionResult(*ATTENTION.run(arrays, options, stream))


def recurrent_attention_backward(
    query: Array,
    value: Array,
    grad_context: Array,
    *,
    decay: Array = None,
    rho: Array = None,
    grad_rho: Array = None,
    precision: str = "highest",
    stream: Stream = None,
) -> AttentionGradients:
    """The gradients of `recurrent_attention`'s (query, value, decay, rho), each like its input.

    query [B,H,T,L], value [B,1 or H,T,E], decay [H] and rho [B,H,L,E] are the forward call's.
    `grad_context` [B,H,T,E] and `grad_rho` [B,H,L,E], zeros by default, are those of its results.
    An argument left as None has the gradient None.
    """
    arrays = query, value, grad_context, decay, rho, grad_rho
    return AttentionGradients(*ATTENTION_BACKWARD.run(arrays, (precision,), stream))


class Options(NamedTuple):
    precision: str = "highest"
    return_state: bool = True


class BackwardOptions(NamedTuple):
    precision: str = "highest"


class _ForwardArguments(NamedTuple):
    query: Layout
    value: Layout
    decay: Layout | None
    rho: Layout | None
    out: Layout
    rho_out: Layout | None


class _Forward(Operation[_ForwardArguments, Options]):
    arguments, options = _ForwardArguments, Options
    results = "out", "rho_out"
    in_place = {"rho_out": "rho"}

    def shapes(self, x: _ForwardArguments, options: Options) -> Sequence[Result | None]:
        context = common.context(x.query, x.value)
        rho = common.rho(x.query, x.value, common.state_type(x.rho_out, x.query, x.rho))
        return context, rho if options.return_state else None

    def check(self, x: _ForwardArguments, options: Options) -> None:
        common.check_rows(x.query, x.value, None, options.precision)
        common.check_states(common.rho(x.query, x.value, FLOAT32), x.rho, x.rho_out)
        _check_decay(x.decay, x.query)

    def launches(self, script: Script, x: _ForwardArguments, options: Options) -> None:
        steps = Steps(script, Setting.of(x.query.dtype, options.precision), pack_decay(x.decay))
        forward.launch(steps, sweep.Arrays(x.query, x.value, x.out, x.rho, x.rho_out))

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        return reference.chunk_form(*common.on_host(x, "query", "value", "decay", "rho"))


class _BackwardArguments(NamedTuple):
    query: Layout
    value: Layout
    grad_context: Layout
    decay: Layout | None
    rho: Layout | None
    grad_rho: Layout | None
    query_gradient: Layout
    value_gradient: Layout
    decay_gradient: Layout | None
    rho_gradient: Layout | None


class _Backward(Operation[_BackwardArguments, BackwardOptions]):
    arguments, options = _BackwardArguments, BackwardOptions
    results = _BackwardArguments._fields[6:]

    def shapes(self, x: _BackwardArguments, options: BackwardOptions) -> Sequence[Result | None]:
        return like(x.query), like(x.value), like(x.decay), like(x.rho)

    def check(self, x: _BackwardArguments, options: BackwardOptions) -> None:
        common.check_rows(x.query, x.value, x.grad_context, options.precision)
        common.check_states(common.rho(x.query, x.value, FLOAT32), x.rho, x.grad_rho)
        _check_decay(x.decay, x.query)

    def launches(self, script: Script, x: _BackwardArguments, options: BackwardOptions) -> None:
        steps = Steps(script, Setting.of(x.query.dtype, options.precision), pack_decay(x.decay))
        arrays = backward.Arrays._make([getattr(x, name) for name in backward.Arrays._fields])
        backward.launch(steps, arrays)

    def on_host(self, x: Any, options: BackwardOptions) -> Sequence[Array]:
        names = *AttentionGradients._fields, "grad_context", "grad_rho"
        return reference.backward(*common.on_host(x, *names))


def _check_decay(decay: Layout | None, query: Layout) -> None:
    if decay:
        checks.floating(decay)
        checks.shape(decay, "H", query.shape[1:2])


ATTENTION, ATTENTION_BACKWARD = _Forward(), _Backward()
