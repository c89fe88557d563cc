// TMA, the Tensor Memory Accelerator (9.0). A load counts its bytes on an mbarrier in the
// receiving block.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"

namespace ptx {

// The coordinates of a box's first element in a five-dimensional tensor map, innermost axis first.
struct Coordinates {
  int at[5];
};

#define PTX_CORNER(c) "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])

// Needed between an ordinary write to shared memory and its being read by TMA or wgmma. Either the
// writer runs it, or a thread that has since met the writer at a barrier.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Elements outside the tensor arrive as zeros.
DEVICE void load_box(void* target, const TensorMap& map, Coordinates corner, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), PTX_CORNER(corner)
      : "memory");
}

// One load whose data and barrier have the same offsets in each block of the mask.
DEVICE void multicast_box(void* target, const TensorMap& map, Coordinates corner, Mbarrier& barrier,
                          u16 rank_mask) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(
          shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "h"(rank_mask), PTX_CORNER(corner)
      : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, Coordinates corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               PTX_CORNER(corner)
               : "memory");
}

// Elements outside the tensor are dropped.
DEVICE void store_box(const TensorMap& map, Coordinates corner, const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(shared_address(source)), PTX_CORNER(corner)
      : "memory");
}

// Waits until this thread's TMA stores have read their source, so that it may be overwritten.
DEVICE void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Copies shared memory to the same offset in block `rank`, and counts the bytes on its `barrier`.
DEVICE void copy_to_block(int rank, const void* source, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(cluster_address(source, rank)),
      "r"(shared_address(source)), "r"(bytes), "r"(cluster_address(&barrier, rank))
      : "memory");
}

#undef PTX_CORNER

}  // namespace ptx
