"""Each kind of call's host time, beside another checkout's: python -m bench.host [FOLDER]"""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from dragonrt.bench.tables import table

_CASES = Path(__file__).with_name("host_cases.py")
_ROUNDS = 7


def _start(checkout: Path, *arguments: str, **variables: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", _CASES, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | variables | {"PYTHONPATH": str(checkout)},
    )


def _answer(worker: "subprocess.Popen[str]", case: str | None = None) -> str:
    assert worker.stdin
    assert worker.stdout
    if case:
        print(case, file=worker.stdin, flush=True)
    return worker.stdout.readline().strip() or sys.exit("Error: a checkout's process failed")


def _cold_microseconds(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        caches = {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        with _start(checkout, "--cold", **caches) as worker:
            return float(_answer(worker))


def main(
    baseline: Annotated[
        Path | None, typer.Argument(exists=True, file_okay=False, help="Another checkout.")
    ] = None,
) -> None:
    """The checkouts take turns, since a host's speed drifts."""
    checkouts = [Path(__file__).parents[1], *([baseline.resolve()] if baseline else [])]
    times: dict[str, list[float]] = {}
    with ExitStack() as stack:
        workers = [stack.enter_context(_start(checkout)) for checkout in checkouts]
        names, *_ = [_answer(worker).split("\t") for worker in workers]
        for case in names:
            rounds = [[float(_answer(x, case)) for x in workers] for _ in range(_ROUNDS)]
            times[case] = list(map(statistics.median, zip(*rounds, strict=True)))
    times["cold cache: `gated_delta_rule_backward`"] = list(map(_cold_microseconds, checkouts))
    rows = [
        [case, *(f"{x:,.1f} us" for x in found), *(f"{x / found[0]:.2f}x" for x in found[1:])]
        for case, found in times.items()
    ]
    headers = ["Case", "Host time", *(["Baseline", "Speed-up"] if baseline else [])]
    print(table(headers, rows, 1, markdown=True))


if __name__ == "__main__":
    typer.run(main)
