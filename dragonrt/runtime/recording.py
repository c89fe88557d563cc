"""The captures that are under way, which must hear of every array that a call touches."""

import threading
from collections.abc import Iterable

# For each graph being captured: its thread, and what it must keep alive.
RECORDINGS: list[tuple[int, list[object]]] = []


def in_capture() -> bool:
    """Whether this thread is inside `capture`."""
    return any(thread == threading.get_ident() for thread, _ in RECORDINGS)


def keep_alive(arrays: Iterable[object]) -> None:
    for thread, kept in RECORDINGS:
        if thread == threading.get_ident():
            kept += [x for x in arrays if x is not None]
