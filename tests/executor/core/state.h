// The state of a launch, shared by the executor's source files.
#pragma once

#include <csetjmp>
#include <map>
#include <vector>

#include "core/executor.h"

namespace executor {

struct Block;
struct Warp;

struct Thread {
  Dim3 index;
  int lane;
  Warp* warp;
  Block* block;
  char* stack;
  bool started = false, returned = false, waited_for_previous_kernel = false;
  const char* waits_for = nullptr;
  long waits_at = 0;
  jmp_buf context;
};

// Executes a warp-wide instruction on each lane's arguments, which are null once it has returned.
using WarpInstruction = void (*)(void* const* arguments);

struct Warp {
  Thread* lanes[32] = {};
  uint32_t ready = 0, live = 0, gathered = 0;
  WarpInstruction instruction = nullptr;
  void* arguments[32] = {};
};

struct Barrier {
  std::vector<Thread*> waiting;
  int threads = 0;
};

struct Mbarrier {
  int arrivals, pending;
  long bytes = 0;
  int phase = 0;
  bool signalled_from_afar = false;  // by another block
  std::vector<Thread*> waiting;
};

struct Block {
  Dim3 index;
  int live = 0;
  char* shared = nullptr;
  Barrier barriers[16];
  std::map<uint32_t, Mbarrier> mbarriers;  // by shared address
};

struct Range {
  uintptr_t begin, end;
};

// Filled in by device.py.
struct Launch {
  void (*kernel)(const char* arguments);
  const char* arguments;
  Dim3 grid, block;
  unsigned cluster_blocks, shared_bytes;
  bool pdl;
  const Range* arrays;  // sorted
  size_t array_count;
};

constexpr size_t kStackBytes = 128 << 10;
// Where dynamic shared memory starts on Hopper.
constexpr uint32_t kSharedBase = 1024;

extern const Launch* launch;
extern Thread* current;

// scheduler.cpp
void suspend(const char* reason, long address = 0);
void wake_all(std::vector<Thread*>& threads);
void run_together(WarpInstruction instruction, void* arguments);
Block& block_of_rank(int rank);

// memory.cpp
bool in_kernel_image(uintptr_t address);
void check_global(uintptr_t address, size_t bytes, const char* access);
char* shared_pointer(const Block& block, uint32_t address, size_t bytes, size_t alignment);

// The 128-byte swizzle acts on addresses: bits 7 to 9 flip bits 4 to 6.
inline uint32_t swizzle(uint32_t address) { return address ^ (address >> 3 & 0x70); }

}  // namespace executor
