// The host version of kernels/ptx/schedule.cuh.
#pragma once

namespace ptx {

inline void stop_reordering() {}

}  // namespace ptx
