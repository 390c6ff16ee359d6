// Where everything lies. common/host/make_layout.h fills in the sizes; every address comes from here.
//
//   window (peers write it)                            private memory (this rank's workers only)
//   +----------+------------------------------+        +----------+---------------------------+
//   | control  | error_word[half]             |        | calls    | [worker] last call number |
//   |          | fault, heartbeat[rank]       |        | barriers | [barrier][worker] flag    |
//   |          | header[half][source][part]   |        | stats    | [expert] rows, [rank] wait|
//   | dispatch | [half][source][token] cell   |        | tables   | the plan's, and the       |
//   | combine  | [half][token][slot] cell     |        |          | address of each window    |
//   | borrowed | [half][token][slot] row      |        | choices  | among replicas            |
//   +----------+------------------------------+        +----------+---------------------------+
//   | lent     | [region] rows that peers read|
//   +----------+------------------------------+
//
// A cell is a trailer and then a row, each a run of blocks. The grid of blocks is the same in every
// call and format, so a place that ever holds a flag never holds payload.
#pragma once

#include "common/formats.h"

namespace ubep {

// How a payload is cut into blocks. A block's first 8 bytes are its marker. If `flag_bytes` is not 0,
// the marker is a flag and the payload starts after `flag_bytes`; otherwise the marker is payload.
// A message is a run of words in one block with a flag; it counts once that equals the call number.
struct Blocking {
  int32_t block_bytes, flag_bytes, blocks, bytes;

  UBEP_FN int block_payload() const { return block_bytes - flag_bytes; }
  UBEP_FN int span() const { return blocks * block_bytes; }
  UBEP_FN int words() const { return bytes / kWordBytes; }
  UBEP_FN Blocking first_words(int count) const {
    return {block_bytes, flag_bytes, blocks, count * kWordBytes};
  }
  UBEP_FN Blocking holding(int payload) const {
    return {block_bytes, flag_bytes, ceil_div(payload, block_payload()), payload};
  }
};

// Cells, and how to read them. A trailer without blocks is not sent.
struct Cells {
  Strided starts;
  Blocking trailer, row;
  int32_t row_offset;

  UBEP_FN Address trailer_at(int cell) const { return starts.at(cell); }
  UBEP_FN Address row_at(int cell) const { return starts.at(cell) + uint64_t(row_offset); }
};

// Words of each part of a header. A dispatch's counts, one for each expert, are followed by a record for each
// row.
enum { kHeaderSignature = 0, kHeaderSlots = 2, kHeaderTokens, kHeaderRows, kHeaderCounts = 6 };
enum { kHeaderLent = 2, kCombineHeaderWords };

// Words of a record. The third counts the slots of the records before it. Each set bit of the slot mask has a
// target: pack(local expert, the slot's ordinal among those for that expert). Both restart in each part.
enum { kRecordToken, kRecordSlotMask, kRecordSlots, kRecordTargets };

// Words of a trailer. Combine sends only the policy word, which common/policies.h explains. A weighted
// dispatch has top_k weights.
enum { kTrailerPolicyWord, kTrailerScale, kTrailerWeights };
constexpr int kMostTrailerWords = kTrailerWeights + UBEP_MAX_TOP_K;

// Words of a ubep_fault up to its silent ranks, and with those.
constexpr int kFaultWords = (sizeof(ubep_fault) - UBEP_MAX_RANKS / 8) / kWordBytes;
UBEP_FN int fault_words(const ubep_plan& plan) { return kFaultWords + ceil_div(plan.num_ranks, 32); }

// A rank's heartbeat follows its fault. It names the last call in which that rank has waited long for a peer.
constexpr int kHeartbeatOffset = sizeof(ubep_fault);

// The status starts with a line of these words: 1 + the index of a worker that has seen a fault, or has
// waited long, or else 0. A line for each worker's ubep_fault follows, and then the abort flag, which the
// host writes: 0, or pack(kind, peer).
enum { kStatusFault, kStatusLongWait };
constexpr int kStatusLineBytes = 192;
static_assert(sizeof(ubep_fault) <= kStatusLineBytes);
UBEP_FN int abort_flag_offset(const ubep_plan& plan) { return (1 + plan.num_workers) * kStatusLineBytes; }

// Words of a handle's head: the dispatch's call number, the slots that it received, its valid rows, the
// ranks that sent it any, and the most slots of one of those.
enum { kHandleCall = 0, kHandleSlots = 2, kHandleRows, kHandleRuns, kHandleLongestRun, kHeadWords };
// Words of an origin: pack(source rank, slot), and the slot's row in the dispatch's output.
enum { kOriginSlot, kOriginRow, kOriginWords };
constexpr uint32_t kSameToken = 1u << 31;  // in the row, unless the slot is its token's first on this rank

struct Handle {
  Address offsets;
  int num_offsets, num_slots;

