"""Quantisers, word packing and state packing: by hand, and kernels against NumPy bit for bit."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from dragonrt import lowbit
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more

FORMATS = ["int8", "int4", more("ternary"), more("binary")]
VIEWS = [
    views.dense,
    more(views.transposed),
    more(views.every_second),
    more(views.from_element_one),
]


def normal(*shape, dtype=FLOAT32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def quantize(backend, x, *arguments, **options):
    return backend.call(lowbit.quantize, np.array(x, FLOAT32), *arguments, **options)


@pytest.mark.parametrize(
    ("format", "calibration", "scale", "codes"),
    [
        ("int8", "mean", 4 / 127, [-127, -31, 0, 16, 64, 111]),
        ("int4", "mean", 4 / 7, [-7, -2, 0, 1, 4, 6]),
        more("int8", "max", 5 / 127, [-127, -25, 0, 13, 51, 89]),
        more("ternary", "max", 2, [-1, 0, 0, 0, 1, 1]),
        more("binary", "mean", 2, [-1, -1, 1, 1, 1, 1]),
    ],
)
def test_formats_by_hand(anywhere, format, calibration, scale, codes):
    result = quantize(anywhere, [-5, -0.99, -0.0, 0.5, 2.01, 3.5], format, calibration=calibration)
    assert result.codes.tolist() == codes
    assert_same_bits([result.scale], [np.array(scale, FLOAT32)])


@pytest.mark.parametrize("lowest", [-np.inf, 0], ids=["normal", "after a ReLU"])
def test_the_default_clips_nothing(anywhere, lowest):
    x = np.maximum(normal(9000), lowest)
    result = quantize(anywhere, x)
    assert result.scale == abs(x).max() / np.float32(127)
    assert errors(lowbit.dequantize(result), x).relative_l2 < 0.011


@pytest.mark.parametrize("scale", [0.5, np.array([0.5], FLOAT32)], ids=["number", "array"])
def test_a_given_scale_and_ties_away_from_zero(anywhere, scale):
    below_half = np.nextafter(np.float32(0.25), np.float32(0))
    result = quantize(anywhere, [0.25, -0.25, 1.25, -1.25, below_half, 1e30], scale=scale)
    assert (result.codes.tolist(), result.scale) == ([1, -1, 3, -3, 0, 127], 0.5)
    restored = lowbit.dequantize(lowbit.Quantized(*map(anywhere.array, result)))
    assert anywhere.numpy(restored).tolist() == [0.5, -0.5, 1.5, -1.5, 0, 63.5]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [0, 9])
def test_zeros_give_a_finite_scale(anywhere, format, size):
    result = quantize(anywhere, np.zeros(size), format)
    assert (result.codes.tolist(), result.scale) == ([format == "binary"] * size, np.float32(1e-8))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("options", [{}, {"scale": 1}, more({"calibration": "mean"})], ids=str)
def test_nan_and_infinity_show_in_the_scale(anywhere, format, bad, options):
    x = normal(9000)
    x[4321] = bad
    result = quantize(anywhere, x, format, **options)
    assert not np.isfinite(result.scale)
    assert not np.isfinite(lowbit.dequantize(result)).any()
    assert_same_bits([result.codes], [lowbit.quantize(x, format, **options).codes])


@pytest.mark.parametrize(
    ("format", "calibration", "dtype", "view"),
    [
        ("int8", "mean", FLOAT32, views.dense),
        more("int8", "max", BFLOAT16, views.transposed),
        more("int4", "mean", FLOAT16, views.from_element_one),
        more("ternary", "mean", FLOAT32, views.reversed_second_axis),
        more("binary", "mean", FLOAT32, views.dense),
    ],
)
def test_quantize_has_the_bits_of_numpy(backend, format, calibration, dtype, view):
    x = normal(3, backend.size(7, 3001), 601, dtype=dtype)
    x[0, 0, :2] = -1e-40, 1e-40
    result = lowbit.quantize(view(backend, x), format, calibration=calibration)
    exact = lowbit.quantize(x, format, calibration=calibration)
    assert_same_bits(map(backend.numpy, result), exact)
    restored = lowbit.dequantize(result._replace(codes=view(backend, exact.codes)))
    assert_same_bits([backend.numpy(restored)], [lowbit.dequantize(exact)])


def test_words_by_hand(anywhere):
    words = lowbit.pack_i8x4(anywhere.array(np.array([1, -1, -128, 127, 2], np.int8)))
    assert anywhere.numpy(words).tolist() == [0x7F81FF01, 2]
    assert anywhere.numpy(lowbit.unpack_i8x4(words, 5)).tolist() == [1, -1, -127, 127, 2]


@pytest.mark.parametrize("view", VIEWS[:2])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_words_along_any_axis(backend, view, axis):
    codes = np.random.default_rng(0).integers(-127, 128, (5, 10, 23), np.int8)
    words = backend.numpy(lowbit.pack_i8x4(view(backend, codes), axis))
    assert_same_bits([words], [lowbit.pack_i8x4(codes, axis)])
    restored = lowbit.unpack_i8x4(view(backend, words), codes.shape[axis], axis)
    assert_same_bits([backend.numpy(restored)], [codes])


def test_a_stored_state_by_hand(anywhere):
    rho = np.zeros((1, 34), FLOAT32)
    rho[0, :3] = 254, -1, 2.9
    packed = lowbit.pack_state(anywhere.array(rho))
    assert (packed.shape, packed.block) == ((1, 34), 32)
    assert anywhere.numpy(packed.codes).tolist() == [127, -1, 1] + [0] * 31
    assert anywhere.numpy(packed.scales).tolist() == [2, np.float32(1e-8)]
    assert anywhere.numpy(lowbit.unpack_state(packed)).tolist() == [[254, -2, 2] + [0] * 31]


@pytest.mark.parametrize(
    ("block", "view"),
    [
        (32, views.dense),
        more(4, views.dense),
        more(128, views.transposed),
        *(more(block, views.dense) for block in (1, 7, 256, 10**9)),
    ],
)
def test_pack_state_has_the_bits_of_numpy(backend, block, view):
    rho = normal(3, backend.size(5, 301), 301)
    packed, exact = lowbit.pack_state(view(backend, rho), block), lowbit.pack_state(rho, block)
    assert_same_bits(map(backend.numpy, packed[:2]), exact[:2])
    restored = lowbit.unpack_state(
        packed._replace(scales=views.every_second(backend, exact.scales))
    )
    assert_same_bits([backend.numpy(restored)], [lowbit.unpack_state(exact)])
    assert abs(backend.numpy(restored) - rho).max() <= 0.501 * exact.scales.max()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_in_a_state_spoils_its_own_block(anywhere, bad):
    rho = normal(100)
    rho[40] = bad
    restored = anywhere.numpy(lowbit.unpack_state(lowbit.pack_state(anywhere.array(rho))))
    assert np.flatnonzero(~np.isfinite(restored)).tolist() == list(range(32, 64))


def test_an_empty_state(anywhere):
    assert lowbit.unpack_state(lowbit.pack_state(anywhere.array(normal(0, 3)))).shape == (0, 3)


def test_stored_forms_keep_their_fields_and_public_names():
    assert lowbit.Quantized._fields == ("codes", "scale")
    assert lowbit.PackedState._fields == ("codes", "scales", "shape", "block")
    for value in (lowbit.quantize(normal(3)), lowbit.pack_state(normal(3))):
        assert b"dragonrt.lowbit" in pickle.dumps(value)
        assert_same_bits(pickle.loads(pickle.dumps(value))[:2], value[:2])


def stored_by_release_0_1_0(form):
    folder = Path(__file__).with_name("stored")
    if form == "pickle":
        return pickle.loads((folder / "both.pickle").read_bytes())
    with np.load(folder / "quantized.npz") as q, np.load(folder / "packed_state.npz") as packed:
        return lowbit.Quantized(**q), lowbit.PackedState(**packed)


@pytest.mark.parametrize("form", ["pickle", "npz"])
def test_what_release_0_1_0_stored_gives_its_values(anywhere, form):
    q, packed = stored_by_release_0_1_0(form)
    assert (type(q), type(packed)) == (lowbit.Quantized, lowbit.PackedState)
    q = lowbit.Quantized(*map(anywhere.array, q))
    packed = lowbit.PackedState(*map(anywhere.array, packed[:2]), *packed[2:])
    ones = lowbit.Quantized(anywhere.array(np.ones((1, 2, 1), np.int8)), 1)
    results = lowbit.dequantize(q), lowbit.lowrank_projection(q, ones), lowbit.unpack_state(packed)
    codes, scale = np.array([[[[-127, -31], [0, 16], [64, 111]]]], FLOAT32), np.float32(4 / 127)
    state = np.array([[254, -2, 2], [0, 63.5, -20]], FLOAT32)
    exact = codes * scale, codes.sum(3, keepdims=True) * scale, state
    assert_same_bits(map(anywhere.numpy, results), exact)


def test_bad_input(anywhere):
    x, codes = anywhere.array(normal(8)), anywhere.array(np.zeros(8, np.int8))
    for call, error, message in [
        (lambda: lowbit.quantize(x, "int2"), ValueError, "format: expected 'int8', 'int4', 'tern"),
        (lambda: lowbit.quantize(x, calibration="rms"), ValueError, "calibration: expected"),
        (lambda: lowbit.quantize(codes), TypeError, "x: expected float32.*got int8"),
        (lambda: lowbit.quantize(x, scale=0), ValueError, "scale: expected a positive"),
        (lambda: lowbit.quantize(x, scale=2**1024), ValueError, "scale: expected a float's range"),
        (lambda: lowbit.quantize(x, scale=x), ValueError, "scale: expected one element"),
        (lambda: lowbit.dequantize(codes), TypeError, r"q: expected Quantized\(codes, scale\)"),
        (lambda: lowbit.dequantize((x, 1)), TypeError, "q.codes: expected int8, got float32"),
        (lambda: lowbit.dequantize((codes, "1")), TypeError, "q.scale: expected a number or"),
        (lambda: lowbit.pack_i8x4(x), TypeError, "codes: expected int8"),
        (lambda: lowbit.pack_i8x4(codes, 1), ValueError, "axis: expected an integer from -1 to 0"),
        (lambda: lowbit.unpack_i8x4(codes.view("i4"), 9), ValueError, "length: .* 0 to 8, got 9"),
        (lambda: lowbit.pack_state(x, 0), ValueError, "block: expected an integer from 1"),
        (lambda: lowbit.unpack_state((codes, x, (8,), 4)), ValueError, r"scales: .* = \[2\], got"),
        (lambda: lowbit.unpack_state((codes, x, (9,), 1)), ValueError, r"codes: .* = \[9\], got"),
    ]:
        with pytest.raises(error, match=message):
            call()
