// The role in which a warp has one chunk and a lane one channel. See sweep.cuh.
#pragma once

#include "rwkv8/sweep.cuh"

namespace rwkv8 {

// A product of decays with its derivative by the decay, or a sum of such terms.
struct Dual {
  float value, slope = 0.f;

  DEVICE Dual decayed(float d, bool really = true) const {
    return really ? Dual{value * d, fmaf(slope, d, value)} : *this;
  }
};

// A chunk's elements as they were loaded, since widening them would wait for the loads.
template <class Element>
struct Fetched {
  u32 bits[kChunk];

  DEVICE void widen(Steps& wide) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      wide[i] = common::Packed<Element, 4 / sizeof(Element)>{bits[i]}[0];
  }
};

template <class Element>
struct Fetched<const Element> : Fetched<Element> {};

template <class Job>
struct Channel {
  const Job& job;
  int index;
  bool inside;
  float decay;

  DEVICE Channel(const Job& job, int slab)
      : job(job), index(slab * kSlab + lane()), inside(index < job.sweep.channels) {
    decay = inside ? job.sweep.decay.load(job.head, index) : 0.f;
  }

  DEVICE float load_state(View<const float, 3> state) const {
    return state.data && inside ? job.own(state)[index] : 0.f;
  }

  template <class Element>
  DEVICE Fetched<Element> fetch(View<Element, 4> array, int chunk) const {
    Fetched<Element> fetched;
    each(array, chunk,
         [&](int i, bool real, Element& x) { fetched.bits[i] = ptx::load_bits_if(real, x); });
    return fetched;
  }

  template <class Element>
  DEVICE void store(View<Element, 4> array, int chunk, const Steps& wide) const {
    each(array, chunk, [&](int i, bool real, Element& x) {
      ptx::store_if(real, x, common::narrow<Element>(wide[i]));
    });
  }

  // The decay from the chunk's start to each step. Calls visit(step, that); returns the whole.
  template <class Visit>
  DEVICE Dual from_start(int chunk, Visit visit) const {
    Dual reach = {1.f};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      visit(i, reach);
      reach = reach.decayed(decay, job.is_token(chunk, i));
    }
    return reach;
  }

  // The same from just after each step to the chunk's end.
  template <class Visit>
  DEVICE Dual to_end(int chunk, Visit visit) const {
    Dual reach = {1.f};
#pragma unroll
    for (int i = kChunk - 1; i >= 0; --i) {
      visit(i, reach);
      reach = reach.decayed(decay, job.is_token(chunk, i));
    }
    return reach;
  }

 private:
  template <class Element, class Visit>
  DEVICE void each(View<Element, 4> array, int chunk, Visit visit) const {
    Element* place = &job.own(array)[job.token(chunk, 0)][index];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      visit(i, inside && job.is_token(chunk, i), *place);
      ptx::walk(place, Job::kDirection * array.stride[2]);
    }
  }
};

// Carries x = d x + term, a value for each channel, across the chunks of a round.
template <int kChunks>
struct Relay {
  float decay[kChunks][kSlab], added[kChunks][kSlab];

  // Every warp of the role calls this, with its chunk's decay and decayed terms. It moves x to the
  // round's end, and returns its value before the warp's own chunk.
  DEVICE float pass(int warp, float chunk_decay, float chunk_sum, float& x) {
    decay[warp][lane()] = chunk_decay;
    added[warp][lane()] = chunk_sum;
    ptx::sync_threads<2, 32 * kChunks>();
    float before = x;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c == warp) before = x;
      x = fmaf(decay[c][lane()], x, added[c][lane()]);
    }
    return before;
  }
};

// What the two forward sweeps do by channel: they write q into rho and into rho_norm.
template <class Config>
struct Writing {
  struct Written {
    Steps q;
    float norm;  // before the chunk
  };

  const Job<Config>& job;
  const Channel<Job<Config>> channel;
  float carried_norm = channel.load_state(job.sweep.rho_norm);
  Fetched<typename Config::Element> next_query = channel.fetch(job.sweep.query, job.warp);

