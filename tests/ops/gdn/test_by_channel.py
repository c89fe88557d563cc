"""What is particular to a decay by channel. The other files' "kda" variants have the rest."""

import numpy as np
import pytest

from dragonrt.inputs import kda
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_layer import Geometry
from dragonrt.reference import gdn, gdn_backward
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn import backward_cases, test_layer, test_step
from tests.ops.gdn.cases import KDA, KDA_HIGHEST, Variant, assert_close, variants
from tests.ops.gdn.serving_cases import Kind, Server

TOKEN_LOOPS = [
    Variant(name, FLOAT32, by_channel=True) for name in ("token_pipe", "token_warp", "token_fast")
]
OTHERS = [KDA._replace(arch="80"), KDA._replace(dtype=FLOAT16), KDA_HIGHEST, *TOKEN_LOOPS]
LAYER = Geometry(2, 2, by_channel=True)


def with_gates(x, kind="mixed"):
    return x._replace(g=kda.gates(Generator(np, 1), x.g, kind))


def test_the_chunk_forms_equal_the_token_loops():
    x = with_gates(backward_cases.KDA.inputs(None, 50, heads=(1, 2), sizes=(20, 12)))
    forward = (gdn.gated_delta_rule(*x[:5], form=f) for f in (gdn.chunk_form, gdn.token_loop))
    backward = (x.expected(form=f) for f in (gdn_backward.chunk_form, gdn_backward.token_loop))
    assert_close(*forward, 1e-12)
    assert_close(*backward, 1e-12)


def test_equal_channels_are_a_decay_by_head():
    x = backward_cases.NATIVE.inputs(None, 40, sizes=(20, 12))
    repeated = x._replace(g=np.repeat(x.g[..., None], 20, axis=3))
    assert_close(*(gdn.gated_delta_rule(*y[:5]) for y in (repeated, x)), 1e-12)
    found = repeated.expected()
    assert_close(found._replace(g=found.g.sum(3)), x.expected(), 1e-12)


@pytest.mark.older_architectures
@variants(main=[KDA, TOKEN_LOOPS[0]], more=[*OTHERS[:3], *TOKEN_LOOPS[1:]])
@pytest.mark.parametrize("kind", kda.GATES[1:])
def test_any_gate(anywhere, variant, kind):
    x = variant.inputs(anywhere.size(200, 2048), heads=(1, 1))
    variant.check(anywhere, with_gates(x, kind))


@backward_cases.variants(
    main=[backward_cases.KDA],
    more=[backward_cases.KDA._replace(dtype=FLOAT16), *backward_cases.MORE[-3:]],
)
@pytest.mark.parametrize("kind", kda.GATES[1:])
def test_any_gate_backwards(anywhere, variant, kind):
    x = with_gates(variant.inputs(anywhere, anywhere.size(200, 2048)), kind)
    found, exact = variant.check(anywhere, x), backward_cases.expected(x)
    # A channel that forgets fast has a small gradient, which must not be another's rounding error.
    sizes = np.linalg.norm(exact.g, axis=1, keepdims=True)
    live = np.broadcast_to(sizes > 1e-25, x.g.shape)
    relative = [np.divide(y.g, sizes, where=live, out=np.zeros(x.g.shape)) for y in (found, exact)]
    assert_close(relative[:1], relative[1:], backward_cases.gradient_limits(variant.dtype)["g"])


@variants(main=[KDA], more=OTHERS[:3])
@pytest.mark.parametrize("cut", [1, 7, 16, 37, 64])
def test_later_tokens_change_no_bit(backend, variant, cut):
    x = with_gates(variant.inputs(100, heads=(1, 1)))
    before = variant.run(backend, x).output
    x.g[:, cut:] = np.where(x.g[:, cut:] < -1, 0, -300)
    for y in x.q, x.k, x.v:
        y[:, cut:] *= y.dtype.type(3)
    assert_same_bits([variant.run(backend, x).output[:, :cut]], [before[:, :cut]])


@variants(main=[KDA], more=[KDA._replace(arch="80"), TOKEN_LOOPS[2]])
@pytest.mark.parametrize("view", [views.transposed, more(views.from_element_one)])
def test_views_and_16_bit_gates(backend, variant, view):
    x = variant.inputs(40)
    x = x._replace(g=x.g.astype(BFLOAT16))
    viewed = x._make(view(backend, y) for y in x)
    out = views.every_second(backend, x.v)
    assert_same_bits(variant.run(backend, viewed, out=out), variant.check(backend, x))


