// One warp of the simulator. Each lane is a coroutine that runs alone until its next collective, so lanes are
// as far out of step as any GPU may let them be. What they stored meanwhile then goes to the fabric.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>

#include "common/simt/gpu.h"
#include "sim/coroutine.h"
#include "sim/simt/races.h"
#include "sim/simt/round_trips.h"
#include "sim/sites.h"
#include "sim/world.h"

namespace ubep::sim::simt {

using ubep::simt::Order;

enum class Collective { kSyncWarp, kSyncBlock, kFence, kBallot, kShuffle, kStoreLines, kExit };
enum class Access { kOrdinary, kPolled, kFresh, kLines };

// What the warps of one block share.
struct Block {
  Region workspace;  // shared memory, or what stands in for it; its accesses take effect at once
  Region rows;       // follows the same rules, as if it lay behind the workspace
  Races races;
  size_t threads = 0;
  int live_warps = 0, waiting_warps = 0;
  uint64_t barriers_passed = 0;
  std::vector<RoundTrips*> round_trips{};  // each warp's, if they are counted

  bool owns(const Region& region) const { return &region == &workspace || &region == &rows; }
  uint64_t offset_of(uint64_t address) const {
    return workspace.holds(address, 1) ? address - workspace.first : workspace.bytes + address - rows.first;
  }
};

struct Place {
  int block, warp;
};

class Warp {
 public:
  static inline thread_local Warp* running = nullptr;

  // `link_bytes` is what the link writes whole.
  Warp(World& world, Sites& sites, int lanes, uint64_t link_bytes, Place place);

  // On the worker's fiber.
  void run(Block& block, const std::function<void()>& kernel);
  std::string describe_wait() const;

  // The rest is for the running lane.
  int lane() const { return lane_; }
  Place place() const { return place_; }
  // The simulator's ranks are seconds apart, and what a kernel does about a late peer is not to be counted.
  int64_t clock_ns() { return world_.clock_ns() / (round_trips_ ? 1'000'000 : 1); }
  uint64_t join(Collective collective, Where where, uint64_t argument = 0);
  void start_round_trip() {
    if (round_trips_) round_trips_->start();
  }
  void read(Access access, uint64_t address, void* to, uint64_t bytes, Where where);
  void write(Access access, uint64_t address, const void* from, uint64_t bytes, Where where);
  uint32_t& workspace_word(uint64_t address, Where where);

 private:
  struct Lane {
    explicit Lane(std::function<void()> body) : coroutine(std::move(body)) {}

    Coroutine coroutine;
    Collective collective{};
    Where where{};
    uint64_t argument = 0, result = 0;
  };
  struct Store {
    uint64_t address, bytes;
    const Region* region;
    Access access;
    uint8_t data[16];
  };

  // What a fence has yet to order, of the ordinary accesses or of the scoped ones.
  struct Unordered {
    std::set<uint64_t> polls;            // ahead of such loads
    std::unordered_set<uint64_t> lines;  // that such stores have written past their marker
    Tick landed = 0;
  };

  Unordered& unordered(Access access) { return access == Access::kOrdinary ? ordinary_ : scoped_; }
  void serve();
  void run_lanes();
  void check_converged() const;
  void complete(const Lane& first);
  void fence(Order order);
  void wait_for_block();
  void send_stores();
  const Region& locate(uint64_t address, uint64_t bytes, bool writes, Where where);
  void count_load(Access access, const Region& region, uint64_t address);
  void check_not_waiting(Access access, uint64_t address, Where where);
  void check_acquired(Access access, const Region& region, uint64_t address, Where where);
  void check_released(Access access, uint64_t address, uint64_t bytes, Where where);
  void check_ordered(Use use, uint64_t address, uint64_t bytes, Where where);
  [[noreturn]] void refuse(const char* what, Where where, const std::string& why) const;

  World& world_;
  Sites& sites_;
  const uint64_t link_bytes_;
  const Place place_;
  Block* block_ = nullptr;
  RoundTrips* round_trips_ = nullptr;
  const std::function<void()>* kernel_ = nullptr;

  Coroutine scheduler_;
  std::deque<Lane> lanes_;
  int lane_ = 0, step_ = 1, left_in_turn_ = 0;
  std::exception_ptr thrown_;
  uint32_t syncs_passed_ = 0;  // a ballot or a shuffle orders no memory, and does not count
  uint64_t lane_reads_ = 0, lane_repeats_ = 0, lane_last_poll_ = 0;

  std::vector<Store> stores_;
  std::vector<uint8_t> run_;
  const Region* last_region_ = nullptr;

  Unordered ordinary_, scoped_;
  std::set<uint64_t> polled_blocks_;  // in this launch
  uint64_t poll_digest_ = 0, last_poll_ = 0;
  Where last_poll_where_{};
  bool at_barrier_ = false;
};

}  // namespace ubep::sim::simt
