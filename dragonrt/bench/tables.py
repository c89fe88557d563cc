"""A report's rows as tables for people."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

from tabulate import tabulate

Row: TypeAlias = dict[str, Any]

DASH = "-"
_COLUMNS = {
    "us_per_replay": ("us/replay", "{:.1f}"),
    "us_per_product": ("us/product", "{:.2f}"),
    "spread": ("spread", "{:.0%}"),
    "speedup": ("speed-up", "{:.2f}x"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "gb_per_s": ("GB/s", "{:,.1f}"),
    "share_of_limit": ("of limit", "{:.0%}"),
    "host_us": ("host us", "{:.0f}"),
    "wall_us": ("wall us", "{:,.0f}"),
    "host_ns_per_product": ("host ns/product", "{:,.0f}"),
}
_ERROR_COLUMNS = {"relative_l2": ("rel. L2", "{:.1e}"), "max_abs": ("max abs", "{:.1e}")}


def table(
    headers: Sequence[str], cells: Sequence[Sequence[str]], labels: int, markdown: bool
) -> str:
    """The first `labels` columns are set left, the figures after them right."""
    align = ["left"] * labels + ["right"] * (len(headers) - labels)
    style = "pipe" if markdown else "simple"
    return tabulate(cells, headers, tablefmt=style, colalign=align, disable_numparse=True)


def render(
    suite: str, device: dict[str, Any], rows: Sequence[Row], markdown: bool, verbose: bool
) -> str:
    """Without `verbose`, only an operation that failed a check shows its errors."""
    heading, subheading = ("# ", "## ") if markdown else ("", "")
    parts = [f"{heading}dragonrt bench {suite} on {describe(device)}"]
    by_length = suite == "gdn" and all("tokens" in row["shape"] for row in rows)
    if by_length:
        parts.append(_times_by_length(rows, markdown))
    if verdict := _verdict(rows, verbose):
        parts.append(verdict)
    for operation, related in group(rows, "operation").items():
        shape = related[0]["shape"]
        common = {k: v for k, v in shape.items() if all(r["shape"].get(k) == v for r in related)}
        facts = [
            str(v) if k == "dtype" else f"{k.replace('_', ' ')} {v}" for k, v in common.items()
        ]
        parts.append(f"{subheading}{operation}: {', '.join(facts)}")
        compared = len(group(related, "variant")) > 1
        with_errors = verbose or any(row.get("passed") is False for row in related)
        if compared and (with_errors or not by_length):
            parts.append(_side_by_side(related, with_errors, markdown))
        parts.append(_details(related, compared, with_errors, markdown))
        if with_errors and any(len(row.get("errors", ())) > 1 for row in related):
            parts.append(_errors(related, markdown))
        if notes := _notes(related):
            parts.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(parts)


def pool_use(memory: dict[str, dict[str, int]]) -> str:
    uses = [
        f"{pool['reserved_bytes'] / 1e6:,.0f} MB reserved and "
        f"{pool['used_bytes'] / 1e6:,.0f} MB in use {moment}"
        for moment, pool in memory.items()
    ]
    return f"Memory pool: {'; '.join(uses)}."


def describe(device: dict[str, Any]) -> str:
    if device["kind"] == "cpu":
        return f"the {device['name']}, NumPy implementations"
    return f"{device['name']} ({device['arch']}, copies at {device['copy_gb_per_s']:,.0f} GB/s)"


def group(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def _cell(value: Any, pattern: str) -> str:
    return DASH if value is None else pattern.format(value)


def _ms(ms: float | None) -> str:
    """Four digits, but no exponent on the long times of a CPU."""
    return _cell(ms, "{:.0f}" if ms and ms >= 1000 else "{:.4g}")


def _times_by_length(rows: Sequence[Row], markdown: bool) -> str:
    """Every time of the run, with a line for each variant and a column for each length."""
    lengths = list(dict.fromkeys(row["shape"]["tokens"] for row in rows))
    lines: dict[tuple[str, str, str], dict[int, str]] = defaultdict(dict)
    for row in rows:
        _, *conditions = row["case"].split(", ")  # the length comes first
        variant = ", ".join([row["variant"], *conditions])
        time = ("FAILED " if row.get("passed") is False else "") + _ms(row["ms"])
        labels = row["operation"], row["shape"].get("dtype", DASH), variant
        lines[labels][row["shape"]["tokens"]] = time
    cells = [[*labels, *(times.get(t, DASH) for t in lengths)] for labels, times in lines.items()]
    headers = ["ms per call", "type", "variant", *(f"T={tokens}" for tokens in lengths)]
    return table(headers, cells, 3, markdown)


def _verdict(rows: Sequence[Row], verbose: bool) -> str | None:
    checked = [row["passed"] for row in rows if "passed" in row]
    if not checked:
        return None
    if not all(checked):
        return f"{checked.count(False)} of {len(checked)} checks against float64 FAILED."
    passed = "Every result is within its error limit against float64"
    return f"{passed}." if verbose else f"{passed}; --verbose lists the errors."


def _side_by_side(rows: Sequence[Row], with_errors: bool, markdown: bool) -> str:
    variants = list(group(rows, "variant"))
    cells = []
    for case, related in group(rows, "case").items():
        times = {row["variant"]: row["ms"] for row in related}
        differences = [x for row in related if (x := row.get("max_abs_from_baseline")) is not None]
        largest = _cell(max(differences, default=None), "{:.1e}")
        cells.append([case, *(_ms(times.get(name)) for name in variants), largest])
    headers = ["ms", *variants, f"max diff from {variants[0]}"]
    if not (with_errors and any("max_abs_from_baseline" in row for row in rows)):
        headers, cells = headers[:-1], [line[:-1] for line in cells]
    return table(headers, cells, 1, markdown)


def _details(rows: Sequence[Row], compared: bool, with_errors: bool, markdown: bool) -> str:
    columns = _COLUMNS | _ERROR_COLUMNS if with_errors else _COLUMNS
    keys = [key for key in columns if any(key in row for row in rows)]
    keys = [key for key in keys if compared or key != "speedup"]
    verdicts = {True: "ok", False: "FAILED", None: DASH}
    cells = [
        [
            row["case"],
            row["variant"],
            _ms(row["ms"]),
            *(_cell(row.get(key), columns[key][1]) for key in keys),
            verdicts[row.get("passed")],
        ]
        for row in rows
    ]
    return table(
        ["case", "variant", "ms", *(columns[key][0] for key in keys), "check"], cells, 2, markdown
    )


def _errors(rows: Sequence[Row], markdown: bool) -> str:
    checked = [row for row in rows if "errors" in row]
    results = list(dict.fromkeys(name for row in checked for name in row["errors"]))
    cells = [
        [
            row["case"],
            row["variant"],
            *(_cell(row["errors"].get(name, {}).get("relative_l2"), "{:.1e}") for name in results),
        ]
        for row in checked
    ]
    return table(["rel. L2", "variant", *results], cells, 2, markdown)


def _notes(rows: Sequence[Row]) -> list[str]:
    notes = [f"{row['variant']} did not run: {row['skipped']}." for row in rows if "skipped" in row]
    for row in rows:
        if row.get("fits_in_l2"):
            sets = row["input_sets"]
            rotation = (
                f"calls rotate through {sets} sets of inputs" if sets > 1 else "calls reuse it"
            )
            notes.append(f"The data of {row['case']} fits in L2; {rotation}.")
    return list(dict.fromkeys(notes))
