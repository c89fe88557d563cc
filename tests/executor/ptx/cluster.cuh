// The host version of kernels/ptx/cluster.cuh.
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

inline void cluster_sync() { executor::sync_cluster(); }

}  // namespace ptx
