// Products with bfloat16 weights on Intel's matrix unit (AMX), whose arithmetic is several times AVX-512's.
//
// The unit multiplies bfloat16 values exactly, and sums in float32. A float32 is the exact sum of three bfloat16
// parts. So each token goes in as three columns, whose results are added, and only subnormal parts are lost.
// As in kernels.cc, a result does not depend on the other tokens or the count of threads.

#include "vectors.h"

namespace {

constexpr int kSide = 16;   // a tile has 16 rows, of 16 floats or 16 pairs of bfloat16
constexpr int kDepth = 32;  // inputs in a tile
constexpr int kRows = 32;   // outputs that are summed together, in two tiles
constexpr int kParts = 3;
constexpr int kSweep = 32;  // tokens that share one reading of the weights

struct Tile {
  __m512i rows[kSide];
};

constexpr struct {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
} kEightTiles;

// GCC does not know that loading a tile reads memory, and would drop the stores before it.
void fence() { asm volatile("" ::: "memory"); }

// Interleaving the upper rows with the lower ones, four times over, transposes them.
void transpose(Tile& tile) {
  const __m512i left = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i right = _mm512_add_epi32(left, _mm512_set1_epi32(8));
  UNROLLED for (int round = 0; round < 4; ++round) {
    Tile before;
    UNROLLED for (int row = 0; row < kSide; ++row) before.rows[row] = tile.rows[row];
    UNROLLED for (int row = 0; row < kSide / 2; ++row) {
      tile.rows[2 * row] = _mm512_permutex2var_epi32(before.rows[row], left, before.rows[row + kSide / 2]);
      tile.rows[2 * row + 1] = _mm512_permutex2var_epi32(before.rows[row], right, before.rows[row + kSide / 2]);
    }
  }
}

// The leading 8 significant bits of 32 floats, as bfloat16. The floats keep the rest.
__m512i take_part(Floats& low, Floats& high) {
  const __m512i odd = _mm512_set_epi16(63, 61, 59, 57, 55, 53, 51, 49, 47, 45, 43, 41, 39, 37, 35, 33,  //
                                       31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1);
  const __m512i part = _mm512_permutex2var_epi16((__m512i)low, odd, (__m512i)high);
  low -= (Floats)((Ints)low & ~0xffff);
  high -= (Floats)((Ints)high & ~0xffff);
  return part;
}

// The count of tiles that the columns of these tokens take.
constexpr int64_t tiles_across(int64_t tokens) { return (tokens * kParts + kSide - 1) / kSide; }

// x [tokens, inputs] as tiles [inputs / 32, across]. A tile's rows are pairs of inputs, and its columns are parts.
void split(const float* x, int64_t tokens, int64_t inputs, Tile* tiles) {
  const int64_t across = tiles_across(tokens);
  for (int64_t at = 0; at < inputs; at += kDepth, tiles += across) {
    tiles[across - 1] = {};
    for (int64_t token = 0; token < tokens; ++token) {
      Floats low = load(x + token * inputs + at), high = load(x + token * inputs + at + kLanes);
      for (int64_t column = token * kParts; column < (token + 1) * kParts; ++column) {
        tiles[column / kSide].rows[column % kSide] = take_part(low, high);
      }
    }
    for (int64_t tile = 0; tile < across; ++tile) transpose(tiles[tile]);
  }
}

// 32 rows of weights, by `Count` of the tiles across from `first` on. Each gives two tiles of sums, a column to a row.
// Registers 0 to 3 hold the sums, 4 and 5 the weights, and 6 and 7 the columns.
template <int Count>
void multiply(const Bfloat16* weight, int64_t inputs, const Tile* tiles, int64_t first, int64_t across,
              Tile sums[][2]) {
  // The next 32 rows are fetched meanwhile, an equal share for each tile. That may pass the end, which is harmless.
  const int64_t stride = inputs * sizeof *weight, lines = (kSide * Count + across - 1) / across;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(weight) + kRows * stride * (across + first) / across;
  const auto fetch = [&] {
    for (int line = 0; line < lines; ++line, ahead += 64) __builtin_prefetch(reinterpret_cast<void*>(ahead), 0, 2);
  };
  fence();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t at = 0; at < inputs; at += kDepth, tiles += across) {
    _tile_loadd(4, weight + at, stride);
    _tile_loadd(6, tiles + first, 64);
    _tile_dpbf16ps(0, 4, 6);
    fetch();
    _tile_loadd(5, weight + kSide * inputs + at, stride);
    _tile_dpbf16ps(1, 5, 6);
    if constexpr (Count == 2) {
      _tile_loadd(7, tiles + first + 1, 64);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
    fetch();
  }
  _tile_stored(0, &sums[first][0], 64);
  _tile_stored(1, &sums[first][1], 64);
  if constexpr (Count == 2) {
    _tile_stored(2, &sums[first + 1][0], 64);
    _tile_stored(3, &sums[first + 1][1], 64);
  }
  fence();
  for (int64_t tile = first; tile < first + Count; ++tile) transpose(sums[tile][0]), transpose(sums[tile][1]);
}

// Add up each token's columns, and store those of its 32 outputs whose bit is set in `wanted`.
void join(const Tile sums[][2], int64_t tokens, uint32_t wanted, float* y, int64_t outputs) {
  for (int64_t token = 0; token < tokens; ++token) {
    for (int half = 0; half < 2; ++half) {
      Floats total = {};
      for (int64_t column = token * kParts; column < (token + 1) * kParts; ++column) {
        total += (Floats)sums[column / kSide][half].rows[column % kSide];
      }
      _mm512_mask_storeu_ps(y + token * outputs + half * kSide, wanted >> half * kSide, total);
    }
  }
}

}  // namespace

void amx_matmul(const Matmul<Bfloat16>& m, int64_t first, int64_t last) {
  if (m.inputs % kDepth || m.outputs < kRows) return avx512.matmul_bfloat16(m, first, last);
  Tile* tiles = new Tile[m.inputs / kDepth * tiles_across(least(m.tokens, kSweep))];
  _tile_loadconfig(&kEightTiles);
  for (int64_t token = 0; token < m.tokens; token += kSweep) {
    const int64_t tokens = least(kSweep, m.tokens - token), across = tiles_across(tokens);
    split(m.x + token * m.inputs, tokens, m.inputs, tiles);
    for (int64_t row = first; row < last; row += kRows) {
      const int64_t top = least(row, m.outputs - kRows);  // the last rows move up, to stay inside the matrix
      Tile sums[tiles_across(kSweep)][2];
      for (int64_t tile = 0; tile < across; tile += 2) {
        (tile + 1 < across ? multiply<2> : multiply<1>)(m.weight + top * m.inputs, m.inputs, tiles, tile, across, sums);
      }
      const uint32_t wanted = (1ull << least(last - top, kRows)) - (1ull << (row - top));
      join(sums, tokens, wanted, m.y + token * m.outputs + top, m.outputs);
    }
  }
  _tile_release();
  delete[] tiles;
}
