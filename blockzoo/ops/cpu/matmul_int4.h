// Products with 4-bit weights. A lane of a vector holds four inputs of one output, so lanes are never added up.
#pragma once

#include "integers.h"

namespace {

constexpr int kInt4Tokens = kRegisters / 4;  // of a tile

void round_inputs(const Int4Matmul& m, int64_t first, int64_t last) {
  const int64_t groups = m.inputs / kInt4Group;
  for (int64_t token = first; token < last; ++token) {
    for (int64_t group = 0; group < groups; ++group) {
      const float* x = m.x + token * m.inputs + group * kInt4Group;
      float left[kInt4Group];
      for (int i = 0; i < kInt4Group; ++i) left[i] = x[i] * m.weight->column_scales[group * kInt4Group + i];
      for (int digit = 0; digit < m.digits; ++digit) {
        RoundedGroup& own = m.rounded[(token * m.digits + digit) * groups + group];
        const float unit = largest_magnitude(left, kInt4Group) / 127, factor = 1 / unit;
        int32_t total = 0;
        _Pragma("GCC unroll 1") for (int i = 0; i < kInt4Group; ++i) {
          const int32_t value = nearest(left[i] * factor);
          own.values[i] = value;
          left[i] -= value * unit;
          total += value;
        }
        own.unit = unit;
        own.sum = total * unit / 16;
      }
    }
  }
}

// results [Tokens, kInt4Rows] of one row of blocks, before their row scales. x is [Tokens, groups].
template <int Tokens>
__attribute__((noinline)) void int4_tile(const uint8_t* values, const uint8_t* scales, const RoundedGroup* x,
                                         int64_t groups, int64_t ahead, float* results) {
  constexpr int kVectors = kInt4Rows / kLanes;
  memset(results, 0, sizeof(float) * Tokens * kInt4Rows);  // they stay in memory, since the dots fill the registers
  for (int64_t group = 0; group < groups; ++group, ++x, values += kInt4BlockBytes, scales += 2 * kInt4Rows) {
    UNROLLED for (int line = 0; line < kInt4BlockBytes; line += 64) prefetch(values, ahead + line);
    prefetch(scales, ahead / 8);

    Shorts dots[Tokens][kVectors] = {};  // 16 products of at most 15 * 127 fit a lane
    UNROLLED for (int word = 0; word < 4; ++word) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        Ints weights[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          weights[v] = read_as<Ints>(values + 4 * (word * kInt4Rows + v * kLanes)) >> 4 * half & 0x0f0f0f0f;
        }
        UNROLLED for (int t = 0; t < Tokens; ++t) {
          const Ints inputs = in_register(Ints{} + read_as<int32_t>(x[t * groups].values + 16 * half + 4 * word));
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            dots[t][v] = in_register(dots[t][v] + byte_pair_products(weights[v], inputs));
          }
        }
      }
    }
    Shorts step_pairs[kVectors];
    Floats offsets[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Ints steps = load_ints(scales + v * kLanes), zeros = load_ints(scales + kInt4Rows + v * kLanes);
      step_pairs[v] = (Shorts)(steps | steps << 16);
      offsets[v] = to_floats(pair_products((Shorts)steps, (Shorts)zeros));
    }
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      const float unit = x[t * groups].unit, sum = x[t * groups].sum;
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* own = results + t * kInt4Rows + v * kLanes;
        const Floats with_dots = load(own) + to_floats(pair_products(dots[t][v], step_pairs[v])) * unit;
        store(own, in_register(with_dots) - offsets[v] * sum);
      }
      asm volatile("" ::: "memory");  // or GCC would start on all tokens at once, and run out of registers
    }
  }
}

void matmul_int4(const Int4Matmul& m, int64_t first, int64_t last) {
  const int digits = m.digits;
  const int64_t groups = m.inputs / kInt4Group, columns = m.tokens * digits;  // a tile takes each digit as a token
  const int64_t tiles = (columns + kInt4Tokens - 1) / kInt4Tokens;
  const Scratch results(columns * kInt4Rows);
  for (int64_t row = first; row < last; row += kInt4Rows) {
    const int64_t block = row / kInt4Rows * groups;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t column = columns * tile / tiles, count = columns * (tile + 1) / tiles - column;
      // Later tiles find these blocks in the cache, so they fetch the next ones.
      const int64_t ahead = tile ? groups * kInt4BlockBytes : 4 << 10;
      with_count<kInt4Tokens>(count, [&](auto tokens) {
        int4_tile<tokens>(m.weight->values + block * kInt4BlockBytes, m.weight->groups + block * 2 * kInt4Rows,
                          m.rounded + column * groups, groups, ahead, results + column * kInt4Rows);
      });
    }
    for (int64_t token = 0; token < m.tokens; ++token) {
      for (int at = 0; at < kInt4Rows; at += kLanes) {
        Floats total = {};
        for (int digit = 0; digit < digits; ++digit) total += load(results + (token * digits + digit) * kInt4Rows + at);
        store(m.y + token * m.outputs + row + at, total * load(m.weight->row_scales + row + at));
      }
    }
  }
}

}  // namespace
