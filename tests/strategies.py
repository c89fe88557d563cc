"""What hypothesis draws for the tests of every family."""

import math

import numpy as np
from hypothesis import strategies as st


@st.composite
def views(draw, rank):
    """A function like those of tests/views.py: axes in any order, stepped, padded and reversed."""
    order = draw(st.permutations(range(rank)))
    steps = draw(st.lists(st.sampled_from([1, 1, 2, -1]), min_size=rank, max_size=rank))
    margins = draw(st.lists(st.sampled_from([0, 1, 8]), min_size=rank, max_size=rank))

    def view(backend, array):
        stored = array.transpose(order)
        cuts = [
            slice(margin, None, step) if step > 0 else slice(n - 1, None, step)
            for n, step, margin in zip(stored.shape, steps, margins, strict=True)
        ]
        shape = [n * abs(s) + m for n, s, m in zip(stored.shape, steps, margins, strict=True)]
        filled = np.full(math.prod(shape) * array.itemsize, 0xFF, np.uint8)  # reads as NaN
        memory = filled.view(array.dtype).reshape(shape)
        memory[tuple(cuts)] = stored
        return backend.array(memory)[tuple(cuts)].transpose(np.argsort(order).tolist())

    return view


def near(*thresholds):
    """A size on either side of one of these."""
    return st.sampled_from([n + step for n in thresholds for step in (-1, 0, 1)])
