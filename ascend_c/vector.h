// Vector instructions that each wait for the one before. The V pipe would otherwise overlap them, and here
// nearly every one uses its predecessor's result.
#pragma once

#include "ascend_c/ub.h"

namespace ubep::ascend::vector {

using AscendC::CMPMODE;
using AscendC::RoundMode;

template <class T>
UBEP_FN void fill(Region to, T value, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Duplicate(view<T>(to), value, count);
}

UBEP_FN void copy(Region to, Region from, const AscendC::DataCopyParams& shape) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::DataCopy(view<uint8_t>(to), view<uint8_t>(from), shape);
}

// Rounded up to whole units.
UBEP_FN void copy(Region to, Region from, int bytes) {
  const int whole = whole_units(bytes);
  copy(to, from, pieces(1, whole, whole, whole));
}

template <class To, class From>
UBEP_FN void cast(Region to, Region from, RoundMode mode, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Cast(view<To>(to), view<From>(from), mode, uint32_t(count));
}

template <class T = float>
UBEP_FN void add(Region to, Region a, Region b, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Add(view<T>(to), view<T>(a), view<T>(b), count);
}

template <class T = float>
UBEP_FN void multiply(Region to, Region by, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Mul(view<T>(to), view<T>(to), view<T>(by), count);
}

UBEP_FN void max_of_ints(Region to, Region other, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Max(view<int32_t>(to), view<int32_t>(to), view<int32_t>(other), count);
}

template <class T>
UBEP_FN void shift(Region to, Region from, T by, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Adds(view<T>(to), view<T>(from), by, count);
}

template <class T>
UBEP_FN void scale(Region to, Region from, T by, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Muls(view<T>(to), view<T>(from), by, count);
}

UBEP_FN void drop_bits(Region ints, int bits, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::ShiftRight(view<int32_t>(ints), view<int32_t>(ints), int32_t(bits), count);
}

UBEP_FN void magnitude(Region to, Region from, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Abs(view<float>(to), view<float>(from), count);
}

template <class T>
UBEP_FN void at_most(Region values, T limit, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Mins(view<T>(values), view<T>(values), limit, count);
}

// Turns whole numbers into 0 where they are 0, and 1 elsewhere.
UBEP_FN void non_zero(Region values, int count) {
  magnitude(values, values, count);
  at_most(values, 1.0f, count);
}

// `offsets` and `base` are in bytes.
UBEP_FN void gather(Region to, Region table, Region offsets, int count, int base = 0) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Gather(view<int32_t>(to), view<int32_t>(table), view<uint32_t>(offsets), uint32_t(base),
                  uint32_t(count));
}

// A bit for each element. `count` is a multiple of kRepeat.
template <class T>
UBEP_FN void compare(Region bits, Region values, CMPMODE mode, T with, int count) {
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::CompareScalar(view<uint8_t>(bits), view<T>(values), with, mode, uint32_t(count));
}

// The floats from 0 to kRepeat - 1.
UBEP_FN void make_ramp(Region ramp) {
  int done = 0;
  for (; done < kUnitBytes / kWordBytes; ++done) view<float>(ramp).SetValue(uint32_t(done), float(done));
  UBEP_SYNC(S_V);
  for (; done < kRepeat; done *= 2) shift(ramp.from(done * kWordBytes), ramp, float(done), done);
}

}  // namespace ubep::ascend::vector