  // Each slot's expert, or kNone.
  UBEP_FN Address experts(int slot) const { return offsets + uint64_t(2 * num_offsets + slot) * kWordBytes; }
  // For a slot whose expert is local, its row in the dispatch's output.
  UBEP_FN Address places(int slot) const { return experts(num_slots + slot); }
  UBEP_FN Address head() const { return places(num_slots); }
  // Of the slots that arrived, by source rank, token and slot.
  UBEP_FN Strided origins() const { return {head() + kHeadWords * kWordBytes, kOriginWords * kWordBytes}; }
  // Where the origins of each rank that sent any end.
  UBEP_FN Address run_ends(int slots) const { return origins().at(slots); }
  UBEP_FN Address end(int capacity) const {
    return run_ends(capacity) + uint64_t(lesser(capacity, int(UBEP_MAX_RANKS))) * kWordBytes;
  }
};

UBEP_FN Handle handle_of(const ubep_plan& plan, const ubep_call& call) {
  return {call.handle, int(call.layout.num_offsets), int(call.num_tokens) * plan.top_k};
}

constexpr int kPhaseWords = 2048;

// Where each table starts, in words.
struct TableIndex {
  int32_t windows, first_expert, rank_of_key, key_of_expert;
  int32_t choice_words;  // 0 while each id is its own expert
  int32_t words;         // of those, which every call reads
  int32_t phases;        // for a vector unit: that of each of the first slots, where the call's is 0
  int32_t choices;
};

struct Layout {
  uint64_t faults, headers, dispatch, combine, borrowed, window_bytes;
  uint64_t lent, lent_stride;  // past the window, whose memory is reserved; theirs is taken when it is used
  uint64_t barriers, stats, tables, private_bytes, status_bytes;
  uint64_t fault_stride, header_stride, dispatch_stride, combine_stride;
  int32_t row_bytes;                     // of a plain row
  int32_t header_records, record_words;  // where the first starts, and from one to the next
  Blocking row;                          // the widest
  Blocking header, trailer, combine_trailer, flag;
  TableIndex index;
};

// Every id that a live slot may have is below this.
UBEP_FN int id_limit(const ubep_plan& plan, const ubep_call& call) {
  return plan.num_experts + int(call.zero_experts + call.copy_experts + call.const_experts);
}

// What a kernel is given about its buffer.
struct Context {
  ubep_plan plan;
  Layout layout;
  Address window, private_memory;
  Address status;  // in memory that the host can read without waiting for the device

  UBEP_FN Address status_fault(int worker) const { return Strided{status, kStatusLineBytes}.at(1 + worker); }

  UBEP_FN Strided error_words(Address base) const { return {base, uint64_t(plan.line_bytes)}; }
  UBEP_FN Strided faults(Address base) const { return {base + layout.faults, layout.fault_stride}; }

