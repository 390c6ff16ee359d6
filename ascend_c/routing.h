// The routing verbs on a vector core. The scalar unit visits only the slots that a compare has picked out.
//
// One tile of tokens is in UB at a time, which at decode sizes is all of them. Its experts lie by token, as
// in the call. Its keys are made only if the mapper asks. They lie by slot, as floats, because only those
// have a less-than compare: a row of `pitch_` tokens for each slot, so that whole rows can be compared.
#pragma once

#include "ascend_c/vector.h"

namespace ubep::ascend {

class Routing {
 public:
  // The first tile is on its way while the call begins.
  UBEP_FN Routing(const Context& context, const Staging& staging, const ubep_call& call)
      : context_(context),
        plan_(context.plan),
        staging_(staging),
        bits_(staging.routing_bits),
        call_(call),
        num_tokens_(int(call.num_tokens)) {
    const int index = int(AscendC::GetBlockIdx());
    const bool routes = index < plan_.num_metadata || index >= plan_.first_sender;
    if (call.operation == UBEP_DISPATCH && call.part != UBEP_FINISH && routes && num_tokens_ > 0)
      load_tile(0);
  }

  UBEP_FN int load_routing(const ubep_call&, Address keep, int phase) {
    phase_ = phase;
    if (phase >= 0 && num_tokens_ > 0) choose_replicas();
    if (plan_.by_token != 0 && AscendC::GetBlockIdx() >= plan_.num_metadata) return -1;
    for (int first = 0; first < num_tokens_; first += staging_.tile_tokens) {
      visit(first);
      const int bad = find_bad_id();
      if (bad >= 0) return first * plan_.top_k + bad;
      if (keep == 0) continue;
      store(Strided{keep, kWordBytes}.at(first * plan_.top_k), staging_.experts, slots_ * kWordBytes);
      if (num_tokens_ > staging_.tile_tokens) UBEP_SYNC(MTE3_V);  // another tile will take its place
    }
    return -1;
  }

  // The last tile's bits are counted only if they are asked for.
  struct Counts {
    const Routing& routing;
    Three earlier;

    UBEP_FN int operator[](int pivot) const {
      return earlier[pivot] + routing.count(pivot, routing.padded());
    }
  };

  UBEP_FN Counts count_below(const Three& pivots) {
    Counts counts{*this, {0, 0, 0}};
    for (int first = 0; first < num_tokens_; first += staging_.tile_tokens) {
      if (first > 0) counts.earlier = {counts[0], counts[1], counts[2]};
      visit_keys(first);
      for (int pivot = 0; pivot < 3; ++pivot) {
        vector::compare(result(pivot), staging_.keys, vector::CMPMODE::LT, float(pivots[pivot]), padded());
      }
      UBEP_SYNC(V_S);
    }
    return counts;
  }

  UBEP_FN Words select_tokens(int key) {
    const Words bitmap{staging_.bitmap, 0};
    for (int first = 0; first < num_tokens_; first += staging_.tile_tokens) {
      visit_keys(first);
      vector::compare(result(0), staging_.keys, vector::CMPMODE::EQ, float(key), padded());
      UBEP_SYNC(V_S);
      const int words = pitch_ / kRepeat;
      for (int word = 0; word < words; ++word) {
        uint64_t tokens = 0;
        for (int slot = 0; slot < plan_.top_k; ++slot) tokens |= bits(0, slot * words + word);
        set_pair(bitmap, first / 32 + 2 * word, tokens);
      }
    }
    return bitmap;
  }

  UBEP_FN Words experts_of(int token) {
    visit(token - token % staging_.tile_tokens);
    if (!has_experts_) UBEP_SYNC(V_S);
    has_experts_ = true;
    return {staging_.experts, (token - first_token_) * plan_.top_k};
  }

