"""Reads targets.toml, and holds a measurement to its target."""

import tomllib
from pathlib import Path
from typing import Any

from bench.measurement import Measurement

HEADERS = (
    "Case",
    "Against",
    "dragonrt",
    "Reference",
    "Ratio",
    "Target",
    "Other peers",
    "Error",
    "Met",
)
FASTEST = "(fastest)"

Target = dict[str, Any]


def _read() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def load_targets() -> list[Target]:
    """In the page's order, each with the title of its family."""
    return [
        target | {"family": family["title"]}
        for family in _read()["family"]
        for target in family["target"]
    ]


def cases_to_measure() -> list[tuple[str, dict[str, Any]]]:
    """Each measure with its arguments, once, however many targets it has."""
    cases: list[tuple[str, dict[str, Any]]] = []
    for target in load_targets():
        cases += [x for case in target["cases"] if (x := (target["measure"], case)) not in cases]
    profiled = _read()["profiled"]
    return sorted(cases, key=lambda case: case[0] in profiled)


def judge(target: Target, found: Measurement) -> tuple[list[str], bool]:
    """The row's cells, and whether the target and the error limit are both met."""
    others = {found.reference_name: found.reference, **found.slower_peers}
    against = target.get("against", found.reference_name)
    reference = others.pop(against)
    ratio, met, wanted = _ratio(target, found.ours, reference)
    error = ""
    if found.error is not None and found.error_limit is not None:
        met = met and found.error <= found.error_limit
        error = f"{found.error:.1e}"
    beside = "; ".join(
        f"{name} {figure / found.ours:.2f}x" + f" {FASTEST}" * (name == found.reference_name)
        for name, figure in others.items()
    )
    figures = [
        f"{x:,.{2 if x < 10 else 1 if x < 100 else 0}f} {found.unit}"
        for x in (found.ours, reference)
    ]
    verdict = "MISSED" if not met else "yes" if wanted != "none" else ""
    return [found.case, against, *figures, f"{ratio:.2f}x", wanted, beside, error, verdict], met


def _ratio(target: Target, ours: float, reference: float) -> tuple[float, bool, str]:
    if "at_most" in target:
        ratio = ours / reference
        return ratio, ratio <= target["at_most"], f"at most {target['at_most']}x"
    ratio = reference / ours
    if "ratio" in target:
        return ratio, ratio >= target["ratio"], f"at least {target['ratio']}x"
    return ratio, True, "none"
