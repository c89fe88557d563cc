"""`gated_delta_rule_backward`: its keywords, types, sizes and views, and what it refuses."""

import numpy as np
import pytest

import dragonrt
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.backward_cases import (
    HIGHEST,
    KDA,
    KDA_HIGHEST,
    KDA_OLD_CARD,
    MMA_SYNC,
    NATIVE,
    OLD_CARD,
    Variant,
    expected,
    tokens_of,
    variants,
)
from tests.ops.gdn.test_bad_input import DELTA_RULE_MISTAKES, GPU_MISTAKES, zeros


def lengthened(x):
    """With rows of q and k whose norms lie between 0.1 and 10."""
    factors = 10 ** np.random.default_rng(1).uniform(-1, 1, (2, *x.q.shape[:3], 1))
    return x._replace(
        q=(x.q * factors[0]).astype(x.q.dtype), k=(x.k * factors[1]).astype(x.k.dtype)
    )


@variants()
@pytest.mark.parametrize("normalize_qk", [False, True])
@pytest.mark.parametrize(
    ("heads", "head_map"), [((2, 2), "grouped"), ((2, 4), "cyclic"), ((2, 6), "grouped")], ids=str
)
def test_heads_and_norms(anywhere, variant, heads, head_map, normalize_qk):
    x = variant.inputs(anywhere, anywhere.size(70, 300), heads=heads)
    x = x._replace(g=x.g / 10)  # so that the states matter to every token
    x = lengthened(x) if normalize_qk else x
    variant.check(anywhere, x, head_map=head_map, normalize_qk=normalize_qk)


@variants(more=[])
def test_more_value_heads_a_key_head_than_warps(backend, variant):
    variant.check(backend, variant.inputs(backend, 9, heads=(1, 17)))


@variants()
@pytest.mark.parametrize("tokens", [0, 1, 63, 64, 65, 127, 128, 129, 256, 289])
def test_lengths(anywhere, variant, tokens):
    x = variant.inputs(anywhere, tokens)
    variant.check(anywhere, x._replace(g=x.g / 10))


@variants()
def test_a_batch_with_transposed_states_and_a_scale(anywhere, variant):
    x = variant.inputs(anywhere, 70, batch=2)
    x = x._replace(**{name: getattr(x, name).swapaxes(2, 3) for name in x._fields[6:]})
    variant.check(anywhere, x, state_layout="vk", scale=-0.3)


@variants(more=[])
def test_a_scale_of_zero_leaves_the_states_gradient(anywhere, variant):
    variant.check(anywhere, variant.inputs(anywhere, 20), scale=0)


@variants()
@pytest.mark.parametrize("absent", ["initial_state", "grad_state", "initial_state grad_state"])
def test_absent_states(anywhere, variant, absent):
    variant.check(anywhere, variant.inputs(anywhere, 70)._replace(**dict.fromkeys(absent.split())))


@variants(more=[])
def test_empty_batch(anywhere, variant):
    x = variant.inputs(anywhere, 5, batch=0)
    assert [a.shape for a in variant.run(anywhere, x)] == [a.shape for a in (*x[:5], x[6])]


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        (MMA_SYNC, (45, 70)),
        more(MMA_SYNC, (1, 1)),
        more(MMA_SYNC, (8, 256)),
        more(MMA_SYNC, (128, 128)),
        more(NATIVE, (64, 64)),
        more(NATIVE, (200, 36)),
        more(NATIVE, (256, 256)),
        more(HIGHEST, (131, 3)),
        more(HIGHEST, (256, 256)),
        more(OLD_CARD, (256, 130)),
        (KDA, (45, 70)),
        more(KDA, (1, 1)),
        more(KDA, (256, 256)),
        more(KDA._replace(dtype=FLOAT16), (200, 36)),
        more(KDA_HIGHEST, (131, 3)),
        more(KDA_OLD_CARD, (256, 130)),
        more(OLD_CARD._replace(dtype=BFLOAT16), (3, 18)),
    ],
    ids=str,
)
def test_head_sizes(backend, variant, sizes):
    x = variant.inputs(backend, 70, heads=(1, backend.size(1, 2)), sizes=sizes)
    variant.check(backend, x)
    if sizes[0] > 1:  # else nothing is left of dq and dk
        variant.check(backend, lengthened(x), normalize_qk=True)


@pytest.mark.more
@variants(main=[NATIVE, Variant(FLOAT16), MMA_SYNC, KDA], more=[])
def test_gates_of_other_types(anywhere, variant):
    x = variant.inputs(anywhere, 70)
    variant.check(anywhere, x._replace(beta=x.beta.astype(variant.dtype)))
    variant.check(anywhere, x._replace(g=x.g.astype(variant.dtype)))


@pytest.mark.more
def test_the_algorithms_without_tensor_cores_are_one_and_exact(backend):
    x = OLD_CARD.inputs(backend, 70)
    first = OLD_CARD._replace(algorithm="chunk_fma").check(backend, x, slack=0.02)
    for name in "token_pipe", "token_warp", "token_fast":
        assert_same_bits(OLD_CARD._replace(algorithm=name).run(backend, x), first)


