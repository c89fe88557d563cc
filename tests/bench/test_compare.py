"""The comparison's verdicts. Its measurements need the peers, and are no tests."""

import inspect

import pytest

from bench.compare import find_measure, judge, load_targets
from bench.measurement import Measurement


def test_every_target_fits_its_measurement():
    for target in load_targets():
        assert ("ratio" in target) != ("at_most" in target)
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
        ({"ratio": 2}, float("nan"), False),
    ],
)
def test_verdicts(target, error, met):
    cells, verdict = judge(target, Measurement("case", "us", 10, "peer", 20, error, 6e-3))
    assert (verdict, cells[-1]) == (met, "yes" if met else "MISSED")
