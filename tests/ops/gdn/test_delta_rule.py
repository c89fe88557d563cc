"""Every keyword of `gated_delta_rule`, on every algorithm, against the float64 token loop."""

import numpy as np
import pytest

import dragonrt
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import (
    FMA_ALGORITHMS,
    HIGHEST,
    MAIN,
    MMA,
    MORE,
    Variant,
    assert_close,
    expected,
    inputs,
    variants,
)
from tests.views import transposed


@variants()
def test_batch_of_grouped_heads(backend, variant):
    # Six chunks take chunk_mma's rings past their first lap.
    result = variant.check(backend, variant.inputs(330, batch=2))
    assert (result.output.dtype, result.state.dtype) == (variant.dtype, FLOAT32)


@variants(main=[HIGHEST], more=[])
def test_more_value_heads_to_a_key_head_than_a_block_has_warps(backend, variant):
    variant.check(backend, variant.inputs(20, heads=(1, 6)))


@variants()
@pytest.mark.parametrize("head_map", ["grouped", "cyclic"])
def test_head_maps(backend, variant, head_map):
    variant.check(backend, variant.inputs(20, heads=(2, 6)), head_map=head_map)


@pytest.mark.older_architectures
@variants()
def test_state_layout_and_scale(backend, variant):
    variant.check(backend, variant.inputs(70), state_layout="vk", scale=0.37)


@variants()
def test_no_initial_state_and_no_final_state(backend, variant):
    x = variant.inputs(70)._replace(state=None)
    whole = variant.check(backend, x)
    output, state = variant.run(backend, x, return_state=False)
    assert state is None
    assert_same_bits([output], [whole.output])


@variants(main=[], more=MAIN + MORE)
def test_normalize_qk(backend, variant):
    x = variant.inputs(140)
    lengths = np.exp(np.random.default_rng(1).uniform(-5, 5, (2, 1, 140, 1, 1)))
    lengths[:, :, 17] = 0
    q, k = ((row * length).astype(variant.dtype) for row, length in zip(x, lengths, strict=False))
    variant.check(backend, x._replace(q=q, k=k), normalize_qk=True)


@variants()
def test_writes_into_the_callers_arrays_in_place(backend, variant):
    x = variant.inputs(70)
    q, k, v, g, beta, state = map(backend.array, x)
    result = dragonrt.gated_delta_rule(
        q, k, v, g, beta, initial_state=state, out=v, state_out=state, **variant.options(backend)
    )
    assert result.output is v
    assert result.state is state
    assert_close(map(backend.numpy, result), expected(x), variant.limit)


@variants()
def test_inputs_stay_as_they_are_and_bits_repeat(backend, variant):
    x = variant.inputs(70)
    *arrays, state = map(backend.array, x)
    first, second = (
        dragonrt.gated_delta_rule(*arrays, initial_state=state, **variant.options(backend))
        for _ in range(2)
    )
    assert_same_bits(map(backend.numpy, [*arrays, state]), x)
    assert_same_bits(map(backend.numpy, first), map(backend.numpy, second))
    first.output[...] = 0
    assert backend.numpy(second.output).any(), "the outputs of two calls alias"


@pytest.mark.parametrize(
    ("sizes", "normalize"),
    [((128, 128), False), more((45, 70), True)],
)
def test_token_warp_has_the_bits_of_token_pipe(backend, sizes, normalize):
    x = inputs(FLOAT32, 50, sizes=sizes)
    pipe, warp = (
        Variant(name, FLOAT32).run(backend, x, normalize_qk=normalize)
        for name in ("token_pipe", "token_warp")
    )
    assert_same_bits(pipe, warp)


@pytest.mark.more
@pytest.mark.parametrize("algorithm", FMA_ALGORITHMS)
@pytest.mark.parametrize("sizes", [(1, 1), (45, 70), (96, 192), (255, 3), (256, 256)], ids=str)
def test_other_head_sizes(backend, algorithm, sizes):
    x = inputs(FLOAT32, 37, sizes=sizes)
    x = x._replace(state=x.state.swapaxes(2, 3))
    Variant(algorithm, FLOAT32).check(backend, x, state_layout="vk", normalize_qk=sizes[0] == 45)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((96, 192), BFLOAT16),
        *(more(sizes, BFLOAT16) for sizes in ((64, 64), (256, 256), (1, 1), (255, 3))),
        more((45, 70), FLOAT16),
        more((136, 132), FLOAT32),
    ],
    ids=str,
)
def test_other_head_sizes_on_tensor_cores(backend, sizes, dtype):
    x = inputs(dtype, 260, sequences=3, heads=(2, 4), sizes=sizes)
    options = {"cu_seqlens": [0, 33, 33, 259], "head_map": "cyclic", "state_layout": "vk"}
    x, variant = x._replace(state=x.state.swapaxes(2, 3)), Variant("chunk_mma", dtype, "fast")
    dense = variant.check(backend, x, normalize_qk=sizes[0] > 1, **options)
    x = x._replace(**{name: transposed(backend, getattr(x, name)) for name in "qkv"})
    assert_same_bits(variant.run(backend, x, normalize_qk=sizes[0] > 1, **options), dense)


@pytest.mark.more
@pytest.mark.parametrize("algorithm", ["token_fast", "chunk_mma"])
def test_mixed_types_are_each_compiled_for_their_own(backend, algorithm):
    for dtype in (BFLOAT16, FLOAT16):
        x = inputs(dtype, 70)
        Variant(algorithm, dtype).check(backend, x._replace(beta=x.beta.astype(dtype)))


def test_auto_takes_tensor_cores_for_16_bits_and_keeps_float32_accuracy(backend):
    x = inputs(BFLOAT16, 70)
    assert_same_bits(
        MMA.run(backend, x, algorithm="auto", split_sequence=True), MMA.run(backend, x)
    )
    Variant("auto", FLOAT32).check(backend, inputs(FLOAT32, 70))


@pytest.mark.more
def test_auto_keeps_its_accuracy_on_short_keys_with_little_decay(backend):
    x = inputs(BFLOAT16, 200, sizes=(2, 32))
    Variant("auto", BFLOAT16).check(backend, x._replace(g=x.g / 32))


@pytest.mark.more
def test_tensor_cores_on_short_keys_with_little_decay(backend):
    x = inputs(BFLOAT16, 200, sizes=(2, 32))
    MMA.check(backend, x._replace(g=x.g / 32), 4 * MMA.limit)


@pytest.mark.parametrize("dtype", [np.float64, FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_numpy_arrays_give_numpy_results(dtype):
    x = inputs(dtype, 150, sequences=3, heads=(2, 4), sizes=(24, 10))
    x = x._replace(state=x.state.swapaxes(2, 3))
    options = {"cu_seqlens": [0, 70, 70, 140], "head_map": "cyclic", "state_layout": "vk"}
    result = dragonrt.gated_delta_rule(
        *x[:5], initial_state=x.state, normalize_qk=True, algorithm="chunk_mma", **options
    )
    wide = dtype == np.float64
    assert (result.output.dtype, result.state.dtype) == (dtype, np.float64 if wide else FLOAT32)
    limit = 1e-12 if wide else Variant("auto", dtype).limit
    assert_close(result, expected(x, normalize_qk=True, **options), limit)
