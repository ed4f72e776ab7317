// Attention over a whole row, and its gradients, for training.
//
// Queries go a tile at a time, and meet only the keys that one of them sees. Scores are [seen keys, queries], so a
// softmax adds vectors, and never the lanes of one. The backward pass computes them again, instead of storing them.
#pragma once

#include <math.h>

#include "vectors.h"

namespace {

constexpr int kTile = kMaskBits;
constexpr int kBand = kRegisters / 4, kWidth = 2 * kLanes;  // the rows and columns of sums that stay in registers

// result [rows, columns] = left [rows, depth] times right [depth, columns], in whole bands and widths.
void product(Strided left, const float* right, int64_t rows, int64_t depth, int64_t columns, float* result) {
  for (int64_t row = 0; row < rows; row += kBand, left.values += kBand * left.row_step) {
    for (int64_t column = 0; column < columns; column += kWidth) {
      Floats sums[kBand][2] = {};
      for (int64_t term = 0; term < depth; ++term) {
        const Floats low = load(right + term * columns + column), high = load(right + term * columns + column + kLanes);
        UNROLLED for (int i = 0; i < kBand; ++i) {
          const float factor = left.values[i * left.row_step + term * left.term_step];
          sums[i][0] += factor * low, sums[i][1] += factor * high;
        }
      }
      UNROLLED for (int i = 0; i < kBand; ++i) {
        store(result + (row + i) * columns + column, sums[i][0]);
        store(result + (row + i) * columns + column + kLanes, sums[i][1]);
      }
    }
  }
}

// The keys that a tile sees. Keys that none of its queries sees fill up the last band.
struct SeenKeys {
  explicit SeenKeys(const RowAttention& a) : a(a), index(new int64_t[a.keys]) {}
  SeenKeys(const SeenKeys&) = delete;
  ~SeenKeys() { delete[] index; }

  void find(int64_t first_query) {
    mask = a.mask + first_query / kTile * a.keys, count = 0;
    for (int64_t key = 0; key < a.keys; ++key) index[count] = key, count += mask[key] != 0;
    padded = round_up(count, kBand);
  }

  const RowAttention& a;
  int64_t* const index;
  const uint32_t* mask;
  int64_t count, padded;
};

// The seen ones of a head's keys or values, side by side as [seen keys, stride].
class KeyStates {
 public:
  KeyStates(const SeenKeys& seen, int64_t size)
      : seen_(seen), size_(size), stride_(round_up(size, kWidth)), rows_((seen.a.keys + kBand) * stride_) {}

  void gather(const float* all) {
    for (int64_t i = 0; i < seen_.count; ++i) memcpy(rows_ + i * stride_, all + seen_.index[i] * size_, 4 * size_);
    memset(rows_ + seen_.count * stride_, 0, 4 * (seen_.padded - seen_.count) * stride_);
  }

  // scores [seen keys, kTile] = these states times columns [size, kTile].
  void score(const float* columns, float* scores) const {
    product({rows_, stride_, 1}, columns, seen_.padded, size_, kTile, scores);
  }

  // columns [size, kTile] = the sums of these states, by weights [seen keys, kTile].
  void mix(const float* weights, float* columns) const {
    product({rows_, 1, stride_}, weights, size_, seen_.count, kTile, columns);
  }

  // Add weights [seen keys, kTile] times rows [kTile, stride] to the seen ones of `all`. It overwrites these states.
  void add_gradient(const float* weights, const float* rows, float* all) {
    product({weights, kTile, 1}, rows, seen_.padded, kTile, stride_, rows_);
    for (int64_t i = 0; i < seen_.count; ++i) {
      float* total = all + seen_.index[i] * size_;
      for (int64_t j = 0; j < size_; ++j) total[j] += rows_[i * stride_ + j];
    }
  }

 private:
  const SeenKeys& seen_;
  const int64_t size_, stride_;
  const Scratch rows_;
};

// A tile of an array [queries, size], padded with zeros, as `rows` [kTile, stride] and as `columns` [size, kTile].
struct QueryTile {
  QueryTile(int64_t queries, int64_t size)
      : queries(queries), size(size), stride(round_up(size, kWidth)), rows(kTile * stride), columns(kTile * stride) {}

  void read(const float* all, int64_t first) {
    for (int64_t i = 0; i < kTile; ++i) {
      float* row = rows + i * stride;
      first + i < queries ? memcpy(row, all + (first + i) * size, 4 * size) : memset(row, 0, 4 * size);
      for (int64_t j = 0; j < size; ++j) columns[j * kTile + i] = row[j];
    }
  }

