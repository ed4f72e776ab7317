// Pick an instruction set, and split a kernel's work among threads.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>
#include <vector>

#include "kernels.h"
#include "pool.h"

#ifdef WITH_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the tile registers once it has asked for them.
inline bool may_use_amx() {
  constexpr unsigned kTypes = 1 << 22 | 1 << 25;  // bfloat16 and int8
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTypes) == kTypes &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// The portable kernels, then AVX2's, AVX-512's and AMX's, as far as this CPU runs them.
inline std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable{&portable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&avx2);
  if (usable.size() == 2 && __builtin_cpu_supports("avx512bw")) usable.push_back(&avx512);
#endif
#ifdef WITH_AMX
  static const Kernels amx = [] {
    Kernels kernels = avx512;
    kernels.matmul_bfloat16 = amx_matmul;
    kernels.matmul_int8 = amx_matmul;
    return kernels;
  }();
  if (usable.size() == 3 && may_use_amx()) usable.push_back(&amx);
#endif
  return usable;
}

// Call job(first, last) on ranges that cover `count` items, which take `work` multiplications in all.
template <class Job>
void in_ranges(int64_t count, int64_t work, int threads, const Job& job) {
  constexpr int64_t kLeastWork = 16 << 10;  // for a thread; less is done sooner than it is handed over
  const int parts = std::max<int64_t>(std::min<int64_t>({work / kLeastWork, count, threads}), 1);
  Pool::run(parts, [&](int part) { job(count * part / parts, count * (part + 1) / parts); });
}

// The padding at the end of a pass is all zeros, and takes no arithmetic. This writes its results.
template <class Weight>
Matmul<Weight> without_padding(Matmul<Weight> m) {
  const auto is_zero = [&](const float* x) {
    int any = 0;
    for (int64_t at = 0; at < m.inputs; ++at) any |= x[at] != 0;  // without an early end, so that it is vectorised
    return !any;
  };
  while (m.tokens && is_zero(m.x + (m.tokens - 1) * m.inputs)) std::fill_n(m.y + --m.tokens * m.outputs, m.outputs, 0);
  return m;
}

template <class Weight>
void matmul(const Kernels& kernels, int threads, const Matmul<Weight>& padded) {
  const Matmul<Weight> m = without_padding(padded);
  in_ranges(m.outputs, m.tokens * m.inputs * m.outputs, threads, [&](int64_t first, int64_t last) {
    if constexpr (std::is_same_v<Weight, float>) kernels.matmul_float32(m, first, last);
    if constexpr (std::is_same_v<Weight, Bfloat16>) kernels.matmul_bfloat16(m, first, last);
    if constexpr (std::is_same_v<Weight, int8_t>) kernels.matmul_int8(m, first, last);
  });
}

template <>
inline void matmul(const Kernels& kernels, int threads, const Matmul<Int4>& padded) {
  constexpr int kRoundingWork = 16;  // of an input, in multiplications
  Int4Matmul m{without_padding(padded), padded.rounds_inputs ? 1 : 3, nullptr};
  const std::unique_ptr<RoundedGroup[]> rounded(new RoundedGroup[m.tokens * m.digits * m.inputs / kInt4Group]);
  m.rounded = rounded.get();
  in_ranges(m.tokens, kRoundingWork * m.tokens * m.inputs, threads,
            [&](int64_t first, int64_t last) { kernels.round_inputs(m, first, last); });
  in_ranges(m.outputs / kInt4Rows, m.tokens * m.inputs * m.outputs, threads,
            [&](int64_t first, int64_t last) { kernels.matmul_int4(m, first * kInt4Rows, last * kInt4Rows); });
}

inline void round_int4(const Kernels& kernels, int threads, const Int4Rounding& r) {
  in_ranges(r.outputs / kInt4Rows, r.outputs * r.inputs, threads,
            [&](int64_t first, int64_t last) { kernels.round_int4(r, first * kInt4Rows, last * kInt4Rows); });
}

