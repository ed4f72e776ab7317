// Runs the kernels without XLA, so that the sanitizers can watch: odd shapes, concurrent callers, idling and fork.

#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <memory>
#include <numeric>

#include "threaded_delta_rule.h"

void require(bool holds, const char* what) {
  if (!holds) fprintf(stderr, "failed: %s\n", what), _exit(1);
}

// Arrays have their exact size, so a read or write past an end is caught, unless it is an AMX tile's.
template <class Weight>
void check_matmul(const Kernels& kernels, Weight two, int64_t tokens, int64_t inputs, int64_t outputs) {
  std::vector<float> x(tokens * inputs, 3), y(tokens * outputs);
  std::vector<Weight> weight(outputs * inputs, two);
  matmul(kernels, 3, Matmul<Weight>{x.data(), weight.data(), y.data(), tokens, inputs, outputs, tokens % 9 != 0});
  for (float sum : y) require(sum == 6 * inputs, "matmul");
}

// The weight's groups hold each of its 16 values twice, so they are rounded without loss.
void check_round_int4(const Kernels& kernels, int64_t groups, int64_t blocks) {
  const int64_t inputs = groups * kInt4Group, outputs = blocks * kInt4Rows;
  std::vector<float> matrix(outputs * inputs), row_scales(outputs);
  for (size_t at = 0; at < matrix.size(); ++at) matrix[at] = at % 16 - 7.5f;
  std::vector<uint8_t> values(matrix.size() / 2), steps_and_zeros(2 * outputs * groups);
  round_int4(kernels, 3, {matrix.data(), values.data(), steps_and_zeros.data(), row_scales.data(), outputs, inputs});
  for (size_t at = 0; at < values.size(); ++at) require(values[at] == 0x11 * (at / 64 % 4 * 4 + at % 4), "rounding");
  for (float scale : row_scales) require(std::abs(255 * scale - 1) < 1e-4, "the row scales");
}

// Every value is 3, with a step of 16 and a zero point of 1.
void check_int4(const Kernels& kernels, int64_t tokens, int64_t groups, int64_t blocks) {
  const int64_t inputs = groups * kInt4Group, outputs = blocks * kInt4Rows;
  std::vector<float> x(tokens * inputs, 3), y(tokens * outputs), row_scales(outputs, 0.0625), column_scales(inputs, 1);
  std::vector<uint8_t> values(outputs * inputs / 2, 0x33), steps_and_zeros(2 * outputs * groups, 16);
  const Int4 weight{values.data(), steps_and_zeros.data(), row_scales.data(), column_scales.data()};
  for (bool rounds_inputs : {false, true}) {
    matmul(kernels, 3, Matmul<Int4>{x.data(), &weight, y.data(), tokens, inputs, outputs, rounds_inputs});
    for (float sum : y) require(std::abs(sum - 6 * inputs) < 1e-3, "int4");
  }
}

void check_gemm(const Kernels& kernels, int64_t rows, int64_t columns, int64_t depth) {
  std::vector<float> left(rows * depth, 3), right(columns * depth, 2), result(rows * columns);
  const Strided by_rows[] = {{left.data(), depth, 1}, {right.data(), depth, 1}};
  const Strided by_terms[] = {{left.data(), 1, rows}, {right.data(), 1, columns}};
  for (const Strided* operands : {by_rows, by_terms}) {
    gemm(kernels, 4, {operands[0], operands[1], result.data(), rows, columns, depth, columns});
    for (float sum : result) require(sum == 6 * depth, "gemm");
  }
}

void check_attention(const Kernels& kernels, int64_t slots, int64_t length, int64_t size) {
  const int64_t rows = 2, heads = 2, queries = 3 * slots, page_size = 16;
  const int64_t capacity = (length + page_size - 1) / page_size * page_size;
  std::vector<float> query(rows * heads * queries * size, 1), mixed(query.size());
  std::vector<float> states(rows * heads * capacity * size, 2);
  auto visible = std::make_unique<bool[]>(rows * slots * capacity);
  for (int64_t slot = 0; slot < rows * slots; ++slot) {
    std::fill_n(&visible[slot * capacity], std::max<int64_t>(length / (slot + 1), 1), true);
  }
  const std::vector<float> sinks(heads * 3, -INFINITY);
  std::vector<int32_t> table(rows * capacity / page_size);
  std::iota(table.rbegin(), table.rend(), 0);
  const Attention all{query.data(), states.data(), states.data(), table.data(), sinks.data(), visible.get(),
                      mixed.data(), queries, slots, heads, capacity, size, size, page_size};
  attend(kernels, 3, all, rows);
  for (float mean : mixed) require(std::abs(mean - 2) < 1e-4, "attention");
}

