"""`BDHLayer` against float64. tests/torch/test_bdh.py holds its gradients to plain PyTorch's."""

from functools import partial

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.bdh import BDHInputs, Sizes, gradient_limit, output_limit
from dragonrt.ops.bdh.forward import BDH_FORWARD
from dragonrt.ops.bdh.problem import Options
from dragonrt.reference import bdh as reference
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more

SMALL = Sizes(64, 2, 136)
DROPOUT = {"dropout": 0.25, "seed": 2**40 + 7}


def inputs(batch=2, tokens=40, dtype=BFLOAT16, sizes=SMALL, states=False):
    return BDHInputs.random(np, sizes, batch, tokens, dtype, states)


def on(backend, x):
    return x._make(backend.array(y) if type(y) is np.ndarray else y for y in x)


def forward(backend, x, **options):
    return backend.call(on(backend, x).forward, **options)


def backward(backend, x, **options):
    return backend.call(on(backend, x).backward, **options)


def assert_close(found, expected, limit):
    for name, result, exact in zip(found._fields, found, expected, strict=True):
        assert (result is None) == (exact is None), name
        if result is not None:
            assert errors(result, exact).relative_l2 <= limit, name


def check(backend, x, **options):
    dtype = x.x.dtype
    found, gradients = forward(backend, x, **options), backward(backend, x, **options)
    assert_close(found, x.expected(**options), output_limit(dtype))
    assert_close(gradients, x.expected_gradients(**options), gradient_limit(dtype))
    assert [y.dtype for y in (*found, *gradients[:4])] == [
        dtype,
        FLOAT32,
        *(y.dtype for y in x[:4]),
    ]


@pytest.mark.older_architectures
@pytest.mark.parametrize("dtype", [BFLOAT16, more(FLOAT32), more(FLOAT16)], ids=str)
@pytest.mark.parametrize("states", [False, True])
def test_against_float64(anywhere, dtype, states):
    # With more tokens, one ReLU is likely to flip even in float32.
    x = inputs(2, 40 if dtype == FLOAT32 else anywhere.size(40, 300), dtype, states=states)
    check(anywhere, x, position=np.array([3, 1000]), **DROPOUT)


@pytest.mark.more
@pytest.mark.parametrize(
    ("dtype", "sizes", "tokens"),
    [
        (BFLOAT16, Sizes(45, 3, 70), 33),
        (BFLOAT16, Sizes(24, 2, 520), 530),  # the long sweep and all chunks at once, on 9.0
        (BFLOAT16, Sizes(256, 1, 512), 250),  # the widest tiles, where there are few SMs
        (FLOAT32, Sizes(45, 3, 70), 530),
        (FLOAT32, Sizes(3, 1, 2), 5),
        (FLOAT32, Sizes(1030, 1, 6), 1),
    ],
    ids=str,
)
def test_other_sizes(backend, dtype, sizes, tokens):
    check(backend, inputs(1, tokens, dtype, sizes, states=tokens == 1), position=5)


@pytest.mark.parametrize(
    ("sizes", "tokens", "options"),
    [
        (Sizes(200, 3, 138), 75, DROPOUT),
        more(Sizes(129, 2, 2), 330, {}),
        more(Sizes(256, 3, 2752), 40, DROPOUT),  # a sum in parts, which start within a head
    ],
    ids=str,
)
def test_the_gate_and_the_decoder_as_one_kernel(backend, sizes, tokens, options):
    x = inputs(2, tokens, sizes=sizes)
    assert_close(forward(backend, x, **options), x.expected(**options), output_limit(BFLOAT16))


@pytest.mark.parametrize("in_place", [False, more(True)])
def test_that_kernel_writes_the_output_where_the_tokens_fill_the_card(backend, in_place):
    """So few neurons are never split. A warp's rows span batch rows, and the last are ragged."""
    x = inputs(3, 43, sizes=Sizes(200, 2, 34))
    moved = on(backend, x)
    out = moved.x if in_place else views.every_second(backend, x.x)
    found = backend.call(moved.forward, out=out)
    assert_close(found, x.expected(), output_limit(BFLOAT16))


@pytest.mark.parametrize("width", [132, more(256)])
def test_that_kernel_reads_the_context_that_training_saves(backend, width):
    """Unlike the one in scratch memory, it has the batch first, and no padding."""
    x = inputs(sizes=Sizes(width, 2, 34))
    arguments = *on(backend, x)[:4], None, 0, None
    out, *_ = BDH_FORWARD.run(arguments, Options(return_state=False, save=True))
    assert_same_bits([backend.numpy(out)], [forward(backend, x).output])


