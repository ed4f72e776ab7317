// The arithmetic of a decoding pass. This file is compiled once for each instruction set, which KERNELS names, and
// training's attention with it.
//
// Each result is summed in one order, whatever the count of tokens or threads. So a token's logits do not depend on
// the drafts or the rows that share its pass.

#include <math.h>

#include "row_attention.h"
#include "vectors.h"

namespace {

// A tile's sums, one vector of each of its rows and one of x fit in the registers.
constexpr int kRowTile = 3, kTokenTile = kRegisters / 4;
constexpr int64_t kPanelBytes = 64 << 10;  // of weights that stay in the cache while all tokens pass over them
constexpr int64_t kPrefetchBytes = 4 << 10;

template <int Rows, int Tokens, class Weight>
void matmul_tile(const Matmul<Weight>& m, int64_t row, int64_t token, int64_t prefetch_bytes) {
  const int64_t inputs = m.inputs;
  const Weight* weight = m.weight + row * inputs;
  const float* x = m.x + token * inputs;
  Floats sums[Rows][Tokens] = {};
  const auto add = [&](int64_t at, auto... count) __attribute__((always_inline)) {
    Floats weights[Rows];
    UNROLLED for (int r = 0; r < Rows; ++r) weights[r] = load(weight + r * inputs + at, count...);
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      const Floats values = in_register(load(x + t * inputs + at, count...));
      UNROLLED for (int r = 0; r < Rows; ++r) sums[r][t] += weights[r] * values;
    }
  };
  // Rows follow each other in memory, so one stream runs ahead of them all. It may pass the end, which is harmless.
  uintptr_t ahead = reinterpret_cast<uintptr_t>(weight) + prefetch_bytes;
  constexpr int kStepBytes = Rows * kLanes * sizeof(Weight);
  int64_t at = 0;
  for (; at + kLanes <= inputs; at += kLanes, ahead += kStepBytes) {
    for (int line = 0; line < kStepBytes; line += 64) __builtin_prefetch(reinterpret_cast<void*>(ahead + line), 0, 2);
    add(at);
  }
  if (at < inputs) add(at, inputs - at);
  UNROLLED for (int t = 0; t < Tokens; ++t) {
    UNROLLED for (int r = 0; r < Rows; ++r) m.y[(token + t) * m.outputs + row + r] = sum(sums[r][t]);
  }
}

// `count` tokens from `token` on, by the rows from `row` to before `last`.
template <int Tokens, class Weight>
void matmul_panel(const Matmul<Weight>& m, int64_t row, int64_t last, int64_t token, int64_t count, int64_t prefetch) {
  if constexpr (Tokens > 1) {
    if (count < Tokens) return matmul_panel<Tokens - 1>(m, row, last, token, count, prefetch);
  }
  for (; row + kRowTile <= last; row += kRowTile) matmul_tile<kRowTile, Tokens>(m, row, token, prefetch);
  for (; row < last; ++row) matmul_tile<1, Tokens>(m, row, token, prefetch);
}

template <class Weight>
void matmul(const Matmul<Weight>& m, int64_t first, int64_t last) {
  const int64_t tile_bytes = kRowTile * m.inputs * sizeof(Weight), tiles = 1 + kPanelBytes / (tile_bytes + 1);
  const int64_t groups = (m.tokens + kTokenTile - 1) / kTokenTile;
  for (int64_t row = first; row < last; row += tiles * kRowTile) {
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t token = m.tokens * group / groups, count = m.tokens * (group + 1) / groups - token;
      // Later groups find this panel in the cache, so they fetch the next one.
      const int64_t prefetch = group ? tiles * tile_bytes : tile_bytes + kPrefetchBytes;
      matmul_panel<kTokenTile>(m, row, least(row + tiles * kRowTile, last), token, count, prefetch);
    }
  }
}

