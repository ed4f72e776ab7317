// The arithmetic of a decoding pass. This file is compiled once for each instruction set, which KERNELS names, and
// training's attention with it.
//
// Each result is summed in one order, whatever the count of tokens or threads. So a token's logits do not depend on
// the drafts or the rows that share its pass.

#include <math.h>

#include "delta_rule.h"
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

// scores[i][entry] = queries[i] times that entry's key, for at least the first `count` entries.
void score_keys(const Attention& a, const float* const* queries, int64_t count, float* const* scores) {
  const auto keys_from = [&](int64_t entry) {
    return a.key + a.table[entry / a.page_size] * a.heads * a.key_size * a.page_size + entry % a.page_size;
  };
  for (int64_t entry = 0; entry < count; entry += 2 * kLanes) {
    const float *first = keys_from(entry), *second = entry + kLanes < count ? keys_from(entry + kLanes) : first;
    Floats sums[kQueryTile][2] = {};
    for (int64_t k = 0; k < a.key_size; ++k) {
      const Floats low = load(first + k * a.page_size), high = load(second + k * a.page_size);
      for (int i = 0; i < kQueryTile; ++i) sums[i][0] += queries[i][k] * low, sums[i][1] += queries[i][k] * high;
    }
    for (int i = 0; i < kQueryTile; ++i) {
      store(scores[i] + entry, sums[i][0]);
      store(scores[i] + entry + kLanes, sums[i][1]);
    }
  }
}

// Call visit(entry, its value) for the first `count` entries, in their order.
template <class Visit>
__attribute__((always_inline)) inline void for_each_value(const Attention& a, int64_t count, const Visit& visit) {
  for (int64_t entry = 0, page = 0; entry < count; ++page) {
    const float* value = a.value + a.table[page] * a.heads * a.page_size * a.value_size;
    for (const int64_t end = least(entry + a.page_size, count); entry < end; ++entry, value += a.value_size) {
      visit(entry, value);
    }
  }
}

// mixed[i] = the sum of the first `count` values, by weights[i].
void mix_values(const Attention& a, const float* const* weights, int64_t count, float* const* mixed) {
  int64_t column = 0;
  for (; column + 2 * kLanes <= a.value_size; column += 2 * kLanes) {
    Floats sums[kQueryTile][2] = {};
    for_each_value(a, count, [&](int64_t k, const float* value) __attribute__((always_inline)) {
      const Floats low = load(value + column), high = load(value + column + kLanes);
      for (int i = 0; i < kQueryTile; ++i) sums[i][0] += weights[i][k] * low, sums[i][1] += weights[i][k] * high;
    });
    for (int i = 0; i < kQueryTile; ++i) {
      store(mixed[i] + column, sums[i][0]);
      store(mixed[i] + column + kLanes, sums[i][1]);
    }
  }
  for (; column < a.value_size; ++column) {
    float sums[kQueryTile] = {};
    for_each_value(a, count, [&](int64_t k, const float* value) {
      for (int i = 0; i < kQueryTile; ++i) sums[i] += weights[i][k] * value[column];
    });
    for (int i = 0; i < kQueryTile; ++i) mixed[i][column] = sums[i];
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
    scores[i] = scratch + i * (a.capacity + kMaxLanes);
    mixed[i] = a.mixed + query * a.value_size;
    int64_t end = a.capacity;
    while (end - 8 >= filled && !read_as<uint64_t>(visible[i] + end - 8)) end -= 8;
    while (end > filled && !visible[i][end - 1]) --end;
    filled = end;
  }
  score_keys(a, queries, filled, scores);
  for (int i = 0; i < kQueryTile; ++i) {
    softmax(scores[i], visible[i], filled, a.sinks[least(first + i, a.queries - 1) / a.slots]);
  }
  mix_values(a, scores, filled, mixed);
}

}  // namespace

const Kernels KERNELS = {matmul<float>, matmul<Bfloat16>, matmul<int8_t>, attend, attend_row, attention_gradients,
                         continue_rule, rule_on_row, rule_gradients};
