// Sizes a buffer from its plan, and packs its tables. Host code.
#pragma once

#include <algorithm>
#include <vector>

#include "common/replicas.h"

namespace ubep::host {

constexpr uint64_t kLargestPageBytes = 64 << 10;

inline uint64_t align(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

inline Blocking make_blocking(int block_bytes, int flag_bytes, int bytes) {
  const int payload = block_bytes - flag_bytes;
  return {block_bytes, flag_bytes, std::max(1, (bytes + payload - 1) / payload), bytes};
}

inline Blocking message_blocking(const ubep_plan& plan, int words) {
  const int bytes = words * kWordBytes;
  return make_blocking(int(align(plan.flag_bytes + bytes, plan.line_bytes)), plan.flag_bytes, bytes);
}

inline void size_rows(const ubep_plan& plan, Layout& layout) {
  layout.row_bytes = plan.hidden * (plan.dtype == UBEP_FP32 ? 4 : 2);
  const int bytes = std::max<int>(layout.row_bytes, UBEP_LEAST_PAYLOAD);
  // A row that is one block gives its flag a whole line, which keeps the payload aligned.
  const int flag = plan.protocol != UBEP_TFF ? 0 : plan.block_bytes ? plan.flag_bytes : plan.line_bytes;
  const int block = plan.block_bytes ? plan.block_bytes : int(align(flag + bytes, plan.line_bytes));
  layout.row = make_blocking(block, flag, bytes);
}

inline void size_messages(const ubep_plan& plan, Layout& layout) {
  // Both are even, so that pairs of words stay aligned.
  layout.header_records = round_up(kHeaderCounts + plan.max_local_experts, 2);
  layout.record_words = round_up(kRecordTargets + plan.top_k, 2);
  const int records = Context{plan, {}, 0, 0, 0}.part_tokens();
  layout.header = message_blocking(plan, layout.header_records + records * layout.record_words);
  layout.trailer = message_blocking(plan, kTrailerWeights + plan.top_k);
  if (plan.protocol == UBEP_DC || plan.protocol == UBEP_SP)
    layout.combine_trailer = message_blocking(plan, 1);
  layout.flag = message_blocking(plan, 0);
}

inline Layout make_layout(const ubep_plan& plan) {
  Layout layout{};
  size_rows(plan, layout);
  size_messages(plan, layout);
  const uint64_t line = plan.line_bytes, ranks = plan.num_ranks;
  const Context cells{plan, {}, 0, 0, 0};
  const uint64_t dispatch_cells = 2 * cells.dispatch_half_cells(),
                 combine_cells = 2 * cells.combine_half_cells();

  layout.fault_stride = align(kHeartbeatOffset + kWordBytes, line);
  layout.header_stride = layout.header.span();
  layout.dispatch_stride = layout.trailer.span() + layout.row.span();
  layout.combine_stride = layout.combine_trailer.span() + layout.row.span();
  layout.faults = 2 * line;
  layout.headers = layout.faults + ranks * layout.fault_stride;
  layout.dispatch = layout.headers + 2 * cells.num_parts() * layout.header_stride;
  layout.combine = layout.dispatch + dispatch_cells * layout.dispatch_stride;
  layout.borrowed = layout.combine + combine_cells * layout.combine_stride;
  layout.window_bytes = layout.borrowed + (plan.lent_rows > 0 ? align(combine_cells * kWordBytes, line) : 0);
  // A page of any size lies between, for what the host keeps after a window.
  layout.lent = align(layout.window_bytes, kLargestPageBytes) + kLargestPageBytes;
  layout.lent_stride = uint64_t(plan.lent_rows) * layout.row_bytes;

  TableIndex& index = layout.index;
  // First, and between two keys that stand for none, so that a vector unit can look up every slot in it.
  index.key_of_expert = 1;
  index.windows = round_up(index.key_of_expert + plan.num_experts + 1, 2);
  index.first_expert = index.windows + 2 * plan.num_ranks;
  index.rank_of_key = index.first_expert + plan.num_ranks + 1;
  index.choice_words = index.rank_of_key + plan.num_ranks;
  index.words = index.choice_words + 1;
  index.phases = round_up(index.words, plan.line_bytes / kWordBytes);
  index.choices = index.phases + kPhaseWords;

  layout.barriers = plan.num_workers * line;
  layout.stats = layout.barriers + 2 * plan.num_workers * line;
  layout.tables = layout.stats + align((plan.max_local_experts + ranks) * sizeof(int64_t), line);
  layout.private_bytes = layout.tables + align((index.choices + plan.choice_words) * kWordBytes, line);
  layout.status_bytes = abort_flag_offset(plan) + kStatusLineBytes;
  return layout;
}

inline std::vector<uint32_t> pack_tables(const Context& context, const ubep_tables& tables,
                                         const std::vector<Address>& windows) {
  const TableIndex& index = context.layout.index;
  const int ranks = context.plan.num_ranks;
  std::vector<uint32_t> words(index.choices);
  for (int slot = 0; slot < kPhaseWords; ++slot)
    words[index.phases + slot] = phase_after(0, slot / context.plan.top_k);
  words[index.key_of_expert - 1] = words[index.key_of_expert + context.plan.num_experts] = ranks;
  std::copy_n(tables.first_expert, ranks + 1, &words[index.first_expert]);
  std::copy_n(tables.rank_of_key, ranks, &words[index.rank_of_key]);
  for (int key = 0; key < ranks; ++key) {
    const int rank = tables.rank_of_key[key];
    std::fill(&words[index.key_of_expert + tables.first_expert[rank]],
              &words[index.key_of_expert + tables.first_expert[rank + 1]], key);
    words[index.windows + 2 * rank] = uint32_t(windows[rank]);
    words[index.windows + 2 * rank + 1] = uint32_t(windows[rank] >> 32);
  }
  return words;
}

}  // namespace ubep::host
