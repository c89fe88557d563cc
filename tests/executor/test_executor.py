"""The executor notices what it says it notices."""

import re

import numpy as np
import pytest

from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16
from dragonrt.runtime.module import Kernel
from dragonrt.runtime.render import KERNELS, render_text
from tests.comparisons import more
from tests.executor import KernelFaultError
from tests.executor.build import HERE

MISTAKES = """
#include "common/element.cuh"
#include "ptx/barrier.cuh"
#include "ptx/mbarrier.cuh"

extern "C" __global__ void __cluster_dims__(2, 1, 1) mistake(float* x, int which) {
  float* shared = &ptx::shared_memory<float>();
  auto& barrier = ptx::shared_memory<ptx::Mbarrier>();
  const int t = threadIdx.x;
  switch (which) {
    case 0: x[t + 1] = 0; break;
    case 1: x[t] = x[t - 1]; break;
    case 2: shared[t + 1] = 0; break;
    case 3: *(common::Vector<float, 4>*)(x + 1) = {}; break;
    case 4: if (t < 32) ptx::sync_threads<1, 64>(); else __syncthreads(); break;
    case 5: if (t == 0) ptx::mbarrier_init(barrier, 1),
                        ptx::wait<ptx::Scope::kBlock>(barrier, 0); break;
    case 6: if (t % 2) __syncwarp(); else x[t] = __shfl_sync(~0u, 1.f, 0); break;
    case 7: if (t == 0 && blockIdx.x == 1) ptx::arrive_at(0, barrier); break;
    default: x[t] = shared[t];
  }
}

extern "C" __global__ void convert(const float* x, Half* half, BFloat16* bf, float* back, int n) {
  for (int i = 0; i < n; ++i) {
    half[i] = common::narrow<Half>(x[i]);
    bf[i] = common::narrow<BFloat16>(x[i]);
    back[i] = common::widen(half[i]);
  }
}
"""


def kernel(name, arch=90):
    return Kernel(render_text(MISTAKES, arch, {}), name)


@pytest.mark.parametrize(
    ("which", "message"),
    list(
        enumerate(
            [
                "thread 63: store of 4 bytes outside every array",
                "thread 0: load of 4 bytes outside every array",
                "store of 4 bytes outside shared memory, at 256 of 256",
                "misaligned access",
                "deadlock:\n  block 0, thread 0 waits for block barrier 1",
                "deadlock:\n  block 0, thread 0 waits for the mbarrier at 0",
                "different warp-wide instructions",
                "rank 0 has already left",
            ]
        )
    ),
)
def test_faults_are_reported(executor, which, message):
    with pytest.raises(KernelFaultError, match=message):
        kernel("mistake").launch(2, 64, executor.array(np.ones(64, "f")), which, shared_bytes=256)


def test_shared_memory_starts_as_nan(executor):
    x = executor.array(np.ones(64, "f"))
    kernel("mistake").launch(2, 64, x, -1, shared_bytes=256)
    assert np.isnan(x).all()


@pytest.mark.parametrize("arch", [90, more(75)])
def test_conversions_round_as_numpy_does(executor, arch):
    halves = np.arange(2**16, dtype=np.uint16).view(FLOAT16).astype(np.float32)
    halves = halves[~np.isnan(halves)]
    ties = (halves[:-1].astype(float) + halves[1:]) / 2
    x = np.concatenate([halves, ties[~np.isnan(ties)], [65519.9, 65520, 3.4e38]]).astype("f")
    outputs = [executor.array(np.zeros(len(x), dtype)) for dtype in (FLOAT16, BFLOAT16, "f")]
    kernel("convert", arch).launch(1, 1, executor.array(x), *outputs, len(x))
    with np.errstate(over="ignore"):
        wanted = x.astype(FLOAT16), x.astype(BFLOAT16), x.astype(FLOAT16).astype("f")
    assert [a.tobytes() == b.tobytes() for a, b in zip(outputs, wanted, strict=True)] == [True] * 3


def test_assembly_is_only_in_ptx_and_each_header_has_a_host_version():
    with_assembly = {p for p in KERNELS.rglob("*.*") if re.search(r"\basm\b", p.read_text())}
    assert {path.parent.name for path in with_assembly} == {"ptx"}
    assert {path.name for path in with_assembly} <= {path.name for path in HERE.glob("ptx/*")}
