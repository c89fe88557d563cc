"""`gdn_conv` and `gdn_gates`, and the whole layer for a prompt and for decoding."""

from itertools import pairwise

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.reference import gdn as reference
from dragonrt.reference import gdn_parts, gdn_serving
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.backends import needs_memory
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import assert_close

HEADS = {"key_heads": 1, "head_size": 128}


def conv_inputs(batch, tokens, dtype=BFLOAT16, channels=640, taps=4, pool=None):
    uniform = Generator(np, 0).uniform
    shapes = (batch, tokens, channels), (channels, taps), (pool or batch, channels, taps - 1)
    return [uniform(-1, 1, *shape).astype(dtype) for shape in shapes]


def conv(backend, x, weight, history, view=views.dense, slots=None, **options):
    """The result and the new history."""
    arrays = [view(backend, y) for y in (x, weight, history)]
    slots = None if slots is None else backend.array(slots)
    h = dragonrt.gdn_conv(*arrays, slots=slots, **HEADS | options)
    return backend.numpy(h), backend.numpy(arrays[2])


def check_conv(backend, x, weight, history, view=views.dense, **options):
    (h, new), exact_history = conv(backend, x, weight, history, view, **options), history.copy()
    exact = gdn_serving.conv(x, weight, exact_history, **HEADS | options)
    assert h.dtype == x.dtype
    assert_close([h], [exact], error_limit(x.dtype))
    assert_same_bits([new], [exact_history])
    return h, new


def test_the_references_by_hand():
    x, weight = np.array([[[1.0, 2, 3], [4, 5, 6]]]), np.array([[10.0, 1], [0, 1], [1, 0]])
    history = np.array([[[7.0], [8], [9]]])
    sums = np.array([[71.0, 2, 9], [14, 5, 3]])
    silu = sums / (1 + np.exp(-sums))
    silu[:, :2] /= np.sqrt(silu[:, :2] ** 2 + 0.5)
    np.testing.assert_allclose(gdn_serving.conv(x, weight, history, 1, 1, 0.5)[0], silu)
    assert history.tolist() == [[[4], [5], [6]]]
    g, beta = gdn_parts.gates(*np.array([[1.0], [0], [np.log(3)], [-1]]))
    np.testing.assert_allclose([g[0], beta[0]], [-3 * np.log(2), 0.5])


@pytest.mark.older_architectures
@pytest.mark.parametrize("tokens", [0, 1, 2, 32, 33, 70])
def test_conv(anywhere, tokens):
    check_conv(anywhere, *conv_inputs(2, tokens))


@pytest.mark.more
@pytest.mark.parametrize(
    ("dtype", "taps", "head_size", "channels"),
    [
        (FLOAT32, 4, 256, 772),
        (FLOAT16, 3, 45, 251),
        (FLOAT32, 1, 64, 256),
        (BFLOAT16, 16, 96, 576),
        (FLOAT32, 2, 1, 5),
    ],
    ids=str,
)
def test_conv_of_other_sizes(anywhere, dtype, taps, head_size, channels):
    x, weight, history = conv_inputs(2, 35, dtype, channels, taps)
    check_conv(anywhere, x, weight.astype(FLOAT32), history.astype(FLOAT32), head_size=head_size)


@pytest.mark.more
@pytest.mark.parametrize(
    "view", [views.transposed, views.every_second, views.from_element_one, views.reversed_last_axis]
)
def test_conv_of_views_has_the_bits_of_copies(backend, view):
    arrays = conv_inputs(2, 40)
    assert_same_bits(conv(backend, *arrays, view), conv(backend, *arrays))


@pytest.mark.parametrize("tokens", [1, 40])
def test_conv_on_a_pool_with_padding_rows(anywhere, tokens):
    x, weight, pool = conv_inputs(4, tokens, pool=6)
    x[1:3] = np.nan
    h, new = check_conv(anywhere, x, weight, pool, slots=np.array([5, -1, 6, 2], np.int32))
    assert not h[1:3].any()
    assert_same_bits([new[[0, 1, 3, 4]]], [pool[[0, 1, 3, 4]]])


