// Workers as coroutines of one thread, each of which sleeps until a tick of its choosing.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <queue>
#include <vector>

#include "sim/coroutine.h"
#include "sim/timing.h"

namespace ubep::sim {

class Fibers {
 public:
  // Fibers that have not ended are dropped without unwinding, so none may own anything while it sleeps.
  void reset(std::function<void(int)> body);
  // Adds the next fiber, which will call `body` with its index.
  void spawn(Tick start);

  int num_live() const { return int(sleepers_.size()); }
  Tick next_tick() const { return sleepers_.empty() ? kNever : sleepers_.top().first; }
  int next_index() const { return sleepers_.top().second; }
  // Runs the next fiber until it sleeps or ends, and throws what it throws.
  void resume();

  // For the running fiber.
  void sleep_until(Tick tick);

 private:
  using Sleeper = std::pair<Tick, int>;

  void serve();

  std::function<void(int)> body_;
  std::deque<Coroutine> fibers_;
  Coroutine host_;
  std::priority_queue<Sleeper, std::vector<Sleeper>, std::greater<>> sleepers_;
  std::exception_ptr thrown_;
  int running_ = 0;
};

}  // namespace ubep::sim