@variants(main=[NATIVE, HIGHEST], more=[])
def test_chunk_mma_is_the_automatic_choice(backend, variant):
    if not backend.arch.features["mma"]:
        pytest.skip("needs compute_80")
    x = variant.inputs(backend, 20)
    forced = variant._replace(algorithm="chunk_mma")
    assert_same_bits(forced.run(backend, x), variant.run(backend, x))


@variants()
@pytest.mark.parametrize(
    "view",
    [
        views.transposed,
        views.padded_rows,
        more(views.every_second),
        more(views.from_element_one),
        more(views.reversed_second_axis),
        more(views.middle_axes_swapped),
    ],
)
def test_views_give_the_bits_of_dense_arrays(backend, variant, view):
    x = variant.inputs(backend, 20, heads=(1, 2))
    viewed = x._make(view(backend, array) for array in x)
    assert_same_bits(variant.run(backend, viewed), variant.run(backend, x))
    assert_same_bits(map(backend.numpy, viewed), x)


@variants(more=[])
def test_the_broadcast_gradient_of_a_sum(backend, variant):
    x = variant.inputs(backend, 20)
    one, shape = backend.array(np.ones(1, variant.dtype)), x.v.shape
    ones = one[0:1].reshape(1, 1, 1, 1)
    if backend.is_gpu:
        ones = pytest.importorskip("cupy").broadcast_to(ones, shape)
    else:
        ones = np.broadcast_to(ones, shape, subok=True)
    gradients = variant.run(backend, x._replace(grad_output=ones))
    variant.assert_close(gradients, expected(x._replace(grad_output=np.ones_like(x.v))))


@variants()
def test_a_sequence_has_the_same_bits_alone_in_a_batch_and_packed(backend, variant):
    x = variant.inputs(backend, 70, batch=2)
    batched = variant.run(backend, x)
    alone = variant.run(backend, x._make(a[1:] for a in x))
    packed = x._make((*(a.reshape(1, 140, *a.shape[2:]) for a in x[:6]), *x[6:]))
    packed = variant.run(backend, packed, cu_seqlens=[0, 70, 140])
    assert_same_bits([a[1:] for a in batched], alone)
    assert_same_bits(tokens_of(packed, slice(70, None), slice(1, None)), alone)


@variants(main=[NATIVE, HIGHEST, KDA], more=[])
def test_new_lengths_batches_and_head_counts_compile_nothing(backend, variant, monkeypatch):
    variant.run(backend, variant.inputs(backend, backend.size(64, 1024)))
    monkeypatch.setattr(backend.device, "load", lambda _: pytest.fail("compiled again"))
    variant.run(backend, variant.inputs(backend, backend.size(65, 1025), heads=(2, 2)), scale=0.5)
    variant.run(backend, variant.inputs(backend, backend.size(1, 512), batch=2))


def shared_with_the_forward(mistakes):
    return [x for x in mistakes if x[0].keys().isdisjoint(("out", "return_state", "algorithm"))]


MISTAKES = [
    *shared_with_the_forward(DELTA_RULE_MISTAKES),
    ({"algorithm": "best"}, ValueError, "algorithm: expected 'auto', 'token_pipe'"),
    ({"grad_output": None}, TypeError, "grad_output: expected a NumPy array or a CUDA array"),
    ({"grad_output": zeros(1, 4, 2, 128)}, ValueError, r"grad_output: expected shape \[B,T,Hv,V\]"),
    ({"grad_output": zeros(1, 5, 2, 128, dtype=FLOAT16)}, TypeError, "grad_output: expected fl"),
    ({"grad_state": zeros(1, 2, 128, 64)}, ValueError, r"grad_state: expected shape \[N,Hv,K,V\]"),
    ({"grad_state": zeros(1, 2, 128, 128, dtype=FLOAT16)}, TypeError, "grad_state: expected fl"),
]


def assert_refused(backend, changes, error, message):
    good = Variant(FLOAT32).inputs(backend, 5, heads=(1, 2))._asdict()
    with pytest.raises(error, match=message):
        backend.call(dragonrt.gated_delta_rule_backward, **good | changes)


@pytest.mark.parametrize(("changes", "error", "message"), MISTAKES)
def test_bad_input(anywhere, changes, error, message):
    assert_refused(anywhere, changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), shared_with_the_forward(GPU_MISTAKES[:2]))
def test_bad_input_on_a_device(backend, changes, error, message):
    assert_refused(backend, changes, error, message)


@variants(main=[OLD_CARD], more=[])
def test_old_cards_have_no_chunk_mma(backend, variant):
    assert_refused(backend, {"algorithm": "chunk_mma"}, ValueError, "it needs compute_80, and the")


def test_host_and_device_arrays_do_not_mix(backend):
    x = HIGHEST.inputs(backend, 5)
    with pytest.raises(TypeError, match=r"grad_state: expected an array on .* got one on the host"):
        x._make((*map(backend.array, x[:-1]), x.grad_state)).call()


@pytest.mark.more
def test_fast_gives_the_bits_of_highest(backend):
    x = HIGHEST.inputs(backend, 70)
    assert_same_bits(HIGHEST._replace(precision="fast").run(backend, x), HIGHEST.run(backend, x))
