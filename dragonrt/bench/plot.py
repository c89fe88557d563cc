"""Reports as bar charts. Importing this module needs the extra `plot`."""

import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dragonrt.bench import tables
from dragonrt.bench.files import check_writable
from dragonrt.bench.tables import Row
from dragonrt.runtime import checks
from dragonrt.runtime.install import extra_command

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.ticker import EngFormatter, MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"a plot needs matplotlib ({error}). Run {extra_command('plot')}", name=error.name
    ) from None

SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")

_DPI, _FONT_SIZE = 130, 9
_COLUMN_INCHES, _LINE_INCHES, _PANEL_INCHES, _HEADING_INCHES = 8.0, 0.22, 1.0, 0.7
_MARGIN_INCHES = 0.1
_MOST_COLUMNS = 3
_BEST, _OTHER, _FAILED, _FAINT = "#1f6fb5", "#a3bdd4", "#c62828", "#666666"
_LABEL_ROOM = 1.5  # an axis's length over its longest bar


class _Report(Protocol):
    """What a chart needs of a `Report`, whose own `plot` method imports this module."""

    @property
    def suite(self) -> str: ...
    @property
    def device(self) -> dict[str, Any]: ...
    @property
    def rows(self) -> list[Row]: ...


class _Measure(NamedTuple):
    """What a panel's bars, their labels and its axis show."""

    key: str
    axis: str
    unit: str  # follows the number in a label
    longer_is_faster: bool = True


_SPEEDUP = _Measure("speedup", "speed-up over {baseline}", "x")
_TOKENS = _Measure("tokens_per_s", "tokens/s", " tokens/s")
_BANDWIDTH = _Measure("gb_per_s", "GB/s", " GB/s")
_PER_PRODUCT = {
    "device time": _Measure("us_per_product", "µs per product", " µs", longer_is_faster=False),
    "host time": _Measure("host_ns_per_product", "ns per product", " ns", longer_is_faster=False),
}
_PREFERRED = {
    "gdn": _TOKENS,
    "layer": _TOKENS,
    "kda": _TOKENS,
    "bdh": _TOKENS,
    "decode": _BANDWIDTH,
}


class _Panel(NamedTuple):
    """One operation. A line is a label and its row, or a case's heading and None."""

    title: str
    measure: _Measure
    lines: list[tuple[str, Row | None]]

    @property
    def rows(self) -> list[Row]:
        return [row for _, row in self.lines if row]


