// Walks over the tokens that go from one rank to another.
#pragma once

#include "common/call.h"

namespace ubep {

UBEP_FN int bitmap_words(int tokens) { return ceil_div(tokens, 32); }

// The set bits of a bitmap, in order.
template <class Worker>
class Bits {
 public:
  using Words = typename Worker::Words;

  UBEP_FN Bits() {}
  UBEP_FN Bits(const Words& bitmap, int tokens) : bitmap_(bitmap), words_(bitmap_words(tokens)) {}

  UBEP_FN int count() const {
    int total = 0;
    for (int word = 0; word < words_; ++word) total += Worker::count_bits(bitmap_.get(word));
    return total;
  }

  UBEP_FN void skip(int count) {
    for (; count > 0 && refill(); rest_ = 0) {
      const int here = Worker::count_bits(rest_);
      if (here > count) break;
      count -= here;
    }
    for (; count > 0 && rest_ != 0; --count) rest_ &= rest_ - 1;
  }

  // -1 when none is left.
  UBEP_FN int peek() { return refill() ? (loaded_ - 1) * 32 + Worker::lowest_bit(rest_) : -1; }

  UBEP_FN int next() {
    const int bit = peek();
    rest_ &= rest_ - 1;
    return bit;
  }

 private:
  UBEP_FN bool refill() {
    while (rest_ == 0 && loaded_ < words_) rest_ = bitmap_.get(loaded_++);
    return rest_ != 0;
  }

  Words bitmap_{};
  int words_ = 0, loaded_ = 0;
  uint32_t rest_ = 0;
};

// This rank's tokens for one destination, from wherever `tokens` stands, each with its trailer.
template <class Worker>
class Outbox {
 public:
  using Words = typename Worker::Words;

  UBEP_FN Outbox(Call<Worker>& call, int destination, const Bits<Worker>& tokens)
      : call_(call), experts_(call.experts(destination)), tokens_(tokens) {
    if (!empty()) ordinals_ = call.worker.count_experts(experts_, tokens_.peek());
  }

  UBEP_FN bool empty() { return tokens_.peek() < 0; }

  // Makes the next token the worker's current row, fills in all of its trailer but the seal, and returns it.
  UBEP_FN int load(const Words& trailer) {
    const int token = tokens_.next();
    const Words experts = call_.worker.experts_of(token);
    uint32_t slot_mask = 0;
    int targets = 0;
    for (int slot = 0; slot < call_.plan.top_k; ++slot) {
      const uint32_t local = experts.get(slot) - uint32_t(experts_.begin);
      if (local >= uint32_t(experts_.end - experts_.begin)) continue;
      const uint32_t ordinal = ordinals_.get(int(local));
      ordinals_.set(int(local), ordinal + 1);
      trailer.set(kTrailerTargets + targets++, pack(int(local), ordinal));
      slot_mask |= 1u << slot;
    }
    trailer.set(kTrailerSlotMask, slot_mask);
    trailer.set(kTrailerScale, call_.worker.load_token(call_.rows_of_x().at(token), int(call_.args.format)));
    return token;
  }

 private:
  Call<Worker>& call_;
  Range experts_;
  Bits<Worker> tokens_;
  Words ordinals_{};
};

// The dispatch cells that this worker owns: its slice of all arriving rows, by source and then token. Every
// worker derives the slices from the same headers, so each cell has exactly one owner.
template <class Worker>
class Inbox {
 public:
  using Words = typename Worker::Words;

  UBEP_FN Inbox(Call<Worker>& call, const Words& rows_before) : call_(call), rows_before_(rows_before) {
    const ubep_plan& plan = call.plan;
    rows_ = slice(before(plan.num_ranks), plan.num_workers, call.worker.index());
    for (int step = UBEP_MAX_RANKS / 2; step > 0; step /= 2) {
      if (source_ + step < plan.num_ranks && before(source_ + step) <= rows_.begin) source_ += step;
    }
    if (!empty()) open();
  }

  UBEP_FN bool empty() const { return rows_.begin == rows_.end; }
  UBEP_FN int source() const { return source_; }

  // -1 if the source's bitmap does not bear out its count of rows.
  UBEP_FN int next() {
    if (rows_.begin == before(source_ + 1)) {
      while (rows_.begin == before(source_ + 1)) ++source_;
      open();
    }
    ++rows_.begin;
    const int token = tokens_.next();
    if (token < 0 || token >= call_.plan.max_tokens || source_ == call_.plan.rank) return -1;
    return call_.context.dispatch_cell(source_, call_.plan.rank, token);
  }

 private:
  UBEP_FN int before(int source) const { return int(rows_before_.get(source)); }

  // The leader has polled every header before it published the sums.
  UBEP_FN void open() {
    const Layout& layout = call_.layout;
    if (source_ >= fetched_.end) {
      fetched_ = {source_, lesser(source_ + layout.headers_per_fetch, call_.plan.num_ranks)};
      const Strip headers = call_.context.headers(call_.context.window, call_.parity()).from(source_);
      headers_ = call_.worker.fetch(kBitmapStage, headers, fetched_.end - source_, layout.header);
      call_.worker.settle();
    }
    const Words bitmap = headers_.row(source_ - fetched_.begin).from(layout.header_bitmap);
    tokens_ = Bits<Worker>(bitmap, call_.plan.max_tokens);
    tokens_.skip(rows_.begin - before(source_));
  }

  Call<Worker>& call_;
  Words rows_before_;
  Range rows_{0, 0}, fetched_{0, 0};
  int source_ = 0;
  Table<Words> headers_{};
  Bits<Worker> tokens_;
};

}  // namespace ubep
