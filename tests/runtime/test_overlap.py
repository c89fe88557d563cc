"""A call is refused exactly if it would write a byte that another element has."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import dragonrt

SHAPE = 3, 4
_PLACES = st.tuples(st.integers(40, 70), st.integers(-12, 12), st.integers(-4, 4))


def view(memory, place):
    start, *steps = place
    return as_strided(memory[start:], SHAPE, [step * memory.itemsize for step in steps])


@settings(max_examples=400)
@given(written=_PLACES, read=_PLACES)
def test_any_two_views_of_one_buffer(written, read):
    memory, index = np.arange(128, dtype=np.float32) / 128, np.arange(128)
    before, targets = memory.copy(), view(index, written).ravel().tolist()
    weight, history = np.ones((4, 1), np.float32), np.zeros((4, 0), np.float32)

    def conv(x, out=None):
        return dragonrt.gdn_conv(x, weight, history, key_heads=0, head_size=4, out=out)

    if len({*targets}) < len(targets) or {*targets} & {*view(index, read).flat}:
        with pytest.raises(ValueError, match=r"^out: expected (memory of its own|an array to)"):
            conv(view(memory, read), view(memory, written))
    else:
        conv(view(memory, read), view(memory, written))
        before[targets] = conv(view(before, read)).ravel()
    assert (memory == before).all()
