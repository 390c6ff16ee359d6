// Vectors as wide as the instruction set that this file is compiled for, and the three dtypes on them.
// Everything has internal linkage, so that the linker cannot hand one set's code to another.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef UBEP_VECTOR_BYTES
#if defined(__AVX512BW__)
#define UBEP_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define UBEP_VECTOR_BYTES 32
#else
#define UBEP_VECTOR_BYTES 16
#endif
#endif

namespace ubep::cpu {
namespace {

constexpr int kVectorBytes = UBEP_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Shorts __attribute__((vector_size(kVectorBytes / 2)));
typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes / 4)));

template <class T>
T load(const char* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(char* to, T value) {
  memcpy(to, &value, sizeof value);
}

// `to` is aligned to a vector.
inline void stream(char* to, Bits value) {
#if defined(__AVX512BW__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(value));
#elif defined(__AVX2__) && UBEP_VECTOR_BYTES == 32
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(value));
#elif defined(__x86_64__) && UBEP_VECTOR_BYTES == 16
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(value));
#else
  store(to, value);
#endif
}

// The routines work on two vectors of floats at a time. Each dtype orders the elements among the lanes as
// suits it, and undoes that in `put` and in `put_bytes`, which keeps the low byte of each lane.
struct Pair {
  Floats a, b;
};
constexpr int kPairElements = 2 * kLanes;

struct InOrder {
  static void put_bytes(char* to, Bits a, Bits b) {
    store(to, __builtin_convertvector(__builtin_convertvector(a, Shorts), Bytes));
    store(to + kLanes, __builtin_convertvector(__builtin_convertvector(b, Shorts), Bytes));
  }
};

struct Fp32 : InOrder {
  static constexpr int kBytes = 4;
  static Pair get(const char* from) { return {load<Floats>(from), load<Floats>(from + kVectorBytes)}; }
  static void put(char* to, Pair pair) {
    store(to, pair.a);
    store(to + kVectorBytes, pair.b);
  }
};

// Even elements in one vector and odd ones in the other: widening is then a shift or a mask.
struct Bf16 {
  static constexpr int kBytes = 2;
  static Pair get(const char* from) {
    const Bits both = load<Bits>(from);
    return {Floats(both << 16), Floats(both & 0xFFFF0000u)};
  }
  static Bits rounded(Floats value) {
    const Bits bits = Bits(value);
    return value == value ? bits + 0x7FFFu + (bits >> 16 & 1u) : Bits{} + 0x7FC00000u;
  }
  static void put(char* to, Pair pair) { store(to, rounded(pair.a) >> 16 | (rounded(pair.b) & 0xFFFF0000u)); }
  static void put_bytes(char* to, Bits a, Bits b) {
    store(to, __builtin_convertvector((a & 0xFFu) | b << 8, Shorts));
  }
};

// For sums that mix bf16 with fp32.
struct OrderedBf16 {
  static constexpr int kBytes = 2;
  static Floats widen(const char* from) {
    return Floats(__builtin_convertvector(load<Shorts>(from), Bits) << 16);
  }
  static Pair get(const char* from) { return {widen(from), widen(from + 2 * kLanes)}; }
  static void put(char* to, Pair pair) {
    store(to, __builtin_convertvector(Bf16::rounded(pair.a) >> 16, Shorts));
    store(to + 2 * kLanes, __builtin_convertvector(Bf16::rounded(pair.b) >> 16, Shorts));
  }
};

#if defined(__AVX512BW__)
inline Floats widen(Shorts half) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(half)); }
inline Shorts narrow(Floats value) {
  return Shorts(_mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__F16C__) && UBEP_VECTOR_BYTES == 32
inline Floats widen(Shorts half) { return _mm256_cvtph_ps(__m128i(half)); }
inline Shorts narrow(Floats value) { return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__aarch64__) && UBEP_VECTOR_BYTES == 16
inline Floats widen(Shorts half) { return Floats(vcvt_f32_f16(float16x4_t(half))); }
inline Shorts narrow(Floats value) { return Shorts(vcvt_f16_f32(float32x4_t(value))); }
#else
inline Floats widen(Shorts half) {
  const Bits bits = __builtin_convertvector(half, Bits), magnitude = bits & 0x7FFFu;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Bits normal =
      (magnitude << 13) + (magnitude >= 0x7C00u ? Bits{} + (224u << 23) : Bits{} + (112u << 23));
  return Floats((magnitude < 0x400u ? subnormal : normal) | (bits & 0x8000u) << 16);
}
inline Shorts narrow(Floats value) {
  const Bits bits = Bits(value), magnitude = bits & 0x7FFFFFFFu;
  // Floats next to 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
  const Bits subnormal = Bits(Floats(magnitude) + 0.5f) - 0x3F000000u;
  const Bits normal = (magnitude + 0xFFFu + (magnitude >> 13 & 1u) - (112u << 23)) >> 13;
  const Bits huge = magnitude > 0x7F800000u ? Bits{} + 0x7E00u : Bits{} + 0x7C00u;
  const Bits half = magnitude >= (143u << 23) ? huge : magnitude < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000u), Shorts);
}
#endif

struct Fp16 : InOrder {
  static constexpr int kBytes = 2;
  static Pair get(const char* from) {
    return {widen(load<Shorts>(from)), widen(load<Shorts>(from + 2 * kLanes))};
  }
  static void put(char* to, Pair pair) {
    store(to, narrow(pair.a));
    store(to + 2 * kLanes, narrow(pair.b));
  }
};

}  // namespace
}  // namespace ubep::cpu
