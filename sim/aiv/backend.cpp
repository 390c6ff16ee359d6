// The ascend-sim back end: the Ascend kernels in the model, on windows that the processes of one host share.
// A launch returns when it is done.
#include "common/host/backend.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "ascend_c/launch.h"
#include "ascend_c/make_staging.h"
#include "cpu/windows.h"
#include "sim/aiv/device.h"
#include "sim/tensors.h"

namespace ubep::sim::aiv {
namespace {

struct alignas(512) Block {
  uint32_t words[128];
};

std::vector<Block> zeroed(uint64_t bytes) {
  return std::vector<Block>((bytes + sizeof(Block) - 1) / sizeof(Block));
}

// Ranks that drew the same delays would move in step.
Options options_of_rank(int rank) {
  Options options = Options::from_environment();
  options.seed = options.seed * UBEP_MAX_RANKS + (options.seed >> 54) + rank;
  return options;
}

class Backend final : public host::Backend {
 public:
  Backend(Context& context, const host::Setup& setup)
      : context_(context),
        staging_(ascend::make_staging(context)),
        device_(options_of_rank(context.plan.rank)),
        // The block after a window holds its lock.
        windows_(context.plan.rank, context.plan.num_ranks, context.layout.window_bytes + sizeof(Block)),
        private_memory_(zeroed(context.layout.private_bytes)),
        status_(zeroed(context.layout.status_bytes)) {
    context.window = windows_.own();
    context.private_memory = reinterpret_cast<Address>(private_memory_.data());
    context.status = reinterpret_cast<Address>(status_.data());
    device_.memory().add({"private memory", context.private_memory, context.layout.private_bytes});
    device_.memory().add({"the status", context.status, context.layout.status_bytes});
    // Nothing can stop a kernel but its deadline, so an interruption brings that forward.
    device_.on_stall = [this, interrupt = setup.interrupt]() -> int64_t {
      is_interrupted_ = is_interrupted_ || interrupt() != 0;
      return is_interrupted_ ? context_.plan.timeout_ns : 0;
    };
  }

  ubep_ticket share() override { return windows_.share(); }
  const uint32_t* status() const override { return status_[0].words; }

  std::vector<Address> connect(const ubep_ticket* tickets) override {
    mapped_ = windows_.connect(tickets);
    const uint64_t bytes = context_.layout.window_bytes;
    for (size_t rank = 0; rank < mapped_.size(); ++rank) {
      device_.memory().add({"the window of rank " + std::to_string(rank), mapped_[rank], bytes, true,
                            reinterpret_cast<uint32_t*>(mapped_[rank] + bytes)});
    }
    return mapped_;
  }

  void disconnect() override {
    for (const Address window : mapped_) device_.memory().remove(window);
    windows_.disconnect();
  }

  void prepare(const std::vector<uint32_t>& tables) override {
    std::copy(tables.begin(), tables.end(), reinterpret_cast<uint32_t*>(context_.tables()));
    const uint32_t* own = &tables[context_.layout.index.first_expert + context_.plan.rank];
    num_local_experts_ = own[1] - own[0];
    ubep_call call{};
    call.operation = UBEP_PREPARE;
    launch(call, 0);
  }

  void launch(const ubep_call& call, uint64_t) override {
    if (!violation_.empty()) throw Violation(violation_);
    const Tensors tensors(device_.memory(), context_, call, num_local_experts_);
    is_interrupted_ = false;
    try {
      ascend::launch(context_, staging_, call, &device_);
    } catch (const Violation& violation) {
      violation_ = "the model of the vector core stopped rank " + std::to_string(context_.plan.rank) + ": " +
                   violation.what();
      throw Violation(violation_);
    }
    explain_timeout();
  }

 private:
  void explain_timeout() {
    const uint32_t line = status()[0];
    if (line == 0 || device_.stall_report().empty()) return;
    auto& fault = *reinterpret_cast<ubep_fault*>(context_.status_fault(int(line) - 1));
    if (fault.kind != UBEP_TIMEOUT) return;
    if (is_interrupted_) {
      fault.kind = UBEP_INTERRUPTED;
    } else {
      std::fprintf(stderr, "ubep: the cores of rank %d when a deadline passed:\n%s", context_.plan.rank,
                   device_.stall_report().c_str());
    }
  }

  const Context& context_;
  const ascend::Staging staging_;
  Device device_;
  cpu::Windows windows_;
  std::vector<Address> mapped_;
  std::vector<Block> private_memory_, status_;
  uint64_t num_local_experts_ = 0;
  std::string violation_;  // the kernel stopped halfway, so the buffer cannot go on
  bool is_interrupted_ = false;
};

}  // namespace

void enqueue(void* stream, uint32_t blocks, std::function<void()> kernel) {
  static_cast<Device*>(stream)->run(blocks, kernel);
}

}  // namespace ubep::sim::aiv

namespace ubep::host {

ubep_device describe(int) {
  ubep_device device{};
  device.fabric = cpu::host_identity();
  device.process = getpid();
  device.free_bytes = cpu::available_bytes();
  device.num_workers = sim::aiv::kNumCores;
  std::snprintf(device.name, sizeof device.name, "model of an Ascend A3 die");
  return device;
}

std::unique_ptr<Backend> make_backend(Context& context, const Setup& setup) {
  return std::make_unique<sim::aiv::Backend>(context, setup);
}

}  // namespace ubep::host
