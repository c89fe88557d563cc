"""`dragonrt.gdn_recurrence`: the packed layer, from the convolution's output to the gated norm."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, layouts_of, take
from dragonrt.ops.gdn import configs, planes, validate
from dragonrt.ops.gdn.configs import NormGate
from dragonrt.ops.gdn.plan import Layouts, Plan
from dragonrt.ops.host import deliver, working_type
from dragonrt.ops.sizes import ceil_div
from dragonrt.reference import gdn as reference
from dragonrt.runtime.arrays import Array, Layout, Tensor, dense_layout
from dragonrt.runtime.device import Device, Stream, cached_plan
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32

_WRITTEN = dict.fromkeys(("out", "out16", "state"))
_NORM_GATE_CALL = struct.Struct("=Q3qQ3qQqQ3qQ3q2i2f")


class RecurrenceResult(NamedTuple):
    y: Array
    y16: Array


class _Options(NamedTuple):
    gate: str
    head_map: str
    precision: str
    algorithm: str


class _Layouts(NamedTuple):
    state: Layout
    h: Layout
    g: Layout
    beta: Layout
    z: Layout
    gamma: Layout
    out: Layout
    out16: Layout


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
    checked = _check(layouts_of(tensors), _Options(gate, head_map, precision, algorithm))
    checks.apart(tensors, _WRITTEN)

    if checked.kernels is None:
        for name in _WRITTEN:
            checks.writeable(name, tensors.get(name))
        dtype = checked.layouts.out.dtype
        y, state[...] = reference.gdn_recurrence(
            state, h, g, beta, z, gamma, eps=eps, gate=gate, head_map=head_map, dtype=dtype
        )
        return RecurrenceResult(
            deliver(y, tensors.get("out"), dtype), deliver(y, tensors.get("out16"), FLOAT16)
        )
    device = checked.kernels.device
    with device.on(stream) as handle:
        y = tensors.pop("out", None) or device.empty(checked.layouts.out)
        y16 = tensors.pop("out16", None) or device.empty(checked.layouts.out16)
        checked.kernels.enqueue(handle, y=y, y16=y16, eps=eps, **tensors)
    return RecurrenceResult(y.array, y16.array)


class _Kernels:
    """The delta rule on views of h and the state, and the norm and gate.

    The kernels of planes.py do both at once. After any other, the raw output waits in y, or for
    chunk_mma in the memory of y16, which halves its bytes. It is left unscaled until the norm, so
    that float16 does not lose small values.
    """

    def __init__(self, device: Device, x: _Layouts, options: _Options, key_heads: int) -> None:
        tokens, heads, size = x.z.shape
        call = device.arch, x.h.dtype, (size, size)
        algorithm = configs.resolve(options.algorithm, *call, options.precision)
        fused, silu = configs.on_planes(algorithm, *call), options.gate == "silu"
        self.device = device
        self._raw_in_y16 = algorithm == "chunk_mma" and not fused
        raw = x.out16 if self._raw_in_y16 else x.out
        raw_dtype = configs.tensor_core_type(x.h.dtype) if self._raw_in_y16 else FLOAT32

        by_token, by_channel = x.h.strides
        self._starts = [n * key_heads * size * by_channel for n in range(3)]
        q, k, v = (
            x.h.view((1, tokens, n, size), (0, by_token, size * by_channel, by_channel), start)
            for n, start in zip((key_heads, key_heads, heads), self._starts, strict=True)
        )
        state = x.state.transposed(1, 0, 2).batched()
        raw = raw.view(raw.shape, raw.strides, dtype=raw_dtype).batched()
        self._views = Layouts(q, k, v, x.g.batched(), x.beta.batched(), raw, state, state, None)
        layer = planes.Layer(x.z, x.gamma, x.out16, silu) if fused else None
        cyclic = options.head_map == "cyclic"
        self._delta_rule = Plan(
            device, self._views, algorithm, False, cyclic, options.precision, layer
        )
        self._norm_gate = None
        if not fused:
            config = NormGate(raw_dtype, x.z.dtype, x.gamma.dtype, size, silu)
            self._norm_gate = device.prepare(config, ceil_div(tokens * heads, config.block_rows))
        self._sizes, self._scale = (tokens * heads, heads), size**-0.5

    def enqueue(
        self,
        stream: int,
        *,
        state: Tensor,
        h: Tensor,
        g: Tensor,
        beta: Tensor,
        z: Tensor,
        gamma: Tensor,
        y: Tensor,
        y16: Tensor,
        eps: float,
    ) -> None:
        views, raw = self._views, y16 if self._raw_in_y16 else y
        inputs = (
            Tensor(h.address, views.q, h.array),
            Tensor(h.address + self._starts[1], views.k, h.array),
            Tensor(h.address + self._starts[2], views.v, h.array),
            Tensor(g.address, views.g, g.array),
            Tensor(beta.address, views.beta, beta.array),
        )
        output = Tensor(raw.address, views.out, raw.array)
        if self._norm_gate is None:
            layer = planes.LAYER.pack(*_views(z, gamma, y16), eps)
            self._delta_rule.enqueue(stream, inputs, output, state, state, None, self._scale, layer)
        else:
            self._delta_rule.enqueue(stream, inputs, output, state, state, None, 1.0)
            fields = _views(raw, z, gamma, y, y16)
            self._norm_gate(stream, _NORM_GATE_CALL.pack(*fields, *self._sizes, self._scale, eps))


def _views(*tensors: Tensor) -> list[int]:
    return [n for x in tensors for n in (x.address, *x.layout.strides)]


@dataclass(frozen=True)
class _Checked:
    layouts: _Layouts
    kernels: _Kernels | None  # None on the host


@cached_plan
def _check(named: NamedLayouts, options: _Options) -> _Checked:
    given = dict(named)
    device = checks.common_device(given)
    state, h, g, beta, z, gamma = (given[name] for name in _Layouts._fields[:6])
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
    layouts = _Layouts(state, h, g, beta, z, gamma, out, out16)
    return _Checked(layouts, _Kernels(device, layouts, options, key_heads) if device else None)
