// The dies of a superpod on one clock: their memory, their links, and the loop that runs their cores.
//
// A store to a peer waits its turn on the sender's outgoing link, which holds up its pipe, travels for the
// hop's latency, and waits its turn on the peer's incoming link and memory. It is complete when it lands.
#pragma once

#include <queue>

#include "sim/memory.h"
#include "sim/timed/core.h"
#include "sim/timed/windows.h"

namespace ubep::sim::timed {

class Pod {
 public:
  // `hops` is [ranks, ranks]. Bytes of a window from `first_row` on count as rows.
  Pod(const ubep_constants& constants, int ranks, const uint8_t* hops, uint64_t window_bytes,
      uint64_t first_row);

  // What a rank may touch apart from the windows.
  Memory& memory(int rank) { return dies_[rank].memory; }
  // The stream for UBEP_LAUNCH. Its kernel starts with the next `run`.
  void* stream(int rank) { return &dies_[rank]; }
  const TimedCore& core(int rank, int index) const { return dies_[rank].cores[index]; }

  // Starts the clock at 0, and returns when all kernels have ended. After it has thrown, the pod is spent.
  void run(int traced = -1, ubep_progress progress = nullptr);

  // For the cores. A load returns when memory has served it. A store that its pipe alone would have sent by
  // `unhindered` returns when it has left.
  Time now() const { return now_; }
  void wake(TimedCore& core, Time time) { post(time, Event::kWake, core, nullptr); }
  Time load(TimedCore& core, const Span& global, const Span& to, uint64_t bytes);
  Time send(TimedCore& core, Store& store, Time unhindered);

  const Costs costs;
  Windows windows;
  Sites sites;
  Coroutine host;
  std::vector<ubep_slice> slices;

  struct Die {
    Memory memory;
    Channel outgoing, incoming, banks;
    std::deque<TimedCore> cores;
    std::function<void()> kernel;
    int blocks = 0;
  };

 private:
  struct Event {
    Time time;
    uint64_t order;
    enum Kind { kWake, kArrival, kLanding } kind;
    TimedCore* core;
    Store* store;

    bool operator<(const Event& other) const {
      return time != other.time ? time > other.time : order > other.order;
    }
  };

  void post(Time time, Event::Kind kind, TimedCore& core, Store* store) {
    events_.push({time, num_events_++, kind, &core, store});
  }
  int owner(const TimedCore& core, const Span& span, bool writes) const;
  void arrive(TimedCore& core, Store& store);
  void land(TimedCore& core, Store& store);

  const std::vector<uint8_t> hops_;
  const uint64_t first_row_;
  std::deque<Die> dies_;
  std::priority_queue<Event> events_;
  Time now_ = 0;
  uint64_t num_events_ = 0, crossed_ = 0;
};

}  // namespace ubep::sim::timed
