// The epilogue warps of scan.cuh. They store O to device memory, either as it is or as the y of
// norm_gate.cuh.
//
// The four warps take the chunks round-robin, so each has the time of four chunks to wait for its
// z. A lane holds four adjacent columns of the 16 tokens 2 i + lane / 16.
#pragma once

#include "gdn/layer/activation.cuh"
#include "gdn/sm90_fp32/shared.cuh"
#include "ptx/bulk_copy.cuh"

namespace gdn::sm90_fp32::scan {

// The arguments that the packed layer adds to a Call, whose output is then y.
template <class Config>
struct Layer {
  View<const float, 3> z;  // [token, head, channel]
  View<const typename Config::Gamma, 1> gamma;
  View<Half, 3> y16;
  float eps;
};

template <class Config>
class Epilogue {
  static constexpr int kRows = kChunk / 2;

  const Job<Config>& job;
  const Layer<Config>& layer;
  Shared<Config>& shared;
  const int column = job.first_column + lane() % 16 * 4;
  Quad gamma;

 public:
  DEVICE Epilogue(const Job<Config>& job, const Layer<Config>& layer, Shared<Config>& shared)
      : job(job), layer(layer), shared(shared) {
    if constexpr (Config::kLayer) gamma = load_quad(layer.gamma, column, kSize);
  }

  DEVICE void step(int chunk) {
    Quad rows[kRows];
    if constexpr (Config::kLayer) {
      norm_and_gate(rows, chunk);
      store(layer.y16.head(job.head), chunk, rows);
    } else {
      shared.output_full.wait(chunk);
#pragma unroll
      for (int i = 0; i < kRows; ++i) rows[i] = output(chunk, i);
    }
    store(job.out(), chunk, rows);
    ptx::arrive(shared.output_empty[chunk]);
  }

 private:
  DEVICE void norm_and_gate(Quad (&y)[kRows], int chunk) {
    each_row(layer.z.head(job.head), chunk, [&](int i, bool in_sequence, auto row) {
      y[i] = {};
      if (in_sequence) y[i] = load_quad(row, column, kSize);
    });
#pragma unroll
    for (int n = 0; n < 4 * kRows; ++n) {
      float& x = y[n / 4].at[n % 4];
      x = gamma.at[n % 4] * activation<Config::kSilu>(x);
    }

    shared.output_full.wait(chunk);
    float squares[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Quad o = output(chunk, i);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        squares[i] = fmaf(o.at[c], o.at[c], squares[i]);
        y[i].at[c] *= o.at[c];
      }
    }
    const float sum = sum_over_blocks(common::sum_lanes_scattered<16>(squares), chunk);
    const float inverse_rms = rsqrtf(sum * (1.f / kSize) + layer.eps);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float factor = __shfl_sync(common::kAllLanes, inverse_rms, lane() / 16 * 16 + i);
#pragma unroll
      for (float& x : y[i].at) x *= factor;
    }
  }

  // The norm covers all 128 columns, so the two blocks exchange their sums of squares.
  DEVICE float sum_over_blocks(float own, u32 chunk) {
    auto& other = shared.other_squares[chunk % Shared<Config>::kSquareSlots];
    ptx::send_to(rank() ^ 1, other[lane()], own, shared.squares_full[chunk]);
    if (lane() == 0) ptx::arrive_expecting(shared.squares_full[chunk], sizeof(other));
    __syncwarp();
    shared.squares_full.wait(chunk);
    return own + other[lane()];
  }

  DEVICE Quad output(int chunk, int i) const {
    Quad o = shared.output(chunk).rows[2 * i + lane() / 16][lane() % 16];
#pragma unroll
    for (float& x : o.at) x *= job.call.scale;
    return o;
  }

  template <class Element>
  DEVICE void store(View<Element, 2> array, int chunk, const Quad (&rows)[kRows]) const {
    each_row(array, chunk, [&](int i, bool in_sequence, auto row) {
      if (in_sequence) store_rounded(row, column, kSize, rows[i]);
    });
  }

  // Calls visit(i, in_sequence, row) for each of the lane's tokens.
  template <class Element, class Visit>
  DEVICE void each_row(View<Element, 2> array, int chunk, Visit visit) const {
    const int first = chunk * kChunk + lane() / 16;
    View<Element, 1> row = array[first];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      visit(i, 2 * i < job.length - first, common::quads_of<Config::kVectorized>(row));
      ptx::walk(row.data, 2 * array.stride[0]);
    }
  }
};

template <class Config>
DEVICE void run_epilogue(const Job<Config>& job, const Layer<Config>& layer, Shared<Config>& shared,
                         int warp) {
  Epilogue<Config> epilogue(job, layer, shared);
  for (int chunk = warp; chunk * kChunk < job.length; chunk += kEpilogueWarps) {
    epilogue.step(chunk);
  }
}

}  // namespace gdn::sm90_fp32::scan
