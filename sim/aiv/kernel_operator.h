// The part of Ascend C that ubep's kernels use, for the host compiler. Any other call fails to compile.
// Each call has the vendor's signature and then the caller's line; docs/model.md lists what it checks.
#pragma once

#include <cstdint>
#include <type_traits>

#include "sim/aiv/core.h"

#define __aicore__
#define __global__
#define __vector__
#define __gm__
#define GM_ADDR uint8_t*

#define UBEP_LAUNCH(kernel, blocks, stream) ::ubep::sim::aiv::launcher(kernel, blocks, stream)

// The scalar unit has no use for these but to name a tensor's type.
struct half {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_ALL };

namespace ubep::sim::aiv {

template <class... Parameters>
auto launcher(void (*kernel)(Parameters...), uint32_t blocks, void* stream) {
  return [=](Parameters... arguments) { enqueue(stream, blocks, [=] { kernel(arguments...); }); };
}

template <class T>
constexpr Type type_of() {
  if constexpr (std::is_same_v<T, half>) {
    return Type::kHalf;
  } else if constexpr (std::is_same_v<T, bfloat16_t>) {
    return Type::kBf16;
  } else if constexpr (std::is_same_v<T, float>) {
    return Type::kFloat;
  } else {
    static_assert(std::is_integral_v<T> && !std::is_same_v<T, bool>, "a tensor cannot have this type");
    return Type(2 * __builtin_ctz(sizeof(T)) + std::is_unsigned_v<T>);
  }
}

// Reaches what a kernel must not.
struct Inside {
  template <class Tensor>
  static View view(const Tensor& tensor) {
    return tensor.view();
  }
  template <class Tensor>
  static Place place(const Tensor& tensor) {
    return {Tensor::kIsGlobal, tensor.view()};
  }
  template <class To, class From>
  static void submit_copy(const To&, const From&, const Instruction& copy) {
    Core::running().submit(To::kIsGlobal ? kMte3 : From::kIsGlobal ? kMte2 : kV, copy);
  }
  static void submit_vector(const Instruction& call) { Core::running().submit(kV, call); }
};

constexpr int event(Pipe from, Pipe to) { return from * kNumPipes + to; }
constexpr Pipe setter(int event) { return Pipe(event / kNumPipes); }
constexpr Pipe waiter(int event) { return Pipe(event % kNumPipes); }

}  // namespace ubep::sim::aiv

namespace AscendC {

namespace sim = ubep::sim::aiv;
#define UBEP_WHERE sim::Where where = sim::Where::here()

using sim::Core, sim::Inside;
using RoundMode = sim::Rounding;
using CMPMODE = sim::Comparison;
enum class TPosition { VECIN, VECOUT, VECCALC };  // all are UB

enum class HardEvent : uint8_t {
  S_V = sim::event(sim::kS, sim::kV),
  S_MTE2 = sim::event(sim::kS, sim::kMte2),
  S_MTE3 = sim::event(sim::kS, sim::kMte3),
  V_S = sim::event(sim::kV, sim::kS),
  V_MTE2 = sim::event(sim::kV, sim::kMte2),
  V_MTE3 = sim::event(sim::kV, sim::kMte3),
  MTE2_S = sim::event(sim::kMte2, sim::kS),
  MTE2_V = sim::event(sim::kMte2, sim::kV),
  MTE2_MTE3 = sim::event(sim::kMte2, sim::kMte3),
  MTE3_S = sim::event(sim::kMte3, sim::kS),
  MTE3_V = sim::event(sim::kMte3, sim::kV),
  MTE3_MTE2 = sim::event(sim::kMte3, sim::kMte2),
};

struct DataCopyParams {
  uint16_t blockCount = 1, blockLen = 0, srcStride = 0, dstStride = 0;

  DataCopyParams() = default;
  DataCopyParams(uint16_t count, uint16_t length, uint16_t source_gap, uint16_t destination_gap)
      : blockCount(count), blockLen(length), srcStride(source_gap), dstStride(destination_gap) {}
};

struct DataCopyExtParams {
  uint16_t blockCount = 1;
  uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;