  UBEP_FN int num_parts() const { return plan.num_ranks * plan.header_parts; }
  UBEP_FN bool has_bands() const { return plan.band_tokens != 0; }
  UBEP_FN int part_tokens() const {
    return has_bands() ? plan.band_tokens : ceil_div(plan.max_tokens, plan.header_parts);
  }
  // Parts lie in the order of their rows.
  UBEP_FN int part_of(int rank, int part) const {
    return has_bands() ? part * plan.num_ranks + rank : rank * plan.header_parts + part;
  }
  UBEP_FN int rank_of_part(int index) const {
    return has_bands() ? index % plan.num_ranks : index / plan.header_parts;
  }
  UBEP_FN int source_parts() const { return has_bands() ? 1 : plan.header_parts; }
  UBEP_FN int num_sources() const { return has_bands() ? num_parts() : plan.num_ranks; }
  UBEP_FN Strided parts(Address base, int parity) const {
    return Strided{base + layout.headers, layout.header_stride}.from(parity * num_parts());
  }
  // The first part of each.
  UBEP_FN Strided headers(Address base, int parity) const {
    return {parts(base, parity).first, layout.header_stride * uint64_t(source_parts())};
  }

  // A lone rank's rows never take its window.
  UBEP_FN int dispatch_half_cells() const {
    return plan.num_ranks > 1 ? plan.num_ranks * plan.max_tokens : 0;
  }
  UBEP_FN int combine_half_cells() const { return plan.num_ranks > 1 ? plan.max_tokens * plan.top_k : 0; }
  UBEP_FN int dispatch_cell(int source, int token) const { return source * plan.max_tokens + token; }
  UBEP_FN int cell_source(int cell) const { return cell / plan.max_tokens; }
  UBEP_FN int cell_token(int cell) const { return cell % plan.max_tokens; }

  // In this rank's window, with the longest trailer and row.
  UBEP_FN Cells dispatch_cells(int parity) const {
    const Strided all{window + layout.dispatch, layout.dispatch_stride};
    return {all.from(parity * dispatch_half_cells()), layout.trailer, layout.row, layout.trailer.span()};
  }
  UBEP_FN Cells combine_cells(int parity) const {
    const Strided all{window + layout.combine, layout.combine_stride};
    const Blocking& trailer = layout.combine_trailer;
    return {all.from(parity * combine_half_cells()), trailer, layout.row, trailer.span()};
  }

  // For a slot whose expert's rank has lent its rows, the row in that rank's region.
  UBEP_FN Strided borrowed(Address base, int parity) const {
    return Strided{base + layout.borrowed, kWordBytes}.from(parity * combine_half_cells());
  }
  UBEP_FN Strided lent_rows(Address base, int region) const {
    return {Strided{base + layout.lent, layout.lent_stride}.at(region), uint64_t(layout.row_bytes)};
  }

  UBEP_FN int bytes_of_x(const ubep_call& call) const {
    return is_quantized(call.format) ? layout.row_bytes : int(call.format.value_bytes);
  }
  UBEP_FN Strided rows_of_x(const ubep_call& call) const {
    return {call.x, call.x_pitch != 0 ? call.x_pitch : uint64_t(bytes_of_x(call))};
  }

  UBEP_FN Strided calls() const { return {private_memory, uint64_t(plan.line_bytes)}; }
  UBEP_FN Strided barrier(int which) const {
    const Strided flags{private_memory + layout.barriers, uint64_t(plan.line_bytes)};
    return flags.from(which * plan.num_workers);
  }
  UBEP_FN Address tables() const { return private_memory + layout.tables; }
  UBEP_FN Address table_at(int word) const { return tables() + uint64_t(word) * kWordBytes; }
  UBEP_FN Strided rows_counted() const { return {private_memory + layout.stats, sizeof(int64_t)}; }
  UBEP_FN Strided waits_counted() const { return rows_counted().from(plan.max_local_experts); }
};

}  // namespace ubep
