"""Times dragonrt beside its peers and holds each ratio to its target: python -m bench.compare"""

import importlib.metadata
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import dragonrt
from bench.measurement import Measurement
from bench.records import Record, key
from bench.targets import cases_to_measure, judge, load_targets
from dragonrt.bench.machine import Gpu

SETTINGS = {"warmup": 3, "samples": 15}
_PEERS = (
    "torch",
    "fla-core",
    "flash-qla",
    "flashinfer-python",
    "nvidia-cudnn-frontend",
    "transformers",
)


def find_measure(name: str) -> Callable[..., Measurement]:
    module, function = name.split(".")
    found: Callable[..., Measurement] = getattr(
        importlib.import_module(f"bench.{module}"), function
    )
    return found


def setup(gpu: Gpu) -> tuple[str, float, str]:
    """What a record says of the card and the software."""
    card = gpu.describe()
    software = (
        f"dragonrt {dragonrt.__version__}",
        f"CuPy {card['cupy']}",
        f"NVRTC {card['nvrtc']}",
        f"driver for CUDA {card['driver_cuda']}",
        *(f"{name} {importlib.metadata.version(name)}" for name in _PEERS),
    )
    return card["name"], card["copy_gb_per_s"], ", ".join(software)


def rows(measure: str, arguments: dict[str, Any], found: Measurement) -> list[tuple[str, bool]]:
    """A line for each target of this case, and whether it is met."""
    targets = (x for x in load_targets() if x["measure"] == measure and arguments in x["cases"])
    return [(" | ".join(cells), met) for cells, met in (judge(x, found) for x in targets)]


def main(
    only: Annotated[
        str, typer.Option(help="Only cases whose measure and arguments contain this.")
    ] = "",
    save: Annotated[
        Path | None, typer.Option(help="Append the measurements to this file, for bench.page.")
    ] = None,
) -> None:
    """Exits with 1 if a target is missed, or a case fails."""
    cases = [case for case in cases_to_measure() if only in key(*case)]
    if not cases:
        sys.exit(f"Error: no case of targets.toml contains {only!r}")
    try:
        gpu = Gpu(SETTINGS)
        described = setup(gpu)
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"Error: {error.name} is not installed. Run pip install -r bench/requirements.txt")
    except dragonrt.GpuUnavailableError as error:
        sys.exit(f"Error: {error}")
    passed = True
    for measure, arguments in cases:
        try:
            found = find_measure(measure)(gpu, **arguments)
        except Exception:  # the other cases are still worth their minutes
            print(f"{key(measure, arguments)} failed:", traceback.format_exc(), file=sys.stderr)
            passed = False
        else:
            if save is not None:
                Record(measure, arguments, found, *described).append_to(save)
            for line, met in rows(measure, arguments, found):
                print(line, flush=True)
                passed &= met
        gpu.xp.get_default_memory_pool().free_all_blocks()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
