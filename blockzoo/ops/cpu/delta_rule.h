// The delta rule, one step after another. ops/delta_rule.py has the formula and the names.
//
// Every state is reached by the same steps in the same order, wherever a stored one stands. So in decoding, an output
// does not depend on how tokens fall into passes.
#pragma once

#include <math.h>

#include "vectors.h"

namespace {

constexpr int kColumnTile = 4;  // vectors of a state's row that stay in registers

// Where a slot's query or key starts, and the index of its decay and rate for one value head.
int64_t key_at(const Steps& s, int64_t slot) { return slot * s.key_heads * s.key_size; }
int64_t gate_at(const Steps& s, int64_t slot, int64_t group) { return slot * s.key_heads * s.groups + group; }

Change change_of(const Steps& s, int64_t slot, int64_t group, const float* update) {
  return {s.key + key_at(s, slot), update, expf(s.decay[gate_at(s, slot, group)])};
}

// to [key_size, value_size] = `from` after these changes, maybe in place. Inlined copies might round differently.
__attribute__((noinline)) void advance(const Steps& s, const float* from, const Change* changes, int64_t count,
                                       float* to) {
  const int64_t size = s.value_size;
  for (int64_t i = 0; i < s.key_size; ++i, from += size, to += size) {
    int64_t column = 0;
    for (; column + kColumnTile * kLanes <= size; column += kColumnTile * kLanes) {
      Floats state[kColumnTile];
      UNROLLED for (int c = 0; c < kColumnTile; ++c) state[c] = load(from + column + c * kLanes);
      for (const Change* x = changes; x < changes + count; ++x) {
        UNROLLED for (int c = 0; c < kColumnTile; ++c) {
          state[c] = state[c] * x->fade + in_register(x->key[i] * load(x->update + column + c * kLanes));
        }
      }
      UNROLLED for (int c = 0; c < kColumnTile; ++c) store(to + column + c * kLanes, state[c]);
    }
    for (; column < size; ++column) {
      float state = from[column];
      for (const Change* x = changes; x < changes + count; ++x) state = state * x->fade + x->key[i] * x->update[column];
      to[column] = state;
    }
  }
}

// result [value_size] = the transposed state times `vector`.
void recall(const Steps& s, const float* state, const float* vector, float* result) {
  int64_t column = 0;
  for (; column + kColumnTile * kLanes <= s.value_size; column += kColumnTile * kLanes) {
    Floats sums[kColumnTile] = {};
    for (int64_t i = 0; i < s.key_size; ++i) {
      const float* row = state + i * s.value_size + column;
      UNROLLED for (int c = 0; c < kColumnTile; ++c) sums[c] += vector[i] * load(row + c * kLanes);
    }
    UNROLLED for (int c = 0; c < kColumnTile; ++c) store(result + column + c * kLanes, sums[c]);
  }
  for (; column < s.value_size; ++column) {
    result[column] = 0;
    for (int64_t i = 0; i < s.key_size; ++i) result[column] += vector[i] * state[i * s.value_size + column];
  }
}

// One slot's step, from its parent's state. This writes its update, its state, and its part of `outputs` if given.
void take_step(const Steps& s, int64_t slot, int64_t group, const float* from, float* update, float* to,
               float* outputs) {
  const int64_t gate = gate_at(s, slot, group);
  const Change change = change_of(s, slot, group, update);
  const float* value = s.value + gate * s.value_size;
  if (s.rate) recall(s, from, change.key, update);
  for (int64_t c = 0; c < s.value_size; ++c) {
    update[c] = s.rate ? s.rate[gate] * (value[c] - change.fade * update[c]) : value[c];
  }
  advance(s, from, &change, 1, to);
  if (outputs) recall(s, to, s.query + key_at(s, slot), outputs + gate * s.value_size);
}

// One value head of a decoding pass. It reads the tail's keys, so the caller writes those afterwards.
void continue_head(const Steps& s, const Memory& m, int64_t group, float* outputs, float* scratch, Change* changes) {
  const int64_t size = s.key_size * s.value_size;
  float *stored = m.state + group * size, *committed = scratch, *state = scratch + size;
  const auto decay_at = [&](int64_t position) { return m.decay + group * m.entries + position % m.entries; };
  const auto update_at = [&](int64_t position) { return m.update + (decay_at(position) - m.decay) * s.value_size; };

  for (int64_t at = m.folded; at < m.length; ++at) {
    changes[at - m.folded] = {m.key + at % m.entries * s.key_size, update_at(at), expf(*decay_at(at))};
  }
  if (m.folded == 0) memset(stored, 0, size * sizeof(float));
  if (m.folded < m.fold_to) advance(s, stored, changes, m.fold_to - m.folded, stored);
  advance(s, stored, changes + (m.fold_to - m.folded), m.length - m.fold_to, committed);

  for (int64_t slot = 0; slot < s.slots; ++slot) {
    const bool* is_ancestor = m.ancestors + slot * s.slots;
    const float* of_parent = state;
    if (slot == 0 || !is_ancestor[slot - 1]) {  // a branch starts here
      int64_t count = 0;
      for (int64_t other = 0; other < slot; ++other) {
        if (is_ancestor[other]) changes[count++] = change_of(s, other, group, update_at(m.length + other));
      }
      if (count) advance(s, committed, changes, count, state);
      of_parent = count ? state : committed;
    }
    take_step(s, slot, group, of_parent, update_at(m.length + slot), state, outputs);
    *decay_at(m.length + slot) = s.decay[gate_at(s, slot, group)];
  }
}

void continue_rule(const Steps& s, const Memory& m, float* outputs, float* scratch, Change* changes) {
  for (int64_t group = 0; group < s.groups; ++group) continue_head(s, m, group, outputs, scratch, changes);
  for (int64_t slot = 0; slot < s.slots; ++slot) {
    memcpy(m.key + (m.length + slot) % m.entries * s.key_size, s.key + key_at(s, slot), s.key_size * sizeof(float));
  }
}

void rule_on_row(const Steps& s, const Move* moves, float* outputs, float* scratch) {
  const int64_t size = s.key_size * s.value_size;
  memset(scratch + kNoState * size, 0, size * sizeof(float));
  for (int64_t group = 0; group < s.groups; ++group) {
    for (const Move* x = moves; x < moves + s.slots; ++x) {
      take_step(s, x->slot, group, scratch + x->source * size, scratch + 3 * size, scratch + x->target * size, outputs);
    }
  }
}

// Turns the gradient by a slot's state into that by its parent's state `before`, and notes those by its inputs.
void take_step_back(const Steps& s, const StepGradients& by, int64_t slot, int64_t group, const float* before,
                    const float* update, float* by_state) {
  const int64_t gate = gate_at(s, slot, group), size = s.value_size;
  const float *query = s.query + key_at(s, slot), *key = s.key + key_at(s, slot), *by_output = by.output + gate * size;
  const float fade = expf(s.decay[gate]), rate = s.rate ? s.rate[gate] : 0;
  const auto dot = [](const float* a, const float* b, int64_t count) {
    Floats sums = {};
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) sums += load(a + at) * load(b + at);
    return sum(sums + load(a + at, count - at) * load(b + at, count - at));
  };

