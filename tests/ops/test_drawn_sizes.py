"""The other families at the sizes where their kernels change, and on views, as hypothesis draws."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonrt.inputs.dragon import ATTENTION, RWKV8, Shape
from dragonrt.runtime.dtypes import BFLOAT16
from tests.comparisons import more
from tests.ops.dragon import cases as dragon
from tests.ops.matmul import test_plan
from tests.strategies import near, views

FEW = settings(max_examples=8)


@FEW
@given(m=near(2, 8, 16, 128), n=near(64, 128), k=st.sampled_from([8, 64, 72, 520]))
def test_matrix_products_around_their_tiles(backend, m, n, k):
    test_plan.check(backend, m, n, k)


@pytest.mark.more
@FEW
@given(m=near(8, 16), view=views(2))
def test_matrix_products_of_any_views(backend, m, view):
    test_plan.check(backend, m, 24, 40, view=view)


@FEW
@pytest.mark.parametrize("backward", [False, more(True)])
@pytest.mark.parametrize("recurrence", [ATTENTION, RWKV8], ids=["attention", "rwkv8"])
@given(tokens=near(2, 16, 64, 128, 256))
def test_recurrences_around_their_chunks(backend, recurrence, backward, tokens):
    x = recurrence.random(np, Shape(2, 2, tokens, 72, 40, BFLOAT16))
    dragon.check(backend, recurrence, x, backward)
