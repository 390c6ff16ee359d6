// A dispatch's last role: each row goes to its places in the output. A row's record gives those before the
// row is there, so that little is left to do when it comes.
#pragma once

#include "common/cells.h"
#include "common/metadata.h"
#include "common/places.h"
#include "common/tokens.h"

namespace ubep {

template <class Policy, class Worker>
UBEP_FN Cells dispatch_cells(const Call<Worker>& call) {
  Cells cells = call.context.dispatch_cells(call.parity());
  cells.row = call.row();
  if (call.args.weighted != 0) return cells;
  cells.trailer = cells.trailer.first_words(kTrailerWeights);
  const bool vouches = !Policy::kBarriers && (Policy::kRearms || !Policy::kMarkers);
  if (!vouches && call.args.format.kind != UBEP_INT8) cells.trailer.blocks = 0;
  return cells;
}

// A split call does, so that its finish needs none of the inputs. So does a sender that has quantised the
// token for the other ranks anyway.
template <class Worker>
UBEP_FN bool sends_own_rows(const Call<Worker>& call) {
  return !call.is_whole() ||
         (call.plan.by_token != 0 && is_quantized(call.args.format) && call.plan.num_ranks > 1);
}

template <class Worker>
UBEP_FN typename Worker::Words read_weights(Call<Worker>& call, int token) {
  const int top_k = call.plan.top_k;
  return call.read_now(kWeightStage, Strided{call.args.weights, kWordBytes}.at(token * top_k), top_k);
}

template <class Policy, class Worker>
class Reorder {
 public:
  using Words = typename Worker::Words;

  UBEP_FN Reorder(Call<Worker>& call, const Sums<Worker>& sums)
      : call_(call),
        worker_(call.worker),
        plan_(call.plan),
        sums_(sums),
        cells_(dispatch_cells<Policy>(call)),
        batch_(call, cells_) {}

  UBEP_FN bool run() {
    // The last workers are the last to be dealt rows.
    const int workers = call_.num_receivers(), from_last = workers - 1 - worker_.index();
    const bool keeps = call_.args.replays == 0;
    if (from_last == 0) write_counts(call_, sums_);
    if (from_last == 1 % workers && keeps) write_head(call_, sums_);
    if (from_last == 2 % workers && keeps && call_.args.layout.num_offsets != 0) write_offsets(call_, sums_);
    if (from_last == 3 % workers && keeps) count_rows(call_, sums_);
    if (call_.args.source_counts != 0) write_source_counts(call_, sums_);
    // What needs no peer comes first: it gives the rows time to arrive.
    clear_unused_rows(call_, sums_);
    Deal<Words> deal(sums_.column(kHeaderRows), call_.context.num_parts(), sums_.most_rows(), plan_.rank,
                     workers, worker_.index());
    for (bool more = true; more || batch_.awaited() != 0;) {
      // Each turn costs a wait for memory, so it takes many records.
      if (more && Worker::count_bits(batch_.awaited()) <= kMaxBatch / 2 && !take_records(deal, more))
        return false;
      if (batch_.awaited() != 0 && !place_arrivals()) return false;
    }
    return true;
  }

 private:
  UBEP_FN bool by_token() const { return call_.args.layout.kind == UBEP_TOKENS; }

  // Fills the free indexes of the batch. This rank's own rows need no waiting for, unless it has sent them.
  UBEP_FN bool take_records(Deal<Words>& deal, bool& more) {
    const Context& context = call_.context;
    const Strided parts = context.parts(context.window, call_.parity());
    const Words rows = worker_.scratch().from(kScratchPlaces);
    uint32_t taken = 0;
    for (uint32_t free = ~batch_.awaited(); free != 0 && (more = deal.next()); free &= free - 1) {
      const int index = Worker::lowest_bit(free);
      const Address record = records_of(call_.layout, parts.at(deal.run())).at(deal.ordinal());
      worker_.read_into(call_.items().row(index), record, call_.layout.record_words);
      rows.set(index, pack(deal.run(), uint32_t(deal.ordinal())));
      taken |= 1u << index;
    }
    if (taken != 0) worker_.wait_reads();
    for (; taken != 0; taken &= taken - 1) {
      const int index = Worker::lowest_bit(taken);
      const Words record = call_.items().row(index);
      const uint32_t row = rows.get(index);
      const int source = sums_.source_of(owner_of(row));
      const int token = find_places(record, owner_of(row), position_of(row));
      if (token < 0) return call_.fail({UBEP_CORRUPT, UBEP_HEADERS, source, 0, 0});
      if (source != plan_.rank || sends_own_rows(call_)) {
        batch_.add(index, context.dispatch_cell(source, token));
      } else {
        const Words weights = call_.args.weighted != 0 ? read_weights(call_, token) : record;
        place(record, worker_.load_token(call_.args, token), weights);
      }
    }
    return true;
  }

