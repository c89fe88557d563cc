"""NVRTC without a GPU: does a program compile, and what do its kernels cost?"""

import functools
import importlib
import re
from dataclasses import dataclass
from typing import Any

from dragonrt.runtime.errors import CompileError, GpuUnavailableError
from dragonrt.runtime.install import install_command, release_for
from dragonrt.runtime.render import Program


@dataclass(frozen=True)
class Build:
    cubin: bytes
    log: str
    signatures: dict[str, str]  # the mangled probe of each kernel


@dataclass(frozen=True)
class Resources:
    registers: int
    static_shared_bytes: int
    spill_bytes: int
    stack_bytes: int
    serialized_wgmma: bool  # ptxas gave up on overlapping the products


@functools.cache
def _bindings() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return None
    return nvrtc


def version() -> tuple[int, int] | None:
    """The installed NVRTC's release, if there is one."""
    if _bindings() is None:
        return None
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


def target(arch: int) -> str:
    """wgmma needs the "a" target, whose code runs on no later card."""
    return "-arch=sm_90a" if arch == 90 else f"-arch=sm_{arch}"


def build(program: Program) -> Build:
    """Compiles with the options that CuPy would add on a card of the program's architecture."""
    nvrtc = _require(program.arch)
    options = [*program.options, target(program.arch), *_toolkit_includes()]
    options += ["-ftz=true", "-default-device", "--ptxas-options=-v"]
    _, handle = nvrtc.nvrtcCreateProgram(program.source.encode(), b"dragonrt.cu", 0, [], [])
    try:
        for expression in program.probes.values():
            nvrtc.nvrtcAddNameExpression(handle, expression.encode())
        (failed,) = nvrtc.nvrtcCompileProgram(handle, len(options), [o.encode() for o in options])
        # A bytearray: NVRTC would write into Python's shared one-byte `bytes` object.
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(handle)[1])
        nvrtc.nvrtcGetProgramLog(handle, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if failed:
            raise CompileError(log.strip())
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(handle)[1])
        nvrtc.nvrtcGetCUBIN(handle, cubin)
        signatures = {
            kernel: nvrtc.nvrtcGetLoweredName(handle, expression.encode())[1].decode()
            for kernel, expression in program.probes.items()
        }
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
    return Build(bytes(cubin), log, signatures)


def resources(log: str, kernel: str) -> Resources:
    """Reads one kernel's section of ptxas's report."""
    rest = log.partition(f"Compiling entry function '{kernel}'")[2]
    report = rest.partition("Compiling entry")[0]

    def number(pattern: str) -> int:
        match = re.search(pattern, report)
        return int(match[1]) if match else 0

    return Resources(
        registers=number(r"Used (\d+) registers"),
        static_shared_bytes=number(r"(\d+) bytes smem"),
        spill_bytes=number(r"(\d+) bytes spill stores"),
        stack_bytes=number(r"(\d+) bytes stack frame"),
        serialized_wgmma=bool(re.search(r"C751\d|wgmma.*serialized", log)),
    )


def _require(arch: int) -> Any:
    nvrtc = _bindings()
    needed = release_for(arch)
    if nvrtc is None:
        raise GpuUnavailableError(f"NVRTC is not installed. Run {install_command(needed)}")
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if arch not in known:
        fix = f" Run {install_command(needed)}" if not min(known) < arch < max(known) else ""
        raise GpuUnavailableError(
            f"the installed NVRTC does not know compute_{arch}, only "
            f"{', '.join(map(str, known))}.{fix}"
        )
    return nvrtc


@functools.cache
def _toolkit_includes() -> tuple[str, ...]:
    """Lets a user's template include cuda_fp16.h and its like, as it can under CuPy."""
    folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    return (f"-I{folder}",) if folder else ()
