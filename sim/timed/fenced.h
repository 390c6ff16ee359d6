// The step of the paper's ablation that has its three groups but no flag in the data.
#pragma once

#include "ascend_c/staging.h"

namespace ubep::sim::timed {

// As ascend::launch.
void launch_fenced(const Context& context, const ascend::Staging& staging, const ubep_call& call,
                   void* stream);

}  // namespace ubep::sim::timed
