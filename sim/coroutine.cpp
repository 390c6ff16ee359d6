// swapcontext costs a system call, so a context only starts a coroutine and _longjmp does the switching. The
// fortified _longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "sim/coroutine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <new>

namespace ubep::sim {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;  // a whole page, whatever its size

}  // namespace

Coroutine::Coroutine(std::function<void()> body) : body_(std::move(body)), started_(false) {
  void* first = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (first == MAP_FAILED) throw std::bad_alloc();
  stack_ = static_cast<char*>(first) + kGuardBytes;
  if (mprotect(stack_, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

Coroutine::~Coroutine() {
  if (stack_) munmap(stack_ - kGuardBytes, kGuardBytes + kStackBytes);
}

[[gnu::noinline]] void Coroutine::switch_to(Coroutine& next) {
  if (_setjmp(resumption_) != 0) return;
  if (next.started_) _longjmp(next.resumption_, 1);
  next.start();
}

[[gnu::noinline]] void Coroutine::start() {
  started_ = true;
  ucontext_t context;
  getcontext(&context);
  // Stacks that all began at the same place in a page would fight over a few sets of the cache.
  const uint64_t address = reinterpret_cast<uint64_t>(this);
  context.uc_stack = {stack_, 0, kStackBytes - (address * 0x9E3779B97F4A7C15 >> 58) * 64};
  context.uc_link = nullptr;
  makecontext(&context, reinterpret_cast<void (*)()>(enter), 2, unsigned(address >> 32), unsigned(address));
  setcontext(&context);
}

void Coroutine::enter(unsigned high, unsigned low) {
  reinterpret_cast<Coroutine*>(uint64_t(high) << 32 | low)->body_();
}

}  // namespace ubep::sim
