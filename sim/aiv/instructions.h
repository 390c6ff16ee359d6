// What kernel_operator.h boils each call down to. All of it acts on the core that is running.
#pragma once

#include <cstdint>
#include <functional>
#include <new>
#include <type_traits>

#include "sim/where.h"

namespace ubep::sim::aiv {

using sim::Where;

enum Pipe { kS, kV, kMte2, kMte3, kNumPipes };
enum class Type { kInt8, kUint8, kInt16, kUint16, kInt32, kUint32, kInt64, kUint64, kHalf, kBf16, kFloat };
enum class Rounding { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };
enum class Comparison { LT, GT, EQ, LE, GE, NE };
enum class Arithmetic { kAdd, kMul, kMax, kAdds, kMuls, kMins, kAbs, kShiftRight };

// What is left of a LocalTensor from a view's first element on, in bytes of UB.
struct View {
  uint64_t first, end;
  Type type;
};

// The shape of a copy, in the units of its call.
struct Bursts {
  uint32_t count, length, source_gap, destination_gap, reserved = 0;
};

struct Padding {
  bool is_set;
  uint32_t left, right;  // elements
  const void* value;
};

// One end of a copy.
struct Place {
  bool is_global;
  View view;  // in global memory only `first` and `type` count
};

// A call for V, MTE2 or MTE3 with a copy of its arguments, so that a core can carry it out later.
class Instruction {
 public:
  Instruction() = default;

  template <class Effect>
  Instruction(const Effect& effect) : run_([](const void* kept) { (*static_cast<const Effect*>(kept))(); }) {
    static_assert(sizeof effect <= sizeof kept_ && std::is_trivially_copyable_v<Effect>);
    new (kept_) Effect(effect);
  }

  void operator()() const { run_(kept_); }

 private:
  void (*run_)(const void*);
  alignas(8) char kept_[96];
};

// UBEP_LAUNCH calls this, and whoever links the simulator defines it: it finds the stream's device and runs
// the kernel there, now or later. `kernel` owns copies of the arguments.
void enqueue(void* stream, uint32_t blocks, std::function<void()> kernel);

void check_tensor(const View& view, Where where);
const void* get_value(const View& element, Where where);
void* set_value(const View& element, Where where);

void copy_elements(const Place& to, const Place& from, uint32_t count, Where where);
void copy_granules(const Place& to, const Place& from, const Bursts& bursts, Where where);
void copy_bytes(const Place& to, const Place& from, const Bursts& bursts, const Padding& padding,
                Where where);

void duplicate(const View& to, const void* value, int32_t count, Where where);
// The second operand is `b`, or `scalar`, or neither.
struct Operands {
  View a;
  const View* b;
  const void* scalar;
};
void arithmetic(Arithmetic operation, const View& to, const Operands& operands, int32_t count, Where where);
void cast(const View& to, const View& from, Rounding rounding, uint32_t count, Where where);
void compare(const View& to, const Operands& operands, Comparison comparison, uint32_t count, Where where);
void gather(const View& to, const View& from, const View& offsets, uint32_t base, uint32_t count,
            Where where);

constexpr bool has_cast(Type to, Type from) {
  switch (from) {
    case Type::kFloat:
      return to == Type::kBf16 || to == Type::kHalf || to == Type::kFloat || to == Type::kInt32;
    case Type::kHalf:
      return to == Type::kFloat || to == Type::kInt8;
    case Type::kBf16:
    case Type::kInt32:
      return to == Type::kFloat;
    case Type::kInt64:
      return to == Type::kInt32;
    default:
      return from == Type::kInt8 && to == Type::kHalf;
  }
}

}  // namespace ubep::sim::aiv
