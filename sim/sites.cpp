#include "sim/sites.h"

#include <cstring>
#include <mutex>

#include "sim/options.h"

namespace ubep::sim {
namespace {

// Each starts with a newline and has one after every sync.
struct Probe {
  std::mutex mutex;
  std::string removed = "\n", reached = "\n";
} probe;

}  // namespace

std::string Site::describe() const {
  const char* file = where.file + (std::strncmp(where.file, "./", 2) == 0 ? 2 : 0);
  return std::string(call) + " at " + file + ":" + std::to_string(where.line);
}

uint32_t Sites::add(uint32_t index, const char* call, Where where) {
  if (++count_ == sites_.size())
    throw Violation("the kernels make calls on too many lines; raise Sites::kBits");
  Site& site = sites_[index] = {where, call};
  const bool is_sync = std::strchr(call, '<') != nullptr;
  if (is_sync) {
    const std::string line = "\n" + site.describe() + "\n";
    const std::lock_guard<std::mutex> lock(probe.mutex);
    site.is_removed = probe.removed.find(line) != std::string::npos;
    if (probe.reached.find(line) == std::string::npos) probe.reached += line.substr(1);
  }
  return index;
}

}  // namespace ubep::sim

void _ubep_sim_remove_syncs(const char* lines) {
  auto& probe = ubep::sim::probe;
  const std::lock_guard<std::mutex> lock(probe.mutex);
  probe.removed = "\n" + std::string(lines) + "\n";
  probe.reached = "\n";
}

const char* _ubep_sim_syncs_reached() { return ubep::sim::probe.reached.c_str(); }
