import ctypes
import functools
import os
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from dragonrt.runtime import driver, nvrtc
from dragonrt.runtime.errors import GpuUnavailableError
from dragonrt.runtime.install import require_cupy
from tests import backends
from tests.executor import Compiler, Executor, find_compiler

EXECUTOR_AND_GPU = ["executor", pytest.param("gpu", marks=pytest.mark.gpu)]

# The same examples in every run. The first of a test may compile for seconds.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--all-configurations",
        action="store_true",
        help="also run the tests marked `more`, which compile further configurations of a kernel",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-configurations"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("more")])
        items[:] = [x for x in items if not x.get_closest_marker("more")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu") and not why_no_gpu():
        # Parallel workers share the card.
        require_cupy().get_default_memory_pool().free_all_blocks()


@functools.cache
def why_no_gpu():
    try:
        require_cupy()
    except GpuUnavailableError as error:
        return str(error)
    return None


def skip_unless_ci(reason):
    (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def compiler(request, tmp_path_factory):
    command = find_compiler()
    if command is None:
        skip_unless_ci("the CPU executor needs a C++ compiler: install g++ or set CXX")
    cache = getattr(request.config, "cache", None)
    return Compiler(command, cache.mkdir("executor") if cache else tmp_path_factory.mktemp("built"))


@pytest.fixture(scope="session")
def executor(compiler):
    """A Hopper card; as on a real one, DRAGONRT_ARCH gets an older architecture's kernels."""
    return Executor(compiler)


@pytest.fixture
def needs_nvrtc():
    if nvrtc.version() is None:
        skip_unless_ci('needs NVRTC: pip install ".[cuda13]"')


@pytest.fixture
def cupy():
    return require_cupy()


@pytest.fixture
def gpu():
    return backends.on_gpu()


def _backend(request):
    if request.param == "executor":
        return backends.on_executor(request.getfixturevalue("executor"))
    return backends.on_gpu() if request.param == "gpu" else backends.on_host()


@pytest.fixture(params=EXECUTOR_AND_GPU)
def backend(request):
    """Wherever kernels run."""
    return _backend(request)


@pytest.fixture(params=["numpy", *EXECUTOR_AND_GPU])
def anywhere(request):
    """The same, and the NumPy implementation."""
    return _backend(request)


@pytest.fixture
def no_driver(monkeypatch):
    """A machine with no driver and no architecture asked for, whatever this one has."""

    def missing(*_, **__):
        raise OSError("cannot open shared object file")

    for variable in ("DRAGONRT_ARCH", "LOW_BIT_CUDA_NVRTC_ARCH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(driver, "ctypes", SimpleNamespace(CDLL=missing, c_int=ctypes.c_int))
    monkeypatch.setattr(driver, "capability_from_nvidia_smi", lambda _: None)
    caches = driver._library, driver.card, require_cupy
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
