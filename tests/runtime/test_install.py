"""Each broken installation gets a message that names the fix."""

import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
from packaging.requirements import Requirement

from dragonrt import GpuUnavailableError
from dragonrt.runtime import driver, install, nvrtc
from dragonrt.runtime.render import render_text


@pytest.fixture(autouse=True)
def torch_requires(monkeypatch):
    """What the installed PyTorch asks for: at first nothing, like a build for the CPU."""
    requirements = []
    monkeypatch.setattr(install.importlib.metadata, "requires", lambda _: requirements)
    return requirements


def test_no_driver(no_driver):
    with pytest.raises(GpuUnavailableError, match=r"no NVIDIA driver .* Install the driver"):
        install.require_cupy()


@pytest.mark.parametrize(
    ("cuda", "capability", "wheels", "import_error", "message"),
    [
        (13, 90, {}, ModuleNotFoundError(name="cupy"), r'CuPy is not installed.*"\.\[cuda13\]"'),
        (12, 90, {}, ModuleNotFoundError(name="cupy"), r'CuPy is not installed.*"\.\[cuda12\]"'),
        (12, 90, {13: "14.2"}, None, r"CUDA 13, but .* uninstall cupy-cuda13x, .*\[cuda12\]"),
        (13, 61, {13: "14.2"}, None, r"need CUDA 12\. Run pip uninstall cupy-cuda13x"),
        (13, 90, {12: "14.2", 13: "14.2"}, None, "uninstall cupy-cuda12x cupy-cuda13x"),
        (13, 90, {12: "13.6"}, None, r"CuPy 13\.6 is older than 14"),
        (13, 90, {12: "14.2"}, ImportError("libnvrtc.so.12"), r"\(libnvrtc\.so\.12\)\. Run pip"),
        (13, 90, {13: "14.2"}, PermissionError(13, "denied", "/cache"), "Set CUPY_CACHE_DIR"),
        (11, 90, {}, None, "Update the driver"),
        (12, 52, {}, None, r"compute capability 5\.2; dragonrt needs 6\.1"),
    ],
)
def test_mismatches(no_driver, monkeypatch, cuda, capability, wheels, import_error, message):
    def failing_import(_):
        raise import_error

    monkeypatch.setattr(driver, "cuda_version", lambda: (cuda, 0))
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "card", lambda _: driver.Card("card", capability, 1, 1, 1, 1))
    monkeypatch.setattr(install, "installed_cupy", lambda: wheels)
    monkeypatch.setattr(install.importlib, "import_module", failing_import)
    with pytest.raises(GpuUnavailableError, match=message):
        install.require_cupy()


def test_an_nvrtc_that_is_too_new_for_the_driver(no_driver, monkeypatch):
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 8))
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "card", lambda _: driver.Card("card", 90, 1, 1, 1, 1))
    monkeypatch.setattr(install, "installed_cupy", lambda: {12: "14.2"})
    cupy = Mock(**{"cuda.nvrtc.getVersion.side_effect": [(13, 0), (12, 9)]})
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(GpuUnavailableError, match=r"NVRTC 13 is installed, but .* need CUDA 12"):
        install.require_cupy()
    assert install.require_cupy() is cupy


@pytest.mark.parametrize(
    ("cuda", "arch", "extra"), [(None, 90, 13), (None, 61, 12), (13, 90, 13), (12, 90, 12)]
)
def test_a_missing_nvrtc_is_one_that_the_driver_can_use(no_driver, monkeypatch, cuda, arch, extra):
    if cuda:
        monkeypatch.setattr(driver, "cuda_version", lambda: (cuda, 0))
    monkeypatch.setattr(nvrtc, "_bindings", lambda: None)
    with pytest.raises(GpuUnavailableError, match=rf"NVRTC is not installed.*\[cuda{extra}\]"):
        nvrtc.build(render_text("", arch, {}))


@pytest.mark.parametrize(
    ("cuda", "torch_cuda", "extra"), [(13, 12, 12), (13, 13, 13), (12, 13, 12)]
)
def test_the_advised_extra_suits_pytorch(
    no_driver, monkeypatch, torch_requires, cuda, torch_cuda, extra
):
    torch_requires += ["jinja2", f'nvidia-cudnn-cu{torch_cuda}==9.1; platform_system == "Linux"']
    monkeypatch.setattr(driver, "cuda_version", lambda: (cuda, 0))
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "card", lambda _: driver.Card("card", 90, 1, 1, 1, 1))
    monkeypatch.setattr(install, "installed_cupy", dict)
    monkeypatch.setattr(nvrtc, "_bindings", lambda: None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    for attempt in (install.require_cupy, lambda: nvrtc.build(render_text("", 90, {}))):
        with pytest.raises(GpuUnavailableError, match=rf"is not installed.*\[cuda{extra}\]"):
            attempt()


@pytest.mark.parametrize(
    ("extra", "suffix", "versions"),
    [
        pytest.param("cuda12", "-cu12", "12.6.85 12.6.77 12.6.4.1 10.3.7.77", id="2.11+cu126"),
        pytest.param("cuda12", "-cu12", "12.8.93 12.8.90 12.8.4.1 10.3.9.90", id="2.11+cu128"),
        pytest.param("cuda13", "", "13.0.88 13.0.96 13.1.0.3 10.4.0.35", id="2.11+cu130"),
        pytest.param("cuda13", "", "13.2.86 13.2.86 13.4.3.11 10.4.5.76", id="2.16"),
    ],
)
def test_the_extras_accept_the_libraries_beside_pytorch(extra, suffix, versions):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = {x.name: x for x in map(Requirement, project["optional-dependencies"][extra])}
    # Either of these would pin every library to one release of the toolkit.
    assert "cuda-toolkit" not in wanted
    assert not any(requirement.extras for requirement in wanted.values())
    libraries = "cuda-nvrtc", "cuda-runtime", "cublas", "curand"
    for library, version in zip(libraries, versions.split(), strict=True):
        assert version in wanted[f"nvidia-{library}{suffix}"].specifier


def test_outside_a_checkout_the_fix_needs_none(monkeypatch):
    monkeypatch.setattr(install, "_IN_A_CHECKOUT", False)
    assert install.install_command(12) == f'{sys.executable} -m pip install "dragonrt[cuda12]"'


def test_importing_and_numpy_calls_load_no_gpu_library():
    script = """
import sys, numpy, dragonrt
one = numpy.ones((1, 1, 1, 1))
assert dragonrt.gated_delta_rule(one, one, one, one[0], one[0]).output == 1
assert dragonrt.bench.run
print([name for name in ("cupy", "torch", "cuda.bindings", "matplotlib") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
