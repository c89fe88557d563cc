// Accesses to device memory.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// A predicated store. An `if` would become a branch, and the compiler schedules nothing across one.
template <class Element>
DEVICE void store_if(bool condition, Element& target, Element value) {
  if constexpr (kSame<Element, float>) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int(condition)),
        "l"(__cvta_generic_to_global(&target)), "f"(value));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int(condition)),
        "l"(__cvta_generic_to_global(&target)), "h"(value.bits));
  }
}

DEVICE void store_8_bytes_if(bool condition, void* target, const u32* words) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   int(condition)),
               "l"(__cvta_generic_to_global(target)), "r"(words[0]), "r"(words[1]));
}

DEVICE void store_16_bytes_if(bool condition, void* target, const u32* words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int(condition)),
      "l"(__cvta_generic_to_global(target)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
      "r"(words[3]));
}

// A predicated load. Returns the element's bits, or zero if the condition is false.
template <class Element>
DEVICE u32 load_bits_if(bool condition, const Element& source) {
  u32 bits = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u%3 %0, [%2]; }"
               : "+r"(bits)
               : "r"(int(condition)), "l"(__cvta_generic_to_global(&source)),
                 "n"(8 * sizeof(Element)));
  return bits;
}

// Advances a pointer with one addition that the compiler cannot rewrite. It would otherwise compute
// base + i * stride for each step, and either repeat those products or keep them all in registers.
template <class Element>
DEVICE void walk(Element*& pointer, i64 bytes) {
  asm volatile("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
  __builtin_assume(__isGlobal(pointer));
}

// Loads 16 bytes that will not be read again, and marks them to be evicted first from L2.
DEVICE void load_once(float (&x)[4], const float* source) {
  asm volatile("ld.global.cs.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "l"(__cvta_generic_to_global(source)));
}

// Loads 16 bytes that this kernel never writes, so that the load may be moved ahead of stores.
DEVICE void load_read_only(float (&x)[4], const float* source) {
  asm volatile("ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "l"(__cvta_generic_to_global(source)));
}

// Loads 16 bytes, and from 8.0 on has L2 fetch the aligned 256 bytes around them.
DEVICE void load_with_neighbours(u32 (&words)[4], const void* source) {
#if DRAGONRT_ARCH >= 80
#define PTX_LOAD "ld.global.L2::256B"
#else
#define PTX_LOAD "ld.global"
#endif
  asm volatile(PTX_LOAD ".v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(__cvta_generic_to_global(source)));
#undef PTX_LOAD
}

// Stores 16 bytes without allocating them in L1, for data that this SM will seldom read again.
DEVICE void store_past_l1(void* target, const u32* words) {
#if DRAGONRT_ARCH >= 70
#define PTX_STORE "st.global.L1::no_allocate"
#else
#define PTX_STORE "st.global"
#endif
  asm volatile(PTX_STORE ".v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(target)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#undef PTX_STORE
}

}  // namespace ptx
