// The constants in the clock's own unit, and the bandwidth that a die's cores share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "sim/timed/abi.h"

namespace ubep::sim::timed {

using Time = int64_t;  // picoseconds
constexpr Time kUnknown = INT64_MAX;

struct Costs {
  explicit Costs(const ubep_constants& given)
      : constants(given),
        access(cycles(given.access_cycles)),
        issue(cycles(given.issue_cycles)),
        step(cycles(given.step_cycles)),
        event(cycles(given.event_cycles)),
        copy(cycles(given.copy_cycles)),
        vector(cycles(given.vector_cycles)),
        memory(nanoseconds(given.memory_ns)),
        launch(nanoseconds(given.launch_ns)),
        hops{nanoseconds(given.package_ns), nanoseconds(given.server_ns), nanoseconds(given.fabric_ns)} {}

  static Time nanoseconds(double count) { return Time(count * 1000 + 0.5); }
  static Time transfer(uint64_t bytes, double gbs) { return nanoseconds(double(bytes) / gbs); }
  Time cycles(double count) const { return nanoseconds(count / constants.clock_ghz); }

  const ubep_constants constants;
  const Time access, issue, step, event, copy, vector, memory, launch, hops[3];
};

// Serves whole transfers in the order in which they ask.
class Channel {
 public:
  struct Turn {
    Time begin, end;
  };

  Turn take(Time now, Time duration) {
    const Time begin = std::max(now, free_);
    return {begin, free_ = begin + duration};
  }

 private:
  Time free_ = 0;
};

}  // namespace ubep::sim::timed
