// What a user can set about a model, and how a model says no.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace ubep::sim {

struct Options {
  uint64_t seed = 0;  // of the order in which workers run and blocks land
  bool tear = false;  // blocks land in pieces

  // Reads UBEP_SIM_SEED and UBEP_SIM_TEAR, and throws if either has a bad value.
  static Options from_environment();
};

// A kernel has broken a rule.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace ubep::sim
