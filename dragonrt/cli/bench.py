"""`dragonrt bench`."""

import dataclasses
import inspect
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dragonrt.cli.shared import ArchOption, progress_bar
from dragonrt.runtime.errors import GpuUnavailableError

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


class Profile(StrEnum):
    COMPACT = "compact"
    FULL = "full"


@dataclass(frozen=True)
class Common:
    """The options of every suite."""

    device: Annotated[Where, typer.Option(help="auto takes the CPU without a GPU.")] = Where.AUTO
    arch: ArchOption = None
    format: Format = Format.TABLE
    output_dir: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write report.json, summary.md and .csv.")
    ] = None
    warmup: Annotated[int | None, typer.Option(min=0, help="Samples thrown away.")] = None
    samples: Annotated[int | None, typer.Option(min=1, help="Samples kept.")] = None
    iters: Annotated[int | None, typer.Option(min=1, help="Calls a sample.")] = None
    seed: Annotated[int, typer.Option(min=0, help="Of the random inputs.")] = 0


def _command(name: str) -> Callable[[Callable[..., None]], None]:
    """Registers a function whose first parameter stands for all of `Common`."""

    def register(function: Callable[..., None]) -> None:
        common = inspect.signature(Common).parameters
        _, *own = inspect.signature(function).parameters.values()

        def command(**values: Any) -> None:
            function(Common(**{key: values.pop(key) for key in common}), **values)

        parameters = [*own, *common.values()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        app.command(name, help=function.__doc__)(command)

    return register


@_command("gdn")
def _gdn(
    common: Common,
    lengths: Annotated[
        list[int] | None, typer.Argument(metavar="T", help="Default: 1024 4096 8192.")
    ] = None,
) -> None:
    """The gated delta rule on sequences of T tokens."""
    _show(common, _run("gdn", common, **({"lengths": lengths} if lengths else {})))


@_command("decode")
def _decode(common: Common) -> None:
    """The gated delta rule's decoding step, on float32 and bfloat16 pools."""
    _show(common, _run("decode", common))


@_command("graph")
def _graph(common: Common) -> None:
    """32 one-row matrix products, launched directly and as a graph."""
    _show(common, _run("graph", common))


@_command("lowbit")
def _lowbit(common: Common, profile: Profile = Profile.COMPACT) -> None:
    """The int8 products, their gradients, and the packed state."""
    _show(common, _run("lowbit", common, profile=profile.value))


@_command("recurrent")
def _recurrent(common: Common) -> None:
    """Recurrent attention, forward and backward."""
    _show(common, _run("recurrent", common))


@_command("rwkv8")
def _rwkv8(
    common: Common,
    profile: Annotated[
        Profile | None, typer.Option(help="Default: BURN_DRAGON_BENCH_PROFILE, else compact.")
    ] = None,
) -> None:
    """The RWKV-8 recurrence, forward and backward."""
    _show(common, _run("rwkv8", common, **({"profile": profile.value} if profile else {})))


@_command("all")
def _all(common: Common) -> None:
    """Every suite with its defaults; --output-dir gets a folder for each."""
    from dragonrt.bench.suites import CPU_SECONDS, NEED_A_GPU, SUITES

    on_cpu = common.device == Where.CPU or (common.device == Where.AUTO and _why_no_gpu())
    reports, end = [], time.monotonic() + CPU_SECONDS
    for suite in SUITES:
        if on_cpu and suite in NEED_A_GPU:
            typer.echo(f"Leaving out the {suite} suite, which needs a GPU.", err=True)
        else:
            folder = common.output_dir and common.output_dir / suite
            seconds = (end - time.monotonic()) / 2  # the slow suites come first
            own = dataclasses.replace(common, output_dir=folder)
            reports.append(_run(suite, own, cpu_seconds=seconds))
    if common.format == Format.JSON:
        print(json.dumps([report.to_dict() for report in reports], indent=2))
    else:
        print("\n\n".join(report.format(common.format.value) for report in reports))
    _exit_on_failures(reports)


def _why_no_gpu() -> str | None:
    from dragonrt.runtime.install import require_cupy

    try:
        require_cupy()
    except GpuUnavailableError as error:
        return str(error)
    return None


def _run(suite: str, common: Common, **options: Any) -> "Report":
    from dragonrt.bench.suites import NEED_A_GPU, run

    folder = common.output_dir
    if folder is not None:  # before the run, whose results would otherwise be lost
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--output-dir: cannot make {folder}: {error.strerror}") from None
    if common.device == Where.AUTO and suite not in NEED_A_GPU and (reason := _why_no_gpu()):
        typer.echo(f"Timing the NumPy implementations on the CPU: {reason}.", err=True)
    options |= {key: getattr(common, key) for key in ("arch", "warmup", "samples", "iters", "seed")}
    with progress_bar() as progress:
        report = run(suite, device=common.device.value, progress=progress, **options)
    if folder is not None:
        try:
            report.save(folder)
        except OSError:
            print(report.format())
            raise
    return report


def _show(common: Common, report: "Report") -> None:
    print(report.format(common.format.value))
    _exit_on_failures([report])


def _exit_on_failures(reports: list["Report"]) -> None:
    failures = [row for report in reports for row in report.failures]
    for row in failures:
        case = f"{row['operation']} {row['case']} {row['variant']}"
        typer.echo(f"Error: {case} is outside its error limit of {row['error_limit']:g}", err=True)
    if failures:
        raise typer.Exit(1)