  float* by_update = by.value + gate * size;
  recall(s, by_state, key, by_update);
  const float overlap = dot(query, key, s.key_size), through_update = dot(update, by_output, size);
  for (int64_t c = 0; c < size; ++c) by_update[c] += overlap * by_output[c];

  Floats by_fade = {};
  float by_recalled = 0;
  for (int64_t i = 0; i < s.key_size; ++i, before += size, by_state += size) {
    const float q = query[i], erased = rate * key[i];
    Floats read = {}, written = {}, recalled = {};
    const auto add = [&](int64_t c, auto... count) __attribute__((always_inline)) {
      const Floats state = load(before + c, count...), of_output = load(by_output + c, count...);
      const Floats of_update = load(by_update + c, count...), of_state = load(by_state + c, count...) + q * of_output;
      const Floats of_faded = of_state - erased * of_update;
      read += state * of_output;
      written += of_state * load(update + c, count...);
      recalled += state * of_update;
      by_fade += state * of_faded;
      store(by_state + c, fade * of_faded, count...);
    };
    int64_t c = 0;
    for (; c + kLanes <= size; c += kLanes) add(c);
    if (c < size) add(c, size - c);
    const float of_recalled = fade * sum(recalled);
    by.query[key_at(s, slot) + i] += fade * sum(read) + key[i] * through_update;
    by.key[key_at(s, slot) + i] += sum(written) - rate * of_recalled;
    by_recalled += key[i] * of_recalled;
  }
  by.decay[gate] = fade * sum(by_fade);
  by.rate[gate] = dot(by_update, s.value + gate * size, size) - by_recalled;
  for (int64_t c = 0; s.rate && c < size; ++c) by_update[c] *= rate;
}

