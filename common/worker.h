// The contract between the protocol and a worker: a CPU thread, an AIV core or a GPU warp.
//
// A worker owns its staging memory and has the members below. No verb returns before its source may be
// reused, but what it wrote lands later, by itself and in any order; only `drain` says when it has.
//
// Staging
//   Words                       a view of 32-bit words: get(i), set(i, value), from(i), fill(Words, count)
//   scratch()                   kScratchWords for the protocol's own use, and kMaxBatch for each further list
//   read(stage, address, words) starts to read global memory; valid after `settle` until the stage is reused
//   fetch(stage, strip, count, frame)  the same for notes that have been polled, without their flags
//   settle()                    completes the reads and fetches
//   draft(words)                a fresh message, which the next two verbs send, as often as asked
//   write(address, words)       the draft's words as they are
//   publish(address, frame, flag)  the draft as a note; the flag is never seen before the words
//   drain()                     returns once everything written so far is visible to all
//
// Routing. A slot's key is its destination's place in the mapper's order. It has none if it is dead, names
// no real expert, or repeats a rank within its token.
//   load_routing(call, keep)    one pass over the ids; returns the first slot with a bad id, or -1. If `keep`
//                               is not 0, writes each slot's expert, or kNone, there
//   count_below(pivots)         for each pivot, the keys below it; valid until the next routing verb
//   select_tokens(key)          a bit for each token that has that key
//   count_experts(experts, tokens)  the slots of each of these experts among the first `tokens` tokens;
//                               the caller may change the result
//   experts_of(token)           its top_k experts, or kNone
//   prefix_sum(table, shape, out)  exclusive sums down each column in turn, then the total, which it returns
//
// Rows. The two loads make a row current; the three verbs after them use it.
//   load_token(address, format) from a tensor, quantised as asked; returns the bits of an int8 row's scale
//   expect_token(address)       a hint, after load_token, of the address that the next will have
//   load_cell(address, frame)   from this rank's window
//   count_markers(frame, value) how many of the row's markers would equal the value
//   send_row(address, frame, stamp)  into a cell; no marker is ever seen before the rest of its block
//   place_row(call, places, count, scale)  into these rows of the dispatch's output, scales included
//   reduce(terms, out)          the weighted sum that defines combine
//   poison(address, bytes)      fills them with NaN
//
// Arrival
//   poll_notes(strip, count, flag)  how many notes in a row, from the first, have that flag
//   poll_cells(cells, list, count, watch)  looks at up to kMaxBatch cells; what it sees of a block's marker
//                               holds for every later load of that block
//   kLists                      how many such lists of cells a reorderer keeps, at most kMostLists
//   arm(address, frame, value)  sets every marker of a row that has been used
//   swap_markers(address, frame, from, to)  in this rank's window, ahead of the loads that follow
//
// Waiting
//   index()                     this worker's place in the launch
//   clock()                     nanoseconds
//   idle(waited_ns)             rests
//   kPollsPerCheck              polls between two looks at the alarm and the clock
//   count_bits(word), lowest_bit(word)
#pragma once

#include "common/layout.h"

namespace ubep {

constexpr int kMaxBatch = 32;
static_assert(UBEP_MAX_TOP_K <= kMaxBatch, "combine polls all the slots of a token at once");

constexpr int kMostLists = 4;

constexpr int kMaxTerms = UBEP_MAX_TOP_K + 2;
constexpr int kTermWords = 4;

// Scratch words.
enum {
  kScratchPlaces = 0,
  kScratchTerms = kScratchPlaces + UBEP_MAX_TOP_K,
  kScratchTrailer = kScratchTerms + kMaxTerms * kTermWords,
  kScratchBatch = kScratchTrailer + kTrailerTargets + UBEP_MAX_TOP_K,
  kScratchWords = kScratchBatch + kMaxBatch
};

// Staging areas for reads, by what they hold. A list has at most kListWords.
enum Stage {
  kCallStage,   // kFaultWords each, like the next two
  kAlarmStage,  // the even half's
  kOddAlarmStage,
  kTableStage,
  kHeaderStage,  // all headers, up to their counts
  kSumsStage,
  kBitmapStage,  // Layout::headers_per_fetch whole headers
  kListStage,
  kPlaceStage,   // a list
  kWeightStage,  // a list
  kNumStages
};
constexpr int kListWords = 256;

template <class Words>
struct Table {
  Words words;
  int pitch;

  UBEP_FN Words row(int index) const { return words.from(index * pitch); }
};

struct Shape {
  int rows, columns;
};

struct Three {
  int first, second, third;

  UBEP_FN int operator[](int index) const { return index == 0 ? first : index == 1 ? second : third; }
};

// What send_row does to the markers: a flag is set to `to`; a payload marker equal to `from` becomes `to`.
struct Stamp {
  uint64_t from, to;
};

// What poll_cells looks for. Without `flags` it takes every trailer as sealed, and without `markers` it
// counts no matches.
struct Watch {
  uint64_t flag, marker;
  bool flags, markers;
};

template <class Words>
struct Arrivals {
  uint32_t sealed;        // a bit for each cell whose trailer has its flag, or that has no trailer
  Words matches;          // for each sealed cell, the row's markers that equal Watch::marker
  Table<Words> trailers;  // of the sealed cells
};

enum TermKind { kTensorTerm, kCellTerm, kFloatTerm };

// The rows of one weighted sum, in order. They are in the buffer's dtype, but for float terms.
template <class Words>
struct Terms {
  Words words;
  Frame cell;      // of the cell terms
  bool float_out;  // the sum is stored as fp32
  bool any_float;  // the sum or a term is
  int count;

  UBEP_FN Address address(int term) const { return get_pair(words, term * kTermWords); }
  UBEP_FN uint32_t weight(int term) const { return words.get(term * kTermWords + 2); }
  UBEP_FN uint32_t kind(int term) const { return words.get(term * kTermWords + 3); }

  UBEP_FN void add(TermKind term_kind, Address row, uint32_t weight_bits) {
    set_pair(words, count * kTermWords, row);
    set_pair(words, count++ * kTermWords + 2, weight_bits | uint64_t(term_kind) << 32);
    any_float = any_float || term_kind == kFloatTerm;
  }
};

UBEP_FN int largest_draft(const Context& context) {
  const Layout& layout = context.layout;
  const int notes = greater(layout.header.words(), greater(layout.sums_note.words(), layout.trailer.words()));
  return greater(notes, greater(2 * context.plan.max_local_experts, kFaultWords));
}

// prefix_sum for a worker that has no faster way than one word at a time.
template <class Words>
UBEP_FN uint64_t serial_prefix_sum(const Table<Words>& table, Shape shape, const Words& out) {
  uint64_t total = 0;
  int next = 0;
  for (int column = 0; column < shape.columns; ++column) {
    for (int row = 0; row < shape.rows; ++row) {
      out.set(next++, uint32_t(total));
      total += table.words.get(row * table.pitch + column);
    }
  }
  out.set(next, uint32_t(total));
  return total;
}

}  // namespace ubep
