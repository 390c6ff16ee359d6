// Checks, on behalf of a call that waits, for reasons to stop, and sets its workers' abort flag.
#pragma once

#include "common/host/abort_flag.h"
#include "common/host/shared_windows.h"

namespace ubep::host {

class Watchdog {
 public:
  Watchdog(const Context& context, SharedWindows& windows, ubep_interrupt interrupt)
      : context_(context), windows_(windows), interrupt_(interrupt) {}

  // Only on the thread that made the call, since no other may run the interrupt check.
  void check() {
    if (abort_flag_set_) return;
    if (interrupt_() != 0) return set_abort_flag(UBEP_INTERRUPTED, context_.plan.rank);
    if (const int peer = windows_.find_gone(started_); peer >= 0) set_abort_flag(UBEP_PEER_GONE, peer);
  }

  // A call may finish in spite of the abort flag, which must then not fail the next.
  void end_launch(const ubep_call& call) {
    if (call.operation != UBEP_DISPATCH && call.operation != UBEP_COMBINE) return;
    if (!started_ && call.part != UBEP_AHEAD) windows_.count_call();
    started_ = call.part == UBEP_START || call.part == UBEP_ANNOUNCE;
    if (abort_flag_set_) set_abort_flag(0, 0);
  }

 private:
  void set_abort_flag(int kind, int peer) {
    host::set_abort_flag(context_.plan, reinterpret_cast<uint32_t*>(context_.status), kind, peer);
    abort_flag_set_ = kind != 0;
  }

  const Context& context_;
  SharedWindows& windows_;
  const ubep_interrupt interrupt_;
  bool abort_flag_set_ = false, started_ = false;
};

}  // namespace ubep::host
