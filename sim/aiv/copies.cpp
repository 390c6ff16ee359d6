// DataCopy and DataCopyPad.
#include <cstring>

#include "sim/aiv/core.h"

namespace ubep::sim::aiv {
namespace {

constexpr uint32_t kMaxBursts = 4095;
constexpr uint32_t kMaxBurstGranules = 65535;
constexpr uint32_t kMaxBurstBytes = 2097151;

// False if there is nothing to copy.
bool issue_copy(Core& core, const char* call, const Place& to, const Place& from, const Bursts& bursts,
                Where where) {
  core.issue(to.is_global ? kMte3 : from.is_global ? kMte2 : kV, call, where);
  if (bursts.count > kMaxBursts)
    core.fail("has blockCount " + std::to_string(bursts.count) + "; use at most 4095");
  if (bursts.reserved != 0) core.fail("has rsv " + std::to_string(bursts.reserved) + "; use 0");
  return bursts.count != 0 && bursts.length != 0;
}

Span local_span(const Core& core, const View& view, uint64_t bytes, uint64_t count, uint64_t pitch) {
  const Span span{view.first, bytes, count, pitch};
  core.check_operand(view, span.end() - span.first);
  return span;
}

void store(Core& core, const Span& global, const Span& local) {
  for (uint64_t run = 0; run < local.count; ++run) core.read(local.at(run), local.bytes);
  core.store(global, local);
}

Span granule_span(const Core& core, const Place& place, const Bursts& bursts, uint64_t gap) {
  const uint64_t bytes = bursts.length * kGranuleBytes, pitch = bytes + gap * kGranuleBytes;
  if (!place.is_global) return local_span(core, place.view, bytes, bursts.count, pitch);
  if (place.view.first % size_of(place.view.type) != 0) {
    core.fail("has a global address that is not aligned for " + name_of(place.view.type));
  }
  return {place.view.first, bytes, bursts.count, pitch};
}

void move_granules(Core& core, const Place& to, const Place& from, const Bursts& bursts) {
  const Span source = granule_span(core, from, bursts, bursts.source_gap);
  const Span destination = granule_span(core, to, bursts, bursts.destination_gap);
  if (to.is_global) return store(core, destination, source);
  if (from.is_global) {
    for (uint64_t run = 0; run < bursts.count; ++run) core.write(destination.at(run), destination.bytes);
    return core.load(source, destination);
  }
  if (source.overlaps(destination)) core.fail("has a source and a destination that overlap");
  core.work(Work::kCopiedBytes, source.bytes, source.count);
  for (uint64_t run = 0; run < bursts.count; ++run) {
    const uint8_t* bytes = core.read(source.at(run), source.bytes);
    std::memcpy(core.write(destination.at(run), source.bytes), bytes, source.bytes);
  }
}

uint64_t whole_granules(uint64_t bytes) {
  return (bytes + kGranuleBytes - 1) / kGranuleBytes * kGranuleBytes;
}

void load_padded(Core& core, const View& to, const Span& global, uint64_t gap, const Padding& padding) {
  const uint64_t size = size_of(to.type), left = padding.left * size, right = padding.right * size;
  if (std::max(left, right) > kGranuleBytes) {
    core.fail("pads with " + std::to_string(std::max(left, right)) + " bytes; use at most 32 on each side");
  }
  const uint64_t used = left + global.bytes + right, filled = whole_granules(used);
  const Span local = local_span(core, to, filled, global.count, filled + gap * kGranuleBytes);
  for (uint64_t run = 0; run < local.count; ++run) {
    const uint64_t first = local.at(run);
    uint8_t* bytes = core.write(first, filled);
    core.spoil(first + used, filled - used);
    if (padding.is_set) {
      for (uint64_t at = 0; at < left; at += size) std::memcpy(bytes + at, padding.value, size);
      for (uint64_t at = used - right; at < used; at += size) std::memcpy(bytes + at, padding.value, size);
    } else {
      core.spoil(first, left);
      core.spoil(first + used - right, right);
    }
  }
  core.load(global, {local.first + left, global.bytes, local.count, local.pitch});
}

}  // namespace

void copy_elements(const Place& to, const Place& from, uint32_t count, Where where) {
  Core& core = Core::running();
  if (!issue_copy(core, "DataCopy", to, from, {1, count, 0, 0}, where)) return;
  const uint64_t bytes = count * size_of(to.view.type);
  if (bytes % kGranuleBytes != 0 || bytes / kGranuleBytes > kMaxBurstGranules) {
    core.fail("copies " + std::to_string(bytes) +
              " bytes; use a multiple of 32 that fits UB, or DataCopyPad");
  }
  move_granules(core, to, from, {1, uint32_t(bytes / kGranuleBytes), 0, 0});
}

void copy_granules(const Place& to, const Place& from, const Bursts& bursts, Where where) {
  Core& core = Core::running();
  if (issue_copy(core, "DataCopy", to, from, bursts, where)) move_granules(core, to, from, bursts);
}

void copy_bytes(const Place& to, const Place& from, const Bursts& bursts, const Padding& padding,
                Where where) {
  Core& core = Core::running();
  if (!issue_copy(core, "DataCopyPad", to, from, bursts, where)) return;
  const uint64_t bytes = bursts.length;
  if (bytes > kMaxBurstBytes || bytes % size_of(to.view.type) != 0) {
    core.fail("has blockLen " + std::to_string(bytes) + "; use whole elements, and at most 2097151 bytes");
  }
  if (from.is_global) {
    const Span global{from.view.first, bytes, bursts.count, bytes + bursts.source_gap};
    return load_padded(core, to.view, global, bursts.destination_gap, padding);
  }
  const uint64_t pitch = whole_granules(bytes) + bursts.source_gap * kGranuleBytes;
  store(core, {to.view.first, bytes, bursts.count, bytes + bursts.destination_gap},
        local_span(core, from.view, bytes, bursts.count, pitch));
}

}  // namespace ubep::sim::aiv
