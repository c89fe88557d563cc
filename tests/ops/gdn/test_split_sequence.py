"""`split_sequence=True` on Hopper: pieces of one sequence on several clusters."""

import numpy as np
import pytest

import dragonrt
from dragonrt.ops.gdn import choose, cuts
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.backends import on_executor
from tests.comparisons import assert_same_bits, more
from tests.executor import Executor
from tests.ops.gdn import backward_cases
from tests.ops.gdn.cases import KDA, MMA, Variant, assert_close, expected, inputs, unit_rows


@pytest.fixture(scope="module")
def wide_executor(compiler):
    return Executor(compiler, sm_count=18)


@pytest.fixture(params=["executor", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    """Wherever three sequences of one head are split, however short."""
    monkeypatch.setattr(cuts, "_EXTRA_LAUNCHES_TIME", -5)
    on_gpu = request.param == "gpu"
    found = request.getfixturevalue("gpu" if on_gpu else "wide_executor")
    backend = found if on_gpu else on_executor(found)
    if not backend.arch.features["wgmma"]:
        pytest.skip("only the kernels for compute_90 split sequences")
    return backend


def pieces(card, heads, tokens):
    return cuts.best_cut(card.device.sm_count, heads, tokens).pieces


def slow_to_forget(dtype, tokens, **shape):
    """The first state still matters after the last piece."""
    x = inputs(dtype, tokens, heads=(1, 1), **shape)
    return x._replace(g=x.g / tokens, beta=x.beta * (100 / tokens), state=10 * x.state)


@pytest.mark.parametrize(
    ("dtype", "options"), [(BFLOAT16, {}), more(FLOAT16, {"normalize_qk": True})]
)
def test_no_history_is_dropped(card, dtype, options):
    tokens = card.size(600, 5000)
    assert pieces(card, 1, tokens) > 2
    x = slow_to_forget(dtype, tokens)
    Variant("chunk_mma", dtype).check(card, x, split_sequence=True, **options)


@pytest.mark.parametrize("offsets", [None, [0, 70, 70, 630]], ids=["one", "packed"])
def test_a_decay_by_channel(card, offsets):
    x = KDA.inputs(card.size(700, 5000), heads=(1, 1), sequences=offsets and 3)
    x = x._replace(g=x.g / 700, beta=x.beta / 7, state=10 * x.state)
    found = KDA.check(card, x, split_sequence=True, cu_seqlens=offsets)
    assert (found.state != KDA.run(card, x, cu_seqlens=offsets).state).any()


@pytest.mark.parametrize(
    ("variant", "cut", "options"),
    [
        (backward_cases.NATIVE, (4, 1), {}),
        (backward_cases.KDA, (4, 2), {"cu_seqlens": [0, 70, 630]}),
        more(backward_cases.NATIVE, (3, 2), {"cu_seqlens": [0, 0, 640], "state_layout": "vk"}),
        more(backward_cases.Variant(FLOAT16), (4, 2), {"normalize_qk": True}),
        more(backward_cases.KDA, (5, 1), {"normalize_qk": True}),
    ],
    ids=str,
)
def test_backward(card, monkeypatch, variant, cut, options):
    monkeypatch.setattr(
        choose, "best_backward_cut", lambda *_: cuts.BackwardCut(*cut, cuts.WHOLE // (cut[0] + 1))
    )
    tokens = 640 if "cu_seqlens" in options else card.size(700, 5000)
    x = variant.inputs(card, tokens, sequences=2 if "cu_seqlens" in options else None)
    x = x._replace(g=x.g / tokens, beta=x.beta * (100 / tokens), initial_state=10 * x.initial_state)
    found = variant.check(card, x, split_sequence=True, **options)
    assert (found.initial_state != variant.run(card, x, **options).initial_state).any()


@pytest.mark.more
def test_backward_without_states(card):
    x = backward_cases.NATIVE.inputs(card, card.size(700, 5000))
    x = x._replace(g=x.g / 700, initial_state=None, grad_state=None)
    assert cuts.best_backward_cut(card.device.sm_count, 1, x.g.shape[1])
    backward_cases.NATIVE.check(card, x, split_sequence=True)


@pytest.mark.parametrize("heads", range(1, 17))
def test_a_backward_cut_leaves_clusters_for_each_launch(heads):
    pieces, prefix, _ = cuts.best_backward_cut(132, heads, 10**6)
    assert 0 < prefix < pieces < 66 / heads


@pytest.mark.more
def test_a_state_past_the_range_of_float16(card):
    x = slow_to_forget(FLOAT16, card.size(600, 5000))
    x.state[0, 0, 3, 5] = 1e6
    Variant("chunk_mma", FLOAT16).check(card, x, split_sequence=True, normalize_qk=True)


def test_packed_sequences_with_empty_pieces(card):
    x = slow_to_forget(BFLOAT16, 640, sequences=3)
    assert pieces(card, 3, 640) > 1
    result = MMA.check(card, x, split_sequence=True, cu_seqlens=np.array([0, 70, 70, 630]))
    assert_same_bits([result.state[1]], [x.state[1]])


def test_in_place_in_a_batch_with_swapped_states(card):
    x = slow_to_forget(BFLOAT16, 577, batch=2)
    q, k, v, g, beta, state = map(card.array, x)
    options = {"split_sequence": True, "state_layout": "vk"}
    dragonrt.gated_delta_rule(
        q, k, v, g, beta, initial_state=state, out=v, state_out=state, **options
    )
    assert_close(map(card.numpy, (v, state)), expected(x, state_layout="vk"), MMA.limit)


@pytest.mark.parametrize("kind", ["resets", "correlated keys", "one key"])
def test_hard_inputs(card, kind):
    x = inputs(BFLOAT16, card.size(600, 2048), heads=(1, 1))
    x, limit = x._replace(g=np.zeros_like(x.g)), MMA.limit
    if kind == "resets":  # at the ends of chunks, and so of pieces
        x.g[...], x.g[:, 63::192], x.g[:, 256::192], x.g[:, 300] = -0.01, -np.inf, -1e8, -20
    elif kind == "correlated keys":
        q, k = unit_rows(np.random.default_rng(3).random((2, *x.k.shape)), BFLOAT16)
        x, limit = x._replace(q=q, k=k), 4 * limit
    else:
        k = np.repeat(x.k[:, :1], x.k.shape[1], axis=1)
        x, limit = x._replace(q=k, k=k, beta=0.9 + 0.1 * x.beta), 0.3
    MMA.check(card, x, limit, split_sequence=True)


def test_nan_stays_in_its_own_sequence(card):
    x = slow_to_forget(BFLOAT16, 640, sequences=3)
    options = {"split_sequence": True, "cu_seqlens": [0, 300, 370, 640]}
    clean = MMA.run(card, x, **options)
    x.state[1] = np.nan
    for array in x[:5]:
        array[:, 300:370] = np.nan
    (output, state), others = MMA.run(card, x, **options), np.r_[0:300, 370:640]
    assert_same_bits([output[:, others], state[::2]], [clean.output[:, others], clean.state[::2]])


def test_bad_offsets_on_the_device_stay_in_bounds(card):
    x = slow_to_forget(BFLOAT16, 640, sequences=3)
    offsets = np.array([-9, 200, 2**40, 20])
    assert np.isfinite(MMA.run(card, x, split_sequence=True, cu_seqlens=offsets).state).all()


def test_without_states(card):
    x = slow_to_forget(BFLOAT16, 577)
    output, state = MMA.run(card, x, split_sequence=True, initial_state=None, return_state=False)
    assert state is None
    assert_close([output], expected(x, initial_state=None)[:1], MMA.limit)


@pytest.mark.parametrize(
    ("heads", "tokens"), [(48, 32768), (34, 10**7), (32, 16384), (16, 4096), (8, 1536), (0, 32768)]
)
def test_many_heads_or_few_tokens_stay_whole(heads, tokens):
    assert cuts.best_cut(132, heads, tokens) is None
    assert cuts.best_backward_cut(132, heads, tokens) is None


@pytest.mark.parametrize("heads", [1, 8, 16])
def test_long_sequences_fill_the_card(heads):
    assert cuts.best_cut(132, heads, 10**7).pieces == 66 // heads


@pytest.mark.parametrize("precision", ["highest", more("fast")])
def test_float32_is_split_only_where_it_may_be_rounded(card, precision):
    x, variant = slow_to_forget(FLOAT32, 640), Variant("auto", FLOAT32, precision)
    allowed = variant.check(card, x, split_sequence=True).output
    assert (allowed == variant.run(card, x).output).all() == (precision == "highest")
