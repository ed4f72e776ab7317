// The kernels as XLA custom calls. `native.py` registers them, and Python gives them arrays of fitting shapes.

#include <optional>

#include "threaded.h"
#include "threaded_delta_rule.h"
#include "xla/ffi/api/ffi.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

namespace ffi = xla::ffi;

const std::vector<const Kernels*> usable = usable_kernels();

const Kernels& kernels_for(int32_t instructions) { return *usable[std::min<size_t>(instructions, usable.size() - 1)]; }

using Matrix = ffi::BufferR2<ffi::F32>;
using Index = ffi::BufferR0<ffi::S32>;

template <class Buffer>
bool starts_with(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), buffer.dimensions().begin());
}

// x is [tokens, inputs], and `weights` [matrices, outputs, inputs]. `index` picks the matrix, which is not copied.
ffi::Error run_matmul(Matrix x, Index index, ffi::AnyBuffer weights, ffi::Result<Matrix> y, bool rounds_inputs,
                      int32_t instructions, int32_t threads) {
  const auto shape = weights.dimensions();
  const int64_t matrix = *index.typed_data();
  if (shape.size() != 3 || shape[2] != x.dimensions()[1] || matrix < 0 || matrix >= shape[0]) {
    return ffi::Error::InvalidArgument("The weights do not fit x, or lack this index.");
  }
  const auto with = [&](auto element) {
    using Weight = decltype(element);
    const Weight* weight = static_cast<const Weight*>(weights.untyped_data()) + matrix * shape[1] * shape[2];
    matmul<Weight>(kernels_for(instructions), threads,
                   {x.typed_data(), weight, y->typed_data(), x.dimensions()[0], shape[2], shape[1], rounds_inputs});
    return ffi::Error::Success();
  };
  switch (weights.element_type()) {
    case ffi::F32: return with(float{});
    case ffi::BF16: return with(Bfloat16{});
    case ffi::S8: return with(int8_t{});
    default: return ffi::Error::InvalidArgument("The weights are not float32, bfloat16 or int8.");
  }
}

using Blocks = ffi::BufferR4<ffi::U8>;

// The same for the arrays of an `Int4Weight`, which all lead with [matrices].
ffi::Error run_matmul_int4(Matrix x, Index index, Blocks values, Blocks groups, Matrix row_scales, Matrix column_scales,
                           ffi::Result<Matrix> y, bool rounds_inputs, int32_t instructions, int32_t threads) {
  const auto shape = values.dimensions();
  const int64_t matrix = *index.typed_data(), outputs = shape[1] * kInt4Rows, inputs = shape[2] * kInt4Group;
  const bool same_blocks = shape[3] == kInt4BlockBytes &&
                           starts_with(groups, {shape[0], shape[1], shape[2], 2 * kInt4Rows});
  const bool has_scales = starts_with(row_scales, {shape[0], outputs}) &&
                          starts_with(column_scales, {shape[0], inputs});
  if (!same_blocks || !has_scales || inputs != x.dimensions()[1] || matrix < 0 || matrix >= shape[0]) {
    return ffi::Error::InvalidArgument("The weights do not fit x, or lack this index.");
  }
  const auto own = [&](auto stack) { return stack.typed_data() + stack.element_count() / shape[0] * matrix; };
  const Int4 weight{own(values), own(groups), own(row_scales), own(column_scales)};
  matmul<Int4>(kernels_for(instructions), threads,
               {x.typed_data(), &weight, y->typed_data(), x.dimensions()[0], inputs, outputs, rounds_inputs});
  return ffi::Error::Success();
}

