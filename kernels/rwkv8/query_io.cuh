// How the channel warps (sweep.cuh) read q and write its gradient in device memory.
#pragma once

#include "ptx/async_copy.cuh"
#include "rwkv8/channel.cuh"

namespace rwkv8 {

// A chunk's elements as raw bits. Widening them at once would wait for the loads.
struct Fetched {
  u32 bits[kChunk];
};

// Reads and writes a lane's channel of an array [batch, head, token, channel], a chunk at a time.
template <class Job, class Element>
class ChannelAccessor {
  using Word = common::Packed<Element, 4 / sizeof(Element)>;

  const Channel<Job> channel;
  const i64 stride;
  Element* const first;

 public:
  template <class Array>
  DEVICE ChannelAccessor(const Channel<Job>& channel, const Array& array)
      : channel(channel),
        stride(array.stride[2]),
        first(pinned(const_cast<Element*>(&channel.job.head_slice(array)[0][channel.index]))) {}

  // Starts the loads of a chunk without padding. A partly padded chunk is left to `take`: it needs
  // a predicate for each step, and the loads would wait for one another's comparisons.
  DEVICE Fetched fetch(int chunk) const {
    const bool valid = channel.inside && channel.job.padding(chunk) == 0;
    Fetched fetched;
    each(chunk, [&](int i, Element& x) { fetched.bits[i] = ptx::load_bits_if(valid, x); });
    return fetched;
  }

  DEVICE void take(int chunk, Fetched fetched, Steps& wide) const {
    if (channel.job.padding(chunk) % kChunk != 0) {
      each(chunk,
           [&](int i, Element& x) { fetched.bits[i] = ptx::load_bits_if(has(chunk, i), x); });
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) wide[i] = Word{fetched.bits[i]}[0];
  }

  DEVICE void store(int chunk, const Steps& wide) const {
    const auto store_where = [&](auto valid) {
      each(chunk, [&](int i, Element& x) {
        ptx::store_if(valid(i), x, common::narrow<Element>(wide[i]));
      });
    };
    if (channel.job.padding(chunk) == 0) {
      store_where([&](int) { return channel.inside; });
    } else {
      store_where([&](int i) { return has(chunk, i); });
    }
  }

 private:
  DEVICE bool has(int chunk, int step) const {
    return channel.inside && channel.job.is_token(chunk, step);
  }

  template <class Visit>
  DEVICE void each(int chunk, Visit visit) const {
    Element* address = first;
    ptx::walk(address, channel.job.token(chunk, 0) * stride);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      visit(i, *address);
      ptx::walk(address, Job::kDirection * stride);
    }
  }
};

// The shared memory into which each channel warp copies its next chunk of q.
template <class Config, bool kStaged = (Config::kStages > 0)>
struct QueryStaging {
  alignas(16) typename Config::Element at[Config::kChunks][kChunk][kSlab];
};

template <class Config>
struct alignas(16) QueryStaging<Config, false> {};

// Reads a warp's chunks of q, each a round ahead of its use. This version, without stages, loads
// them into registers.
template <class Config, class Job, bool kStaged = (Config::kStages > 0)>
class QueryReader {
  const ChannelAccessor<Job, typename Config::Element> query;
  Fetched next;

 public:
  DEVICE QueryReader(const Channel<Job>& channel, QueryStaging<Config>&)
      : query(channel, channel.job.sweep.query) {}

  DEVICE void fetch(int chunk) { next = query.fetch(chunk); }
  DEVICE void take(int chunk, Steps& q) const { query.take(chunk, next, q); }
};

// With stages, the chunks go through shared memory in asynchronous copies of 16 bytes.
template <class Config, class Job>
class QueryReader<Config, Job, true> {
  using Element = typename Config::Element;
  static constexpr int kPerCopy = 16 / sizeof(Element), kLanesPerRow = kSlab / kPerCopy;

  const Job& job;
  Element (&rows)[kChunk][kSlab];
  const bool inside;
  const Element* const first;

 public:
  DEVICE QueryReader(const Channel<Job>& channel, QueryStaging<Config>& staging)
      : job(channel.job),
        rows(staging.at[job.warp]),
        inside(channel.index - lane() + column() < u32(job.sweep.channels)),
        first(pinned(&job.head_slice(job.sweep.query)[0][channel.index - lane() + column()])) {}

  DEVICE ~QueryReader() { ptx::wait_copies<0>(); }

  DEVICE void fetch(int chunk) {
    __syncwarp();
#pragma unroll
    for (int top = 0; top < kChunk; top += 32 / kLanesPerRow) {
      const int step = top + lane() / kLanesPerRow;
      const Element* source = first;
      ptx::walk(source, job.token(chunk, step) * job.sweep.query.stride[2]);
      ptx::start_copy(&rows[step][column()], source, inside && job.is_token(chunk, step));
    }
    ptx::commit_copies();
  }

  DEVICE void take(int, Steps& q) const {
    ptx::wait_copies<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) q[i] = common::widen(rows[i][lane()]);
  }

 private:
  DEVICE static int column() { return lane() % kLanesPerRow * kPerCopy; }
};

}  // namespace rwkv8
