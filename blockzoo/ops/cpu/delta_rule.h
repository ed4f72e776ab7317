// The delta rule of a decoding pass, one step after another. ops/delta_rule.py has the formula and the names.
//
// Every state is reached by the same steps in the same order, wherever the stored one stands. So an output does not
// depend on how tokens fall into passes.
#pragma once

#include <math.h>

#include "vectors.h"

namespace {

constexpr int kColumnTile = 4;  // vectors of a state's row that stay in registers

// to [key_size, value_size] = `from` after these steps, maybe in place. Inlined copies might round differently.
__attribute__((noinline)) void advance(const DeltaRule& r, const float* from, const Step* steps, int64_t count,
                                       float* to) {
  for (int64_t i = 0; i < r.key_size; ++i, from += r.value_size, to += r.value_size) {
    int64_t column = 0;
    for (; column + kColumnTile * kLanes <= r.value_size; column += kColumnTile * kLanes) {
      Floats state[kColumnTile];
      UNROLLED for (int c = 0; c < kColumnTile; ++c) state[c] = load(from + column + c * kLanes);
      for (const Step* step = steps; step < steps + count; ++step) {
        UNROLLED for (int c = 0; c < kColumnTile; ++c) {
          state[c] = state[c] * step->fade + in_register(step->key[i] * load(step->update + column + c * kLanes));
        }
      }
      UNROLLED for (int c = 0; c < kColumnTile; ++c) store(to + column + c * kLanes, state[c]);
    }
    for (; column < r.value_size; ++column) {
      float state = from[column];
      for (const Step* step = steps; step < steps + count; ++step) {
        state = state * step->fade + step->key[i] * step->update[column];
      }
      to[column] = state;
    }
  }
}

// result [value_size] = the transposed state times `vector`.
void recall(const DeltaRule& r, const float* state, const float* vector, float* result) {
  int64_t column = 0;
  for (; column + kColumnTile * kLanes <= r.value_size; column += kColumnTile * kLanes) {
    Floats sums[kColumnTile] = {};
    for (int64_t i = 0; i < r.key_size; ++i) {
      const float* row = state + i * r.value_size + column;
      UNROLLED for (int c = 0; c < kColumnTile; ++c) sums[c] += vector[i] * load(row + c * kLanes);
    }
    UNROLLED for (int c = 0; c < kColumnTile; ++c) store(result + column + c * kLanes, sums[c]);
  }
  for (; column < r.value_size; ++column) {
    result[column] = 0;
    for (int64_t i = 0; i < r.key_size; ++i) result[column] += vector[i] * state[i * r.value_size + column];
  }
}

// One value head. It reads the tail's keys, so the caller writes those afterwards.
void run_head(const DeltaRule& r, int64_t group, float* scratch, Step* steps) {
  const int64_t size = r.key_size * r.value_size, heads = r.key_heads * r.groups;
  float *stored = r.state + group * size, *committed = scratch, *state = scratch + size;
  const auto entry = [&](int64_t position) { return group * r.entries + position % r.entries; };
  const auto update_of = [&](int64_t slot) { return r.tail_update + entry(r.length + slot) * r.value_size; };
  const auto step_of = [&](int64_t slot) {
    return Step{r.key + slot * r.key_heads * r.key_size, update_of(slot), expf(r.decay[slot * heads + group])};
  };

  for (int64_t position = r.folded; position < r.length; ++position) {
    steps[position - r.folded] = {r.tail_key + position % r.entries * r.key_size,
                                  r.tail_update + entry(position) * r.value_size, expf(r.tail_decay[entry(position)])};
  }
  if (r.folded == 0) memset(stored, 0, size * sizeof(float));
  if (r.folded < r.fold_to) advance(r, stored, steps, r.fold_to - r.folded, stored);
  advance(r, stored, steps + (r.fold_to - r.folded), r.length - r.fold_to, committed);

  for (int64_t slot = 0; slot < r.slots; ++slot) {
    const bool* is_ancestor = r.ancestors + slot * r.slots;
    const float* of_parent = state;
    if (slot == 0 || !is_ancestor[slot - 1]) {  // a branch starts here
      int64_t count = 0;
      for (int64_t other = 0; other < slot; ++other) {
        if (is_ancestor[other]) steps[count++] = step_of(other);
      }
      if (count) advance(r, committed, steps, count, state);
      of_parent = count ? state : committed;
    }
    const int64_t at = slot * heads + group;
    const Step step = step_of(slot);
    const float* value = r.value + at * r.value_size;
    float* update = update_of(slot);
    if (r.rate) recall(r, of_parent, step.key, update);
    for (int64_t c = 0; c < r.value_size; ++c) {
      update[c] = r.rate ? r.rate[at] * (value[c] - step.fade * update[c]) : value[c];
    }
    r.tail_decay[entry(r.length + slot)] = r.decay[at];
    advance(r, of_parent, &step, 1, state);
    recall(r, state, r.query + slot * r.key_heads * r.key_size, r.output + at * r.value_size);
  }
}

void delta_rule(const DeltaRule& r, float* scratch, Step* steps) {
  for (int64_t group = 0; group < r.groups; ++group) run_head(r, group, scratch, steps);
  for (int64_t slot = 0; slot < r.slots; ++slot) {
    float* entry = r.tail_key + (r.length + slot) % r.entries * r.key_size;
    memcpy(entry, r.key + slot * r.key_heads * r.key_size, r.key_size * sizeof(float));
  }
}

}  // namespace
