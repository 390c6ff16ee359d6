// What the calls on V share.
#pragma once

#include <cstring>

#include "sim/aiv/core.h"

namespace ubep::sim::aiv {

template <class T>
T element(const void* first, uint64_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const uint8_t*>(first) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void put(uint8_t* first, uint64_t index, T value) {
  std::memcpy(first + index * sizeof value, &value, sizeof value);
}

// One call on V, which writes `bytes` to `to`.
class VectorCall {
 public:
  Core& core;

  VectorCall(const char* call, const View& to, int64_t bytes, Where where)
      : core(Core::running()), to_(to), bytes_(bytes) {
    core.issue(kV, call, where);
    if (bytes < 0) core.fail("has a negative count");
    if (bytes > 0) core.check_operand(to, bytes);
  }

  // With `in_place` the source may start where the destination does. It may overlap it in no other way.
  const uint8_t* source(const View& from, uint64_t bytes, bool in_place) const {
    core.check_operand(from, bytes);
    widest_ = std::max(widest_, bytes);
    if (!in_place || from.first != to_.first) keep_apart(from.first, bytes);
    return core.read(from.first, bytes);
  }

  void keep_apart(uint64_t first, uint64_t bytes) const {
    if (first >= to_.first + bytes_ || to_.first >= first + bytes) return;
    core.fail("has a source at UB + " + std::to_string(first) + " that overlaps its destination at UB + " +
              std::to_string(to_.first));
  }

  uint8_t* destination() const {
    core.work(Work::kVectorBytes, std::max(widest_, bytes_), 1);
    return core.write(to_.first, bytes_);
  }

  void require_type(bool is_allowed, Type type, const char* allowed) const {
    if (!is_allowed) core.fail("does not take " + name_of(type) + "; use " + allowed);
  }

 private:
  const View to_;
  const uint64_t bytes_;
  mutable uint64_t widest_ = 0;  // of the sources
};

}  // namespace ubep::sim::aiv