// All queries see every other key. The values are equal, so the scores have no gradient.
void check_row_attention(const Kernels& kernels, int64_t queries, int64_t keys, int64_t size) {
  const int64_t rows = 2, groups = 3, tiles = (queries + kMaskBits - 1) / kMaskBits;
  std::vector<float> ones(rows * groups * queries * size, 1), mixed(ones.size()), by_query(ones.size());
  std::vector<float> states(rows * keys * size, 2), by_key(groups * states.size()), by_value(by_key.size());
  std::vector<uint32_t> mask(rows * tiles * keys);
  for (size_t at = 0; at < mask.size(); ++at) mask[at] = at % keys % 2 ? 0 : ~0u;
  std::vector<float> sinks(groups, -INFINITY), by_sinks(rows * groups);
  const RowAttention first{ones.data(), states.data(), states.data(), sinks.data(), mask.data(), queries, keys, size, size};
  const Rows all{first, rows, 1, groups};
  attend_rows(kernels, 3, all, mixed.data());
  attention_gradients(kernels, 3, all, {ones.data(), by_query.data(), by_key.data(), by_value.data(), by_sinks.data()});
  for (float mean : mixed) require(std::abs(mean - 2) < 1e-4, "row attention");
  for (float gradient : by_query) require(std::abs(gradient) < 1e-3, "the gradient by the queries");
  require(std::abs(by_value[0] * ((keys + 1) / 2) - queries) < 1e-3, "the gradient by the values");
}

// Mamba-2 without decay, on ones: the state counts a slot's ancestors. Odd slots branch off the committed tokens.
void check_delta_rule(const Kernels& kernels, int64_t slots, int64_t size) {
  const int64_t rows = 2, key_heads = 2, groups = 3, heads = key_heads * groups, page = 4, entries = page + slots;
  std::vector<float> keys(rows * slots * key_heads * size, 1), values(groups * keys.size(), 1), output(values.size());
  std::vector<float> decay(rows * slots * heads), state(heads * size * size, NAN), tail_decay(heads * entries, NAN);
  std::vector<float> tail_key(key_heads * entries * size, NAN), tail_update(groups * tail_key.size(), NAN);
  auto ancestors = std::make_unique<bool[]>(rows * slots * slots);
  for (int64_t slot = 0; slot < slots; slot += 2) {
    for (int64_t other = 0; other < slot; other += 2) ancestors[(slots + slot) * slots + other] = true;
  }
  const StepRows steps{
      {keys.data(), keys.data(), values.data(), decay.data(), nullptr, slots, key_heads, groups, size, size}, rows};
  const Memory all{state.data(), tail_key.data(), tail_update.data(), tail_decay.data(), ancestors.get(), entries};
  for (int32_t length = 0, before = 0; length < 2 * page; before = length++) {
    const int32_t row[] = {1, 0}, lengths[] = {0, length};  // the first row of the pass has no memory
    const int32_t folded[] = {0, before / 4 * 4}, fold_to[] = {0, length / 4 * 4};
    continue_rule(kernels, 3, steps, all, Spans{row, folded, fold_to, lengths, 1}, output.data());
    for (size_t at = 0; at < output.size(); ++at) {
      const int64_t slot = at / (heads * size) - slots;
      require(output[at] == (slot < 0 ? 0 : size * (length + 1 + (slot % 2 ? 0 : slot / 2))), "the delta rule");
    }
  }

  // On whole rows, odd slots are canvases of one slot. A value then counts once for its slot and each descendant.
  std::vector<Move> moves;
  for (int32_t at = 0; at < rows * slots; ++at) {
    const int32_t slot = at % slots;
    moves.push_back({slot, slot ? 0 : kNoState, slot % 2});
  }
  std::vector<float> by_query(keys.size()), by_key(keys.size()), by_value(values.size());
  std::vector<float> by_decay(decay.size()), by_rate(decay.size());
  rule_on_rows(kernels, 3, steps, moves.data(), output.data());
  rule_gradients(kernels, 3, steps, moves.data(),
                 {values.data(), by_query.data(), by_key.data(), by_value.data(), by_decay.data(), by_rate.data()});
  for (size_t at = 0; at < output.size(); ++at) {
    const int64_t slot = at / (heads * size) % slots;
    require(output[at] == size * (1 + (slot + 1) / 2), "the delta rule on rows");
    require(by_value[at] == size * (slot % 2 ? 1 : slots - slot), "the delta rule's gradient by the values");
  }
}

void check_all() {
  for (const Kernels* kernels : usable_kernels()) {
    for (int64_t tokens : {1, 3, 9, 35}) {
      check_round_int4(*kernels, tokens, 5);
      check_int4(*kernels, tokens, 3, 5);
      check_gemm(*kernels, tokens, 200 / tokens, 401);
      for (int64_t size : {1, 15, 33, 64, 200}) {
        if (tokens < 35 && size < (tokens < 9 ? 200 : 64)) check_delta_rule(*kernels, tokens, size + 1);
        for (int64_t count : {1, 7, 65, 131}) {
          check_matmul(*kernels, 2.0f, tokens, size, count);
          check_matmul(*kernels, Bfloat16{0x4000}, tokens, size, count);
          check_matmul(*kernels, int8_t{2}, tokens, size, count);
          if (tokens < 35 && size < 64) check_attention(*kernels, tokens, count, size);
          if (tokens % 3 && size < 64 && count < 100) check_row_attention(*kernels, tokens, count, size);
        }
      }
    }
  }
}

int main(int count, char**) {
  std::thread other(check_all);
  check_all();
  other.join();

  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const clock_t before = clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  require(clock() - before < CLOCKS_PER_SEC / 50, "idle workers sleep");

  if (count > 1) {  // ThreadSanitizer allows no new thread after a fork, so that is asked for with an argument
    if (fork() == 0) check_all(), _exit(0);
    int status;
    wait(&status);
    require(status == 0, "a forked child");
  }
  puts("right");
}
