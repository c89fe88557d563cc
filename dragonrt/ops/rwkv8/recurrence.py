"""`dragonrt.rwkv8` and its backward pass."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, Plan, layouts_of, take
from dragonrt.ops.matmul.choose import Target
from dragonrt.ops.recurrent import arguments
from dragonrt.ops.rwkv8 import launches
from dragonrt.ops.script import Script, refs
from dragonrt.reference import rwkv8 as reference
from dragonrt.runtime.arrays import Array, Layout
from dragonrt.runtime.device import Device, Stream, cached_plan
from dragonrt.runtime.dtypes import FLOAT32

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
        rho, rho_norm: float32 [B,H,L,E] and [B,H,L]; zeros by default.
        precision: "highest" or "fast", which differ in the backward pass alone.
        return_state: if false, the final states are not written, and are None.
        out, rho_out, rho_norm_out: arrays to write to. The last two may be the incoming states.
        stream: CuPy's current stream by default. The call only enqueues.
    """
    checks.one_of("precision", precision, checks.PRECISIONS)
    tensors = take(
        {"query": query, "value": value, "decay": decay},
        rho=rho,
        rho_norm=rho_norm,
        out=out,
        rho_out=rho_out,
        rho_norm_out=rho_norm_out,
    )
    plan = _plan_forward(layouts_of(tensors), bool(return_state))
    checks.apart(tensors, arguments.WRITTEN)
    return Rwkv8Result(*plan.execute(tensors, stream, _forward_on_host))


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
    results; the last two are zeros by default. A state left as None has the gradient None.
    """
    checks.one_of("precision", precision, checks.PRECISIONS)
    tensors = take(
        {"query": query, "value": value, "decay": decay, "grad_context": grad_context},
        rho=rho,
        rho_norm=rho_norm,
        grad_rho=grad_rho,
        grad_rho_norm=grad_rho_norm,
    )
    plan = _plan_backward(layouts_of(tensors), precision)
    return Rwkv8Gradients(*plan.execute(tensors, stream, _backward_on_host))


def _check(layouts: Mapping[str, Layout], return_state: bool = True) -> arguments.Problem:
    problem, decay = arguments.problem(layouts, return_state), layouts["decay"]
    shape = problem.heads, problem.channels
    if decay.shape not in (shape, (1, *shape)):
        raise ValueError(
            f"decay: expected shape [H,L] or [1,H,L] with [H,L] = {list(shape)}, "
            f"got {list(decay.shape)}"
        )
    return problem


def _plan(
    device: Device | None,
    layouts: Mapping[str, Layout],
    results: Mapping[str, Layout | None],
    write: Callable[[Target, launches.Arrays], Script],
) -> Plan:
    x = refs({**layouts, **results})
    for name in ("decay", "decay_gradient"):
        if array := x[name]:
            x[name] = array._replace(
                layout=array.layout.view(array.shape[-2:], array.layout.strides[-2:])
            )
    return Plan.of(device, results, lambda card: write(Target.of(card), x))


@cached_plan
def _plan_forward(named: NamedLayouts, return_state: bool) -> Plan:
    layouts = dict(named)
    problem = _check(layouts, return_state)
    results = problem.outputs(layouts, ("rho", "rho_norm"), return_state)
    return _plan(problem.device, layouts, results, launches.forward)


@cached_plan
def _plan_backward(named: NamedLayouts, precision: str) -> Plan:
    layouts = dict(named)
    problem = _check(layouts)
    exact = layouts["query"].dtype == FLOAT32 and precision == "highest"
    write = partial(launches.backward, exact=exact)
    return _plan(problem.device, layouts, problem.gradients(layouts, _INPUTS), write)


def _forward_on_host(arrays: Mapping[str, Array]) -> tuple[Array, ...]:
    return reference.token_loop(*arguments.on_host(arrays, *_INPUTS))


def _backward_on_host(arrays: Mapping[str, Array]) -> tuple[Array, ...]:
    names = *_INPUTS, "grad_context", "grad_rho", "grad_rho_norm"
    return reference.backward(*arguments.on_host(arrays, *names))
