// The calls on V, but for Cast.
#include "sim/aiv/vector.h"

#include <cmath>

namespace ubep::sim::aiv {
namespace {

struct Elementwise {
  uint8_t* to;
  const uint8_t *a, *b;
  const void* scalar;
  uint64_t count;

  template <class T, class Function>
  void apply(Function function) const {
    const Elementwise own = *this;  // the stores could alias the members, which would stop vectorisation
    if (own.b) {
      for (uint64_t i = 0; i < own.count; ++i)
        put<T>(own.to, i, function(element<T>(own.a, i), element<T>(own.b, i)));
    } else {
      const T second = own.scalar ? element<T>(own.scalar) : T();
      for (uint64_t i = 0; i < own.count; ++i) put<T>(own.to, i, function(element<T>(own.a, i), second));
    }
  }
};

// Integers wrap, so they add and multiply as `Ring`. A NaN wins a maximum or a minimum.
template <class T, class Ring>
void compute(Arithmetic operation, const Elementwise& call) {
  switch (operation) {
    case Arithmetic::kAdd:
    case Arithmetic::kAdds:
      return call.apply<Ring>([](Ring a, Ring b) { return a + b; });
    case Arithmetic::kMul:
    case Arithmetic::kMuls:
      return call.apply<Ring>([](Ring a, Ring b) { return a * b; });
    case Arithmetic::kMax:
      return call.apply<T>([](T a, T b) { return (a > b) | (a != a) ? a : b; });
    case Arithmetic::kMins:
      return call.apply<T>([](T a, T b) { return (a < b) | (a != a) ? a : b; });
    case Arithmetic::kAbs:
      return call.apply<T>([](T a, T) { return std::abs(a); });
    case Arithmetic::kShiftRight:
      return call.apply<int32_t>([](int32_t a, int32_t bits) { return a >> bits; });
  }
}

template <class T, class Test>
void pack_bits(uint8_t* to, const uint8_t* from, uint64_t count, Test test) {
  for (uint64_t byte = 0; byte < count / 8; ++byte) {
    unsigned bits = 0;
    for (unsigned bit = 0; bit < 8; ++bit) bits |= unsigned(test(element<T>(from, byte * 8 + bit))) << bit;
    to[byte] = uint8_t(bits);
  }
}

template <class T>
void compare_all(uint8_t* to, const uint8_t* from, uint64_t count, Comparison comparison, T b) {
  switch (comparison) {
    case Comparison::LT:
      return pack_bits<T>(to, from, count, [b](T a) { return a < b; });
    case Comparison::GT:
      return pack_bits<T>(to, from, count, [b](T a) { return a > b; });
    case Comparison::EQ:
      return pack_bits<T>(to, from, count, [b](T a) { return a == b; });
    case Comparison::LE:
      return pack_bits<T>(to, from, count, [b](T a) { return a <= b; });
    case Comparison::GE:
      return pack_bits<T>(to, from, count, [b](T a) { return a >= b; });
    case Comparison::NE:
      return pack_bits<T>(to, from, count, [b](T a) { return a != b; });
  }
}

bool is_arithmetic(Type type) { return type == Type::kFloat || type == Type::kInt32; }

}  // namespace

void duplicate(const View& to, const void* value, int32_t count, Where where) {
  const int64_t size = size_of(to.type);
  const VectorCall call("Duplicate", to, count * size, where);
  call.require_type(size == 2 || size == 4, to.type, "a type of 16 or 32 bits");
  if (count == 0) return;
  uint8_t* bytes = call.destination();
  const Elementwise fill{bytes, bytes, nullptr, value, uint64_t(count)};
  const auto second = [](auto, auto scalar) { return scalar; };
  size == 2 ? fill.apply<uint16_t>(second) : fill.apply<uint32_t>(second);
}

void arithmetic(Arithmetic operation, const View& to, const Operands& operands, int32_t count, Where where) {
  static const char* const kNames[] = {"Add", "Mul", "Max", "Adds", "Muls", "Mins", "Abs", "ShiftRight"};
  const int64_t bytes = count * int64_t(size_of(to.type));
  const VectorCall call(kNames[int(operation)], to, bytes, where);
  if (operation == Arithmetic::kAbs) call.require_type(to.type == Type::kFloat, to.type, "float");
  if (operation == Arithmetic::kShiftRight) call.require_type(to.type != Type::kFloat, to.type, "int32_t");
  call.require_type(is_arithmetic(to.type), to.type, "float or int32_t");
  if (count == 0) return;
  const uint8_t* a = call.source(operands.a, bytes, true);
  const uint8_t* b = operands.b ? call.source(*operands.b, bytes, true) : nullptr;
  const Elementwise all{call.destination(), a, b, operands.scalar, uint64_t(count)};
  to.type == Type::kFloat ? compute<float, float>(operation, all)
                          : compute<int32_t, uint32_t>(operation, all);
}

void compare(const View& to, const Operands& operands, Comparison comparison, uint32_t count, Where where) {
  const Type type = operands.a.type;
  const uint64_t bytes = count * size_of(type);
  const VectorCall call("CompareScalar", to, count / 8, where);
  call.require_type(is_arithmetic(type), type, "float or int32_t");
  if (type == Type::kInt32 && comparison != Comparison::EQ) {
    call.core.fail("compares int32_t, which has only CMPMODE::EQ; cast to float first");
  }
  if (bytes % 256 != 0) call.core.fail("compares " + std::to_string(bytes) + " bytes; use a multiple of 256");
  if (count == 0) return;
  const uint8_t* from = call.source(operands.a, bytes, false);
  if (type == Type::kFloat) {
    compare_all(call.destination(), from, count, comparison, element<float>(operands.scalar));
  } else {
    compare_all(call.destination(), from, count, comparison, element<int32_t>(operands.scalar));
  }
}

void gather(const View& to, const View& from, const View& offsets, uint32_t base, uint32_t count,
            Where where) {
  const uint64_t size = size_of(to.type);
  const VectorCall call("Gather", to, count * size, where);
  call.require_type(size == 2 || size == 4, to.type, "a type of 16 or 32 bits");
  if (count == 0) return;
  call.core.check_operand(from, 0);
  const uint8_t* table = call.source(offsets, count * sizeof(uint32_t), false);
  uint8_t* out = call.destination();
  call.core.work(Work::kGatheredElements, count, 1);
  for (uint64_t index = 0; index < count; ++index) {
    const uint64_t offset = uint64_t(base) + element<uint32_t>(table, index), first = from.first + offset;
    if (offset % size != 0 || base % size != 0 || first + size > from.end) {
      call.core.fail("has byte offset " + std::to_string(offset) + " for element " + std::to_string(index) +
                     "; use a multiple of " + std::to_string(size) + " below " +
                     std::to_string(from.end - from.first));
    }
    call.keep_apart(first, size);
    const uint8_t* found = call.core.read(first, size);
    size == 2 ? put(out, index, element<uint16_t>(found)) : put(out, index, element<uint32_t>(found));
  }
}

}  // namespace ubep::sim::aiv