  DataCopyExtParams() = default;
  DataCopyExtParams(uint16_t count, uint32_t length, uint32_t source_gap, uint32_t destination_gap,
                    uint32_t reserved)
      : blockCount(count),
        blockLen(length),
        srcStride(source_gap),
        dstStride(destination_gap),
        rsv(reserved) {}
};

template <class T>
struct DataCopyPadExtParams {
  bool isPad = false;
  uint8_t leftPadding = 0, rightPadding = 0;
  T paddingValue{};

  DataCopyPadExtParams() = default;
  DataCopyPadExtParams(bool is_set, uint8_t left, uint8_t right, T value)
      : isPad(is_set), leftPadding(left), rightPadding(right), paddingValue(value) {}
};

template <class T>
class LocalTensor {
 public:
  LocalTensor() = default;
  LocalTensor(TPosition, uint32_t address, uint32_t count, UBEP_WHERE)
      : first_(address), end_(address + uint64_t(count) * sizeof(T)) {
    sim::check_tensor(view(), where);
  }

  LocalTensor operator[](uint32_t offset) const {
    LocalTensor rest = *this;
    rest.first_ += uint64_t(offset) * sizeof(T);
    return rest;
  }

  T GetValue(uint32_t index, UBEP_WHERE) const {
    T value;
    __builtin_memcpy(&value, sim::get_value((*this)[index].view(), where), sizeof value);
    return value;
  }

  template <class U>
  void SetValue(uint32_t index, U value, UBEP_WHERE) const {
    const T converted = static_cast<T>(value);
    __builtin_memcpy(sim::set_value((*this)[index].view(), where), &converted, sizeof converted);
  }

 private:
  friend sim::Inside;
  static constexpr bool kIsGlobal = false;
  sim::View view() const { return {first_, end_, sim::type_of<T>()}; }

  uint64_t first_ = 0, end_ = 0;
};

template <class T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(__gm__ T* buffer) { first_ = reinterpret_cast<uint64_t>(buffer); }

  GlobalTensor operator[](uint64_t offset) const {
    GlobalTensor rest = *this;
    rest.first_ += offset * sizeof(T);
    return rest;
  }

 private:
  friend sim::Inside;
  static constexpr bool kIsGlobal = true;
  sim::View view() const { return {first_, 0, sim::type_of<T>()}; }

  uint64_t first_ = 0;
};

inline void InitSocState(UBEP_WHERE) { Core::running().init_state(where); }
inline int64_t GetBlockIdx() { return Core::running().index(); }
inline int64_t GetSystemCycle() { return Core::running().clock_ns() / sim::kCycleNs; }

template <int kBit>
int64_t ScalarGetSFFValue(uint64_t word) {
  static_assert(kBit == 1, "the simulator looks for set bits only");
  Core::running().step();
  return word == 0 ? -1 : __builtin_ctzll(word);
}

template <int kBit>
int64_t ScalarGetCountOfValue(uint64_t word) {
  static_assert(kBit == 1, "the simulator counts set bits only");
  Core::running().step();
  return __builtin_popcountll(word);
}

template <HardEvent kEvent>
void SetFlag(int32_t id, UBEP_WHERE) {
  Core::running().set_flag(sim::setter(int(kEvent)), sim::waiter(int(kEvent)), id, where);
}

template <HardEvent kEvent>
void WaitFlag(int32_t id, UBEP_WHERE) {
  Core::running().wait_flag(sim::setter(int(kEvent)), sim::waiter(int(kEvent)), id, where);
}

template <pipe_t kPipe>
void PipeBarrier(UBEP_WHERE) {
  static_assert(kPipe != PIPE_S, "the scalar pipe has no barrier");
  Core::running().barrier(sim::Pipe(kPipe), where);
}

#define UBEP_DATA_COPY(To, From)                                                                            \
  template <class T>                                                                                        \
  void DataCopy(const To<T>& to, const From<T>& from, uint32_t count, UBEP_WHERE) {                         \
    Inside::submit_copy(to, from,                                                                           \
                        [=] { sim::copy_elements(Inside::place(to), Inside::place(from), count, where); }); \
  }                                                                                                         \
  template <class T>                                                                                        \
  void DataCopy(const To<T>& to, const From<T>& from, const DataCopyParams& shape, UBEP_WHERE) {            \
    Inside::submit_copy(to, from, [=] {                                                                     \
      sim::copy_granules(Inside::place(to), Inside::place(from),                                            \
                         {shape.blockCount, shape.blockLen, shape.srcStride, shape.dstStride}, where);      \
    });                                                                                                     \
  }
