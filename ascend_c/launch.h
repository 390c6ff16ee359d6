// The one entry from host code into the kernels. kernels.asc defines it.
#pragma once

#include "ascend_c/staging.h"

namespace ubep::ascend {

// Queues one call on `context.plan.num_workers` vector cores.
void launch(const Context& context, const Staging& staging, const ubep_call& call, void* stream);

}  // namespace ubep::ascend
