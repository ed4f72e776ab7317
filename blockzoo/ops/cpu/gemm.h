// Products of large float32 matrices, for training. Blocks of both are copied into the order that a tile reads.
#pragma once

#include "vectors.h"

namespace {

constexpr int kGemmRows = kRegisters * 3 / 8, kGemmColumns = 2 * kLanes;  // of a tile, whose sums fill the registers
// A strip of the right block stays in the first cache, and the left block in the second.
constexpr int64_t kBlockDepth = 3072 / kLanes < 384 ? 3072 / kLanes : 384, kBlockRows = 144, kBlockColumns = 1024;

// Four terms of four rows, as four rows of a strip. It writes four values to each.
void transpose_quads(const float* source, int64_t source_step, float* target, int64_t target_step) {
  Quad rows[4];
  UNROLLED for (int i = 0; i < 4; ++i) rows[i] = read_as<Quad>(source + i * source_step);
  UNROLLED for (int i = 0; i < 4; ++i) {
    const Quad column = {rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
    memcpy(target + i * target_step, &column, sizeof column);
  }
}

// `count` rows from `row` on, with `depth` terms from `term` on, as strips [depth, Width]. Zeros fill up the last.
template <int Width>
void pack(Strided matrix, int64_t row, int64_t count, int64_t term, int64_t depth, float* strips) {
  const float* source = matrix.values + row * matrix.row_step + term * matrix.term_step;
  const int64_t whole = count / Width * Width, step = matrix.row_step;
  int64_t copied = depth;  // terms of the whole strips
  if (step == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t at = 0; at < whole; at += Width) {
        prefetch(source + k * matrix.term_step + at, 4 * sizeof(float) * matrix.term_step);
        memcpy(strips + at * depth + k * Width, source + k * matrix.term_step + at, sizeof(float) * Width);
      }
    }
  } else {
    copied = depth / 4 * 4;
    for (int64_t at = 0; at < whole; at += Width) {
      for (int64_t k = 0; k < copied; k += 4) {
        UNROLLED for (int i = 0; i < Width; i += 4) {  // the next strip's rows take turns, as a line holds 16 terms
          prefetch(source + at * step + k, (Width + i + k / 4 % 4) * sizeof(float) * step);
        }
        UNROLLED for (int quad = 0; quad < Width; quad += 4) {
          const int i = quad + 4 <= Width ? quad : Width - 4;  // the last quad may overlap the one before
          transpose_quads(source + (at + i) * step + k, step, strips + at * depth + k * Width + i, Width);
        }
      }
    }
  }
  for (int64_t at = 0; at < count; at += Width) {
    for (int64_t k = at < whole ? copied : 0; k < depth; ++k) {
      for (int i = 0; i < Width; ++i) {
        strips[at * depth + k * Width + i] = at + i < count ? source[(at + i) * step + k * matrix.term_step] : 0;
      }
    }
  }
}

// The product of two strips, which replaces the result's first `rows` and `columns` or `adds` to them.
void gemm_tile(const float* left, const float* right, int64_t depth, float* result, int64_t step, int64_t rows,
               int64_t columns, bool adds) {
  for (int i = 0; i < rows; ++i) {
    __builtin_prefetch(result + i * step);
    __builtin_prefetch(result + i * step + columns - 1);
  }
  Floats sums[kGemmRows][2] = {};
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k, left += kGemmRows, right += kGemmColumns) {
    const Floats low = load(right), high = load(right + kLanes);
    UNROLLED for (int i = 0; i < kGemmRows; ++i) sums[i][0] += left[i] * low, sums[i][1] += left[i] * high;
  }
  UNROLLED for (int i = 0; i < kGemmRows; ++i) {
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int64_t count = columns - half * kLanes;
      if (i >= rows || count <= 0) continue;
      float* target = result + i * step + half * kLanes;
      if (count >= kLanes) {
        store(target, adds ? load(target) + sums[i][half] : sums[i][half]);
      } else {
        store(target, adds ? load(target, count) + sums[i][half] : sums[i][half], count);
      }
    }
  }
}

// The size of equal blocks of at most `most`, which cover `size`.
int64_t block_size(int64_t size, int64_t most, int64_t multiple) {
  const int64_t blocks = (size + most - 1) / most;
  return round_up((size + blocks - 1) / blocks, multiple);
}

void gemm(const Gemm& g) {
  static thread_local const Scratch blocks((kBlockRows + kBlockColumns) * kBlockDepth);
  float* const right = blocks;
  float* const left = right + kBlockColumns * kBlockDepth;
  const int64_t most_columns = block_size(g.columns, kBlockColumns, kGemmColumns);
  const int64_t most_depth = block_size(g.depth, kBlockDepth, 4), most_rows = block_size(g.rows, kBlockRows, kGemmRows);
  for (int64_t column = 0; column < g.columns; column += most_columns) {
    const int64_t columns = least(most_columns, g.columns - column);
    for (int64_t term = 0; term < g.depth; term += most_depth) {
      const int64_t depth = least(most_depth, g.depth - term);
      pack<kGemmColumns>(g.right, column, columns, term, depth, right);
      for (int64_t row = 0; row < g.rows; row += most_rows) {
        const int64_t rows = least(most_rows, g.rows - row);
        pack<kGemmRows>(g.left, row, rows, term, depth, left);
        for (int64_t j = 0; j < columns; j += kGemmColumns) {
          for (int64_t i = 0; i < rows; i += kGemmRows) {
            gemm_tile(left + i * depth, right + j * depth, depth, g.result + (row + i) * g.result_step + column + j,
                      g.result_step, least(kGemmRows, rows - i), least(kGemmColumns, columns - j), term > 0);
          }
        }
      }
    }
  }
}

}  // namespace
