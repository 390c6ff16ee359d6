// The kernels: one for each protocol, in which every warp is a worker.
#include "cuda/gpu.cuh"

// After the qualifier that gpu.cuh defines.
#include "common/simt/kernel.h"

namespace ubep::gpu {
namespace {

// One block to an SM, whose registers then hold a warp's whole state and its loads in flight.
template <class Policy>
__global__ __launch_bounds__(simt::kBlockThreads,
                             1) void ubep_kernel(const __grid_constant__ Context context,
                                                 const __grid_constant__ simt::Staging staging,
                                                 const __grid_constant__ ubep_call call) {
  extern __shared__ simt::Chunk shared_memory[];
  simt::run_block<cuda::Gpu, Policy>(context, staging, call, reinterpret_cast<Address>(shared_memory));
}

}  // namespace

const void* kernel_for(int protocol) {
  return reinterpret_cast<const void*>(protocol == UBEP_TFF  ? ubep_kernel<Tff>
                                       : protocol == UBEP_DC ? ubep_kernel<Dc>
                                       : protocol == UBEP_SP ? ubep_kernel<Sp>
                                                             : ubep_kernel<Bsp>);
}

}  // namespace ubep::gpu
