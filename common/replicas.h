// From the expert that an id names to one of its replicas. To the rest of the protocol each replica, and each
// empty slot of the placement, is an expert of its own.
//
// The scheduler gives each rank a table of choices: a count for every id, then a start for every id, and then
// what the choices add to an id. Its first entry is for the ids below 0, and its last for those past the
// model's. A token's phase picks from a list, which the table holds twice over so that a sum of two phases
// needs no remainder. ubep/scheduler/_placement.py has the same rule.
#pragma once

#include "common/layout.h"

namespace ubep {

constexpr int kPhases = 1 << UBEP_PHASE_BITS;

// Calls step by the golden ratio and tokens by the root of two, which spreads regular choices of either
// evenly.
UBEP_FN int phase_of_call(uint64_t number) {
  return int(uint32_t(number) * 0x9E3779B9u >> (32 - UBEP_PHASE_BITS));
}
UBEP_FN int phase_after(int phase, int tokens) { return (phase + tokens * UBEP_TOKEN_PHASES) % kPhases; }

UBEP_FN int choice_entries(const ubep_plan& plan) { return plan.num_ids + 2; }

// `table.get` reads a word. A bad id stays bad.
template <class Table>
UBEP_FN int64_t replica_of(const ubep_plan& plan, const Table& table, int64_t id, int phase) {
  const int entries = choice_entries(plan);
  const int entry = int(greater(lesser(id, int64_t(plan.num_ids)), int64_t(-1))) + 1;
  const uint32_t choice =
      (uint32_t(phase) * table.get(entry) + table.get(entries + entry)) >> UBEP_PHASE_BITS;
  return int64_t(uint64_t(id) + uint64_t(int32_t(table.get(int(choice)))));
}

}  // namespace ubep