  void write_columns(float* all, int64_t first) const {
    for (int64_t i = 0; i < least(kTile, queries - first); ++i) {
      for (int64_t j = 0; j < size; ++j) all[(first + i) * size + j] = columns[j * kTile + i];
    }
  }

  const int64_t queries, size, stride;
  const Scratch rows, columns;
};

// In place, down each column. A query that sees no key gets weights of 0.
void softmax_by_query(const SeenKeys& seen, float* scores) {
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  const Floats sink = Floats{} + *seen.a.sink;
  for (int first = 0; first < kTile; first += kLanes, scores += kLanes) {
    Bits own;
    for (int lane = 0; lane < kLanes; ++lane) own[lane] = 1u << (first + lane);
    Floats highest = sink > -3e38f ? sink : Floats{} - 3e38f, total = {};
    for (int64_t i = 0; i < seen.count; ++i) {
      const Floats score = (own & seen.mask[seen.index[i]]) != 0 ? load(scores + i * kTile) : Floats{} - INFINITY;
      store(scores + i * kTile, score);
      highest = larger(score, highest);
    }
    for (int64_t i = 0; i < seen.count; ++i) {
      const Floats weight = exp_of_negative(load(scores + i * kTile) - highest);
      store(scores + i * kTile, weight);
      total += weight;
    }
    total += exp_of_negative(sink - highest);
    const Floats scale = total == 0 ? Floats{} : 1 / total;
    for (int64_t i = 0; i < seen.count; ++i) store(scores + i * kTile, load(scores + i * kTile) * scale);
  }
}

// In place, from the gradient by the weights to that by the scores. It returns that by the sink, with which they sum
// to zero, since raising all alike changes no weight.
float softmax_gradient(const float* weights, int64_t count, float* gradient) {
  Floats total = {};
  for (int first = 0; first < kTile; first += kLanes) {
    Floats mean = {};
    for (int64_t at = first; at < count * kTile; at += kTile) mean += load(weights + at) * load(gradient + at);
    for (int64_t at = first; at < count * kTile; at += kTile) {
      const Floats by_score = load(weights + at) * (load(gradient + at) - mean);
      store(gradient + at, by_score);
      total += by_score;
    }
  }
  return -sum(total);
}

// What both passes compute for a tile.
struct TileWeights {
  explicit TileWeights(const RowAttention& a)
      : seen(a), keys(seen, a.key_size), values(seen, a.value_size), query(a.queries, a.key_size),
        weights((a.keys + kBand) * kTile) {}

  void compute(int64_t first) {
    seen.find(first);
    keys.gather(seen.a.key);
    values.gather(seen.a.value);
    query.read(seen.a.query, first);
    keys.score(query.columns, weights);
    softmax_by_query(seen, weights);
  }

  SeenKeys seen;
  KeyStates keys, values;
  QueryTile query;
  const Scratch weights;
};

void attend_row(const RowAttention& a, float* all_mixed) {
  TileWeights tile(a);
  const QueryTile mixed(a.queries, a.value_size);
  for (int64_t first = 0; first < a.queries; first += kTile) {
    tile.compute(first);
    tile.values.mix(tile.weights, mixed.columns);
    mixed.write_columns(all_mixed, first);
  }
}

void attention_gradients(const RowAttention& a, const AttentionGradients& all) {
  TileWeights tile(a);
  QueryTile by_mixed(a.queries, a.value_size), by_query(a.queries, a.key_size);
  const Scratch by_scores((a.keys + kBand) * kTile);
  memset(all.by_key, 0, 4 * a.keys * a.key_size);
  memset(all.by_value, 0, 4 * a.keys * a.value_size);
  *all.by_sink = 0;
  for (int64_t first = 0; first < a.queries; first += kTile) {
    tile.compute(first);
    by_mixed.read(all.by_mixed, first);
    tile.values.score(by_mixed.columns, by_scores);
    *all.by_sink += softmax_gradient(tile.weights, tile.seen.count, by_scores);
    tile.keys.mix(by_scores, by_query.columns);
    by_query.write_columns(all.by_query, first);
    tile.keys.add_gradient(by_scores, tile.query.rows, all.by_key);
    tile.values.add_gradient(tile.weights, by_mixed.rows, all.by_value);
  }
}

}  // namespace
