// Writes on their way to global memory. Each is cut at aligned block boundaries, and the pieces land one by
// one in any order.
#pragma once

#include <memory>
#include <queue>
#include <vector>

#include "sim/memory.h"
#include "sim/timing.h"

namespace ubep::sim {

// `count` runs of `bytes`, `pitch` apart.
struct Span {
  uint64_t first, bytes, count = 1, pitch = 0;

  uint64_t at(uint64_t run) const { return first + run * pitch; }
  uint64_t end() const { return at(count - 1) + bytes; }
  bool overlaps(const Span& other) const;
};

class Fabric {
 public:
  // A link writes an aligned piece of `piece_bytes` whole. Where that is less than a block, it tears.
  Fabric(Timing& timing, uint64_t block_bytes, uint64_t piece_bytes)
      : timing_(timing), block_bytes_(block_bytes), piece_bytes_(piece_bytes) {}

  // Copies the runs of `from` at once. No piece lands by `start`; returns the tick at which the last does.
  Tick write(const Region& region, const Span& to, const Span& from, Tick start);

  Tick next_tick() const { return queue_.empty() ? kNever : queue_.top().first; }
  void land_next();
  void drop_all();

 private:
  struct Piece {
    uint64_t address;
    uint32_t offset, bytes;
  };
  struct Write {
    std::vector<uint8_t> data;
    std::vector<Piece> pieces;  // those still to land, the next one last
    uint32_t* lock;
    Tick gap, last;
    bool has_straggler;
  };
  using Landing = std::pair<Tick, uint32_t>;  // of the next piece of that write

  void cut(Write& write, const Span& to, const Span& from);
  void linger(Tick now);

  Timing& timing_;
  const uint64_t block_bytes_, piece_bytes_;
  std::vector<Write> writes_;
  std::vector<uint32_t> unused_;
  std::priority_queue<Landing, std::vector<Landing>, std::greater<>> queue_;
  Tick lingered_ = 0;
};

}  // namespace ubep::sim
