"""`dragonrt arch`."""

import json
from typing import Any

from dragonrt.cli.shared import ArchOption, TableOrJson, TableOrJsonOption


def command(arch: ArchOption = None, format: TableOrJsonOption = TableOrJson.TABLE) -> None:
    """Show the architecture, the installed libraries, and the kernel that each call gets."""
    facts = _facts(arch)
    if format == TableOrJson.JSON:
        print(json.dumps(facts, indent=2))
        return
    print(facts.pop("arch"))
    kernels, problem = facts.pop("kernels"), facts.pop("problem")
    facts["features"] = ", ".join(name for name, used in facts["features"].items() if used)
    for name, value in facts.items():
        print(f"{name + ':':<10}{value or 'none'}")
    if problem:
        print(f"problem:  {problem}")
    print("kernels:")
    width = max(map(len, kernels))
    for call, kernel in kernels.items():
        print(f"  {call:<{width}}  {kernel}")


def _facts(spelling: str | None) -> dict[str, Any]:
    from dragonrt.ops import catalog
    from dragonrt.runtime import arch, cupy_device, driver, install, nvrtc
    from dragonrt.runtime.errors import GpuUnavailableError

    card = cuda = problem = None
    with arch.forced(spelling):
        chosen = arch.arch()
        try:
            cuda = "CUDA {}.{}".format(*driver.cuda_version())
            card = driver.card(driver.current_device()).name
            cupy_device.current_gpu().check_runs(chosen)
        except (GpuUnavailableError, ValueError) as error:
            problem = str(error)
    wheels = install.installed_cupy()
    return {
        "arch": str(chosen),
        "source": chosen.source,
        "card": card,
        "driver": cuda,
        "nvrtc": ".".join(map(str, nvrtc.version() or ())) or None,
        "cupy": ", ".join(f"{v} for CUDA {release}" for release, v in wheels.items()) or None,
        "features": chosen.features,
        "problem": problem,
        "kernels": catalog.choices(chosen),
    }
