// Runs the kernels' mapper on rows per key, so that the tests can check its balance.
#include "common/mapper.h"

namespace {

struct Counter {
  const int32_t* rows_per_key;
  int rounds = 0;

  int below(int pivot) const { return pivot == 0 ? 0 : below(pivot - 1) + rows_per_key[pivot - 1]; }
  ubep::Three count_below(const ubep::Three& pivots) {
    ++rounds;
    return {below(pivots.first), below(pivots.second), below(pivots.third)};
  }
};

}  // namespace

// Writes the share's key, skip and rows; returns how many times the keys were counted.
extern "C" int probe(const ubep_plan* plan, const int32_t* rows_per_key, int sender, int segment,
                     int32_t* out) {
  Counter counter{rows_per_key};
  const ubep::Share share = ubep::Mapper<Counter>(counter, *plan, sender).share(segment);
  out[0] = share.key;
  out[1] = share.skip;
  out[2] = share.rows;
  return counter.rounds;
}