def test_conv_has_the_same_bits_in_any_pieces(backend):
    x, weight, history = conv_inputs(1, 80)
    x, pieces, carried = x[0], [], history[0]
    for start, end in pairwise([0, 1, 3, 3, 44, 80]):
        h, carried = conv(backend, x[start:end], weight, carried)
        pieces.append(h)
    assert_same_bits([np.concatenate(pieces), carried], conv(backend, x, weight, history[0]))


def conv_with(backend, x, weight, pool, **arrays):
    """The result and the pool, checked against float64."""
    moved, exact_pool = backend.array(pool), pool.copy()
    options = {name: backend.array(y) for name, y in arrays.items()} | HEADS
    h = backend.numpy(dragonrt.gdn_conv(backend.array(x), backend.array(weight), moved, **options))
    exact = gdn_serving.conv(x, weight, exact_pool, **HEADS, **arrays)
    assert_close([h], [exact], error_limit(x.dtype))
    assert_same_bits([backend.numpy(moved)], [exact_pool])
    return h, exact_pool


def test_the_bias_comes_before_the_silu(anywhere):
    x, weight, pool = conv_inputs(1, 5)
    bias = np.linspace(-2, 2, 640, dtype=FLOAT16)
    h, _ = conv_with(anywhere, x, 0 * weight, pool, bias=bias)
    silu = (bias / (1 + np.exp(-bias.astype(float))))[256:]
    assert_close([h[0, 4, 256:]], [silu], error_limit(BFLOAT16))


@pytest.mark.older_architectures
def test_packed_sequences_have_the_bits_that_they_have_alone(anywhere):
    x, weight, pool = conv_inputs(1, 120, pool=8)
    offsets, slots = np.array([0, 0, 2, 35, 36, 110, 110]), np.array([7, 5, 3, -1, 0, 1])
    x[0, 110:] = np.nan
    h, new = conv_with(anywhere, x, weight, pool, cu_seqlens=offsets, slots=slots)
    assert not h[0, 110:].any()
    for slot, (start, end) in zip(slots, pairwise(offsets), strict=True):
        if slot >= 0:
            alone = conv(anywhere, x[0, start:end], weight, pool[slot])
            assert_same_bits([h[0, start:end], new[slot]], alone)


@pytest.mark.parametrize("tokens", [0, 2, 40])
def test_write_slots_leave_the_starting_slot_as_it_is(anywhere, tokens):
    x, weight, pool = conv_inputs(3, tokens, pool=5)
    slots, targets = np.array([1, 1, 2]), np.array([4, -1, 0], np.int32)
    _, new = conv_with(anywhere, x, weight, pool, slots=slots, write_slots=targets)
    assert_same_bits([new[1:4], new[4]], [pool[1:4], conv(anywhere, x[0], weight, pool[1])[1]])


@pytest.mark.parametrize("packed", [False, True])
def test_write_slots_keep_the_history_after_each_token(anywhere, packed):
    x, weight, pool = conv_inputs(2, 35, pool=70)
    slots, targets = np.array([34, 35]), np.arange(70).reshape(2, 35)
    targets[1, 3] = -1
    arrays = {"slots": slots, "write_slots": targets}
    if packed:
        arrays |= {"write_slots": targets.reshape(1, 70), "cu_seqlens": np.array([0, 35, 70])}
    _, new = conv_with(anywhere, x.reshape(1, 70, -1) if packed else x, weight, pool, **arrays)
    after_two = conv(anywhere, x[1, :2], weight, pool[35])[1]
    assert_same_bits([new[33], new[36], new[38]], [x[0, 31:34].T, after_two, pool[38]])


