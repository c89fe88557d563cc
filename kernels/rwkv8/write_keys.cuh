// The channel warps' work that forward.cuh and recall.cuh share: they decay q into the keys that
// update rho, and carry rho_norm through the chunks.
#pragma once

#include "rwkv8/query_io.cuh"

namespace rwkv8 {

template <class Config>
struct KeyWriter {
  struct Written {
    Steps q;
    float norm;  // rho_norm before the chunk
  };

  const Job<Config>& job;
  const Channel<Job<Config>> channel;
  float carried_norm = channel.load_state(job.sweep.rho_norm);
  QueryReader<Config, Job<Config>> query;

  DEVICE KeyWriter(const Job<Config>& job, int slab, QueryStaging<Config>& staging)
      : job(job), channel(job, slab), query(channel, staging) {
    query.fetch(job.warp);
  }

  // Writes the chunk's keys and decay to shared memory. Without kSkipsPadding, the padding steps
  // decay the states too, so the final states are unusable.
  template <bool kSkipsPadding, class Shared>
  DEVICE Written write(Shared& shared, int chunk) {
    Written written;
    query.take(chunk, written.q);
    Steps keys;
    float sum = 0.f;
    const Dual decay =
        channel.to_end(kSkipsPadding ? job.padding(chunk) : 0, [&](int i, Dual power) {
          keys[i] = written.q[i] * power.value;
          sum += keys[i];
        });
    shared.chunks[chunk].keys.write(keys);
    shared.chunks[chunk].decay[lane()] = decay.value;
    written.norm = shared.norms.scan(job.warp, decay.value, sum, carried_norm);
    // The next fetch comes last. Any earlier, its loads would need a second set of registers, and
    // the moves out of those would wait for the loads.
    query.fetch(chunk + Config::kChunks);
    return written;
  }
};

}  // namespace rwkv8
