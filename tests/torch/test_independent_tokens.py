"""In the low-bit products, no token's result depends on another token."""

import pytest
import torch

import dragonrt.torch
from tests.comparisons import more
from tests.torch.cases import PRODUCTS, assert_identical, each


@pytest.mark.parametrize("second", [1, 300])
def test_by_hand(place, second):
    x = torch.tensor([[[[1, 0.4], [second, 0]]]], device=place)
    result = dragonrt.torch.lowrank_projection(x, torch.ones(1, 2, 1, device=place))
    assert result.flatten().tolist() == pytest.approx([(127 + 51) / 127, second])


@each(PRODUCTS)
@pytest.mark.parametrize("calibration", ["max", more("mean")])
def test_later_tokens_and_batch_mates_change_no_bit(every_path, case, calibration):
    x, weight = (t.detach() for t in case.inputs(every_path, torch.bfloat16).values())
    changed = 300 * x
    changed[0, :, :7] = x[0, :, :7]
    before, after = (case.function(t, weight, calibration=calibration) for t in (x, changed))
    assert before[0, :, :7].any()
    assert_identical(after[0, :, :7], before[0, :, :7])
