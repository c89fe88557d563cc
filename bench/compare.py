"""Times dragonrt beside its peers and holds each ratio to its target: python -m bench.compare"""

import importlib.metadata
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import dragonrt
from bench.measurement import Measurement
from dragonrt.bench.machine import Gpu
from dragonrt.bench.tables import table

TARGETS = Path(__file__).with_name("targets.toml")
_PEERS = (
    "torch",
    "fla-core",
    "flash-qla",
    "flashinfer-python",
    "nvidia-cudnn-frontend",
    "transformers",
)
_HEADERS = ("Case", "Against", "dragonrt", "Reference", "Ratio", "Target", "Error", "Met")


def load_targets() -> list[dict[str, Any]]:
    return list(tomllib.loads(TARGETS.read_text(encoding="utf-8"))["target"])


def find_measure(name: str) -> Callable[..., Measurement]:
    module, function = name.split(".")
    found: Callable[..., Measurement] = getattr(
        importlib.import_module(f"bench.{module}"), function
    )
    return found


def judge(target: dict[str, Any], found: Measurement) -> tuple[list[str], bool]:
    """The row of the table, and whether the target and the error limit are both met."""
    if "ratio" in target:
        ratio = found.reference / found.ours
        met, wanted = ratio >= target["ratio"], f"at least {target['ratio']}x"
    elif "at_most" not in target:
        ratio, met, wanted = found.reference / found.ours, True, "none"
    else:
        ratio = found.ours / found.reference
        met, wanted = ratio <= target["at_most"], f"at most {target['at_most']}x"
    error = ""
    if found.error is not None and found.error_limit is not None:
        met = met and found.error <= found.error_limit
        error = f"{found.error:.1e}"
    figures = [
        f"{x:,.{2 if x < 10 else 1 if x < 100 else 0}f} {found.unit}"
        for x in (found.ours, found.reference)
    ]
    verdict = "yes" if met else "MISSED"
    return [
        found.case,
        found.reference_name,
        *figures,
        f"{ratio:.2f}x",
        wanted,
        error,
        verdict,
    ], met


def main(
    only: Annotated[str, typer.Option(help="Only measures whose name contains this.")] = "",
    output: Annotated[
        Path | None, typer.Option(help="Also write the page here, and its chart beside it.")
    ] = None,
) -> None:
    """Exits with 1 if a target is missed."""
    charted = not only and output is not None  # part of a page lacks the chart's rows
    try:
        versions = [f"{name} {importlib.metadata.version(name)}" for name in _PEERS]
        if charted:  # a missing library should stop the run before it, not after
            importlib.metadata.version("matplotlib")
        gpu = Gpu({"warmup": 3, "samples": 15})
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"Error: {error.name} is not installed. Run pip install -r bench/requirements.txt")
    except dragonrt.GpuUnavailableError as error:
        sys.exit(f"Error: {error}")
    rows = []
    for target in load_targets():
        for case in target["cases"] if only in target["measure"] else ():
            rows.append(judge(target, find_measure(target["measure"])(gpu, **case)))
            print(" | ".join(rows[-1][0]), file=sys.stderr)
            gpu.xp.get_default_memory_pool().free_all_blocks()

    card = gpu.describe()
    page = (
        "# Results\n\n"
        "Written by `python -m bench.compare`; [README.md](README.md) has the method.\n\n"
        f"{card['name']}, copying at {card['copy_gb_per_s']:,.0f} GB/s. "
        f"dragonrt {dragonrt.__version__}, CuPy {card['cupy']}, NVRTC {card['nvrtc']}, "
        f"driver for CUDA {card['driver_cuda']}, {', '.join(versions)}.\n\n"
        f"{table(_HEADERS, [cells for cells, _ in rows], 2, markdown=True)}\n"
    )
    print(page, end="")
    if output is not None:
        output.write_text(page, encoding="utf-8")
        if charted:
            from bench import chart

            chart.main(output)
    sys.exit(0 if all(met for _, met in rows) else 1)


if __name__ == "__main__":
    typer.run(main)
