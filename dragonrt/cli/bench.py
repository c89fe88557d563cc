"""`dragonrt bench`."""

import inspect
import time
from collections.abc import Callable, Sequence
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
    format: Annotated[Format, typer.Option(help="Of standard output.")] = Format.TABLE
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="List each result's errors in the table.")
    ] = False
    output_dir: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write report.json, summary.md and .csv.")
    ] = None
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the results: .png, .svg, .pdf, .jpg.")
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
    _run_one("gdn", common, **({"lengths": lengths} if lengths else {}))


_Lengths = Annotated[list[int] | None, typer.Argument(metavar="T", help="Default: 1024 8192.")]


@_command("layer")
def _layer(common: Common, lengths: _Lengths = None) -> None:
    """The whole delta-rule layer on T tokens, forward and backward."""
    _run_one("layer", common, **({"lengths": lengths} if lengths else {}))


@_command("kda")
def _kda(common: Common, lengths: _Lengths = None) -> None:
    """The delta rule with a decay for each channel on T tokens, forward and backward."""
    _run_one("kda", common, **({"lengths": lengths} if lengths else {}))


@_command("bdh")
def _bdh(common: Common) -> None:
    """The Dragon Hatchling layer, forward and backward, and one token of it."""
    _run_one("bdh", common)


@_command("decode")
def _decode(common: Common) -> None:
    """The decoding steps of the delta rule and of its layer, on float32 and bfloat16 pools."""
    _run_one("decode", common)


@_command("graph")
def _graph(common: Common) -> None:
    """32 one-row matrix products, launched directly and as a graph."""
    _run_one("graph", common)


@_command("lowbit")
def _lowbit(common: Common, profile: Profile = Profile.COMPACT) -> None:
    """The int8 products, their gradients, and the packed state."""
    _run_one("lowbit", common, profile=profile.value)


@_command("recurrent")
def _recurrent(common: Common) -> None:
    """Recurrent attention, forward and backward."""
    _run_one("recurrent", common)


@_command("rwkv8")
def _rwkv8(
    common: Common,
    profile: Annotated[
        Profile | None, typer.Option(help="Default: BURN_DRAGON_BENCH_PROFILE, else compact.")
    ] = None,
) -> None:
    """The RWKV-8 recurrence, forward and backward."""
    _run_one("rwkv8", common, **({"profile": profile.value} if profile else {}))


@_command("all")
def _all(common: Common) -> None:
    """Every suite with its defaults. --output-dir also gets a folder for each."""
    from dragonrt.bench.report import format_all, save_all
    from dragonrt.bench.suites import CPU_SECONDS, NEED_A_GPU, SUITES, check_environment

    check_environment()
    notice = _cpu_notice(common)
    on_cpu = common.device == Where.CPU or notice is not None
    suites = [suite for suite in SUITES if not (on_cpu and suite in NEED_A_GPU)]
    _prepare_outputs(common, suites)
    reports, end = [], time.monotonic() + CPU_SECONDS
    for suite in SUITES:
        if suite not in suites:
            typer.echo(f"Leaving out the {suite} suite, which needs a GPU.", err=True)
        else:
            seconds = (end - time.monotonic()) / 2  # the slow suites come first
            reports.append(_measure(suite, common, notice, cpu_seconds=seconds))
            notice = None
            if common.output_dir is not None:  # at once, in case a later suite is interrupted
                reports[-1].save(common.output_dir / suite)
    print(format_all(reports, common.format.value, verbose=common.verbose))
    if common.output_dir is not None:
        save_all(reports, common.output_dir)
    _finish(common, reports)


def _run_one(suite: str, common: Common, **options: Any) -> None:
    _prepare_outputs(common)
    report = _measure(suite, common, _cpu_notice(common), **options)
    # First, so that a full disk loses nothing.
    print(report.format(common.format.value, verbose=common.verbose))
    if common.output_dir is not None:
        report.save(common.output_dir)
    _finish(common, [report])


def _prepare_outputs(common: Common, subfolders: Sequence[str] = ()) -> None:
    """Fails before the run, not after it."""
    from dragonrt.bench.report import prepare_folder

    if common.output_dir is not None:
        for name in "", *subfolders:
            prepare_folder("--output-dir", common.output_dir / name)
    if common.plot is not None:
        try:
            from dragonrt.bench import plot
        except ModuleNotFoundError as error:
            typer.echo(f"Error: --plot: {error}", err=True)
            raise typer.Exit(1) from None
        plot.check_path("--plot", common.plot)


def _cpu_notice(common: Common) -> str | None:
    """Why `--device auto` takes the CPU, if it does."""
    from dragonrt.runtime.install import require_cupy

    if common.device == Where.AUTO:
        try:
            require_cupy()
        except GpuUnavailableError as error:
            return f"Timing the NumPy implementations on the CPU: {error}."
    return None


def _measure(suite: str, common: Common, notice: str | None, **options: Any) -> "Report":
    from dragonrt.bench.suites import run

    options |= {key: getattr(common, key) for key in ("arch", "warmup", "samples", "iters", "seed")}
    with progress_bar(notice) as progress:
        return run(suite, device=common.device.value, progress=progress, **options)


def _finish(common: Common, reports: Sequence["Report"]) -> None:
    failures = [row for report in reports for row in report.failures]
    for row in failures:
        for result, error in row["errors"].items():
            if not error["relative_l2"] <= error["limit"]:
                typer.echo(
                    f"Error: {row['operation']} {row['case']} {row['variant']}: {result} is "
                    f"outside its error limit of {error['limit']:g}, at {error['relative_l2']:.1e}",
                    err=True,
                )
    if common.plot is not None:
        from dragonrt.bench import plot

        plot.save(plot.draw(reports), common.plot)
    if failures:
        raise typer.Exit(1)
