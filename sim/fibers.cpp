// swapcontext costs a system call, so it only starts a fiber and _longjmp does the switching. The fortified
// _longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "sim/fibers.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>
#include <utility>

namespace ubep::sim {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;  // a whole page, whatever its size

}  // namespace

struct Fibers::Fiber {
  jmp_buf resumption;
  char* stack = nullptr;
  bool started = false;

  ~Fiber() {
    if (stack) munmap(stack - kGuardBytes, kGuardBytes + kStackBytes);
  }

  void map_stack() {
    void* first = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (first == MAP_FAILED) throw std::bad_alloc();
    stack = static_cast<char*>(first) + kGuardBytes;
    if (mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  }

  [[gnu::noinline]] void jump(Fibers* owner) {
    if (std::exchange(started, true)) _longjmp(resumption, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, kStackBytes};
    context.uc_link = nullptr;
    const uint64_t address = reinterpret_cast<uint64_t>(owner);
    makecontext(&context, reinterpret_cast<void (*)()>(enter), 2, unsigned(address >> 32), unsigned(address));
    setcontext(&context);
  }
};

Fibers::Fibers() : host_(std::make_unique<Fiber>()) {}
Fibers::~Fibers() = default;

void Fibers::reset(std::function<void(int)> body) {
  for (; !sleepers_.empty(); sleepers_.pop()) fibers_[sleepers_.top().second]->started = false;
  body_ = std::move(body);
}

void Fibers::spawn(Tick start) {
  if (sleepers_.size() == fibers_.size()) {
    auto fiber = std::make_unique<Fiber>();
    fiber->map_stack();
    fibers_.push_back(std::move(fiber));
  }
  sleepers_.push({start, num_live()});
}

void Fibers::resume() {
  running_ = next_index();
  sleepers_.pop();
  if (_setjmp(host_->resumption) == 0) fibers_[running_]->jump(this);
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
}

void Fibers::sleep_until(Tick tick) {
  sleepers_.push({tick, running_});
  leave();
}

[[gnu::noinline]] void Fibers::leave() {
  if (_setjmp(fibers_[running_]->resumption) == 0) _longjmp(host_->resumption, 1);
}

void Fibers::enter(unsigned high, unsigned low) {
  Fibers& self = *reinterpret_cast<Fibers*>(uint64_t(high) << 32 | low);
  for (;;) {
    try {
      self.body_(self.running_);
    } catch (...) {
      self.thrown_ = std::current_exception();
    }
    self.leave();
  }
}

}  // namespace ubep::sim