def test_conv_keeps_a_nan_in_its_row_and_survives_large_inputs(anywhere):
    x, weight, history = conv_inputs(1, 12)
    x[0, 2, 5], x[0, :, 300], x[0, :, 301] = np.nan, 3e4, -3e4
    h = conv(anywhere, x, weight, history)[0][0]
    spoiled = np.zeros(h.shape, bool)
    spoiled[2:6, :128] = True
    assert (np.isfinite(h) != spoiled).all()


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        ({"x": np.zeros(640, FLOAT32)}, ValueError, r"x: expected shape \[T,C\] or"),
        ({"key_heads": 3}, ValueError, r"x: expected at least 2 \* key_heads \* head_size = 768"),
        ({"head_size": 0}, ValueError, "head_size: expected an integer from 1 to 256"),
        ({"weight": np.zeros((4, 640), FLOAT32)}, ValueError, r"weight: expected shape \[C,W\]"),
        (
            {"weight": np.zeros((640, 17), FLOAT32)},
            ValueError,
            "weight: expected from 1 to 16 taps",
        ),
        ({"history": np.zeros((2, 640, 4), FLOAT32)}, ValueError, r"history: .*\[P,C,W-1\]"),
        ({"history": np.zeros((1, 640, 3), FLOAT32)}, ValueError, "history: .* each of the 2 rows"),
        ({"history": np.zeros((2, 640, 3), int)}, TypeError, "history: expected float32"),
        ({"slots": np.zeros(1, int)}, ValueError, r"slots: expected shape \[B\]"),
        ({"write_slots": np.zeros((2, 2), int)}, ValueError, r"write_slots: .*\[B,T\] = \[2, 3\]"),
        ({"bias": np.zeros(64, FLOAT32)}, ValueError, r"bias: expected shape \[C\]"),
        ({"cu_seqlens": [0, 3]}, ValueError, "x: expected B = 1 with cu_seqlens"),
        ({"out": np.zeros((2, 3, 640), FLOAT32)}, TypeError, "out: expected bfloat16"),
    ],
)
def test_bad_input_to_conv(anywhere, mistake, kind, message):
    x = dict(zip(("x", "weight", "history"), conv_inputs(2, 3), strict=True)) | HEADS | mistake
    moved = {name: anywhere.array(y) if hasattr(y, "ndim") else y for name, y in x.items()}
    with pytest.raises(kind, match=message):
        dragonrt.gdn_conv(**moved)
    assert_same_bits([anywhere.numpy(moved["history"])], [x["history"]])


def test_conv_cannot_overwrite_its_input(anywhere):
    x, *rest = map(anywhere.array, conv_inputs(2, 3))
    with pytest.raises(ValueError, match="out: expected memory of its own, got that of x"):
        dragonrt.gdn_conv(x, *rest, **HEADS, out=x)
    with pytest.raises(ValueError, match="history: expected memory of its own, got that of x"):
        dragonrt.gdn_conv(x, rest[0], x.swapaxes(1, 2), **HEADS)


@pytest.mark.older_architectures
@pytest.mark.parametrize("view", [views.dense, more(views.transposed), more(views.every_second)])
@pytest.mark.parametrize("shape", [(5,), (0, 5), (3, 70, 5)], ids=str)
def test_gates(anywhere, shape, view):
    uniform = Generator(np, 0).uniform
    a, b = (uniform(-40, 40, *shape).astype(BFLOAT16) for _ in range(2))
    a.ravel()[:2], b.ravel()[:2] = [1e30, -1e30][: a.size], [1e30, -1e30][: a.size]
    arrays = a, b, uniform(-2, 2, 5), uniform(-1, 1, 5).astype(FLOAT16)
    results = dragonrt.gdn_gates(*(view(anywhere, x) for x in arrays))
    for result, exact in zip(results, gdn_parts.gates(*arrays), strict=True):
        assert result.dtype == FLOAT32
        np.testing.assert_allclose(anywhere.numpy(result), exact, rtol=1e-5)


def test_bad_input_to_gates(anywhere):
    a, vector = (anywhere.array(np.zeros(shape, FLOAT32)) for shape in ((3, 5), 5))
    with pytest.raises(ValueError, match=r"b: expected shape \[...,Hv\] = \[3, 5\]"):
        dragonrt.gdn_gates(a, a[:2], vector, vector)
    with pytest.raises(ValueError, match=r"dt_bias: expected shape \[Hv\] = \[5\]"):
        dragonrt.gdn_gates(a, a, vector, vector[:4])


