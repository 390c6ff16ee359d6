// Every rank's window, of which only the pages that a launch writes take memory. The rest read as the blank:
// a window as set-up leaves it, which is the same on all ranks.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace ubep::sim::timed {

class Windows {
 public:
  Windows(int ranks, uint64_t bytes);

  // These addresses lie above any that the host has.
  static uint64_t address(int rank) { return kFirst + (uint64_t(rank) << kWindowBits); }
  static uint64_t offset(uint64_t address) { return address & ((uint64_t(1) << kWindowBits) - 1); }
  // -1 unless the bytes lie within one window.
  int owner(uint64_t address, uint64_t bytes) const;

  void read(uint64_t address, uint8_t* to, uint64_t bytes) const;
  void write(uint64_t address, const uint8_t* from, uint64_t bytes);

  void take_as_blank(int rank);
  // Makes every window the blank, and keeps the memory for reuse.
  void clear();

 private:
  static constexpr uint64_t kFirst = uint64_t(1) << 62;
  static constexpr int kWindowBits = 44;
  static constexpr uint64_t kPageBytes = 4096, kChunkPages = 8192;
  using Table = std::vector<uint32_t>;  // each page's number, or 0 where it is the blank's

  uint8_t* page(uint32_t number) const {
    return chunks_[number / kChunkPages].get() + number % kChunkPages * kPageBytes;
  }
  uint32_t new_page();

  const uint64_t bytes_;
  std::vector<Table> tables_;
  Table blank_;  // its page 0 is zeros
  std::vector<std::unique_ptr<uint8_t[]>> chunks_;
  uint32_t used_ = 0, kept_ = 1;
};

}  // namespace ubep::sim::timed
