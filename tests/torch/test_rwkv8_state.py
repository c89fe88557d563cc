"""RWKV-8's two states come together or not at all."""

import pytest

from tests.torch.cases import CASES


@pytest.mark.parametrize("missing", ["rho", "rho_norm"])
def test_half_a_state_is_refused(place, missing):
    case = CASES["rwkv8"]
    with pytest.raises(ValueError, match=f"^{missing}: expected an array beside"):
        case(**case.inputs(place) | {missing: None})
