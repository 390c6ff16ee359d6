// Dispatch. Metadata workers send the headers, senders the rows, and reorderers place what arrives. A worker
// sends everything before it waits for anything, so any number of workers, even one, makes progress, and a
// split call can stop between the two.
#pragma once

#include "common/mapper.h"
#include "common/metadata.h"
#include "common/reorder.h"

namespace ubep {

template <class Policy, class Worker>
class Dispatch {
 public:
  using Words = typename Worker::Words;

  UBEP_FN explicit Dispatch(Call<Worker>& call) : call_(call), worker_(call.worker), plan_(call.plan) {}

  UBEP_FN bool run() { return (!call_.sends() || send()) && (!call_.receives() || receive()); }

 private:
  UBEP_FN bool reorders() const { return worker_.index() < call_.num_receivers(); }

  UBEP_FN bool send() {
    const int sender = call_.args.part == UBEP_ANNOUNCE ? -1 : worker_.index() - plan_.first_sender;
    const bool announces = call_.args.part != UBEP_AHEAD;
    if (plan_.by_token != 0 && sender >= 0) expect_token(token_in_turn(sender));
    if ((sender >= 0 || worker_.index() < plan_.num_metadata) && !load_routing()) return false;
    if constexpr (Policy::kBarriers) {
      send_rows(sender);
      if (!announces) return true;
      send_headers();
      if (!call_.barrier(0)) return false;
      flag_headers(call_, plan_.num_workers);
    } else {
      if (announces) send_headers();
      if (announces && !flags_at_once<Policy>(call_)) drain_and_flag_headers(call_, plan_.num_metadata);
      send_rows(sender);
      // It may re-arm a cell that it has written itself.
      if (Policy::kRearms && sender >= 0 && reorders() && sends_own_rows(call_)) worker_.drain();
    }
    return true;
  }

  UBEP_FN bool receive() {
    if ((Policy::kBarriers ? call_.leads() : reorders()) && !await_headers(call_)) return false;
    if (Policy::kBarriers && !call_.barrier(1)) return false;
    if (!reorders()) return true;
    const Shape shape{call_.context.num_parts(), call_.layout.header_records};
    const Table<Words> headers =
        worker_.fetch(kHeaderStage, call_.context.parts(call_.context.window, call_.parity()), shape.rows,
                      call_.layout.header.first_words(shape.columns));
    if (!check_signatures(call_, own_signature())) return false;
    worker_.wait_reads();
    Sums<Worker> sums(call_, worker_.running_sums(headers, shape));
    return sums.fit_into_layout() && Reorder<Policy, Worker>(call_, sums).run();
  }

  UBEP_FN uint64_t own_signature() const {
    return signature(call_.args, call_.args.replays == 0 ? 0 : get_pair(call_.head(), kHandleCall));
  }

  UBEP_FN bool load_routing() {
    const bool keeps = worker_.index() == plan_.num_metadata - 1 && call_.args.replays == 0;
    const int slot = worker_.load_routing(call_.args, keeps ? call_.handle().experts(0) : 0, call_.phase());
    if (slot < 0) return true;
    const int words = int(call_.args.id_bytes) / kWordBytes;
    const Words id =
        call_.read_now(kExpertStage, Strided{call_.args.expert_ids, call_.args.id_bytes}.at(slot), words);
    const int64_t value = words == 1 ? int32_t(id.get(0)) : int64_t(get_pair(id, 0));
    // Only where each band has its most tokens, or none, does a relay's kernel get ids unchecked.
    const int slots = greater(int(call_.args.layout.max_tokens), 1) * plan_.top_k;
    return call_.fail({UBEP_BAD_EXPERT, UBEP_ROUTING, plan_.rank, value, slot % slots});
  }

  // For the destinations in this worker's turn, farthest first.
  UBEP_FN void send_headers() {
    if (worker_.index() >= plan_.num_metadata) return;
    const uint64_t expected = own_signature();
    for (int job = worker_.index(); job < call_.context.num_parts(); job += plan_.num_metadata)
      send_dispatch_part(call_, job, expected, flags_at_once<Policy>(call_));
  }

  UBEP_FN void send_rows(int sender) {
    if (sender >= 0) plan_.by_token != 0 ? send_tokens(sender) : send_shares(sender);
  }

