"""`dragonrt bench`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dragonrt.cli.shared import ArchOption, progress_bar

if TYPE_CHECKING:
    from dragonrt.bench import Report

app = typer.Typer(help="Check and time the kernels.", no_args_is_help=True, rich_markup_mode=None)


class Where(StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"


DeviceOption = Annotated[Where, typer.Option("--device", help="auto uses the CPU without a GPU.")]
FormatOption = Annotated[Format, typer.Option("--format")]
OutputOption = Annotated[
    Path | None,
    typer.Option("--output-dir", file_okay=False, help="Write report.json, summary.md and .csv."),
]
Warmup = Annotated[int | None, typer.Option("--warmup", min=0, help="Samples thrown away.")]
Samples = Annotated[int | None, typer.Option("--samples", min=1, help="Samples kept.")]
Iters = Annotated[int | None, typer.Option("--iters", min=1, help="Calls a sample.")]
Seed = Annotated[int, typer.Option("--seed", min=0, help="Of the random inputs.")]


@app.command()
def gdn(
    lengths: Annotated[
        list[int] | None, typer.Argument(metavar="T", help="Default: 1024 4096 8192.")
    ] = None,
    device: DeviceOption = Where.AUTO,
    arch: ArchOption = None,
    format: FormatOption = Format.TABLE,
    output_dir: OutputOption = None,
    warmup: Warmup = None,
    samples: Samples = None,
    iters: Iters = None,
    seed: Seed = 0,
) -> None:
    """The gated delta rule on sequences of T tokens."""
    options = {"lengths": lengths} if lengths else {}
    repeats = {"warmup": warmup, "samples": samples, "iters": iters, "seed": seed}
    report = _run("gdn", output_dir, device=device.value, arch=arch, **repeats, **options)
    print(report.format(format.value))
    _exit_on_failures([report])


@app.command("all")
def every_suite(
    device: DeviceOption = Where.AUTO,
    arch: ArchOption = None,
    format: FormatOption = Format.TABLE,
    output_dir: OutputOption = None,
    warmup: Warmup = None,
    samples: Samples = None,
    iters: Iters = None,
    seed: Seed = 0,
) -> None:
    """Every suite with its defaults; --output-dir gets a folder for each."""
    from dragonrt.bench import SUITES

    repeats = {"warmup": warmup, "samples": samples, "iters": iters, "seed": seed}
    reports = [
        _run(suite, output_dir and output_dir / suite, device=device.value, arch=arch, **repeats)
        for suite in SUITES
    ]
    if format == Format.JSON:
        print(json.dumps([report.to_dict() for report in reports], indent=2))
    else:
        print("\n\n".join(report.format(format.value) for report in reports))
    _exit_on_failures(reports)


def _run(suite: str, output_dir: Path | None, **options: Any) -> "Report":
    from dragonrt import bench
    from dragonrt.runtime.errors import GpuUnavailableError
    from dragonrt.runtime.install import require_cupy

    if output_dir is not None:  # before the run, whose results would otherwise be lost
        try:
            output_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--output-dir: cannot make {output_dir}: {error.strerror}") from None
    if options["device"] == "auto":
        try:
            require_cupy()
        except GpuUnavailableError as error:
            typer.echo(f"Timing the NumPy implementations on the CPU: {error}.", err=True)
    with progress_bar() as progress:
        report = bench.run(suite, progress=progress, **options)
    if output_dir is not None:
        try:
            report.save(output_dir)
        except OSError:
            print(report.format())
            raise
    return report


def _exit_on_failures(reports: list["Report"]) -> None:
    failures = [row for report in reports for row in report.failures]
    for row in failures:
        case = f"{row['operation']} {row['case']} {row['variant']}"
        typer.echo(f"Error: {case} is outside its error limit of {row['error_limit']:g}", err=True)
    if failures:
        raise typer.Exit(1)