  UBEP_FN int list_rows(Listing<Words>& listing, const Table<Words>& records, int room) {
    const int top_k = plan_.top_k;
    int rows = 0;
    Range& left = listing.tokens;
    for (; left.begin < left.end; left.begin = first_token_ + slots_ / top_k) {
      visit(left.begin - left.begin % staging_.tile_tokens);
      compare_with_range(listing.experts, vector::CMPMODE::LT);
      const int first = (left.begin - first_token_) * top_k;
      const int end = lesser(slots_, (left.end - first_token_) * top_k);
      int token = -1, targets = 0;
      uint32_t mask = 0;
      for (int word = first / 64; word * 64 < end; ++word) {
        uint64_t rest = bits(0, word) & low_bits(end - word * 64) & ~low_bits(greater(first - word * 64, 0));
        for (; rest != 0; rest &= rest - 1) {
          const int slot = word * 64 + lowest_set(rest);
          if (first_token_ + slot / top_k != token) {
            token = left.begin = first_token_ + slot / top_k;
            if (rows == room) return rows;
            records.row(rows++).set(kRecordSlots, listing.slots);
            mask = targets = 0;
          }
          const Words record = records.row(rows - 1);
          mask |= 1u << slot % top_k;
          set_pair(record, kRecordToken, uint32_t(token) | uint64_t(mask) << 32);
          record.set(kRecordTargets + targets++,
                     listing.next_target(int(Words{staging_.experts, 0}.get(slot))));
        }
      }
    }
    return rows;
  }

  // Adds the table to itself at doubling distances.
  UBEP_FN Table<Words> running_sums(const Table<Words>& table, Shape shape) const {
    const Region all = table.words.region;
    for (int distance = 1; distance < shape.rows; distance *= 2) {
      const Region later = all.from(distance * table.pitch * kWordBytes);
      const int words = (shape.rows - distance) * table.pitch;
      vector::add<int32_t>(staging_.work, later, all, words);
      vector::copy(later, staging_.work, words * kWordBytes);
    }
    UBEP_SYNC(V_S);
    return table;
  }

 private:
  UBEP_FN int padded() const { return pitch_ * plan_.top_k; }
  UBEP_FN Region array(int index) const {
    return staging_.work.from(index * staging_.tile_tokens * plan_.top_k * kWordBytes);
  }
  UBEP_FN Region result(int index) const { return bits_.part(index, whole_units(padded() / 8)); }
  UBEP_FN uint64_t bits(int index, int word) const {
    return view<uint64_t>(result(index)).GetValue(uint32_t(word));
  }

  UBEP_FN int count(int index, int slots) const {
    int total = 0;
    for (int done = 0; done < slots; done += 64)
      total += count_set(bits(index, done / 64) & low_bits(slots - done));
    return total;
  }

  UBEP_FN void visit(int first) {
    if (first == first_token_) return;
    UBEP_SYNC(S_V);     // the scalar unit has read the last tile
    UBEP_SYNC(V_MTE2);  // the work area is free
    load_tile(first);
    if (phase_ >= 0) choose_replicas();
  }

  // A compare may follow.
  UBEP_FN void visit_keys(int first) {
    visit(first);
    if (!has_keys_) make_keys();
    has_keys_ = true;
    UBEP_SYNC(S_V);  // the scalar unit has read the last result
  }

  UBEP_FN Region ramp() {
    if (!has_ramp_) vector::make_ramp(staging_.ramp);
    has_ramp_ = true;
    return staging_.ramp;
  }

