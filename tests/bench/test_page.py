"""results.md, from saved measurements."""

import pytest

from bench import chart, page
from bench.measurement import against_fastest
from bench.records import Record

TARGETS = [
    {"family": "First", "measure": "a.b", "ratio": 2, "against": "named", "cases": [{"n": 1}]},
    {"family": "Second", "measure": "a.b", "ratio": 2, "cases": [{"n": 2}, {"n": 3}]},
]


@pytest.fixture
def write(monkeypatch, tmp_path):
    """From runs of (n, our time, card) to the page."""
    monkeypatch.setattr(page, "load_targets", lambda: TARGETS)
    monkeypatch.setattr(chart, "CHOICES", [("label", "case 1")])

    def write(*runs):
        files = [tmp_path / f"{index}.jsonl" for index in range(len(runs))]
        for file, run in zip(files, runs, strict=True):
            for n, ours, card in run:
                found = against_fastest(f"case {n}", ours, {"named": 30, "quick": 12}, 1e-3, 6e-3)
                Record("a.b", {"n": n}, found, card, 3000, "software").append_to(file)
        page.main(files, tmp_path / "page.md")
        return (tmp_path / "page.md").read_text()

    return write


def test_rows_stand_under_their_families_and_none_goes_missing(write):
    head, first, second = write([(2, 10, "A"), (1, 10, "A")]).split("## ")
    assert "Targets met: 1. Missed: 1. Not measured: 1." in head
    assert first.startswith("First")
    assert [(x["Case"], x["Met"]) for x in chart._read_rows(first)] == [("case 1", "yes")]
    found = [(x["Case"], x["Met"]) for x in chart._read_rows(second)]
    assert found == [("case 2", "MISSED"), ('`a.b {"n": 3}`', "not measured")]


def test_the_chart_is_against_the_fastest_peer(write, tmp_path):
    assert chart.read_bars(write([(1, 10, "A")])) == [("label", 1.2, "quick")]
    assert "1.20x quick" in (tmp_path / "page.svg").read_text()


def test_a_later_run_counts_even_if_slower_and_names_its_card(write):
    text = write([(n, 10, "A") for n in (1, 2, 3)], [(1, 20, "B")])
    assert chart.read_bars(text) == [("label", 0.6, "quick, on B")]
    assert chart.read_card(text) == "A"
    assert "B, copying at 3,000 GB/s" in text


@pytest.mark.parametrize(
    ("lines", "message"), [("{}", "line 1 of .* is no measurement"), ("", "none of the")]
)
def test_a_file_of_no_measurements_leaves_the_page_alone(tmp_path, lines, message):
    (tmp_path / "saved").write_text(lines)
    with pytest.raises(SystemExit, match=message):
        page.main([tmp_path / "saved"], tmp_path / "page.md")
    assert not (tmp_path / "page.md").exists()
