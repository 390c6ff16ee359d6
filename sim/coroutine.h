// A stack of its own, and a quick switch between stacks.
#pragma once

#include <setjmp.h>

#include <functional>

namespace ubep::sim {

class Coroutine {
 public:
  // Stands for whatever stack is running when it is switched away from.
  Coroutine() = default;
  // `body` never returns or throws; it switches away.
  explicit Coroutine(std::function<void()> body);
  ~Coroutine();
  Coroutine(const Coroutine&) = delete;

  // Call it on the running one. Returns when something switches back.
  void switch_to(Coroutine& next);
  // The next switch to it starts `body` again. Its stack is dropped without unwinding.
  void restart() { started_ = false; }

 private:
  static void enter(unsigned high, unsigned low);
  void start();

  jmp_buf resumption_;
  std::function<void()> body_;
  char* stack_ = nullptr;
  bool started_ = true;
};

}  // namespace ubep::sim
