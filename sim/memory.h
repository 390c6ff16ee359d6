// The global memory that a simulated device may touch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ubep::sim {

struct Region {
  std::string name;  // for messages
  uint64_t first, bytes;
  mutable bool writable = true;
  // Memory that other processes map needs a word that they all map too, outside every region and 0 at first.
  // The simulators hold it while they copy, which is what makes a block appear whole.
  uint32_t* lock = nullptr;
  mutable bool was_read = false;

  bool holds(uint64_t address, uint64_t count) const {
    return address >= first && count <= bytes && address - first <= bytes - count;
  }
};

class Memory {
 public:
  // Regions may overlap. An access must lie within one.
  void add(Region region);
  // Removes the newest region that starts there.
  void remove(uint64_t first);

  // Null if no region allows the access.
  const Region* find(uint64_t address, uint64_t bytes, bool writes) const;
  // As "the window of rank 1 + 512".
  std::string describe(uint64_t address) const;
  // Why `find` gave null.
  std::string refusal(uint64_t address, uint64_t bytes) const;
  bool is_shared() const;

 private:
  const Region* nearest(uint64_t address) const;

  std::vector<Region> regions_;
};

// Holds a region's lock, if it has one.
class RegionLock {
 public:
  explicit RegionLock(uint32_t* lock);
  ~RegionLock();
  RegionLock(const RegionLock&) = delete;

 private:
  uint32_t* const lock_;
};

}  // namespace ubep::sim
