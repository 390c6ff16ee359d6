#include "sim/aiv/device.h"

#include "sim/aiv/strict_core.h"

namespace ubep::sim::aiv {

class Device::State final : public Workers {
 public:
  World world;

  State(const Device& device, const Options& options)
      : world(options, kBlockBytes, kGranuleBytes), device_(device) {}

  void launch(int blocks, const std::function<void()>& kernel) {
    while (int(cores_.size()) < blocks) cores_.emplace_back(world, sites_, int(cores_.size()));
    for (int index = 0; index < blocks; ++index) cores_[index].begin_launch();
    blocks_ = blocks;
    kernel_ = &kernel;
    struct Leave {
      ~Leave() { Core::activate(nullptr); }
    } leave;
    world.run(*this, blocks);
  }

 private:
  void run(int worker) override {
    (*kernel_)();
    cores_[worker].end_launch();
  }

  void activate(int worker) override { Core::activate(&cores_[worker]); }

  std::string describe_waits() const override {
    std::string text;
    for (int index = 0; index < blocks_; ++index) text += cores_[index].describe_wait() + "\n";
    return text;
  }

  void stalled() override {
    if (device_.on_stall) device_.on_stall();
  }

  const Device& device_;
  Sites sites_;
  std::deque<StrictCore> cores_;
  int blocks_ = 0;
  const std::function<void()>* kernel_ = nullptr;
};

Device::Device(const Options& options) : state_(std::make_unique<State>(*this, options)) {}
Device::~Device() = default;

Memory& Device::memory() { return state_->world.memory; }
const std::string& Device::stall_report() const { return state_->world.stall_report; }

void Device::run(uint32_t blocks, const std::function<void()>& kernel) {
  // More would start only as cores came free, and a kernel whose blocks wait for each other would hang.
  if (blocks < 1 || blocks > kNumCores) {
    throw Violation("a launch has " + std::to_string(blocks) + " blocks; use 1 to " +
                    std::to_string(kNumCores));
  }
  state_->launch(int(blocks), kernel);
}

}  // namespace ubep::sim::aiv
