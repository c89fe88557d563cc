"""`dragonrt.rwkv8` and its backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.recurrent import common
from dragonrt.ops.recurrent.attention import BackwardOptions, Options
from dragonrt.ops.rwkv8 import launches
from dragonrt.ops.rwkv8.launches import BackwardArguments, ForwardArguments
from dragonrt.reference import rwkv8 as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream

_INPUTS = "query", "value", "decay", "rho", "rho_norm"


class Rwkv8Result(NamedTuple):
    context: Array
    rho: Array
    rho_norm: Array


class Rwkv8Gradients(NamedTuple):
    query: Array
    value: Array
    decay: Array
    rho: Array
    rho_norm: Array


def rwkv8(
    query: Array,
    value: Array,
    decay: Array,
    *,
    rho: Array = None,
    rho_norm: Array = None,
    precision: str = "highest",
    return_state: bool = True,
    out: Array = None,
    rho_out: Array = None,
    rho_norm_out: Array = None,
    stream: Stream = None,
) -> Rwkv8Result:
    """The normalised RWKV-8 recurrence. Returns (context, final rho, final rho_norm).

    Per head and token, with eps = 1e-6:

        context = sum_l q[l] / (sum(q) + eps) * rho[l] / (rho_norm[l] + eps)
        rho[l] = decay[l] rho[l] + q[l] v;   rho_norm[l] = decay[l] rho_norm[l] + q[l]

    Args:
        query: [B,H,T,L], at least 0; float32, float16 or bfloat16.
        value: [B,1 or H,T,E], of the same type. The context is [B,H,T,E].
        decay: [H,L] or [1,H,L], factors from 0 to 1.
        rho, rho_norm: float32 [B,H,L,E] and [B,H,L]. Give both, or neither for zeros.
        precision: "highest" or "fast", which differ in the backward pass alone.
        return_state: if false, the final states are not written, and are None.
        out, rho_out, rho_norm_out: arrays to write to. The last two may be the incoming states.
        stream: CuPy's current stream by default. The call only enqueues.
    """
    arrays = query, value, decay, rho, rho_norm, out, rho_out, rho_norm_out
    return Rwkv8Result(*RWKV8.run(arrays, (precision, bool(return_state)), stream))


def rwkv8_backward(
    query: Array,
    value: Array,
    decay: Array,
    grad_context: Array,
    *,
    rho: Array = None,
    rho_norm: Array = None,
    grad_rho: Array = None,
    grad_rho_norm: Array = None,
    precision: str = "highest",
    stream: Stream = None,
) -> Rwkv8Gradients:
    """The gradients of `rwkv8`'s (query, value, decay, rho, rho_norm), each like its input.

    query [B,H,T,L], value [B,1 or H,T,E], decay [H,L] and the states are the forward call's.
    `grad_context` [B,H,T,E], `grad_rho` [B,H,L,E] and `grad_rho_norm` [B,H,L] are those of its
    results; the last two are zeros by default. States left as None have the gradient None.
    """
    arrays = query, value, decay, grad_context, rho, rho_norm, grad_rho, grad_rho_norm
    return Rwkv8Gradients(*RWKV8_BACKWARD.run(arrays, (precision,), stream))


class _Forward(Operation[ForwardArguments, Options]):
    arguments, options = ForwardArguments, Options
    results = "out", "rho_out", "rho_norm_out"
    in_place = {"rho_out": "rho", "rho_norm_out": "rho_norm"}

    def shapes(self, x: ForwardArguments, options: Options) -> Sequence[Result | None]:
        context, inputs = common.context(x.query, x.value), (x.query, x.rho, x.rho_norm)
        if not options.return_state:
            return context, None, None
        rho = common.rho(x.query, x.value, common.state_type(x.rho_out, *inputs))
        return context, rho, common.rho_norm(x.query, common.state_type(x.rho_norm_out, *inputs))

    def check(self, x: ForwardArguments, options: Options) -> None:
        common.check_rows(x.query, x.value, None, options.precision)
        _check_others(x, x.rho_out, x.rho_norm_out)

    def launches(self, script: Script, x: ForwardArguments, options: Options) -> None:
        launches.forward(script, x)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        return reference.token_loop(*common.on_host(x, *_INPUTS))


class _Backward(Operation[BackwardArguments, BackwardOptions]):
    arguments, options = BackwardArguments, BackwardOptions
    results = tuple(f"{name}_gradient" for name in _INPUTS)

    def shapes(self, x: BackwardArguments, options: BackwardOptions) -> Sequence[Result | None]:
        return [like(getattr(x, name)) for name in _INPUTS]

    def check(self, x: BackwardArguments, options: BackwardOptions) -> None:
        common.check_rows(x.query, x.value, x.grad_context, options.precision)
        _check_others(x, x.grad_rho, x.grad_rho_norm)

    def launches(self, script: Script, x: BackwardArguments, options: BackwardOptions) -> None:
        launches.backward(script, x, x.query.dtype == FLOAT32 and options.precision == "highest")

    def on_host(self, x: Any, options: BackwardOptions) -> Sequence[Array]:
        names = *_INPUTS, "grad_context", "grad_rho", "grad_rho_norm"
        return reference.backward(*common.on_host(x, *names))


def _check_others(
    x: ForwardArguments | BackwardArguments, like_rho: Layout | None, like_norm: Layout | None
) -> None:
    common.check_states(common.rho(x.query, x.value, FLOAT32), x.rho, like_rho)
    common.check_states(common.rho_norm(x.query, FLOAT32), x.rho_norm, like_norm)
    if (x.rho is None) != (x.rho_norm is None):
        missing, given = ("rho", "rho_norm") if x.rho is None else ("rho_norm", "rho")
        raise ValueError(
            f"{missing}: expected an array beside {given}, got None. The two are one state, read "
            f"as rho / rho_norm: pass both or neither"
        )
    checks.floating(x.decay)
    shape = x.query.shape[1], x.query.shape[3]
    if x.decay.shape not in (shape, (1, *shape)):
        raise ValueError(
            f"decay: expected shape [H,L] or [1,H,L] with [H,L] = {list(shape)}, "
            f"got {list(x.decay.shape)}"
        )


RWKV8, RWKV8_BACKWARD = _Forward(), _Backward()
