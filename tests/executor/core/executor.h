// The executor's interface to the host versions of CUDA's built-ins and of kernels/ptx. Kernels are
// compiled with a check on every memory access; the code behind this header is not.
#pragma once

#include <cstddef>
#include <cstdint>

namespace executor {

struct Dim3 {
  unsigned x, y, z;
};

// scheduler.cpp
Dim3 thread_index();
Dim3 block_index();
Dim3 block_size();
Dim3 grid_size();
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
void sync_block(int barrier, int threads);  // 0 threads: all that have not returned
void sync_cluster();
void sync_warp();

// memory.cpp
void* dynamic_shared();
uint32_t shared_address(const void* pointer);
void wait_for_previous_kernel();
void prefetch(const void* source, int bytes);

// warp.cpp
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
float widen_half(uint16_t bits);
uint16_t round_to_half(float x);
uint16_t round_to_bfloat16(float x);
void load_matrices(uint32_t* pairs, const void* row, bool transposed);
void store_matrices(void* row, const uint32_t* pairs, bool transposed);
void transpose_matrices(uint32_t* transposed, const uint32_t* pairs);

// The accumulators are int for kInt8, and float otherwise.
enum Type { kHalf, kBFloat16, kInt8 };
void mma(void* sum, const uint32_t* left, const uint32_t* right, Type type);

struct Wgmma {
  void* sum;
  int columns;
  const uint32_t* left_registers;  // null where left_descriptor names the operand
  uint64_t left_descriptor, right_descriptor;
  bool left_transposed, right_transposed, add;
  Type type;
};
void wgmma(const Wgmma& product);

// async.cpp. A rank of -1 is the caller's own block.
void mbarrier_init(void* barrier, int arrivals);
void mbarrier_arrive(int rank, void* barrier, int expected_bytes);
bool mbarrier_is_complete(void* barrier, int parity, bool cluster_scope);
void mbarrier_wait(void* barrier, int parity, bool cluster_scope);
void deliver_bytes(int rank, void* target, const void* source, int bytes, void* barrier);
void deliver_float(int rank, float* target, float value, void* barrier);
void load_box(int rank, void* target, const void* map, const int* corner, void* barrier);
void store_box(const void* map, const int* corner, const void* source);
void mirror(int rank, const void* source, int bytes, void* barrier);

}  // namespace executor
