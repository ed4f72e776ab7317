// What the XLA handlers ask of the arithmetic. Arrays are dense and row-major.
#pragma once

#include <stdint.h>

struct Bfloat16 {
  uint16_t bits;
};

// y [tokens, outputs] = x [tokens, inputs] times the transpose of weight [outputs, inputs].
template <class Weight>
struct Matmul {
  const float* x;
  const Weight* weight;
  float* y;
  int64_t tokens, inputs, outputs;
  bool rounds_inputs = false;  // to integers, which is faster with integer weights; otherwise x keeps 21 bits or more
};

// The arrays of `Int4Weight` in int4.py, which gives their layout.
constexpr int kInt4Rows = 16, kInt4Group = 32, kInt4BlockBytes = kInt4Rows * kInt4Group / 2;
struct Int4 {
  const uint8_t *values, *groups;
  const float *row_scales, *column_scales;
};

// A group of one token's inputs, as multiples of `unit`.
struct RoundedGroup {
  int8_t values[kInt4Group];
  float unit;
  float sum;  // of what the values stand for, over 16, since a zero point counts sixteenths
};

struct Int4Matmul : Matmul<Int4> {
  int digits;             // of 8 bits, for each input. A further one rounds what those before it left over.
  RoundedGroup* rounded;  // x as [tokens, digits, groups]
};

// From a matrix [outputs, inputs], which was divided by its column scales, to the other arrays of `Int4`.
struct Int4Rounding {
  const float* matrix;
  uint8_t *values, *groups;
  float* row_scales;
  int64_t outputs, inputs;
};

// A matrix whose value (row, term) is at row * row_step + term * term_step. So it may be a transpose.
struct Strided {
  const float* values;
  int64_t row_step, term_step;
};

// result [rows, columns] = left [rows, depth] times the transpose of right [columns, depth]. Either step of each is 1.
struct Gemm {
  Strided left, right;
  float* result;
  int64_t rows, columns, depth;
  int64_t result_step;  // from one row to the next
};

// One key-value head of one row of the batch. Its queries are those of each query head in turn.
struct Attention {
  const float* query;    // [queries, key_size], scaled
  const float* key;      // [pages, heads, key_size, page_size], from this head of the first page on
  const float* value;    // [pages, heads, page_size, value_size], likewise
  const int32_t* table;  // [capacity / page_size]: the row's pages
  const float* sinks;    // [queries / slots]: for each query head, a score without a value
  const bool* visible;   // [slots, capacity]; query i stands in slot i % slots
  float* mixed;          // [queries, value_size]
  int64_t queries, slots, heads, capacity, key_size, value_size;
  int64_t page_size;  // a multiple of kMaxLanes, so that no vector of keys spans two pages
};

constexpr int kMaskBits = 32;

// One query head of one whole row, as training attends.
struct RowAttention {
  const float* query;    // [queries, key_size], scaled
  const float* key;      // [keys, key_size]
  const float* value;    // [keys, value_size]
  const float* sink;     // one more score, without a value
  const uint32_t* mask;  // [tiles of kMaskBits queries, keys]; bit i says that the tile's query i sees the key
  int64_t queries, keys, key_size, value_size;
};

// Each has the shape of what it is the gradient by. The first is given.
struct AttentionGradients {
  const float* by_mixed;
  float *by_query, *by_key, *by_value, *by_sink;
};

// The delta rule's inputs for one key head of one row, with its `groups` value heads. Each points to the first.
struct Steps {
  const float *query, *key;   // [slots, key_heads, key_size]
  const float* value;         // [slots, key_heads, groups, value_size]
  const float *decay, *rate;  // [slots, key_heads, groups]; without rates, an update is its value
  int64_t slots, key_heads, groups, key_size, value_size;
};

// Each is laid out as what it is the gradient by. The first is given.
struct StepGradients {
  const float* output;
  float *query, *key, *value, *decay, *rate;
};

// What a decoding pass continues, for the same heads.
struct Memory {
  float* state;           // [groups, key_size, value_size]
  float* key;             // [entries, key_size]
  float* update;          // [groups, entries, value_size]
  float* decay;           // [groups, entries]
  const bool* ancestors;  // [slots, slots]; a slot comes after its own
  int64_t entries;
  int64_t folded, fold_to, length;  // as in `Span`
};

// state = fade * state + key times the transposed update
struct Change {
  const float *key, *update;
  float fade;
};

// A whole row is read with two states: 0 for the clean tokens, and 1 for a canvas. A slot turns one into the other, or
// into itself, or starts from kNoState.
struct Move {
  int32_t slot, source, target;
};
constexpr int kNoState = 2;
constexpr int kLongestChunk = 256;  // of moves, whose states the gradient holds at once

constexpr int kQueryTile = 12;
constexpr int kMaxLanes = 16;

// The kernels for one instruction set. Each `matmul` computes the outputs from `first` to before `last`.
struct Kernels {
  void (*matmul_float32)(const Matmul<float>&, int64_t first, int64_t last);
  void (*matmul_bfloat16)(const Matmul<Bfloat16>&, int64_t first, int64_t last);
  void (*matmul_int8)(const Matmul<int8_t>&, int64_t first, int64_t last);
  void (*round_inputs)(const Int4Matmul&, int64_t first, int64_t last);  // of these tokens
  void (*matmul_int4)(const Int4Matmul&, int64_t first, int64_t last);   // in multiples of kInt4Rows
  void (*round_int4)(const Int4Rounding&, int64_t first, int64_t last);  // likewise
  void (*gemm)(const Gemm&);
  // A tile of queries from `first` on. `scratch` holds kQueryTile * (capacity + kMaxLanes) floats.
  void (*attend)(const Attention&, int64_t first, float* scratch);

  void (*attend_row)(const RowAttention&, float* mixed);  // [queries, value_size]
  void (*attention_gradients)(const RowAttention&, const AttentionGradients&);

  // `outputs` are laid out as the values. threaded_delta_rule.h gives the size of each `scratch`.
  void (*continue_rule)(const Steps&, const Memory&, float* outputs, float* scratch, Change* for_each_entry);
  void (*rule_on_row)(const Steps&, const Move*, float* outputs, float* scratch);
  void (*rule_gradients)(const Steps&, const Move*, const StepGradients&, int64_t chunk, float* scratch);
};

extern const Kernels portable, avx2, avx512;
void amx_matmul(const Matmul<Bfloat16>&, int64_t first, int64_t last);
void amx_matmul(const Matmul<int8_t>&, int64_t first, int64_t last);
