// A line of a kernel's source.
#pragma once

namespace ubep::sim {

// As a default argument, the caller's line.
struct Where {
  const char* file;
  int line;

  static constexpr Where here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

}  // namespace ubep::sim
