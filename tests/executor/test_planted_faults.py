"""The kernel tests can fail: each fault below, planted in a header, is caught by one of them."""

import numpy as np
import pytest

from dragonrt.runtime.render import KERNELS
from tests.backends import on_executor
from tests.executor import Executor, KernelFaultError
from tests.ops.bdh import test_norms
from tests.ops.dragon import test_attention, test_rwkv8
from tests.ops.gdn import (
    test_backward,
    test_conv_and_gates,
    test_delta_rule,
    test_hard_inputs,
    test_step,
)
from tests.ops.gdn.backward_cases import NATIVE
from tests.ops.gdn.cases import MAIN
from tests.ops.lowbit import test_products
from tests.ops.matmul import test_plan

PIPE, WARP, FAST, FMA, MMA, *_ = MAIN


def batch(variant):
    return lambda backend: test_delta_rule.test_batch_of_grouped_heads(backend, variant)


def ragged(variant):
    test = test_hard_inputs.test_ragged_lengths_stay_inside_their_arrays
    return lambda backend: test(backend, variant, 301)


def exact_forwards(backend):
    test = test_products.test_forwards_are_exact_with_the_weight_prepared_or_not
    test(backend, test_products.ALIGNED, "dp4a")


def rows_of_several_tiles(backend):
    test_norms.test_against_float64(backend, *test_norms.SEVERAL_TILES)


def long_sweep(backend):
    test_attention.test_long_calls(backend, "sweep", test_attention.SCANNED, ())


def decay_gradient(term):
    test = test_attention.test_all_chunks_at_once_give_each_term_of_the_decay_gradient
    return lambda backend: test(backend, test_attention.SEVERAL_STEPS, term)


# name: (header, right text, wrong text, test, how it fails)
FAULTS = {
    "swapped scales": (
        "lowbit/epilogue.cuh",
        "a = first.load(), b = second.load()",
        "b = first.load(), a = second.load()",
        exact_forwards,
        "assert",
    ),
    "the other warpgroup's rows of q": (
        "recurrent/query_gradient.cuh",
        "count + group",
        "count",
        decay_gradient("q rho . G"),
        "assert",
    ),
    "one step of the states for all tiles": (
        "recurrent/query_gradient.cuh",
        "if (first >= steps) first = 0;",
        "first = 0;",
        decay_gradient("rho . A"),
        "assert",
    ),
    "sums taken before they are handed over": (
        "recurrent/long_sweep.cuh",
        "shared.handed.wait(chunk);",
        "",
        long_sweep,
        "assert",
    ),
    "load before the previous kernel has ended": (
        "matmul/skinny.cuh",
        "ptx::wait_for_previous_kernel();",
        "",
        lambda backend: test_plan.check(backend, 8, 64, 8),
        "before the wait for the previous kernel",
    ),
    "rows finished after their first tile": (
        "matmul/rows.cuh",
        "if (kAcross == 1) return true;",
        "return true;",
        rows_of_several_tiles,
        "assert",
    ),
    "rows finished before all warps have stored them": (
        "matmul/rows.cuh",
        "kOwnRows ? __syncwarp() : __syncthreads();",
        "__syncwarp();",
        lambda backend: test_norms.test_against_float64(backend, *test_norms.FLOAT16_ROWS),
        "assert",
    ),
    "square above the diagonal not transposed": (
        "matmul/gram.cuh",
        "if (above) block = ptx::transpose_matrices(block);",
        "",
        lambda backend: test_attention.test_the_longest_chunks(backend, False, test_attention.LONG),
        "assert",
    ),
    "a token reads itself": (
        "rwkv8/pairs.cuh",
        "level < 3 && j < i && (i ^ j) >> level == 1",
        "level < 3 && (j == i || (j < i && (i ^ j) >> level == 1))",
        lambda backend: test_rwkv8.test_against_float64(backend, test_rwkv8.MAIN, False),
        "assert",
    ),
    "stage overwritten while it is read": (
        "gdn/sm80/scan.cuh",
        "__syncthreads();",
        "",
        lambda backend: test_delta_rule.test_other_head_sizes_on_tensor_cores(
            backend, (96, 192), MMA.dtype
        ),
        "assert",
    ),
    "wait at the block's scope for another block": (
        "gdn/sm90/shared.cuh",
        "ClusterRing<kStages> keys_full, stage_full, keys_empty, stage_empty;",
        "ClusterRing<kStages> keys_full, stage_full; common::BarrierRing<kStages> keys_empty, "
        "stage_empty;",
        batch(MMA),
        "needs the cluster's scope",
    ),
    "slot past the pool": (
        "gdn/slots.cuh",
        "u64(slot) < u64(pool_size)",
        "u64(slot) <= u64(pool_size)",
        lambda backend: test_step.test_padding_rows_and_unnamed_slots(backend, np.int32, False),
        "outside every array",
    ),
    "history from the first run's end": (
        "gdn/layer/conv.cuh",
        "if (next != end)",
        "if (false)",
        lambda backend: test_conv_and_gates.test_conv(backend, 33),
        "assert",
    ),
    "wrong index": (
        "gdn/token_warp.cuh",
        "held[r / kWarpColumns]",
        "held[r % kEach]",
        ragged(WARP),
        "assert",
    ),
    "missing tail mask": (
        "gdn/token_fast.cuh",
        "t < real_tokens",
        "real_tokens > 0",
        batch(FAST),
        "outside every array",
    ),
    "swapped operands": (
        "gdn/sm90/prepare.cuh",
        "(products, &stage.k,",
        "(products, &stage.q,",
        ragged(MMA),
        "assert",
    ),
    "missing barrier": (
        "gdn/chunk_fma.cuh",
        "ptx::sync_threads<2, 32 * kProducerWarps>();",
        "",
        ragged(FMA),
        "assert",
    ),
    "missing wait": (
        "gdn/sm90/prepare.cuh",
        "shared.keys_full.wait(item);",
        "",
        batch(MMA),
        "assert",
    ),
    "scan ahead of its producers": (
        "gdn/sm90/scan.cuh",
        "stage_full.wait();",
        "",
        batch(MMA),
        "assert",
    ),
    "wrong arrival count": (
        "gdn/sm90/shared.cuh",
        "stage_empty[i], 4 * kConsumerBlocks)",
        "stage_empty[i], 4 * kConsumerBlocks + 1)",
        ragged(MMA),
        "deadlock",
    ),
    "box past the sequence's end": (
        "gdn/sm90/window.cuh",
        "kWindow - tokens, first + tokens",
        "0, first + tokens",
        batch(MMA),
        "assert",
    ),
    "box wholly outside its tensor": (
        "gdn/sm90/window.cuh",
        "if (is_empty(window)) return",
        "if (false) return",
        lambda backend: test_backward.test_lengths(backend, NATIVE, 63),
        "wholly outside",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_is_caught(compiler, monkeypatch, fault):
    header, right, wrong, test, message = FAULTS[fault]
    text = (KERNELS / header).read_text()
    assert text.count(right) == 1
    monkeypatch.setenv("DRAGONRT_ARCH", "90")
    executor = Executor(compiler, replaced_headers={header: text.replace(right, wrong)})
    kind, message = (AssertionError, None) if message == "assert" else (KernelFaultError, message)
    with pytest.raises(kind, match=message):
        test(on_executor(executor))
