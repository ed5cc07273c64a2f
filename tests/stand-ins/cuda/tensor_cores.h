// The instructions on pairs of 16-bit floats, as NVIDIA's PTX manual defines them.
#pragma once

#include <cstdint>

namespace stand_in::cuda {

uint32_t fma_pairs(bool is_f16, uint32_t a, uint32_t b, uint32_t c);

// mma.sync.aligned.m16n8k16.row.col with f32 sums, which all lanes of the warp must call. It rounds toward zero.
void mma(bool is_f16, const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4], int line = __builtin_LINE());

}  // namespace stand_in::cuda
