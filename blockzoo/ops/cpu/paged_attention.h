// Attention of a decoding pass, over the pages of the KV cache.
//
// A tile of queries goes over a few keys or values at a time, which then stay in the first cache for all its bands.
#pragma once

#include <math.h>

#include "vectors.h"

namespace {

constexpr int kBandQueries = kRegisters * 3 / 8;  // with two vectors of sums each, they fill the registers
constexpr int64_t kValuesAtOnce = 64;

// Call job(first, Count<n>()) for each band of n queries.
template <class Job>
void for_each_band(int64_t queries, const Job& job) {
  for (int64_t first = 0; first < queries; first += kBandQueries) {
    with_count<kBandQueries>(queries - first, [&](auto count) { job(first, count); });
  }
}

// scores [queries, stride] = each query times the keys of at least the first `count` entries.
void score_keys(const Attention& a, const float* query, int64_t queries, int64_t count, float* scores, int64_t stride) {
  const auto keys_from = [&](int64_t entry) {
    return a.key + a.table[entry / a.page_size] * a.heads * a.key_size * a.page_size + entry % a.page_size;
  };
  const int64_t size = a.key_size, page_size = a.page_size;
  for (int64_t entry = 0; entry < count; entry += 2 * kLanes) {
    const float *left = keys_from(entry), *right = entry + kLanes < count ? keys_from(entry + kLanes) : left;
    const float* next = entry + 2 * kLanes < count ? keys_from(entry + 2 * kLanes) : left;
    for_each_band(queries, [&](int64_t first, auto band) {
      const float* own = query + first * size;
      Floats sums[band][2] = {};
      for (int64_t k = 0; k < size; ++k) {
        __builtin_prefetch(next + k * page_size);
        const Floats low = load(left + k * page_size), high = load(right + k * page_size);
        UNROLLED for (int i = 0; i < band; ++i) {
          sums[i][0] += own[i * size + k] * low;
          sums[i][1] += own[i * size + k] * high;
        }
      }
      UNROLLED for (int i = 0; i < band; ++i) {
        store(scores + (first + i) * stride + entry, sums[i][0]);
        store(scores + (first + i) * stride + entry + kLanes, sums[i][1]);
      }
    });
  }
}

// mixed [queries, value_size] += the `count` values of one page, by weights [queries, stride].
// The `next` ones are fetched meanwhile.
void add_values(const float* values, int64_t count, int64_t size, const float* weights, int64_t stride, int64_t queries,
                float* mixed, const float* next) {
  int64_t column = 0;
  for (; column + 2 * kLanes <= size; column += 2 * kLanes) {
    for_each_band(queries, [&](int64_t first, auto band) {
      const float* own = weights + first * stride;
      float* target = mixed + first * size + column;
      Floats sums[band][2];
      UNROLLED for (int i = 0; i < band; ++i) {
        sums[i][0] = load(target + i * size);
        sums[i][1] = load(target + i * size + kLanes);
      }
      for (int64_t k = 0; k < count; ++k) {
        __builtin_prefetch(next + k * size + column);
        const Floats low = load(values + k * size + column), high = load(values + k * size + column + kLanes);
        UNROLLED for (int i = 0; i < band; ++i) {
          sums[i][0] += own[i * stride + k] * low;
          sums[i][1] += own[i * stride + k] * high;
        }
      }
      UNROLLED for (int i = 0; i < band; ++i) {
        store(target + i * size, sums[i][0]);
        store(target + i * size + kLanes, sums[i][1]);
      }
    });
  }
  for (; column < size; column += kLanes) {
    const int64_t width = least(size - column, kLanes);
    for (int64_t i = 0; i < queries; ++i) {
      Floats sum = load(mixed + i * size + column, width);
      for (int64_t k = 0; k < count; ++k) sum += weights[i * stride + k] * load(values + k * size + column, width);
      store(mixed + i * size + column, sum, width);
    }
  }
}

// mixed [queries, value_size] = the sum of the first `count` values, by weights [queries, stride].
void mix_values(const Attention& a, const float* weights, int64_t stride, int64_t queries, int64_t count,
                float* mixed) {
  const auto values_from = [&](int64_t entry) {
    return a.value + (a.table[entry / a.page_size] * a.heads * a.page_size + entry % a.page_size) * a.value_size;
  };
  memset(mixed, 0, sizeof(float) * queries * a.value_size);
  for (int64_t entry = 0, end; entry < count; entry = end) {
    end = least(least(entry + kValuesAtOnce, round_up(entry + 1, a.page_size)), count);
    add_values(values_from(entry), end - entry, a.value_size, weights + entry, stride, queries, mixed,
               values_from(end < count ? end : entry));
  }
}

// The softmax over the sink and the visible ones of `count` scores, in place, but for a factor that is returned.
// If none is visible, all weights are 0.
float unscaled_softmax(float* scores, const bool* visible, int64_t count, float sink) {
  const int64_t padded = round_up(count, kLanes);
  const uint8_t* is_visible = reinterpret_cast<const uint8_t*>(visible);  // compilers vectorise bytes, and not bools
  for (int64_t k = 0; k < count; ++k) scores[k] = is_visible[k] ? scores[k] : -INFINITY;
  for (int64_t k = count; k < padded; ++k) scores[k] = -INFINITY;
  Floats highs = Floats{} + (sink > -3e38f ? sink : -3e38f);
  for (int64_t k = 0; k < padded; k += kLanes) highs = larger(load(scores + k), highs);
  float highest = highs[0];
  for (int lane = 1; lane < kLanes; ++lane) highest = highs[lane] > highest ? highs[lane] : highest;
  for (int64_t k = 0; k < padded; k += kLanes) store(scores + k, exp_of_negative(load(scores + k) - highest));

  // A tree's nodes stand in other lanes than a chain's tokens. In double precision, the order of the sum does not show.
  double totals[kLanes] = {}, total = expf(sink - highest);
  for (int64_t k = 0; k < padded; k += kLanes) {
    _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane) totals[lane] += scores[k + lane];
  }
  for (double part : totals) total += part;
  return total == 0 ? 0 : 1 / total;
}

void attend(const Attention& a, int64_t first, float* scratch) {
  const int64_t queries = least(kQueryTile, a.queries - first), stride = a.capacity + kMaxLanes;
  const auto visible = [&](int64_t i) { return a.visible + (first + i) % a.slots * a.capacity; };
  int64_t filled = 0;  // keys up to the last that any of these queries sees; the rest of the cache is never read
  for (int64_t i = 0; i < queries; ++i) {
    const bool* own = visible(i);
    int64_t end = a.capacity;
    while (end - 8 >= filled && !read_as<uint64_t>(own + end - 8)) end -= 8;
    while (end > filled && !own[end - 1]) --end;
    filled = end;
  }
  score_keys(a, a.query + first * a.key_size, queries, filled, scratch, stride);
  float factors[kQueryTile], *mixed = a.mixed + first * a.value_size;
  for (int64_t i = 0; i < queries; ++i) {
    factors[i] = unscaled_softmax(scratch + i * stride, visible(i), filled, a.sinks[(first + i) / a.slots]);
  }
  mix_values(a, scratch, stride, queries, filled, mixed);
  for (int64_t i = 0; i < queries; ++i) {
    for (int64_t column = 0; column < a.value_size; ++column) mixed[i * a.value_size + column] *= factors[i];
  }
}

}  // namespace