UBEP_DATA_COPY(LocalTensor, GlobalTensor)
UBEP_DATA_COPY(GlobalTensor, LocalTensor)
UBEP_DATA_COPY(LocalTensor, LocalTensor)
#undef UBEP_DATA_COPY

template <class T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from, const DataCopyExtParams& shape,
                 UBEP_WHERE) {
  Inside::submit_copy(to, from, [=] {
    sim::copy_bytes(Inside::place(to), Inside::place(from),
                    {shape.blockCount, shape.blockLen, shape.srcStride, shape.dstStride, shape.rsv}, {},
                    where);
  });
}

template <class T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from, const DataCopyExtParams& shape,
                 const DataCopyPadExtParams<T>& pad, UBEP_WHERE) {
  Inside::submit_copy(to, from, [=] {
    sim::copy_bytes(Inside::place(to), Inside::place(from),
                    {shape.blockCount, shape.blockLen, shape.srcStride, shape.dstStride, shape.rsv},
                    {pad.isPad, pad.leftPadding, pad.rightPadding, &pad.paddingValue}, where);
  });
}

template <class T>
void Duplicate(const LocalTensor<T>& to, const T& value, const int32_t& count, UBEP_WHERE) {
  Inside::submit_vector([=] { sim::duplicate(Inside::view(to), &value, count, where); });
}

#define UBEP_WITH_TENSOR(Name)                                                                         \
  template <class T>                                                                                   \
  void Name(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b,                \
            const int32_t& count, UBEP_WHERE) {                                                        \
    Inside::submit_vector([=] {                                                                        \
      const sim::View second = Inside::view(b);                                                        \
      sim::arithmetic(sim::Arithmetic::k##Name, Inside::view(to), {Inside::view(a), &second, nullptr}, \
                      count, where);                                                                   \
    });                                                                                                \
  }
UBEP_WITH_TENSOR(Add)
UBEP_WITH_TENSOR(Mul)
UBEP_WITH_TENSOR(Max)
#undef UBEP_WITH_TENSOR

#define UBEP_WITH_SCALAR(Name)                                                                         \
  template <class T>                                                                                   \
  void Name(const LocalTensor<T>& to, const LocalTensor<T>& a, const T& scalar, const int32_t& count,  \
            UBEP_WHERE) {                                                                              \
    Inside::submit_vector([=] {                                                                        \
      sim::arithmetic(sim::Arithmetic::k##Name, Inside::view(to), {Inside::view(a), nullptr, &scalar}, \
                      count, where);                                                                   \
    });                                                                                                \
  }
UBEP_WITH_SCALAR(Adds)
UBEP_WITH_SCALAR(Muls)
UBEP_WITH_SCALAR(Mins)
UBEP_WITH_SCALAR(ShiftRight)
#undef UBEP_WITH_SCALAR

template <class T>
void Abs(const LocalTensor<T>& to, const LocalTensor<T>& from, const int32_t& count, UBEP_WHERE) {
  Inside::submit_vector([=] {
    sim::arithmetic(sim::Arithmetic::kAbs, Inside::view(to), {Inside::view(from), nullptr, nullptr}, count,
                    where);
  });
}

template <class T, class U>
void Cast(const LocalTensor<T>& to, const LocalTensor<U>& from, const RoundMode& mode, uint32_t count,
          UBEP_WHERE) {
  static_assert(sim::has_cast(sim::type_of<T>(), sim::type_of<U>()), "no Cast between these types");
  Inside::submit_vector([=] { sim::cast(Inside::view(to), Inside::view(from), mode, count, where); });
}

template <class T>
void CompareScalar(const LocalTensor<uint8_t>& to, const LocalTensor<T>& from, const T scalar, CMPMODE mode,
                   uint32_t count, UBEP_WHERE) {
  Inside::submit_vector(
      [=] { sim::compare(Inside::view(to), {Inside::view(from), nullptr, &scalar}, mode, count, where); });
}

template <class T>
void Gather(const LocalTensor<T>& to, const LocalTensor<T>& from, const LocalTensor<uint32_t>& offsets,
            uint32_t base, uint32_t count, UBEP_WHERE) {
  Inside::submit_vector(
      [=] { sim::gather(Inside::view(to), Inside::view(from), Inside::view(offsets), base, count, where); });
}

#undef UBEP_WHERE

}  // namespace AscendC
