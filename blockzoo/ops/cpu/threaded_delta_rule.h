// Split the delta rule among threads. Each takes some key heads of some rows.
#pragma once

#include <cmath>
#include <memory>

#include "threaded.h"

// `first` is the first head of the first row.
struct StepRows {
  Steps first;
  int64_t rows;

  int64_t state_size() const { return first.key_size * first.value_size; }

  // Call job(steps, row, head, offset, scratch) for each key head of each row. `offset` counts the key heads before its
  // first slot's, and `scratch` holds `floats`.
  template <class Job>
  void for_each_head(int threads, int64_t floats, const Job& job) const {
    const int64_t count = rows * first.key_heads;
    in_ranges(count, count * first.groups * first.slots * state_size(), threads, [&](int64_t index, int64_t last) {
      const std::unique_ptr<float[]> memory(new float[floats + kMaxLanes]);
      float* aligned = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) / sizeof(float) % kMaxLanes;
      for (; index < last; ++index) {
        const int64_t head = index / rows, row = index % rows;  // so rows that only pad a batch idle no thread
        const int64_t offset = row * first.slots * first.key_heads + head;
        Steps one = first;
        one.query += offset * one.key_size;
        one.key += offset * one.key_size;
        one.value += offset * one.groups * one.value_size;
        one.decay += offset * one.groups;
        if (one.rate) one.rate += offset * one.groups;
        job(one, row, head, offset, aligned);
      }
    });
  }
};

// The fields of `Span`, each [rows].
struct Spans {
  const int32_t *row, *folded, *fold_to, *length;
  int64_t stored_rows;
};

// `all` is the first head of the first stored row. A row of the pass that has no memory gets zeros.
inline void continue_rule(const Kernels& kernels, int threads, const StepRows& steps, const Memory& all,
                          const Spans& spans, float* outputs) {
  const int64_t values = steps.first.groups * steps.first.value_size;
  std::fill_n(outputs, steps.rows * steps.first.slots * steps.first.key_heads * values, 0.0f);
  const auto job = [&](const Steps& s, int64_t row, int64_t head, int64_t offset, float* scratch) {
    if (spans.row[row] >= spans.stored_rows) return;
    const int64_t stored = spans.row[row] * s.key_heads + head;
    const Memory one{all.state + stored * s.groups * steps.state_size(), all.key + stored * all.entries * s.key_size,
                     all.update + stored * all.entries * values, all.decay + stored * all.entries * s.groups,
                     all.ancestors + row * s.slots * s.slots, all.entries,
                     spans.folded[row], spans.fold_to[row], spans.length[row]};
    kernels.continue_rule(s, one, outputs + offset * values, scratch, std::vector<Change>(all.entries).data());
  };
  steps.for_each_head(threads, 2 * steps.state_size(), job);
}

// `moves` is [rows, slots].
inline void rule_on_rows(const Kernels& kernels, int threads, const StepRows& steps, const Move* moves,
                         float* outputs) {
  const auto job = [&](const Steps& s, int64_t row, int64_t, int64_t offset, float* scratch) {
    kernels.rule_on_row(s, moves + row * s.slots, outputs + offset * s.groups * s.value_size, scratch);
  };
  steps.for_each_head(threads, 3 * steps.state_size() + steps.first.value_size, job);
}

inline void rule_gradients(const Kernels& kernels, int threads, const StepRows& steps, const Move* moves,
                           const StepGradients& all) {
  const int64_t slots = steps.first.slots, chunk = std::clamp<int64_t>(std::sqrt(slots), 1, kLongestChunk);
  const int64_t states = 3 + chunk + 2 * ((slots + chunk - 1) / chunk);
  const auto job = [&](const Steps& s, int64_t row, int64_t, int64_t offset, float* scratch) {
    const int64_t key = offset * s.key_size, gate = offset * s.groups, value = gate * s.value_size;
    const StepGradients one{all.output + value, all.query + key,  all.key + key,
                            all.value + value,  all.decay + gate, all.rate + gate};
    kernels.rule_gradients(s, moves + row * slots, one, chunk, scratch);
  };
  steps.for_each_head(threads, states * steps.state_size() + slots * steps.first.value_size, job);
}
