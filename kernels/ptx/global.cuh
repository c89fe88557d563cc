// Accesses to device memory.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// A predicated store. Written as `if`, it becomes a branch, and nothing is scheduled across it.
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

}  // namespace ptx
