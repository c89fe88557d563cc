"""Compiles rendered CUDA sources for the host."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from dragonrt.runtime.errors import CompileError

HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{HERE}")
# Fortified _longjmp refuses to change stacks.
_CORE_FLAGS = ("-O2", "-U_FORTIFY_SOURCE")
_KERNEL_FLAGS = (
    "-O1",
    "-w",
    "-fvisibility-inlines-hidden",
    "-fsanitize=thread,alignment",
    "-include",
    "core/cuda.h",
)


def find_compiler():
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "c++"]
    return next(filter(None, map(shutil.which, names)), None)


class Compiler:
    """Keeps its libraries in `cache`, by the digest of all that went into them."""

    def __init__(self, command, cache):
        self._command = command
        self._cache = Path(cache)
        files = sorted([*HERE.glob("core/*"), *HERE.glob("ptx/*"), Path(__file__)])
        self._digest = _digest(command, *(file.read_text() for file in files))

    @functools.cached_property
    def core(self):
        def build(_, library):
            sources = sorted(HERE.glob("core/*.cpp"))
            self._run(*_FLAGS, *_CORE_FLAGS, "-shared", *sources, "-o", library, "-ldl")

        core = ctypes.CDLL(self._cached("core", self._digest, build), mode=ctypes.RTLD_GLOBAL)
        core.executor_run.restype = ctypes.c_char_p
        return core

    def library(self, program, replaced_headers):
        """`replaced_headers` maps a header's name to the text to use in its place."""
        source = program.source + '#include "core/entry.h"\n'
        for kernel in program.kernels:
            bounds = _attribute(program.source, kernel, "__launch_bounds__") or "(1024)"
            cluster = _attribute(program.source, kernel, "__cluster_dims__") or "(1)"
            source += f"EXECUTOR_ENTRY({kernel}, {bounds}, {cluster})\n"

        def build(folder, library):
            for name, text in {**replaced_headers, "kernel.cpp": source}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
            flags = (f"-I{folder}", *_FLAGS, *_KERNEL_FLAGS, *program.options)
            self._run(*flags, "-c", folder / "kernel.cpp", "-o", folder / "kernel.o")
            # Linked without the sanitizers' flags, so that the core supplies their functions.
            self._run("-shared", "-Wl,-Bsymbolic", folder / "kernel.o", "-o", library)

        assert self.core
        key = _digest(self._digest, source, repr(replaced_headers))
        return ctypes.CDLL(self._cached("kernel", key, build))

    def _cached(self, kind, key, build):
        library = self._cache / f"{kind}-{key}.so"
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=self._cache) as folder:
                build(Path(folder), Path(folder, "built.so"))
                Path(folder, "built.so").replace(library)
        return str(library)

    def _run(self, *arguments):
        result = subprocess.run([self._command, *arguments], capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)


def _attribute(source, kernel, name):
    """The parenthesised arguments of an attribute in the kernel's declaration."""
    declaration = re.search(rf"__global__[^{{;]*?\b{kernel}\s*\(", source)[0]
    found = re.search(rf"{name}\s*(\([^()]*\))", declaration)
    return found and found[1]


def _digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]
