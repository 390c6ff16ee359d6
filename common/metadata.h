// Headers.
//
// Every call sends every rank a header, and ends only when the leader has all of theirs. A peer's header
// for call n + 1 leaves after its call n has ended, so by the time this rank starts call n + 2, every peer
// has read and re-armed the half that it is about to write. Nothing else guards the reuse of a half.
#pragma once

#include "common/call.h"

namespace ubep {

// Whether a combine returns one row for each token and rank, and not one for each slot.
UBEP_FN bool returns_by_rank(const ubep_call& args) {
  return args.format.kind == UBEP_PLAIN && (args.presum != 0 || args.layout.kind == UBEP_TOKENS);
}

UBEP_FN uint64_t signature(const ubep_call& args, uint64_t handle_call) {
  const bool flag = args.operation == UBEP_DISPATCH ? args.weighted != 0 : returns_by_rank(args);
  uint64_t word = handle_call;
  if (args.format.kind == UBEP_SUPPLIED) word = word << UBEP_DESCRIPTION_BITS | args.format.description;
  word = (word << 1 | uint64_t(flag)) << UBEP_FORMAT_BITS | args.format.kind;
  return word << UBEP_OPERATION_BITS | args.operation;
}

// A job is one part of the header for one destination, in the order of their keys.
template <class Worker>
UBEP_FN Address part_at(const Call<Worker>& call, int job) {
  const int parts = call.plan.header_parts;
  const Address window = call.window(call.rank_of_key(job / parts));
  return call.context.parts(window, call.parity()).at(call.context.part_of(call.plan.rank, job % parts));
}

// Unless `flagged`, the flag follows later, so that one drain serves all parts.
template <class Worker>
UBEP_FN void send_part(Call<Worker>& call, Address part, int words, bool flagged) {
  const Blocking& header = call.layout.header;
  flagged ? call.worker.publish(part, header.first_words(words), call.number())
          : call.worker.write(part + header.flag_bytes, words);
}

UBEP_FN Strided records_of(const Layout& layout, Address header) {
  return {header + uint64_t(layout.header.flag_bytes + layout.header_records * kWordBytes),
          uint64_t(layout.record_words * kWordBytes)};
}

// For the headers that this worker has sent, as one of so many, and then drained.
template <class Worker>
UBEP_FN void flag_headers(Call<Worker>& call, int workers) {
  call.worker.new_message(0);
  for (int job = call.worker.index(); job < call.context.num_parts(); job += workers)
    call.worker.publish(part_at(call, job), call.layout.flag, call.number());
}

template <class Worker>
UBEP_FN void drain_and_flag_headers(Call<Worker>& call, int workers) {
  if (call.worker.index() >= workers) return;
  call.worker.drain();
  flag_headers(call, workers);
}

// Whether each part of a dispatch's header is sure to be one message, which can then carry its flag.
template <class Policy, class Worker>
UBEP_FN bool flags_at_once(const Call<Worker>& call) {
  const int most = call.context.has_bands() ? lesser(call.num_tokens(), int(call.args.layout.max_tokens))
                                            : ceil_div(call.num_tokens(), call.plan.header_parts);
  return Policy::kMarkers && most * call.layout.record_words <= kListWords;
}

template <class Worker>
UBEP_FN Range tokens_of_part(Call<Worker>& call, int part) {
  if (!call.context.has_bands()) return slice(call.num_tokens(), call.plan.header_parts, part);
  const typename Worker::Words starts =
      call.read_now(kExpertStage, Strided{call.args.band_starts, kWordBytes}.at(part), 2);
  return {int(starts.get(0)), int(starts.get(1))};
}

// Lists the rows of one job, and sends that part.
template <class Worker>
UBEP_FN void send_dispatch_part(Call<Worker>& call, int job, uint64_t expected, bool at_once) {
  using Words = typename Worker::Words;
  Worker& worker = call.worker;
  const int parts = call.plan.header_parts, pitch = call.layout.record_words;
  const int words = call.layout.header_records;
  const Address part = part_at(call, job);
  const Range experts = call.experts(call.rank_of_key(job / parts));
  const Range tokens = tokens_of_part(call, job % parts);
  Words header = worker.new_message(at_once ? words + (tokens.end - tokens.begin) * pitch : 0);
  Listing<Words> listing{job / parts, experts, at_once ? header.from(kHeaderCounts) : call.word_per_expert(),
                         tokens, 0};
  listing.counts.clear(experts.end - experts.begin);
  int rows = 0;
  while (listing.tokens.begin < tokens.end) {
    const Table<Words> records{at_once ? header.from(words) : worker.new_message(kListWords), pitch};
    const int listed = worker.list_rows(listing, records, kListWords / pitch);
    if (!at_once && listed > 0) worker.write(records_of(call.layout, part).at(rows), listed * pitch);
    rows += listed;
  }
  if (!at_once) {
    header = worker.new_message(words);
    header.from(kHeaderCounts).fill(listing.counts, experts.end - experts.begin);
  }
  set_pair(header, kHeaderSignature, expected);
  set_pair(header, kHeaderSlots, listing.slots | uint64_t(tokens.end - tokens.begin) << 32);
  header.set(kHeaderRows, uint32_t(rows));
  send_part(call, part, at_once ? words + rows * pitch : words, at_once);
}

// As one of so many workers.
template <class Policy, class Worker>
UBEP_FN void send_combine_headers(Call<Worker>& call, uint64_t expected, int workers) {
  const typename Worker::Words header = call.worker.new_message(kCombineHeaderWords);
  set_pair(header, kHeaderSignature, expected);
  header.set(kHeaderLent, uint32_t(call.args.lent));
  // Every part, since a peer that is in a dispatch by mistake waits for them all.
  for (int job = call.worker.index(); job < call.context.num_parts(); job += workers)
    send_part(call, part_at(call, job), kCombineHeaderWords, Policy::kMarkers);
}

// Waits for the headers one by one, and adds to each rank's entries how long its header took.
template <class Worker>
UBEP_FN bool time_headers(Call<Worker>& call, const Strided& headers) {
  static_assert(UBEP_MAX_RANKS <= 32 * kMaxBatch);
  Worker& worker = call.worker;
  const typename Worker::Words seen = worker.scratch().from(kScratchBatch);
  for (int word = 0; word * 32 < call.plan.num_ranks; ++word) seen.set(word, 0);
  const int64_t start = worker.clock() - call.waited();
  for (int64_t now = start;; now = worker.clock()) {
    int missing = -1;
    for (int rank = call.plan.num_ranks - 1; rank >= 0; --rank) {
      if ((seen.get(rank / 32) >> rank % 32 & 1) != 0) continue;
      if (worker.poll_flags(headers.from(rank), 1, call.number()) == 0) {
        missing = rank;
        continue;
      }
      seen.set(rank / 32, seen.get(rank / 32) | 1u << rank % 32);
      if (now == start) continue;
      const uint64_t waited = uint64_t((now - start) / 1000);
      call.add(call.context.waits_counted().at(rank), waited);
      if (call.args.waits != 0) call.add(Strided{call.args.waits, sizeof(int64_t)}.at(rank), waited);
    }
    if (missing < 0) return true;
    if (!call.keep_waiting(UBEP_HEADERS, missing)) return false;
  }
}

template <class Worker>
UBEP_FN bool await_headers(Call<Worker>& call) {
  const Strided headers = call.context.headers(call.context.window, call.parity());
  const Strided parts = call.context.parts(call.context.window, call.parity());
  for (bool is_timed = call.leads() && call.args.waits != 0;; is_timed = true) {
    if (is_timed && !time_headers(call, headers)) return false;
    if (!call.await(parts, call.context.num_parts(), UBEP_HEADERS, call.leads() && !is_timed)) return false;
    if (call.waited() == 0) return true;
  }
}

// Whether all ranks are in the same call, once their headers are there.
template <class Worker>
UBEP_FN bool check_signatures(Call<Worker>& call, uint64_t expected) {
  const int ranks = call.plan.num_ranks;
  const Strided headers = call.context.headers(call.context.window, call.parity());
  // A signature is as wide as a flag, so the same verb compares them all at once.
  static_assert(kHeaderSignature == 0);
  const Strided signatures{headers.first + call.layout.header.flag_bytes, headers.stride};
  const int rank = call.worker.poll_flags(signatures, ranks, expected);
  if (rank == ranks) return true;
  const uint64_t low = call.read_word(signatures.at(rank)),
                 high = call.read_word(signatures.at(rank) + kWordBytes);
  return call.fail({UBEP_MISMATCH, UBEP_HEADERS, rank, int64_t(low | high << 32), int64_t(expected)});
}

}  // namespace ubep