// A first sweep keeps the two states at each chunk's start. The way back then computes one chunk's states at a time.
void head_gradients(const Steps& s, const Move* moves, const StepGradients& by, int64_t group, int64_t chunk,
                    float* scratch) {
  const int64_t size = s.key_size * s.value_size, chunks = (s.slots + chunk - 1) / chunk;
  float *states = scratch, *in_chunk = states + 3 * size, *kept = in_chunk + chunk * size;
  float* updates = kept + 2 * chunks * size;
  memset(states, 0, 3 * size * sizeof(float));
  for (int64_t at = 0; at < s.slots; ++at) {
    const Move& x = moves[at];
    if (at % chunk == 0) memcpy(kept + at / chunk * 2 * size, states, 2 * size * sizeof(float));
    float* update = updates + at * s.value_size;
    take_step(s, x.slot, group, states + x.source * size, update, states + x.target * size, nullptr);
  }

  float* by_states = states;
  memset(by_states, 0, 2 * size * sizeof(float));
  for (int64_t first = (chunks - 1) * chunk; first >= 0; first -= chunk) {
    const int64_t count = least(chunk, s.slots - first);
    const float* latest[] = {kept + first / chunk * 2 * size, kept + (first / chunk * 2 + 1) * size, states + 2 * size};
    const float* before[kLongestChunk];
    for (int64_t i = 0; i < count; ++i) {
      const Move& x = moves[first + i];
      const Change change = change_of(s, x.slot, group, updates + (first + i) * s.value_size);
      before[i] = latest[x.source];
      advance(s, before[i], &change, 1, in_chunk + i * size);
      latest[x.target] = in_chunk + i * size;
    }
    for (int64_t i = count - 1; i >= 0; --i) {
      const Move& x = moves[first + i];
      float* own = by_states + x.target * size;
      take_step_back(s, by, x.slot, group, before[i], updates + (first + i) * s.value_size, own);
      if (x.source == x.target) continue;
      for (int64_t at = 0; x.source != kNoState && at < size; ++at) by_states[x.source * size + at] += own[at];
      memset(own, 0, size * sizeof(float));
    }
  }
}

void rule_gradients(const Steps& s, const Move* moves, const StepGradients& by, int64_t chunk, float* scratch) {
  for (int64_t slot = 0; slot < s.slots; ++slot) {
    memset(by.query + key_at(s, slot), 0, s.key_size * sizeof(float));
    memset(by.key + key_at(s, slot), 0, s.key_size * sizeof(float));
  }
  for (int64_t group = 0; group < s.groups; ++group) head_gradients(s, moves, by, group, chunk, scratch);
}

}  // namespace
