"""chunk_mma for float32 rows of 128 on wgmma: the two kernels of kernels/gdn/sm90_fp32."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.gdn.problem import CALL, Problem, Rule
from dragonrt.ops.gdn.sequences import CHUNK_INDEX
from dragonrt.ops.gdn.stages.norm import GatedNorm
from dragonrt.runtime.dtypes import FLOAT32, INT8, DType
from dragonrt.runtime.params import F32, POINTER, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import round_up

_CHUNK = 32
_TILE_ALIGNMENT = 1024
_LIMBS = {"fast": 1, "highest": 2}
_PREPARED = Struct(
    "gdn::sm90_fp32::PreparedChunks", keys=POINTER, data=POINTER, chunk_index=CHUNK_INDEX
)
_LAYER = Struct("gdn::sm90_fp32::scan::Layer", z=View(3), gamma=View(1), y16=View(3), eps=F32)


@dataclass(frozen=True)
class _InLimbs(Problem):
    limbs: int

    @property
    def keys_bytes(self) -> int:
        """Of a chunk of a key head."""
        return self.limbs * 2 * 2 * _CHUNK * self.key_size

    @property
    def prepared_bytes(self) -> int:
        """Of a chunk of a value head: two triangles of ten quarter blocks, and two vectors."""
        return self.limbs * 2 * 10 * 128 + 2 * 4 * _CHUNK


@dataclass(frozen=True)
class Prepare(_InLimbs):
    template = "gdn/sm90_fp32/chunk_mma_fp32_prepare"
    parameters = CALL, _PREPARED
    derived = "keys_bytes", "prepared_bytes"
    threads = 128

    @property
    def shared_bytes(self) -> int:
        own_limbs, products = 1 if self.limbs == 1 else 3, 2 * 4 * _CHUNK**2
        return own_limbs * self.keys_bytes // self.limbs + products


@dataclass(frozen=True)
class Scan(_InLimbs):
    template = "gdn/sm90_fp32/chunk_mma_fp32_scan"
    parameters = CALL, _PREPARED, _LAYER
    derived = ("stages",)
    pdl = True
    threads = 384
    block_columns: ClassVar[int] = 64
    vectorized: bool  # the outputs and z hold aligned quads
    layer: bool = False  # it applies a GatedNorm
    gamma: DType = FLOAT32
    silu: bool = False

    @property
    def stages(self) -> int:
        """As many as fit."""
        return 6 if self.limbs == 1 else 4

    @property
    def shared_bytes(self) -> int:
        slab = 4 * _CHUNK * (self.block_columns + 4)
        stage = round_up(self.keys_bytes + self.prepared_bytes + slab, _TILE_ALIGNMENT)
        sums_and_barriers = 2048
        return self.stages * stage + 4 * slab + sums_and_barriers


def launch(script: Script, x: Rule, precision: str, norm: GatedNorm | None) -> None:
    prepare = Prepare(*x.problem, _LIMBS[precision])
    scan = Scan(*x.problem, prepare.limbs, vectorized=x.out.holds_quads)
    layer = _LAYER(z=None, gamma=None, y16=None, eps=None)
    if norm and norm.y16:
        z, y16 = (y.view(y.shape[1:], y.strides[1:]) for y in (norm.z, norm.y16))
        vectorized = scan.vectorized and z.holds_quads and y16.holds_quads
        scan = dataclasses.replace(
            scan, vectorized=vectorized, layer=True, gamma=norm.gamma.dtype, silu=norm.silu
        )
        layer = _LAYER(z=z, gamma=norm.gamma, y16=y16, eps=norm.eps)
    chunks, key_heads, heads = x.sequences.chunks(_CHUNK), x.q.shape[2], x.v.shape[2]
    prepared = _PREPARED(
        keys=script.scratch(INT8, chunks, key_heads, scan.keys_bytes, alignment=_TILE_ALIGNMENT),
        data=script.scratch(INT8, chunks, heads, scan.prepared_bytes),
        chunk_index=x.sequences.chunk_index(_CHUNK),
    )
    call = x.call()
    script.launch(prepare, chunks * key_heads, call, prepared)
    script.launch(scan, x.heads * scan.value_size // scan.block_columns, call, prepared, layer)
