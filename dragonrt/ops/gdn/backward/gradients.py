"""`dragonrt.gated_delta_rule_backward`."""

from collections.abc import Mapping
from typing import NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, Plan, layouts_of, take
from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.backward import hopper, portable
from dragonrt.ops.gdn.backward.steps import Arrays, Options
from dragonrt.ops.host import working_type
from dragonrt.ops.script import Script, refs
from dragonrt.reference import gdn_backward as reference
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.arrays import Array, Layout, dense_layout
from dragonrt.runtime.device import Device, Stream, cached_plan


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
    stream: Stream = None,
) -> DeltaRuleGradients:
    """The gradients of `gated_delta_rule`'s (q, k, v, g, beta, initial_state), each like its input.

    It needs nothing from the forward call but that call's arguments. Without `initial_state` that
    gradient is None. Tokens after the last packed sequence get zeros.

    Args:
        q, k: [B,T,Hk,K]. v: [B,T,Hv,V]. g, beta: [B,T,Hv]. initial_state: [N,Hv,K,V].
        grad_output: [B,T,Hv,V], the output's gradient, of the output's type.
        grad_state: float32, the final state's gradient, laid out like a state; zeros by default.
        precision: "fast" lets float32 inputs be rounded to a 10-bit mantissa; their range stays.
        algorithm: "chunk_mma" runs on tensor cores, as "auto" does from 8.0 on. The forward's
            other names all mean the chunk form in float32 multiply-adds.

    The other arguments are the forward call's.
    """
    validate.options(head_map, precision, algorithm)
    checks.one_of("state_layout", state_layout, validate.STATE_LAYOUTS)
    if scale is not None:
        scale = checks.finite_number("scale", scale)
    required = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "grad_output": grad_output}
    tensors = take(required, initial_state=initial_state, grad_state=grad_state)
    offsets, host_offsets, packed = validate.offsets(cu_seqlens, tensors["q"].layout)
    flags = bool(normalize_qk), head_map == "cyclic", precision, algorithm
    plan = _plan(layouts_of(tensors), packed, state_layout == "vk", scale, flags)
    if plan.device and host_offsets is not None:
        with plan.device.on(stream):
            offsets = validate.uploaded(plan.device, host_offsets)
    if offsets:
        tensors["cu_seqlens"] = offsets

    def on_host(arrays: Mapping[str, Array]) -> tuple[Array, ...]:
        return reference.gated_delta_rule_backward(
            **arrays,
            scale=scale,
            cu_seqlens=host_offsets,
            normalize_qk=bool(normalize_qk),
            head_map=head_map,
            state_layout=state_layout,
            dtype=working_type(*arrays.values()),
        )

    return DeltaRuleGradients(*plan.execute(tensors, stream, on_host))


@cached_plan
def _plan(
    named: NamedLayouts,
    packed: Layout | None,
    swapped: bool,
    scale: float | None,
    flags: tuple[bool, bool, str, str],
) -> Plan:
    given = dict(named)
    device = checks.common_device({**given, "cu_seqlens": packed})
    q, v, grad = given["q"], given["v"], given["grad_output"]
    validate.sequences(q, given["k"], v, given["g"], given["beta"])
    checks.dtype("grad_output", grad, q.dtype)
    checks.shape("grad_output", grad, "B,T,Hv,V", v.shape)
    states = {name: given.get(name) for name in ("initial_state", "grad_state")}
    validate.states(states, q, v, packed, swapped)
    results = {
        f"{name}_gradient": (x := given.get(name)) and dense_layout(device, x.shape, x.dtype)
        for name in DeltaRuleGradients._fields
    }

    def script(device: Device) -> Script:
        x = refs({**given, **results, "cu_seqlens": packed})
        for name in (*states, "initial_state_gradient") if swapped else ():
            x[name] = x[name] and x[name].transposed()
        options = Options(q.shape[3] ** -0.5 if scale is None else scale, *flags)
        return write_script(
            device.arch,
            device.multiprocessors,
            Arrays._make(x[name] for name in Arrays._fields),
            options,
        )

    return Plan.of(device, results, script)


def write_script(arch: Arch, multiprocessors: int, x: Arrays, options: Options) -> Script:
    """Picks the design. A sequence's bits must not depend on lengths or the batch."""
    if hopper.serves(arch, x, options):
        return hopper.script(multiprocessors, x, options)
    return portable.script(arch, x, options)
