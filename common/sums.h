// The prefix sums of a dispatch's headers, which give each row its places.
//
// Every reorderer takes them for itself. A leader that published them would add a store, a poll and a load to
// the path of the first row, and to that of the last in a small batch.
#pragma once

#include "common/call.h"

namespace ubep {

UBEP_FN bool has_gaps(const ubep_layout& layout) { return layout.kind == UBEP_PACKED && layout.align > 1; }

template <class Worker>
class Sums {
 public:
  using Words = typename Worker::Words;

  // `running` has the running sums of the headers' words, down the sources and their parts.
  UBEP_FN Sums(Call<Worker>& call, const Table<Words>& running)
      : call_(call),
        running_(running),
        starts_(call.word_per_expert()),
        experts_(call.num_local_experts()),
        last_part_(call.context.num_parts() - 1) {}

  // Checks the headers, and gives each expert its rows. It comes before all else.
  UBEP_FN bool fit_into_layout() {
    const int rank = call_.plan.rank;
    const bool is_bounded = layout().max_tokens < uint64_t(call_.plan.max_tokens) && !has_bands();
    for (int source = 0; is_bounded && source < ranks(); ++source) {
      if (const uint32_t tokens = tokens_up_to(last_part(source)); tokens > layout().max_tokens)
        return call_.fail({UBEP_OVER_TOKENS, UBEP_HEADERS, source, tokens, int64_t(layout().max_tokens)});
    }
    for (int part = 0; part <= last_part_; ++part) {
      const uint32_t rows = up_to(part, kHeaderRows) - rows_;
      most_rows_ = greater(most_rows_, rows);
      rows_ += rows;
    }
    uint64_t slots = 0, start = 0;
    uint32_t fullest = 0;
    // Two at a time, which halves the accesses where a pair is one.
    for (int expert = 0; expert < experts_; expert += 2) {
      const uint64_t both = get_pair(running_.row(last_part_), kHeaderCounts + expert);
      const uint32_t first = uint32_t(both), second = expert + 1 < experts_ ? uint32_t(both >> 32) : 0;
      const uint64_t middle = start + room_for(first);
      set_pair(starts_, expert, uint32_t(start) | middle << 32);
      start = middle + (expert + 1 < experts_ ? room_for(second) : 0);
      slots += uint64_t(first) + second;
      fullest = greater(fullest, greater(first, second));
    }
    starts_.set(experts_, uint32_t(start));
    slots_ = up_to(last_part_, kHeaderSlots);
    if (slots != slots_ || most_rows_ > rows_limit())
      return call_.fail({UBEP_CORRUPT, UBEP_HEADERS, corrupt_source(), 0, 0});
    if (layout().kind == UBEP_PADDED && fullest > padded_rows())
      return call_.fail({UBEP_EXPERT_FULL, UBEP_SUMS, rank, fullest, padded_rows()});
    if (slots > layout().capacity)
      return call_.fail({UBEP_OVER_CAPACITY, UBEP_SUMS, rank, int64_t(slots), int64_t(layout().capacity)});
    const uint64_t valid = layout().kind == UBEP_TOKENS   ? rows_
                           : layout().kind == UBEP_PADDED ? slots
                                                          : start;
    valid_rows_ = uint32_t(valid);
    return valid <= layout().num_rows ||
           call_.fail({UBEP_OVER_CAPACITY, UBEP_SUMS, rank, int64_t(valid), int64_t(layout().num_rows)});
  }

  UBEP_FN int source_of(int part) const { return call_.context.rank_of_part(part); }
  UBEP_FN int last_part(int source) const { return (source + 1) * call_.context.source_parts() - 1; }

  // One word of the headers, summed over the parts up to this one, which may be -1.
  UBEP_FN uint32_t up_to(int part, int word) const { return part < 0 ? 0 : running_.row(part).get(word); }
  // Of its rank alone, or a bound on that.
  UBEP_FN uint32_t tokens_up_to(int part) const {
    if (has_bands()) return uint32_t(call_.plan.max_tokens);
    return up_to(part, kHeaderTokens) - up_to(last_part(source_of(part) - 1), kHeaderTokens);
  }
  UBEP_FN Table<Words> column(int word) const { return {running_.words.from(word), running_.pitch}; }

  UBEP_FN int num_experts() const { return experts_; }
  UBEP_FN uint32_t count(int expert) const { return up_to(last_part_, kHeaderCounts + expert); }
  UBEP_FN uint32_t start(int expert) const { return starts_.get(expert); }
  UBEP_FN uint32_t slots() const { return slots_; }
  UBEP_FN uint32_t valid_rows() const { return valid_rows_; }
  UBEP_FN int most_rows() const { return int(most_rows_); }  // of one part

  // The row for a record's target, or kNone if the headers rule it out. The tokens layout has no such row.
  UBEP_FN uint32_t row_of_target(int part, uint32_t target) const {
    const int expert = owner_of(target);
    if (expert >= experts_) return kNone;
    const uint64_t place = uint64_t(up_to(part - 1, kHeaderCounts + expert)) + uint64_t(position_of(target));
    if (place >= up_to(part, kHeaderCounts + expert)) return kNone;
    const uint64_t row = layout().kind == UBEP_TOKENS ? 0 : start(expert) + place;
    return row < layout().num_rows ? uint32_t(row) : kNone;
  }

 private:
  UBEP_FN int ranks() const { return call_.plan.num_ranks; }
  UBEP_FN bool has_bands() const { return call_.context.has_bands(); }
  UBEP_FN const ubep_layout& layout() const { return call_.args.layout; }

  UBEP_FN uint32_t of(int part, int word) const { return up_to(part, word) - up_to(part - 1, word); }
  UBEP_FN uint32_t padded_rows() const { return uint32_t(layout().num_rows) / uint32_t(experts_); }
  UBEP_FN uint32_t rows_limit() const {
    return lesser(uint32_t(layout().max_tokens), uint32_t(call_.context.part_tokens()));
  }

  // The rows that the layout gives an expert.
  UBEP_FN uint64_t room_for(uint32_t rows) const {
    if (layout().kind == UBEP_PADDED) return padded_rows();
    return has_gaps(layout()) ? (rows + layout().align - 1) / layout().align * layout().align : rows;
  }

  // The first rank whose header contradicts itself, or else this one.
  UBEP_FN int corrupt_source() const {
    for (int part = 0; part <= last_part_; ++part) {
      uint64_t slots = 0;
      for (int expert = 0; expert < experts_; ++expert) slots += of(part, kHeaderCounts + expert);
      if (slots != of(part, kHeaderSlots) || of(part, kHeaderRows) > rows_limit()) return source_of(part);
    }
    return call_.plan.rank;
  }

  Call<Worker>& call_;
  const Table<Words> running_;
  const Words starts_;
  const int experts_, last_part_;
  uint32_t rows_ = 0, most_rows_ = 0, slots_ = 0, valid_rows_ = 0;
};

}  // namespace ubep
