"""Each mistake gets an error that names the argument, before anything is modified."""

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32
from tests.comparisons import assert_same_bits
from tests.ops.gdn.cases import inputs


def zeros(*shape, dtype=FLOAT32):
    return np.zeros(shape, dtype)


DELTA_RULE_MISTAKES = [
    ({"q": [1.0]}, TypeError, "q: expected a NumPy array or a CUDA array, got list"),
    ({"q": zeros(5, 1, 128)}, ValueError, r"q: expected shape \[B,T,Hk,K\], got \[5, 1, 128\]"),
    ({"q": zeros(1, 5, 1, 128, dtype=int)}, TypeError, "q: expected float32.*got int64"),
    ({"k": zeros(1, 5, 1, 64)}, ValueError, r"k: .* = \[1, 5, 1, 128\], got \[1, 5, 1, 64\]"),
    ({"k": zeros(1, 5, 1, 128, dtype=FLOAT16)}, TypeError, "k: expected float32, got float16"),
    ({"v": zeros(1, 6, 2, 128)}, ValueError, "v: expected shape"),
    ({"v": zeros(1, 5, 2, 257)}, ValueError, "v: expected a head size from 1 to 256, got 257"),
    ({"q": zeros(1, 5, 3, 8), "k": zeros(1, 5, 3, 8)}, ValueError, "v: .*multiple of the 3 key"),
    ({"g": zeros(1, 5, 1)}, ValueError, "g: expected shape"),
    ({"beta": zeros(1, 5, 2, dtype=np.int32)}, TypeError, "beta: expected float32"),
    ({"initial_state": zeros(2, 128, 128)}, ValueError, r"initial_state: expected shape \[N,Hv,K"),
    ({"initial_state": zeros(1, 2, 128, 128, dtype=FLOAT16)}, TypeError, "initial_state: exp"),
    ({"out": zeros(1, 5, 2, 128, dtype=FLOAT16)}, TypeError, "out: expected float32"),
    ({"out": zeros(1, 4, 2, 128)}, ValueError, "out: expected shape"),
    ({"return_state": False}, ValueError, "state_out: expected None with return_state=False"),
    ({"cu_seqlens": [1, 5]}, ValueError, "cu_seqlens: expected to start at 0, got 1"),
    ({"cu_seqlens": [0, 4, 3]}, ValueError, "cu_seqlens: .*never fall, got 4, then 3"),
    ({"cu_seqlens": [0, 6]}, ValueError, "cu_seqlens: expected to end by T = 5, got 6"),
    ({"cu_seqlens": []}, ValueError, r"cu_seqlens: expected shape \[N\+1\]"),
    ({"cu_seqlens": zeros(2)}, TypeError, "cu_seqlens: expected int32 or int64, got float32"),
    ({"cu_seqlens": [0, 2, 5]}, ValueError, r"initial_state: .* = \[2, 2, 128, 128\]"),
    ({"scale": "big"}, TypeError, "scale: expected a number, got str"),
    ({"scale": np.nan}, ValueError, "scale: expected a finite number"),
    ({"scale": 2**1024}, ValueError, "scale: expected a finite number"),
    ({"g": np.ma.zeros((1, 5, 2))}, TypeError, "g: expected a NumPy array .*, got .*MaskedArray"),
    ({"head_map": "round"}, ValueError, "head_map: expected 'grouped' or 'cyclic', got 'round'"),
    ({"state_layout": "KV"}, ValueError, "state_layout: expected 'kv' or 'vk'"),
    ({"precision": ["fast"]}, ValueError, "precision: expected 'highest' or 'fast'"),
    ({"algorithm": "best"}, ValueError, "algorithm: expected 'auto', 'token_pipe'"),
]

GPU_MISTAKES = [
    ({"q": zeros(1, 5, 1, 128, dtype=float)}, TypeError, "q: .* or bfloat16, got float64"),
    ({"g": zeros(1, 5, 2, dtype=float)}, TypeError, "g: .* or bfloat16, got float64"),
    ({"stream": "default"}, TypeError, "stream: expected a CuPy stream"),
]

