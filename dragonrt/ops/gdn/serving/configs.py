"""The configurations of the decoding step, the convolution and the gates."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.gdn.configs import Problem
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.device import OverlappingConfig
from dragonrt.runtime.dtypes import DType


@dataclass(frozen=True)
class Step(Problem):
    template = "gdn/step"
    overlaps = True
    derived = "column_threads", "column_quads", "resident"
    raw_floats: ClassVar[int] = 2048  # of outputs that can wait in shared memory for their norm
    state: DType
    keys_dense: bool
    vectorized_pool: bool  # its dense axis holds aligned quads
    vectorized_keys: bool  # the same for q and k
    logits: bool
    gated: bool
    silu: bool

    @property
    def _lean(self) -> bool:
        """Whether its keys and its addresses take few registers."""
        return self.key_size <= 128 and self.vectorized_pool and self.vectorized_keys

    @property
    def column_quads(self) -> int:
        """At most 64 registers of state a thread."""
        return 2 if self._lean else 1

    @property
    def column_threads(self) -> int:
        return 16 if self.gated and self.value_size > 32 * self.column_quads else 8

    @property
    def block_columns(self) -> int:
        return self.value_size if self.gated else 4 * self.column_quads * self.column_threads

    @property
    def threads(self) -> int:
        return 16 * self.column_threads

    @property
    def resident(self) -> int:
        return (512 if self._lean else 256) // self.threads

    @property
    def shared_bytes(self) -> int:
        quads = self.column_quads * self.column_threads
        return 16 * (33 * quads + 17) + (4 * self.raw_floats if self.gated else 16)


@dataclass(frozen=True)
class Conv(OverlappingConfig):
    template = "gdn/conv"
    derived = ("row_lanes",)
    threads = 128
    most_taps: ClassVar[int] = 16
    run_tokens: ClassVar[int] = 32
    element: DType
    weight: DType
    history: DType
    taps: int
    head_size: int
    vectorized: bool  # x and the output hold aligned quads
    dense_history: bool  # and so does each slot of the history, taken as one row

    @property
    def row_lanes(self) -> int:
        return min(32, 1 << (ceil_div(self.head_size, 4) - 1).bit_length())


@dataclass(frozen=True)
class Gates(OverlappingConfig):
    template = "gdn/gates"
    a: DType
    b: DType
    dense: bool
