// The map of one core's Unified Buffer (UB). The host draws it in make_staging.h; the kernel only follows it.
#pragma once

#include "common/worker.h"

namespace ubep::ascend {

constexpr int kUnitBytes = 32;    // UB's alignment, and the unit of a copy
constexpr int kBlockBytes = 512;  // what the link is taken to write whole
constexpr int kRepeat = 64;       // 32-bit elements in one repeat of a vector instruction
constexpr int kMaxMarkers = 256;  // compared at once
constexpr int kMostOutputs = 4;
constexpr int kRoutingArrays = 5;
constexpr int kChoiceArrays = 3;  // of those, which lie before the table of choices

struct Region {
  uint32_t address, bytes;

  UBEP_FN Region from(int offset) const { return {address + uint32_t(offset), bytes - uint32_t(offset)}; }
  UBEP_FN Region part(int index, int part_bytes) const {
    return {address + uint32_t(index * part_bytes), uint32_t(part_bytes)};
  }
};

struct Staging {
  // A row passes through in tiles, each a whole number of blocks in every format.
  int32_t tile_elements;
  // The routing does too, a multiple of kRepeat tokens at a time.
  int32_t tile_tokens;
  int32_t num_outputs;  // for tiles that are not quantised: 2 or kMostOutputs

  // Copies move whole units and blocks, padding included, so these four start as zeros.
  Region zeroed;
  Region messages;      // a ring of two parts
  Region outputs;       // tiles on their way out
  Region markers;       // a unit for each of kMaxMarkers
  Region marker_units;  // a unit for each block of a tile, with the flag or the value that arms it

  Region inputs;  // two tiles on their way in
  Region work;    // two tiles of floats, kRoutingArrays of a routing tile, the choices, or the headers
  Region marker_bits, matches, trailers;
  Region experts, keys, ramp, routing_bits, bitmap;
  Region scratch, stages[kNumStages];
};

}  // namespace ubep::ascend
