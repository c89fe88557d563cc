// The host version of kernels/ptx/registers.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

template <int kRegisters>
void shrink_registers() {}

template <int kRegisters>
void grow_registers() {}

}  // namespace ptx
