// All kernels. This file is compiled once for each instruction set, which KERNELS names.
//
// Those for decoding sum each result in one order, whatever the count of tokens or threads. So a token's logits do not
// depend on the drafts or the rows that share its pass.

#include "delta_rule.h"
#include "gemm.h"
#include "matmul.h"
#include "matmul_int4.h"
#include "paged_attention.h"
#include "round_int4.h"
#include "row_attention.h"

const Kernels KERNELS = {matmul<float>, matmul<Bfloat16>, matmul_int8, round_inputs, matmul_int4, round_int4, gemm,
                         attend, attend_row, attention_gradients, continue_rule, rule_on_row, rule_gradients};
