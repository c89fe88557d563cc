// The host version of kernels/ptx/global.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

template <class Element>
void store_if(bool condition, Element& target, Element value) {
  if (condition) target = value;
}

inline void store_past_l1(void* target, const u32* words) {
  struct alignas(16) Words {
    u32 at[4];
  };
  *static_cast<Words*>(target) = {words[0], words[1], words[2], words[3]};
}

}  // namespace ptx
