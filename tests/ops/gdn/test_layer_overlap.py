"""The convolution and the norm beside the scan change no bit."""

import pytest

from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, output_limit
from dragonrt.ops.gdn.layer import overlap
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.runtime.dtypes import BFLOAT16
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import assert_close
from tests.ops.gdn.test_hopper_schedule import card
from tests.ops.gdn.test_layer import inputs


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