// `matrices` is [..., outputs, inputs], and the results are those arrays of its `Int4Weight`.
ffi::Error run_round_int4(ffi::Buffer<ffi::F32> matrices, ffi::ResultBuffer<ffi::U8> values,
                          ffi::ResultBuffer<ffi::U8> groups, ffi::ResultBuffer<ffi::F32> row_scales,
                          int32_t instructions, int32_t threads) {
  const size_t size = matrices.element_count(), outputs = row_scales->element_count();
  const bool has_blocks = size && outputs && outputs % kInt4Rows == 0 && size % (outputs * kInt4Group) == 0;
  if (!has_blocks || values->element_count() != size / 2 || groups->element_count() != 2 * size / kInt4Group) {
    return ffi::Error::InvalidArgument("The matrices do not divide into these blocks.");
  }
  round_int4(kernels_for(instructions), threads,
             {matrices.typed_data(), values->typed_data(), groups->typed_data(), row_scales->typed_data(),
              int64_t(outputs), int64_t(size / outputs)});
  return ffi::Error::Success();
}

// The product of two matrices, summed along one axis of each.
ffi::Error run_gemm(Matrix left, Matrix right, ffi::Result<Matrix> result, int32_t left_axis, int32_t right_axis,
                    int32_t instructions, int32_t threads) {
  const auto strided = [](Matrix x, int axis) {
    return axis ? Strided{x.typed_data(), x.dimensions()[1], 1} : Strided{x.typed_data(), 1, x.dimensions()[1]};
  };
  const int64_t rows = left.dimensions()[!left_axis], columns = right.dimensions()[!right_axis];
  const int64_t depth = left.dimensions()[!!left_axis];
  if (!depth || depth != right.dimensions()[!!right_axis] || !starts_with(*result, {rows, columns})) {
    return ffi::Error::InvalidArgument("The matrices do not fit each other.");
  }
  gemm(kernels_for(instructions), threads,
       {strided(left, left_axis), strided(right, right_axis), result->typed_data(), rows, columns, depth, columns});
  return ffi::Error::Success();
}

using ByQueryHead = ffi::Buffer<ffi::F32, 5>;  // [rows, heads, groups, slots, size]
using ByHead = ffi::BufferR4<ffi::F32>;        // [rows, heads, slots, size]
using Sinks = ffi::BufferR2<ffi::F32>;         // [heads, groups]

// `visible` and `table` lead with [rows]. `Attention` gives the other axes.
ffi::Error run_attention(ByHead query, ByHead key, ByHead value, Sinks sinks, ffi::BufferR3<ffi::PRED> visible,
                         ffi::BufferR2<ffi::S32> table, ffi::Result<ByHead> mixed, int32_t instructions,
                         int32_t threads) {
  const auto q = query.dimensions(), k = key.dimensions(), v = value.dimensions(), seen = visible.dimensions();
  const int32_t* pages = table.typed_data();
  const bool same_rows = seen[0] == q[0] && table.dimensions()[0] == q[0];
  const bool same_pages = v[0] == k[0] && v[2] == k[3] && k[3] % kMaxLanes == 0 &&
                          seen[2] == table.dimensions()[1] * k[3];
  const bool in_pool = std::all_of(pages, pages + table.element_count(), [&](int32_t i) { return 0 <= i && i < k[0]; });
  const bool same_heads = k[1] == q[1] && v[1] == q[1] && k[2] == q[3];
  const bool has_sinks = sinks.dimensions()[0] == q[1] && sinks.dimensions()[1] * seen[1] == q[2];
  if (!same_rows || !same_pages || !in_pool || !same_heads || !has_sinks) {
    return ffi::Error::InvalidArgument("The queries, pages, table, sinks and mask do not fit each other.");
  }
  const Attention all{query.typed_data(), key.typed_data(), value.typed_data(), pages, sinks.typed_data(),
                      visible.typed_data(), mixed->typed_data(), q[2], seen[1], q[1], seen[2], q[3], v[3], k[3]};
  attend(kernels_for(instructions), threads, all, q[0]);
  return ffi::Error::Success();
}

