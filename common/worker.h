// What the protocol and a worker pass each other. common/contract.h has the verbs that take these.
#pragma once

#include "common/replicas.h"

namespace ubep {

constexpr int kMaxBatch = 32;
static_assert(UBEP_MAX_TOP_K <= kMaxBatch, "combine polls all the slots of a token at once");

constexpr int kMaxTerms = UBEP_MAX_TOP_K + 2;
constexpr int kTermWords = 4;

// Scratch words. An item of a batch is a record, or one token's origins. After the items comes a word for
// each local expert.
constexpr int kReadAlignment = 8;  // in words, of where `read_into` may write
enum {
  kScratchPlaces = 0,
  kScratchTerms = kScratchPlaces + UBEP_MAX_TOP_K,
  kScratchBatch = kScratchTerms + kMaxTerms * kTermWords,
  kScratchItems = kScratchBatch + kMaxBatch
};
static_assert(kScratchItems % kReadAlignment == 0);

UBEP_FN int item_words(const ubep_plan& plan) {
  return round_up(greater(kRecordTargets + plan.top_k, kOriginWords * plan.top_k), kReadAlignment);
}
UBEP_FN int scratch_experts(const ubep_plan& plan) { return kScratchItems + kMaxBatch * item_words(plan); }
UBEP_FN int scratch_words(const ubep_plan& plan) {
  return scratch_experts(plan) + plan.max_local_experts + 1;
}

// Staging areas for reads, by what they hold.
enum Stage {
  kCallStage,  // kFaultWords each, like the next three
  kHeadStage,
  kErrorStage,  // the even half's
  kOddErrorStage,
  kTableStage,
  kHeaderStage,  // all headers, up to their counts, or a word for each rank
  kExpertStage,  // a word or two for each slot of a token, like the next two
  kPlaceStage,
  kWeightStage,
  kNumStages
};

// Of the records that a worker composes at once.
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

// How far the records for one destination have got.
template <class Words>
struct Listing {
  int key;
  Range experts;
  Words counts;  // of each of these experts
  Range tokens;  // that are left
  uint32_t slots;

  UBEP_FN uint32_t next_target(int expert) {
    const int local = expert - experts.begin;
    const uint32_t ordinal = counts.get(local);
    counts.set(local, ordinal + 1);
    ++slots;
    return pack(local, ordinal);
  }
};

struct Three {
  int first, second, third;

  UBEP_FN int operator[](int index) const { return index == 0 ? first : index == 1 ? second : third; }
};

// What send_row does to the markers: a flag is set to `to`; a payload marker equal to `from` becomes `to`.
struct MarkerSwap {
  uint64_t from, to;
};

// What poll_cells looks for. Without `flags` it takes every trailer as flagged, and without `markers` it
// counts no matches.
struct Watch {
  uint64_t flag, marker;
  bool flags, markers;
};

template <class Words>
struct Arrivals {
  uint32_t flagged;       // a bit for each cell whose trailer has its flag, or that has no trailer
  Words matches;          // for each flagged cell, the row's markers that equal Watch::marker
  Table<Words> trailers;  // of the flagged cells
};

enum TermKind { kTensorTerm, kCellTerm, kFloatTerm };

// The rows of one weighted sum, in order. They are in the buffer's dtype, but for float terms.
template <class Words>
struct Terms {
  Words words;
  Range elements;  // that are summed; the first is a multiple of 8, and starts a block if there are several
  Blocking cell;   // of the cell terms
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

UBEP_FN int largest_message(const Context& context) {
  const ubep_plan& plan = context.plan;
  return greater(greater(context.layout.header_records + kListWords, 2 * plan.max_local_experts + 2),
                 greater(context.num_sources(), fault_words(plan)));
}

}  // namespace ubep
