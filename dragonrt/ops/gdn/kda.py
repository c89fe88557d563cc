"""The structures and the configurations of the kernels in kernels/gdn/kda."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.gdn.pieces import PIECES
from dragonrt.ops.gdn.problem import CALL_BY_CHANNEL, Problem
from dragonrt.ops.gdn.sequences import CHUNK_INDEX
from dragonrt.runtime.config import Parameters
from dragonrt.runtime.params import I32, POINTER, TENSOR_MAP, Struct, View
from dragonrt.runtime.sizes import ceil_div, round_up

SEGMENT = 64
TOKEN_BLOCKS = SEGMENT // 16
_MOST_STAGES = 8
_RESERVED_SHARED_BYTES = 1024  # by the card, for each block

SCRATCH = Struct("gdn::kda::Scratch", prepared=POINTER, saved=POINTER, segment_index=CHUNK_INDEX)
GRADIENTS = Struct(
    "gdn::kda::Gradients", dq=View(4), dk=View(4), dg=View(4), dbeta=View(3), unfinished=POINTER
)
TENSOR_MAPS = Struct(
    "gdn::kda::scan_sm90::TensorMaps", v=TENSOR_MAP, grad_out=TENSOR_MAP, result=TENSOR_MAP
)
SCHEDULE = Struct(
    "gdn::kda::scan_sm90::Schedule", pieces=PIECES, reverse_blocks=I32, concurrent=I32
)
SCAN_CALLS = "calls[0]", "calls[1]"
# By whether the kernel runs the backward pass.
SCANS = [
    Struct("gdn::kda::Scans", **dict.fromkeys(SCAN_CALLS[:n], CALL_BY_CHANNEL)) for n in (1, 2)
]


@dataclass(frozen=True)
class Shape(Problem):
    """What all of the kernels are compiled for."""

    pdl = True
    derived: ClassVar[tuple[str, ...]] = "block", "gate_block"
    tensor_cores: bool  # otherwise the products are float32 multiply-adds
    limbs: int  # an operand takes the room of so many 16-bit numbers
    token_blocks: int  # a chunk has so many times 16 tokens
    card_shared_bytes: int

    @property
    def block(self) -> str:
        return f"Block<{self.limbs}>" if self.tensor_cores else "FloatBlock"

    @property
    def gate_block(self) -> str:
        if not self.tensor_cores:
            return self.block
        return "Block<1, Half>" if self.limbs == 1 else "Block<3>"

    @property
    def key_blocks(self) -> int:
        return ceil_div(self.key_size, 16)

    @property
    def value_blocks(self) -> int:
        return ceil_div(self.value_size, 16)

    @property
    def tile_bytes(self) -> int:
        return 512 * self.limbs

    @property
    def token_bytes(self) -> int:
        """E, Z and dO of a slab."""
        return 3 * TOKEN_BLOCKS * self.tile_bytes

    @property
    def prepared_bytes(self) -> int:
        """Of a chunk."""
        blocks = self.token_blocks
        tiles = 3 * blocks * self.key_blocks + 2 * blocks**2
        return tiles * self.tile_bytes + 4 * 16 * (self.key_blocks + blocks)

    @property
    def pairs_bytes(self) -> int:
        return 2 * TOKEN_BLOCKS**2 * self.tile_bytes + 4 * SEGMENT

    @property
    def saved_bytes(self) -> int:
        """Of a segment."""
        slab = self.token_bytes + 2 * self.key_blocks * self.tile_bytes
        return self.value_blocks * slab + self.pairs_bytes + 2 * 4 * SEGMENT

    def room(self, resident: int) -> int:
        """The shared memory of each of so many blocks on an SM."""
        return (
            self.card_shared_bytes + _RESERVED_SHARED_BYTES
        ) // resident - _RESERVED_SHARED_BYTES

    def stages_in(self, room: int, stage_bytes: int) -> int:
        """Multiply-adds take far longer than their copies, and need only one."""
        return max(1, min(_MOST_STAGES, room // stage_bytes)) if self.tensor_cores else 1


@dataclass(frozen=True)
class Prepare(Shape):
    template = "gdn/kda/kda_prepare"
    parameters = CALL_BY_CHANNEL, SCRATCH
    derived = *Shape.derived, "finer_block", "staged", "resident", "prepared_bytes", "saved_bytes"
    threads = 32 * TOKEN_BLOCKS

    @property
    def finer_block(self) -> str:
        return f"Block<{self.limbs + 1}>" if self.tensor_cores else self.block

    @property
    def resident(self) -> int:
        return 3

    @property
    def staged(self) -> bool:
        """Whether q, k and g pass through shared memory."""
        return self.tensor_cores and self._staging_bytes <= self.room(2)

    @property
    def shared_bytes(self) -> int:
        return self._staging_bytes * self.staged

    @property
    def _staging_bytes(self) -> int:
        padded_block = 17 * 16 * (2 * self.element.itemsize + self.gate.itemsize)
        return TOKEN_BLOCKS * (self.key_blocks * padded_block + 2 * (self.tile_bytes + 4 * 16))


@dataclass(frozen=True)
class Scan(Shape):
    template = "gdn/kda/kda_scan"
    derived = *Shape.derived, "warps", "stages"
    backward: bool
    vectorized_output: bool  # it holds aligned quads

    @property
    def parameters(self) -> Parameters:
        return SCANS[self.backward], SCRATCH

    @property
    def parts(self) -> int:
        """The blocks that share a head."""
        return ceil_div(self.value_blocks, 4)

    @property
    def warps(self) -> int:
        return ceil_div(self.value_blocks, self.parts)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def stages(self) -> int:
        """They leave room for a second block, if three still fit."""
        stages = self.stages_in(self.room(2), self._stage_bytes)
        return max(stages, min(3, self.stages_in(self.room(1), self._stage_bytes)))

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes

    @property
    def _stage_bytes(self) -> int:
        inputs = self.warps * 16 * 16 * self.element.itemsize
        return inputs + (self.prepared_bytes if self.tensor_cores else 16)


@dataclass(frozen=True)
class ScanSm90(Shape):
    template = "gdn/kda/kda_scan_sm90"
    threads = 160
    parts: ClassVar[int] = 2
    backward: bool
    tiled_output: bool  # TMA stores it; otherwise the threads do, element by element
    transitions: bool

    @property
    def parameters(self) -> Parameters:
        return TENSOR_MAPS, SCANS[self.backward], SCRATCH, SCHEDULE

    @property
    def shared_bytes(self) -> int:
        stages, input_tile, barriers = 3, 2 * SEGMENT * 64, 2 * 8
        return round_up(stages * (input_tile + self.prepared_bytes + barriers), 1024)


@dataclass(frozen=True)
class Within(Shape):
    template = "gdn/kda/kda_within"
    parameters = CALL_BY_CHANNEL, SCRATCH, GRADIENTS
    derived = *Shape.derived, "stages", "resident"
    threads = 32 * TOKEN_BLOCKS * (TOKEN_BLOCKS + 1) // 2

    @property
    def resident(self) -> int:
        return 3 if self.limbs == 1 else 2

    @property
    def stages(self) -> int:
        return self.stages_in(self.room(self.resident), self.token_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.token_bytes


@dataclass(frozen=True)
class Across(Shape):
    template = "gdn/kda/kda_across"
    parameters = CALL_BY_CHANNEL, SCRATCH, GRADIENTS
    derived = *Shape.derived, "channel_blocks", "slabs_at_once", "resident"

    @property
    def channel_blocks(self) -> int:
        """A block has a warp for each of these and each 16 tokens."""
        return min(2, self.key_blocks) if self.tensor_cores else 1

    @property
    def threads(self) -> int:
        return 32 * TOKEN_BLOCKS * self.channel_blocks

    @property
    def resident(self) -> int:
        """Two, where each still has room for all slabs of a head of 128."""
        return 2 if self.limbs == 1 and self.card_shared_bytes > 200 * 1024 else 1

    @property
    def slabs_at_once(self) -> int:
        """All, or else the most that fit and divide them evenly."""
        most = (self.room(self.resident) - self._fixed_bytes) // self._slab_bytes
        return max(n for n in range(1, max(1, most) + 1) if self.value_blocks % n == 0)

    @property
    def shared_bytes(self) -> int:
        return self.slabs_at_once * self._slab_bytes + self._fixed_bytes

    @property
    def _slab_bytes(self) -> int:
        return self.token_bytes + 2 * self.channel_blocks * self.tile_bytes

    @property
    def _fixed_bytes(self) -> int:
        """The warps' shares, A and B, the masks, and where the arrays lie."""
        pairs = self.pairs_bytes if self.tensor_cores else 16
        masks = 12 * (512 if self.tensor_cores else 1024)
        floats = 16 + (TOKEN_BLOCKS - 1) * 128
        shares = self.threads // 32 * (3 * self.tile_bytes + 4 * floats)
        return shares + pairs + masks + TOKEN_BLOCKS * (6 * 32 + 2 * 8)


@dataclass(frozen=True)
class Finish(Shape):
    template = "gdn/kda/kda_finish"
    parameters = CALL_BY_CHANNEL, SCRATCH, GRADIENTS
    derived = *Shape.derived, "key_gradient_bytes"

    @property
    def key_gradient_bytes(self) -> int:
        return 2 * TOKEN_BLOCKS * self.key_blocks * self.tile_bytes
