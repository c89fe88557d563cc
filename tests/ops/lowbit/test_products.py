"""The forward products against integer arithmetic, and their gradients against float64."""

from typing import NamedTuple

import numpy as np
import pytest

from dragonrt import lowbit
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more

SA, SW = np.float32(0.0123), np.float32(0.456)


class Sizes(NamedTuple):
    b: int
    hi: int
    h: int
    t: int
    e: int  # and D
    l: int  # noqa: E741


ALIGNED, RAGGED = Sizes(2, 1, 2, 70, 144, 272), Sizes(2, 3, 3, 5, 37, 67)
SIZES = [
    ALIGNED,
    more(RAGGED),
    more(Sizes(5, 2, 2, 1, 16, 32)),
    more(Sizes(1, 1, 1, 1, 1, 1)),
    more(Sizes(1, 1, 2, 3, 16, 1104)),
    more(Sizes(0, 1, 2, 3, 16, 16)),
    more(Sizes(2, 1, 2, 0, 16, 16)),
]


class Layer:
    """Random codes that include -128, and gradients."""

    def __init__(self, backend, n, view=views.dense, grad_dtype=FLOAT32, per_token=False):
        random = np.random.default_rng(0)
        shapes = (n.b, n.hi, n.t, n.e), (n.h, n.e, n.l), (n.b, n.h, n.t, n.l), (n.h * n.l, n.e)
        self.codes = [random.integers(-128, 128, shape, np.int8) for shape in shapes]
        grad_shapes = shapes[2], (n.b, 1, n.t, n.e)
        self.grads = [random.standard_normal(shape).astype(grad_dtype) for shape in grad_shapes]
        self.sa = np.array([SA])
        if per_token:
            self.sa = SA * random.uniform(0.1, 10, (n.b, 1, n.t, 1)).astype(FLOAT32)
        scales = (view if per_token else views.dense)(backend, self.sa), float(SW)
        self.x, self.w, self.y, self.u = (
            lowbit.Quantized(view(backend, codes), scales[i % 2])
            for i, codes in enumerate(self.codes)
        )
        self.n, self.backend, self.view = n, backend, view

    def widened(self, dtype):
        x, w, y, u = (codes.astype(dtype) for codes in self.codes)
        return (
            np.broadcast_to(x, (*y.shape[:3], self.n.e)),
            w,
            y,
            u.reshape(self.n.h, self.n.l, self.n.e),
        )

    def exact_forwards(self):
        x, w, y, u = self.widened(np.int64)
        sums = np.einsum("bhte,hel->bhtl", x, w), np.einsum("bhtl,hld->btd", y, u)[:, None]
        return [total.astype(FLOAT32) * self.sa * SW for total in sums]

    def forwards(self, **options):
        results = (
            lowbit.lowrank_projection(self.x, self.w, **options),
            lowbit.decoder_tail(self.y, self.u, **options),
        )
        return list(map(self.backend.numpy, results))

    def prepare(self):
        self.w = lowbit.prepare_lowrank_weight(self.w)
        self.u = lowbit.prepare_decoder_weight(self.u, self.n.h)

    def check_gradients(self, limit, **options):
        (x, w, y, u), (up, down) = self.widened(float), (g.astype(float) for g in self.grads)
        by_head = np.einsum("bhtl,hel->bhte", up, w)
        exact = [
            SW * (by_head if self.n.hi > 1 else by_head.sum(1, keepdims=True)),
            np.einsum("bhte,bhtl->hel", self.sa * x, up),
            SW * np.einsum("btd,hld->bhtl", down[:, 0], u),
            np.einsum("bhtl,btd->hld", self.sa * y, down[:, 0]).reshape(-1, self.n.e),
        ]
        up, down = (self.view(self.backend, g) for g in self.grads)
        results = [
            lowbit.lowrank_grad_input(up, self.w, self.n.hi, **options),
            lowbit.lowrank_grad_weight(self.x, up, **options),
            lowbit.decoder_tail_grad_input(down, self.u, self.n.h, **options),
            lowbit.decoder_tail_grad_weight(self.y, down, **options),
        ]
        for result, reference in zip(results, exact, strict=True):
            assert result.dtype == FLOAT32
            assert errors(self.backend.numpy(result), reference).relative_l2 <= limit