using Gates = ffi::BufferR3<ffi::F32>;  // [rows, slots, heads]
using BySlot = ffi::BufferR4<ffi::F32>;  // [rows, slots, heads, size]
using Moves = ffi::BufferR3<ffi::S32>;   // [rows, slots, 3]

// The steps, if their arrays fit each other. `rate` may be empty.
std::optional<StepRows> rows_of(BySlot query, BySlot key, BySlot value, Gates decay, Gates rate) {
  const auto k = key.dimensions(), v = value.dimensions();
  const bool has_rate = rate.element_count() > 0;
  const auto is_gate = [&](Gates gates) { return starts_with(gates, {k[0], k[1], v[2]}); };
  const bool same_gates = is_gate(decay) && (!has_rate || is_gate(rate));
  const bool same_slots = starts_with(query, {k[0], k[1], k[2], k[3]}) && starts_with(value, {k[0], k[1]});
  if (!same_gates || !same_slots || v[2] % k[2]) return {};
  return StepRows{{query.typed_data(), key.typed_data(), value.typed_data(), decay.typed_data(),
                   has_rate ? rate.typed_data() : nullptr, k[1], k[2], v[2] / k[2], k[3], v[3]},
                  k[0]};
}

// After the steps come the ancestors, `Memory`, and `Span` as [4, rows]. The memory's results are its own buffers.
ffi::Error run_delta_rule(BySlot query, BySlot key, BySlot value, Gates decay, Gates rate,
                          ffi::BufferR3<ffi::PRED> ancestors, ByHead, ByHead, ByHead, ByHead,
                          ffi::BufferR2<ffi::S32> span, ffi::Result<BySlot> outputs, ffi::Result<ByHead> state,
                          ffi::Result<ByHead> tail_key, ffi::Result<ByHead> tail_update, ffi::Result<ByHead> tail_decay,
                          int32_t instructions, int32_t threads) {
  const auto steps = rows_of(query, key, value, decay, rate);
  const auto k = key.dimensions(), v = value.dimensions();
  const int64_t rows = k[0], stored = state->dimensions()[0], entries = tail_key->dimensions()[2];
  const bool same_slots = steps && starts_with(ancestors, {rows, k[1], k[1]}) && starts_with(span, {4, rows});
  const bool same_heads = starts_with(*state, {stored, v[2], k[3], v[3]}) &&
                          starts_with(*tail_key, {stored, k[2], entries, k[3]}) &&
                          starts_with(*tail_update, {stored, v[2], entries, v[3]}) &&
                          starts_with(*tail_decay, {stored, v[2], entries, 1});
  if (!same_slots || !same_heads) return ffi::Error::InvalidArgument("The steps and the memory do not fit each other.");
  const int32_t* fields = span.typed_data();
  const Spans spans{fields, fields + rows, fields + 2 * rows, fields + 3 * rows, stored};
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t folded = spans.folded[i], fold_to = spans.fold_to[i], length = spans.length[i];
    const bool is_held = 0 <= folded && folded <= fold_to && fold_to <= length && length - folded <= entries;
    if (spans.row[i] < 0 || (spans.row[i] < stored && !(is_held && length + k[1] - fold_to <= entries))) {
      return ffi::Error::InvalidArgument("A row's tail does not reach from its state to the end of the pass.");
    }
  }
  const Memory all{state->typed_data(),      tail_key->typed_data(), tail_update->typed_data(),
                   tail_decay->typed_data(), ancestors.typed_data(), entries};
  continue_rule(kernels_for(instructions), threads, *steps, all, spans, outputs->typed_data());
  return ffi::Error::Success();
}

template <class Job>
ffi::Error with_moves(const std::optional<StepRows>& steps, Moves moves, const Job& job) {
  const Move* first = reinterpret_cast<const Move*>(moves.typed_data());
  const auto is_valid = [&](const Move& x) {
    return 0 <= x.slot && x.slot < steps->first.slots && 0 <= x.source && x.source <= kNoState && x.target >> 1 == 0;
  };
  if (!steps || !starts_with(moves, {steps->rows, steps->first.slots, 3}) ||
      !std::all_of(first, first + moves.element_count() / 3, is_valid)) {
    return ffi::Error::InvalidArgument("The steps and the moves do not fit each other.");
  }
  job(*steps, first);
  return ffi::Error::Success();
}

