"""Which streams a call joins, and what it holds. test_other_libraries.py has real libraries."""

import numpy as np
import pytest

import dragonrt
from dragonrt.runtime import checks
from dragonrt.runtime.foreign import Export, Foreign
from dragonrt.runtime.readers import READERS
from tests.executor import Executor


class Logging(Executor):
    def __init__(self, compiler):
        super().__init__(compiler)
        self.captured = set()

    def is_capturing(self, stream):
        return stream in self.captured

    def order(self, first, then):
        self.launched.append(("order", first, then))

    def hold(self, stream, objects):
        self.launched.append(("hold", stream, [x.owner for x in objects]))


class Lender(Foreign):
    def __init__(self, card):
        self._card = card

    def read(self, x, facts):
        return Export(super().read(x.array, facts), x, x.stream)

    def device(self, index):
        return self._card

    def claim(self, name, x):
        checks.writeable(name, x.array.flags.writeable)


class Lent:
    def __init__(self, array, stream):
        self.array, self.stream = array, stream


@pytest.fixture
def card(compiler, monkeypatch):
    card = Logging(compiler)
    monkeypatch.setitem(READERS.known, Lent, Lender(card).read)
    return card


def product(card, *streams):
    shapes = (1, 8), (8, 8), (1, 8)
    arrays = [card.array(np.ones(shape, np.float16)) for shape in shapes]
    lent = list(map(Lent, arrays, streams))
    return lent, lambda: dragonrt.MatmulPlan(1, 8, 8, "float16").execute(*lent, stream=7)


def test_each_other_stream_is_joined_once_before_and_once_after(card):
    lent, run = product(card, 5, 7, 5)
    run()
    assert card.launched == [("order", 5, 7), ("skinny", 7), ("order", 7, 5), ("hold", 7, lent)]
    assert (lent[2].array == 8).all()


def test_a_shared_stream_needs_no_event(card):
    lent, run = product(card, 7, 7, 7)
    run()
    assert card.launched == [("skinny", 7), ("hold", 7, lent)]


def test_a_capture_joins_only_streams_that_are_being_captured(card):
    card.captured = {5, 7}
    product(card, 5, 6, 7)[1]()
    assert card.launched == [("order", 5, 7), ("skinny", 7), ("order", 7, 5)]


def test_a_call_beside_its_arrays_capture_is_refused(card):
    card.captured = {5}
    with pytest.raises(ValueError, match="would otherwise lack this work"):
        product(card, 5, 7, 7)[1]()
    assert card.launched == []


def test_a_read_only_array_is_refused_before_any_event(card):
    lent, run = product(card, 5, 5, 5)
    lent[2].array.flags.writeable = False
    with pytest.raises(ValueError, match="c: expected an array to write to, got a read-only one"):
        run()
    assert card.launched == []
