// The routing verbs on a GPU. A block tallies the slots once, with all its threads, and its warps then only
// look things up.
#pragma once

#include "common/simt/staging.h"
#include "common/tokens.h"

namespace ubep::simt {

template <class Gpu>
class Routing {
 public:
  using Words = simt::Words<Gpu>;
  using Counts = Three;

  UBEP_FN Routing(const Context& context, const Staging& staging, const ubep_call& call, Words block,
                  Words warp)
      : context_(context), staging_(staging), call_(call), block_(block), warp_(warp) {}

  // Every thread of the block calls these two, each followed by a barrier.
  UBEP_FN void clear_tally() const {
    const int end = staging_.bitmaps + context_.plan.num_ranks * bitmap_words(num_tokens());
    for (int index = staging_.bad_slot + thread_index<Gpu>(); index < end; index += kBlockThreads)
      block_.put(index, 0);
  }

  // A thread takes runs of slots, so that only the first of their ids misses the cache.
  UBEP_FN void tally() {
    // The block's warps advance their numbers only after the barrier that follows.
    if (call_.replays == 0 && block_.get(staging_.tables + context_.layout.index.choice_words) != 0) {
      const Address number = context_.calls().at(Gpu::block() * (kBlockThreads / Gpu::kLanes));
      phase_ = phase_of_call(Gpu::template load_fresh<uint32_t>(number) + 1);
    }
    constexpr int kRun = 4;
    const int slots = num_tokens() * top_k();
    for (int first = thread_index<Gpu>() * kRun; first < slots; first += kBlockThreads * kRun) {
      UBEP_NO_UNROLL
      for (int slot = first; slot < lesser(first + kRun, slots); ++slot) tally_slot(slot);
    }
  }

  UBEP_FN int load_routing(const ubep_call&, Address keep, int) const {
    for (int slot = Gpu::lane(); keep != 0 && slot < num_tokens() * top_k(); slot += Gpu::kLanes) {
      Gpu::template store<uint32_t>(word_at(keep, slot), uint32_t(id_of(slot)));
    }
    return int(~block_.get(staging_.bad_slot));
  }

  UBEP_FN Three count_below(const Three& pivots) const {
    Three counts{0, 0, 0};
    for (int first = 0; first < pivots.third; first += Gpu::kLanes) {
      const int key = first + Gpu::lane();
      const uint32_t sums = running_sum<Gpu>(key < pivots.third ? block_.get(staging_.rows_by_key + key) : 0);
      counts = {counts.first + sum_of_first(sums, pivots.first - first),
                counts.second + sum_of_first(sums, pivots.second - first),
                counts.third + sum_of_first(sums, pivots.third - first)};
    }
    return counts;
  }

  UBEP_FN Words select_tokens(int key) const {
    return block_.from(staging_.bitmaps + key * bitmap_words(num_tokens()));
  }

  UBEP_FN Words experts_of(int token) const {
    const Words experts = warp_.from(staging_.experts);
    Gpu::sync_warp();
    if (Gpu::lane() < top_k()) experts.put(Gpu::lane(), uint32_t(id_of(token * top_k() + Gpu::lane())));
    Gpu::sync_warp();
    return experts;
  }

