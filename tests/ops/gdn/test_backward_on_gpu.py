"""What only a card can show of the backward pass: full sizes, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_backward import BackwardInputs
from tests.backends import needs_memory
from tests.comparisons import assert_same_bits
from tests.ops.gdn.backward_cases import (
    FAST,
    HIGHEST,
    MMA_SYNC,
    NATIVE,
    expected,
    tokens_of,
    variants,
)

pytestmark = pytest.mark.gpu


@variants()
@pytest.mark.parametrize(("batch", "tokens", "normalize_qk"), [(1, 4099, False), (8, 600, True)])
def test_standard_geometry_repeats_its_bits(cupy, variant, batch, tokens, normalize_qk):
    x = BackwardInputs.random(Generator(cupy, 0), batch, tokens, variant.dtype)
    x.g[..., ::2] /= 30
    first = x.call(normalize_qk=normalize_qk, **variant.options)
    variant.assert_close(first, x.expected(normalize_qk=normalize_qk))
    for _ in range(10):
        again = x.call(normalize_qk=normalize_qk, **variant.options)
        assert all((a == b).all() for a, b in zip(first, again, strict=True))


def test_kernels_side_by_side_give_the_bits_of_kernels_in_turn(cupy):
    """Alone, a sequence leaves the card room; two do not. They alternate, so stale is wrong."""
    x = BackwardInputs.random(Generator(cupy, 0), 2, 8190, NATIVE.dtype)
    x.g[..., ::2] /= 30
    in_turn = x.call()
    for row in 5 * [slice(0, 1), slice(1, 2)]:
        alone = x._make(a[row] for a in x).call()
        assert all((a == b[row]).all() for a, b in zip(alone, in_turn, strict=True))


@variants(main=[NATIVE, MMA_SYNC], more=[])
def test_many_sequences(cupy, variant):
    needs_memory(cupy, 32)
    x = BackwardInputs.random(Generator(cupy, 0), 1, 2 * 2050, variant.dtype)
    x = x._replace(initial_state=None, grad_state=None)
    gradients = x.call(cu_seqlens=cupy.arange(0, 4101, 2))
    last = x._make((*(a[:, -2:] for a in x[:6]), None, None))
    variant.assert_close([*(a[:, -2:] for a in gradients[:5]), None], last.expected())


@pytest.mark.more
@variants(main=[NATIVE, MMA_SYNC], more=[])
def test_past_two_to_the_31_elements(cupy, variant):
    needs_memory(cupy, 60)
    end = BackwardInputs.random(Generator(cupy, 0), 1, 1000, variant.dtype)
    end.g[:, 0] = -np.inf
    x = end._make((*(cupy.tile(a, (1, 360, *[1] * (a.ndim - 2))) for a in end[:6]), *end[6:]))
    gradients = x.call()
    assert gradients.v.size > 2**31
    variant.assert_close(tokens_of(gradients, slice(-1000, None)), end.expected())


@variants(more=[FAST])
def test_a_graph_replay_reads_new_offsets_and_values(gpu, cupy, variant):
    host = variant.inputs(gpu, 200, sequences=2, heads=(1, 2))
    x, offsets = host._make(cupy.zeros(a.shape, a.dtype) for a in host), cupy.array([0, 100, 200])
    cupy.cuda.Device().synchronize()
    with dragonrt.capture() as graph:
        gradients = x.call(cu_seqlens=offsets, **variant.options)
        with pytest.raises(ValueError, match="during graph capture"):
            x.call(cu_seqlens=[0, 100, 200], **variant.options)
    for array, contents in zip((*x, offsets), (*host, np.array([0, 7, 150])), strict=True):
        array.set(contents)
    graph.launch()
    variant.assert_close(map(gpu.numpy, gradients), expected(host, cu_seqlens=[0, 7, 150]))


@variants(main=[NATIVE, HIGHEST], more=[])
def test_two_threads_on_two_streams_share_no_scratch(gpu, cupy, variant):
    cases = [variant.inputs(gpu, tokens) for tokens in (700, 701)]
    alone = [variant.run(gpu, x) for x in cases]
    on_device = [x._make(map(gpu.array, x)) for x in cases]
    cupy.cuda.Device().synchronize()

    def work(x):
        stream = cupy.cuda.Stream(non_blocking=True)
        results = [x.call(cu_seqlens=[0, x.q.shape[1]], stream=stream) for _ in range(30)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results, reference in zip(pool.map(work, on_device), alone, strict=True):
            for result in results:
                assert_same_bits(map(gpu.numpy, result), reference)
