// Checks every access that a kernel makes.
//
// Kernels are compiled with -fsanitize=thread, which calls a function before each load and store,
// but are linked against these functions in place of the sanitizer's library.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "core/state.h"

namespace executor {
namespace {

bool inside(uintptr_t address, size_t bytes, const void* begin, size_t size) {
  return address >= uintptr_t(begin) && address + bytes <= uintptr_t(begin) + size;
}

bool in_array(uintptr_t address, size_t bytes) {
  const Range* after =
      std::upper_bound(launch->arrays, launch->arrays + launch->array_count, address,
                       [](uintptr_t address, const Range& range) { return address < range.begin; });
  return after != launch->arrays && address + bytes <= after[-1].end;
}

void check_order(const char* access) {
  if (launch->pdl && !current->waited_for_previous_kernel) {
    fail("%s before the wait for the previous kernel", access);
  }
}

inline void check(const void* pointer, size_t bytes, const char* access) {
  const uintptr_t address = uintptr_t(pointer);
  const char* shared = current->block->shared;
  if (inside(address, bytes, current->stack, kStackBytes)) return;
  if (inside(address, bytes, shared, launch->shared_bytes)) return;
  if (in_array(address, bytes)) return check_order(access);
  if (in_kernel_image(address)) return;
  if (inside(address, 0, shared - 1024, launch->shared_bytes + (128 << 10))) {
    fail("%s of %zu bytes outside shared memory, at %td of %u", access, bytes,
         static_cast<const char*>(pointer) - shared, launch->shared_bytes);
  }
  check_global(address, bytes, access);
}

}  // namespace

// Whether the address is in the kernel's own shared library, where the compiler puts its constants.
bool in_kernel_image(uintptr_t address) {
  Dl_info data, code;
  return dladdr(reinterpret_cast<void*>(address), &data) &&
         dladdr(reinterpret_cast<void*>(launch->kernel), &code) && data.dli_fbase == code.dli_fbase;
}

void check_global(uintptr_t address, size_t bytes, const char* access) {
  if (!in_array(address, bytes)) {
    fail("%s of %zu bytes outside every array, at %#zx", access, bytes, size_t(address));
  }
  check_order(access);
}

void wait_for_previous_kernel() { current->waited_for_previous_kernel = true; }

void prefetch(const void* source, int bytes) {
  if ((uintptr_t(source) | bytes) % 16 || !in_array(uintptr_t(source), bytes)) {
    fail("prefetch of %d bytes at %p, misaligned or outside every array", bytes, source);
  }
}

void* dynamic_shared() { return current->block->shared; }

uint32_t shared_address(const void* pointer) {
  return uint32_t(static_cast<const char*>(pointer) - current->block->shared) + kSharedBase;
}

char* shared_pointer(const Block& block, uint32_t address, size_t bytes, size_t alignment) {
  const size_t offset = address - kSharedBase;
  if (offset + bytes > launch->shared_bytes) {
    fail("access of %zu bytes outside shared memory, at %d of %u", bytes, int(offset),
         launch->shared_bytes);
  }
  if (address % alignment) fail("shared address %u is no multiple of %zu", address, alignment);
  return block.shared + offset;
}

#define HOOKS(prefix, bytes)                                                          \
  void __tsan_##prefix##read##bytes(void* pointer) { check(pointer, bytes, "load"); } \
  void __tsan_##prefix##write##bytes(void* pointer) { check(pointer, bytes, "store"); }

extern "C" {
// clang-format off
HOOKS(, 1) HOOKS(, 2) HOOKS(, 4) HOOKS(, 8) HOOKS(, 16)
HOOKS(unaligned_, 2) HOOKS(unaligned_, 4) HOOKS(unaligned_, 8) HOOKS(unaligned_, 16)
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_read_range(void* pointer, size_t bytes) { check(pointer, bytes, "load"); }
void __tsan_write_range(void* pointer, size_t bytes) { check(pointer, bytes, "store"); }
// clang-format on

void* __tsan_memmove(void* target, const void* source, size_t bytes) {
  check(source, bytes, "load");
  check(target, bytes, "store");
  return std::memmove(target, source, bytes);
}

void* __tsan_memcpy(void* target, const void* source, size_t bytes) {
  return __tsan_memmove(target, source, bytes);
}

void* __tsan_memset(void* target, int value, size_t bytes) {
  check(target, bytes, "store");
  return std::memset(target, value, bytes);
}

void executor_read_argument(void* target, const char* source, size_t bytes) {
  std::memcpy(target, source, bytes);
}

// -fsanitize=alignment calls this for a misaligned access.
void __ubsan_handle_type_mismatch_v1(void*, void* pointer) {
  fail("misaligned access at %p", pointer);
}
}

}  // namespace executor
