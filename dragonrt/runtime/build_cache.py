"""Keeps the builds that CuPy cannot make in CuPy's cache folder, under the same settings."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from dragonrt.runtime import nvrtc
from dragonrt.runtime.install import installed_cupy
from dragonrt.runtime.render import Program

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def build(program: Program) -> nvrtc.Build:
    """Reads it from disk, or compiles and writes it. Threads and processes may do so at once."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return nvrtc.build(program)
    path = _path(program)
    found = _read(path)
    if found is None:
        found = nvrtc.build(program)
        _write(path, found)
    return found


def _path(program: Program) -> Path:
    folder = os.environ.get("CUPY_CACHE_DIR") or Path("~/.cupy/kernel_cache").expanduser()
    # The source has a digest of the template's headers; CuPy's version stands for those it ships.
    key = program.source, nvrtc.all_options(program), nvrtc.version(), installed_cupy()
    return Path(folder, f"{hashlib.sha256(repr(key).encode()).hexdigest()}.dragonrt.cubin")


def _read(path: Path) -> nvrtc.Build | None:
    """A file is a checksum of the rest, a line of JSON, and the cubin."""
    try:
        content = path.read_bytes()
    except (FileNotFoundError, PermissionError):  # the second is another user's
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if hashlib.sha256(payload).digest() != checksum:
        return None
    facts, _, cubin = payload.partition(b"\n")
    return nvrtc.Build(cubin, *json.loads(facts))


def _write(path: Path, built: nvrtc.Build) -> None:
    payload = json.dumps([built.log, built.signatures]).encode() + b"\n" + built.cubin
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        draft.replace(path)  # so that no reader meets half a file
