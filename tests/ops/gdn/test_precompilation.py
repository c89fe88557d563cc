"""Whatever the first call's size, a later one that is not split compiles nothing."""

from functools import partial

import pytest

from dragonrt.ops.gdn import catalog
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.prefill import LAYER_PREFILL
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32
from dragonrt.runtime.layout import dense

H100 = Target(Arch(90), 132)


def rule(target, dtype, heads, tokens):
    x = catalog.Example(dtype, heads=heads, tokens=tokens)
    return catalog.forward_script(target, x, precision="fast", split_sequence=True)


def layer(operation, target, dtype, heads, tokens):
    channels, rows = (2 + heads) * 128, (1, tokens, heads)
    shapes = {"x": (1, tokens, channels), "a": rows, "b": rows, "z": (*rows, 128)}
    shapes |= {"conv_weight": (channels, 4), "history": (1, channels, 3), "gamma": (128,)}
    shapes |= {"a_log": (heads,), "dt_bias": (heads,)}
    arrays = {name: dense(name, shape, dtype) for name, shape in shapes.items()}
    state = dense("state", (1, heads, 128, 128), FLOAT32)
    options = Options(1, precision="fast", split_sequence=True)
    return operation.script(target, options, **arrays, state=state)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    "write",
    [rule, partial(layer, LAYER_FORWARD), partial(layer, LAYER_PREFILL)],
    ids=["rule", "forward", "prefill"],
)
def test_a_split_call_compiles_for_shorter_ones(write, dtype):
    first = write(H100, dtype, 2, 2**15)
    assert "join_pieces" in first.kernel_names
    for tokens in 1, 1100:
        assert set(write(H100, dtype, 2, tokens).configs) <= set(first.configs)


def test_a_layer_that_overlaps_its_launches_counts_the_clusters():
    """A shorter call needs their number, and the driver tells it only for a compiled kernel."""
    asked = []
    target = H100._replace(count_clusters=lambda: asked.append(True) or 32)
    script = layer(LAYER_FORWARD, target, BFLOAT16, 48, 8192)
    assert [launch.config.name for launch in script.launches()].count("conv") == 2
    assert asked
