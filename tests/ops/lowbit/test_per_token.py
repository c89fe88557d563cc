"""A scale for each token: in the quantiser, the products and the gradients."""

import numpy as np
import pytest

from dragonrt import lowbit
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more
from tests.ops.lowbit.test_products import ALIGNED, RAGGED, SIZES, SW, Layer, Sizes
from tests.ops.lowbit.test_quantize import normal

MORE_ROWS_THAN_TOKENS = Sizes(70, 1, 2, 3, 144, 48)
# Sums so long that they are cut into parts: of the decoder, and of the weights' gradients.
LONG_ROWS, MANY_TOKENS = Sizes(2, 1, 2, 3, 16, 2064), Sizes(3, 1, 1, 700, 32, 16)


def uneven(*shape, dtype=FLOAT32):
    """Tokens whose sizes lie far apart."""
    sizes = 10 ** np.random.default_rng(1).uniform(-2, 2, (shape[0], 1, shape[2], 1))
    return (normal(*shape) * sizes).astype(dtype)


def test_by_hand(anywhere):
    x = np.array([[[[254, 1], [0, 0], [0.5, -0.5]], [[-3, 100], [0, 0], [-63.5, 2]]]], FLOAT32)
    codes, scale = anywhere.call(lowbit.quantize, x, per_token=True)
    assert codes.tolist() == [[[[127, 1], [0, 0], [1, -1]], [[-2, 50], [0, 0], [-127, 4]]]]
    assert_same_bits([scale], [np.array([2, 1e-8, 0.5], FLOAT32).reshape(1, 1, 3, 1)])


@pytest.mark.parametrize(
    ("shape", "format", "calibration", "dtype", "view"),
    [
        ((2, 1, 19, 256), "int8", "max", FLOAT32, views.dense),
        ((2, 3, 5, 700), "int8", "max", FLOAT32, views.middle_axes_swapped),
        ((1, 5, 2, 8200), "int8", "max", FLOAT32, views.dense),
        ((2, 300, 2, 4), "int8", "max", FLOAT32, views.dense),
        ((0, 2, 3, 4), "int8", "max", FLOAT32, views.dense),
        more((2, 2, 3, 0), "int8", "max", FLOAT32, views.dense),
        more((2, 0, 3, 4), "int8", "mean", FLOAT32, views.dense),
        more((2, 3, 5, 37), "int8", "max", BFLOAT16, views.transposed),
        more((1, 3, 2, 6001), "int4", "mean", FLOAT16, views.from_element_one),
        more((2, 3, 5, 700), "ternary", "max", BFLOAT16, views.reversed_second_axis),
        more((2, 3, 5, 64), "binary", "mean", FLOAT32, views.dense),
    ],
)
def test_each_token_is_quantised_as_if_alone(anywhere, shape, format, calibration, dtype, view):
    x = uneven(*shape, dtype=dtype)
    codes, scale = np.zeros(shape, np.int8), np.zeros((shape[0], 1, shape[2], 1), FLOAT32)
    for b, t in np.ndindex(shape[::2]):
        codes[b, :, t], scale[b, 0, t] = lowbit.quantize(
            x[b, :, t], format, calibration=calibration
        )
    result = lowbit.quantize(view(anywhere, x), format, calibration=calibration, per_token=True)
    assert_same_bits(map(anywhere.numpy, result), [codes, scale])
    restored = lowbit.dequantize((view(anywhere, codes), views.transposed(anywhere, scale)))
    assert_same_bits([anywhere.numpy(restored)], [codes * scale])


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_nan_and_infinity_spoil_their_own_token(anywhere, bad):
    x = normal(2, 2, 3, 1024)
    x[1, 1, 0, 1000] = bad
    result = anywhere.call(lowbit.quantize, x, per_token=True)
    assert np.flatnonzero(~np.isfinite(result.scale)).tolist() == [3]
    assert_same_bits([result.codes], [lowbit.quantize(x, per_token=True).codes])


@pytest.mark.older_architectures
@pytest.mark.parametrize("algorithm", ["auto", more("dp4a")])
@pytest.mark.parametrize("sizes", [*SIZES, MORE_ROWS_THAN_TOKENS, more(LONG_ROWS)], ids=str)
def test_forwards_are_exact(anywhere, sizes, algorithm):
    layer = Layer(anywhere, sizes, per_token=True)
    assert_same_bits(layer.forwards(algorithm=algorithm), layer.exact_forwards())


@pytest.mark.more
def test_a_split_sum_into_a_transposed_result(backend):
    layer = Layer(backend, LONG_ROWS, per_token=True)
    exact = layer.exact_forwards()[1]
    out = views.transposed(backend, np.full_like(exact, np.nan))
    assert_same_bits([backend.numpy(lowbit.decoder_tail(layer.y, layer.u, out=out))], [exact])


