// One vector core: its pipes, its Unified Buffer with a shadow of who touched what, and its global accesses.
#pragma once

#include <cstdlib>
#include <deque>
#include <map>
#include <memory>

#include "sim/aiv/pipes.h"
#include "sim/world.h"

namespace ubep::sim::aiv {

constexpr uint64_t kUbBytes = 184 << 10;
constexpr uint64_t kGranuleBytes = 32;
constexpr uint64_t kBlockBytes = 512;

uint64_t size_of(Type type);
std::string name_of(Type type);

class Core {
 public:
  Core(World& world, Sites& sites, int index);

  static Core& running();
  static void activate(Core* core) { running_ = core; }

  int index() const { return index_; }
  World& world() { return world_; }

  void begin_launch();
  void end_launch();
  std::string describe_wait() const;

  void init_state(Where where);
  void set_flag(Pipe from, Pipe to, int32_t id, Where where);
  void wait_flag(Pipe from, Pipe to, int32_t id, Where where);
  void barrier(Pipe pipe, Where where);

  // Starts an instruction; the members below act for it.
  void issue(Pipe pipe, const char* call, Where where);
  [[noreturn]] void fail(const std::string& problem) const;
  [[noreturn]] void fail_at(const Site& site, const std::string& problem) const;

  // Fails unless the view starts on a granule and has that many bytes.
  void check_operand(const View& view, uint64_t bytes) const;
  // Each checks the order and records the access. An instruction reads before it writes.
  const uint8_t* read(uint64_t first, uint64_t bytes);
  uint8_t* write(uint64_t first, uint64_t bytes);
  // These bytes, which have just been written, hold garbage.
  void spoil(uint64_t first, uint64_t bytes);

  // `local` is in UB, and has been passed to `write` or `read`.
  void load(const Span& global, const Span& local);
  void store(const Span& global, const Span& local);

 private:
  static constexpr uint64_t kGranules = kUbBytes / kGranuleBytes;

  struct Buffer {
    uint8_t bytes[kUbBytes];
    uint32_t initialised[kGranules];  // a bit for each byte
    Stamp written[kGranules];
    Stamp read[kNumPipes][kGranules];
  };
  struct Access {
    Stamp stamp;
    Span span;
  };
  // The global accesses of one pipe that a later write may not yet follow, oldest first.
  class Accesses {
   public:
    void add(const Access& access);
    const Access* oldest() const { return order_.empty() ? nullptr : &order_.front()->second; }
    void drop_oldest();
    const Access* overlapping(const Span& span) const;

   private:
    using ByAddress = std::multimap<uint64_t, Access>;
    ByAddress by_address_;
    std::deque<ByAddress::iterator> order_;
    uint64_t widest_ = 0;
  };

  // False for a sync that is to be skipped.
  bool begin(const char* call, Where where);
  Pipes::Flag& flag(Pipe from, Pipe to, int32_t id);
  void check_order(const Stamp* stamps, uint64_t begin, uint64_t end, const char* verb,
                   const char* past) const;
  [[noreturn]] void fail_race(Stamp earlier, const std::string& access, const char* past) const;
  const Region& find_region(const Span& span, bool writes) const;
  void forget_ordered_accesses();
  Tick earlier_stores_landed();

  static thread_local Core* running_;

  World& world_;
  Sites& sites_;
  const int index_;
  const std::unique_ptr<Buffer, void (*)(void*)> ub_;
  Pipes pipes_;
  Stamp current_{};
  uint32_t site_ = 0;
  bool is_initialised_ = false, is_drained_ = false, has_ended_ = false;

  Accesses loads_, stores_;
  // For MTE2 and MTE3, the stores that the pipe does not follow yet, and when those that it does have landed.
  struct Landings {
    std::deque<std::pair<Stamp, Tick>> ahead;
    Tick behind = 0;
  } landings_[2];
  std::array<Access, 64> last_loads_{};
  uint64_t num_loads_ = 0;  // since the last store
};

}  // namespace ubep::sim::aiv
