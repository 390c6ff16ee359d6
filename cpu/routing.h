// The routing verbs on a CPU. One scalar pass tallies everything, which costs little beside the rows.
#pragma once

#include <numeric>
#include <vector>

#include "common/tokens.h"
#include "cpu/memory.h"

namespace ubep::cpu {

class Routing {
 public:
  using Counts = Three;

  explicit Routing(const Context& context)
      : plan_(context.plan),
        key_of_expert_(at<uint32_t>(context.tables()) + context.layout.index.key_of_expert),
        choices_{at<uint32_t>(context.table_at(context.layout.index.choices))},
        experts_(size_t(plan_.max_tokens) * plan_.top_k),
        bitmaps_(size_t(plan_.num_ranks) * bitmap_words(plan_.max_tokens)),
        keys_below_(plan_.num_ranks + 1),
        sums_(size_t(context.num_parts()) * context.layout.header_records) {}

  int load_routing(const ubep_call& call, Address keep, int phase) {
    num_tokens_ = int(call.num_tokens);
    const int bad = call.id_bytes == 4 ? tally<int32_t>(call, phase) : tally<int64_t>(call, phase);
    if (keep != 0) std::copy_n(experts_.data(), num_tokens_ * plan_.top_k, at<uint32_t>(keep));
    return bad;
  }

  Three count_below(const Three& pivots) const {
    return {keys_below_[pivots.first], keys_below_[pivots.second], keys_below_[pivots.third]};
  }

  Words select_tokens(int key) { return {bitmaps_.data() + key * bitmap_words(num_tokens_)}; }

  Words experts_of(int token) { return {experts_.data() + token * plan_.top_k}; }

  int list_rows(Listing<Words>& listing, const Table<Words>& records, int room) {
    const uint32_t* const bitmap = select_tokens(listing.key).first;
    const uint32_t first = uint32_t(listing.experts.begin), count = uint32_t(listing.experts.end) - first;
    int rows = 0;
    for (int& token = listing.tokens.begin; token < listing.tokens.end && rows < room; ++token) {
      if ((bitmap[token / 32] >> token % 32 & 1) == 0) continue;
      const uint32_t* const experts = experts_of(token).first;
      uint32_t slots = 0;
      for (int slot = 0; slot < plan_.top_k; ++slot) slots |= uint32_t(experts[slot] - first < count) << slot;
      const Words record = records.row(rows++);
      record.set(kRecordToken, uint32_t(token));
      record.set(kRecordSlotMask, slots);
      record.set(kRecordSlots, listing.slots);
      for (int word = kRecordTargets; slots != 0; ++word, slots &= slots - 1)
        record.set(word, listing.next_target(int(experts[__builtin_ctz(slots)])));
    }
    return rows;
  }

  Table<Words> running_sums(const Table<Words>& table, Shape shape) {
    for (int row = 0, at = 0; row < shape.rows; ++row) {
      for (int column = 0; column < shape.columns; ++column, ++at)
        sums_[at] = table.row(row).get(column) + (row == 0 ? 0 : sums_[at - shape.columns]);
    }
    return {{sums_.data()}, shape.columns};
  }

 private:
  template <class Id>
  int tally(const ubep_call& call, int phase) {
    const Id* ids = at<Id>(call.expert_ids);
    const uint8_t* mask = at<uint8_t>(call.mask);
    const int words = bitmap_words(num_tokens_), top_k = plan_.top_k, limit = id_limit(plan_, call);
    std::fill_n(bitmaps_.data(), plan_.num_ranks * words, 0);
    for (int token = 0, slot = 0; token < num_tokens_; ++token) {
      for (int k = 0; k < top_k; ++k, ++slot) {
        const bool masked = call.mask_width != 0 && mask[call.mask_width == 1 ? token : slot] == 0;
        int64_t id = masked ? -1 : ids[slot];
        if (phase >= 0) id = replica_of(plan_, choices_, id, phase_after(phase, token));
        if (id < -1 || id >= limit) return slot;
        experts_[slot] = uint32_t(id);
        if (id < 0 || id >= plan_.num_experts) continue;
        bitmaps_[key_of_expert_[id] * words + token / 32] |= 1u << token % 32;
      }
    }
    for (int key = 0; key < plan_.num_ranks; ++key) {
      const uint32_t* bitmap = select_tokens(key).first;
      keys_below_[key + 1] =
          std::accumulate(bitmap, bitmap + words, keys_below_[key],
                          [](int sum, uint32_t word) { return sum + __builtin_popcount(word); });
    }
    return -1;
  }

  const ubep_plan& plan_;
  const uint32_t* key_of_expert_;
  const Words choices_;
  std::vector<uint32_t> experts_, bitmaps_;
  std::vector<int> keys_below_;
  std::vector<uint32_t> sums_;
  int num_tokens_ = 0;
};

}  // namespace ubep::cpu
