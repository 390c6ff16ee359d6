#include "sim/timed/windows.h"

#include <algorithm>
#include <cstring>

namespace ubep::sim::timed {

Windows::Windows(int ranks, uint64_t bytes)
    : bytes_(bytes), tables_(ranks, Table(bytes / kPageBytes + 1)), blank_(tables_[0]) {
  std::memset(page(new_page()), 0, kPageBytes);
}

int Windows::owner(uint64_t address, uint64_t bytes) const {
  const uint64_t rank = (address - kFirst) >> kWindowBits;
  return rank < tables_.size() && offset(address) + bytes <= bytes_ ? int(rank) : -1;
}

uint32_t Windows::new_page() {
  if (used_ == chunks_.size() * kChunkPages) chunks_.emplace_back(new uint8_t[kChunkPages * kPageBytes]);
  return used_++;
}

void Windows::read(uint64_t address, uint8_t* to, uint64_t bytes) const {
  const Table& table = tables_[owner(address, bytes)];
  for (uint64_t at = offset(address), part; bytes > 0; at += part, to += part, bytes -= part) {
    const uint64_t index = at / kPageBytes;
    part = std::min(bytes, kPageBytes - at % kPageBytes);
    std::memcpy(to, page(table[index] != 0 ? table[index] : blank_[index]) + at % kPageBytes, part);
  }
}

void Windows::write(uint64_t address, const uint8_t* from, uint64_t bytes) {
  Table& table = tables_[owner(address, bytes)];
  for (uint64_t at = offset(address), part; bytes > 0; at += part, from += part, bytes -= part) {
    const uint64_t index = at / kPageBytes;
    part = std::min(bytes, kPageBytes - at % kPageBytes);
    if (table[index] == 0) {
      table[index] = new_page();
      if (part < kPageBytes) std::memcpy(page(table[index]), page(blank_[index]), kPageBytes);
    }
    std::memcpy(page(table[index]) + at % kPageBytes, from, part);
  }
}

void Windows::take_as_blank(int rank) {
  blank_ = tables_[rank];
  kept_ = used_;
  clear();
}

void Windows::clear() {
  for (Table& table : tables_) std::fill(table.begin(), table.end(), 0);
  used_ = kept_;
}

}  // namespace ubep::sim::timed