@pytest.mark.more
def test_relu_into_bfloat16(anywhere):
    layer = Layer(anywhere, ALIGNED, per_token=True)
    exact = np.maximum(layer.exact_forwards()[0] - np.float32(3.3), 0).astype(BFLOAT16)
    result = lowbit.lowrank_projection(layer.x, layer.w, relu_threshold=3.3, out_dtype=BFLOAT16)
    assert_same_bits([anywhere.numpy(result)], [exact])


@pytest.mark.more
@pytest.mark.parametrize("sizes", [Sizes(2, 1, 2, 5, 16, 32), Sizes(5, 2, 2, 2, 16, 32)], ids=str)
def test_the_raw_baseline(anywhere, sizes):
    layer = Layer(anywhere, sizes, per_token=True)
    layer.codes = [np.maximum(codes, -127) for codes in layer.codes]
    x, w, y, u = (
        anywhere.array(lowbit.pack_i8x4(codes, axis))
        for codes, axis in zip(layer.codes, (3, 1, 3, 0), strict=True)
    )
    scales = layer.x.scale, SW
    results = lowbit.lowrank_dp4a(x, w, *scales), lowbit.decoder_tail_dp4a(y, u, *scales)
    assert_same_bits(map(anywhere.numpy, results), layer.exact_forwards())


@pytest.mark.older_architectures
@pytest.mark.parametrize("sizes", [*SIZES, MORE_ROWS_THAN_TOKENS, more(MANY_TOKENS)], ids=str)
def test_gradients(anywhere, sizes):
    Layer(anywhere, sizes, per_token=True).check_gradients(1e-5)


@pytest.mark.more
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        (ALIGNED, BFLOAT16, {}),
        (ALIGNED, FLOAT16, {}),
        (RAGGED, BFLOAT16, {}),
        (ALIGNED, FLOAT32, {"precision": "fast"}),
        (ALIGNED, FLOAT32, {"algorithm": "fma"}),
        (RAGGED, FLOAT16, {"algorithm": "fma"}),
    ],
    ids=str,
)
def test_other_gradients(backend, sizes, dtype, options):
    Layer(backend, sizes, grad_dtype=dtype, per_token=True).check_gradients(1e-5, **options)


@pytest.mark.more
@pytest.mark.parametrize(
    ("shape", "dtype", "dense_tokens"),
    [
        ((1, 1, 200, 1664), FLOAT32, False),  # a strip of codes stays, on the executor's few SMs
        ((2, 1, 200, 1664), FLOAT32, False),
        ((2, 1, 200, 1664), BFLOAT16, False),
        ((2, 1, 200, 80), FLOAT32, True),
        ((2, 1, 200, 80), BFLOAT16, True),
    ],
    ids=str,
)
def test_a_weights_gradient_in_large_tiles_or_along_dense_tokens(
    backend, shape, dtype, dense_tokens
):
    x, grad = lowbit.quantize(uneven(*shape[:3], 256), per_token=True), normal(*shape, dtype=dtype)
    moved = (
        backend.array(grad.swapaxes(2, 3)).swapaxes(2, 3) if dense_tokens else backend.array(grad)
    )
    result = lowbit.lowrank_grad_weight(tuple(map(backend.array, x)), moved)
    exact = np.einsum("bhte,bhtl->hel", x.codes * x.scale.astype(float), grad.astype(float))
    assert errors(backend.numpy(result), exact).relative_l2 <= 1e-5


@pytest.mark.more
@pytest.mark.parametrize("view", [views.transposed, views.padded_rows, views.every_second])
def test_views(backend, view):
    layer = Layer(backend, Sizes(2, 1, 2, 20, 37, 67), view, per_token=True)
    assert_same_bits(layer.forwards(), layer.exact_forwards())
    layer.check_gradients(2e-6)


def test_bad_input(anywhere):
    layer = Layer(anywhere, Sizes(2, 1, 3, 4, 8, 12), per_token=True)
    x, w, y, u = layer.x, layer.w, layer.y, layer.u
    up, down = map(anywhere.array, layer.grads)
    short = x.scale[:1]
    shape = r"scale: expected one element or shape \[B,1,T,1\] = \[2, 1, 4, 1\], got shape \[1, 1"
    for call, message in [
        (lambda: lowbit.quantize(up[0], per_token=True), r"x: expected shape \[B,H,T,E\]"),
        (lambda: lowbit.quantize(up, per_token=True, scale=1), "scale: expected None with per_tok"),
        (lambda: lowbit.dequantize((x.codes, short)), f"q.{shape}"),
        (lambda: lowbit.dequantize((x.codes[0], short)), "q.scale: expected one element, got"),
        (lambda: lowbit.lowrank_projection((x.codes, short), w), f"x.{shape}"),
        (lambda: lowbit.decoder_tail_grad_weight((y.codes, short), down), f"y.{shape}"),
        (lambda: lowbit.decoder_tail(y, (u.codes, x.scale)), "u.scale: expected one element, got"),
        (lambda: lowbit.lowrank_grad_input(up, (w.codes, x.scale), 1), "w.scale: expected one el"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