@pytest.mark.more
@pytest.mark.parametrize("algorithm", ["token_pipe", "token_warp", "token_fast", "chunk_mma"])
@pytest.mark.parametrize("sizes", [(1, 1), (45, 70), (256, 256)], ids=str)
def test_other_head_sizes(backend, algorithm, sizes):
    variant = Variant(algorithm, FLOAT32, by_channel=True)
    variant.check(backend, with_gates(variant.inputs(37, sizes=sizes)), normalize_qk=True)


@pytest.mark.older_architectures
@pytest.mark.parametrize(
    ("changes", "geometry"),
    [
        ({}, {}),
        ({"state_layout": "vk"}, {"state": BFLOAT16, "fused": True}),
        more({}, {"state": BFLOAT16, "fused": True}),
        more({"head_map": "cyclic"}, {"dtype": FLOAT32, "sizes": (45, 70), "heads": (2, 4)}),
        more({}, {"dtype": FLOAT16, "sizes": (256, 8), "fused": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 35])
def test_the_step(anywhere, changes, geometry, tokens):
    x = test_step.arguments(3, tokens, by_channel=True, **geometry) | changes
    if "a_log" not in x:
        x["g"] = kda.gates(Generator(np, 1), x["g"], "mixed")
    test_step.check(anywhere, x | {"slots": np.array([2, -1, 0])})


@pytest.mark.older_architectures
@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize(
    ("dtype", "geometry"),
    [
        (BFLOAT16, LAYER),
        more(FLOAT32, Geometry(1, 2, 45, 70, 3, True)),
        more(BFLOAT16, Geometry(1, 1, 48, 32, 4, True)),
        more(FLOAT16, Geometry(1, 1, 200, 32, 4, True)),
    ],
    ids=str,
)
def test_the_layer(anywhere, dtype, geometry, lower_bound):
    x = test_layer.inputs(1, 90, dtype, geometry, sequences=3)
    # From no decay to resets.
    x.dt_bias[:, :4], x.a[0, 20, :, 5], x.a[0, 40, :, 6] = (-30, -8, 30, 300), 1e4, 6e4
    x.x[:, 80:] = x.a[:, 80:] = x.b[:, 80:] = np.nan
    test_layer.check(anywhere, x, gate="sigmoid", lower_bound=lower_bound, cu_seqlens=[0, 2, 9, 80])


def test_a_layers_sequences_have_the_bits_that_they_have_alone(backend):
    x = test_layer.inputs(1, 100, geometry=LAYER, sequences=2)
    packed = test_layer.run(backend, "forward", x, cu_seqlens=[0, 23, 100])
    alone = test_layer.run(backend, "forward", test_layer.part(x, np.s_[:], np.s_[23:], np.s_[1:]))
    assert_same_bits([packed.output[:, 23:], packed.state[1:]], [alone.output, alone.state])


@pytest.mark.parametrize(
    "shape", [(1, 5, 2, 1), (1, 5, 1, 128), (1, 5, 256), (1, 5, 2, 128, 1)], ids=str
)
def test_a_g_of_another_shape_is_refused(anywhere, shape):
    x = KDA.inputs(5)._replace(g=np.zeros(shape, FLOAT32))
    message = r"g: expected shape \[B,T,Hv\] = \[1, 5, 2\] or \[B,T,Hv,K\] = \[1, 5, 2, 128\], got"
    with pytest.raises(ValueError, match=message):
        KDA.run(anywhere, x)
    with pytest.raises(ValueError, match=message):
        test_step.step(anywhere, x._asdict())


def test_chunk_fma_says_that_it_does_not_serve_it(anywhere):
    with pytest.raises(ValueError, match="'chunk_fma' takes a decay for each head, but g has one"):
        KDA._replace(algorithm="chunk_fma").run(anywhere, KDA.inputs(5))


def test_the_two_kinds_of_gate_do_not_mix(anywhere):
    by_channel, by_head = (test_layer.inputs(1, 5, geometry=x) for x in (LAYER, Geometry(2, 2)))
    for x, other, kind in (by_channel, by_head, "channel"), (by_head, by_channel, "head"):
        with pytest.raises(ValueError, match=f"dt_bias: .* since a has a gate for each {kind}"):
            test_layer.run(anywhere, "forward", x._replace(dt_bias=other.dt_bias))
    x = test_step.arguments(1, 1, fused=True, by_channel=True)
    with pytest.raises(ValueError, match=r"dt_bias: expected shape \[Hv,K\] = \[2, 128\], since g"):
        test_step.step(anywhere, x | {"dt_bias": x["a_log"]})
    ours, theirs = (Server(anywhere, Kind("log", geometry=x)) for x in (LAYER, Geometry(2, 2)))
    ours.pool = theirs.pool
    with pytest.raises(ValueError, match="pool: expected one made for a decay by channel"):
        ours.step([0])
