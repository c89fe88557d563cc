"""The captures that are under way, which must hear of every array that a call touches."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from dragonrt.runtime.streams import CurrentStream


@dataclass(eq=False)
class Recording:
    """What a graph must keep alive, and the other libraries' streams that its replays must join."""

    thread: int = field(default_factory=threading.get_ident)
    kept: list[object] = field(default_factory=list)
    streams: set[int] = field(default_factory=set)
    current_streams: set[CurrentStream] = field(default_factory=set)


RECORDINGS: list[Recording] = []


def current() -> Recording | None:
    """That of the innermost `capture` that this thread is in."""
    thread = threading.get_ident()
    return next((x for x in RECORDINGS[::-1] if x.thread == thread), None)


def keep_alive(arrays: Iterable[object]) -> None:
    for recording in RECORDINGS[:]:
        if recording.thread == threading.get_ident():
            recording.kept += [x for x in arrays if x is not None]
