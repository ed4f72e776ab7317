// Products with bfloat16 or int8 weights on Intel's matrix unit (AMX), whose arithmetic is several times AVX-512's.
//
// The unit multiplies two values of one type. So each token goes in as three columns of the weights' type, which add
// up to its floats, and their results are added in turn. As in kernels.cc, a result does not depend on the other
// tokens or the count of threads.

#include "vectors.h"

namespace {

constexpr int kSide = 16;  // a tile has 16 rows of 16 words. A word is a sum, two bfloat16 or four int8.
constexpr int kRows = 32;  // outputs that are summed together, in two tiles
constexpr int kParts = 3;
constexpr int kSweep = 32;  // tokens that share one reading of the weights

template <class Weight>
constexpr int kDepth = 64 / sizeof(Weight);  // inputs in a tile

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

// How one token is cut into parts for this type of weight, and how the sums of those parts are put together.
template <class Weight>
struct Parts;

// A float32 is the exact sum of three bfloat16 values. Only subnormal ones are lost.
template <>
struct Parts<Bfloat16> {
  void fit(const float*, int64_t) {}

  void cut(const float* x, __m512i parts[kParts]) const {
    const __m512i odd = _mm512_set_epi16(63, 61, 59, 57, 55, 53, 51, 49, 47, 45, 43, 41, 39, 37, 35, 33,  //
                                         31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1);
    Floats low = load(x), high = load(x + kLanes);
    for (int part = 0; part < kParts; ++part) {
      parts[part] = _mm512_permutex2var_epi16((__m512i)low, odd, (__m512i)high);
      low -= (Floats)((Ints)low & ~0xffff);
      high -= (Floats)((Ints)high & ~0xffff);
    }
  }

  Floats join(__m512i first, __m512i second, __m512i third) const {
    return (Floats)first + (Floats)second + (Floats)third;
  }
};

// Three signed digits in base 256. An input is rounded to within 2^-22 of the token's largest one.
template <>
struct Parts<int8_t> {
  float step;  // the value of a last digit. NaN or infinity in x shows here, and so reaches every output.

  void fit(const float* x, int64_t inputs) {
    __m512i bits = (__m512i)(Floats{} + 1e-30f);  // as integers, magnitudes keep their order, and NaN is on top
    for (int64_t at = 0; at < inputs; at += kLanes) bits = _mm512_max_epi32(bits, (__m512i)_mm512_abs_ps(load(x + at)));
    const int32_t largest = _mm512_reduce_max_epi32(bits);
    // The least power of two at which the largest input's first digit is under 127.
    const float bound = read_as<float>(&largest) / (127 << 15);
    const int32_t exponent = read_as<int32_t>(&bound) & 0x7f800000;
    step = read_as<float>(&exponent);
  }

  void cut(const float* x, __m512i parts[kParts]) const {
    for (int quarter = 0; quarter < 4; ++quarter) {
      const __m512i steps = _mm512_cvtps_epi32(load(x + quarter * kLanes) * (1 / step));
      // Adding 128 to the two low digits makes them plain bytes, and flipping their top bits takes it off again.
      const __m512i digits = _mm512_add_epi32(steps, _mm512_set1_epi32(0x8080)) ^ _mm512_set1_epi32(0x8080);
      for (int part = 0; part < kParts; ++part) {
        const __m128i bytes = _mm512_cvtepi32_epi8(_mm512_srli_epi32(digits, 8 * part));
        parts[part] = _mm512_mask_broadcast_i32x4(parts[part], 15 << 4 * quarter, bytes);
      }
    }
  }

