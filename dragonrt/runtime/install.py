"""Checks that driver, card, CuPy and NVRTC fit together, and says what to install if not."""

import functools
import importlib
import importlib.metadata
import re
import sys
from pathlib import Path
from typing import Any

from dragonrt.runtime import driver
from dragonrt.runtime.errors import GpuUnavailableError

OLDEST_CARD = {12: 61, 13: 75}  # by CUDA release; 6.1 is the first with dp4a
_OLDEST_CUPY = 14
_IN_A_CHECKOUT = not (Path(__file__).parents[1] / "kernels").is_dir()  # a wheel has them inside


def extra_command(extra: str) -> str:
    if _IN_A_CHECKOUT:
        return f'pip install ".[{extra}]" in the dragonrt checkout'
    # This Python's pip keeps the installed copy; another's would look for the name in an index.
    return f'{sys.executable} -m pip install "dragonrt[{extra}]"'


def install_command(cuda: int) -> str:
    return extra_command(f"cuda{cuda}")


def beside_torch(cuda: int) -> int:
    """That release, or the older one of an installed PyTorch, whose packages it would replace."""
    try:
        requirements = importlib.metadata.requires("torch") or []
    except importlib.metadata.PackageNotFoundError:
        return cuda
    built_for = map(int, re.findall(r"nvidia-cudnn-cu(\d+)", " ".join(requirements)))
    return min({cuda, *built_for} & OLDEST_CARD.keys())


def release_for(arch: int) -> int:
    """The newest CUDA release that knows the architecture, and that a driver here supports."""
    try:
        newest = driver.cuda_version()[0]
    except GpuUnavailableError:
        newest = max(OLDEST_CARD)
    return max(_releases(newest, arch), default=min(OLDEST_CARD))


def _releases(newest: int, capability: int) -> list[int]:
    return [cuda for cuda, oldest in OLDEST_CARD.items() if cuda <= newest and oldest <= capability]


def installed_cupy() -> dict[int, str]:
    """CuPy's version, by the CUDA release that each installed wheel is for."""
    versions = {}
    for cuda in (11, 12, 13):
        try:
            versions[cuda] = importlib.metadata.version(f"cupy-cuda{cuda}x")
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


@functools.cache
def require_cupy() -> Any:
    """The `cupy` module, once it is known to work with this driver and card."""
    newest = _best_cuda_release()
    cuda = beside_torch(newest)
    _check_wheel(newest, cuda)
    try:
        cupy = importlib.import_module("cupy")
        cupy.cuda.runtime.getDeviceCount()
        compiler, _ = cupy.cuda.nvrtc.getVersion()
    except ModuleNotFoundError as error:
        missing = "CuPy" if error.name == "cupy" else f"the module {error.name}"
        raise GpuUnavailableError(
            f"{missing} is not installed. Run {install_command(cuda)}"
        ) from None
    except OSError as error:
        if error.filename is None:
            raise _broken(error, cuda) from None
        raise unwritable_cache(error) from None
    except (ImportError, RuntimeError) as error:
        raise _broken(error, cuda) from None
    if compiler > newest:  # of two that are installed, any CuPy loads the newer
        raise GpuUnavailableError(
            f"NVRTC {compiler} is installed, but this driver and card need CUDA {newest}. Run "
            f"{install_command(newest)} in an environment without CUDA {compiler}'s libraries, "
            "which a PyTorch built for it brings too"
        )
    return cupy


def unwritable_cache(error: OSError) -> GpuUnavailableError:
    return GpuUnavailableError(
        f"the kernel cache cannot be written ({error}). Set CUPY_CACHE_DIR to a writable folder"
    )


def _broken(error: Exception, cuda: int) -> GpuUnavailableError:
    lines = [line for line in str(error).splitlines() if line.strip(" =")]
    return GpuUnavailableError(
        f"CuPy is installed but does not start ({lines[0] if lines else type(error).__name__}). "
        f"Run {install_command(cuda)}, which brings the CUDA libraries that it needs"
    )


def _best_cuda_release() -> int:
    major, minor = driver.cuda_version()
    card = driver.card(driver.current_device())
    if major < min(OLDEST_CARD):
        raise GpuUnavailableError(
            f"the driver supports CUDA {major}.{minor}, and dragonrt needs 12. Update the driver"
        )
    fitting = _releases(major, card.capability)
    if not fitting:
        raise GpuUnavailableError(
            f"the {card.name} has compute capability {card.capability / 10}; dragonrt needs 6.1"
        )
    return max(fitting)


def _check_wheel(best: int, advised: int) -> None:
    wheels = installed_cupy()
    names = " ".join(f"cupy-cuda{cuda}x" for cuda in wheels)
    fix = f"Run pip uninstall {names}, then {install_command(advised)}"
    if len(wheels) > 1:
        raise GpuUnavailableError(f"several CuPy wheels overwrite each other. {fix}")
    for cuda, version in wheels.items():
        if cuda > best:
            raise GpuUnavailableError(
                f"CuPy is built for CUDA {cuda}, but this driver and card need CUDA {best}. {fix}"
            )
        if int(version.split(".")[0]) < _OLDEST_CUPY:
            raise GpuUnavailableError(f"CuPy {version} is older than {_OLDEST_CUPY}. {fix}")
