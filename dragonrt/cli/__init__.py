"""The `dragonrt` command. Commands import what they need when they run, so that --help is quick."""

import sys
from typing import Annotated

import typer

from dragonrt import __version__
from dragonrt.cli import arch, bench, check, compile
from dragonrt.runtime.errors import CompileError, GpuUnavailableError

app = typer.Typer(
    help="GPU kernels for recurrent language models, compiled at run time.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("arch")(arch.command)
app.add_typer(bench.app, name="bench")
app.command("check")(check.command)
app.command("compile")(compile.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dragonrt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exits with 2 on wrong usage, and with 1 on any other failure."""
    try:
        app(arguments, prog_name="dragonrt")
    except (ValueError, GpuUnavailableError, CompileError, MemoryError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
