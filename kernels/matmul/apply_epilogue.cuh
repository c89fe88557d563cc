// Runs a fused epilogue (fused.cuh) on sums that are in memory already. They have the type and the
// strides of c. A block owns a row of c, and each thread has kDepth quads under way.
#pragma once

#include "matmul/product.cuh"
#include "ptx/pdl.cuh"

namespace matmul::apply_epilogue {

constexpr int kThreads = 256, kDepth = 4;

template <class Config>
struct Call {
  const typename Config::Element* sums;
  View<typename Config::Element, 5> c;  // [1, outer, inner, row, column]
  int inners, rows, columns;
  typename Config::Epilogue epilogue;
};

template <class Config>
struct Row {
  const Call<Config>& call;
  const int row = blockIdx.x % call.rows, column = 0;
  const int inner = blockIdx.x / call.rows % call.inners;
  const int outer = blockIdx.x / call.rows / call.inners;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Element = typename Config::Element;
  using Writer = FusedWriter<Element, typename Config::Epilogue>;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Row<Config> place{call};
  const Writer writer(place);
  const Element* own = call.c[0][place.outer][place.inner][place.row].data;
  const common::VectorizedRow<const Element> row = {call.sums + (own - call.c.data)};
  for (int first = 4 * threadIdx.x; first < call.columns; first += 4 * kDepth * kThreads) {
    common::Quad sums[kDepth] = {};
    typename Writer::template Old<1> old[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int n = first + 4 * i * kThreads;
      if (n < call.columns) sums[i] = common::load_quad(row, n, 0);
      old[i] = writer.template read<1>(0, n);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) writer.write(0, first + 4 * i * kThreads, sums[i], old[i]);
  }
}

}  // namespace matmul::apply_epilogue
