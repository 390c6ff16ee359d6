#include "sim/simt/kernels.h"

#include "common/simt/kernel.h"
#include "sim/simt/gpu.h"

namespace ubep::sim::simt {
namespace {

template <class Gpu>
auto body_for(int protocol) {
  using ubep::simt::run_block;
  static_assert(UBEP_TFF == 0 && UBEP_DC == 1 && UBEP_SP == 2 && UBEP_BSP == 3);
  constexpr decltype(&run_block<Gpu, Tff>) kBodies[] = {run_block<Gpu, Tff>, run_block<Gpu, Dc>,
                                                        run_block<Gpu, Sp>, run_block<Gpu, Bsp>};
  return kBodies[protocol];
}

}  // namespace

Kernel make_kernel(int lanes, const Context& context, const ubep::simt::Staging& staging,
                   const ubep_call& call) {
  const auto body =
      lanes == 32 ? body_for<Gpu<32>>(context.plan.protocol) : body_for<Gpu<64>>(context.plan.protocol);
  return [=](uint64_t shared_memory) { body(context, staging, call, shared_memory); };
}

}  // namespace ubep::sim::simt
