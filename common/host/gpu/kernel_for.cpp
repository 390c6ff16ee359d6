// Joins the four builds of a vendor's kernels file.
#include "common/host/gpu/kernels.h"
#include "common/host/gpu/runtime.h"
#include "common/policies.h"

const void* ubep::gpu::kernel_for(int protocol) {
  return protocol == UBEP_TFF  ? kernel_of<Tff>()
         : protocol == UBEP_DC ? kernel_of<Dc>()
         : protocol == UBEP_SP ? kernel_of<Sp>()
                               : kernel_of<Bsp>();
}
