"""Either kind of pool, from the arguments by which an operation gets it.

Those are `history`, `state` and a format. For the caller's arrays, the format is their
`state_layout`. A pool with a log has no `history`: `state` is all of its memory, a row for each
slot, and the format is its LogFormat as text, which a PyTorch operator can take.
"""

import functools
from typing import Any, TypeAlias

from dragonrt.ops.gdn.pool.caller import CallerPool
from dragonrt.ops.gdn.pool.logged import LoggedPool
from dragonrt.reference import gdn
from dragonrt.reference import gdn_pool as reference
from dragonrt.reference.gdn_pool import LogFormat
from dragonrt.runtime.layout import Layout

Pool: TypeAlias = CallerPool | LoggedPool

# For errors.
NAMES = {"history": "pool's history", "state": "pool"}


def as_text(format: LogFormat) -> str:
    return " ".join(map(str, format))


@functools.cache
def from_text(text: str) -> LogFormat:
    return LogFormat._make(int(word) if word.isdigit() else word for word in text.split())


def pool_of(history: Layout | None, state: Layout, format: str) -> Pool:
    if history is None:
        return LoggedPool(state, from_text(format))
    return CallerPool.of(history, state, format)


def on_host(x: Any, format: str) -> reference.CallerPool | reference.LoggedPool:
    if x.history is None:
        return reference.LoggedPool(x.state, from_text(format))
    return reference.CallerPool(x.history, gdn.in_layout(x.state, format))