ffi::Error run_row_delta_rule(BySlot query, BySlot key, BySlot value, Gates decay, Gates rate, Moves moves,
                              ffi::Result<BySlot> outputs, int32_t instructions, int32_t threads) {
  return with_moves(rows_of(query, key, value, decay, rate), moves, [&](const StepRows& steps, const Move* first) {
    rule_on_rows(kernels_for(instructions), threads, steps, first, outputs->typed_data());
  });
}

ffi::Error run_delta_rule_gradients(BySlot query, BySlot key, BySlot value, Gates decay, Gates rate, Moves moves,
                                    BySlot by_output, ffi::Result<BySlot> by_query, ffi::Result<BySlot> by_key,
                                    ffi::Result<BySlot> by_value, ffi::Result<Gates> by_decay,
                                    ffi::Result<Gates> by_rate, int32_t instructions, int32_t threads) {
  return with_moves(rows_of(query, key, value, decay, rate), moves, [&](const StepRows& steps, const Move* first) {
    rule_gradients(kernels_for(instructions), threads, steps, first,
                   {by_output.typed_data(), by_query->typed_data(), by_key->typed_data(), by_value->typed_data(),
                    by_decay->typed_data(), by_rate->typed_data()});
  });
}

// It writes nothing, so the system gives the array memory only as its parts are first used.
ffi::Error run_empty(ffi::Result<ffi::AnyBuffer>, int32_t, int32_t) { return ffi::Error::Success(); }

template <class Job>
ffi::Error with_rows(ByQueryHead query, ByHead key, ByHead value, Sinks sinks, ffi::BufferR3<ffi::U32> mask,
                     const Job& job) {
  const auto q = query.dimensions(), k = key.dimensions(), v = value.dimensions(), m = mask.dimensions();
  const bool same_rows = k[0] == q[0] && v[0] == q[0] && m[0] == q[0], same_heads = k[1] == q[1] && v[1] == q[1];
  const bool same_slots = v[2] == k[2] && m[2] == k[2] && m[1] == (q[3] + kMaskBits - 1) / kMaskBits;
  const bool has_sinks = sinks.dimensions()[0] == q[1] && sinks.dimensions()[1] == q[2];
  if (!same_rows || !same_heads || !same_slots || !has_sinks || k[3] != q[4]) {
    return ffi::Error::InvalidArgument("The queries, keys, values, sinks and mask do not fit each other.");
  }
  const RowAttention first{query.typed_data(), key.typed_data(), value.typed_data(), sinks.typed_data(),
                           mask.typed_data(), q[3], k[2], k[3], v[3]};
  job(Rows{first, q[0], q[1], q[2]});
  return ffi::Error::Success();
}

ffi::Error run_row_attention(ByQueryHead query, ByHead key, ByHead value, Sinks sinks, ffi::BufferR3<ffi::U32> mask,
                             ffi::Result<ByQueryHead> mixed, int32_t instructions, int32_t threads) {
  return with_rows(query, key, value, sinks, mask, [&](const Rows& rows) {
    attend_rows(kernels_for(instructions), threads, rows, mixed->typed_data());
  });
}

// `by_sinks` is [rows, heads, groups].
ffi::Error run_attention_gradients(ByQueryHead query, ByHead key, ByHead value, Sinks sinks,
                                   ffi::BufferR3<ffi::U32> mask, ByQueryHead by_mixed,
                                   ffi::Result<ByQueryHead> by_query, ffi::Result<ByQueryHead> by_key,
                                   ffi::Result<ByQueryHead> by_value, ffi::ResultBufferR3<ffi::F32> by_sinks,
                                   int32_t instructions, int32_t threads) {
  return with_rows(query, key, value, sinks, mask, [&](const Rows& rows) {
    attention_gradients(kernels_for(instructions), threads, rows,
                        {by_mixed.typed_data(), by_query->typed_data(), by_key->typed_data(), by_value->typed_data(),
                         by_sinks->typed_data()});
  });
}

