"""What a caller may pass as `stream`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Stream: TypeAlias = Any  # a CuPy stream, an object with __cuda_stream__, a handle, or None
CurrentStream: TypeAlias = Callable[[], int]  # asks another library for its current stream's handle

LEGACY_STREAM = 1  # the default stream's other handle, beside 0. It cannot be captured.


def stream_handle(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int | np.integer) and not isinstance(stream, bool) and stream >= 0:
        return int(stream)
    raise TypeError(
        "stream: expected a CuPy stream, an object with __cuda_stream__ or an integer handle, "
        f"got {stream!r}"
    )
