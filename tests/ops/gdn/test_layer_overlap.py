"""The convolution and the norm beside the scan change no bit."""

import pytest

from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, output_limit
from dragonrt.ops.gdn.layer import overlap
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import assert_close
from tests.ops.gdn.test_hopper_schedule import card
from tests.ops.gdn.test_layer import inputs, run


@pytest.mark.parametrize("save", [False, more(True)])
def test_it_equals_the_launches_in_turn(compiler, monkeypatch, save):
    monkeypatch.setattr(overlap, "_FEWEST_TOKENS", 400)
    x, results = inputs(1, 403, geometry=Geometry(1, 2)), []
    x = x._replace(a_log=x.a_log - 5)
    for sm_count, scans in (6, 2), (2, 1):
        backend = card(compiler, sm_count)
        found = LAYER_FORWARD.run((*x.moved(backend.array)[:11], None), Options(1, save=save))
        results.append([backend.numpy(y) for y in found if y is not None])
        assert [name for name, _ in backend.device.launched].count("chunk_mma") == scans
    assert_same_bits(*results)
    assert_close(results[0][:3], x.expected(), output_limit(BFLOAT16))


@pytest.mark.parametrize("dtype", [BFLOAT16, more(FLOAT16)], ids=str)
def test_the_backward_pass_equals_the_launches_in_turn(compiler, dtype):
    x = inputs(1, 530, dtype, geometry=Geometry(1, 2))
    x = x._replace(a_log=x.a_log - 5)
    beside, in_turn = cards = card(compiler, 6), card(compiler, 2)
    found = [run(backend, "backward", x) for backend in cards]
    # The weights' gradients are summed in an order that depends on the card.
    assert_same_bits(*((*y[:4], y.initial_state) for y in found))
    for backend, earlier_scans in (beside, 2), (in_turn, 1):
        names = [name for name, _ in backend.device.launched]
        assert names[: names.index("norm_gate_backward")].count("chunk_mma") == earlier_scans


@pytest.mark.gpu
def test_no_launch_of_the_backward_pass_overtakes_what_it_reads(cupy):
    first = LayerInputs.random(cupy, Geometry(), 1, 8200, BFLOAT16)
    sets = first, first._replace(grad_output=first.grad_output[:, ::-1].copy())
    # With a second, empty sequence the card counts as full, and the launches take turns.
    states = "history", "initial_state", "grad_history", "grad_state"
    doubled = {name: getattr(first, name).repeat(2, 0) for name in states}
    expected = [x._replace(**doubled).backward(cu_seqlens=[0, 8200, 8200]).x for x in sets]
    for i in range(20):
        assert (sets[i % 2].backward().x.view("u2") == expected[i % 2].view("u2")).all()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 48])
def test_no_launch_overtakes_what_it_reads(cupy, heads):
    """Two inputs take turns, so that what an earlier call left in memory is wrong for this one."""
    geometry = Geometry(16, heads)
    first = LayerInputs.random(cupy, geometry, 1, 8200, BFLOAT16)
    sets = first, first._replace(x=first.x[:, ::-1].copy())
    # Packed sequences take the launches in turn.
    expected = [x.forward(cu_seqlens=[0, 8200]) for x in sets]
    for i in range(40):
        for found, exact in zip(sets[i % 2].forward(), expected[i % 2], strict=True):
            assert (found.view("u2") == exact.view("u2")).all()