@pytest.mark.older_architectures
@pytest.mark.parametrize("algorithm", ["auto", "dp4a"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_forwards_are_exact_with_the_weight_prepared_or_not(anywhere, sizes, algorithm):
    layer = Layer(anywhere, sizes)
    assert_same_bits(layer.forwards(algorithm=algorithm), layer.exact_forwards())
    layer.prepare()
    assert_same_bits(layer.forwards(algorithm=algorithm), layer.exact_forwards())


@pytest.mark.parametrize("sizes", [RAGGED, SIZES[2], SIZES[-1]], ids=str)
def test_the_raw_baseline(anywhere, sizes):
    layer = Layer(anywhere, sizes)
    layer.codes = [np.maximum(codes, -127) for codes in layer.codes]
    x, w, y, u = layer.codes
    u_words = lowbit.pack_i8x4(u.reshape(sizes.h, sizes.l, sizes.e), 1).reshape(-1, sizes.e)
    words = lowbit.pack_i8x4(x), lowbit.pack_i8x4(w, 1), lowbit.pack_i8x4(y), u_words
    x, w, y, u = map(anywhere.array, words)
    results = lowbit.lowrank_dp4a(x, w, layer.x.scale, SW), lowbit.decoder_tail_dp4a(y, u, SA, SW)
    assert_same_bits(map(anywhere.numpy, results), layer.exact_forwards())


@pytest.mark.parametrize("dtype", [FLOAT32, more(BFLOAT16), more(FLOAT16)], ids=str)
def test_relu_and_output_types_and_views(anywhere, dtype):
    layer = Layer(anywhere, ALIGNED)
    exact = np.maximum(layer.exact_forwards()[0] - np.float32(3.3), 0).astype(dtype)
    result = lowbit.lowrank_projection(layer.x, layer.w, relu_threshold=3.3, out_dtype=dtype)
    out = views.every_second(anywhere, np.full_like(exact, np.nan))
    assert lowbit.lowrank_projection(layer.x, layer.w, relu_threshold=3.3, out=out) is out
    assert_same_bits(map(anywhere.numpy, (result, out)), [exact, exact])


@pytest.mark.parametrize("algorithm", ["auto", more("dp4a")])
def test_a_sum_past_int32_does_not_wrap(anywhere, algorithm):
    # Enough rows that filling the card is no reason to split.
    tokens, length = anywhere.size(2, 9000), 140_000
    y = anywhere.array(np.full((1, 1, 1, length), -128, np.int8))
    y = np.broadcast_to(y, (tokens, 1, 1, length), **({} if anywhere.is_gpu else {"subok": True}))
    u = anywhere.array(np.full((length, 1), -128, np.int8))
    result = lowbit.decoder_tail((y, 1), (u, 1), algorithm=algorithm)
    assert (anywhere.numpy(result) == 128 * 128 * length).all()
    with pytest.raises(ValueError, match="at most 131071 terms"):
        lowbit.decoder_tail_dp4a(lowbit.pack_i8x4(y[:1]), lowbit.pack_i8x4(u, 0), 1, 1)


@pytest.mark.older_architectures
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_gradients(anywhere, sizes):
    Layer(anywhere, sizes).check_gradients(2e-6)


@pytest.mark.parametrize(
    ("size", "precision", "prepared"),
    [(144, "highest", False), more(256, "fast", True), more(16, "highest", False)],
)
def test_many_tokens_times_few_terms(backend, size, precision, prepared):
    # A block's run of tiles starts in the middle of a strip of columns, and goes on into the next.
    layer = Layer(backend, Sizes(backend.size(2, 25), 1, backend.size(1, 3), 200, size, 656))
    if prepared:
        layer.prepare()
    down, u = layer.grads[1], layer.widened(float)[3]
    result = lowbit.decoder_tail_grad_input(
        backend.array(down), layer.u, layer.n.h, precision=precision
    )
    error = errors(backend.numpy(result), SW * (down @ u.swapaxes(1, 2))).relative_l2
    assert error <= (2e-6 if precision == "highest" else 1e-5)


@pytest.mark.more
@pytest.mark.parametrize("sizes", [ALIGNED, RAGGED], ids=str)
def test_gradients_in_multiply_adds(backend, sizes):
    Layer(backend, sizes).check_gradients(2e-6, algorithm="fma")


@pytest.mark.more
def test_gradients_take_prepared_weights(anywhere):
    layer = Layer(anywhere, ALIGNED)
    layer.prepare()
    layer.check_gradients(2e-6)


@pytest.mark.more
@pytest.mark.parametrize("factor", [1, 1e25, 1e-25])
def test_fast_gradients_keep_the_range_of_float32(backend, factor):
    layer = Layer(backend, ALIGNED)
    layer.grads = [g * np.float32(factor) for g in layer.grads]
    layer.check_gradients(5e-4, precision="fast")


@pytest.mark.more
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_16_bit_gradients(anywhere, dtype):
    Layer(anywhere, RAGGED, grad_dtype=dtype).check_gradients(2e-6)


@pytest.mark.more
@pytest.mark.parametrize("view", [views.transposed, views.from_element_one, views.padded_rows])
def test_views(backend, view):
    layer = Layer(backend, Sizes(2, 1, 2, 20, 37, 67), view)
    assert_same_bits(layer.forwards(), layer.exact_forwards())
    layer.check_gradients(2e-6)


def test_a_nan_scale_spoils_the_result_even_after_relu(anywhere):
    layer = Layer(anywhere, ALIGNED)
    result = lowbit.lowrank_projection(layer.x._replace(scale=np.nan), layer.w, relu_threshold=0)
    assert np.isnan(anywhere.numpy(result)).all()


def test_bad_input(anywhere):
    layer = Layer(anywhere, Sizes(2, 1, 3, 4, 8, 12))
    x, w, y, u = layer.x, layer.w, layer.y, layer.u
    up, down = map(anywhere.array, layer.grads)
    prepared = lowbit.prepare_decoder_weight(u, 2)
    for call, error, message in [
        (lambda: lowbit.lowrank_projection((up, 1), w), TypeError, "x.codes: expected int8, got f"),
        (
            lambda: lowbit.lowrank_projection(y, w),
            ValueError,
            "x.codes: .*1 or 3 heads and a last axis of 8",
        ),
        (lambda: lowbit.lowrank_projection(x, u), ValueError, r"w.codes: expected shape \[H,E,L\]"),
        (
            lambda: lowbit.lowrank_projection(x, prepared),
            TypeError,
            "got a prepared decoder weight",
        ),
        (lambda: lowbit.lowrank_projection(x, w, out=down), ValueError, "out: expected shape"),
        (
            lambda: lowbit.lowrank_projection(x._replace(scale=up[0, 0, 0, :1]), w, out=up),
            ValueError,
            "out: expected memory of its own, got that of x.scale",
        ),
        (
            lambda: lowbit.lowrank_projection(x, w, out=up, out_dtype="f2"),
            TypeError,
            "out: expected float16",
        ),
        (
            lambda: lowbit.lowrank_projection(x, w, out_dtype="int8"),
            TypeError,
            "out_dtype: expected",
        ),
        (lambda: lowbit.decoder_tail(y, u, algorithm="fma"), ValueError, "algorithm: expected"),
        (lambda: lowbit.decoder_tail(x, u), ValueError, "y.codes: .*a last axis of 36"),
        (lambda: lowbit.decoder_tail(y, prepared), ValueError, "3 heads, got one prepared for 2"),
        (lambda: lowbit.prepare_decoder_weight(u, 5), ValueError, "divide among 5 heads, got 36"),
        (lambda: lowbit.lowrank_dp4a(x.codes, w.codes, 1, 1), TypeError, "x_words: expected int32"),
        (lambda: lowbit.lowrank_grad_input(up, w, 2), ValueError, "input_heads: expected 1 or 3"),
        (lambda: lowbit.lowrank_grad_input(down, w, 1), ValueError, "grad: expected shape"),
        (lambda: lowbit.lowrank_grad_weight(x, up[:1]), ValueError, "x.codes: expected shape"),
        (lambda: lowbit.decoder_tail_grad_input(up, u, 3), ValueError, "grad: expected shape"),
        (
            lambda: lowbit.decoder_tail_grad_weight(y, down, precision="low"),
            ValueError,
            "precision",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_tensor_cores_are_refused_where_there_are_none(backend, monkeypatch):
    monkeypatch.setenv("DRAGONRT_ARCH", "75")
    layer = Layer(backend, RAGGED)
    with pytest.raises(ValueError, match="'mma' cannot serve this call: it needs compute_80"):
        layer.forwards(algorithm="mma")


def test_a_prepared_weight_keeps_its_own_scale(anywhere):
    x, w = (anywhere.array(np.ones(shape, np.int8)) for shape in ((1, 1, 1, 16), (1, 16, 4)))
    scale = anywhere.array(np.ones(1, np.float32))
    prepared = lowbit.prepare_lowrank_weight(lowbit.Quantized(w, scale))
    w[...], scale[...] = 2, 5
    assert (anywhere.numpy(lowbit.lowrank_projection(lowbit.Quantized(x, 1), prepared)) == 16).all()