class _NotebookFigure(Figure):
    """A notebook shows a plain figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def check_path(name: str, path: str | os.PathLike[str]) -> None:
    """Raises ValueError unless a picture can be written there. Leaves the file as it is."""
    checks.one_of(f"{name}'s suffix", Path(path).suffix.lower(), SUFFIXES)
    check_writable(name, path)


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    check_path("path", path)
    figure.savefig(path, dpi=_DPI)


def draw(reports: Sequence[_Report]) -> Figure:
    """A panel for each operation. Several reports share a few columns of about equal height."""
    panels = [_panels(report) for report in reports]
    inches = [
        _HEADING_INCHES + sum(_PANEL_INCHES + _LINE_INCHES * len(panel.lines) for panel in each)
        for each in panels
    ]
    columns = _balanced(inches, min(len(reports), _MOST_COLUMNS))
    height = max(sum(inches[i] for i in column) for column in columns)
    layout = ConstrainedLayoutEngine(h_pad=_MARGIN_INCHES, w_pad=_MARGIN_INCHES)
    figure = _NotebookFigure((_COLUMN_INCHES * len(columns), height), layout=layout)
    strips = figure.subfigures(1, len(columns), squeeze=False)[0]
    for column, strip in zip(columns, strips, strict=True):
        heights = [inches[i] for i in column]
        heights.append(max(height - sum(heights), 1e-3))  # left blank
        grid = strip.add_gridspec(len(heights), height_ratios=heights)
        for place, i in enumerate(column):
            _draw_report(strip.add_subfigure(grid[place]), reports[i], panels[i])
    return figure


def _balanced(heights: Sequence[float], count: int) -> list[list[int]]:
    columns: list[list[int]] = [[] for _ in range(count)]
    for index in sorted(range(len(heights)), key=lambda i: -heights[i]):
        min(columns, key=lambda column: sum(heights[i] for i in column)).append(index)
    return sorted(map(sorted, columns))


def _panels(report: _Report) -> list[_Panel]:
    panels = []
    for operation, rows in tables.group(report.rows, "operation").items():
        lines: list[tuple[str, Row | None]] = []
        title, variant = operation, rows[0]["variant"]
        if len(tables.group(rows, "variant")) == 1:
            title += "" if variant in operation else f": {variant}"
            lines += [(row["case"], row) for row in rows]
        else:
            for case, variants in tables.group(rows, "case").items():
                lines += [(case, None), *((row["variant"], row) for row in variants)]
        if report.suite == "graph":
            panels += [_Panel(f"{title}: {name}", x, lines) for name, x in _PER_PRODUCT.items()]
        else:
            panels.append(_Panel(title, _measure(report.suite, rows), lines))
    return panels


def _measure(suite: str, rows: Sequence[Row]) -> _Measure:
    """The first that every timed row has; a speed-up needs a baseline that ran."""
    compared = len(tables.group(rows, "variant")) > 1
    wanted = _PREFERRED.get(suite, _SPEEDUP if compared else _TOKENS), _TOKENS
    timed = [row for row in rows if row["ms"] is not None]
    return next((x for x in wanted if all(row.get(x.key) for row in timed)), _BANDWIDTH)


def _draw_report(figure: SubFigure, report: _Report, panels: Sequence[_Panel]) -> None:
    heading = f"dragonrt bench {report.suite}\non {tables.describe(report.device)}"
    figure.suptitle(heading, fontsize=_FONT_SIZE + 2, fontweight="bold")
    grid = figure.add_gridspec(len(panels), height_ratios=[len(x.lines) for x in panels])
    for place, panel in enumerate(panels):
        axes = figure.add_subplot(grid[place])
        _draw_rows(axes, panel)
        _draw_frame(axes, panel)


def _draw_rows(axes: Axes, panel: _Panel) -> None:
    for y, (_, row) in enumerate(panel.lines):
        if row is None:
            continue
        length, text, colour = 0.0, f"did not run: {row.get('skipped')}", _FAINT
        if row["ms"] is not None:
            length = row[panel.measure.key]
            text, colour = _label(length, panel.measure), "black"
            fill, hatch = _BEST if _is_fastest(row, panel) else _OTHER, None
            if row.get("passed") is False:
                text, colour, fill, hatch = f"FAILED its check, {text}", _FAILED, _FAILED, "///"
            axes.barh(y, length, 0.75, color=fill, hatch=hatch, edgecolor="white", linewidth=0)
        axes.annotate(
            text,
            (length, y),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            color=colour,
            fontsize=_FONT_SIZE - 0.5,
        )


def _is_fastest(row: Row, panel: _Panel) -> bool:
    """Of its case's correct variants."""
    rivals = [x for x in panel.rows if x["case"] == row["case"] and x.get("passed")]
    best = max if panel.measure.longer_is_faster else min
    key = panel.measure.key
    return bool(row[key] == best((x[key] for x in rivals), default=None))


def _label(value: float, measure: _Measure) -> str:
    value, prefix = float(f"{value:.3g}"), ""
    if measure == _TOKENS and value >= 1e3:  # as on the axis
        value, prefix = (value / 1e6, "M") if value >= 1e6 else (value / 1e3, "k")
    decimals = max(0, 2 - math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}{prefix}{measure.unit}"


def _draw_frame(axes: Axes, panel: _Panel) -> None:
    measure = panel.measure
    axes.set_title(panel.title, loc="left", fontsize=_FONT_SIZE + 1, fontweight="bold")
    axes.set_yticks(range(len(panel.lines)), [label for label, _ in panel.lines])
    for label, (_, row) in zip(axes.get_yticklabels(), panel.lines, strict=True):
        label.set_fontweight("normal" if row else "bold")
    axes.set_ylim(len(panel.lines) - 0.5, -0.5)
    axes.tick_params(labelsize=_FONT_SIZE, left=False)
    axes.spines[["top", "right"]].set_visible(False)

    longest = max(row.get(measure.key) or 0 for row in panel.rows)
    axes.set_xlim(0, _LABEL_ROOM * longest or 1)
    if not longest:
        axes.set_xticks([])
        return
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if measure == _TOKENS else "{x:,g}")
    unit = measure.axis.format(baseline=panel.rows[0]["variant"])
    faster = "longer" if measure.longer_is_faster else "shorter"
    axes.set_xlabel(f"{unit}; {faster} is faster", fontsize=_FONT_SIZE, color=_FAINT)
