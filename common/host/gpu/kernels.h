// A vendor's kernels file is compiled once for each protocol, so that the four builds can run side by side.
#pragma once

namespace ubep::gpu {

// Each of those builds defines it for its own UBEP_POLICY.
template <class Policy>
const void* kernel_of();

}  // namespace ubep::gpu