RECURRENCE_MISTAKES = [
    ({"state": zeros(2, 128, 128)}, ValueError, r"state: expected shape \[S,Hv,S\]"),
    ({"state": zeros(128, 2, 128, dtype=FLOAT16)}, TypeError, "state: expected float32"),
    ({"h": zeros(5, 384)}, ValueError, r"h: expected a width of \(2\*Hk \+ 2\) \* 128 .* got 384"),
    ({"h": zeros(5, 1024)}, ValueError, "multiple of the 3 key heads, got 2"),
    ({"g": zeros(4, 2)}, ValueError, r"g: expected shape \[T,Hv\] = \[5, 2\]"),
    ({"g": zeros(5, 2).view(np.matrix)}, TypeError, "g: expected a NumPy array .*, got .*matrix"),
    ({"z": zeros(5, 256)}, ValueError, "z: expected shape"),
    ({"z": zeros(5, 2, 128, dtype=FLOAT16)}, TypeError, "z: expected float32, got float16"),
    ({"gamma": zeros(64)}, ValueError, "gamma: expected shape"),
    ({"out16": zeros(5, 2, 128)}, TypeError, "out16: expected float16, got float32"),
    ({"eps": -1}, ValueError, "eps: expected a number of at least 0"),
    ({"eps": 1e39}, ValueError, "eps: expected a finite number within float32's range"),
    ({"gate": "relu"}, ValueError, "gate: expected 'sigmoid' or 'silu'"),
]


def assert_refused(backend, operation, good, changes, error, message):
    arrays = {name: backend.array(array) for name, array in good.items()}
    if "initial_state" in arrays:
        arrays["state_out"] = arrays["initial_state"]
    changes = {k: backend.array(v) if type(v) is np.ndarray else v for k, v in changes.items()}
    with pytest.raises(error, match=message):
        operation(**{**arrays, **changes})
    assert_same_bits([backend.numpy(arrays[name]) for name in good], good.values())


def good_call():
    arguments = inputs(FLOAT32, 5)._asdict()
    arguments["initial_state"] = arguments.pop("state")
    return arguments


@pytest.mark.parametrize(("changes", "error", "message"), DELTA_RULE_MISTAKES)
def test_delta_rule(anywhere, changes, error, message):
    assert_refused(anywhere, dragonrt.gated_delta_rule, good_call(), changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), GPU_MISTAKES)
def test_delta_rule_on_a_device(backend, changes, error, message):
    assert_refused(backend, dragonrt.gated_delta_rule, good_call(), changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), RECURRENCE_MISTAKES)
def test_recurrence(anywhere, changes, error, message):
    good = Generator(np, 0, 1, 2).recurrence(5)._asdict()
    assert_refused(anywhere, dragonrt.gdn_recurrence, good, changes, error, message)


def test_host_and_device_arrays_do_not_mix(backend):
    q, k, v, g, beta, _ = inputs(FLOAT32, 5)
    with pytest.raises(
        TypeError, match=r"g: expected an array on .*, as q is, got one on the host"
    ):
        dragonrt.gated_delta_rule(*map(backend.array, (q, k, v)), g, backend.array(beta))


def test_packed_sequences_need_one_batch_row(anywhere):
    with pytest.raises(ValueError, match="q: expected B = 1 with cu_seqlens, got B = 2"):
        anywhere.call(
            dragonrt.gated_delta_rule, *inputs(FLOAT32, 5, batch=2)[:5], cu_seqlens=[0, 5]
        )


