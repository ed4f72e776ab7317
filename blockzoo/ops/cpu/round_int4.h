// Rounds a matrix to 4 bits as `_rounded` in int4.py does, which explains the method. A lane of a vector holds one row.
#pragma once

#include "gemm.h"
#include "integers.h"

namespace {

constexpr float kFirstSteps = 15.6f;
constexpr int kFits = 2;

// The nearest whole number from 0 to `largest`, and 0 for NaN.
Floats nearest_up_to(float largest, Floats x) {
  const Floats clipped = -larger(-larger(x, Floats{}), Floats{} - largest);
  return (clipped + kRoundingShift) - kRoundingShift;
}

struct GroupFit {
  Floats step, mean, mean_value;
};

GroupFit fit_group(const Floats* entries) {
  Floats below = {}, above = {}, mean = {};
  for (int e = 0; e < kInt4Group; ++e) {
    below = larger(-entries[e], below);
    above = larger(entries[e], above);
    mean += entries[e] / kInt4Group;
  }
  Floats step = larger((above + below) / kFirstSteps, Floats{} + 1e-30f);
  Floats mean_value = 7.5f + (mean - (above - below) / 2) / step;
  for (int fit = 0; fit < kFits; ++fit) {
    const Floats factor = 1 / step;
    Floats sum = {}, squares = {}, products = {};
    for (int e = 0; e < kInt4Group; ++e) {
      const Floats value = nearest_up_to(15, (entries[e] - mean) * factor + mean_value);
      sum += value;
      squares += value * value;
      products += value * (entries[e] - mean);
    }
    mean_value = sum / kInt4Group;
    const Floats variance = squares / kInt4Group - mean_value * mean_value;
    step = variance > 0 ? products / kInt4Group / variance : step;
  }
  return {step, mean, mean_value};
}

// `values` and `scales` point to the first of these rows in the group's block.
void store_group(const Floats* entries, const GroupFit& fit, Floats row_scales, uint8_t* values, uint8_t* scales) {
  const Floats steps = larger(nearest_up_to(255, fit.step / row_scales), Floats{} + 1);
  const Floats factor = 1 / (steps * row_scales), zeros = nearest_up_to(255, 16 * (fit.mean_value - fit.mean * factor));
  for (int lane = 0; lane < kLanes; ++lane) {
    scales[lane] = steps[lane];
    scales[kInt4Rows + lane] = zeros[lane];
  }
  Ints words[4] = {};
  UNROLLED for (int half = 0; half < 2; ++half) {
    UNROLLED for (int e = 0; e < kInt4Group / 2; ++e) {
      const Floats value = nearest_up_to(15, entries[16 * half + e] * factor + zeros / 16);
      words[e / 4] |= __builtin_convertvector(value, Ints) << (8 * (e % 4) + 4 * half);
    }
  }
  for (int word = 0; word < 4; ++word) memcpy(values + 4 * word * kInt4Rows, words + word, sizeof(Ints));
}

void round_int4(const Int4Rounding& r, int64_t first, int64_t last) {
  const int64_t groups = r.inputs / kInt4Group;
  const Buffer<Floats> entries(r.inputs);
  const Buffer<GroupFit> fits(groups);
  for (int64_t row = first; row < last; row += kLanes) {
    pack<kLanes>({r.matrix, r.inputs, 1}, row, kLanes, 0, r.inputs, reinterpret_cast<float*>(&entries[0]));
    Floats row_scales = {};
    for (int64_t group = 0; group < groups; ++group) {
      fits[group] = fit_group(entries + group * kInt4Group);
      row_scales = larger(fits[group].step / 255, row_scales);
    }
    store(r.row_scales + row, row_scales);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t block = row / kInt4Rows * groups + group, at = row % kInt4Rows;
      store_group(entries + group * kInt4Group, fits[group], row_scales, r.values + block * kInt4BlockBytes + 4 * at,
                  r.groups + block * 2 * kInt4Rows + at);
    }
  }
}

}  // namespace
