"""`gated_delta_rule_step` against float64, and what it may and may not do to its pool."""

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.ops.gdn.serving import step_kernel
from dragonrt.reference import gdn as reference
from dragonrt.reference import gdn_serving
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.backends import needs_memory, on_executor
from tests.comparisons import assert_same_bits, more
from tests.executor import Executor
from tests.ops.gdn.cases import assert_close, expected, inputs

TOKEN_ARRAYS = ("q", "k", "v", "g", "beta", "z")


def arguments(batch, tokens, pool=None, dtype=BFLOAT16, state=FLOAT32, fused=False, **geometry):
    x = inputs(dtype, tokens, batch=batch, sequences=pool, **geometry)._asdict()
    x["state"] = x["state"].astype(state)
    if fused:
        uniform, (*_, heads, size) = Generator(np, 1).uniform, x["v"].shape
        x |= {name: uniform(-3, 3, *x[name].shape).astype(dtype) for name in ("g", "beta")}
        x |= {
            "a_log": uniform(-2, 1, heads),
            "dt_bias": uniform(-1, 1, *x["g"].shape[2:]).astype(dtype),
        }
        x |= {"z": uniform(-2, 2, *x["v"].shape).astype(dtype), "gamma": uniform(0.5, 2, size)}
        x |= {
            "q": (x["q"] * 7).astype(dtype),
            "k": (x["k"] / 9).astype(dtype),
            "normalize_qk": True,
        }
    return x


def step(backend, x, view=views.dense):
    """The output and the pool."""
    moved = {
        name: (view if y.ndim > 1 else views.dense)(backend, y) if hasattr(y, "ndim") else y
        for name, y in x.items()
    }
    return backend.numpy(dragonrt.gated_delta_rule_step(**moved)), backend.numpy(moved["state"])


def check(backend, x, view=views.dense):
    (output, pool), exact_pool = step(backend, x, view), x["state"].astype(np.float64)
    exact = gdn_serving.step(**x | {"state": exact_pool})
    assert (output.dtype, pool.dtype) == (x["v"].dtype, x["state"].dtype)
    assert_close([output], [exact], error_limit(output.dtype))
    assert_close([pool], [exact_pool], error_limit(pool.dtype))
    untouched = [n for n in range(len(pool)) if (exact_pool[n] == x["state"][n]).all()]
    assert_same_bits([pool[untouched]], [x["state"][untouched]])
    return output, pool


@pytest.mark.older_architectures
@pytest.mark.parametrize("head_map", ["grouped", "cyclic"])
def test_it_is_the_gated_delta_rule(anywhere, head_map):
    x, options = inputs(BFLOAT16, 3, batch=2, heads=(2, 4)), {"head_map": head_map, "scale": 0.3}
    output, pool = step(anywhere, x._asdict() | options)
    exact = expected(x, **options)
    assert_close([output], exact[:1], error_limit(BFLOAT16))
    assert_close([pool], exact[1:], error_limit(FLOAT32))


@pytest.mark.older_architectures
@pytest.mark.parametrize("gate", ["silu", more("sigmoid")])
@pytest.mark.parametrize("tokens", [1, 35], ids=["one token", "past shared memory and a warp"])
def test_fused_gates_and_norms_on_a_bfloat16_pool(anywhere, gate, tokens):
    x = arguments(2, tokens, state=BFLOAT16, fused=True) | {"gate": gate, "state_layout": "vk"}
    check(anywhere, x | {"eps": 1e-4})


@pytest.mark.more
@pytest.mark.parametrize("fused", [False, True])
def test_a_float16_pool(anywhere, fused):
    check(anywhere, arguments(2, 3, dtype=FLOAT16, state=FLOAT16, fused=fused))


def test_the_reference_agrees_with_the_packed_layer():
    layer = Generator(np, 0, 1, 2, 8, 8).recurrence(5)
    rows = layer.h.reshape(1, 5, 4, 8)
    pool = layer.state.swapaxes(0, 1)[None].astype(np.float64)
    y = gdn_serving.step(
        *(rows[:, :, :1], rows[:, :, 1:2], rows[:, :, 2:], layer.g[None], layer.beta[None], pool),
        z=layer.z[None],
        gamma=layer.gamma,
        eps=1e-5,
        gate="sigmoid",
    )
    assert_close([y[0], pool[0].swapaxes(0, 1)], reference.gdn_recurrence(*layer), 1e-12)


