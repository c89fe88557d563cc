"""A pool with a log, as the operations see it: kernels/gdn/pool/log.cuh."""

from dataclasses import dataclass

import numpy as np

from dragonrt.ops.gdn.pool.copy import copy_slots
from dragonrt.ops.gdn.slots import SLOTS, slots_in
from dragonrt.reference.gdn_pool import LOG_TOKENS, LogFormat
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import FLOAT32, DType
from dragonrt.runtime.layout import Layout, dense_strides
from dragonrt.runtime.params import I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up

BAND_ROWS = 32
_READ = Struct(
    "gdn::log_read::Call",
    pool=View(1),
    slots=SLOTS,
    history=View(3),
    state=View(4),
    skips_zeros=I32,
)
_WRITE = Struct("gdn::log_write::Call", pool=View(1), slots=SLOTS, state=View(4))
_REWIND = Struct(
    "gdn::log_rewind::Call",
    heads=View(2),
    slots=SLOTS,
    tokens=View(1),
    **dict.fromkeys(("bytes_each", "entries", "value_heads", "history_ring"), I32),
)


@dataclass(frozen=True)
class LogConfig(PdlConfig):
    state: DType
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    by_channel: bool
    cyclic_heads: bool
    record_bytes: int

    @property
    def rows(self) -> int:
        return round_up(self.key_size, BAND_ROWS)

    @property
    def threads(self) -> int:
        return round_up(self.value_size, 32)

    @property
    def key_bytes(self) -> int:
        """In shared memory."""
        return 4 * (self.rows + 4)


@dataclass(frozen=True)
class LogRead(LogConfig):
    template = "gdn/pool/log_read"
    parameters = (_READ,)

    @property
    def shared_bytes(self) -> int:
        return LOG_TOKENS * self.key_bytes + 2 * 4 * self.rows


@dataclass(frozen=True)
class LogWrite(LogConfig):
    template = "gdn/pool/log_write"
    parameters = (_WRITE,)
    shared_bytes = 4 * 8
    source: DType


@dataclass(frozen=True)
class LogRewind(PdlConfig):
    template = "gdn/pool/log_rewind"
    parameters = (_REWIND,)
    threads = 128


class LoggedPool:
    """It has the members of a CallerPool, whose `history` and `states` give only shapes here."""

    current_states = None

    def __init__(self, memory: Layout, format: LogFormat) -> None:
        self._memory, self.format = memory, format
        sizes, cyclic = format[:5], format.head_map == "cyclic"
        # A LogConfig's.
        self.fields = (
            np.dtype(format.dtype),
            *sizes,
            format.by_channel,
            cyclic,
            format.record.itemsize,
        )
        self.records = memory.view(memory.shape[:1], (format.record.itemsize,), 0)
        self.states = (
            self._part("states").sliced(2, 0, format.key_size).sliced(3, 0, format.value_size)
        )
        # Where a write puts the history.
        start = self._part("history").sliced(1, 0, format.taps - 1)
        self.history = start.sliced(2, 0, format.channels).transposed()

    def check(self) -> None:
        """Only `new_pool` makes one."""

    @property
    def writable_states(self) -> Layout | None:
        """The rule would not clear the padding of a slot that has held NaN."""
        unpadded = self.format.padded_sizes == self.states.shape[2:]
        return self.states if unpadded and self.states.dtype == FLOAT32 else None

    def read(
        self,
        script: Script,
        slots: Layout,
        history: Layout,
        state: Layout | None,
        skips_zeros: bool,
    ) -> None:
        call = _READ(
            pool=self.records,
            slots=slots_in(self.states, slots),
            history=history,
            state=state,
            skips_zeros=skips_zeros,
        )
        script.launch(LogRead(*self.fields), slots.size * self.format.heads, call)

    def write(self, script: Script, slots: Layout, history: Layout, state: Layout | None) -> None:
        copy_slots(script, history, self.history, targets=slots)
        config = LogWrite(*self.fields, state.dtype if state else FLOAT32)
        call = _WRITE(pool=self.records, slots=slots_in(self.states, slots), state=state)
        script.launch(config, slots.size * self.format.heads, call)

    def rewind(self, script: Script, slots: Layout, tokens: Layout) -> None:
        call = _REWIND(
            heads=self._part("heads"),
            slots=slots_in(self.states, slots),
            tokens=tokens,
            bytes_each=tokens.dtype.itemsize,
            entries=slots.size,
            value_heads=self.format.heads,
            history_ring=self.format.history_ring,
        )
        config = LogRewind()
        script.launch(config, ceil_div(slots.size * self.format.heads, config.threads), call)

    def _part(self, name: str) -> Layout:
        """One field of every slot."""
        record, memory = self.format.record, self._memory
        kind, offset = record[name], record.fields[name][1]  # type: ignore[index]
        strides = record.itemsize, *dense_strides(kind.shape, kind.base.itemsize)
        return memory.view((memory.shape[0], *kind.shape), strides, offset)._replace(
            dtype=kind.base
        )
