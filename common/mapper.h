// Which rows a sender takes. Think of all keyed slots as sorted by key and then token; nobody sorts them.
#pragma once

#include "common/worker.h"

namespace ubep {

// `rows` rows, starting with the row after the first `skip` of destination `key`.
struct Share {
  int key, skip, rows;
};

// Finds the key that holds the first of `positions`, given that `below` positions precede `keys`. Each round
// counts under three pivots and keeps the quarter with the position.
template <class Worker>
UBEP_FN Share quaternary_search(Worker& worker, Range keys, int below, Range positions) {
  while (keys.end - keys.begin > 1) {
    const int width = keys.end - keys.begin;
    const Three pivots{keys.begin + width / 4, keys.begin + width / 2, keys.begin + 3 * width / 4};
    const auto counts = worker.count_below(pivots);
    // Two of the counts tell the quarter, and a worker may pay for each that is read.
    for (int pivot = 1, step = 0; step < 2; ++step) {
      const int count = pivots[pivot] == keys.begin ? below : counts[pivot];
      if (count <= positions.begin) {
        keys.begin = pivots[pivot++];
        below = count;
      } else {
        keys.end = pivots[pivot--];
      }
    }
  }
  return {keys.begin, positions.begin - below, positions.end - positions.begin};
}

// Cuts each segment into equal slices. The longer slices of a segment go to the senders next after those
// that got the previous segment's, so totals differ by at most one row too.
template <class Worker>
class Mapper {
 public:
  UBEP_FN Mapper(Worker& worker, const ubep_plan& plan, int sender)
      : worker_(worker),
        key_ends_{plan.segment_ends[0], plan.segment_ends[1], plan.segment_ends[2]},
        row_ends_(read_all(worker.count_below(key_ends_))),
        senders_(plan.num_workers - plan.first_sender),
        sender_(sender) {}

  UBEP_FN Share share(int segment) const {
    const int first_key = segment == 0 ? 0 : key_ends_[segment - 1];
    const int below = segment == 0 ? 0 : row_ends_[segment - 1];
    const int turn = (sender_ + senders_ - below % senders_) % senders_;
    const Range rows = slice(row_ends_[segment] - below, senders_, turn);
    if (rows.begin == rows.end) return {first_key, 0, 0};
    const Range positions{below + rows.begin, below + rows.end};
    return quaternary_search(worker_, Range{first_key, key_ends_[segment]}, below, positions);
  }

 private:
  template <class Counts>
  UBEP_FN Three read_all(const Counts& counts) const {
    const int first = counts[0], second = key_ends_.second == key_ends_.first ? first : counts[1];
    return {first, second, key_ends_.third == key_ends_.second ? second : counts[2]};
  }

  Worker& worker_;
  Three key_ends_, row_ends_;
  int senders_, sender_;
};

}  // namespace ubep
