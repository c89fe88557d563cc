"""The launches of `gdn_recurrence`."""

import struct
from typing import NamedTuple

from dragonrt.ops.gdn import configs, plan, planes
from dragonrt.ops.gdn.configs import NormGate
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arrays import Layout, Tensor
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import FLOAT32

_NORM_GATE_CALL = struct.Struct("=Q3qQ3qQqQ3qQ3q2i2f")


class Options(NamedTuple):
    gate: str
    head_map: str
    precision: str
    algorithm: str


class Layouts(NamedTuple):
    state: Layout
    h: Layout
    g: Layout
    beta: Layout
    z: Layout
    gamma: Layout
    out: Layout
    out16: Layout


class Launches:
    """The delta rule on views of h and the state, and the norm and gate.

    The kernels of planes.py do both at once. After any other, the raw output waits in y, or for
    chunk_mma in the memory of y16, which halves its bytes. It is left unscaled until the norm, so
    that float16 does not lose small values.
    """

    def __init__(self, device: Device, x: Layouts, options: Options, key_heads: int) -> None:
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
        state = x.state.permuted(1, 0, 2).batched()
        raw = raw.view(raw.shape, raw.strides, dtype=raw_dtype).batched()
        self._views = plan.Layouts(
            q, k, v, x.g.batched(), x.beta.batched(), raw, state, state, None
        )
        layer = planes.Layer(x.z, x.gamma, x.out16, silu) if fused else None
        cyclic = options.head_map == "cyclic"
        self._delta_rule = plan.Plan(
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
