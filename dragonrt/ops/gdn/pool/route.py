"""The launches that begin and end a prefill: kernels/gdn/pool/route.cuh and zero_padding.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.ops.gdn.pool.either import Pool
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.slots import SLOTS, slots_in
from dragonrt.ops.gdn.stages.runs import SEQUENCES, pack_sequences
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import INT32, INT64, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, POINTER, Packed, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_STATES = Struct("gdn::route::States", firsts=View(1), by_slot=I32)
_ROUTE = Struct(
    "gdn::route::Call",
    slots=SLOTS,
    write_slots=SLOTS,
    fresh=View(1),
    read=_STATES,
    written=_STATES,
    sources=POINTER,
    targets=POINTER,
    routes=POINTER,
    sequences=I32,
)
_ZERO_PADDING = Struct(
    "gdn::zero_padding::Call",
    out=View(4),
    slots=SLOTS,
    sequences=SEQUENCES,
    heads=I32,
    channels=I32,
)


@dataclass(frozen=True)
class Route(PdlConfig):
    template = "gdn/pool/route"
    parameters = (_ROUTE,)


@dataclass(frozen=True)
class ZeroPadding(PdlConfig):
    template = "gdn/pool/zero_padding"
    parameters = (_ZERO_PADDING,)
    element: DType


class Routes(NamedTuple):
    """Of each sequence."""

    sources: Layout  # the slot that it starts from, or -1
    targets: Layout  # the slot that it ends in, or -1
    states: Layout  # the addresses of both states, for the rule


def route(
    script: Script,
    pool: Pool,
    copies: Layout,
    slots: Layout | None,
    write_slots: Layout | None,
    fresh: Layout | None,
) -> Routes:
    """`copies` [N,...] stands in for the pool's states wherever the rule cannot reach those."""
    count = copies.shape[0]
    found = Routes(
        *(script.scratch(INT32, count) for _ in range(2)), script.scratch(INT64, count, 2)
    )  # type: ignore[call-arg]

    def states(own: Layout | None) -> Packed:
        x = own or copies
        return _STATES(firsts=x.view(x.shape[:1], x.strides[:1]), by_slot=own is not None)

    call = _ROUTE(
        slots=slots_in(pool.states, slots),
        write_slots=slots_in(pool.states, write_slots),
        fresh=fresh,
        read=states(pool.current_states),
        written=states(pool.writable_states),
        sources=found.sources,
        targets=found.targets,
        routes=found.states,
        sequences=count,
    )
    script.launch(Route(), ceil_div(count, Route().threads), call)
    return found


def zero_padding(
    script: Script, pool: Pool, slots: Layout, sequences: Sequences, out: Layout
) -> None:
    heads, channels = out.shape[2:]
    call = _ZERO_PADDING(
        out=out,
        slots=slots_in(pool.states, slots),
        sequences=pack_sequences(sequences),
        heads=heads,
        channels=channels,
    )
    script.launch(ZeroPadding(out.dtype), sequences.number * heads, call)
