"""Properties over the strides, offsets and sizes that hypothesis draws."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dragonrt
from dragonrt.ops.gdn import delta_rule
from dragonrt.ops.gdn.backward import arguments as backward
from dragonrt.ops.gdn.backward.gradients import DELTA_RULE_BACKWARD
from dragonrt.ops.gdn.layer import problem as layer_problem
from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from dragonrt.runtime.layout import dense
from tests.comparisons import assert_same_bits
from tests.ops.gdn import backward_cases, cases
from tests.strategies import near, views

FEW = settings(max_examples=8)
TOKEN_FAST = cases.MAIN[2]
_OFFSETS = st.lists(st.integers(-5, 160) | near(64, 128), min_size=1, max_size=6)


@FEW
@cases.variants(main=[TOKEN_FAST, cases.MMA], more=[cases.MMA_SYNC, cases.HIGHEST])
@given(drawn=st.tuples(*map(views, (4, 4, 4, 3, 3, 4))))
def test_any_views_have_the_bits_of_copies(backend, variant, drawn):
    x = cases.inputs(variant.dtype, 20, batch=2)
    *arrays, state = (view(backend, array) for view, array in zip(drawn, x, strict=True))
    output, _ = dragonrt.gated_delta_rule(
        *arrays, initial_state=state, state_out=state, **variant.options(backend)
    )
    assert_same_bits(map(backend.numpy, (output, state)), variant.run(backend, x))


@FEW
@cases.variants(main=[TOKEN_FAST, cases.MMA, cases.MMA_SYNC], more=[cases.HIGHEST])
@given(offsets=_OFFSETS)
def test_any_offsets_on_the_device(backend, variant, offsets):
    x = cases.inputs(variant.dtype, 150, sequences=len(offsets) - 1, heads=(1, 1))
    result = variant.run(backend, x, cu_seqlens=np.array(offsets))
    exact = cases.expected(x, cu_seqlens=cases.tidied(offsets, 150))
    cases.assert_close(result, exact, variant.limit)


@FEW
@backward_cases.variants(main=[backward_cases.NATIVE], more=[backward_cases.MMA_SYNC])
@given(offsets=_OFFSETS)
def test_any_offsets_on_the_device_backward(backend, variant, offsets):
    x = variant.inputs(backend, 150, sequences=len(offsets) - 1)
    exact = backward_cases.expected(x, cu_seqlens=cases.tidied(offsets, 150))
    variant.assert_close(variant.run(backend, x, cu_seqlens=np.array(offsets)), exact)


@FEW
@given(count=near(32, 256, 600), seed=st.integers(0, 99))
def test_the_running_maximum_of_many_offsets(backend, count, seed):
    offsets = np.arange(count + 1) // 8 + np.random.default_rng(seed).integers(-20, 3, count + 1)
    x = cases.inputs(FLOAT32, 90, sequences=count, heads=(1, 1), sizes=(4, 4))
    result = TOKEN_FAST.run(backend, x, cu_seqlens=offsets)
    exact = cases.expected(x, cu_seqlens=cases.tidied(offsets, 90))
    cases.assert_close(result, exact, TOKEN_FAST.limit)


@FEW
@cases.variants(main=[cases.MMA, cases.MMA_SYNC], more=[TOKEN_FAST, cases.HIGHEST])
@given(tokens=near(1, 16, 32, 64, 128, 256), batch=st.integers(0, 2), group=st.integers(1, 3))
def test_lengths_around_every_chunk(backend, variant, tokens, batch, group):
    variant.check(backend, cases.inputs(variant.dtype, tokens, batch=batch, heads=(1, group)))


@pytest.mark.more
@settings(max_examples=6)
@given(sizes=st.tuples(near(8, 32, 128), near(32, 64, 128)))
def test_head_sizes_around_every_change_of_design(backend, sizes):
    cases.Variant("auto", BFLOAT16).check(backend, cases.inputs(BFLOAT16, 40, sizes=sizes))


def kernels_of(target, dtype, size, sequences, heads, tokens, packed):
    rows = (1, sequences * tokens, heads) if packed else (sequences, tokens, heads)
    arrays = {name: dense(name, (*rows, size), dtype) for name in "qkv"}
    arrays |= {name: dense(name, rows, FLOAT32) for name in ("g", "beta")}
    arrays |= {"cu_seqlens": dense("cu_seqlens", (sequences + 1,), INT32)} if packed else {}
    channels = 3 * heads * size
    layer = {"x": (*rows[:2], channels), "a": rows, "b": rows, "conv_weight": (channels, 4)}
    layer |= {"a_log": (heads,), "dt_bias": (heads,), "gamma": (size,)}
    layer |= {"history": (sequences, channels, 3)}
    layer = {name: dense(name, shape, dtype) for name, shape in layer.items()}
    layer |= {"z": arrays["v"], "grad_output": arrays["v"], "cu_seqlens": arrays.get("cu_seqlens")}
    scripts = (
        *(
            x.script(target, layer_problem.Options(heads), **layer)
            for x in (LAYER_FORWARD, LAYER_BACKWARD)
        ),
        delta_rule.DELTA_RULE.script(target, delta_rule.Options(), **arrays),
        DELTA_RULE_BACKWARD.script(target, backward.Options(), grad_output=arrays["v"], **arrays),
    )
    return [set(script.configs) for script in scripts]


@settings(max_examples=300)
@given(
    arch=st.sampled_from([75, 80, 90]),
    dtype=st.sampled_from([BFLOAT16, FLOAT16, FLOAT32]),
    size=st.sampled_from([128, 128, 64, 45]),
    sequences=st.integers(0, 3) | near(33, 66, 132),
    heads=st.integers(1, 4) | near(16, 33, 66, 132),
    tokens=near(1, 64, 256, 512, 8192, 2**15),
    packed=st.booleans(),
)
def test_no_size_needs_a_kernel_that_the_first_call_lacked(
    arch, dtype, size, sequences, heads, tokens, packed
):
    """An H100 changes its schedules at 33 and 66 jobs, and at a few segments."""
    kind = Target(Arch(arch), 132), dtype, size
    first = kernels_of(*kind, 1, 32, 64, packed)
    assert kernels_of(*kind, sequences, heads, tokens, packed) == first
