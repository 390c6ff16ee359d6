// How long things take. A tick is no unit of real time: the delays are drawn to expose missing order.
#pragma once

#include <algorithm>
#include <cstdint>

namespace ubep::sim {

using Tick = uint64_t;
constexpr Tick kNever = UINT64_MAX;

class Timing {
 public:
  // Long enough for a rank to do all that it can without what is late.
  static constexpr Tick kLate = 2048;

  explicit Timing(uint64_t seed) : state_(seed) {}

  // SplitMix64, which unlike the standard distributions is the same with every compiler.
  uint32_t below(uint64_t limit) {
    uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return uint32_t(((bits ^ bits >> 31) >> 32) * limit >> 32);
  }
  bool one_in(uint32_t count) { return below(count) == 0; }

  Tick start() { return one_in(8) ? below(kLate) : below(64); }
  // A worker's, from one access to global memory to the next.
  Tick step() { return one_in(128) ? below(kLate / 2) : 1 + below(8); }
  // After so many polls in vain.
  Tick back_off(uint32_t polls) { return below(Tick(16) << std::min(polls, 5u)); }

  // From a write to its first block. Short writes are quicker, so that they overtake.
  Tick latency(bool is_short) { return 2 + below(is_short ? 32 : 128); }
  // From there to the write's last block but one.
  Tick spread() { return below(256); }
  bool has_straggler(bool is_short) { return one_in(is_short ? 16 : 6); }
  Tick straggle() { return kLate + below(kLate); }

 private:
  uint64_t state_;
};

}  // namespace ubep::sim