@pytest.mark.more
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("sizes", "layout"),
    [((1, 1), "kv"), ((45, 70), "vk"), ((64, 64), "kv"), ((96, 192), "kv"), ((256, 256), "vk")],
    ids=str,
)
def test_other_head_sizes(backend, sizes, layout, fused):
    x = arguments(2, 2, dtype=FLOAT32 if fused else FLOAT16, fused=fused, sizes=sizes)
    state = x["state"].swapaxes(2, 3) if layout == "vk" else x["state"]
    check(backend, x | {"state": state, "state_layout": layout, "slots": np.array([-1, 0])})


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("fused", [False, True])
def test_padding_rows_and_unnamed_slots(anywhere, index, fused):
    x = arguments(5, 2, pool=7, fused=fused, state=BFLOAT16 if fused else FLOAT32)
    slots = np.array([4, -1, 7, 0, np.iinfo(index).min], index)
    for name in TOKEN_ARRAYS[: 5 + fused]:
        x[name][[1, 2, 4]] = np.nan
    options = {"slots": slots, "state_layout": "vk" if fused else "kv"}
    output, pool = check(anywhere, x | options)
    assert not output[[1, 2, 4]].any()
    assert_same_bits([pool[[1, 2, 3, 5, 6]]], [x["state"][[1, 2, 3, 5, 6]]])


def test_a_padded_slot_stride_keeps_its_padding(anywhere):
    x = arguments(2, 1, pool=3) | {"slots": np.array([2, 0])}
    size = x["state"][0].size
    memory = anywhere.array(np.full((3, size + 12), 7, FLOAT32))
    pool = memory[:, :size].reshape(x["state"].shape)
    pool[...] = anywhere.array(x["state"])
    moved = {name: anywhere.array(y) for name, y in x.items()} | {"state": pool}
    dragonrt.gated_delta_rule_step(**moved)
    assert_same_bits([anywhere.numpy(pool)], step(anywhere, x)[1:])
    assert (anywhere.numpy(memory)[:, size:] == 7).all()


@pytest.mark.parametrize("tokens", [0, 2])
def test_the_last_state_goes_to_its_write_slot(anywhere, tokens):
    x = arguments(4, tokens, pool=6)
    options = {"slots": np.array([0, 1, -1, 2]), "write_slots": np.array([5, 6, 4, 2], np.int32)}
    pool = check(anywhere, x | options)[1]
    assert_same_bits([pool[[0, 1, 3, 4]]], [x["state"][[0, 1, 3, 4]]])
    assert (pool[5] != x["state"][5]).any()


def test_each_of_more_tokens_than_a_warp_has_lanes_finds_its_slot(backend):
    x = arguments(1, 35, pool=6, state=BFLOAT16, heads=(1, 1))
    targets = np.full((1, 35), -1)
    targets[0, [1, 31, 32, 34]] = 5, 2, 4, 3
    check(backend, x | {"write_slots": targets})


@pytest.mark.parametrize("fused", [False, more(True)])
def test_a_speculative_step_has_the_bits_of_single_steps(backend, fused):
    x = arguments(2, 4, pool=10, fused=fused)
    targets = np.array([[0, 2, 3, 4], [9, -1, 8, 7]])
    output, pool = check(backend, x | {"write_slots": targets})
    state = x["state"][:2]
    for t in range(4):
        token = {name: y[:, t : t + 1] if name in TOKEN_ARRAYS else y for name, y in x.items()}
        single, state = step(backend, token | {"state": state})
        written = targets[:, t] >= 0
        assert_same_bits([single, state[written]], [output[:, [t]], pool[targets[written, t]]])


def test_a_row_has_the_same_bits_alone(backend):
    x = arguments(3, 2)
    alone = step(backend, {name: y[1:2] for name, y in x.items()})
    assert_same_bits(alone, [result[1:2] for result in step(backend, x)])


@pytest.mark.more
def test_fused_gates_have_the_bits_of_gdn_gates(backend):
    x = arguments(2, 2, fused=True)
    logits = [x.pop(name) for name in ("g", "beta", "a_log", "dt_bias")]
    separate = x | backend.call(dragonrt.gdn_gates, *logits)._asdict()
    fused = x | dict(zip(("g", "beta", "a_log", "dt_bias"), logits, strict=True))
    assert_same_bits(step(backend, fused), step(backend, separate))


@pytest.mark.more
@pytest.mark.parametrize(
    "view", [views.transposed, views.every_second, views.from_element_one, views.reversed_last_axis]
)
def test_views_have_the_bits_of_copies(backend, view):
    x = arguments(2, 2, fused=True) | {"write_slots": np.array([[-1, 0], [1, 5]])}
    assert_same_bits(step(backend, x, view), step(backend, x))


@pytest.mark.parametrize("gate", [0, -20, -np.inf])
def test_extreme_gates_and_a_huge_state(anywhere, gate):
    x = arguments(1, 3)
    check(anywhere, x | {"g": np.full_like(x["g"], gate), "state": x["state"] * 1e30})


def test_cancellation_happens_in_float32(anywhere):
    x = {name: np.zeros_like(y) for name, y in arguments(1, 1).items()}
    x["state"][:, :, 0], x["state"][:, :, 1] = 4096, 2
    x["k"][..., :3], x["q"][..., 2], x["v"][...], x["beta"][...] = 1, 1, 4096, 0.5
    assert (step(anywhere, x | {"scale": 1.0})[0] == -1).all()


