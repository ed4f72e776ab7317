// The kernels as XLA custom calls. `native.py` registers and calls them, and gives them arrays of fitting shapes.

#include "threaded.h"
#include "xla/ffi/api/ffi.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

namespace ffi = xla::ffi;

const std::vector<const Kernels*> usable = usable_kernels();

const Kernels& kernels_for(int32_t instructions) { return *usable[std::min<size_t>(instructions, usable.size() - 1)]; }

// x is [tokens, inputs], and `weights` [matrices, outputs, inputs]. `index` picks the matrix, which is not copied.
ffi::Error run_matmul(ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer weights, ffi::BufferR0<ffi::S32> index,
                      ffi::ResultBufferR2<ffi::F32> y, int32_t instructions, int32_t threads) {
  const auto shape = weights.dimensions();
  const int64_t matrix = *index.typed_data();
  if (shape.size() != 3 || shape[2] != x.dimensions()[1] || matrix < 0 || matrix >= shape[0]) {
    return ffi::Error::InvalidArgument("The weights do not fit x, or lack this index.");
  }
  const auto with = [&](auto element) {
    using Weight = decltype(element);
    const Weight* weight = static_cast<const Weight*>(weights.untyped_data()) + matrix * shape[1] * shape[2];
    const Matmul<Weight> product{x.typed_data(), weight, y->typed_data(), x.dimensions()[0], shape[2], shape[1]};
    matmul(kernels_for(instructions), threads, product);
    return ffi::Error::Success();
  };
  switch (weights.element_type()) {
    case ffi::F32: return with(float{});
    case ffi::BF16: return with(Bfloat16{});
    case ffi::S8: return with(int8_t{});
    default: return ffi::Error::InvalidArgument("The weights are not float32, bfloat16 or int8.");
  }
}

// Each array leads with [rows, heads], and `visible` with [rows]. `Attention` gives the other axes.
ffi::Error run_attention(ffi::BufferR4<ffi::F32> query, ffi::BufferR4<ffi::F32> key, ffi::BufferR4<ffi::F32> value,
                         ffi::BufferR3<ffi::PRED> visible, ffi::ResultBufferR4<ffi::F32> mixed, int32_t instructions,
                         int32_t threads) {
  const auto q = query.dimensions(), k = key.dimensions(), v = value.dimensions(), seen = visible.dimensions();
  const bool same_rows = k[0] == q[0] && v[0] == q[0] && seen[0] == q[0], same_heads = k[1] == q[1] && v[1] == q[1];
  if (!same_rows || !same_heads || k[2] != q[3] || v[2] != k[3] || seen[2] != k[3]) {
    return ffi::Error::InvalidArgument("The queries, keys, values and mask do not fit each other.");
  }
  const Attention all{query.typed_data(), key.typed_data(), value.typed_data(), visible.typed_data(),
                      mixed->typed_data(), q[2], seen[1], k[3], q[3], v[3]};
  attend(kernels_for(instructions), threads, all, q[0], q[1]);
  return ffi::Error::Success();
}

}  // namespace

EXPORTED int blockzoo_instruction_sets() { return usable.size(); }

EXPORTED XLA_FFI_Error* blockzoo_matmul(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(blockzoo_matmul, run_matmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<int32_t>("instructions")
                                  .Attr<int32_t>("threads"));

EXPORTED XLA_FFI_Error* blockzoo_attention(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(blockzoo_attention, run_attention,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::PRED>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<int32_t>("instructions")
                                  .Attr<int32_t>("threads"));
