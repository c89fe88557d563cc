"""What chunk_mma needs beside its call: 16-bit rows and, on mma.sync, records."""

import struct
from collections.abc import Sequence

from dragonrt.ops.gdn.configs import ChunkMmaPrepare, ChunkMmaScan, Gather
from dragonrt.ops.gdn.places import Places
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arrays import Layout, Tensor, dense_layout
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import DType

_GATHER_CALL = struct.Struct("=Q4qQ4q3i4x")
_RECORDS = struct.Struct("=Q2i")


class Rows:
    """q, k or v in whole pieces of 16 bytes: where it lies if it can be, else in a copy."""

    def __init__(self, device: Device, layout: Layout, element: DType) -> None:
        self.layout, self._device, self._gather = layout, device, None
        if gather := Gather.unless_whole(layout, element):
            self._gather = device.prepare(gather, gather.blocks(layout))
            self.layout = dense_layout(device, gather.padded_shape(layout), element)

    def enqueue(self, stream: int, tensor: Tensor) -> Tensor:
        if self._gather is None:
            return tensor
        copy = self._device.empty(self.layout)
        views = tensor.address, *tensor.layout.strides, copy.address, *copy.layout.strides
        self._gather(stream, _GATHER_CALL.pack(*views, *tensor.layout.shape[1:]))
        return copy


class Ampere:
    """The two launches of kernels/gdn/sm80/prepared.cuh."""

    def __init__(
        self,
        device: Device,
        config: ChunkMmaScan,
        blocks: int,
        arrays: Sequence[Layout],
        packed_sequences: int | None,
    ) -> None:
        key_heads, heads = arrays[0].shape[2], arrays[2].shape[2]
        prepare = config.preparation
        sequences, places = Places.of(arrays[0], packed_sequences, prepare.chunk)
        self._device, self._counts = device, (sequences, places)
        self._scratch_bytes = places * heads * ChunkMmaPrepare.prepared_bytes
        self._prepare = device.prepare(prepare, ceil_div(places * key_heads, prepare.threads // 32))
        self._scan = device.prepare(config, blocks)

    def __call__(self, stream: int, call: bytes, arrays: Sequence[Tensor]) -> None:
        address, _kept = self._device.scratch(self._scratch_bytes)
        records = _RECORDS.pack(address, *self._counts)
        self._prepare(stream, call, records)
        self._scan(stream, call, records)
