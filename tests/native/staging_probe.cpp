// Draws UB for a plan, so that the tests can try sizes whose windows would not fit in memory.
#include "ascend_c/make_staging.h"
#include "common/host/make_layout.h"

// The elements in a tile, or 0 if the plan is refused.
extern "C" int tile_elements(const ubep_plan* plan) {
  ubep::Context context{};
  context.plan = *plan;
  context.layout = ubep::host::make_layout(*plan);
  try {
    return ubep::ascend::make_staging(context).tile_elements;
  } catch (const std::runtime_error&) {
    return 0;
  }
}
