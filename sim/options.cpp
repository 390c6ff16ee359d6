#include "sim/options.h"

#include <charconv>
#include <cstdlib>
#include <string>

namespace ubep::sim {
namespace {

// 0 if the variable is unset or empty.
uint64_t read_number(const std::string& name, uint64_t most, const std::string& remedy) {
  const char* found = std::getenv(name.c_str());
  const std::string text = found ? found : "";
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return 0;
  const char* end = text.data() + text.find_last_not_of(" \t\r\n") + 1;
  uint64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data() + first, end, value);
  if (error == std::errc() && stop == end && value <= most) return value;
  std::string shown;
  for (const char letter : text) shown += letter >= ' ' && letter <= '~' ? letter : '?';
  throw std::runtime_error(name + " is '" + shown + "'; use " + remedy);
}

}  // namespace

Options Options::from_environment() {
  return {read_number("UBEP_SIM_SEED", UINT64_MAX, "a whole number from 0 to 2**64 - 1"),
          read_number("UBEP_SIM_TEAR", 1, "1 to tear blocks, or 0") == 1};
}

}  // namespace ubep::sim
