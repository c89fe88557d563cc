"""A pool on the caller's arrays, as the operations see it."""

from typing import NamedTuple

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.pool.copy import copy_slots
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.script import Script


class CallerPool(NamedTuple):
    history: Layout  # [P,C,W-1]
    states: Layout  # [P,Hv,K,V]

    @classmethod
    def of(cls, history: Layout, state: Layout, state_layout: str) -> "CallerPool":
        checks.rank(history, "P,C,W-1")
        checks.rank(state, "P,Hv,V,K" if state_layout == "vk" else "P,Hv,K,V")
        return cls(history, state.transposed() if state_layout == "vk" else state)

    def check(self) -> None:
        checks.floating(self.states)
        validate.floats(self.history, "P,C,W-1", self.states.shape[0], *self.history.shape[1:])

    @property
    def current_states(self) -> Layout | None:
        """The states, if the delta rule can read them where they are."""
        return self.states if self.states.dtype == FLOAT32 else None

    @property
    def writable_states(self) -> Layout | None:
        """The same for writing them."""
        return self.current_states

    def read(
        self,
        script: Script,
        slots: Layout,
        history: Layout,
        state: Layout | None,
        skips_zeros: bool,
    ) -> None:
        """A slot outside the pool gives zeros, or with `skips_zeros` a history of zeros alone."""
        copy_slots(script, self.history, history, sources=slots)
        if state:
            copy_slots(script, self.states, state, sources=slots, skips_zeros=skips_zeros)

    def write(self, script: Script, slots: Layout, history: Layout, state: Layout | None) -> None:
        """Without a state, `writable_states` already holds it."""
        copy_slots(script, history, self.history, targets=slots)
        if state:
            copy_slots(script, state, self.states, targets=slots)