  UBEP_FN void load_tile(int first) {
    const int tokens = lesser(int(staging_.tile_tokens), num_tokens_ - first);
    first_token_ = first;
    has_experts_ = has_keys_ = false;
    slots_ = tokens * plan_.top_k;
    pitch_ = round_up(tokens, kRepeat);
    const int id_bytes = int(call_.id_bytes), mask_width = int(call_.mask_width);
    const Region ids = array(0), narrow_ids = array(2), mask = array(4);

    load(ids, Strided{call_.expert_ids, call_.id_bytes}.at(first * plan_.top_k), slots_ * id_bytes);
    if (mask_width != 0) load(mask, Strided{call_.mask, call_.mask_width}.at(first), tokens * mask_width);
    UBEP_SYNC(MTE2_V);

    vector::fill<int32_t>(staging_.experts, -1, padded());
    const Region narrow = mask_width != 0 ? narrow_ids : staging_.experts;
    // This saturates, so an id that does not fit stays bad.
    if (id_bytes == 8) vector::cast<int32_t, int64_t>(narrow, ids, vector::RoundMode::CAST_NONE, slots_);
    if (id_bytes == 4) vector::shift<int32_t>(narrow, ids, 0, slots_);
    if (mask_width == 0) return;
    vector::cast<float, int32_t>(ids, narrow, vector::RoundMode::CAST_RINT, slots_);
    apply_mask(ids, mask, tokens * mask_width);
    vector::cast<int32_t, float>(staging_.experts, ids, vector::RoundMode::CAST_RINT, slots_);
  }

  // As replica_of.
  UBEP_FN void choose_replicas() {
    const TableIndex& index = context_.layout.index;
    const Region sums = array(0), offsets = array(1), values = array(2), table = array(kChoiceArrays);
    const int words = int(Words{staging_.stages[kTableStage], 0}.get(index.choice_words));
    UBEP_SYNC(V_MTE2);  // the work area is free
    load(table, context_.table_at(index.choices), words * kWordBytes);
    vector::fill<int32_t>(offsets, -1, slots_);
    vector::max_of_ints(offsets, staging_.experts, slots_);
    vector::at_most<int32_t>(offsets, plan_.num_ids, slots_);
    vector::scale<int32_t>(offsets, offsets, kWordBytes, slots_);
    vector::shift<int32_t>(offsets, offsets, kWordBytes, slots_);
    UBEP_SYNC(MTE2_V);
    // The phases come while the gathers run. No keys have been made yet.
    load(sums, context_.table_at(index.phases), slots_ * kWordBytes);
    vector::gather(values, table, offsets, slots_);
    vector::gather(staging_.keys, table, offsets, slots_, choice_entries(plan_) * kWordBytes);
    UBEP_SYNC(MTE2_V);
    vector::shift<int32_t>(sums, sums, phase_after(phase_, first_token_), slots_);
    vector::multiply<int32_t>(sums, values, slots_);
    vector::add<int32_t>(sums, sums, staging_.keys, slots_);
    vector::drop_bits(sums, UBEP_PHASE_BITS, slots_);
    vector::scale<int32_t>(offsets, sums, kWordBytes, slots_);
    vector::gather(values, table, offsets, slots_);
    vector::add<int32_t>(staging_.experts, staging_.experts, values, slots_);
  }

  // (id + 1) * live - 1, which is -1 under a false entry whatever the id.
  UBEP_FN void apply_mask(Region ids, Region mask, int entries) {
    Region live = array(1);
    vector::cast<half, int8_t>(array(3), mask, vector::RoundMode::CAST_NONE, entries);
    vector::cast<float, half>(live, array(3), vector::RoundMode::CAST_NONE, entries);
    vector::non_zero(live, entries);
    if (entries != slots_) {
      // Slot s looks up token floor((s + 0.5) / top_k); the half keeps rounding errors off the boundaries.
      for (int done = 0; done < slots_; done += kRepeat) {
        vector::shift(array(3).from(done * kWordBytes), ramp(), float(done) + 0.5f, kRepeat);
      }
      vector::scale(array(3), array(3), 1.0f / float(plan_.top_k), slots_);
      vector::cast<int32_t, float>(array(2), array(3), vector::RoundMode::CAST_FLOOR, slots_);
      vector::scale<int32_t>(array(2), array(2), kWordBytes, slots_);
      vector::gather(array(3), live, array(2), slots_);
      live = array(3);
    }
    vector::shift(ids, ids, 1.0f, slots_);
    vector::multiply(ids, live, slots_);
    vector::shift(ids, ids, -1.0f, slots_);
  }

