// A core's launch, its events and barriers, and its accesses to UB.
#include "sim/aiv/core.h"

#include <cstring>

namespace ubep::sim::aiv {
namespace {

const char* const kPipeNames[] = {"S", "V", "MTE2", "MTE3", "ALL"};

std::string event_name(Pipe from, Pipe to) { return std::string(kPipeNames[from]) + "_" + kPipeNames[to]; }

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

// The bits of bytes [first, end) that lie in this granule.
uint32_t byte_mask(uint64_t granule, uint64_t first, uint64_t end) {
  const uint64_t base = granule * kGranuleBytes;
  const uint64_t low = std::max(first, base) - base, high = std::min(end, base + kGranuleBytes) - base;
  return uint32_t((uint64_t(1) << high) - (uint64_t(1) << low));
}

}  // namespace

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

// calloc leaves the pages that a kernel never uses unmapped.
Core::Core(World& world, Sites& sites, int index)
    : world_(world),
      sites_(sites),
      index_(index),
      ub_(static_cast<Buffer*>(std::calloc(1, sizeof(Buffer))), std::free) {
  if (!ub_) throw std::bad_alloc();
}

Core& Core::running() {
  if (!running_) throw Violation("a call of Ascend C was made outside a kernel");
  return *running_;
}

void Core::begin_launch() {
  std::memset(ub_->initialised, 0, sizeof ub_->initialised);
  pipes_.begin_launch();
  forget_ordered_accesses();
  for (Landings& landings : landings_) {
    landings.ahead.clear();
    landings.behind = 0;
  }
  is_initialised_ = is_drained_ = has_ended_ = false;
  num_loads_ = 0;
}

void Core::end_launch() {
  if (!is_initialised_) throw Violation("core " + std::to_string(index_) + " never called InitSocState");
  for (int from = 0; from < kNumPipes; ++from) {
    for (int to = 0; to < kNumPipes; ++to) {
      for (int id = 0; id < kNumEventIds; ++id) {
        const Pipes::Flag& flag = pipes_.flag(Pipe(from), Pipe(to), id);
        if (!flag.is_set) continue;
        fail_at(sites_[flag.site], "leaves id " + std::to_string(id) + " set at the end of the kernel");
      }
    }
  }
  if (!is_drained_) fail("is the kernel's last call; end it with PipeBarrier<PIPE_ALL>");
  has_ended_ = true;
}

void Core::fail_at(const Site& site, const std::string& problem) const {
  throw Violation("core " + std::to_string(index_) + ": " + site.describe() + " " + problem);
}

void Core::fail(const std::string& problem) const { fail_at(sites_[site_], problem); }

void Core::fail_race(Stamp earlier, const std::string& access, const char* past) const {
  const Pipe from = earlier.pipe(), to = current_.pipe();
  const std::string remedy = from == to ? kSyncNames.barrier[to] : "the event " + event_name(from, to);
  fail(access + ", which " + sites_[earlier.site()].describe() + " " + past + "; order them with " + remedy);
}

void Core::init_state(Where where) {
  is_initialised_ = true;
  begin("InitSocState", where);
}

bool Core::begin(const char* call, Where where) {
  const uint32_t site = sites_.find(call, where);
  if (sites_[site].is_removed) return false;
  site_ = site;
  is_drained_ = false;
  if (!is_initialised_) fail("comes before InitSocState");
  return true;
}

void Core::issue(Pipe pipe, const char* call, Where where) {
  begin(call, where);
  current_ = pipes_.issue(pipe, site_);
}

Pipes::Flag& Core::flag(Pipe from, Pipe to, int32_t id) {
  if (id < 0 || id >= kNumEventIds) fail("has id " + std::to_string(id) + "; use 0 to 5");
  return pipes_.flag(from, to, id);
}

void Core::set_flag(Pipe from, Pipe to, int32_t id, Where where) {
  if (!begin(kSyncNames.set[from][to].c_str(), where)) return;
  Pipes::Flag& bit = flag(from, to, id);
  if (bit.is_set) {
    fail("sets id " + std::to_string(id) + ", which is still set by " + sites_[bit.site].describe());
  }
  pipes_.set(from, bit, site_);
}

void Core::wait_flag(Pipe from, Pipe to, int32_t id, Where where) {
  if (!begin(kSyncNames.wait[from][to].c_str(), where)) return;
  Pipes::Flag& bit = flag(from, to, id);
  if (!bit.is_set) fail("is a deadlock: it waits for id " + std::to_string(id) + ", which nothing has set");
  pipes_.wait(to, bit);
}

void Core::barrier(Pipe pipe, Where where) {
  if (!begin(kSyncNames.barrier[pipe].c_str(), where)) return;
  is_drained_ = pipe == kNumPipes;
  is_drained_ ? pipes_.barrier_all() : pipes_.barrier(pipe);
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

void Core::check_order(const Stamp* stamps, uint64_t begin, uint64_t end, const char* verb,
                       const char* past) const {
  uint64_t checked = current_.bits;
  for (uint64_t granule = begin; granule < end; ++granule) {
    const Stamp stamp = stamps[granule];
    if (stamp.bits == checked) continue;
    checked = stamp.bits;
    if (stamp.bits == current_.bits || pipes_.precedes(stamp, current_.pipe())) continue;
    fail_race(stamp, verb + (" UB + " + std::to_string(granule * kGranuleBytes)), past);
  }
}

const uint8_t* Core::read(uint64_t first, uint64_t bytes) {
  const uint64_t begin = first / kGranuleBytes, end = (first + bytes + kGranuleBytes - 1) / kGranuleBytes;
  check_order(ub_->written, begin, end, "reads", "writes");
  for (uint64_t granule = begin; granule < end; ++granule) {
    if (ub_->initialised[granule] == UINT32_MAX) continue;
    const uint32_t missing = byte_mask(granule, first, first + bytes) & ~ub_->initialised[granule];
    if (missing == 0) continue;
    fail("reads UB + " + std::to_string(granule * kGranuleBytes + __builtin_ctz(missing)) +
         ", which is uninitialised");
  }
  std::fill(ub_->read[current_.pipe()] + begin, ub_->read[current_.pipe()] + end, Stamp(current_));
  return ub_->bytes + first;
}

uint8_t* Core::write(uint64_t first, uint64_t bytes) {
  const uint64_t begin = first / kGranuleBytes, end = (first + bytes + kGranuleBytes - 1) / kGranuleBytes;
  check_order(ub_->written, begin, end, "writes", "writes");
  for (Pipe pipe : {kS, kV, kMte3}) check_order(ub_->read[pipe], begin, end, "writes", "reads");
  std::fill(ub_->written + begin, ub_->written + end, Stamp(current_));
  ub_->initialised[begin] |= byte_mask(begin, first, first + bytes);
  ub_->initialised[end - 1] |= byte_mask(end - 1, first, first + bytes);
  if (end - begin > 2) std::fill(ub_->initialised + begin + 1, ub_->initialised + end - 1, UINT32_MAX);
  return ub_->bytes + first;
}

void Core::spoil(uint64_t first, uint64_t bytes) {
  for (uint64_t granule = first / kGranuleBytes; bytes > 0 && granule * kGranuleBytes < first + bytes;
       ++granule) {
    ub_->initialised[granule] &= ~byte_mask(granule, first, first + bytes);
  }
}

}  // namespace ubep::sim::aiv