  // A token is loaded and quantised once, however many ranks it goes to.
  UBEP_FN void send_tokens(int sender) {
    const int senders = plan_.num_workers - plan_.first_sender;
    const Words ranks = worker_.scratch().from(kScratchPlaces);
    for (int turn = sender, token; (token = token_in_turn(turn)) >= 0; turn += senders) {
      const int count = find_ranks(worker_.experts_of(token), ranks);
      if (count > 0) send_token(token, ranks, count, token_in_turn(turn + senders));
    }
  }

  // One from each part of the header in turn, which is how reorderers await them. -1 after the last.
  UBEP_FN int token_in_turn(int turn) const {
    const int tokens = call_.num_tokens(), parts = plan_.header_parts;
    return turn < tokens ? slice(tokens, parts, turn % parts).begin + turn / parts : -1;
  }

  // Each rank once. Returns how many.
  UBEP_FN int find_ranks(const Words& experts, const Words& ranks) const {
    uint64_t seen = 0;  // by rank modulo 64, which spares most of the search
    int count = 0;
    for (int slot = 0; slot < plan_.top_k; ++slot) {
      const uint32_t expert = experts.get(slot);
      if (expert >= uint32_t(plan_.num_experts)) continue;
      const int rank = call_.rank_of_expert(int(expert));
      if (rank == plan_.rank && !sends_own_rows(call_)) continue;
      int earlier = (seen >> rank % 64 & 1) == 0 ? -1 : count - 1;
      while (plan_.num_ranks > 64 && earlier >= 0 && ranks.get(earlier) != uint32_t(rank)) --earlier;
      if (earlier < 0) ranks.set(count++, uint32_t(rank));
      seen |= uint64_t(1) << rank % 64;
    }
    return count;
  }

  // The rank's own rows come last, if at all.
  UBEP_FN void send_shares(int sender) {
    const Mapper<Worker> mapper(worker_, plan_, sender);
    for (int segment = 0; segment < UBEP_MAX_SEGMENTS + (sends_own_rows(call_) ? 1 : 0); ++segment) {
      Share share = segment < UBEP_MAX_SEGMENTS ? mapper.share(segment) : own_share();
      for (; share.rows > 0; ++share.key, share.skip = 0) share.rows -= send_to_one_rank(share);
    }
  }

  UBEP_FN Share own_share() const {
    const int key = plan_.num_ranks - 1,
              count = Bits<Worker>(worker_.select_tokens(key), call_.num_tokens()).count();
    const Range rows =
        slice(count, plan_.num_workers - plan_.first_sender, plan_.num_workers - 1 - worker_.index());
    return {key, rows.begin, rows.end - rows.begin};
  }

  // Returns how many rows of the share belong to its first destination.
  UBEP_FN int send_to_one_rank(const Share& share) {
    const Words rank = worker_.scratch().from(kScratchPlaces);
    rank.set(0, uint32_t(call_.rank_of_key(share.key)));
    Bits<Worker> tokens(worker_.select_tokens(share.key), call_.num_tokens());
    tokens.skip(share.skip);
    int sent = 0;
    for (int token; sent < share.rows && (token = tokens.next()) >= 0; ++sent)
      send_token(token, rank, 1, sent + 1 < share.rows ? tokens.peek() : -1);
    return sent;
  }

  UBEP_FN void send_token(int token, const Words& ranks, int count, int next_token) {
    const bool weighted = call_.args.weighted != 0;
    const Words weights = weighted ? read_weights(call_, token) : ranks;
    const uint32_t scale = worker_.load_token(call_.args, token);
    expect_token(next_token);
    const Cells cells = dispatch_cells<Policy>(call_);
    const Parcel<Policy, Worker> parcel(call_, cells);
    if (call_.args.format.kind == UBEP_INT8) parcel.trailer().set(kTrailerScale, scale);
    if (weighted) parcel.trailer().from(kTrailerWeights).fill(weights, plan_.top_k);
    for (int index = 0; index < count; ++index)
      parcel.send(int(ranks.get(index)), call_.context.dispatch_cell(plan_.rank, token));
  }

  UBEP_FN void expect_token(int token) {
    const Strided rows = call_.rows_of_x();
    if (token >= 0) worker_.expect_row(rows.at(token), call_.context.bytes_of_x(call_.args));
  }

  Call<Worker>& call_;
  Worker& worker_;
  const ubep_plan& plan_;
};

}  // namespace ubep
