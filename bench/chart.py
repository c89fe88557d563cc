"""Draws the headline rows of results.md as results.svg: python -m bench.chart"""

import io
import re
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from bench.targets import FASTEST

PAGE = Path(__file__).with_name("results.md")
OTHER_CARD = ", on "  # between a case and its card, where that is not the page's

_GDN = "`gated_delta_rule{}` bfloat16, 1 x 8192"
_ATTENTION = "`recurrent_attention{}` bfloat16 B8 H4 T512 L8192 E256"
_RWKV8 = "`rwkv8{}` bfloat16 B8 H4 T2048 L128 E128"
# A bar's label, and the first cell of its row. Both sides of each row have the same types.
CHOICES = (
    ("Qwen3.5's layer, 8,192 tokens", "`DeltaLayer.forward`, 1 x 8192"),
    ("With its backward pass", "Qwen3.5's layer, forward and backward through autograd, 1 x 8192"),
    ("Its decoding step, 64 rows", "`DeltaLayer.step`, B = 64, float32 pool"),
    (
        "Training step of a small Qwen3.5",
        "Training step of a small Qwen3.5, 16384 tokens in 16 documents",
    ),
    ("Gated delta rule, 8,192 tokens", _GDN.format("")),
    ("Its backward pass", _GDN.format("_backward")),
    ("Its decoding step, 64 rows", "`gated_delta_rule_step`, V first, B = 64, float32 pool"),
    ("KDA, 8,192 tokens", "Forward, 32 heads, moderate decay, channels alike"),
    ("Its backward pass", "Backward, 32 heads, moderate decay"),
    ("Dragon Hatchling layer, training", "`BDHLayer`, 32 x 512, forward and backward"),
    ("Recurrent attention, 512 tokens", _ATTENTION.format("")),
    ("RWKV-8, 2,048 tokens", _RWKV8.format("")),
    ("int8 low-rank projection", "`lowrank_projection`, full"),
    ("int8 decoder tail", "`decoder_tail`, full"),
    ("One-row matrix products", "`MatmulPlan` 1 x 4096 x 4096, 32 weights"),
)

# The chart has no background, so both colours must stand out from white and from black.
_INK, _BAR = "#737b85", "#2f81f7"
_STYLE = {
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 10,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "dragonrt",  # or identifiers are random
    "text.color": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
}
_WIDTH_INCHES, _BAR_INCHES, _MARGIN_INCHES = 8.0, 0.3, 0.35


class Bar(NamedTuple):
    label: str
    speedup: float
    peer: str

    @property
    def text(self) -> str:
        return f"{self.speedup:.2f}x {self.peer}"


def read_card(page: str) -> str:
    for line in page.splitlines():
        card, found, _ = line.partition(", copying at ")
        if found:
            return card
    raise ValueError("the page names no card")


def _read_rows(page: str) -> list[dict[str, str]]:
    rows = []
    for block in page.split("\n\n"):
        if block.startswith("|"):
            headers, _, *lines = (
                [cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines()
            )
            rows += [dict(zip(headers, cells, strict=True)) for cells in lines]
    return rows


def _bar(label: str, row: dict[str, str]) -> Bar:
    """Against the fastest peer, which need not be the target's."""
    if row["Target"].startswith("at most"):
        raise ValueError(f"the ratio of {row['Case']} is no speed-up: it is {row['Target']}")
    other = re.match(rf"([^;]+) (\S+) {re.escape(FASTEST)}", row.get("Other peers", ""))
    peer, ratio = other.groups() if other else (row["Against"], row["Ratio"])
    _, on, card = row["Case"].partition(OTHER_CARD)
    return Bar(label, float(ratio.removesuffix("x")), peer.replace("`", "") + on + card)


def read_bars(page: str) -> list[Bar]:
    rows = {row["Case"].partition(OTHER_CARD)[0]: row for row in reversed(_read_rows(page))}
    for _, case in CHOICES:
        if case not in rows:
            raise ValueError(f"the page has no row for {case}. Measure it, or edit CHOICES")
    return [_bar(label, rows[case]) for label, case in CHOICES]


def draw(page: str) -> str:
    """The same page gives the same SVG."""
    bars, title = read_bars(page), f"dragonrt's speed-up over the fastest peer, {read_card(page)}"
    height = 2 * _MARGIN_INCHES + _BAR_INCHES * len(bars)
    margin = _MARGIN_INCHES / height
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((_WIDTH_INCHES, height))
        axes = figure.add_axes((0.35, margin, 0.64, 1 - 2 * margin), frame_on=False)
        figure.suptitle(title, y=1 - margin / 4, fontweight="bold")
        drawn = axes.barh(range(len(bars)), [bar.speedup for bar in bars], 0.7, color=_BAR)
        axes.bar_label(drawn, [bar.text for bar in bars], padding=6)
        axes.axvline(1, color=_INK, linewidth=1, linestyle="--")
        axes.set_xlim(0, 1.55 * max(bar.speedup for bar in bars))
        axes.set_ylim(len(bars) - 0.4, -0.6)
        axes.set_xticks([1], ["the peer's speed"])
        axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
        axes.tick_params(left=False, bottom=False)
        svg = io.StringIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=blank)
    return "".join(f"{line.rstrip()}\n" for line in svg.getvalue().splitlines())


def main(page: Path = PAGE) -> None:
    """Writes the chart beside the page."""
    try:
        svg = draw(page.read_text(encoding="utf-8"))
        page.with_suffix(".svg").write_text(svg, encoding="utf-8")
    except (ValueError, OSError) as error:
        sys.exit(f"Error: no chart of {page}: {error}")


if __name__ == "__main__":
    main()
