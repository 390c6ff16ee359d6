// Workers as coroutines of one thread, each of which sleeps until a tick of its choosing.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <queue>
#include <vector>

#include "sim/timing.h"

namespace ubep::sim {

class Fibers {
 public:
  Fibers();
  ~Fibers();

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
  struct Fiber;
  using Sleeper = std::pair<Tick, int>;

  static void enter(unsigned high, unsigned low);
  void leave();

  std::function<void(int)> body_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  const std::unique_ptr<Fiber> host_;
  std::priority_queue<Sleeper, std::vector<Sleeper>, std::greater<>> sleepers_;
  std::exception_ptr thrown_;
  int running_ = 0;
};

}  // namespace ubep::sim
