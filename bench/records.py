"""Measurements as JSON lines, so that several runs can make one page."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.measurement import Measurement


@dataclass(frozen=True)
class Record:
    measure: str
    arguments: dict[str, Any]
    found: Measurement
    card: str
    copy_gb_per_s: float
    software: str

    def append_to(self, file: Path) -> None:
        with file.open("a", encoding="utf-8") as lines:
            lines.write(json.dumps(asdict(self)) + "\n")


def key(measure: str, arguments: dict[str, Any]) -> str:
    return f"{measure} {json.dumps(arguments, sort_keys=True)}"


def read(files: Iterable[Path]) -> dict[str, Record]:
    """By their keys. A case that was measured again counts with its last line."""
    records = {}
    for file in files:
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
            try:
                fields = json.loads(line)
                record = Record(**fields | {"found": Measurement(**fields["found"])})
            except (ValueError, TypeError, KeyError) as error:
                raise ValueError(f"line {number} of {file} is no measurement") from error
            records[key(record.measure, record.arguments)] = record
    return records
