// What a waiting thread does besides polling: gives up the core, and looks for reasons to stop.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "common/abi.h"
#include "cpu/windows.h"

namespace ubep::cpu {

class Lookout {
 public:
  Lookout(const Windows& windows, ubep_interrupt interrupt) : windows_(windows), interrupt_(interrupt) {}

  void begin_call() { interrupted_.store(false, std::memory_order_relaxed); }

  // Only the thread that made the call may run the interrupt check; the others learn of it from that one.
  int idle(bool calling_thread, int peer, int64_t waited_ns) {
    // A yield costs well under a microsecond on a core of one's own, and lets a peer run on a shared one.
    if (waited_ns < kPatienceNs) {
      std::this_thread::yield();
      return 0;
    }
    // Sleeping adds about 3% to a wait.
    std::this_thread::sleep_for(std::chrono::nanoseconds(std::min(waited_ns / 32, kLongestSleepNs)));
    if (waited_ns < kSuspicionNs) return 0;
    if (calling_thread && !interrupted_ && interrupt_() != 0) interrupted_ = true;
    if (interrupted_) return UBEP_INTERRUPTED;
    return windows_.is_gone(peer) ? UBEP_PEER_GONE : 0;
  }

 private:
  static constexpr int64_t kPatienceNs = 3'000'000;
  static constexpr int64_t kSuspicionNs = 50'000'000;
  static constexpr int64_t kLongestSleepNs = 5'000'000;

  const Windows& windows_;
  const ubep_interrupt interrupt_;
  std::atomic<bool> interrupted_{false};
};

}  // namespace ubep::cpu
