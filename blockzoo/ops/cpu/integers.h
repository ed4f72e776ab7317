// Vectors of small integers, for products with quantized weights. They take fewer instructions than floats.
#pragma once

#include "vectors.h"

namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));

// Each `pair_products` multiplies lane by lane, and adds neighbours into one lane of twice the width.
// `byte_pair_products` takes unsigned and signed bytes, and its sums must fit 16 bits.
#if defined(__AVX512F__)
Ints pair_products(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
Shorts byte_pair_products(Ints a, Ints b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
Shorts load_shorts(const int8_t* p) { return (Shorts)_mm512_cvtepi8_epi16(read_as<__m256i>(p)); }
Ints load_ints(const uint8_t* p) { return (Ints)_mm512_cvtepu8_epi32(read_as<__m128i>(p)); }
#elif defined(__AVX2__)
Ints pair_products(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
Shorts byte_pair_products(Ints a, Ints b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
Shorts load_shorts(const int8_t* p) { return (Shorts)_mm256_cvtepi8_epi16(read_as<__m128i>(p)); }
Ints load_ints(const uint8_t* p) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
#else
Ints pair_products(Shorts a, Shorts b) {
  const auto low = [](Shorts x) { return (Ints)x << 16 >> 16; };
  return low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
Shorts byte_pair_products(Ints a, Ints b) {
  const UnsignedShorts left = (UnsignedShorts)a;
  return (Shorts)(left & 255) * ((Shorts)((UnsignedShorts)b << 8) >> 8) + (Shorts)(left >> 8) * ((Shorts)b >> 8);
}
Shorts load_shorts(const int8_t* p) {
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(read_as<Bytes>(p), Shorts);
}
Ints load_ints(const uint8_t* p) { return Ints{p[0], p[1], p[2], p[3]}; }
#endif

Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// The largest magnitude, and at least a tiny one. NaN counts as largest, so it reaches every output through the scale.
float largest_magnitude(const float* x, int64_t count) {
  int32_t largest = 0x0d000000;  // as integers, magnitudes keep their order
  for (int64_t at = 0; at < count; ++at) {
    const int32_t bits = read_as<int32_t>(x + at) & INT32_MAX;
    largest = bits > largest ? bits : largest;
  }
  return read_as<float>(&largest);
}

// The nearest integer, for magnitudes under 2^22.
int32_t nearest(float x) {
  x += kRoundingShift;
  return (read_as<int32_t>(&x) & 0x7fffff) - 0x400000;
}

}  // namespace
