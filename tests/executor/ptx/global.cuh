// The host version of kernels/ptx/global.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

template <class Element>
void store_if(bool condition, Element& target, Element value) {
  if (condition) target = value;
}

}  // namespace ptx
