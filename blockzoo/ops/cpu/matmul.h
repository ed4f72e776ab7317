// Products of a few tokens and a weight whose rows are stored one after the other.
#pragma once

#include "integers.h"

namespace {

constexpr int64_t kPanelBytes = 24 << 10;  // of weights that stay in the cache while all tokens pass over them
constexpr int64_t kPrefetchBytes = 4 << 10;

// An arithmetic says how x is held, and how a vector of it is multiplied with one of weights. A tile has kRows rows and
// kTokens tokens. Its sums, a vector of each of its rows and one of x fit in the registers.
template <class Weight>
struct InFloats {
  using Input = float;
  using Vector = Floats;
  using Sums = Floats;
  static constexpr int kRows = 3, kTokens = kRegisters / 4, kStep = kLanes;
  static constexpr int64_t kLongestSum = 1 << 30;

  explicit InFloats(const Matmul<Weight>& m) : x(m.x), stride(m.inputs) {}
  template <class... Count>  // of values, if they fill no whole vector
  static Vector weights(const Weight* from, Count... count) { return load(from, count...); }
  template <class... Count>
  static Vector inputs(const float* from, Count... count) { return load(from, count...); }
  static Sums product(Vector a, Vector b) { return a * b; }
  static Floats floats(Sums sums) { return sums; }
  float unit(int64_t) const { return 1; }

  const float* x;
  const int64_t stride;
};

// For int8 weights. A token is rounded to 16-bit integers, which keep at least 14 bits of its largest input.
struct InShorts {
  using Input = int16_t;
  using Vector = Shorts;
  using Sums = Ints;
  static constexpr int kRows = kRegisters / 8, kTokens = 4, kStep = 2 * kLanes;
  static constexpr int64_t kLongestSum = 255 * kStep;  // a step adds less than 2^23 to a lane

  explicit InShorts(const Matmul<int8_t>& m)
      : stride(round_up(m.inputs, kStep)), x(m.tokens * stride), units(m.tokens) {
    for (int64_t token = 0; token < m.tokens; ++token) {
      const float* own = m.x + token * m.inputs;
      const float bound = largest_magnitude(own, m.inputs) / 16383;
      const int32_t power_of_two = read_as<int32_t>(&bound) & 0x7f800000;
      units[token] = read_as<float>(&power_of_two);
      const float factor = 1 / units[token];
      int16_t* rounded = x + token * stride;
      for (int64_t at = 0; at < m.inputs; ++at) rounded[at] = nearest(own[at] * factor);
    }
  }
  static Vector weights(const int8_t* from) { return load_shorts(from); }
  static Vector weights(const int8_t* from, int64_t count) {
    int8_t padded[kStep] = {};
    return load_shorts(static_cast<int8_t*>(memcpy(padded, from, count)));
  }
  static Vector inputs(const int16_t* from, int64_t = 0) { return read_as<Shorts>(from); }
  static Sums product(Vector a, Vector b) { return pair_products(a, b); }
  static Floats floats(Sums sums) { return to_floats(sums); }
  float unit(int64_t token) const { return units[token]; }

  const int64_t stride;
  const Buffer<int16_t> x;
  const Scratch units;  // by token: what an integer of 1 stands for
};

template <int Rows, int Tokens, class Arithmetic, class Weight>
void matmul_tile(const Matmul<Weight>& m, const Arithmetic& how, int64_t row, int64_t token, int64_t ahead) {
  const int64_t inputs = m.inputs;
  const Weight* weight = m.weight + row * inputs;
  constexpr int kStep = Arithmetic::kStep, kStepBytes = Rows * kStep * sizeof(Weight), kResults = Rows * Tokens;
  const typename Arithmetic::Input* x[Tokens];
  UNROLLED for (int t = 0; t < Tokens; ++t) {
    x[t] = how.x + (token + t) * how.stride;
    asm("" : "+r"(x[t]));  // or GCC would work out each address again in every step
  }
  Quad totals[(kResults + 3) / 4] = {};
  for (int64_t first = 0; first < inputs; first += Arithmetic::kLongestSum) {
    typename Arithmetic::Sums sums[Rows][Tokens] = {};
    const auto add = [&](int64_t at, auto... count) __attribute__((always_inline)) {
      typename Arithmetic::Vector weights[Rows];
      UNROLLED for (int r = 0; r < Rows; ++r) weights[r] = how.weights(weight + r * inputs + at, count...);
      UNROLLED for (int t = 0; t < Tokens; ++t) {
        const auto values = in_register(how.inputs(x[t] + at, count...));
        UNROLLED for (int r = 0; r < Rows; ++r) sums[r][t] = in_register(sums[r][t] + how.product(weights[r], values));
      }
    };
    const int64_t end = least(first + Arithmetic::kLongestSum, inputs);
    int64_t at = first;
    for (; at + kStep <= end; at += kStep, ahead += kStepBytes) {
      // Rows follow each other in memory, so one stream runs ahead of them all.
      for (int line = 0; line < kStepBytes; line += 64) prefetch(weight, ahead + line);
      add(at);
    }
    if (at < end) add(at, end - at);
    Floats by_result[kResults + 3] = {};  // zeros fill up the last four
    UNROLLED for (int i = 0; i < kResults; ++i) by_result[i] = how.floats(sums[i % Rows][i / Rows]);
    UNROLLED for (int i = 0; i < kResults; i += 4) totals[i / 4] += sums_of_four(by_result + i);
  }
  UNROLLED for (int t = 0; t < Tokens; ++t) {
    const float unit = how.unit(token + t);
    float* y = m.y + (token + t) * m.outputs + row;
    UNROLLED for (int r = 0; r < Rows; ++r) y[r] = totals[(t * Rows + r) / 4][(t * Rows + r) % 4] * unit;
  }
}

template <class Weight, class Arithmetic = InFloats<Weight>>
void matmul(const Matmul<Weight>& m, int64_t first, int64_t last) {
  constexpr int kRows = Arithmetic::kRows, kTokens = Arithmetic::kTokens;
  const Arithmetic how(m);
  const int64_t tile_bytes = kRows * m.inputs * sizeof(Weight), tiles = 1 + kPanelBytes / (tile_bytes + 1);
  const int64_t groups = (m.tokens + kTokens - 1) / kTokens;
  for (int64_t row = first; row < last; row += tiles * kRows) {
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t token = m.tokens * group / groups, count = m.tokens * (group + 1) / groups - token;
      // Later groups find this panel in the cache, so they fetch the next one.
      const int64_t ahead = group ? tiles * tile_bytes : tile_bytes + kPrefetchBytes;
      const int64_t end = least(row + tiles * kRows, last);
      with_count<kTokens>(count, [&](auto tokens) {
        int64_t at = row;
        for (; at + kRows <= end; at += kRows) matmul_tile<kRows, tokens>(m, how, at, token, ahead);
        for (; at < end; ++at) matmul_tile<1, tokens>(m, how, at, token, ahead);
      });
    }
  }
}

void matmul_int8(const Matmul<int8_t>& m, int64_t first, int64_t last) {
  (m.rounds_inputs ? matmul<int8_t, InShorts> : matmul<int8_t>)(m, first, last);
}

}  // namespace
