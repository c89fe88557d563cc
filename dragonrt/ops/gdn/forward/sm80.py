"""chunk_mma on mma.sync: one kernel prepares every chunk, and another scans through them."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.gdn.choose import SM80_CHUNK
from dragonrt.ops.gdn.problem import CALL, Problem, Rule
from dragonrt.ops.gdn.sequences import CHUNK_INDEX
from dragonrt.runtime.dtypes import INT8
from dragonrt.runtime.params import POINTER, Struct
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_PREPARED = Struct(
    "gdn::sm80::PreparedChunks", data=POINTER, chunk_index=CHUNK_INDEX, output_scales=POINTER
)


@dataclass(frozen=True)
class Prepare(Problem):
    template = "gdn/sm80/chunk_mma_prepare"
    parameters = CALL, _PREPARED
    derived = ("prepared_bytes",)
    threads = 128
    prepared_bytes: ClassVar[int] = 3472  # of a chunk of a value head


@dataclass(frozen=True)
class Scan(Problem):
    template = "gdn/sm80/chunk_mma_scan"
    parameters = CALL, _PREPARED
    derived = "warps", "stages"
    vectorized_output: bool  # it holds aligned quads
    scaled_output: bool = False

    @property
    def warps(self) -> int:
        """A warp owns 16 value columns, and two blocks share a head."""
        return max(2, ceil_div(self.value_size, 32))

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def stages(self) -> int:
        """As many as leave room for a second block on an A100."""
        return max(2, min(6, 80 * 1024 // self._stage_bytes))

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes

    @property
    def _stage_bytes(self) -> int:
        row_vectors = 2 * (2 * ceil_div(self.key_size, 16) + 1) + (2 * self.warps | 2)
        return 16 * SM80_CHUNK * row_vectors + Prepare.prepared_bytes


def launch(script: Script, x: Rule) -> None:
    prepare, scan = Prepare(*x.problem), Scan(*x.problem, x.out.holds_quads, bool(x.out_scales))
    chunks, key_heads, heads = x.sequences.chunks(SM80_CHUNK), x.q.shape[2], x.v.shape[2]
    data = script.scratch(INT8, chunks, heads, prepare.prepared_bytes)
    index = x.sequences.chunk_index(SM80_CHUNK)
    arguments = x.call(), _PREPARED(data=data, chunk_index=index, output_scales=x.out_scales)
    script.launch(prepare, ceil_div(chunks * key_heads, prepare.threads // 32), *arguments)
    script.launch(scan, x.heads * ceil_div(scan.value_size, 16 * scan.warps), *arguments)
