"""How Hopper's clusters share the work changes no bit."""

import numpy as np
import pytest

import dragonrt
from dragonrt.ops.gdn import catalog
from dragonrt.ops.gdn.backward.sm90 import concurrent_share
from dragonrt.ops.gdn.cuts import WHOLE, Share, share_card
from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16
from tests.backends import on_executor
from tests.comparisons import assert_same_bits, more
from tests.executor import Executor
from tests.ops.gdn import cases
from tests.ops.gdn.backward_cases import NATIVE
from tests.views import every_second, transposed


def card(compiler, sm_count):
    executor = Executor(compiler, sm_count=sm_count)
    if not executor.arch.features["wgmma"]:
        pytest.skip("needs the kernels for compute_90")
    return on_executor(executor)


def test_forward_on_one_cluster_and_on_several(compiler):
    x = cases.inputs(cases.MMA.dtype, 200, sequences=3)
    results = [
        cases.MMA.check(card(compiler, n), x, cu_seqlens=np.array([0, 5, 5, 200])) for n in (2, 8)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize("view", [transposed, every_second])
@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_one_cluster_hands_over_states_of_any_strides(compiler, view, layout):
    """Empty sequences come first, between and last, and pass their states through."""
    backend, x = card(compiler, 2), cases.inputs(cases.MMA.dtype, 140, sequences=5, heads=(1, 1))
    options = {"cu_seqlens": np.array([0, 0, 70, 70, 140, 140]), "state_layout": layout}
    dense = cases.MMA.check(backend, x, **options)
    assert_same_bits([dense.state[::2]], [x.state[::2]])
    arrays, strided = list(map(backend.array, x[:5])), view(backend, x.state)
    for first, last in ((strided, None), (backend.array(x.state), strided)):
        result = dragonrt.gated_delta_rule(*arrays, initial_state=first, state_out=last, **options)
        assert_same_bits(map(backend.numpy, result), dense)


@pytest.mark.parametrize(("dtype", "normalize"), [(BFLOAT16, False), more(FLOAT16, True)])
def test_forward_with_producer_blocks_and_without(compiler, dtype, normalize):
    x, variant = cases.inputs(dtype, 900, sequences=4), cases.Variant("chunk_mma", dtype)
    options = {"cu_seqlens": np.array([0, 5, 5, 700, 890]), "normalize_qk": normalize}
    helped = variant.check(card(compiler, 132), x, **options)
    heads = 4 * x.v.shape[2]
    assert share_card(Target(Arch(90), 132), heads, 900) == [Share(True, range(heads))]
    assert_same_bits(helped, variant.run(card(compiler, 2), x, **options))


@pytest.mark.parametrize(
    ("sm_count", "fours", "launches"),
    [
        (8, 0, [(False, 2, 2)]),
        (132, 32, [(True, 2, 3)]),
        (12, 3, [(True, 2, 1), (False, 2, 1)]),
        (16, 3, [(True, 2, 1), (False, 2, 2)]),
        (10, 1, [(True, 1, 1), (False, 1, 3)]),
    ],
)
@pytest.mark.parametrize(("dtype", "normalize"), [(BFLOAT16, False), more(FLOAT16, True)])
def test_forward_with_lead_ins_and_without(
    compiler, monkeypatch, sm_count, fours, launches, dtype, normalize
):
    """A launch is whether it has producer blocks, its heads, and the pieces of each."""
    x, variant = (
        cases.inputs(dtype, 1100, sequences=2, heads=(1, 1)),
        cases.Variant("chunk_mma", dtype),
    )
    options = {"cu_seqlens": np.array([0, 70, 1090]), "normalize_qk": normalize}
    monkeypatch.setattr(Executor, "clusters_of_four", lambda _: fours)
    shares = share_card(card(compiler, sm_count).device.target, 2, 1100)
    assert [(s.has_producer_blocks, len(s.heads), len(s.cuts) - 1) for s in shares] == launches
    x = x._replace(g=x.g / 100)
    led_in = variant.check(card(compiler, sm_count), x, **options)
    monkeypatch.undo()
    assert_same_bits(led_in, variant.run(card(compiler, 2), x, **options))


@pytest.mark.parametrize(("sm_count", "fours"), [(132, 30), (132, 32), (114, 24), (16, 0), (2, 0)])
def test_the_shares_cover_each_head_once_and_fit_the_card_together(sm_count, fours):
    for heads in range(1, 70):
        shares = share_card(Target(Arch(90), sm_count, lambda: fours), heads, 8192)
        taken = [(h, i) for s in shares for h in s.heads for i in range(s.cuts[0], s.cuts[-1])]
        assert sorted(taken) == [(h, i) for h in range(heads) for i in range(64)]
        if shares != [Share(False, range(heads))]:  # which takes its jobs in turn
            clusters = [(s.has_producer_blocks, len(s.heads) * (len(s.cuts) - 1)) for s in shares]
            assert sum(count for is_four, count in clusters if is_four) <= fours
            assert sum((2 + 2 * is_four) * count for is_four, count in clusters) <= sm_count


@pytest.mark.parametrize("replaces_v", [False, True])
def test_no_lead_in_reads_what_another_piece_has_replaced(compiler, replaces_v):
    backend, x = card(compiler, 132), cases.inputs(BFLOAT16, 1030, heads=(1, 1))
    x = x._replace(g=x.g / 100)
    q, k, v, g, beta, state = map(backend.array, x)
    result = dragonrt.gated_delta_rule(
        q, k, v, g, beta, initial_state=state, state_out=state, out=v if replaces_v else None
    )
    assert_same_bits(map(backend.numpy, result), cases.MMA.run(backend, x))


@pytest.mark.parametrize(("sm_count", "beside"), [(6, (1, WHOLE * 3 // 5)), (8, (2, WHOLE))])
@pytest.mark.parametrize("variant", [NATIVE, more(NATIVE._replace(dtype=FLOAT16))], ids=str)
def test_backward_with_its_passes_side_by_side(compiler, variant, sm_count, beside):
    tokens, offsets = 1030, np.array([0, 70, 530])
    assert concurrent_share(sm_count, 2, tokens // 2) == beside
    in_turn = card(compiler, 2)
    x = variant.inputs(in_turn, tokens, sequences=2)
    x = x._replace(g=x.g / 30)
    gradients = variant.check(card(compiler, sm_count), x, cu_seqlens=offsets)
    assert_same_bits(gradients, variant.run(in_turn, x, cu_seqlens=offsets))


@pytest.mark.parametrize("split", [False, True])
def test_only_a_launch_with_another_beside_it_waits_for_an_idle_card(split):
    target, x = Target(Arch(90), 132), catalog.Example(BFLOAT16, heads=2, tokens=4096)
    script = (
        catalog.forward_script(target, x, split_sequence=True)
        if split
        else catalog.backward_script(target, x)
    )
    early = [launch.pdl and launch.config.pdl for launch in script.launches()]
    assert early == [False] + [True] * (2 + split)


@pytest.mark.parametrize(("jobs", "tokens"), [(66, 8192), (64, 1024), (48, 512), (0, 8192)])
def test_a_full_card_or_a_short_sequence_takes_the_passes_in_turn(jobs, tokens):
    assert concurrent_share(132, jobs, tokens) == (0, 0)