@pytest.mark.parametrize(
    ("sizes", "tokens"), [(Sizes(136, 2, 520), 70), more(Sizes(256, 1, 2120), 70)], ids=str
)
def test_products_whose_arrays_stream_through_tma(backend, sizes, tokens):
    check(backend, inputs(2, tokens, sizes=sizes), position=9, **DROPOUT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "tokens", "states"), [(4, 512, False), (1, 2500, True), (9, 1, True)]
)
def test_the_public_models_sizes(cupy, batch, tokens, states):
    x = BDHInputs.random(cupy, Sizes(), batch, tokens, BFLOAT16, states)
    options = {"position": 77, **DROPOUT}
    assert_close(x.forward(**options), x.expected(**options), output_limit(BFLOAT16))
    assert_close(x.backward(**options), x.expected_gradients(**options), gradient_limit(BFLOAT16))


@pytest.mark.older_architectures
@pytest.mark.parametrize(
    ("batch", "dtype", "sizes"),
    [
        (1, BFLOAT16, SMALL),
        (5, BFLOAT16, SMALL),
        more(3, FLOAT32, Sizes(301, 3, 70)),
        more(1, FLOAT16, Sizes(5, 1, 2)),
    ],
    ids=str,
)
def test_one_token_in_place(anywhere, batch, dtype, sizes):
    x, options = inputs(batch, 1, dtype, sizes, states=True), {"position": 9, **DROPOUT}
    moved, exact = on(anywhere, x), x.expected(**options)
    unchanged = anywhere.call(moved.forward, **options, return_state=False)
    found = anywhere.call(partial(moved.forward, out=moved.x, rho_out=moved.rho), **options)
    assert_close(found, exact, output_limit(dtype))
    assert errors(found.rho, exact.rho).relative_l2 < 1e-6
    assert_same_bits([anywhere.numpy(moved.x), anywhere.numpy(moved.rho)], found)
    assert_same_bits(unchanged[:1], found[:1])
    fresh = x._replace(rho=None)
    assert_close(forward(anywhere, fresh), fresh.expected(), output_limit(dtype))


def test_a_prompt_then_tokens_equal_the_whole(anywhere):
    x = inputs(tokens=24)
    whole, rho, outputs = forward(anywhere, x), None, []
    for start, end in (0, 10), (10, 22), (22, 23), (23, 24):
        output, rho = forward(anywhere, x._replace(x=x.x[:, start:end], rho=rho), position=start)
        outputs.append(output)
    assert_close(whole._make((np.concatenate(outputs, 1), rho)), whole, output_limit(BFLOAT16))


@pytest.mark.more
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("position", [10**6, 2**33])
def test_angles_stay_accurate(anywhere, tokens, position):
    x = inputs(2, tokens, FLOAT32, states=True)
    found = forward(anywhere, x._replace(rho=0 * x.rho), position=position)
    assert_close(found, x._replace(rho=None).expected(position), output_limit(FLOAT32))


@pytest.mark.parametrize("tokens", [1, 9])
def test_positions_and_seeds_as_numbers_lists_or_arrays(anywhere, tokens):
    x = inputs(2, tokens, states=True)
    expected = forward(anywhere, x, position=7, dropout=0.5, seed=-3)
    for position, seed in (
        ([7, 7], 2**64 - 3),
        (np.array(7, np.int32), np.array([-3], np.int32)),
        (np.array([7, 7]), np.array(-3)),
    ):
        assert_same_bits(forward(anywhere, x, position=position, dropout=0.5, seed=seed), expected)
    other = forward(anywhere, x, position=7, dropout=0.5, seed=-2)
    assert errors(other.output, expected.output).relative_l2 > 0.1


def test_the_mask_is_random():
    def masks(seed):
        return reference.dropout_mask(np.empty((4, 4, 64, 1024)), 0.25, seed)

    mask, noise = masks(0), 5 / 1024
    assert abs(mask.mean() - 0.75) < noise
    for axis in range(4):  # no row, head, token or neuron is favoured
        assert abs(mask.mean(tuple({0, 1, 2, 3} - {axis})) - 0.75).max() < 0.07
    shifted = [np.roll(mask, step, axis) for axis in range(4) for step in (1, 2)]
    for other in (
        *shifted,
        np.roll(mask, 4, 3),
        masks(1),
        masks(2**32),
        masks(1)[:, :, np.arange(64) ^ 1],
    ):
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < noise


def test_later_tokens_and_other_rows_change_no_bit(backend):
    x = inputs()
    before = forward(backend, x).output
    x.x[0, 17:] *= 3
    x.x[1] = np.nan
    assert_same_bits([forward(backend, x).output[0, :17]], [before[0, :17]])


@pytest.mark.parametrize("tokens", [more(1), 40])
@pytest.mark.parametrize("view", [views.transposed, more(views.from_element_one)])
def test_views(backend, view, tokens):
    x = inputs(tokens=tokens)
    viewed = x._make(y if y is None else view(backend, y) for y in x)
    out = views.every_second(backend, x.x)
    assert_same_bits(forward(backend, viewed, out=out), forward(backend, x))
    assert_same_bits(backward(backend, viewed)[:4], backward(backend, x)[:4])


