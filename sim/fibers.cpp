#include "sim/fibers.h"

#include <utility>

namespace ubep::sim {

void Fibers::reset(std::function<void(int)> body) {
  for (; !sleepers_.empty(); sleepers_.pop()) fibers_[sleepers_.top().second].restart();
  body_ = std::move(body);
}

void Fibers::spawn(Tick start) {
  if (sleepers_.size() == fibers_.size()) fibers_.emplace_back([this] { serve(); });
  sleepers_.push({start, num_live()});
}

void Fibers::resume() {
  running_ = next_index();
  sleepers_.pop();
  host_.switch_to(fibers_[running_]);
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
}

void Fibers::sleep_until(Tick tick) {
  sleepers_.push({tick, running_});
  fibers_[running_].switch_to(host_);
}

void Fibers::serve() {
  for (;;) {
    try {
      body_(running_);
    } catch (...) {
      thrown_ = std::current_exception();
    }
    fibers_[running_].switch_to(host_);
  }
}

}  // namespace ubep::sim
