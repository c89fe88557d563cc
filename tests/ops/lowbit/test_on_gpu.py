"""Full sizes, and a layer in a graph."""

import numpy as np
import pytest

import dragonrt
from dragonrt import lowbit
from dragonrt.inputs.lowbit import OPERATIONS, Layer, Sizes
from dragonrt.reference import lowbit as reference
from dragonrt.reference.accuracy import errors, gradient_error_limit
from tests.backends import needs_memory

pytestmark = pytest.mark.gpu


def codes(cupy, seed, *shape, low=-128):
    return lowbit.Quantized(
        cupy.random.default_rng(seed).integers(low, 128, shape).astype("i1"), 0.01
    )


def wide(q):
    return q.codes.astype(float)


@pytest.mark.parametrize("algorithm", ["auto", "dp4a"])
@pytest.mark.parametrize(
    ("batch", "tokens", "latent"), [(4, 500, 4112), (1, 70_000, 48), (8, 128, 128)]
)
def test_forwards(cupy, algorithm, batch, tokens, latent):
    x, w = codes(cupy, 0, batch, 1, tokens, 256), codes(cupy, 1, 4, 256, latent)
    y, u = codes(cupy, 2, batch, 4, tokens, latent), codes(cupy, 3, 4 * latent, 256)
    exact = reference.rescale(reference.lowrank(wide(x), wide(w)), 0.01, 0.01)
    assert (lowbit.lowrank_projection(x, w, algorithm=algorithm) == exact).all()
    sums = reference.decoder_tail(wide(y), wide(u).reshape(4, latent, 256))
    assert (
        lowbit.decoder_tail(y, u, algorithm=algorithm) == reference.rescale(sums, 0.01, 0.01)
    ).all()


# Positive terms are the worst case for accumulators that truncate.
@pytest.mark.parametrize(("precision", "limit"), [("highest", 1e-4), ("fast", 5e-3)])
@pytest.mark.parametrize(("batch", "tokens", "latent"), [(4, 1000, 8208), (1, 70_000, 48)])
def test_gradients_of_long_positive_sums(cupy, precision, limit, batch, tokens, latent):
    x, w = codes(cupy, 0, batch, 1, tokens, 256, low=0), codes(cupy, 1, 4, 256, latent, low=0)
    grad = cupy.random.default_rng(2).random((batch, 4, tokens, latent), dtype=np.float32)
    exact = 0.01 * reference.lowrank_grad_input(grad.astype(float), wide(w), 1)
    first = lowbit.lowrank_grad_input(grad, w, 1, precision=precision)
    assert errors(first, exact).relative_l2 <= limit
    assert (first == lowbit.lowrank_grad_input(grad, w, 1, precision=precision)).all()
    exact = 0.01 * reference.grad_weight(wide(x), grad.astype(float))
    assert (
        errors(lowbit.lowrank_grad_weight(x, grad, precision=precision), exact).relative_l2 <= limit
    )


@pytest.mark.parametrize("precision", ["highest", "fast"])
@pytest.mark.parametrize("name", [name for name in OPERATIONS if "grad" in name])
def test_gradients_repeat_their_bits_while_blocks_go_from_tile_to_tile(cupy, name, precision):
    layer, operation = Layer(cupy, Sizes(512, 8192, batch=4)), OPERATIONS[name]
    first = operation.call(layer, precision=precision)
    assert errors(first, operation.expected(layer)).relative_l2 <= gradient_error_limit(precision)
    assert all((operation.call(layer, precision=precision) == first).all() for _ in range(20))


def test_past_two_to_the_31_elements(cupy):
    needs_memory(cupy, 24)
    x, w = codes(cupy, 0, 1, 1, 70_000, 64), codes(cupy, 1, 4, 64, 8192)
    result = lowbit.lowrank_projection(x, w, out_dtype="bfloat16")
    exact = reference.rescale(wide(x)[0, 0, -8:] @ wide(w)[-1], 0.01, 0.01).astype(result.dtype)
    assert result.size > 2**31
    assert (result[0, -1, -8:] == exact).all()
    q, packed = lowbit.quantize(result, calibration="max"), lowbit.pack_state(result)
    assert (q.codes[0, -1, -8:] == lowbit.quantize(exact, scale=q.scale).codes).all()
    assert (packed.codes[-exact.size :] == lowbit.pack_state(exact).codes).all()


def test_a_layer_in_a_graph_keeps_its_scales_on_the_device(cupy):
    w, u = codes(cupy, 0, 2, 64, 2048), lowbit.prepare_decoder_weight(codes(cupy, 1, 4096, 64), 2)
    x = cupy.zeros((2, 1, 30, 64), np.float32)

    def layer():
        hidden = lowbit.lowrank_projection(lowbit.quantize(x), w, relu_threshold=0)
        out = lowbit.decoder_tail(lowbit.quantize(hidden, calibration="max"), u)
        return lowbit.unpack_state(lowbit.pack_state(out))

    with dragonrt.capture() as graph:
        result = layer()
    x += cupy.random.default_rng(2).standard_normal(x.shape, dtype=np.float32)
    graph.launch()
    assert result.any()
    assert (result == layer()).all()


def by_token(cupy, seed, q):
    batch, _, tokens, _ = q.codes.shape
    uniform = cupy.random.default_rng(seed).random((batch, 1, tokens, 1), dtype=np.float32)
    return q._replace(scale=uniform + np.float32(0.01))


@pytest.mark.parametrize("algorithm", ["auto", "dp4a"])
def test_forwards_with_a_scale_for_each_token(cupy, algorithm):
    x, w = by_token(cupy, 4, codes(cupy, 0, 4, 1, 500, 256)), codes(cupy, 1, 4, 256, 4112)
    y, u = by_token(cupy, 5, codes(cupy, 2, 4, 4, 500, 4112)), codes(cupy, 3, 4 * 4112, 256)
    exact = reference.rescale(reference.lowrank(wide(x), wide(w)), x.scale, 0.01)
    assert (lowbit.lowrank_projection(x, w, algorithm=algorithm) == exact).all()
    sums = reference.decoder_tail(wide(y), wide(u).reshape(4, 4112, 256))
    exact = reference.rescale(sums, y.scale, 0.01)
    assert (lowbit.decoder_tail(y, u, algorithm=algorithm) == exact).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("batch", "tokens"), [(4, 500), (1, 250)])
def test_token_scales_reach_their_terms_while_blocks_go_from_tile_to_tile(
    cupy, batch, tokens, dtype
):
    x = by_token(cupy, 1, codes(cupy, 0, batch, 1, tokens, 256))
    random = cupy.random.default_rng(2)
    grad = random.standard_normal((batch, 4, tokens, 16384), dtype=np.float32).astype(dtype)
    first = lowbit.lowrank_grad_weight(x, grad)
    exact = reference.grad_weight(wide(x) * x.scale, grad.astype(float))
    assert errors(first, exact).relative_l2 <= gradient_error_limit("highest")
    assert all((lowbit.lowrank_grad_weight(x, grad) == first).all() for _ in range(20))
