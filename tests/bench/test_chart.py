"""The README's chart."""

import re
from xml.etree import ElementTree

import pytest

from bench import chart

PAGE = chart.PAGE.read_text(encoding="utf-8")


def content(svg):
    """The texts and the bars' lengths, which no release of matplotlib should change."""
    root = ElementTree.fromstring(svg)
    lengths = []
    for path in root.iterfind(".//{*}path"):
        if chart._BAR in path.get("style", ""):
            left, _, right, *_ = map(float, re.findall(r"[\d.]+", path.get("d")))
            lengths.append(right - left)
    return [text.text for text in root.iterfind(".//{*}text")], lengths


def test_the_committed_chart_agrees_with_the_committed_page():
    texts, lengths = content(chart.PAGE.with_suffix(".svg").read_text(encoding="utf-8"))
    assert sorted(texts) == sorted(content(chart.draw(PAGE))[0]), "run python -m bench.chart"
    bars = chart.read_bars(PAGE)
    assert {bar.text for bar in bars} < set(texts)
    assert lengths == pytest.approx([bar.speedup * lengths[0] / bars[0].speedup for bar in bars])


def page_with(target):
    cells = f"| `case` | `peer` | 1.50x | {target} |"
    return f"A card, copying at 1\n\n| Case | Against | Ratio | Target |\n|-|-|-|-|\n{cells}\n"


@pytest.mark.parametrize("target", ["at least 1x", "none"])
def test_a_chosen_row_becomes_a_bar_always_in_the_same_bytes(monkeypatch, target):
    monkeypatch.setattr(chart, "CHOICES", [("label", "`case`")])
    assert chart.read_bars(page_with(target)) == [("label", 1.5, "peer")]
    assert chart.draw(page_with(target)) == chart.draw(page_with(target))


@pytest.mark.parametrize(
    ("case", "message"), [("other", "no row for other"), ("`case`", "`case` is no speed-up")]
)
def test_a_row_that_cannot_be_drawn_is_named(monkeypatch, tmp_path, case, message):
    monkeypatch.setattr(chart, "CHOICES", [("label", case)])
    page = tmp_path / "results.md"
    page.write_text(page_with("at most 2x"))
    with pytest.raises(SystemExit, match=message):
        chart.main(page)
    assert list(tmp_path.iterdir()) == [page]
