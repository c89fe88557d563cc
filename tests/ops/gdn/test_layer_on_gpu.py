"""What only a card can show of `DeltaLayer`: full sizes, graphs, and arrays past 2^31 elements."""

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import random_offsets
from dragonrt.inputs.gdn_layer import (
    Geometry,
    LayerInputs,
    gradient_errors,
    gradient_limit,
    output_limit,
)
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import BFLOAT16
from tests.backends import needs_memory
from tests.comparisons import assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("geometry", "beta_scale"),
    [(Geometry(), 1), (Geometry(30, 30, 96, 192), 2)],
    ids=["Qwen", "Olmo"],
)
@pytest.mark.parametrize("sequences", [1, 20])
def test_a_models_layer(cupy, geometry, beta_scale, sequences):
    x = LayerInputs.random(cupy, geometry, 1, 2000, BFLOAT16, sequences)
    options = {"cu_seqlens": random_offsets(2000, sequences), "beta_scale": beta_scale}
    for result, exact in zip(x.forward(**options), x.expected(**options), strict=True):
        assert errors(result, exact).relative_l2 <= output_limit(BFLOAT16)
    found = x.backward(**options)
    for name, error in gradient_errors(found, x.expected_terms(**options)).items():
        assert error <= gradient_limit(name, BFLOAT16), name
    assert_same_bits(map(cupy.asnumpy, found), map(cupy.asnumpy, x.backward(**options)))


def test_one_graph_serves_every_packing(cupy):
    x = LayerInputs.random(cupy, Geometry(1, 2), 1, 300, BFLOAT16, 4)
    offsets = cupy.zeros(5, np.int32)
    with dragonrt.capture() as graph:
        replayed = *x.forward(cu_seqlens=offsets), *x.backward(cu_seqlens=offsets)
    for packing in [0, 100, 101, 103, 300], [0, 250, 0, 0, 0]:
        offsets[...] = cupy.asarray(packing)
        graph.launch()
        direct = *x.forward(cu_seqlens=offsets), *x.backward(cu_seqlens=offsets)
        assert_same_bits(map(cupy.asnumpy, replayed), map(cupy.asnumpy, direct))


def test_past_two_to_the_31_elements(cupy):
    needs_memory(cupy, 45)
    end, tokens = LayerInputs.random(cupy, Geometry(), 1, 50, BFLOAT16).as_in_training(), 212_000

    def at_the_end(y):
        long = cupy.zeros((1, tokens, *y.shape[2:]), y.dtype)
        long[:, -50:] = y
        return long

    names = "x", "a", "b", "z", "grad_output"
    x = end._replace(**{name: at_the_end(getattr(end, name)) for name in names})
    for method, count in ("forward", 1), ("backward", 4):
        found = getattr(x, method)(cu_seqlens=[0, tokens - 50, tokens])[:count]
        found = [y[:, -50:].get() for y in found]
        assert_same_bits(found, map(cupy.asnumpy, getattr(end, method)()[:count]))
        cupy.get_default_memory_pool().free_all_blocks()
