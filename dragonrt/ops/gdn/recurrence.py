"""`dragonrt.gdn_recurrence`: the packed layer, from the convolution's output to the gated norm."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, layouts_of, take
from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.layer import Launches, Layouts, Options
from dragonrt.ops.host import deliver, working_type
from dragonrt.reference import gdn as reference
from dragonrt.runtime.arrays import Array, dense_layout
from dragonrt.runtime.device import Stream, cached_plan
from dragonrt.runtime.dtypes import FLOAT16

_WRITTEN = dict.fromkeys(("out", "out16", "state"))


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
    validate.options(head_map, precision, algorithm)
    checks.one_of("gate", gate, validate.GATES)
    eps = validate.epsilon(eps)
    required = {"state": state, "h": h, "g": g, "beta": beta, "z": z, "gamma": gamma}
    tensors = take(required, out=out, out16=out16)
    checked = _check(layouts_of(tensors), Options(gate, head_map, precision, algorithm))
    checks.apart(tensors, _WRITTEN)

    if checked.launches is None:
        for name in _WRITTEN:
            checks.writeable(name, tensors.get(name))
        dtype = checked.layouts.out.dtype
        y, state[...] = reference.gdn_recurrence(
            state, h, g, beta, z, gamma, eps=eps, gate=gate, head_map=head_map, dtype=dtype
        )
        return RecurrenceResult(
            deliver(y, tensors.get("out"), dtype), deliver(y, tensors.get("out16"), FLOAT16)
        )
    device = checked.launches.device
    with device.on(stream) as handle:
        y = tensors.pop("out", None) or device.empty(checked.layouts.out)
        y16 = tensors.pop("out16", None) or device.empty(checked.layouts.out16)
        checked.launches.enqueue(handle, y=y, y16=y16, eps=eps, **tensors)
    return RecurrenceResult(y.array, y16.array)


@dataclass(frozen=True)
class _Checked:
    layouts: Layouts
    launches: Launches | None  # None on the host


@cached_plan
def _check(named: NamedLayouts, options: Options) -> _Checked:
    given = dict(named)
    device = checks.common_device(given)
    state, h, g, beta, z, gamma = (given[name] for name in Layouts._fields[:6])
    checks.state_dtype("state", state)
    size, heads, _ = checks.rank("state", state, "S,Hv,S")
    checks.shape("state", state, "S,Hv,S", (size, heads, size))
    checks.not_broadcast("state", state)
    validate.head_size("state", size)
    checks.floating("h", h)
    tokens, width = checks.rank("h", h, "T,(2*Hk+Hv)*S")
    key_heads, rest = divmod(width - heads * size, 2 * size)
    if rest or key_heads < 1:
        raise ValueError(
            f"h: expected a width of (2*Hk + {heads}) * {size} for this state, got {width}"
        )
    validate.head_counts("state", key_heads, heads)
    validate.token_count("h (tokens times heads)", tokens * heads)
    validate.gates(g, beta, "T,Hv", (tokens, heads))
    checks.floating("gamma", gamma)
    checks.shape("gamma", gamma, "S", (size,))

    rows, wide = (tokens, heads, size), working_type(h, state)
    out = given.get("out") or dense_layout(device, rows, wide)
    out16 = given.get("out16") or dense_layout(device, rows, FLOAT16)
    checks.dtype("z", z, h.dtype)
    checks.shape("z", z, "T,Hv,S", rows)
    checks.output("out", out, wide, "T,Hv,S", rows)
    checks.output("out16", out16, FLOAT16, "T,Hv,S", rows)
    layouts = Layouts(state, h, g, beta, z, gamma, out, out16)
    return _Checked(layouts, Launches(device, layouts, options, key_heads) if device else None)