@pytest.mark.parametrize(("batch", "tokens"), [(0, 1), (2, 0)])
def test_nothing_to_do(anywhere, batch, tokens):
    assert check(anywhere, arguments(batch, tokens, pool=2))[0].shape == (batch, tokens, 2, 128)


MISTAKES = [
    ({"state": np.zeros((1, 2, 128, 128), FLOAT32)}, ValueError, "state: .* each of the 2 rows"),
    ({"state": np.zeros((2, 2, 128, 64), FLOAT32)}, ValueError, r"state: .*\[P,Hv,K,V\]"),
    ({"state": np.zeros((2, 2, 128, 128), np.int16)}, TypeError, "state: expected float32"),
    ({"slots": np.zeros(3, int)}, ValueError, r"slots: expected shape \[B\] = \[2\]"),
    ({"slots": np.zeros(2)}, TypeError, "slots: expected int32 or int64"),
    ({"slots": [0, 1]}, TypeError, "slots: expected a NumPy array or a CUDA array"),
    (
        {"write_slots": np.zeros((2, 2), int)},
        ValueError,
        r"write_slots: expected shape \[B\] = \[2\] or",
    ),
    ({"a_log": None}, ValueError, "a_log: expected an array, since dt_bias is given"),
    ({"gamma": None}, ValueError, "gamma: expected an array, since z is given"),
    ({"dt_bias": np.zeros(3, FLOAT32)}, ValueError, r"dt_bias: expected shape \[Hv\]"),
    ({"z": np.zeros((2, 1, 2, 128), FLOAT32)}, TypeError, "z: expected bfloat16"),
    ({"out": np.zeros((2, 2, 128), BFLOAT16)}, ValueError, "out: expected shape"),
    ({"gate": "tanh"}, ValueError, "gate: expected"),
    ({"scale": [1]}, TypeError, "scale: expected a number, got list"),
    ({"v": None}, TypeError, "v: expected a NumPy array or a CUDA array, got NoneType"),
    ({"eps": -1}, ValueError, "eps: expected a number of at least 0"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_bad_input_leaves_the_pool_alone(anywhere, mistake, kind, message):
    x = arguments(2, 1, fused=True) | mistake
    moved = {name: anywhere.array(y) if hasattr(y, "ndim") else y for name, y in x.items()}
    with pytest.raises(kind, match=message):
        dragonrt.gated_delta_rule_step(**moved)
    assert_same_bits([anywhere.numpy(moved["state"])], [x["state"]])


@pytest.mark.gpu
def test_the_far_end_of_a_pool_past_two_to_the_31_elements(gpu, cupy):
    needs_memory(cupy, 8)
    x = arguments(1, 1, state=BFLOAT16, heads=(16, 48))
    pool = cupy.zeros((4097, 48, 128, 128), BFLOAT16)
    pool[4096:] = gpu.array(x["state"])
    arrays = {name: gpu.array(y) for name, y in x.items()} | {"state": pool}
    output = dragonrt.gated_delta_rule_step(**arrays, slots=cupy.array([4096], "int32"))
    assert_same_bits(map(gpu.numpy, (output, pool[4096:])), step(gpu, x))
    assert not pool[:4096].view("uint16").any()


@pytest.mark.gpu
def test_many_rows(gpu):
    check(gpu, arguments(2050, 1, heads=(16, 48), sizes=(8, 8)))


def test_repeated_calls_follow_their_arrays_and_options(backend):
    for seed, scale in enumerate([1, 1, 2, 2]):
        x = inputs(BFLOAT16, 1, batch=2, seed=seed)
        arrays = list(map(backend.array, x))
        output = dragonrt.gated_delta_rule_step(*arrays, scale=scale)
        results = map(backend.numpy, (output, arrays[-1]))
        assert_close(results, expected(x, scale=scale), error_limit(BFLOAT16))
    dragonrt.gated_delta_rule_step(*arrays, out=output)
    with pytest.raises(ValueError, match="out: expected memory of its own, got that of v"):
        dragonrt.gated_delta_rule_step(*arrays, out=arrays[2])


@pytest.mark.parametrize(("dtype", "kept"), [(BFLOAT16, 1), (FLOAT32, np.exp(-0.0019))])
def test_only_a_bfloat16_pool_rounds_a_slow_decay_away(anywhere, dtype, kept):
    x = arguments(1, 1, state=dtype)
    x |= {"g": np.full_like(x["g"], -0.0019), "beta": np.zeros_like(x["beta"])}
    np.testing.assert_allclose(
        step(anywhere, x)[1].astype(float), kept * x["state"].astype(float), 1e-6
    )


def test_prefetches_for_later_blocks_stay_inside_the_pool(compiler, monkeypatch):
    """The executor refuses one outside it, as that for a padding row would be."""
    monkeypatch.setattr(step_kernel, "_LOOKAHEAD_BYTES", 2**16)
    backend, x = on_executor(Executor(compiler, sm_count=1)), arguments(5, 1, pool=5)
    check(backend, x | {"slots": np.array([4, 0, -1, 2, 5])})