  // The first result gets the slots whose id is inside the range (LT) or outside it (GT), by its distance
  // from the middle.
  UBEP_FN void compare_with_range(Range ids, vector::CMPMODE mode) const {
    const int count = round_up(slots_, kRepeat);
    const Region distances = array(0);
    vector::cast<float, int32_t>(distances, staging_.experts, vector::RoundMode::CAST_RINT, count);
    vector::shift(distances, distances, float(1 - ids.begin - ids.end) * 0.5f, count);
    vector::magnitude(distances, distances, count);
    UBEP_SYNC(S_V);  // the scalar unit has read the last result
    vector::compare(result(0), distances, mode, float(ids.end - ids.begin) * 0.5f, count);
    UBEP_SYNC(V_S);
  }

  // The tile's first slot with a bad id, or -1.
  UBEP_FN int find_bad_id() const {
    compare_with_range(Range{-1, id_limit(plan_, call_)}, vector::CMPMODE::GT);
    for (int word = 0; word * 64 < slots_; ++word) {
      if (const uint64_t bad = bits(0, word); bad != 0) return word * 64 + lowest_set(bad);
    }
    return -1;
  }

  UBEP_FN void make_keys() {
    const int count = padded(), top_k = plan_.top_k;
    const Region offsets = array(2);
    // The tables start with the keys of the ids from -1 to num_experts.
    vector::shift<int32_t>(offsets, staging_.experts, 1, count);
    vector::at_most<int32_t>(offsets, plan_.num_experts + 1, count);
    vector::scale<int32_t>(offsets, offsets, kWordBytes, count);
    vector::gather(array(3), staging_.stages[kTableStage], offsets, count);

    vector::scale(array(0), ramp(), float(top_k * kWordBytes), kRepeat);
    for (int done = 0; done < count; done += kRepeat) {
      const int first_slot = done % pitch_ * top_k + done / pitch_;
      vector::shift(array(1).from(done * kWordBytes), array(0), float(first_slot * kWordBytes), kRepeat);
    }
    vector::cast<int32_t, float>(offsets, array(1), vector::RoundMode::CAST_RINT, count);
    vector::gather(array(4), array(3), offsets, count);
    vector::cast<float, int32_t>(staging_.keys, array(4), vector::RoundMode::CAST_RINT, count);
    drop_repeats();
  }

  // Gives the key `num_ranks`, which is none, to each slot whose key an earlier slot of its token has.
  UBEP_FN void drop_repeats() const {
    const Region keys = staging_.keys, negated = array(0), first_of_its_kind = array(1), differs = array(2);
    const float none = float(plan_.num_ranks);
    vector::scale(negated, keys, -1.0f, padded());
    vector::fill(first_of_its_kind, 1.0f, padded());
    for (int earlier = pitch_; earlier < padded(); earlier += pitch_) {
      const int count = padded() - earlier;
      vector::add(differs, keys.from(earlier * kWordBytes), negated, count);
      vector::multiply(first_of_its_kind.from(earlier * kWordBytes), differs, count);
      // A product of eight differences cannot overflow.
      if (earlier % (8 * pitch_) == 0 || count == pitch_) vector::non_zero(first_of_its_kind, padded());
    }
    vector::shift(keys, keys, -none, padded());
    vector::multiply(keys, first_of_its_kind, padded());
    vector::shift(keys, keys, none, padded());
  }

  const Context& context_;
  const ubep_plan& plan_;
  const Staging& staging_;
  const Region bits_;
  const ubep_call& call_;
  const int num_tokens_;
  int phase_ = -1, first_token_ = -1, slots_ = 0, pitch_ = 0;
  bool has_experts_ = false, has_keys_ = false, has_ramp_ = false;
};

}  // namespace ubep::ascend
