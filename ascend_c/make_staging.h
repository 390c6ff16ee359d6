// Fits a buffer's shapes into UB. Tables get what they need, and the row tiles the rest. Host code.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ascend_c/staging.h"

namespace ubep::ascend {

// Ascend C reserves the top 8 of the core's 192 KiB.
constexpr uint32_t kUsableBytes = 184 << 10;

namespace detail {

constexpr int kMaxTileSlots = kPhaseWords;
constexpr int kResultsAtOnce = 3;  // of compares over that many slots
// Of the ring of messages. It takes more than a core sends in the time that one needs to land.
constexpr int kRingPartBytes = 12 * kBlockBytes;
// Of an input or an output, if there is room for kMostOutputs. Narrow rows then share each.
constexpr int kRoomyBytes = 12 << 10;

inline Staging draw(const Context& context, int tile_elements, int num_outputs, uint32_t& used) {
  const ubep_plan& plan = context.plan;
  const Layout& layout = context.layout;
  used = 0;
  const auto take = [&used](int bytes) {
    const Region region{used, uint32_t(round_up(bytes, kUnitBytes))};
    used += region.bytes;
    return region;
  };
  const auto units = [](int words) { return round_up(words * kWordBytes, kUnitBytes); };

  Staging staging{};
  staging.tile_elements = tile_elements;
  staging.num_outputs = num_outputs;
  staging.tile_tokens =
      std::min(round_up(plan.max_tokens, kRepeat), kMaxTileSlots / plan.top_k / kRepeat * kRepeat);
  const int tile_bytes = tile_elements * (layout.row_bytes / plan.hidden);
  const int tile_blocks = ceil_div(tile_bytes, kBlockBytes - layout.row.flag_bytes);
  const int slot_bytes = staging.tile_tokens * plan.top_k * kWordBytes;
  const int header_bytes = context.num_parts() * units(layout.header_records);
  const int least_bytes = num_outputs == kMostOutputs ? kRoomyBytes : 0;

  staging.messages = take(
      std::max(2 * kRingPartBytes, round_up(kUnitBytes + units(largest_message(context)), 2 * kBlockBytes)));
  staging.outputs = take(num_outputs * std::max(round_up(tile_blocks, 2) * kBlockBytes, least_bytes));
  staging.markers = take(kMaxMarkers * kUnitBytes);
  staging.marker_units = take(tile_blocks * kUnitBytes);
  staging.zeroed = {0, used};

  staging.inputs = take(2 * std::max(tile_bytes, least_bytes));
  staging.work = take(std::max({2 * tile_elements * kWordBytes, kRoutingArrays * slot_bytes,
                                kChoiceArrays * slot_bytes + plan.choice_words * kWordBytes, header_bytes}));
  staging.marker_bits = take(2 * kMaxMarkers);
  staging.matches = take(kMaxBatch * kWordBytes);
  staging.trailers = take(kMaxBatch * units(layout.trailer.words()));
  staging.experts = take(slot_bytes);
  staging.keys = take(slot_bytes);
  staging.ramp = take(kRepeat * kWordBytes);
  staging.routing_bits = take(kResultsAtOnce * kMaxTileSlots / 8);
  staging.bitmap = take(round_up(plan.max_tokens, kRepeat) / 8);
  staging.scratch = take(scratch_words(plan) * kWordBytes);
  for (Stage stage : {kCallStage, kHeadStage, kErrorStage, kOddErrorStage})
    staging.stages[stage] = take(units(kFaultWords));
  for (Stage stage : {kExpertStage, kPlaceStage, kWeightStage})
    staging.stages[stage] = take(units(UBEP_MAX_TOP_K));
  staging.stages[kTableStage] = take(units(layout.index.words));
  staging.stages[kHeaderStage] = take(header_bytes);
  return staging;
}

}  // namespace detail

inline Staging make_staging(const Context& context) {
  const ubep_plan& plan = context.plan;
  // An int8 tile has a byte for each element, so this many of them fill a block.
  const int step = kBlockBytes - context.layout.row.flag_bytes;
  uint32_t used = 0;
  for (int elements = round_up(plan.hidden, step); elements > 0; elements -= step) {
    for (int num_outputs : {kMostOutputs, 2}) {
      const Staging staging = detail::draw(context, elements, num_outputs, used);
      if (used <= kUsableBytes) return staging;
    }
  }
  throw std::runtime_error(std::to_string(plan.num_ranks) + " ranks, " + std::to_string(plan.num_experts) +
                           " experts and max_tokens=" + std::to_string(plan.max_tokens) + " need " +
                           std::to_string(used >> 10) + " KiB on each vector core, which has " +
                           std::to_string(kUsableBytes >> 10) + "; lower max_tokens or use fewer ranks");
}

}  // namespace ubep::ascend