  Floats join(__m512i low, __m512i middle, __m512i high) const {
    return (_mm512_cvtepi32_ps(low) + 256 * _mm512_cvtepi32_ps(middle) + 65536 * _mm512_cvtepi32_ps(high)) * step;
  }
};

// The count of tiles that the columns of these tokens take.
constexpr int64_t tiles_across(int64_t tokens) { return (tokens * kParts + kSide - 1) / kSide; }

// x [tokens, inputs] as tiles [inputs / depth, across]. A tile's rows are words of inputs, and its columns are parts.
template <class Weight>
void split(const float* x, const Parts<Weight>* parts, int64_t tokens, int64_t inputs, Tile* tiles) {
  const int64_t across = tiles_across(tokens);
  for (int64_t at = 0; at < inputs; at += kDepth<Weight>, tiles += across) {
    tiles[across - 1] = {};
    for (int64_t token = 0; token < tokens; ++token) {
      __m512i own[kParts] = {};
      parts[token].cut(x + token * inputs + at, own);
      for (int64_t part = 0, column = token * kParts; part < kParts; ++part, ++column) {
        tiles[column / kSide].rows[column % kSide] = own[part];
      }
    }
    for (int64_t tile = 0; tile < across; ++tile) transpose(tiles[tile]);
  }
}

// A macro, since the numbers of the registers are pasted into the instruction.
#define ADD_PRODUCT(sums, weights, columns) \
  if constexpr (sizeof(Weight) == 1) {      \
    _tile_dpbssd(sums, weights, columns);   \
  } else {                                  \
    _tile_dpbf16ps(sums, weights, columns); \
  }

// 32 rows of weights, by `Count` of the tiles across from `first` on. Each gives two tiles of sums, a column to a row.
// Registers 0 to 3 hold the sums, 4 and 5 the weights, and 6 and 7 the columns.
template <int Count, class Weight>
void multiply(const Weight* weight, int64_t inputs, const Tile* tiles, int64_t first, int64_t across, Tile sums[][2]) {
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
  for (int64_t at = 0; at < inputs; at += kDepth<Weight>, tiles += across) {
    _tile_loadd(4, weight + at, stride);
    _tile_loadd(6, tiles + first, 64);
    ADD_PRODUCT(0, 4, 6);
    fetch();
    _tile_loadd(5, weight + kSide * inputs + at, stride);
    ADD_PRODUCT(1, 5, 6);
    if constexpr (Count == 2) {
      _tile_loadd(7, tiles + first + 1, 64);
      ADD_PRODUCT(2, 4, 7);
      ADD_PRODUCT(3, 5, 7);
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
template <class Weight>
void join(const Tile sums[][2], const Parts<Weight>* parts, int64_t tokens, uint32_t wanted, float* y,
          int64_t outputs) {
  for (int64_t token = 0; token < tokens; ++token) {
    for (int half = 0; half < 2; ++half) {
      const auto sums_of = [&](int64_t column) { return sums[column / kSide][half].rows[column % kSide]; };
      const int64_t column = token * kParts;
      const Floats total = parts[token].join(sums_of(column), sums_of(column + 1), sums_of(column + 2));
      _mm512_mask_storeu_ps(y + token * outputs + half * kSide, wanted >> half * kSide, total);
    }
  }
}

template <class Weight>
bool fits_tiles(const Matmul<Weight>& m) {
  constexpr int64_t kMostInputs = INT32_MAX / (128 * 128);  // before a sum of integers could overflow
  return m.inputs % kDepth<Weight> == 0 && m.inputs <= kMostInputs && m.outputs >= kRows;
}

template <class Weight>
void matmul(const Matmul<Weight>& m, int64_t first, int64_t last) {
  Tile* tiles = new Tile[m.inputs / kDepth<Weight> * tiles_across(least(m.tokens, kSweep))];
  _tile_loadconfig(&kEightTiles);
  for (int64_t token = 0; token < m.tokens; token += kSweep) {
    const int64_t tokens = least(kSweep, m.tokens - token), across = tiles_across(tokens);
    Parts<Weight> parts[kSweep];
    for (int64_t own = 0; own < tokens; ++own) parts[own].fit(m.x + (token + own) * m.inputs, m.inputs);
    split(m.x + token * m.inputs, parts, tokens, m.inputs, tiles);
    for (int64_t row = first; row < last; row += kRows) {
      const int64_t top = least(row, m.outputs - kRows);  // the last rows move up, to stay inside the matrix
      const Weight* weight = m.weight + top * m.inputs;
      Tile sums[tiles_across(kSweep)][2];
      for (int64_t tile = 0; tile < across; tile += 2) {
        (tile + 1 < across ? multiply<2, Weight> : multiply<1, Weight>)(weight, m.inputs, tiles, tile, across, sums);
      }
      const uint32_t wanted = (1ull << least(last - top, kRows)) - (1ull << (row - top));
      join(sums, parts, tokens, wanted, m.y + token * m.outputs + top, m.outputs);
    }
  }
  _tile_release();
  delete[] tiles;
}

}  // namespace

void amx_matmul(const Matmul<Bfloat16>& m, int64_t first, int64_t last) {
  (fits_tiles(m) ? matmul<Bfloat16> : avx512.matmul_bfloat16)(m, first, last);
}

void amx_matmul(const Matmul<int8_t>& m, int64_t first, int64_t last) {
  (fits_tiles(m) ? matmul<int8_t> : avx512.matmul_int8)(m, first, last);
}
