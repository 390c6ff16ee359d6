// Lets a simulated device touch the tensors of a call while it lasts.
#pragma once

#include <algorithm>
#include <vector>

#include "common/layout.h"
#include "sim/memory.h"

namespace ubep::sim {

class Tensors {
 public:
  Tensors(Memory& memory, const Context& context, const ubep_call& call, uint64_t num_local_experts)
      : memory_(memory) {
    if (call.operation == UBEP_DISPATCH) add_dispatch(context, call, num_local_experts);
    if (call.operation == UBEP_COMBINE) add_combine(context, call);
    if (call.operation >= UBEP_PLACE) {
      add({"the choices", call.x, call.num_tokens * kWordBytes, false});
      add({"the statistics", call.out, call.num_tokens * kWordBytes});
    }
    add({"the waiting times", call.waits, context.plan.num_ranks * sizeof(int64_t)});
  }

  Tensors(const Tensors&) = delete;

  ~Tensors() {
    for (const Address first : added_) memory_.remove(first);
  }

 private:
  static uint64_t handle_bytes(const Context& context, const ubep_call& call) {
    return handle_of(context.plan, call).end(int(call.layout.capacity)) - call.handle;
  }

  void add_dispatch(const Context& context, const ubep_call& call, uint64_t num_local_experts) {
    const uint64_t top_k = context.plan.top_k, slots = call.num_tokens * top_k, rows = call.layout.num_rows;
    const uint64_t scale_bytes = call.format.scale_bytes, columns = std::max<uint64_t>(call.column_rows, 1);
    // The finish of a split call must need no input.
    if (call.part != UBEP_FINISH) {
      add({"x", call.x, call.num_tokens * context.rows_of_x(call).stride, false});
      add({"the scales of x", call.x_scales, call.num_tokens * scale_bytes, false});
      add({"expert_ids", call.expert_ids, slots * call.id_bytes, false});
      add({"the bands' starts", call.band_starts, uint64_t(context.plan.header_parts + 1) * kWordBytes,
           false});
      add({"mask", call.mask, call.num_tokens * call.mask_width, false});
      add({"weights", call.weights, (call.presum != 0 ? rows : slots) * sizeof(float), false});
      add({"the experts' rows", call.expert_rows, rows * call.format.value_bytes, false});
    }
    add({"the output", call.out, rows * call.format.value_bytes});
    add({"scales", call.scales, (rows + columns - 1) / columns * columns * scale_bytes});
    add({"the rows' weights", call.out_weights,
         rows * (call.layout.kind == UBEP_TOKENS ? top_k : 1) * sizeof(float)});
    add({"the rows' experts", call.out_ids, rows * top_k * sizeof(int64_t)});
    add({"counts", call.counts, num_local_experts * sizeof(int64_t)});
    add({"the counts by source", call.source_counts, num_local_experts * context.num_sources() * kWordBytes});
    add({"the rows by source", call.source_rows, uint64_t(context.num_sources()) * kWordBytes});
    add({"the handle", call.handle, handle_bytes(context, call), call.replays == 0});
  }

  void add_combine(const Context& context, const ubep_call& call) {
    const uint64_t slots = call.num_tokens * context.plan.top_k, rows = call.layout.num_rows;
    const uint64_t row_bytes = call.format.value_bytes, token_bytes = call.num_tokens * row_bytes;
    const uint64_t float_bytes = call.num_tokens * context.plan.hidden * sizeof(float);
    if (call.part != UBEP_FINISH) add({"x", call.x, rows * row_bytes, false});
    if (call.part != UBEP_FINISH || call.presum == 0)
      add({"weights", call.weights, (call.presum != 0 ? rows : slots) * sizeof(float), false});
    add({"the handle", call.handle, handle_bytes(context, call), false});
    add({"the copy experts' rows", call.own_x, token_bytes, false});
    add({"the const experts' rows", call.const_rows, call.const_experts * float_bytes, false});
    add({"the addend", call.addend, token_bytes, false});
    add({"the second addend", call.second_addend, token_bytes, false});
    add({"the output", call.out,
         call.float_out != 0                 ? float_bytes
         : call.format.kind == UBEP_SUPPLIED ? slots * row_bytes
                                             : token_bytes});
  }

  // An option that is off has no address.
  void add(const Region& region) {
    if (region.first == 0 || region.bytes == 0) return;
    added_.push_back(region.first);
    memory_.add(region);
  }

  Memory& memory_;
  std::vector<Address> added_;
};

}  // namespace ubep::sim
