"""Writes results.md and its chart from saved measurements: python -m bench.page FILE..."""

import itertools
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from bench import chart, records
from bench.records import Record, key
from bench.targets import HEADERS, Target, judge, load_targets
from dragonrt.bench.tables import table

_UNMEASURED = "not measured"
_INTRODUCTION = """\
# Results

Measured by `python -m bench.compare`; [README.md](README.md) has the method. A ratio is the \
reference's figure over dragonrt's, or the reverse where the target says "at most". Of the peers \
that a row timed, the one under "Against" is the fastest, unless another is marked so."""


def render(targets: Sequence[Target], saved: dict[str, Record]) -> str:
    cases = [(target, case) for target in targets for case in target["cases"]]
    found = [saved.get(key(target["measure"], case)) for target, case in cases]
    measured = [record for record in found if record is not None]
    if not measured:
        raise ValueError("none of the measurements is a case of targets.toml")
    cards = [card for card, _ in Counter(record.card for record in measured).most_common()]
    rows = [(case[0], _row(*case, x, cards[0])) for case, x in zip(cases, found, strict=True)]
    parts = [_INTRODUCTION, *(_describe(card, measured) for card in cards)]
    parts.append(_count(cells for _, cells in rows))
    for family, related in itertools.groupby(rows, lambda row: row[0]["family"]):
        parts += f"## {family}", _table([cells for _, cells in related])
    return "\n\n".join(parts) + "\n"


def _row(target: Target, case: dict[str, Any], record: Record | None, card: str) -> list[str]:
    if record is None:
        return [f"`{key(target['measure'], case)}`", *[""] * (len(HEADERS) - 2), _UNMEASURED]
    cells, _ = judge(target, record.found)
    cells[0] += f"{chart.OTHER_CARD}{record.card}" * (record.card != card)
    return cells


def _describe(card: str, measured: Sequence[Record]) -> str:
    own = [record for record in measured if record.card == card]
    speed = statistics.median(record.copy_gb_per_s for record in own)
    software = "; or ".join(dict.fromkeys(record.software for record in own))
    return f"{card}, copying at {speed:,.0f} GB/s. {software}."


def _count(rows: Iterable[list[str]]) -> str:
    verdicts = Counter(cells[-1] for cells in rows)
    text = f"Targets met: {verdicts['yes']}. Missed: {verdicts['MISSED']}."
    return text + f" Not measured: {verdicts[_UNMEASURED]}." * (_UNMEASURED in verdicts)


def _table(rows: Sequence[list[str]]) -> str:
    """Without the columns that no row fills."""
    filled = [any(column) for column in zip(*rows, strict=True)]
    headers, *cells = (list(itertools.compress(row, filled)) for row in (HEADERS, *rows))
    return table(headers, cells, 2, markdown=True)


def main(
    files: Annotated[list[Path], typer.Argument(help="From bench.compare --save, oldest first.")],
    output: Annotated[Path, typer.Option(help="The chart goes beside it.")] = chart.PAGE,
) -> None:
    try:
        output.write_text(render(load_targets(), records.read(files)), encoding="utf-8")
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    chart.main(output)


if __name__ == "__main__":
    typer.run(main)
