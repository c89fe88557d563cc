// Mbarriers, bulk copies and TMA. Here a copy is already complete when its instruction returns.
#include <cstring>

#include "core/state.h"

namespace executor {
namespace {

// The executor's own tensor map, as device.py encodes it.
struct TensorMap {
  uint64_t address, item_bytes, rank;
  uint64_t sizes[5], strides[5];
  uint32_t box[5];
};

Mbarrier& mbarrier_at(Block& block, const void* barrier) {
  const auto found = block.mbarriers.find(shared_address(barrier));
  if (found == block.mbarriers.end()) fail("no mbarrier was made at %u", shared_address(barrier));
  return found->second;
}

void count(Block& block, const void* address, int arrivals, long bytes) {
  Mbarrier& barrier = mbarrier_at(block, address);
  barrier.signalled_from_afar |= &block != current->block;
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending < 0) fail("more arrivals than the mbarrier's %d", barrier.arrivals);
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.arrivals;
  barrier.phase ^= 1;
  wake_all(barrier.waiting);
}

// Calls copy(shared, global, bytes) for each element; `global` is null outside the tensor.
template <class Copy>
size_t each_element(Block& block, const void* tile, const void* encoded, const int* corner,
                    const char* access, Copy copy) {
  TensorMap map;
  std::memcpy(&map, encoded, sizeof map);
  size_t elements = 1;
  for (size_t axis = 0; axis < map.rank; ++axis) elements *= map.box[axis];
  const uint32_t start = shared_address(tile);
  const bool swizzled = map.box[0] * map.item_bytes == 128;
  shared_pointer(block, start, elements * map.item_bytes, swizzled ? 1024 : 128);
  bool any_in_tensor = false;
  for (size_t i = 0; i < elements; ++i) {
    uint64_t address = map.address;
    bool in_tensor = true;
    for (size_t axis = 0, rest = i; axis < map.rank; rest /= map.box[axis++]) {
      const int64_t index = corner[axis] + int64_t(rest % map.box[axis]);
      in_tensor &= uint64_t(index) < map.sizes[axis];
      address += index * map.strides[axis];
    }
    any_in_tensor |= in_tensor;
    if (in_tensor) check_global(address, map.item_bytes, access);
    const uint32_t target = start + i * map.item_bytes;
    copy(shared_pointer(block, swizzled ? swizzle(target) : target, map.item_bytes, 1),
         in_tensor ? reinterpret_cast<char*>(address) : nullptr, map.item_bytes);
  }
  if (!any_in_tensor) check_global(map.address, 1, "TMA, at its base for a box wholly outside,");
  return elements * map.item_bytes;
}

}  // namespace

void mbarrier_init(void* barrier, int arrivals) {
  shared_pointer(*current->block, shared_address(barrier), 8, 8);
  current->block->mbarriers[shared_address(barrier)] = {arrivals, arrivals};
}

void mbarrier_arrive(int rank, void* barrier, int expected_bytes) {
  count(block_of_rank(rank), barrier, 1, expected_bytes);
}

bool mbarrier_is_complete(void* address, int parity, bool cluster_scope) {
  const Mbarrier& barrier = mbarrier_at(*current->block, address);
  if (barrier.signalled_from_afar && !cluster_scope) fail("a wait that needs the cluster's scope");
  return barrier.phase != parity;
}

void mbarrier_wait(void* address, int parity, bool cluster_scope) {
  Mbarrier& barrier = mbarrier_at(*current->block, address);
  while (!mbarrier_is_complete(address, parity, cluster_scope)) {
    barrier.waiting.push_back(current);
    suspend("the mbarrier at", shared_address(address) - kSharedBase);
  }
}

void deliver_bytes(int rank, void* target, const void* source, int bytes, void* barrier) {
  if ((uintptr_t(source) | bytes) % 16) fail("a misaligned bulk load of %d bytes", bytes);
  if (!in_kernel_image(uintptr_t(source))) check_global(uintptr_t(source), bytes, "bulk load");
  Block& block = block_of_rank(rank);
  std::memcpy(shared_pointer(block, shared_address(target), bytes, 16), source, bytes);
  count(block, barrier, 0, -bytes);
}

void deliver_float(int rank, float* target, float value, void* barrier) {
  Block& block = block_of_rank(rank);
  std::memcpy(shared_pointer(block, shared_address(target), 4, 4), &value, 4);
  count(block, barrier, 0, -4);
}

void load_box(int rank, void* target, const void* map, const int* corner, void* barrier) {
  Block& block = block_of_rank(rank);
  const long bytes = each_element(
      block, target, map, corner, "TMA load", [](char* shared, char* global, size_t n) {
        global ? std::memcpy(shared, global, n) : std::memset(shared, 0, n);
      });
  count(block, barrier, 0, -bytes);
}

void store_box(const void* map, const int* corner, const void* source) {
  each_element(*current->block, source, map, corner, "TMA store",
               [](char* shared, char* global, size_t n) {
                 if (global) std::memcpy(global, shared, n);
               });
}

void mirror(int rank, const void* source, int bytes, void* barrier) {
  if (bytes % 16) fail("a bulk copy of %d bytes, which is no multiple of 16", bytes);
  Block& block = block_of_rank(rank);
  std::memcpy(shared_pointer(block, shared_address(source), bytes, 16), source, bytes);
  count(block, barrier, 0, -bytes);
}

}  // namespace executor