@pytest.mark.more
def test_float32_weights_beside_bfloat16_rows(anywhere):
    x = inputs()
    check(anywhere, x._make((x.x, *(y.astype(FLOAT32) for y in x[1:4]), *x[4:])))


@pytest.mark.more
def test_float16_rows_whose_contexts_exceed_float16(anywhere):
    x = inputs(dtype=FLOAT16)
    x = x._replace(encoder=200 * x.encoder)
    assert abs(x.expected().rho).max() ** 2 > 65504
    check(anywhere, x)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (0, 1)], ids=str)
def test_no_tokens(anywhere, shape):
    x = inputs(*shape, states=True)
    output, rho = forward(anywhere, x, position=0)
    gradients = backward(anywhere, x, position=0)
    assert output.shape == gradients.x.shape == x.x.shape
    assert_same_bits([rho, gradients.rho], [x.rho, x.grad_rho])
    assert not any(y.any() for y in gradients[1:4])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((2, 8), (2, 8), (8, 2)), r"encoder: expected shape \[H,D,N\]"),
        (((2, 8, 0), (2, 8, 0), (0, 8)), r"encoder: expected shape \[H,D,N\]"),
        (((2, 8, 5), (2, 8, 5), (10, 8)), "encoder: expected an even N.* got 5"),
        (((2, 8, 6), (2, 6, 8), (12, 8)), r"encoder_v: expected shape \[H,D,N\] = \[2, 8, 6\]"),
        (((2, 8, 6), (2, 8, 6), (2, 6, 8)), r"decoder: expected shape \[H\*N,D\] = \[12, 8\]"),
    ],
)
def test_weights_that_do_not_fit(shapes, message):
    with pytest.raises(ValueError, match=message):
        dragonrt.BDHLayer(*map(np.zeros, shapes))


@pytest.mark.parametrize("theta", [0, -1, np.nan])
def test_a_bad_theta(theta):
    with pytest.raises(ValueError, match="theta: expected"):
        dragonrt.BDHLayer(*inputs()[1:4], theta=theta)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"position": None}, ValueError, "position: expected beside rho"),
        ({"position": -1}, ValueError, "position: expected an integer from 0"),
        ({"position": [1, -1]}, ValueError, "position: expected an integer from 0"),
        ({"position": 1.5}, TypeError, "position: expected an integer"),
        ({"position": np.zeros(2, FLOAT32)}, TypeError, "position: expected int"),
        ({"position": [1, 2, 3]}, ValueError, r"position: expected shape \[B\] = \[2\]"),
        ({"dropout": 1, "seed": 0}, ValueError, "dropout: expected a probability"),
        ({"dropout": -0.1, "seed": 0}, ValueError, "dropout: expected a probability"),
        ({"dropout": 0.1}, ValueError, "seed: expected one beside a dropout"),
        ({"seed": np.array([1, 2])}, ValueError, "seed: expected one number"),
        ({"seed": 2**64}, ValueError, "seed: expected an integer from"),
    ],
)
def test_bad_arguments_modify_nothing(anywhere, options, kind, message):
    x = inputs(tokens=3, states=True)
    moved, options = on(anywhere, x), {"position": 0} | options
    with pytest.raises(kind, match=message):
        anywhere.call(partial(moved.forward, rho_out=moved.rho), **options)
    with pytest.raises(kind, match=message):
        anywhere.call(moved.backward, **options)
    assert_same_bits([anywhere.numpy(moved.rho)], [x.rho])


@pytest.mark.parametrize("name", ["x", "rho"])
def test_an_array_of_another_width(anywhere, name):
    x = inputs(states=True)
    with pytest.raises(ValueError, match=f"{name}: expected shape"):
        forward(anywhere, x._replace(**{name: getattr(x, name)[..., :-1]}), position=0)


@pytest.mark.gpu
def test_decoding_in_a_graph(cupy):
    x = BDHInputs.random(cupy, SMALL, 3, 12, BFLOAT16)
    token, output = x.x[:, :1].copy(), x.x[:, :1].copy()
    rho, position = cupy.zeros((3, 2, 136, 64), FLOAT32), cupy.zeros(3, int)
    with dragonrt.capture() as graph:
        x.layer.forward(token, rho=rho, position=position, out=output, rho_out=rho)
        position += 1
    outputs = []
    for t in range(12):
        token[...] = x.x[:, t : t + 1]
        graph.launch()
        outputs.append(output.copy())
    exact = x.expected()
    assert_close(exact._make((cupy.concatenate(outputs, 1), rho)), exact, output_limit(BFLOAT16))