// Every call ends in these two attributes.
template <class Binding>
auto with_kernels(Binding binding) {
  return std::move(binding).template Attr<int32_t>("instructions").template Attr<int32_t>("threads");
}

auto bind_product() { return ffi::Ffi::Bind().Arg<Matrix>().Arg<Index>(); }

auto bind_rows() {
  return ffi::Ffi::Bind().Arg<ByQueryHead>().Arg<ByHead>().Arg<ByHead>().Arg<Sinks>().Arg<ffi::BufferR3<ffi::U32>>();
}

auto bind_steps() { return ffi::Ffi::Bind().Arg<BySlot>().Arg<BySlot>().Arg<BySlot>().Arg<Gates>().Arg<Gates>(); }

}  // namespace

EXPORTED int blockzoo_instruction_sets() { return usable.size(); }

#define HANDLER(name, binding)                                 \
  EXPORTED XLA_FFI_Error* blockzoo_##name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(blockzoo_##name, run_##name, with_kernels(binding))

HANDLER(matmul, bind_product().Arg<ffi::AnyBuffer>().Ret<Matrix>().Attr<bool>("rounds_inputs"));
HANDLER(matmul_int4, bind_product()
                         .Arg<Blocks>().Arg<Blocks>().Arg<Matrix>().Arg<Matrix>()
                         .Ret<Matrix>()
                         .Attr<bool>("rounds_inputs"));
HANDLER(round_int4, ffi::Ffi::Bind()
                        .Arg<ffi::Buffer<ffi::F32>>()
                        .Ret<ffi::Buffer<ffi::U8>>().Ret<ffi::Buffer<ffi::U8>>().Ret<ffi::Buffer<ffi::F32>>());
HANDLER(gemm, ffi::Ffi::Bind()
                  .Arg<Matrix>().Arg<Matrix>()
                  .Ret<Matrix>()
                  .Attr<int32_t>("left_axis").Attr<int32_t>("right_axis"));
HANDLER(attention, ffi::Ffi::Bind()
                       .Arg<ByHead>()
                       .Arg<ByHead>()
                       .Arg<ByHead>()
                       .Arg<Sinks>()
                       .Arg<ffi::BufferR3<ffi::PRED>>()
                       .Arg<ffi::BufferR2<ffi::S32>>()
                       .Ret<ByHead>());
HANDLER(delta_rule, bind_steps()
                        .Arg<ffi::BufferR3<ffi::PRED>>()
                        .Arg<ByHead>().Arg<ByHead>().Arg<ByHead>().Arg<ByHead>()
                        .Arg<ffi::BufferR2<ffi::S32>>()
                        .Ret<BySlot>()
                        .Ret<ByHead>().Ret<ByHead>().Ret<ByHead>().Ret<ByHead>());
HANDLER(row_delta_rule, bind_steps().Arg<Moves>().Ret<BySlot>());
HANDLER(delta_rule_gradients,
        bind_steps().Arg<Moves>().Arg<BySlot>().Ret<BySlot>().Ret<BySlot>().Ret<BySlot>().Ret<Gates>().Ret<Gates>());
HANDLER(empty, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
HANDLER(row_attention, bind_rows().Ret<ByQueryHead>());
HANDLER(attention_gradients, bind_rows()
                                 .Arg<ByQueryHead>()
                                 .Ret<ByQueryHead>()
                                 .Ret<ByQueryHead>()
                                 .Ret<ByQueryHead>()
                                 .Ret<ffi::BufferR3<ffi::F32>>());
