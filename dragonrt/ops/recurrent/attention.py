"""`dragonrt.recurrent_attention` and its backward pass."""

from collections.abc import Mapping
from typing import NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, Plan, layouts_of, take
from dragonrt.ops.matmul.choose import Target
from dragonrt.ops.recurrent import arguments, backward, forward, sweep
from dragonrt.ops.recurrent.steps import Setting
from dragonrt.ops.script import Ref, Script, refs
from dragonrt.reference import recurrent as reference
from dragonrt.runtime.arrays import Array, Layout
from dragonrt.runtime.device import Device, Stream, cached_plan
from dragonrt.runtime.dtypes import FLOAT32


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
    checks.one_of("precision", precision, checks.PRECISIONS)
    tensors = take({"query": query, "value": value}, decay=decay, rho=rho, out=out, rho_out=rho_out)
    in_place = (
        rho is not None
        and rho_out is not None
        and tensors["rho"].address == tensors["rho_out"].address
    )
    plan = _plan_forward(layouts_of(tensors), precision, bool(return_state), in_place)
    checks.apart(tensors, arguments.WRITTEN)
    return AttentionResult(*plan.execute(tensors, stream, _forward_on_host))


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
    checks.one_of("precision", precision, checks.PRECISIONS)
    required = {"query": query, "value": value, "grad_context": grad_context}
    tensors = take(required, decay=decay, rho=rho, grad_rho=grad_rho)
    plan = _plan_backward(layouts_of(tensors), precision)
    return AttentionGradients(*plan.execute(tensors, stream, _backward_on_host))


def _check(layouts: Mapping[str, Layout], return_state: bool = True) -> arguments.Problem:
    problem = arguments.problem(layouts, return_state)
    if "decay" in layouts:
        checks.shape("decay", layouts["decay"], "H", (problem.heads,))
    return problem


def _setting(device: Device, query: Ref, decay: Ref | None, precision: str) -> Setting:
    exact = query.layout.dtype == FLOAT32 and precision == "highest"
    return Setting(Target.of(device), query.layout.dtype, exact, decay)


@cached_plan
def _plan_forward(named: NamedLayouts, precision: str, return_state: bool, in_place: bool) -> Plan:
    layouts = dict(named)
    problem = _check(layouts, return_state)
    results = problem.outputs(layouts, ("rho",), return_state)

    def script(device: Device) -> Script:
        x = refs(layouts | results)
        after = x["rho"] if in_place else x["rho_out"]
        arrays = sweep.Arrays(x["query"], x["value"], x["out"], x["rho"], after)
        return forward.script(_setting(device, x["query"], x["decay"], precision), arrays)

    return Plan.of(problem.device, results, script)


@cached_plan
def _plan_backward(named: NamedLayouts, precision: str) -> Plan:
    layouts = dict(named)
    problem = _check(layouts)
    results = problem.gradients(layouts, AttentionGradients._fields)

    def script(device: Device) -> Script:
        x = refs(layouts | results)
        arrays = backward.Arrays._make(x[name] for name in backward.Arrays._fields)
        return backward.script(_setting(device, x["query"], x["decay"], precision), arrays)

    return Plan.of(problem.device, results, script)


def _forward_on_host(arrays: Mapping[str, Array]) -> tuple[Array, ...]:
    return reference.chunk_form(*arguments.on_host(arrays, "query", "value", "decay", "rho"))


def _backward_on_host(arrays: Mapping[str, Array]) -> tuple[Array, ...]:
    names = *AttentionGradients._fields, "grad_context", "grad_rho"
    return reference.backward(*arguments.on_host(arrays, *names))
