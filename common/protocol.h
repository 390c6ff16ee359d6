// What one worker does in one launch. A back end's kernel is a worker and a call to `run`.
#pragma once

#include "common/combine.h"
#include "common/contract.h"
#include "common/dispatch.h"
#include "common/policies.h"

namespace ubep {

// Runs once on zeroed memory, before any peer may write.
template <class Policy, class Worker>
UBEP_FN void prepare(Worker& worker, const Context& context) {
  const ubep_plan& plan = context.plan;
  set_pair(worker.new_message(2), 0, plan.last_call);
  worker.write(context.calls().at(worker.index()), 2);
  if (Policy::marker(0) == 0) return;
  const Cells dispatch = context.dispatch_cells(0);
  for (int cell = worker.index(); cell < 2 * context.dispatch_half_cells(); cell += plan.num_workers) {
    rearm<Policy>(worker, dispatch.row_at(cell), dispatch.row);
  }
  const Cells combine = context.combine_cells(0);
  for (int cell = worker.index(); cell < 2 * context.combine_half_cells(); cell += plan.num_workers) {
    rearm<Policy>(worker, combine.row_at(cell), combine.row);
  }
}

// Between a tensor and private memory, in the order of the buffer's calls.
template <class Worker>
UBEP_FN void copy_words(Worker& worker, const Context& context, const ubep_call& args) {
  const TableIndex& index = context.layout.index;
  const bool places = args.operation == UBEP_PLACE;
  const Strided from{places ? args.x : context.rows_counted().first, kWordBytes};
  const Strided to{places ? context.table_at(index.choices) : args.out, kWordBytes};
  const typename Worker::Words words = worker.scratch().from(kScratchItems);
  const int total = int(args.num_tokens), step = context.plan.num_workers * kListWords;
  for (int first = worker.index() * kListWords; first < total; first += step) {
    const int count = lesser(int(kListWords), total - first);
    worker.read_into(words, from.at(first), count);
    worker.wait_reads();
    worker.new_message(count).fill(words, count);
    worker.write(to.at(first), count);
  }
  worker.new_message(1).set(0, uint32_t(total));
  if (places && worker.index() == 0) worker.write(context.table_at(index.choice_words), 1);
}

// Graph replay runs no Python, so a failure must show in the results: zero counts, or rows of NaN.
//
// Other workers may still be writing good results. But each looks at the error word after its last write has
// drained, and the error word was there before these writes, so a worker that overwrites them comes here too.
template <class Worker>
UBEP_FN void show_failure(Call<Worker>& call, bool began) {
  if (call.args.operation == UBEP_DISPATCH) return show_no_rows(call);
  // If the leader never began, nobody has checked the headers that the others' sums rest on.
  const Range tokens = began || call.leads()
                           ? Range{0, call.num_tokens()}
                           : slice(call.num_tokens(), call.plan.num_workers, call.worker.index());
  fill_rows(call.worker, rows_of_sums(call), tokens, kAllOnes);
}

template <class Policy, class Worker>
UBEP_FN void run(Worker& worker, const Context& context, const ubep_call& args) {
  static_assert(sizeof(Contract<Worker>) > 0);  // instantiates the checks
  if (args.operation == UBEP_PREPARE) {
    prepare<Policy>(worker, context);
  } else if (args.operation >= UBEP_PLACE) {
    copy_words(worker, context, args);
  } else {
    Call<Worker> call(worker, context, args);
    if (args.operation == UBEP_COMBINE) Combine<Policy, Worker>::read_ahead(call);
    const bool began = call.begin();
    if (began && args.operation == UBEP_DISPATCH) Dispatch<Policy, Worker>(call).run();
    if (began && args.operation == UBEP_COMBINE) Combine<Policy, Worker>(call).run();
    if (call.end()) show_failure(call, began);
  }
  worker.drain();
}

}  // namespace ubep
