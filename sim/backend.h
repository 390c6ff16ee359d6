// A back end that runs kernels in a simulator, on windows that the processes of one host share. A launch
// returns when it is done.
#pragma once

#include <algorithm>
#include <cstdio>

#include "common/host/backend.h"
#include "common/host/watchdog.h"
#include "sim/options.h"
#include "sim/tensors.h"

namespace ubep::sim {

// As large as any link's block, and aligned to that.
struct alignas(512) Line {
  uint32_t words[128];
};

inline std::vector<Line> zeroed(uint64_t bytes) {
  return std::vector<Line>((bytes + sizeof(Line) - 1) / sizeof(Line));
}

// For messages: what runs a worker in this simulator, and what several are called.
struct Wording {
  const char *simulated, *workers;
};

template <class Device>
class SimulatorBackend : public host::Backend {
 public:
  SimulatorBackend(Context& context, const host::Setup& setup, Wording wording,
                   uint64_t bytes_behind_lock = 0)
      : context_(context),
        device_(options_of_rank(context.plan.rank)),
        wording_(wording),
        // The line after a window holds its lock.
        windows_(context.plan.rank, context.plan.num_ranks,
                 context.layout.window_bytes + sizeof(Line) + bytes_behind_lock),
        watchdog_(context, windows_, setup.interrupt),
        private_memory_(zeroed(context.layout.private_bytes)),
        status_(zeroed(context.layout.status_bytes)) {
    const Layout& layout = context.layout;
    context.window = windows_.own();
    context.private_memory = reinterpret_cast<Address>(private_memory_.data());
    context.status = reinterpret_cast<Address>(status_.data());
    device_.memory.add({"private memory", context.private_memory, layout.tables});
    device_.memory.add({"the tables", context.tables(), layout.private_bytes - layout.tables});
    device_.memory.add({"the status", context.status, layout.status_bytes});
    device_.on_stall = [this] { watchdog_.check(); };
  }

  ubep_ipc_handle share() override { return windows_.share(); }
  uint32_t* status() override { return status_[0].words; }

  // The error words are a region of their own, since polling one says nothing about the headers after it.
  std::vector<Address> connect(const ubep_ipc_handle* ipc_handles) override {
    mapped_ = windows_.connect(ipc_handles);
    const uint64_t bytes = context_.layout.window_bytes, headers = context_.layout.headers;
    for (size_t rank = 0; rank < mapped_.size(); ++rank) {
      const Address window = mapped_[rank];
      uint32_t* lock = reinterpret_cast<uint32_t*>(window + bytes);
      device_.memory.add({"the error words of rank " + std::to_string(rank), window, headers, true, lock});
      device_.memory.add(
          {"the window of rank " + std::to_string(rank), window + headers, bytes - headers, true, lock});
    }
    return mapped_;
  }

  void disconnect() override {
    for (const Address window : mapped_) {
      device_.memory.remove(window);
      device_.memory.remove(window + context_.layout.headers);
    }
    windows_.unmap_all();
  }

  void prepare(const std::vector<uint32_t>& tables) override {
    std::copy(tables.begin(), tables.end(), reinterpret_cast<uint32_t*>(context_.tables()));
    const uint32_t* own = &tables[context_.layout.index.first_expert + context_.plan.rank];
    num_local_experts_ = own[1] - own[0];
    launch(host::kPrepareCall, 0);
  }

  void launch(const ubep_call& call, uint64_t) override {
    if (!violation_.empty()) throw Violation(violation_);
    device_.memory.find(context_.tables(), 1, false)->writable = call.operation == UBEP_PLACE;
    const Tensors tensors(device_.memory, context_, call, num_local_experts_);
    try {
      call.part == UBEP_WHOLE || call.part == UBEP_FINISH ? run_kernel(call) : run_start(call);
    } catch (const Violation& violation) {
      violation_ = std::string("the simulator of ") + wording_.simulated + " stopped rank " +
                   std::to_string(context_.plan.rank) + ": " + violation.what();
      throw Violation(violation_);
    }
    watchdog_.end_launch(call);
    explain_timeout();
  }

 protected:
  virtual void run_kernel(const ubep_call& call) = 0;

  const Context& context_;
  Device device_;

 private:
  // Ranks that drew the same delays would move in step.
  static Options options_of_rank(int rank) {
    Options options = Options::from_environment();
    options.seed = options.seed * UBEP_MAX_RANKS + (options.seed >> 54) + rank;
    return options;
  }

  // The finish may come any time later, so a core that waited for a peer would run until then.
  void run_start(const ubep_call& call) {
    const Region& window = *device_.memory.find(context_.window + context_.layout.headers, 1, true);
    window.was_read = false;
    run_kernel(call);
    if (window.was_read && status()[kStatusFault] == 0)
      throw Violation("the start of a split call reads what peers send; leave that to its finish");
  }

  void explain_timeout() {
    const uint32_t line = status()[0];
    if (line == 0 || device_.stall_report.empty()) return;
    if (reinterpret_cast<ubep_fault*>(context_.status_fault(int(line) - 1))->kind != UBEP_TIMEOUT) return;
    std::fprintf(stderr, "ubep: the %s of rank %d when a deadline passed:\n%s", wording_.workers,
                 context_.plan.rank, device_.stall_report.c_str());
  }

  const Wording wording_;
  host::SharedWindows windows_;
  host::Watchdog watchdog_;
  std::vector<Address> mapped_;
  std::vector<Line> private_memory_, status_;
  uint64_t num_local_experts_ = 0;
  std::string violation_;  // the kernel stopped halfway, so the buffer cannot go on
};

}  // namespace ubep::sim
