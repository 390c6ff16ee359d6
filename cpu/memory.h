// How a CPU thread touches memory that others poll.
#pragma once

#include <algorithm>
#include <atomic>

#include "common/worker.h"

namespace ubep::cpu {

template <class T = char>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline uint64_t load_marker(Address address) {
  return __atomic_load_n(at<uint64_t>(address), __ATOMIC_ACQUIRE);
}

// Makes the rest of the block visible to whoever sees the marker through load_marker.
inline void store_marker(Address address, uint64_t value) {
  __atomic_store_n(at<uint64_t>(address), value, __ATOMIC_RELEASE);
}

// A release store does not order streaming stores.
inline void finish_streaming() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

inline void spin_once() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Views global memory in place, where others may be writing, hence the atomic accesses.
struct Words {
  uint32_t* first;

  uint32_t get(int index) const { return __atomic_load_n(first + index, __ATOMIC_RELAXED); }
  void set(int index, uint32_t value) const { __atomic_store_n(first + index, value, __ATOMIC_RELAXED); }
  Words from(int index) const { return {first + index}; }
  void fill(Words source, int count) const {
    for (int index = 0; index < count; ++index) set(index, source.get(index));
  }
};

}  // namespace ubep::cpu
