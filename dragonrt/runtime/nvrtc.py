"""NVRTC's options, and compiling without CuPy or a GPU: what do a program's kernels cost?"""

import functools
import importlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dragonrt.runtime.errors import CompileError, GpuUnavailableError
from dragonrt.runtime.install import beside_torch, install_command, release_for
from dragonrt.runtime.private import CUPY_CCCL_FOLDERS, CUPY_HEADER_FOLDER
from dragonrt.runtime.render import Program

_HOPPER = 90
_TAKES_TWO_TARGETS = 12, 9  # and obeys the first; earlier releases refuse them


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


def cupy_can_compile(arch: int) -> bool:
    """wgmma needs the target sm_90a, and CuPy appends the card's own, sm_90, to any options."""
    return arch != _HOPPER or (version() or _TAKES_TWO_TARGETS) >= _TAKES_TWO_TARGETS


def options_for_cupy(program: Program) -> tuple[str, ...]:
    """What a RawModule is given."""
    target = ("-arch=sm_90a",) if program.arch == _HOPPER else ()
    return *program.options, *_includes(_toolkit_folders()), *target


def all_options(program: Program) -> tuple[str, ...]:
    """What NVRTC is given on a card of the program's architecture, with all that CuPy adds."""
    cupy = importlib.util.find_spec("cupy")
    roots = [Path(folder) for folder in (cupy and cupy.submodule_search_locations) or ()]
    return (
        *_includes([root / folder for root in roots for folder in CUPY_CCCL_FOLDERS]),
        *options_for_cupy(program),
        *_includes([root / CUPY_HEADER_FOLDER for root in roots]),
        "-ftz=true",
        *([f"-arch=sm_{program.arch}"] if cupy_can_compile(program.arch) else []),
        "--device-as-default-execution-space",
    )


def build(program: Program) -> Build:
    """Compiles it as a call on a card of its architecture does. Any thread may call this."""
    nvrtc = _require(program.arch)
    options = *all_options(program), "--ptxas-options=-v"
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
        command = install_command(beside_torch(needed))
        raise GpuUnavailableError(f"NVRTC is not installed. Run {command}")
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if arch not in known:
        fix = f" Run {install_command(needed)}" if not min(known) < arch < max(known) else ""
        raise GpuUnavailableError(
            f"the installed NVRTC does not know compute_{arch}, only "
            f"{', '.join(map(str, known))}.{fix}"
        )
    return nvrtc


def _includes(folders: list[Path]) -> list[str]:
    return [f"-I{folder}" for folder in folders]


@functools.cache
def _toolkit_folders() -> list[Path]:
    """CUDA's headers. mma.h needs crt/, which the wheels of CUDA 12 keep with nvcc."""
    find = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
    release = version()
    parts = ("cudart", "nvcc") if release and release[0] == 12 else ("cudart",)
    return [Path(folder) for folder in map(find, parts) if folder]
