"""`dragonrt compile`."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dragonrt.cli.shared import TableOrJson, TableOrJsonOption, progress_bar

if TYPE_CHECKING:
    from dragonrt.runtime.arch import Arch
    from dragonrt.runtime.config import KernelConfig


def command(
    more_archs: Annotated[
        list[str] | None, typer.Argument(metavar="ARCH", help="As --arch.")
    ] = None,
    archs: Annotated[
        list[str] | None,
        typer.Option("--arch", metavar="ARCH", help="One or more; by default this machine's."),
    ] = None,
    kernel: Annotated[str | None, typer.Option(metavar="NAME", help="Only this kernel.")] = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print this kernel's rendered source.")
    ] = None,
    format: TableOrJsonOption = TableOrJson.TABLE,
) -> None:
    """Compile every kernel with NVRTC and list what it uses. Needs no GPU."""
    from dragonrt.bench.tables import table
    from dragonrt.ops import catalog
    from dragonrt.runtime import arch, checks

    spellings = [x for given in (*(archs or ()), *(more_archs or ())) for x in given.split(",")]
    chosen = [arch.parse(spelling, "--arch") for spelling in spellings] or [arch.arch()]
    jobs = [(each, config) for each in dict.fromkeys(chosen) for config in catalog.kernels(each)]
    if name := source or kernel:
        names = list(dict.fromkeys(config.name for _, config in jobs))
        checks.one_of(f"kernel for {', '.join(map(str, chosen))}", name, names)
        jobs = [(each, config) for each, config in jobs if config.name == name]
    if source:
        print(jobs[0][1].render(jobs[0][0]).source, end="")
        return

    rows: list[dict[str, Any]] = []
    with progress_bar() as progress, ThreadPoolExecutor(os.cpu_count()) as pool:
        for row in pool.map(lambda job: _compile(*job), jobs):
            progress(f"{row['arch']} {row['kernel']}", len(rows), len(jobs))
            rows.append(row)
    if format == TableOrJson.JSON:
        print(json.dumps(rows, indent=2))
        return
    keys = "arch", "kernel", "configuration", "registers", "shared_bytes", "spill_bytes"
    cells = [[str(row[key]) for key in keys] for row in rows]
    print(table([key.replace("_", " ") for key in keys], cells, 3, markdown=False))


def _compile(arch: "Arch", config: "KernelConfig") -> dict[str, Any]:
    from dragonrt.runtime import nvrtc

    used = nvrtc.resources(nvrtc.build(config.render(arch)).log, config.name)
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    words = [name if x is True else str(x) for name, x in values.items() if x is not False]
    return {
        "arch": str(arch),
        "kernel": config.name,
        "configuration": " ".join(words),
        "registers": used.registers,
        "shared_bytes": used.static_shared_bytes + config.shared_bytes,
        "spill_bytes": used.spill_bytes,
        "serialized_wgmma": used.serialized_wgmma,
    }
