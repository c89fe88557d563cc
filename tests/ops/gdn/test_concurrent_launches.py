"""Launches that run beside each other give the same bits in either order.

The executor runs launches in turn, and so would hide one that needs what its neighbour writes, or
that overwrites what its neighbour reads.
"""

import pytest

import dragonrt
from dragonrt.inputs.gdn_layer import Geometry
from dragonrt.ops.gdn import choose, cuts
from dragonrt.ops.gdn.layer import overlap
from dragonrt.ops.gdn.pieces import Schedule
from dragonrt.ops.gdn.stages import conv, norm
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16
from dragonrt.runtime.script import Script
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn import backward_cases, cases, test_layer
from tests.ops.gdn.test_hopper_schedule import card


class Reversal:
    """Puts each concurrent launch before those that it joins."""

    def __init__(self, monkeypatch):
        self.moved, self._concurrent, self._first = 0, False, 0
        packed, launch = Schedule.packed, Script.launch

        def pack_schedule(schedule):
            self._concurrent = schedule.concurrent
            return packed(schedule)

        def noting(struct):
            def pack(**fields):
                self._concurrent = fields["concurrent"]
                return struct(**fields)

            return pack

        def add(script, *arguments, **options):
            launch(script, *arguments, **options)
            if self._concurrent:
                script.steps.insert(self._first, script.steps.pop())
                self.moved, self._concurrent = self.moved + 1, False
            else:
                self._first = len(script.steps) - 1

        monkeypatch.setattr(Schedule, "packed", pack_schedule)
        monkeypatch.setattr(conv, "_CALL", noting(conv._CALL))
        monkeypatch.setattr(norm, "_BACKWARD_CALL", noting(norm._BACKWARD_CALL))
        monkeypatch.setattr(Script, "launch", add)


@pytest.fixture
def in_both_orders(compiler, monkeypatch):
    def check(sm_count, call, least_moved=1):
        in_order, reversal = call(card(compiler, sm_count)), Reversal(monkeypatch)
        assert_same_bits(call(card(compiler, sm_count)), in_order)
        assert reversal.moved >= least_moved

    return check


def force_cuts(monkeypatch):
    monkeypatch.setattr(choose, "best_cut", lambda *_, **__: cuts.Cut(cuts.WHOLE // 3, 2))
    monkeypatch.setattr(
        choose, "best_backward_cut", lambda *_: cuts.BackwardCut(4, 2, cuts.WHOLE // 4)
    )


def in_place(backend, x, replaces_v, **options):
    q, k, v, g, beta, state = map(backend.array, x)
    given = {"initial_state": state, "state_out": state, "out": v if replaces_v else None}
    return list(map(backend.numpy, dragonrt.gated_delta_rule(q, k, v, g, beta, **given, **options)))


def test_a_prefix_beside_a_lead_in(in_both_orders):
    x = cases.inputs(BFLOAT16, 1030, heads=(1, 2))
    in_both_orders(12, lambda backend: in_place(backend, x._replace(g=x.g / 1000), False))


@pytest.mark.parametrize("variant", [cases.MMA, more(cases.KDA)], ids=str)
def test_a_split_forward_pass(in_both_orders, monkeypatch, variant):
    force_cuts(monkeypatch)
    x = variant.inputs(400, heads=(1, 1))
    x = x._replace(g=x.g / 400)
    in_both_orders(8, lambda backend: in_place(backend, x, True, split_sequence=True))


@pytest.mark.more
@pytest.mark.parametrize("variant", [backward_cases.Variant(FLOAT16), backward_cases.KDA], ids=str)
def test_a_split_backward_pass(in_both_orders, monkeypatch, variant):
    def call(backend):
        x = variant.inputs(backend, 500, sizes=(128, 128))
        return variant.run(backend, x._replace(g=x.g / 500), split_sequence=True)

    force_cuts(monkeypatch)
    in_both_orders(18, call)


@pytest.mark.more
def test_the_layers_split_backward_pass_which_overwrites_v(in_both_orders, monkeypatch):
    force_cuts(monkeypatch)
    x = test_layer.inputs(1, 500, geometry=Geometry(1, 1))
    x = x._replace(a_log=x.a_log - 5)
    in_both_orders(18, lambda backend: test_layer.run(backend, "backward", x, split_sequence=True))


def test_the_layers_convolution_beside_its_scan(in_both_orders, monkeypatch):
    monkeypatch.setattr(overlap, "_FEWEST_TOKENS", 400)
    x = test_layer.inputs(1, 403, geometry=Geometry(1, 2))
    in_both_orders(6, lambda backend: test_layer.run(backend, "forward", x))


def test_the_norms_backward_pass_beside_a_scan(in_both_orders):
    x = test_layer.inputs(1, 530, geometry=Geometry(1, 2))
    x = x._replace(a_log=x.a_log - 5)
    in_both_orders(6, lambda backend: test_layer.run(backend, "backward", x), least_moved=2)
