"""Finds out before a long run whether its results can be written."""

import os
from pathlib import Path


def check_writable(name: str, path: str | os.PathLike[str]) -> None:
    """Raises ValueError unless the file can be written. Leaves it as it is."""
    existed = os.path.lexists(path)
    try:
        Path(path).open("ab").close()
    except OSError as error:
        raise ValueError(f"{name}: cannot write {path}: {error.strerror}") from None
    if not existed:
        Path(path).unlink()
