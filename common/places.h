// What a dispatch writes beside the rows that arrive.
#pragma once

#include "common/sums.h"

namespace ubep {

constexpr uint8_t kAllOnes = 0xFF;  // a NaN in every dtype, and -1 in every integer

template <class Worker>
UBEP_FN void fill_rows(Worker& worker, const Strided& tensor, Range rows, uint8_t value) {
  if (tensor.first != 0 && rows.begin < rows.end)
    worker.fill_bytes(tensor.at(rows.begin), tensor.stride * uint64_t(rows.end - rows.begin), value);
}

template <class Worker>
UBEP_FN void write_counts(Call<Worker>& call, const Sums<Worker>& sums) {
  const int experts = sums.num_experts(), sources = call.context.num_sources();
  const typename Worker::Words counts = call.worker.new_message(2 * experts);
  for (uint32_t expert = 0, count = 0; expert < uint32_t(experts); ++expert) {
    count = (call.args.layout.cumulative != 0 ? count : 0) + sums.count(int(expert));
    set_pair(counts, 2 * int(expert), count);
  }
  call.worker.write(call.args.counts, 2 * experts);
  if (call.args.source_rows == 0) return;
  const typename Worker::Words rows = call.worker.new_message(sources);
  for (int source = 0; source < sources; ++source)
    rows.set(source, sums.up_to(sums.last_part(source), kHeaderRows));
  call.worker.write(call.args.source_rows, sources);
}

// Adds this dispatch's counts to the statistics. The batch's items are still free.
template <class Worker>
UBEP_FN void count_rows(Call<Worker>& call, const Sums<Worker>& sums) {
  const typename Worker::Words before = call.items().row(0);
  for (int first = 0; first < sums.num_experts(); first += kListWords / 2) {
    const int experts = lesser(kListWords / 2, sums.num_experts() - first);
    const Address counted = call.context.rows_counted().at(first);
    call.worker.read_into(before, counted, 2 * experts);
    call.worker.wait_reads();
    const typename Worker::Words after = call.worker.new_message(2 * experts);
    for (int expert = 0; expert < experts; ++expert)
      set_pair(after, 2 * expert, get_pair(before, 2 * expert) + sums.count(first + expert));
    call.worker.write(counted, 2 * experts);
  }
}

// This reorderer's share of the experts.
template <class Worker>
UBEP_FN void write_source_counts(Call<Worker>& call, const Sums<Worker>& sums) {
  const int sources = call.context.num_sources(), workers = call.num_receivers();
  const Range share = slice(sums.num_experts(), workers, workers - 1 - call.worker.index());
  uint32_t before = 0;
  for (int expert = 0; share.begin < share.end && expert < share.end; before += sums.count(expert++)) {
    if (expert < share.begin) continue;
    const typename Worker::Words counts = call.worker.new_message(sources);
    for (int source = 0; source < sources; ++source)
      counts.set(source, before + sums.up_to(sums.last_part(source), kHeaderCounts + expert));
    call.worker.write(Strided{call.args.source_counts, uint64_t(sources * kWordBytes)}.at(expert), sources);
  }
}

template <class Worker>
UBEP_FN void write_offsets(Call<Worker>& call, const Sums<Worker>& sums) {
  const int experts = sums.num_experts();
  const typename Worker::Words offsets = call.worker.new_message(2 * experts + 2);
  for (int expert = 0; expert < experts; ++expert) set_pair(offsets, 2 * expert, sums.start(expert));
  set_pair(offsets, 2 * experts, sums.valid_rows());
  call.worker.write(call.handle().offsets, 2 * experts + 2);
}

// The handle's runs and its head.
template <class Worker>
UBEP_FN void write_head(Call<Worker>& call, const Sums<Worker>& sums) {
  const typename Worker::Words ends = call.worker.new_message(call.plan.num_ranks);
  uint32_t runs = 0, longest = 0, end = 0;
  // Among relays a run is not one rank's, which only changes the order in which combine sends.
  for (int rank = 0; rank < call.plan.num_ranks; ++rank) {
    const uint32_t next = sums.up_to((rank + 1) * call.plan.header_parts - 1, kHeaderSlots);
    if (next <= end || next > sums.slots()) continue;
    longest = greater(longest, next - end);
    ends.set(int(runs++), end = next);
  }
  if (runs > 0) call.worker.write(call.handle().run_ends(int(sums.slots())), int(runs));
  const typename Worker::Words head = call.worker.new_message(kHeadWords);
  set_pair(head, kHandleCall, call.number());
  set_pair(head, kHandleSlots, sums.slots() | uint64_t(sums.valid_rows()) << 32);
  set_pair(head, kHandleRuns, runs | uint64_t(longest) << 32);
  call.worker.write(call.handle().head(), kHeadWords);
}

// The rows get no expert and no weight, and with `values` zeros. They lie within one matrix of scales.
template <class Worker>
UBEP_FN void clear_rows(Call<Worker>& call, Range rows, bool values) {
  const ubep_call& args = call.args;
  const uint64_t words = uint64_t(args.layout.kind == UBEP_TOKENS ? call.plan.top_k : 1) * kWordBytes;
  fill_rows(call.worker, Strided{args.out_ids, 2 * words}, rows, kAllOnes);
  fill_rows(call.worker, Strided{args.out_weights, words}, rows, 0);
  if (!values || rows.begin >= rows.end) return;
  fill_rows(call.worker, Strided{args.out, args.format.value_bytes}, rows, 0);
  const uint64_t bytes = args.column_rows == 0 ? args.format.scale_bytes : args.format.scale_item_bytes;
  const Strided columns = scales_of(args, rows.begin);
  for (int column = 0; uint64_t(column) * bytes < args.format.scale_bytes; ++column)
    fill_rows(call.worker, Strided{columns.at(column), bytes}, Range{0, rows.end - rows.begin}, 0);
}

// One reorderer's share of the gaps after the experts, and then of the rows after the last.
template <class Worker>
UBEP_FN void clear_unused_rows(Call<Worker>& call, const Sums<Worker>& sums) {
  const ubep_layout& layout = call.args.layout;
  const bool zeroes = call.args.zeroes != 0, is_padded = layout.kind == UBEP_PADDED;
  const int gaps = has_gaps(layout) || (is_padded && zeroes) ? sums.num_experts() : 0;
  const int tails = layout.kind == UBEP_TOKENS || (zeroes && !is_padded) ? call.num_receivers() : 0;
  for (int job = call.worker.index(); job < gaps + tails; job += call.num_receivers()) {
    Range rows{0, 0};
    if (job < gaps) {
      rows = {int(sums.start(job) + sums.count(job)), int(sums.start(job + 1))};
    } else {
      const int valid = int(sums.valid_rows());
      rows = slice(int(layout.num_rows) - valid, tails, job - gaps);
      rows = {valid + rows.begin, valid + rows.end};
    }
    clear_rows(call, rows, zeroes || job < gaps);
  }
}

// What a failed dispatch leaves.
template <class Worker>
UBEP_FN void show_no_rows(Call<Worker>& call) {
  const ubep_call& args = call.args;
  const int experts = call.num_local_experts(), sources = call.context.num_sources();
  fill_rows(call.worker, Strided{args.counts, 2 * kWordBytes}, Range{0, experts}, 0);
  fill_rows(call.worker, Strided{args.source_counts, kWordBytes}, Range{0, experts * sources}, 0);
  fill_rows(call.worker, Strided{args.source_rows, kWordBytes}, Range{0, sources}, 0);
  if (args.replays != 0) return;
  fill_rows(call.worker, Strided{args.handle, 2 * kWordBytes}, Range{0, int(args.layout.num_offsets)}, 0);
  if (args.layout.kind == UBEP_TOKENS) clear_rows(call, Range{0, int(args.layout.num_rows)}, false);
}

}  // namespace ubep
