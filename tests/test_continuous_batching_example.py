"""docs/continuous_batching.py leaves each request the state of one pass over its tokens."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "continuous_batching.py"))


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_every_request_is_served(library):
    errors = EXAMPLE["serve"](pytest.importorskip(library))
    assert len(errors) == 10
    assert np.max(errors) < 4e-5
