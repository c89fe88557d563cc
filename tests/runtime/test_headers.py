"""A user's template finds CUDA's headers after a plain pip install."""

import numpy as np
import pytest

import dragonrt

# Each leaves 496 in *out, from a block of 32 threads.
TEMPLATES = {
    "cub": """
        #include <cub/block/block_reduce.cuh>
        extern "C" __global__ void total(float* out) {
          using Reduce = cub::BlockReduce<float, 32>;
          __shared__ Reduce::TempStorage storage;
          const float sum = Reduce(storage).Sum(float(threadIdx.x));
          if (threadIdx.x == 0) *out = sum;
        }""",
    "cuda_std": """
        #include <cuda/std/array>
        #include <cuda/std/cstdint>
        #include <cuda/std/type_traits>
        extern "C" __global__ void total(float* out) {
          constexpr cuda::std::array<cuda::std::int32_t, 2> factors{16, 31};
          static_assert(cuda::std::is_same_v<cuda::std::int32_t, int>);
          *out = factors[0] * factors[1];
        }""",
    "cooperative_groups": """
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        namespace cg = cooperative_groups;
        extern "C" __global__ void total(float* out) {
          const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
          *out = cg::reduce(warp, int(warp.thread_rank()), cg::plus<int>());
        }""",
    "mma": """
        #include <mma.h>
        using namespace nvcuda::wmma;
        extern "C" __global__ void total(float* out) {
          fragment<matrix_a, 16, 16, 16, __half, row_major> a;
          fragment<matrix_b, 16, 16, 16, __half, col_major> b;
          fragment<accumulator, 16, 16, 16, float> c;
          fill_fragment(a, __float2half(31));
          fill_fragment(b, __float2half(1));
          fill_fragment(c, 0.f);
          mma_sync(c, a, b, c);
          *out = c.x[0];
        }""",
    "element_types": """
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <cuda_fp8.h>
        extern "C" __global__ void total(float* out) {
          *out = float(__half(31.f)) * float(__nv_bfloat16(8.f)) * float(__nv_fp8_e4m3(2.f));
        }""",
}
PROJECT_HEADERS = '#include "common/element.cuh"\n#include "common/warp.cuh"\n'


@pytest.mark.parametrize("arch", [90, pytest.param(75, marks=pytest.mark.more)])
@pytest.mark.parametrize("name", TEMPLATES)
def test_compiles_without_a_gpu(no_driver, needs_nvrtc, name, arch):
    module = dragonrt.compile(source=PROJECT_HEADERS + TEMPLATES[name], arch=arch)
    assert module.kernels == ("total",)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TEMPLATES)
def test_runs(gpu, name):
    if name == "mma" and gpu.device.capability < 70:
        pytest.skip("needs tensor cores")
    out = gpu.array(np.zeros(1, np.float32))
    dragonrt.compile(source=TEMPLATES[name])["total"].launch(1, 32, out)
    assert out.item() == 496
