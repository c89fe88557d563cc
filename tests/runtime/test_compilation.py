"""The two ways to a loaded module, and the disk cache of the one that does not go through CuPy."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dragonrt
from dragonrt.runtime import build_cache, cupy_module, driver, nvrtc
from dragonrt.runtime.render import render_file, render_text

pytestmark = pytest.mark.usefixtures("needs_nvrtc")

H100 = driver.Card("H100", 90, 132, 1_980_000_000, 50 << 20, 227 << 10)
PUT = """extern "C" __global__ void put(int* x, short shift) {
#if DRAGONRT_ARCH == 90
  asm volatile("wgmma.fence.sync.aligned;");
#endif
  *x = {{ value }} + shift;
}
#if 0
extern "C" __global__ void absent() {}
#endif
"""


def program(value=1, arch=90):
    return render_text(PUT, arch, {"value": value})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    pytest.importorskip("cupy")  # which reads the variable once, and must keep its own folder
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The programs that reach NVRTC."""
    seen, build = [], nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda program: seen.append(program) or build(program))
    return seen


class NoCardError(Exception):
    """Where a card would be needed to go on."""


def load_without_a_card(monkeypatch, program):
    """The options that NVRTC gets in a real call, and its cubin. CuPy's own code adds to them."""
    import cupy
    from cupy.cuda import compiler

    options, bindings, compile_in_cupy = [], nvrtc._bindings(), compiler._NVRTCProgram.compile

    def compile_and_stop(self, given=(), log_stream=None):
        result = compile_in_cupy(self, given, log_stream)
        if self.src:  # CuPy first tries the options on an empty source
            options.extend(given)
            raise NoCardError(result[0])
        return result

    def compile_directly(handle, count, given, compile=bindings.nvrtcCompileProgram):
        options.extend(option.decode() for option in given)
        return compile(handle, count, given)

    def raw_module(code=None, path=None, options=(), name_expressions=None):
        if path:
            raise NoCardError(Path(path).read_bytes())
        cupy._core.core.compile_with_cache(
            code,
            options,
            str(program.arch),
            prepend_cupy_headers=False,
            name_expressions=name_expressions,
        )

    with monkeypatch.context() as patch:
        patch.setenv("CUPY_CACHE_IN_MEMORY", "1")
        for_any_card = compiler._get_arch_for_options_for_nvrtc.__wrapped__
        patch.setattr(compiler, "_get_arch_for_options_for_nvrtc", for_any_card)
        patch.setattr(compiler._NVRTCProgram, "compile", compile_and_stop)
        patch.setattr(bindings, "nvrtcCompileProgram", compile_directly)
        patch.setattr(cupy_module, "require_cupy", lambda: SimpleNamespace(RawModule=raw_module))
        with pytest.raises(NoCardError) as stopped:
            cupy_module.load(program, H100)
    return options, stopped.value.args[0]


def in_effect(options):
    """The folders in the order of their first mention, and the other options in theirs."""
    folders = dict.fromkeys(x for x in options if x.startswith("-I"))
    return list(folders), [x for x in options if x not in (*folders, "--ptxas-options=-v")]


@pytest.mark.parametrize("arch", [80, 90])
def test_a_build_without_a_gpu_has_the_options_of_a_real_call(monkeypatch, arch):
    options, cubin = load_without_a_card(monkeypatch, program(arch=arch))
    assert cubin.startswith(b"\x7fELF")
    assert in_effect(options) == in_effect(nvrtc.all_options(program(arch=arch)))


def test_cupy_compiles_wherever_it_can(monkeypatch):
    assert nvrtc.cupy_can_compile(80)
    can = nvrtc.cupy_can_compile(90)
    monkeypatch.setattr(nvrtc, "cupy_can_compile", lambda _: True)
    if can:
        assert nvrtc.build(program()).cubin
    else:
        with pytest.raises(dragonrt.CompileError, match="defined more than once"):
            nvrtc.build(program())


@pytest.mark.parametrize("release", [(12, 6), (12, 8)])
def test_older_releases_get_one_target(monkeypatch, release):
    nvrtc._toolkit_folders()  # which are remembered, and so must be the real release's
    monkeypatch.setattr(nvrtc, "version", lambda: release)
    options, cubin = load_without_a_card(monkeypatch, program())
    assert [x for x in options if "-arch" in x] == ["-arch=sm_90a"]
    assert cubin == nvrtc.build(program()).cubin


def test_a_build_is_read_back_by_another_process(cache, compiled):
    script = f"from {__name__} import *; build_cache.build(program())"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    found = build_cache.build(program())
    assert compiled == []
    fresh = nvrtc.build(program())
    assert (found.cubin, found.signatures) == (fresh.cubin, fresh.signatures)


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:20], lambda x: x[:-1], lambda x: x[:-9] + b"scribbled"],
    ids=["empty", "stub", "truncated", "overwritten"],
)
def test_a_damaged_file_is_compiled_again_and_mended(cache, compiled, damage):
    cubin = build_cache.build(program()).cubin
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [build_cache.build(program()).cubin for _ in range(2)] == [cubin, cubin]
    assert len(compiled) == 2


def test_whatever_changes_the_code_misses_the_cache(tmp_path, compiled, monkeypatch):
    template = tmp_path / "put.cu.j2"
    template.write_text('#include "value.cuh"\n' + PUT)
    cubins = set()
    for header, value in ((1, "kValue"), (2, "kValue"), (2, "3")):
        (tmp_path / "value.cuh").write_text(f"constexpr int kValue = {header};")
        last = render_file(template, 90, {"value": value})
        cubins.add(build_cache.build(last).cubin)
    assert len(cubins) == 3
    major, minor = nvrtc.version()
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor - 1))
    build_cache.build(last)
    assert len(compiled) == 4


def test_threads_build_at_once(cache):
    programs = [program(value % 2) for value in range(8)]
    with ThreadPoolExecutor(8) as pool:
        cubins = [built.cubin for built in pool.map(build_cache.build, programs)]
    assert cubins == [nvrtc.build(each).cubin for each in programs[:2]] * 4
    assert len(list(cache.iterdir())) == 2


def test_the_disk_can_be_left_alone(cache, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    assert build_cache.build(program()).cubin
    assert not cache.exists()


def test_a_cache_that_cannot_be_written_names_the_fix(cache, monkeypatch):
    cache.write_text("a file, where a folder should be")
    monkeypatch.setattr(nvrtc, "cupy_can_compile", lambda _: False)
    with pytest.raises(dragonrt.GpuUnavailableError, match="Set CUPY_CACHE_DIR"):
        cupy_module.load(program(), H100)


@pytest.mark.gpu
def test_a_cubin_from_nvrtc_loads_in_any_thread_and_runs(gpu, cache, monkeypatch):
    if gpu.arch.number != 90:
        pytest.skip("needs compute_90")
    monkeypatch.setattr(nvrtc, "cupy_can_compile", lambda _: False)
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.submit(gpu.device.functions, program(40)).result()) == ["put"]
    assert len(list(cache.glob("*.dragonrt.cubin"))) == 1
    x = gpu.array(np.zeros(1, np.int32))
    dragonrt.compile(source=PUT, value=40)["put"].launch(1, 128, x, 2)
    assert x.item() == 42
    with pytest.raises(dragonrt.CompileError, match='must be declared extern "C"'):
        dragonrt.compile(source="__global__ void mangled() {}")
