// A vector of floats, as wide as the compiler's flags allow.
#pragma once

#include <string.h>

#include "kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define UNROLLED _Pragma("GCC unroll 32")  // early enough for an array of vectors to stay in registers

namespace {  // Nothing here may be shared by the linker, since each instruction set compiles its own copy.

int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
int64_t round_up(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

template <int Value>
struct Count {
  constexpr operator int() const { return Value; }
};

// Call job with `count`, or with Most if that is less, as a constant. So its sums can stay in registers.
template <int Most, class Job>
void with_count(int64_t count, const Job& job) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, job);
  }
  job(Count<Most>());
}

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(8 * kLanes)));

// Zeros that start on a vector's boundary. A standard container would share its code between instruction sets.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : vectors_(new Floats[count * sizeof(T) / sizeof(Floats) + 1]()) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { delete[] vectors_; }
  operator T*() const { return reinterpret_cast<T*>(vectors_); }

 private:
  Floats* const vectors_;
};
using Scratch = Buffer<float>;

template <class To, class From>
To read_as(const From* source) {
  To result;
  memcpy(&result, source, sizeof result);
  return result;
}

// The address may be past the array's end, which is harmless.
void prefetch(const void* from, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + bytes_ahead), 0, 2);
}

Floats load(const float* source) { return read_as<Floats>(source); }
void store(float* target, Floats values) { memcpy(target, &values, sizeof values); }

Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // b, if either is NaN

// A bfloat16 is the upper half of a float32.
#if defined(__AVX512F__)
Floats load(const Bfloat16* p) { return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(read_as<__m256i>(p)), 16); }
Floats load(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read_as<__m128i>(p))); }
float sum(Floats v) { return _mm512_reduce_add_ps(v); }
#elif defined(__AVX2__)
Floats load(const Bfloat16* p) {  // one shuffle, since widening and shifting would hold up the multipliers
  const Ints places = Ints{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(p)), (__m256i)places);
}
Floats load(const int8_t* p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
float sum(Floats v) {
  __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
#else
Floats load(const Bfloat16* p) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
  return (Floats)(__builtin_convertvector(read_as<Halves>(p), Words) << 16);
}
Floats load(const int8_t* p) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(__builtin_convertvector(read_as<Bytes>(p), Ints), Floats);
}
float sum(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
#endif

// In each four lanes, the even ones of x and then of y, and likewise the odd ones.
#if defined(__AVX512F__)
Floats evens(Floats x, Floats y) { return _mm512_shuffle_ps(x, y, 0x88); }
Floats odds(Floats x, Floats y) { return _mm512_shuffle_ps(x, y, 0xdd); }
#elif defined(__AVX2__)
Floats evens(Floats x, Floats y) { return _mm256_shuffle_ps(x, y, 0x88); }
Floats odds(Floats x, Floats y) { return _mm256_shuffle_ps(x, y, 0xdd); }
#else
Floats evens(Floats x, Floats y) { return Floats{x[0], x[2], y[0], y[2]}; }
Floats odds(Floats x, Floats y) { return Floats{x[1], x[3], y[1], y[3]}; }
#endif

// The sum of each of four vectors, all added in the same order. One at a time, they take twice the instructions.
Quad sums_of_four(const Floats* vectors) {
  const auto neighbours = [](Floats x, Floats y) { return evens(x, y) + odds(x, y); };
  const Floats all = neighbours(neighbours(vectors[0], vectors[1]), neighbours(vectors[2], vectors[3]));
  Quad sums = {all[0], all[1], all[2], all[3]};
  UNROLLED for (int i = 4; i < kLanes; i += 4) sums += Quad{all[i], all[i + 1], all[i + 2], all[i + 3]};
  return sums;
}

// Or GCC would load the values again for each use, and the loads would take longer than the arithmetic.
template <class Vector>
Vector in_register(Vector values) {
#ifdef __AVX2__
  asm("" : "+v"(values));
#endif
  return values;
}

// The first `count` values, and then zeros. It reads nothing past them.
template <class T>
Floats load(const T* source, int64_t count) {
  T padded[kLanes] = {};
  memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

// The first `count` values alone.
void store(float* target, Floats values, int64_t count) { memcpy(target, &values, count * sizeof(float)); }

constexpr float kRoundingShift = 3 << 22;  // adding it rounds to a whole number, which the low bits then hold

// e^x for x <= 0, to a few units in the last place. It is 0 below the normal floats, and NaN for NaN.
Floats exp_of_negative(Floats x) {
  const Ints underflows = x < -87.0f;
  x = (Floats)((Ints)x & ~underflows);
  const Floats shifted = x * 1.44269504f + kRoundingShift, n = shifted - kRoundingShift;  // x = n ln 2 + r
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, so that the first is exact
  constexpr float kFactorials[] = {720, 120, 24, 6, 2, 1, 1};
  Floats series = Floats{} + 1.0f / 5040;
  UNROLLED for (float factorial : kFactorials) series = series * r + 1 / factorial;
  const Ints power_of_two = (((Ints)shifted + 127) & 255) << 23;
  return (Floats)((Ints)(series * (Floats)power_of_two) & ~underflows);
}

}  // namespace