  template <class Shared>
  DEVICE Written write(Shared& shared, int chunk) {
    Written written;
    next_query.widen(written.q);
    next_query = channel.fetch(job.sweep.query, chunk + Config::kChunks);
    Steps keys;
    float sum = 0.f;
    const Dual decay = channel.to_end(chunk, [&](int i, Dual reach) {
      keys[i] = written.q[i] * reach.value;
      sum += keys[i];
    });
    shared.chunks[chunk].keys.write(keys);
    shared.chunks[chunk].decay.at[lane()] = decay.value;
    written.norm = shared.norms.pass(job.warp, decay.value, sum, carried_norm);
    return written;
  }
};

// The weights of reading rows within a chunk: sum over channels of c_i d^(i - 1 - j) k_j for j < i.
//
// That is no matrix product as it stands, and d^i d^-j would overflow. But pairs that lie on either
// side of a pivot can share the power at the pivot, and four levels of pivots cover all pairs.
template <int kPlanes>
struct Scores {
  union {
    common::SharedBlocks<kPlanes> levels[2];
    float spare[kPlanes][kChunk][kSlab];  // a lane's own, between two calls of `compute`
  };
  common::Block<kPlanes> of_lane[32];

  DEVICE void compute(const Steps& c, const Steps& k, float decay) {
    float power[kChunk / 2] = {1.f};
#pragma unroll
    for (int i = 1; i < kChunk / 2; ++i) power[i] = power[i - 1] * decay;
    Accumulator scores = {};
    __syncwarp();
#pragma unroll
    for (int level = 0; level < 4; ++level) {
      const int half = 1 << level;
      Steps to_pivot;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        to_pivot[i] = i & half ? c[i] * power[i % half] : k[i] * power[half - 1 - i % half];
      }
      levels[level % 2].write(to_pivot);
      __syncwarp();
      const auto low = levels[level % 2].template load<true>(0);
      const auto high = levels[level % 2].template load<true>(1);
      const Accumulator all = product(high, high, product(low, low));
      scores = common::make_block([&](int e) {
        const int i = common::fragment_row(e), j = common::fragment_column(e);
        return j < i && (i ^ j) >> level == 1 ? all.value[e] : scores.value[e];
      });
    }
    of_lane[lane()] = common::Block<kPlanes>::of(scores);
    __syncwarp();
  }
};

// What each patch finds by reading its columns: S y_i for each channel, then y_i . x_j.
template <int kPatches>
struct Findings {
  static constexpr int kPitch = kChunk + 4;  // a row for each lane, in different banks
  alignas(16) float of_patch[kPatches][kSlab + kChunk][kPitch];

  DEVICE void store(int patch, int block, const Accumulator& x) {
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      float& place =
          of_patch[patch][16 * block + common::fragment_row(e)][common::fragment_column(e)];
      reinterpret_cast<common::Vector<float, 2>&>(place) = {x.value[e], x.value[e + 1]};
    }
  }

  // After a barrier: calls visit(i, S_i y_i), where S_i is the state before step i. The slope
  // leaves out that of the state before the chunk.
  template <class Channel, class Visit>
  DEVICE void read(const Channel& channel, int chunk, const Steps& k, Visit visit) {
    common::Quad recalled[kChunk / 4];
#pragma unroll
    for (int j = 0; j < kChunk / 4; ++j) recalled[j] = total(lane(), 4 * j);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = kSlab + lane() % 16, j = lane() / 16 * 8 + 4 * i;
      (common::Quad&)of_patch[0][row][j] = total(row, j);
    }
    __syncwarp();
    channel.from_start(chunk, [&](int i, Dual reach) {
      Dual sum = {0.f};
#pragma unroll
      for (int j = 0; j < i; ++j) {
        const auto agreement = (const common::Quad&)of_patch[0][kSlab + i][j / 4 * 4];
        sum = sum.decayed(channel.decay, j > 0);
        sum.value = fmaf(agreement.at[j % 4], k[j], sum.value);
      }
      const float old = recalled[i / 4].at[i % 4];
      visit(i, Dual{fmaf(reach.value, old, sum.value), fmaf(reach.slope, old, sum.slope)});
    });
  }

 private:
  DEVICE common::Quad total(int row, int first) const {
    common::Quad sum = (const common::Quad&)of_patch[0][row][first];
#pragma unroll
    for (int patch = 1; patch < kPatches; ++patch) {
      const auto more = (const common::Quad&)of_patch[patch][row][first];
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[i] += more.at[i];
    }
    return sum;
  }
};

}  // namespace rwkv8