// Each thread takes a rectangle of the result, and copies its own operands. So the rectangles are as square as can be.
inline void gemm(const Kernels& kernels, int threads, const Gemm& all) {
  int down = 1;
  const auto perimeter = [&](int parts) { return all.rows / parts + all.columns / (threads / parts); };
  for (int parts = 2; parts <= threads; ++parts) {
    if (threads % parts == 0 && perimeter(parts) < perimeter(down)) down = parts;
  }
  const int across = threads / down;
  const auto edge = [](int64_t size, int64_t part, int parts) {
    return std::min(size, (size * part / parts + 2 * kMaxLanes - 1) / (2 * kMaxLanes) * 2 * kMaxLanes);
  };
  in_ranges(threads, all.rows * all.columns * all.depth, threads, [&](int64_t part, int64_t last) {
    for (; part < last; ++part) {
      const int64_t row = edge(all.rows, part / across, down), column = edge(all.columns, part % across, across);
      Gemm own = all;
      own.rows = edge(all.rows, part / across + 1, down) - row;
      own.columns = edge(all.columns, part % across + 1, across) - column;
      if (!own.rows || !own.columns) continue;
      own.left.values += row * all.left.row_step;
      own.right.values += column * all.right.row_step;
      own.result += row * all.result_step + column;
      kernels.gemm(own);
    }
  });
}

// `all` is the first head of the first row. The others follow it in each array. A row's heads share its table and mask.
inline void attend(const Kernels& kernels, int threads, const Attention& all, int64_t rows) {
  const int64_t tiles = (all.queries + kQueryTile - 1) / kQueryTile, count = rows * all.heads * tiles;
  const int64_t work = count * kQueryTile * all.capacity * (all.key_size + all.value_size);
  in_ranges(count, work, threads, [&](int64_t first, int64_t last) {
    const std::unique_ptr<float[]> scratch(new float[kQueryTile * (all.capacity + kMaxLanes)]);
    for (int64_t tile = first; tile < last; ++tile) {
      const int64_t index = tile / tiles, row = index / all.heads, head = index % all.heads;
      Attention one = all;
      one.query += index * all.queries * all.key_size;
      one.key += head * all.key_size * all.page_size;
      one.value += head * all.page_size * all.value_size;
      one.table += row * (all.capacity / all.page_size);
      one.sinks += head * (all.queries / all.slots);
      one.visible += row * all.slots * all.capacity;
      one.mixed += index * all.queries * all.value_size;
      kernels.attend(one, tile % tiles * kQueryTile, scratch.get());
    }
  });
}

// `first` is the first query head of the first row. `groups` query heads share a key-value head.
struct Rows {
  RowAttention first;
  int64_t rows, heads, groups;

  // Call job(attention, index) for each query head of each row.
  template <class Job>
  void for_each_head(int threads, const Job& job) const {
    const int64_t count = rows * heads * groups, tiles = (first.queries + kMaskBits - 1) / kMaskBits;
    in_ranges(count, count * first.queries * first.keys * first.key_size, threads, [&](int64_t index, int64_t last) {
      for (; index < last; ++index) {
        RowAttention one = first;
        one.query += index * one.queries * one.key_size;
        one.key += index / groups * one.keys * one.key_size;
        one.value += index / groups * one.keys * one.value_size;
        one.sink += index % (heads * groups);
        one.mask += index / groups / heads * tiles * one.keys;
        job(one, index);
      }
    });
  }
};

inline void attend_rows(const Kernels& kernels, int threads, const Rows& rows, float* mixed) {
  rows.for_each_head(threads, [&](const RowAttention& a, int64_t index) {
    kernels.attend_row(a, mixed + index * a.queries * a.value_size);
  });
}

// Each query head has gradients of its own by the keys and values, so no two threads write to one place.
inline void attention_gradients(const Kernels& kernels, int threads, const Rows& rows, const AttentionGradients& all) {
  rows.for_each_head(threads, [&](const RowAttention& a, int64_t index) {
    const int64_t query = index * a.queries, key = index * a.keys;
    kernels.attention_gradients(a, {all.by_mixed + query * a.value_size, all.by_query + query * a.key_size,
                                    all.by_key + key * a.key_size, all.by_value + key * a.value_size,
                                    all.by_sink + index});
  });
}