class Layer:
    """1/2 heads. A token's projection is x, then z, then the logits a and b."""

    def __init__(self, tokens):
        uniform = Generator(np, 0).uniform
        self.projection = uniform(-2, 2, tokens, 512 + 256 + 8).astype(BFLOAT16)
        self.weight, self.gamma = uniform(-1, 1, 512, 4).astype(BFLOAT16), uniform(0.5, 2, 128)
        self.a_log, self.dt_bias = uniform(-2, 0, 2), uniform(-1, 1, 2)

    @staticmethod
    def parts(rows):
        z = rows[..., 512:768].reshape(*rows.shape[:-1], 2, 128)
        return rows[..., :512], z, rows[..., 768:770], rows[..., 770:772]

    def expected(self):
        x, z, a, b = self.parts(self.projection)
        h = gdn_serving.conv(x[None], self.weight, np.zeros((1, 512, 3)), **HEADS)[0]
        gates = gdn_parts.gates(a, b, self.a_log, self.dt_bias)
        state = np.zeros((128, 2, 128))
        return reference.gdn_recurrence(state, h.astype(BFLOAT16), *gates, z, self.gamma)[0]

    def bind(self, backend):
        """Reading a prompt into slot 1, and a decoding step."""
        weight, gamma, a_log, dt_bias = map(
            backend.array, (self.weight, self.gamma, self.a_log, self.dt_bias)
        )
        histories = backend.array(np.zeros((3, 512, 3), BFLOAT16))
        states = backend.array(np.zeros((3, 2, 128, 128), FLOAT32))

        def read(rows):
            x, z, a, b = self.parts(rows)
            h = dragonrt.gdn_conv(x, weight, histories[1], **HEADS)
            gates = dragonrt.gdn_gates(a, b, a_log, dt_bias)
            return dragonrt.gdn_recurrence(states[1].swapaxes(0, 1), h, *gates, z, gamma).y

        def decode(rows, slots):
            x, z, a, b = self.parts(rows)
            h = dragonrt.gdn_conv(x, weight, histories, **HEADS, slots=slots).reshape(-1, 1, 4, 128)
            return dragonrt.gated_delta_rule_step(
                *(h[:, :, :1], h[:, :, 1:2], h[:, :, 2:], a, b, states),
                slots=slots,
                a_log=a_log,
                dt_bias=dt_bias,
                z=z,
                gamma=gamma,
                eps=1e-5,
                gate="sigmoid",
                head_map="cyclic",
            )

        return read, decode


@pytest.mark.more
def test_a_prompt_and_then_decoding_in_two_launches(backend):
    layer = Layer(74)
    (read, decode), rows = layer.bind(backend), backend.array(layer.projection)
    outputs, slots = [backend.numpy(read(rows[:70]))], backend.array(np.array([1]))
    launched = getattr(backend.device, "launched", [])
    launched.clear()
    outputs += [backend.numpy(decode(rows[None, t : t + 1], slots))[0] for t in range(70, 74)]
    assert backend.is_gpu or [name for name, _ in launched] == ["conv", "step"] * 4
    exact = layer.expected()
    assert_close([outputs[0], np.concatenate(outputs[1:])], [exact[:70], exact[70:]], 6e-3)


@pytest.mark.gpu
def test_a_graph_replay_reads_new_slots_and_tokens(gpu, cupy):
    layer = Layer(6)
    decode, tokens = layer.bind(gpu)[1], gpu.array(layer.projection)
    rows, slots = cupy.zeros((2, 1, tokens.shape[1]), BFLOAT16), cupy.full(2, -1)
    with dragonrt.capture() as graph:
        y = decode(rows, slots)
    outputs = []
    for t in range(6):  # the sequence moves from row to row, and keeps its slot
        rows[t % 2], slots[t % 2], slots[1 - t % 2] = tokens[t], 2, -1
        graph.launch()
        outputs.append(gpu.numpy(y[t % 2]))
        assert not gpu.numpy(y[1 - t % 2]).any()
    assert_close([np.concatenate(outputs)], [layer.expected()], 6e-3)


@pytest.mark.gpu
def test_conv_past_two_to_the_31_elements(gpu, cupy):
    needs_memory(cupy, 10)
    end, weight, history = conv_inputs(1, 50, channels=10240)
    x, carried = cupy.zeros((220_000, 10240), BFLOAT16), gpu.array(history[0])
    x[-50:] = gpu.array(end[0])
    h = dragonrt.gdn_conv(x, gpu.array(weight), carried, **HEADS)
    alone = conv(gpu, end[0], weight, np.zeros_like(history[0]))
    assert_same_bits(map(gpu.numpy, (h[-50:], carried)), alone)
