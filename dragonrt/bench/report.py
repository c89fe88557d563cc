"""A suite's results, and their stored form."""

import csv
import dataclasses
import io
import json
import math
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dragonrt.bench import tables
from dragonrt.bench.files import check_writable
from dragonrt.runtime import checks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCHEMA = 1
FORMATS = ("table", "json", "csv", "markdown")
_FILES = {"report.json": "json", "summary.md": "markdown", "summary.csv": "csv"}

_REPORT_KEYS = {"suite": str, "device": dict, "settings": dict, "memory": dict, "rows": list}
_DEVICE_KEYS = {"kind": str, "name": str}
_CARD_KEYS = {"arch": str, "copy_gb_per_s": Real}
_POOL_KEYS = {"reserved_bytes": Real, "used_bytes": Real}
_ROW_KEYS = {"operation": str, "case": str, "variant": str, "shape": dict, "ms": Real | None}
_KIND_NAMES = {
    str: "a string",
    dict: "an object",
    list: "a list",
    Real: "a number",
    Real | None: "a number or null",
}


@dataclass(frozen=True, repr=False)
class Report:
    """One row for each case and variant; docs/command-line.md lists their keys."""

    suite: str
    device: dict[str, Any]
    settings: dict[str, Any]
    memory: dict[str, Any]
    rows: list[dict[str, Any]]

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The rows outside their error limit."""
        return [row for row in self.rows if row.get("passed") is False]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values; an error that is NaN or infinite becomes None."""
        return {"schema": SCHEMA, **_without_nan(dataclasses.asdict(self))}

    def format(self, format: str = "table", *, verbose: bool = False) -> str:
        """A "table" has the errors only with `verbose` or on a failure; the others always do."""
        checks.one_of("format", format, FORMATS)
        if format == "json":
            return json.dumps(self.to_dict(), indent=2)
        if format == "csv":
            return _csv([self])
        markdown = format == "markdown"
        text = tables.render(self.suite, self.device, self.rows, markdown, verbose or markdown)
        return text if self.device["kind"] == "cpu" else f"{text}\n\n{tables.pool_use(self.memory)}"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes report.json, summary.md and summary.csv."""
        _save(self.format, folder)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Bar charts, also written to `path` if there is one. Needs the extra `plot`."""
        from dragonrt.bench import plot

        figure = plot.draw([self])
        if path is not None:
            plot.save(figure, path)
        return figure

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads a report.json, or the folder that holds one."""
        file = Path(path, "report.json") if Path(path).is_dir() else Path(path)
        try:
            stored = json.loads(file.read_bytes())
        except json.JSONDecodeError as error:
            cause = f"invalid JSON: {error}" if error.doc.strip() else "an empty file"
            raise ValueError(f"{file}: expected a report, got {cause}") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"{file}: expected UTF-8, UTF-16 or UTF-32 text: {error}") from None
        if isinstance(stored, list):
            raise ValueError(f"{file}: expected one report, got a list. Load one suite's folder")
        _check_keys(file, "the report", stored, {"schema": object})
        if (schema := stored["schema"]) != SCHEMA:
            raise ValueError(
                f"{file}: expected one report of schema {SCHEMA}, got schema {schema!r}"
            )
        _check_contents(file, stored)
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})

    def __repr__(self) -> str:
        return self.format()

    def _repr_markdown_(self) -> str:
        return self.format("markdown")


def format_all(reports: Sequence[Report], format: str, *, verbose: bool = False) -> str:
    """Several reports as one document: JSON gets a list, and CSV one header."""
    if format == "json":
        return json.dumps([report.to_dict() for report in reports], indent=2)
    if format == "csv":
        return _csv(reports)
    return "\n\n".join(report.format(format, verbose=verbose) for report in reports)


def save_all(reports: Sequence[Report], folder: str | os.PathLike[str]) -> None:
    _save(partial(format_all, reports), folder)


def prepare_folder(name: str, folder: Path) -> None:
    """Creates it, and raises ValueError unless a report can be saved in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{name}: cannot create {folder}: {error.strerror}") from None
    for file in _FILES:
        check_writable(name, folder / file)


def _check_contents(file: Path, stored: dict[str, Any]) -> None:
    """The keys that the tables and plots cannot do without."""
    _check_keys(file, "the report", stored, _REPORT_KEYS)
    _check_keys(file, "device", stored["device"], _DEVICE_KEYS)
    if stored["device"]["kind"] != "cpu":
        _check_keys(file, "device", stored["device"], _CARD_KEYS)
        for moment, pool in stored["memory"].items():
            _check_keys(file, f"memory.{moment}", pool, _POOL_KEYS)
    for index, row in enumerate(stored["rows"]):
        _check_keys(file, f"rows[{index}]", row, _ROW_KEYS)


def _check_keys(file: Path, where: str, value: Any, kinds: Mapping[str, Any]) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{file}: expected {where} to be an object, got {reprlib.repr(value)}")
    for key, kind in kinds.items():
        if key not in value:
            raise ValueError(f"{file}: expected the key {key!r} in {where}, got {list(value)}")
        if not isinstance(value[key], kind):
            raise ValueError(
                f"{file}: expected {key!r} in {where} to be {_KIND_NAMES[kind]}, "
                f"got {reprlib.repr(value[key])}"
            )


def _save(formatted: Callable[[str], str], folder: str | os.PathLike[str]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, format in _FILES.items():
        Path(folder, name).write_text(formatted(format) + "\n", encoding="utf-8")


def _csv(reports: Sequence[Report]) -> str:
    rows = [
        {"suite": x.suite, "device": x.device["kind"], "name": x.device["name"], **_flatten(row)}
        for x in reports
        for row in x.rows
    ]
    text = io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().rstrip("\n")


def _flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
