"""`split_sequence=True` in the layer's forward pass, backward pass and prefill."""

import functools
from unittest.mock import Mock

import numpy as np
import pytest

from dragonrt.inputs.gdn_layer import Geometry, output_limit
from dragonrt.ops.gdn.layer import backward
from dragonrt.runtime.dtypes import BFLOAT16
from tests.comparisons import more
from tests.ops.gdn.cases import assert_close
from tests.ops.gdn.serving_cases import Kind, Server
from tests.ops.gdn.test_layer import inputs, run
from tests.ops.gdn.test_split_sequence import card, wide_executor  # noqa: F401

ONE_HEAD = Geometry(1, 1)


def test_forward(card):  # noqa: F811
    x = inputs(1, card.size(600, 5000), geometry=ONE_HEAD)
    x = x._replace(a_log=x.a_log - 5)
    found = run(card, "forward", x, split_sequence=True)
    assert_close(found, x.expected(), output_limit(BFLOAT16))
    assert (found.state != run(card, "forward", x).state).any()


@pytest.mark.parametrize("allowed", [False, True])
def test_it_reaches_the_rules_backward_pass(card, monkeypatch, allowed):  # noqa: F811
    monkeypatch.setattr(backward.LAYER_BACKWARD, "_plans", {})
    monkeypatch.setattr(backward, "backward", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        run(card, "backward", inputs(1, 641, geometry=ONE_HEAD), split_sequence=allowed)
    assert backward.backward.call_args.args[3].split_sequence == allowed


@pytest.mark.parametrize(
    "kind",
    [
        Kind("log", geometry=ONE_HEAD),
        more(Kind("kv", geometry=ONE_HEAD)),
        more(Kind("vk", BFLOAT16, geometry=ONE_HEAD)),
    ],
    ids=str,
)
def test_prefill_from_slots_fresh_ones_and_padding(card, kind):  # noqa: F811
    server, unsplit = Server(card, kind), Server(card, kind)
    server.layer.prefill = functools.partial(server.layer.prefill, split_sequence=True)
    for each in server, unsplit:
        history, state = each.read([1])
        each.write([1], history, np.full_like(state, np.nan))
        each.prefill([2], [5])
        each.prefill([2, 1, -1], [400, 200, 40], [4, 1, 0], [False, True, False])
        each.check_slots()
    assert (server.read([4])[1] != unsplit.read([4])[1]).any()
