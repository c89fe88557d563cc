"""chunk_mma for float32 rows of 128 on Hopper: the launches of kernels/gdn/sm90_fp32."""

import dataclasses
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dragonrt.ops.gdn.configs import ChunkMmaPrepare, Problem
from dragonrt.ops.gdn.places import Places
from dragonrt.ops.sizes import round_up
from dragonrt.runtime.arrays import Layout, Tensor
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import FLOAT32, DType

_RECORDS = struct.Struct("=2Q2i")
LAYER = struct.Struct("=Q3qQqQ3qf4x")
_NO_LAYER = bytes(LAYER.size)
_TILE_ALIGNMENT = 1024
_PLANES = {"fast": 1, "highest": 2}


class Layer(NamedTuple):
    """What `gdn_recurrence` adds to the delta rule. The scan applies it on the way out."""

    z: Layout
    gamma: Layout
    y16: Layout
    silu: bool


@dataclass(frozen=True)
class _OnPlanes(Problem):
    limbs: int

    @property
    def keys_bytes(self) -> int:
        """Of a chunk of a key head."""
        return self.limbs * 2 * 2 * ChunkMmaPrepare.chunk * self.key_size

    @property
    def prepared_bytes(self) -> int:
        """Of a chunk of a value head: two triangles of ten quarter blocks, and two vectors."""
        return self.limbs * 2 * 10 * 128 + 2 * 4 * ChunkMmaPrepare.chunk


@dataclass(frozen=True)
class PlanesPrepare(_OnPlanes):
    template = "gdn/sm90_fp32/chunk_mma_fp32_prepare"
    derived = "keys_bytes", "prepared_bytes"
    threads = 128

    @property
    def shared_bytes(self) -> int:
        own_limbs, products = 1 if self.limbs == 1 else 3, 2 * 4 * ChunkMmaPrepare.chunk**2
        return own_limbs * self.keys_bytes // self.limbs + products


@dataclass(frozen=True)
class PlanesScan(_OnPlanes):
    template = "gdn/sm90_fp32/chunk_mma_fp32_scan"
    derived = ("stages",)
    overlaps = True
    threads = 384
    block_columns: ClassVar[int] = 64
    vectorized: bool  # the outputs and z hold aligned quads
    layer: bool = False
    gamma: DType = FLOAT32
    silu: bool = False

    @classmethod
    def of(cls, x: Problem, precision: str, out: Layout, layer: Layer | None) -> "PlanesScan":
        config = cls(**vars(x), limbs=_PLANES[precision], vectorized=out.holds_quads)
        if layer is None:
            return config
        whole = config.vectorized and layer.z.holds_quads and layer.y16.holds_quads
        return dataclasses.replace(
            config, vectorized=whole, layer=True, gamma=layer.gamma.dtype, silu=layer.silu
        )

    @property
    def preparation(self) -> PlanesPrepare:
        return PlanesPrepare(*(getattr(self, x.name) for x in dataclasses.fields(_OnPlanes)))

    @property
    def stages(self) -> int:
        """As many as fit."""
        return 6 if self.limbs == 1 else 4

    @property
    def shared_bytes(self) -> int:
        slab = 4 * ChunkMmaPrepare.chunk * (self.block_columns + 4)
        stage = round_up(self.keys_bytes + self.prepared_bytes + slab, _TILE_ALIGNMENT)
        sums_and_barriers = 2048
        return self.stages * stage + 4 * slab + sums_and_barriers


class Launches:
    def __init__(
        self,
        device: Device,
        config: PlanesScan,
        blocks: int,
        arrays: Sequence[Layout],
        packed_sequences: int | None,
    ) -> None:
        key_heads, heads = arrays[0].shape[2], arrays[2].shape[2]
        self._device = device
        self._counts = _, places = Places.of(arrays[0], packed_sequences, ChunkMmaPrepare.chunk)
        self._keys_bytes = places * key_heads * config.keys_bytes
        self._scratch_bytes = self._keys_bytes + places * heads * config.prepared_bytes
        self._prepare = device.prepare(config.preparation, places * key_heads)
        self._scan = device.prepare(config, blocks)

    def __call__(
        self, stream: int, call: bytes, arrays: Sequence[Tensor], layer: bytes = _NO_LAYER
    ) -> None:
        address, _kept = self._device.scratch(self._scratch_bytes + _TILE_ALIGNMENT)
        keys = round_up(address, _TILE_ALIGNMENT)
        records = _RECORDS.pack(keys, keys + self._keys_bytes, *self._counts)
        self._prepare(stream, call, records)
        self._scan(stream, call, records, layer)
