"""What the two designs of chunk_mma need beside their call: 16-bit rows, tensor maps, records."""

import struct
from collections.abc import Sequence

from dragonrt.ops.gdn.configs import ChunkMma, ChunkMmaPrepare, ChunkMmaScan, Gather
from dragonrt.ops.sizes import ceil_div, round_up
from dragonrt.runtime.arrays import ALIGNMENT, Layout, Tensor, dense_layout
from dragonrt.runtime.device import Device, TensorMapShape
from dragonrt.runtime.dtypes import DType

_GATHER_CALL = struct.Struct("=Q4qQ4q3i4x")
_RECORDS = struct.Struct("=Q2i")


class Rows:
    """q, k or v in whole pieces of 16 bytes: where it lies if it can be, else in a copy."""

    def __init__(self, device: Device, layout: Layout, element: DType) -> None:
        batch, tokens, heads, size = layout.shape
        self.layout, self._device, self._gather = layout, device, None
        # Even a single token's stride is walked, to rows that are then not read.
        whole = layout.tileable and size % 8 == 0 and layout.strides[1] % ALIGNMENT == 0
        if layout.dtype != element or not whole:
            blocks = batch * ceil_div(tokens, Gather.tokens) * heads
            blocks *= ceil_div(size, Gather.channels)
            self._gather = device.prepare(Gather(layout.dtype, element), blocks)
            self.layout = dense_layout(device, (batch, tokens, heads, round_up(size, 8)), element)

    def enqueue(self, stream: int, tensor: Tensor) -> Tensor:
        if self._gather is None:
            return tensor
        copy = self._device.empty(self.layout)
        views = tensor.address, *tensor.layout.strides, copy.address, *copy.layout.strides
        self._gather(stream, _GATHER_CALL.pack(*views, *tensor.layout.shape[1:]))
        return copy


class Hopper:
    """The one launch of kernels/gdn/chunk_mma.cuh. Its arrays are q, k, v and the output."""

    def __init__(
        self, device: Device, config: ChunkMma, blocks: int, arrays: Sequence[Layout]
    ) -> None:
        self._device = device
        self._launch = device.prepare(config, blocks)
        self._windows = list(map(_Window, arrays if config.tiled_output else arrays[:3]))

    def __call__(self, stream: int, call: bytes, arrays: Sequence[Tensor]) -> None:
        maps = [w.encode(self._device, x) for w, x in zip(self._windows, arrays, strict=False)]
        self._launch(stream, call, *maps[:3], maps[-1])


class Ampere:
    """The two launches of kernels/gdn/ampere/record.cuh."""

    def __init__(
        self,
        device: Device,
        config: ChunkMmaScan,
        blocks: int,
        arrays: Sequence[Layout],
        packed_sequences: int | None,
    ) -> None:
        (batch, tokens, key_heads, _), heads = arrays[0].shape, arrays[2].shape[2]
        prepare = config.preparation
        sequences, places = batch, batch * ceil_div(tokens, prepare.chunk)
        if packed_sequences is not None:
            sequences = packed_sequences
            places = tokens // prepare.chunk + sequences if sequences else 0
        self._device, self._counts = device, (sequences, places)
        self._scratch_bytes = places * heads * ChunkMmaPrepare.record_bytes
        self._prepare = device.prepare(prepare, ceil_div(places * key_heads, prepare.threads // 32))
        self._scan = device.prepare(config, blocks)

    def __call__(self, stream: int, call: bytes, arrays: Sequence[Tensor]) -> None:
        address, _kept = self._device.scratch(self._scratch_bytes)
        records = _RECORDS.pack(address, *self._counts)
        self._prepare(stream, call, records)
        self._scan(stream, call, records)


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
