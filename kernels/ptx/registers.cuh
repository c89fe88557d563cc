// setmaxnreg: moves registers between warpgroups (9.0a). All of a warpgroup's threads call it.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
