#include "kernel_operator.h"

#define UBEP_FN inline

#include "ascend_c/worker.h"
#include "sim/timed/fenced.h"

namespace ubep::sim::timed {
namespace {

// The trailer's flag vouches for the row. Without atomic blocks, a vector core lets a flag leave only when
// all of its earlier stores have landed.
struct Fenced : Bsp {
  static constexpr bool kBarriers = false;
};

void kernel(Context context, ascend::Staging staging, ubep_call call) {
  ascend::run_core<Fenced>(context, staging, call);
}

}  // namespace

void launch_fenced(const Context& context, const ascend::Staging& staging, const ubep_call& call,
                   void* stream) {
  UBEP_LAUNCH(kernel, uint32_t(context.plan.num_workers), stream)(context, staging, call);
}

}  // namespace ubep::sim::timed
