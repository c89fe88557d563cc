"""The comparison's verdicts and records. Its measurements need the peers, and are no tests."""

import inspect
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from bench import compare, records, targets
from bench.compare import find_measure
from bench.measurement import Measurement, against_fastest, nearest_to_limit
from bench.targets import HEADERS, cases_to_measure, judge, load_targets

TIMES = {"named": 30, "quick": 12, "slow": 50}


def test_every_target_fits_its_measurement():
    for target in load_targets():
        goal = target.keys() - {"family", "measure", "cases"}
        assert goal in ({"ratio"}, {"ratio", "against"}, {"at_most"}, set())
        for case in target["cases"]:
            inspect.signature(find_measure(target["measure"])).bind(None, **case)


def test_each_case_is_measured_once_and_the_profiled_ones_last():
    keys = [records.key(*case) for case in cases_to_measure()]
    wanted = {records.key(x["measure"], case) for x in load_targets() for case in x["cases"]}
    assert sorted(keys) == sorted(wanted)
    measures, profiled = [name for name, _ in cases_to_measure()], targets._read()["profiled"]
    first = min(map(measures.index, profiled))
    assert set(measures[first:]) == set(profiled)


@pytest.mark.parametrize(
    ("target", "error", "verdict"),
    [
        ({"ratio": 2}, 1e-3, "yes"),
        ({"ratio": 2.1}, 1e-3, "MISSED"),
        ({"at_most": 0.5}, 1e-3, "yes"),
        ({"at_most": 0.4}, 1e-3, "MISSED"),
        ({"ratio": 2}, 7e-3, "MISSED"),
        ({}, 1e-3, ""),
        ({}, 7e-3, "MISSED"),
        ({"ratio": 2}, float("nan"), "MISSED"),
    ],
)
def test_verdicts(target, error, verdict):
    cells, met = judge(target, Measurement("case", "us", 10, "peer", 20, error, 6e-3))
    assert (cells[-1], met) == (verdict, verdict != "MISSED")


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({}, ("quick", "1.20x", "named 3.00x; slow 5.00x", "MISSED")),
        ({"against": "quick"}, ("quick", "1.20x", "named 3.00x; slow 5.00x", "MISSED")),
        ({"against": "named"}, ("named", "3.00x", "quick 1.20x (fastest); slow 5.00x", "yes")),
    ],
)
def test_a_target_is_against_the_fastest_peer_unless_it_names_one(target, expected):
    cells, _ = judge(target | {"ratio": 2}, against_fastest("case", 10, TIMES, 1e-3, 6e-3))
    row = dict(zip(HEADERS, cells, strict=True))
    assert (row["Against"], row["Ratio"], row["Other peers"], row["Met"]) == expected


def test_the_reported_error_is_the_one_nearest_to_its_limit():
    one = np.ones(1)
    checks = [(1.5 * one, one, 1.0), (1.25 * one, one, 0.3)]
    assert nearest_to_limit(checks) == (0.25, 0.3)
    assert np.isnan(nearest_to_limit([*checks, (np.nan * one, one, 1.0)])[0])


@pytest.mark.parametrize(
    ("only", "status", "saved"),
    [("", 1, [5, 10]), ('"ours": 5', 0, [5]), ('"ours": 10', 1, [10]), ("nothing", "no case", [])],
)
def test_a_run_saves_every_case_that_does_not_fail(monkeypatch, tmp_path, only, status, saved):
    def measure(_, ours):
        return against_fastest("case", 1 / (1 / ours), TIMES, 1e-3, 6e-3)

    card = {"name": "A card", "copy_gb_per_s": 1, "cupy": "", "nvrtc": "", "driver_cuda": ""}
    target = {"measure": "gdn.any", "ratio": 2, "cases": [{"ours": x} for x in (5, 0, 10)]}
    file, read = tmp_path / "saved.jsonl", {"family": [{"title": "", "target": [target]}]}
    file.touch()
    monkeypatch.setattr(targets, "_read", lambda: read | {"profiled": []})
    monkeypatch.setattr(compare, "_PEERS", ())
    monkeypatch.setattr(compare, "Gpu", lambda _: SimpleNamespace(describe=card.copy, xp=Mock()))
    monkeypatch.setattr(compare, "find_measure", lambda _: measure)
    with pytest.raises(SystemExit, match=str(status)):
        compare.main(only, file)
    assert [x.found for x in records.read([file]).values()] == [measure(None, x) for x in saved]
