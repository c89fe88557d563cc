"""`dragonrt.gated_delta_rule`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops import checks
from dragonrt.ops.call import take
from dragonrt.ops.gdn import configs, validate
from dragonrt.ops.gdn.plan import Layouts, Plan
from dragonrt.ops.host import deliver, working_type
from dragonrt.reference import gdn as reference
from dragonrt.runtime.arrays import Array, Layout, Tensor, dense_layout
from dragonrt.runtime.device import Device, Stream, cached_plan

_WRITTEN = {"out": "v", "state_out": "initial_state"}


class DeltaRuleResult(NamedTuple):
    output: Array
    state: Array


class _Options(NamedTuple):
    normalize_qk: bool
    head_map: str
    state_layout: str
    precision: str
    algorithm: str
    split_sequence: bool
    return_state: bool


@dataclass(frozen=True)
class _Checked:
    """What follows from a call's layouts and options alone."""

    device: Device | None
    out: Layout
    state: Layout
    plan: Plan | None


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
        g: [B,T,Hv], the logarithm of the decay, at most 0; -inf resets the state.
        beta: [B,T,Hv], from 0 to 2.
        scale: K ** -0.5 by default.
        initial_state: float32 [N,Hv,K,V], zeros by default; N is B, or the packed sequences.
        cu_seqlens: [N+1] offsets, from 0, of N sequences packed into B = 1. Outputs after the
            last one are zero.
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
    validate.options(head_map, precision, algorithm)
    checks.one_of("state_layout", state_layout, validate.STATE_LAYOUTS)
    tensors = take(
        {"q": q, "k": k, "v": v, "g": g, "beta": beta},
        out=out,
        initial_state=initial_state,
        state_out=state_out,
    )
    inputs = tensors["q"], tensors["k"], tensors["v"], tensors["g"], tensors["beta"]
    output, state_in, final = map(tensors.get, ("out", "initial_state", "state_out"))
    offsets, host_offsets, offsets_layout = validate.offsets(cu_seqlens, inputs[0].layout)
    options = _Options(
        bool(normalize_qk),
        head_map,
        state_layout,
        precision,
        algorithm,
        bool(split_sequence),
        bool(return_state),
    )
    checked = _check(
        options,
        *[x.layout for x in inputs],
        output and output.layout,
        state_in and state_in.layout,
        final and final.layout,
        offsets_layout,
    )
    key_size = inputs[0].layout.shape[3]
    scale = key_size**-0.5 if scale is None else checks.finite_number("scale", scale)
    if offsets is not None:
        tensors["cu_seqlens"] = offsets
    checks.apart(tensors, _WRITTEN)

    device, plan = checked.device, checked.plan
    if device is None or plan is None:
        return _on_host(checked, options, inputs, output, state_in, final, host_offsets, scale)
    with device.on(stream) as handle:
        if host_offsets is not None:
            offsets = validate.uploaded(device, host_offsets)
        output = output or device.empty(checked.out)
        if final is None and return_state:
            final = device.empty(checked.state)
        plan.enqueue(handle, inputs, output, state_in, final, offsets, scale)
    return DeltaRuleResult(output.array, final and final.array)


@cached_plan
def _check(
    options: _Options,
    q: Layout,
    k: Layout,
    v: Layout,
    g: Layout,
    beta: Layout,
    out: Layout | None,
    state_in: Layout | None,
    state_out: Layout | None,
    offsets: Layout | None,
) -> _Checked:
    states = {"initial_state": state_in, "state_out": state_out}
    device = checks.common_device(
        {"q": q, "k": k, "v": v, "g": g, "beta": beta, "out": out, "cu_seqlens": offsets, **states}
    )
    validate.sequences(q, k, v, g, beta)
    swapped = options.state_layout == "vk"
    state_shape = validate.states(states, q, v, offsets, swapped)
    if state_out is not None:
        if not options.return_state:
            raise ValueError("state_out: expected None with return_state=False, got an array")
        checks.not_broadcast("state_out", state_out)
    if out is not None:
        checks.output("out", out, q.dtype, "B,T,Hv,V", v.shape)

    out = out or dense_layout(device, v.shape, v.dtype)
    state = state_out or dense_layout(device, state_shape, working_type(q, state_in))
    if device is None:
        return _Checked(None, out, state, None)
    algorithm = configs.resolve(
        options.algorithm, device.arch, q.dtype, (q.shape[3], v.shape[3]), options.precision
    )
    kv_in, kv_out = (
        x.transposed() if x and swapped else x
        for x in (state_in, state if options.return_state else None)
    )
    layouts = Layouts(q, k, v, g, beta, out, kv_in, kv_out, offsets)
    plan = Plan(
        device,
        layouts,
        algorithm,
        options.normalize_qk,
        options.head_map == "cyclic",
        options.precision,
        may_split=options.split_sequence,
    )
    return _Checked(device, out, state, plan)


def _on_host(
    checked: _Checked,
    options: _Options,
    inputs: tuple[Tensor, ...],
    out: Tensor | None,
    state_in: Tensor | None,
    state_out: Tensor | None,
    offsets: np.ndarray[Any, Any] | None,
    scale: float,
) -> DeltaRuleResult:
    checks.writeable("out", out)
    checks.writeable("state_out", state_out)
    output, state = reference.gated_delta_rule(
        *(x.array for x in inputs),
        scale=scale,
        initial_state=state_in and state_in.array,
        cu_seqlens=offsets,
        normalize_qk=options.normalize_qk,
        head_map=options.head_map,
        state_layout=options.state_layout,
        dtype=working_type(checked.out, checked.state),
    )
    return DeltaRuleResult(
        deliver(output, out, checked.out.dtype),
        deliver(state, state_out, checked.state.dtype) if options.return_state else None,
    )