  // Turns a record's targets into rows of the output, and notes in the handle how combine finds the way back.
  // Returns its token, or -1 if the source's header rules the record out.
  UBEP_FN int find_places(const Words& record, int part, int ordinal) {
    const uint64_t both = get_pair(record, kRecordToken);
    const uint32_t token = uint32_t(both), slots = uint32_t(both >> 32);
    const int count = Worker::count_bits(slots), top_k = plan_.top_k, source = sums_.source_of(part);
    const uint64_t first = uint64_t(sums_.up_to(part - 1, kHeaderSlots)) + record.get(kRecordSlots);
    if (slots == 0 || slots >> (top_k - 1) > 1 ||
        first + uint64_t(count) > lesser(sums_.up_to(part, kHeaderSlots), sums_.slots()) ||
        token >= lesser(sums_.tokens_up_to(part), uint32_t(plan_.max_tokens)))
      return -1;
    const Words targets = record.from(kRecordTargets);
    const uint32_t token_row = by_token() ? sums_.up_to(part - 1, kHeaderRows) + uint32_t(ordinal) : 0;
    if (by_token() && call_.args.out_ids != 0) write_ids(targets, slots, int(token_row));
    const Words origins = worker_.new_message(kOriginWords * count);
    uint32_t rest = slots;
    for (int index = 0; index < count; ++index, rest &= rest - 1) {
      const uint32_t slot_row = sums_.row_of_target(part, targets.get(index)), row = slot_row + token_row;
      if (slot_row == kNone) return -1;
      targets.set(index, row);
      const uint32_t slot = token * uint32_t(top_k) + uint32_t(Worker::lowest_bit(rest));
      set_pair(origins, kOriginWords * index,
               pack(source, slot) | uint64_t(index == 0 ? row : row | kSameToken) << 32);
    }
    if (call_.args.replays != 0) return int(token);
    worker_.write(call_.handle().origins().at(int(first)), kOriginWords * count);
    rest = source == plan_.rank ? slots : 0;
    for (int index = 0; rest != 0; ++index, rest &= rest - 1)
      call_.write_word(call_.handle().places(int(token) * top_k + Worker::lowest_bit(rest)),
                       targets.get(index));
    return int(token);
  }

  // A row of the tokens layout has an expert and a weight for every slot.
  UBEP_FN void write_ids(const Words& targets, uint32_t slots, int row) {
    const int top_k = plan_.top_k;
    const Words ids = worker_.new_message(2 * top_k);
    for (int slot = 0, index = 0; slot < top_k; ++slot) {
      const int id = (slots >> slot & 1) == 0 ? -1 : owner_of(targets.get(index++));
      set_pair(ids, 2 * slot, uint64_t(int64_t(id)));
    }
    worker_.write(Strided{call_.args.out_ids, uint64_t(2 * top_k * kWordBytes)}.at(row), 2 * top_k);
  }

  UBEP_FN bool place_arrivals() {
    uint32_t arrived = batch_.poll();
    if (arrived == 0) {
      const int cell = batch_.cell(Worker::lowest_bit(batch_.awaited()));
      return call_.keep_waiting(UBEP_ROWS, call_.context.cell_source(cell));
    }
    for (; arrived != 0; arrived &= arrived - 1) {
      const int index = Worker::lowest_bit(arrived);
      const Address row = cells_.row_at(batch_.cell(index));
      const Words trailer = batch_.trailer(index);
      worker_.load_cell(row, cells_.row);
      place(call_.items().row(index), call_.args.format.kind == UBEP_INT8 ? trailer.get(kTrailerScale) : 0,
            trailer.from(kTrailerWeights));
      rearm<Policy>(worker_, row, cells_.row);
    }
    return true;
  }

  // Stores the current row. `weights` are its token's, if the call has any.
  UBEP_FN void place(const Words& record, uint32_t scale, const Words& weights) {
    const ubep_call& args = call_.args;
    const Words places = record.from(kRecordTargets);
    const uint32_t slots = record.get(kRecordSlotMask);
    if (args.backward != 0) return place_gradients(places, slots, weights);
    const int copies = by_token() ? 1 : Worker::count_bits(slots);
    worker_.place_row(args, places, copies);
    if (args.format.kind == UBEP_INT8) {
      worker_.new_message(1).set(0, scale);
      for (int copy = 0; copy < copies; ++copy)
        worker_.write(Strided{args.scales, kWordBytes}.at(int(places.get(copy))), 1);
    }
    if (args.weighted != 0) place_weights(places, slots, weights);
  }

  UBEP_FN void place_weights(const Words& places, uint32_t slots, const Words& weights) {
    const int top_k = plan_.top_k;
    if (by_token()) {
      const Words row = worker_.new_message(top_k);
      for (int slot = 0; slot < top_k; ++slot)
        row.set(slot, (slots >> slot & 1) == 0 ? 0 : weights.get(slot));
      const Strided rows{call_.args.out_weights, uint64_t(top_k * kWordBytes)};
      return worker_.write(rows.at(int(places.get(0))), top_k);
    }
    for (int index = 0; slots != 0; ++index, slots &= slots - 1) {
      call_.write_word(Strided{call_.args.out_weights, kWordBytes}.at(int(places.get(index))),
                       weights.get(Worker::lowest_bit(slots)));
    }
  }

  UBEP_FN void place_gradients(const Words& places, uint32_t slots, const Words& weights) {
    const ubep_call& args = call_.args;
    for (int index = 0; slots != 0; ++index, slots &= slots - 1) {
      const int row = int(places.get(index));
      const uint32_t factor =
          args.presum != 0 ? call_.read_now(kPlaceStage, Strided{args.weights, kWordBytes}.at(row), 1).get(0)
                           : weights.get(Worker::lowest_bit(slots));
      const uint64_t offset = uint64_t(row) * args.format.value_bytes;
      const uint32_t product =
          worker_.place_gradient(args, args.out + offset, factor, args.expert_rows + offset);
      call_.write_word(Strided{args.out_weights, kWordBytes}.at(row), product);
    }
  }

  Call<Worker>& call_;
  Worker& worker_;
  const ubep_plan& plan_;
  const Sums<Worker>& sums_;
  const Cells cells_;
  Batch<Policy, Worker> batch_;
};

}  // namespace ubep
