// Prefix sums on the vector unit, in floats, by adding the values to themselves at doubling distances.
#pragma once

#include "ascend_c/vector.h"

namespace ubep::ascend {

class PrefixSum {
 public:
  UBEP_FN explicit PrefixSum(const Staging& staging) : work_(staging.work), ramp_(staging.ramp) {}

  // `out` starts on a unit.
  UBEP_FN uint64_t prefix_sum(const Table<Words>& table, Shape shape, const Words& out) const {
    const int total = shape.rows * shape.columns;
    // The scalar unit is quicker on a few.
    if (total < kRepeat) return serial_prefix_sum(table, shape, out);
    float sum = 0.0f;
    for (int first = 0; first < total; first += kScanWords) {
      const int count = lesser(int(kScanWords), total - first);
      UBEP_SYNC(S_V);  // the scalar unit has read the last sum, and is done with `out`
      collect(table, shape.rows, first, count);
      const Region sums = scan(count);
      vector::shift(sums, sums, sum, count);
      vector::scale(array(kValues), array(kValues), -1.0f, count);
      vector::add(array(kValues), array(kValues), sums, count);
      vector::cast<int32_t, float>(out.region.from((out.first + first) * kWordBytes), array(kValues),
                                   vector::RoundMode::CAST_RINT, count);
      UBEP_SYNC(V_S);
      sum = view<float>(sums).GetValue(uint32_t(count - 1));
    }
    if (sum >= kInexact) return serial_prefix_sum(table, shape, out);
    out.set(total, uint32_t(int32_t(sum)));
    return uint64_t(int32_t(sum));
  }

 private:
  // The work area. Each array of sums follows one of zeros, which a distance reaches into.
  enum { kZeros, kSums, kOtherZeros, kOtherSums, kIndexes, kOffsets, kValues };
  static_assert(kValues + 1 == kScanArrays);
  static constexpr float kInexact = 16777216.0f;

  UBEP_FN Region array(int index) const { return work_.from(index * kScanWords * kWordBytes); }

  // Entries `first` and up, down each column in turn.
  UBEP_FN void collect(const Table<Words>& table, int rows, int first, int count) const {
    const Region indexes = array(kIndexes), offsets = array(kOffsets), values = array(kValues);
    for (int done = 0; done < count; done += kRepeat) {
      vector::shift(indexes.from(done * kWordBytes), ramp_, float(first + done), kRepeat);
    }
    // The half keeps rounding errors off the boundaries between columns.
    vector::shift(values, indexes, 0.5f, count);
    vector::scale(values, values, 1.0f / float(rows), count);
    vector::cast<int32_t, float>(values, values, vector::RoundMode::CAST_FLOOR, count);
    vector::scale<int32_t>(values, values, (1 - rows * table.pitch) * kWordBytes, count);
    vector::cast<int32_t, float>(indexes, indexes, vector::RoundMode::CAST_RINT, count);
    vector::scale<int32_t>(offsets, indexes, table.pitch * kWordBytes, count);
    vector::add<int32_t>(offsets, offsets, values, count);
    vector::shift<int32_t>(offsets, offsets, table.words.first * kWordBytes, count);
    vector::gather(values, table.words.region, offsets, count);
    // A corrupt count that reads as negative becomes too large to be exact.
    vector::cast<float, int32_t>(values, values, vector::RoundMode::CAST_RINT, count);
    vector::scale(offsets, values, -kInexact, count);
    vector::max_of_ints(values, offsets, count);
    vector::scale<int32_t>(indexes, indexes, kWordBytes, count);
    vector::shift<int32_t>(indexes, indexes, (kScanWords - first) * kWordBytes, count);
  }

  // Returns the inclusive sums of the values.
  UBEP_FN Region scan(int count) const {
    vector::fill(array(kZeros), 0.0f, kOtherSums * kScanWords);
    vector::shift(array(kSums), array(kValues), 0.0f, count);
    int from = kSums;
    for (int distance = 1; distance < count; distance *= 2, from = kSums + kOtherSums - from) {
      const Region to = array(kSums + kOtherSums - from);
      if (distance * kWordBytes < kUnitBytes) {  // no operand can start there
        vector::shift<int32_t>(array(kOffsets), array(kIndexes), -distance * kWordBytes, count);
        vector::gather(to, array(from - 1), array(kOffsets), count);
        vector::add(to, to, array(from), count);
      } else {
        vector::add(to, array(from), array(from - 1).from((kScanWords - distance) * kWordBytes), count);
      }
    }
    return array(from);
  }

  const Region work_, ramp_;
};

}  // namespace ubep::ascend
