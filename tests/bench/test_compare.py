"""The comparison's verdicts. Its measurements need the peers, and are no tests."""

import inspect
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from bench import chart, compare
from bench.compare import find_measure, judge, load_targets
from bench.measurement import Measurement, nearest_to_limit


def test_every_target_fits_its_measurement():
    for target in load_targets():
        assert target.keys() - {"measure", "cases"} in ({"ratio"}, {"at_most"}, set())
        for case in target["cases"]:
            inspect.signature(find_measure(target["measure"])).bind(None, **case)


@pytest.mark.parametrize(
    ("target", "error", "met"),
    [
        ({"ratio": 2}, 1e-3, True),
        ({"ratio": 2.1}, 1e-3, False),
        ({"at_most": 0.5}, 1e-3, True),
        ({"at_most": 0.4}, 1e-3, False),
        ({"ratio": 2}, 7e-3, False),
        ({}, 1e-3, True),
        ({}, 7e-3, False),
        ({"ratio": 2}, float("nan"), False),
    ],
)
def test_verdicts(target, error, met):
    cells, verdict = judge(target, Measurement("case", "us", 10, "peer", 20, error, 6e-3))
    assert (verdict, cells[-1]) == (met, "yes" if met else "MISSED")


def test_the_reported_error_is_the_one_nearest_to_its_limit():
    one = np.ones(1)
    checks = [(1.5 * one, one, 1.0), (1.25 * one, one, 0.3)]
    assert nearest_to_limit(checks) == (0.25, 0.3)
    assert np.isnan(nearest_to_limit([*checks, (np.nan * one, one, 1.0)])[0])


@pytest.mark.parametrize(("only", "written"), [("", {".md", ".svg"}), ("gdn", {".md"})])
def test_a_whole_page_gets_its_chart(monkeypatch, tmp_path, only, written):
    card = {"name": "A card", "copy_gb_per_s": 1, "cupy": "", "nvrtc": "", "driver_cuda": ""}
    gpu = SimpleNamespace(describe=lambda: card, xp=Mock())
    target = {"measure": "gdn.any", "ratio": 1, "cases": [{}]}
    monkeypatch.setattr(compare, "_PEERS", ())
    monkeypatch.setattr(compare, "Gpu", lambda _: gpu)
    monkeypatch.setattr(compare, "load_targets", lambda: [target])
    found = Measurement("case", "us", 10, "peer", 25)
    monkeypatch.setattr(compare, "find_measure", lambda _: lambda _: found)
    monkeypatch.setattr(chart, "CHOICES", [chart.Choice("label", "case", "peer")])
    with pytest.raises(SystemExit, match=r"^0$"):
        compare.main(only, tmp_path / "page.md")
    assert {file.suffix for file in tmp_path.iterdir()} == written
    assert chart.read_bars((tmp_path / "page.md").read_text()) == [("label", 2.5, "peer")]
