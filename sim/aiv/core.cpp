#include "sim/aiv/core.h"

namespace ubep::sim::aiv {
namespace {

const char* const kPipeNames[] = {"S", "V", "MTE2", "MTE3", "ALL"};

const struct SyncNames {
  std::string set[kNumPipes][kNumPipes], wait[kNumPipes][kNumPipes], barrier[kNumPipes + 1];

  SyncNames() {
    for (int from = 0; from < kNumPipes; ++from) {
      for (int to = 0; to < kNumPipes; ++to) {
        set[from][to] = "SetFlag<" + event_name(Pipe(from), Pipe(to)) + ">";
        wait[from][to] = "WaitFlag<" + event_name(Pipe(from), Pipe(to)) + ">";
      }
    }
    for (int pipe = 0; pipe <= kNumPipes; ++pipe) {
      barrier[pipe] = std::string("PipeBarrier<PIPE_") + kPipeNames[pipe] + ">";
    }
  }
} kSyncNames;

}  // namespace

std::string event_name(Pipe from, Pipe to) { return std::string(kPipeNames[from]) + "_" + kPipeNames[to]; }

const char* set_name(Pipe from, Pipe to) { return kSyncNames.set[from][to].c_str(); }
const char* wait_name(Pipe from, Pipe to) { return kSyncNames.wait[from][to].c_str(); }
const char* barrier_name(Pipe pipe) { return kSyncNames.barrier[pipe].c_str(); }

uint64_t size_of(Type type) {
  constexpr uint8_t kSizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4};
  return kSizes[int(type)];
}

std::string name_of(Type type) {
  const char* const kNames[] = {"int8_t",  "uint8_t",  "int16_t", "uint16_t",   "int32_t", "uint32_t",
                                "int64_t", "uint64_t", "half",    "bfloat16_t", "float"};
  return kNames[int(type)];
}

thread_local Core* Core::running_ = nullptr;

Core& Core::running() {
  if (!running_) throw Violation("a call of Ascend C was made outside a kernel");
  return *running_;
}

void Core::fail_at(const Site& site, const std::string& problem) const {
  throw Violation("core " + std::to_string(index_) + ": " + site.describe() + " " + problem);
}

void Core::check_operand(const View& view, uint64_t bytes) const {
  if (view.first % kGranuleBytes != 0) {
    fail("has an operand at UB + " + std::to_string(view.first) + ", which is not a multiple of 32");
  }
  if (view.first + bytes > view.end) {
    fail("needs " + std::to_string(bytes) + " bytes at UB + " + std::to_string(view.first) +
         ", past the end of its tensor at UB + " + std::to_string(view.end));
  }
}

}  // namespace ubep::sim::aiv