  // A lane for each slot of as many whole tokens as fit into 32.
  UBEP_FN int list_rows(Listing<Words>& listing, const Table<Words>& records, int room) const {
    const int lane = Gpu::lane(), slot = lane % top_k(),
              experts = listing.experts.end - listing.experts.begin;
    const uint32_t below = (1u << lane % 32) - 1, below_token = below >> slot;
    const Words lanes_of_expert = warp_.from(staging_.lanes_of_expert);
    lanes_of_expert.clear(experts);
    int rows = 0;
    while (listing.tokens.begin < listing.tokens.end && rows < room) {
      const int tokens = lesser(lesser(32 / top_k(), room - rows), listing.tokens.end - listing.tokens.begin);
      const int expert = lane < tokens * top_k()
                             ? int(id_of(listing.tokens.begin * top_k() + lane)) - listing.experts.begin
                             : -1;
      const bool listed = expert >= 0 && expert < experts;
      const uint32_t all = uint32_t(Gpu::ballot(listed));
      const int target = Gpu::count_bits(all & below & ~below_token);
      const uint32_t firsts = uint32_t(Gpu::ballot(listed && target == 0));
      if (listed) Gpu::atomic_or(lanes_of_expert.at(expert), 1u << lane);
      Gpu::sync_warp();
      const uint32_t same = listed ? lanes_of_expert.get(expert) : 0;
      const uint32_t count = listed ? listing.counts.get(expert) : 0;
      Gpu::sync_warp();
      if (listed) {
        const Words record = records.row(rows + Gpu::count_bits(firsts & below_token));
        record.put(kRecordTargets + target, pack(expert, count + Gpu::count_bits(same & below)));
        if (target == 0) {
          record.put(kRecordToken, uint32_t(listing.tokens.begin + lane / top_k()));
          record.put(kRecordSlotMask, all >> (lane - slot) & kNone >> (32 - top_k()));
          record.put(kRecordSlots, listing.slots + Gpu::count_bits(all & below));
        }
        if ((same & below) == 0) {
          listing.counts.put(expert, count + Gpu::count_bits(same));
          lanes_of_expert.put(expert, 0);
        }
      }
      Gpu::sync_warp();
      listing.tokens.begin += tokens;
      listing.slots += Gpu::count_bits(all);
      rows += Gpu::count_bits(firsts);
    }
    return rows;
  }

  static UBEP_FN Table<Words> running_sums(const Table<Words>& table, Shape shape) {
    for (int column = Gpu::lane(); column < shape.columns; column += Gpu::kLanes) {
      uint32_t sum = 0;
      for (int row = 0; row < shape.rows; ++row)
        table.row(row).put(column, sum += table.row(row).get(column));
    }
    Gpu::sync_warp();
    return table;
  }

 private:
  struct Choices {
    Address first;

    UBEP_FN uint32_t get(int word) const { return Gpu::template load<uint32_t>(word_at(first, word)); }
  };

  UBEP_FN int num_tokens() const { return int(call_.num_tokens); }
  UBEP_FN int top_k() const { return context_.plan.top_k; }

  UBEP_FN void tally_slot(int slot) const {
    const int64_t id = id_of(slot);
    // The complement, so that the first is the largest and 0 is none.
    if (id < -1 || id >= id_limit(context_.plan, call_))
      Gpu::atomic_max(block_.at(staging_.bad_slot), ~uint32_t(slot));
    if (id < 0 || id >= context_.plan.num_experts) return;
    const int key = int(block_.get(staging_.tables + context_.layout.index.key_of_expert + int(id))),
              token = slot / top_k();
    const uint32_t bit = 1u << token % 32;
    if ((Gpu::atomic_or(select_tokens(key).at(token / 32), bit) & bit) == 0)
      Gpu::atomic_add(block_.at(staging_.rows_by_key + key), 1);
  }

  static UBEP_FN int sum_of_first(uint32_t running_sums, int lanes) {
    return lanes <= 0 ? 0 : int(Gpu::shuffle(running_sums, lesser(lanes, int(Gpu::kLanes)) - 1));
  }

  // -1 under a false entry of the mask.
  UBEP_FN int64_t id_of(int slot) const {
    const int entry = call_.mask_width == 1 ? slot / top_k() : slot;
    if (call_.mask_width != 0 && Gpu::template load<uint8_t>(call_.mask + entry) == 0) return -1;
    const Address at = Strided{call_.expert_ids, call_.id_bytes}.at(slot);
    const int64_t id = call_.id_bytes == 8 ? int64_t(Gpu::template load<uint64_t>(at))
                                           : int32_t(Gpu::template load<uint32_t>(at));
    if (phase_ < 0) return id;
    const Choices choices{context_.table_at(context_.layout.index.choices)};
    return replica_of(context_.plan, choices, id, phase_after(phase_, slot / top_k()));
  }

  const Context& context_;
  const Staging& staging_;
  const ubep_call& call_;
  const Words block_, warp_;
  int phase_ = -1;
};

}  // namespace ubep::simt