// out[i][column] = the sum over k < depth of left[i][k] * right[k * stride + column], for column < columns <= stride.
void combine_rows(const float* const* left, const float* right, int64_t depth, int64_t columns, int64_t stride,
                  float* const* out) {
  int64_t column = 0;
  for (; column < columns && column + 2 * kLanes <= stride; column += 2 * kLanes) {
    Floats sums[kQueryTile][2] = {};
    for (int64_t k = 0; k < depth; ++k) {
      const Floats low = load(right + k * stride + column), high = load(right + k * stride + column + kLanes);
      for (int i = 0; i < kQueryTile; ++i) sums[i][0] += left[i][k] * low, sums[i][1] += left[i][k] * high;
    }
    for (int i = 0; i < kQueryTile; ++i) {
      store(out[i] + column, sums[i][0]);
      store(out[i] + column + kLanes, sums[i][1]);
    }
  }
  for (; column < columns; ++column) {
    float sums[kQueryTile] = {};
    for (int64_t k = 0; k < depth; ++k) {
      for (int i = 0; i < kQueryTile; ++i) sums[i] += left[i][k] * right[k * stride + column];
    }
    for (int i = 0; i < kQueryTile; ++i) out[i][column] = sums[i];
  }
}

// In place, over the sink and the visible ones of `count` scores. If none is visible, all weights are 0.
void softmax(float* scores, const bool* visible, int64_t count, float sink) {
  const int64_t padded = (count + kLanes - 1) / kLanes * kLanes;
  const uint8_t* is_visible = reinterpret_cast<const uint8_t*>(visible);  // compilers vectorise bytes, and not bools
  for (int64_t k = 0; k < count; ++k) scores[k] = is_visible[k] ? scores[k] : -INFINITY;
  for (int64_t k = count; k < padded; ++k) scores[k] = -INFINITY;
  Floats highs = Floats{} + (sink > -3e38f ? sink : -3e38f), totals = {};
  for (int64_t k = 0; k < padded; k += kLanes) highs = load(scores + k) > highs ? load(scores + k) : highs;
  float highest = highs[0];
  for (int lane = 1; lane < kLanes; ++lane) highest = highs[lane] > highest ? highs[lane] : highest;
  for (int64_t k = 0; k < padded; k += kLanes) {
    const Floats weights = exp_of_negative(load(scores + k) - highest);
    store(scores + k, weights);
    totals += weights;
  }
  const float total = sum(totals) + expf(sink - highest), scale = total == 0 ? 0 : 1 / total;
  for (int64_t k = 0; k < padded; k += kLanes) store(scores + k, load(scores + k) * scale);
}

void attend(const Attention& a, int64_t first, float* scratch) {
  const float* queries[kQueryTile];
  const bool* visible[kQueryTile];
  float *scores[kQueryTile], *mixed[kQueryTile];
  int64_t filled = 0;  // keys up to the last that any of these queries sees; the rest of the cache is never read
  for (int i = 0; i < kQueryTile; ++i) {
    const int64_t query = least(first + i, a.queries - 1);  // a short tile repeats its last query
    queries[i] = a.query + query * a.key_size;
    visible[i] = a.visible + query % a.slots * a.capacity;
    scores[i] = scratch + i * (a.capacity + kMostLanes);
    mixed[i] = a.mixed + query * a.value_size;
    int64_t end = a.capacity;
    while (end - 8 >= filled && !read_as<uint64_t>(visible[i] + end - 8)) end -= 8;
    while (end > filled && !visible[i][end - 1]) --end;
    filled = end;
  }
  combine_rows(queries, a.key, a.key_size, filled, a.capacity, scores);
  for (int i = 0; i < kQueryTile; ++i) {
    softmax(scores[i], visible[i], filled, a.sinks[least(first + i, a.queries - 1) / a.slots]);
  }
  combine_rows(scores, a.value, filled, a.value_size, a.value_size, mixed);
}

}  // namespace

const Kernels KERNELS = {matmul<float>, matmul<Bfloat16>, matmul<int8_t>, attend, attend_row, attention_gradients};