def assert_sharing_refused(backend, operation, good, written, other):
    """Both arrays are moved to the start of one buffer."""
    buffer = backend.array(np.zeros(max(good[x].nbytes for x in (written, other)), np.uint8))
    shared = {
        name: buffer[: good[name].nbytes].view(good[name].dtype).reshape(good[name].shape)
        for name in (written, other)
    }
    arrays = {name: backend.array(array) for name, array in good.items()} | shared
    message = f"^{written}: expected memory of its own, got that of {other}$"
    with pytest.raises(ValueError, match=message):
        operation(**arrays)
    assert not backend.numpy(buffer).any()


@pytest.mark.parametrize(
    ("written", "other"),
    [
        *(("out", name) for name in ("q", "k", "g", "beta", "initial_state", "state_out")),
        *(("state_out", name) for name in ("q", "k", "v", "g", "beta")),
    ],
)
def test_delta_rule_writes_over_no_other_argument(anywhere, written, other):
    good = good_call()
    good |= {"out": good["v"], "state_out": good["initial_state"]}
    assert_sharing_refused(anywhere, dragonrt.gated_delta_rule, good, written, other)


def test_delta_rule_does_not_write_over_its_offsets(backend):
    good = good_call()
    good |= {"out": good["v"], "cu_seqlens": np.array([0, 5])}
    assert_sharing_refused(backend, dragonrt.gated_delta_rule, good, "out", "cu_seqlens")


@pytest.mark.parametrize(
    ("written", "other"),
    [
        *(("state", name) for name in ("h", "g", "beta", "z", "gamma")),
        ("out", "z"),
        ("out", "out16"),
        ("out16", "state"),
    ],
)
def test_recurrence_writes_over_no_other_argument(anywhere, written, other):
    good = Generator(np, 0, 1, 2).recurrence(5)._asdict()
    good |= {"out": good["z"], "out16": good["z"].astype(FLOAT16)}
    assert_sharing_refused(anywhere, dragonrt.gdn_recurrence, good, written, other)


def test_an_input_is_replaced_only_through_its_own_strides(anywhere):
    *arrays, state = map(anywhere.array, inputs(FLOAT32, 2, heads=(2, 2)))
    with pytest.raises(ValueError, match=r"^out: .* v, with other strides"):
        dragonrt.gated_delta_rule(*arrays, out=arrays[2].swapaxes(1, 2))
    with pytest.raises(ValueError, match=r"state_out: .* initial_state, with other strides"):
        dragonrt.gated_delta_rule(*arrays, initial_state=state, state_out=state.swapaxes(2, 3))


def test_an_empty_input_may_start_where_an_output_does():
    x = inputs(FLOAT32, 0)
    final = np.zeros_like(x.state)
    v = final[:, None][:, :0, :, 0]
    assert v.ctypes.data == final.ctypes.data
    dragonrt.gated_delta_rule(x.q, x.k, v, x.g, x.beta, initial_state=x.state, state_out=final)
    assert_same_bits([final], [x.state])


def test_a_read_only_output_is_refused_before_the_other_is_written():
    x = inputs(FLOAT32, 5)
    out, state = np.zeros_like(x.v), x.state.copy()
    state.flags.writeable = False
    with pytest.raises(ValueError, match=r"state_out: .* read-only"):
        dragonrt.gated_delta_rule(*x[:5], out=out, state_out=state)
    assert not out.any()


def test_host_offsets_are_refused_during_capture(executor, monkeypatch):
    monkeypatch.setattr(executor, "capturing", True)
    with pytest.raises(ValueError, match="cu_seqlens: expected a GPU array during graph capture"):
        dragonrt.gated_delta_rule(*map(executor.array, inputs(FLOAT32, 5)[:5]), cu_seqlens=[0, 5])


def test_tensor_cores_refuse_to_round_float32_unasked(backend):
    arguments = inputs(FLOAT32, 5, sizes=(128, 64))._asdict()
    arguments["initial_state"] = arguments.pop("state")
    message = "algorithm: 'chunk_mma' cannot serve this call: it"
    changes = {"algorithm": "chunk_mma"}
    assert_refused(backend, dragonrt.gated_delta_rule, arguments, changes, ValueError, message)
