"""The launches behind one GDN call, worked out once for each combination of layouts."""

import struct
from typing import NamedTuple

from dragonrt.ops.gdn import configs
from dragonrt.ops.gdn.configs import ChunkMma, Gather, Problem, ZeroTail
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arrays import ALIGNMENT, Layout, Tensor, dense_layout
from dragonrt.runtime.device import Device, TensorMapShape
from dragonrt.runtime.dtypes import DType

# The structures of kernels/gdn; a view is an address and its strides.
_CALL = struct.Struct("=" + 3 * "Q4q" + 2 * "Q3q" + 3 * "Q4q" + "Q2q" + "4if4x")
_GATHER_CALL = struct.Struct("=Q4qQ4q2i")
_ZERO_TAIL_CALL = struct.Struct("=Q3qQ2q4i")


class Layouts(NamedTuple):
    """Of a call's arrays. States are [N,Hv,K,V]."""

    q: Layout
    k: Layout
    v: Layout
    g: Layout
    beta: Layout
    out: Layout
    state_in: Layout | None
    state_out: Layout | None
    offsets: Layout | None


class Plan:
    """Compiles in the constructor, so that nothing can fail once the first kernel is enqueued."""

    def __init__(
        self, device: Device, layouts: Layouts, algorithm: str, normalize: bool, cyclic: bool
    ) -> None:
        q, k, v, g, beta, out, state_in, state_out, offsets = layouts
        batch, tokens, key_heads, key_size = q.shape
        heads, value_size = v.shape[2:]
        sequences = batch if offsets is None else offsets.shape[0] - 1
        problem = Problem(q.dtype, g.dtype, beta.dtype, out.dtype, key_size, value_size, normalize)
        config = configs.configure(algorithm, device.arch, problem, tileable_output=out.tileable)

        self._device = device
        blocks = sequences * heads * ceil_div(value_size, config.block_columns)
        self._kernel = device.prepare(config, blocks)
        self._sizes = tokens, key_heads, heads, cyclic
        self._state_strides = [x.strides if x else (0, 0, 0, 0) for x in (state_in, state_out)]
        self._offsets = (offsets.strides[0], offsets.dtype.itemsize) if offsets else (0, 0)
        self._tiled = None
        if isinstance(config, ChunkMma):
            self._tiled = [_TiledInput(device, x, config.element) for x in (q, k, v)]
            self._output_window = _Window(out) if config.tiled_output else None
        self._zero_tail = None
        if offsets is not None:
            blocks = min(tokens, 2 * device.multiprocessors)
            self._zero_tail = device.prepare(ZeroTail(out.dtype), blocks)
            self._tail_sizes = sequences, tokens, heads, value_size

    def enqueue(
        self,
        stream: int,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
        out: Tensor,
        state_in: Tensor | None,
        state_out: Tensor | None,
        offsets: Tensor | None,
        scale: float,
    ) -> None:
        """Of the states only the addresses are used; their strides are the plan's."""
        q, k, v, g, beta = inputs
        maps = []
        if self._tiled is not None:
            tiled_q, tiled_k, tiled_v = self._tiled
            q, q_map = tiled_q.enqueue(stream, q)
            k, k_map = tiled_k.enqueue(stream, k)
            v, v_map = tiled_v.enqueue(stream, v)
            window = self._output_window
            maps = [q_map, k_map, v_map, window.encode(self._device, out) if window else v_map]
        packed_offsets = (offsets.address if offsets else 0, *self._offsets)
        # fmt: off
        call = _CALL.pack(
            q.address, *q.layout.strides,
            k.address, *k.layout.strides,
            v.address, *v.layout.strides,
            g.address, *g.layout.strides,
            beta.address, *beta.layout.strides,
            out.address, *out.layout.strides,
            state_in.address if state_in else 0, *self._state_strides[0],
            state_out.address if state_out else 0, *self._state_strides[1],
            *packed_offsets, *self._sizes, scale,
        )
        # fmt: on
        self._kernel(stream, call, *maps)
        if self._zero_tail is not None:
            rows = out.address, *out.layout.strides[1:]
            self._zero_tail(stream, _ZERO_TAIL_CALL.pack(*rows, *packed_offsets, *self._tail_sizes))


class _Window:
    """The tensor map of a [B,T,H,128] array; kernels/gdn/hopper/transfer.cuh explains its axes."""

    def __init__(self, layout: Layout) -> None:
        batch, tokens, heads, size = layout.shape
        # An axis of size one may have any stride, which the driver might refuse.
        by_batch, by_token, by_head, _ = (
            stride if n > 1 else ALIGNMENT
            for stride, n in zip(layout.strides, layout.shape, strict=True)
        )
        self._empty = layout.size == 0
        self._lead_bytes = ChunkMma.tile * by_token
        self._shape = TensorMapShape(
            layout.dtype.itemsize,
            sizes=(size, heads, ChunkMma.tile, tokens + 1, batch),
            strides=(by_head, by_token, by_token, by_batch),
            box=(ChunkMma.tile, 1, ChunkMma.tile, 1, 1),
        )

    def encode(self, device: Device, tensor: Tensor) -> bytes:
        if self._empty:  # no kernel will read it, and the driver would refuse it
            return bytes(128)
        return device.tensor_map(tensor.address - self._lead_bytes, self._shape)


class _TiledInput:
    """q, k or v for TMA: where it lies if that is possible, else through a dense copy."""

    def __init__(self, device: Device, layout: Layout, element: DType) -> None:
        self._device = device
        self._gather = None
        if layout.dtype != element or not layout.tileable:
            batch, tokens, heads, _ = layout.shape
            blocks = batch * ceil_div(tokens, Gather.block_tokens) * heads
            self._gather = device.prepare(Gather(layout.dtype, element), blocks)
            layout = dense_layout(device, layout.shape, element)
        self._layout = layout
        self._window = _Window(layout)

    def enqueue(self, stream: int, tensor: Tensor) -> tuple[Tensor, bytes]:
        if self._gather is not None:
            copy = self._device.empty(self._layout)
            views = tensor.address, *tensor.layout.strides, copy.address, *copy.layout.strides
            self._gather(stream, _GATHER_CALL.pack(*views, *copy.layout.shape[1:3]))
            tensor = copy
        return tensor, self._window.encode(self._device, tensor)
