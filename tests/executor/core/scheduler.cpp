// Runs the threads of one cluster at a time as fibers.
//
// A fiber runs until it must wait. The first warp that can run always goes next, so it gets as far
// ahead as the barriers let it; odd clusters take their warps in the opposite order. A missing
// barrier then shows as a wrong result.
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

#include "core/state.h"

namespace executor {

const Launch* launch;
Thread* current;

namespace {

jmp_buf scheduler;
std::string fault;
std::vector<Block> blocks;
std::vector<Thread*> at_cluster_barrier;

unsigned volume(Dim3 size) { return size.x * size.y * size.z; }

Dim3 unflatten(size_t n, Dim3 size) {
  return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)};
}

void release_full_barriers(Block& block) {
  for (Barrier& barrier : block.barriers) {
    const size_t needed = barrier.threads ? barrier.threads : block.live;
    if (barrier.waiting.size() == needed) wake_all(barrier.waiting);
  }
  size_t live = 0;
  for (const Block& each : blocks) live += each.live;
  if (at_cluster_barrier.size() == live) wake_all(at_cluster_barrier);
}

void run_if_gathered(Warp& warp) {
  if (warp.gathered == 0 || warp.gathered != warp.live) return;
  warp.instruction(warp.arguments);
  warp.ready |= warp.gathered;
  warp.gathered = 0;
}

void fiber_main() {
  launch->kernel(launch->arguments);
  current->returned = true;
  current->warp->live &= ~(1u << current->lane);
  current->warp->arguments[current->lane] = nullptr;
  --current->block->live;
  run_if_gathered(*current->warp);
  release_full_barriers(*current->block);
  _longjmp(scheduler, 1);
}

// ucontext is used only to start a fiber, because its switches make a system call. Later switches
// use _longjmp, which makes none.
__attribute__((noinline)) void resume(Thread& thread) {
  current = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {};
  start.uc_stack.ss_sp = thread.stack;
  start.uc_stack.ss_size = kStackBytes;
  start.uc_link = nullptr;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

void report_deadlock(const std::vector<Warp>& warps) {
  std::string waits;
  for (const Warp& warp : warps) {
    const char* last_reason = nullptr;
    for (const Thread* thread : warp.lanes) {
      if (!thread || thread->returned || thread->waits_for == last_reason) continue;
      last_reason = thread->waits_for;
      waits += "\n  block " + std::to_string(thread->block->index.x) + ", thread " +
               std::to_string(thread->index.x) + " waits for " + thread->waits_for + " " +
               std::to_string(thread->waits_at);
    }
  }
  if (!waits.empty()) fault = "deadlock:" + waits;
}

void run_cluster(size_t cluster, char* stacks, char* shared, size_t shared_pitch) {
  const unsigned block_threads = volume(launch->block), block_warps = (block_threads + 31) / 32;
  blocks.assign(launch->cluster_blocks, {});
  at_cluster_barrier.clear();
  std::vector<Warp> warps(blocks.size() * block_warps);
  std::vector<Thread> threads(blocks.size() * block_threads);
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    Block& block = blocks[rank];
    block.index = unflatten(cluster * blocks.size() + rank, launch->grid);
    block.live = block_threads;
    block.shared = shared + rank * shared_pitch;
    std::memset(block.shared, 0xff, launch->shared_bytes);  // NaN in every floating-point type
    for (unsigned t = 0; t < block_threads; ++t) {
      Thread& thread = threads[rank * block_threads + t];
      thread.index = unflatten(t, launch->block);
      thread.lane = t % 32;
      thread.warp = &warps[rank * block_warps + t / 32];
      thread.block = &block;
      thread.stack = stacks + (rank * block_threads + t) * kStackBytes;
      thread.warp->lanes[thread.lane] = &thread;
      thread.warp->ready = thread.warp->live |= 1u << thread.lane;
    }
  }

  const bool backwards = cluster % 2;
  for (size_t n = 0; n < warps.size() && fault.empty();) {
    Warp& warp = warps[backwards ? warps.size() - 1 - n : n];
    n = warp.ready ? 0 : n + 1;
    while (warp.ready && fault.empty()) {
      const int lane = backwards ? 31 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
      warp.ready &= ~(1u << lane);
      resume(*warp.lanes[lane]);
    }
  }
  if (fault.empty()) report_deadlock(warps);
}

}  // namespace

Dim3 thread_index() { return current->index; }
Dim3 block_index() { return current->block->index; }
Dim3 block_size() { return launch->block; }
Dim3 grid_size() { return launch->grid; }

void fail(const char* format, ...) {
  char text[512];
  const int used = std::snprintf(
      text, sizeof text, "block %u, thread %u: ", current->block->index.x, current->index.x);
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text + used, sizeof text - used, format, arguments);
  va_end(arguments);
  fault = text;
  _longjmp(scheduler, 1);
}

void suspend(const char* reason, long address) {
  current->waits_for = reason;
  current->waits_at = address;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void wake_all(std::vector<Thread*>& threads) {
  for (Thread* thread : threads) thread->warp->ready |= 1u << thread->lane;
  threads.clear();
}

void run_together(WarpInstruction instruction, void* arguments) {
  Warp& warp = *current->warp;
  if (warp.gathered && warp.instruction != instruction) {
    fail("the lanes of a warp are at different warp-wide instructions");
  }
  warp.instruction = instruction;
  warp.arguments[current->lane] = arguments;
  warp.gathered |= 1u << current->lane;
  run_if_gathered(warp);
  suspend("the rest of its warp, at lane", current->lane);
}

Block& block_of_rank(int rank) {
  if (rank == -1) return *current->block;
  if (size_t(rank) >= blocks.size()) fail("the cluster has no block of rank %d", rank);
  if (blocks[rank].live == 0) fail("the block of rank %d has already left", rank);
  return blocks[rank];
}

void sync_warp() {
  run_together([](void* const*) {}, nullptr);
}

void sync_block(int number, int threads) {
  Barrier& barrier = current->block->barriers[number];
  if (!barrier.waiting.empty() && barrier.threads != threads) {
    fail("barrier %d is in use for %d threads, not %d", number, barrier.threads, threads);
  }
  barrier.threads = threads;
  barrier.waiting.push_back(current);
  release_full_barriers(*current->block);
  suspend("block barrier", number);
}

void sync_cluster() {
  at_cluster_barrier.push_back(current);
  release_full_barriers(*current->block);
  suspend("cluster barrier");
}

// Runs a launch. Returns a description of the first fault, or null.
extern "C" const char* executor_run(const Launch* request) {
  launch = request;
  fault.clear();
  const size_t cluster_blocks = launch->cluster_blocks;
  // The gap keeps an overrun from landing in the next block's memory.
  const size_t pitch = (launch->shared_bytes / 1024 + 256) * 1024;
  using Memory = std::unique_ptr<char, decltype(&std::free)>;
  const auto allocate = [](size_t bytes) {
    return Memory(static_cast<char*>(std::aligned_alloc(1024, bytes)), std::free);
  };
  const Memory shared = allocate(cluster_blocks * pitch);
  const Memory stacks = allocate(cluster_blocks * volume(launch->block) * kStackBytes);
  const size_t clusters = size_t(launch->grid.x) * launch->grid.y * launch->grid.z / cluster_blocks;
  for (size_t cluster = 0; cluster < clusters && fault.empty(); ++cluster) {
    run_cluster(cluster, stacks.get(), shared.get(), pitch);
  }
  return fault.empty() ? nullptr : fault.c_str();
}

}  // namespace executor
