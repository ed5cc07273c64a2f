// cuBLASLt's products of int8 and fp8 codes, in its "TN" form: each row of A and of B runs along K.
#pragma once

#include <cublasLt.h>

#include "common/arithmetic.h"

namespace stand_in::cuda {

struct Scales {
    uintptr_t address = 0;  // 0: all are 1
    int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;

    // The counter of fp8 products whose A has these.
    const char* name() const;
};

struct Codes {
    Region rows;
    Scales scales;

    // Where the scale of a row's 128 codes from `128 * group` on lies among the others.
    size_t scale_index(size_t row, size_t group) const;
    // Scales that are misaligned, or missing though their mode needs them, are a violation.
    Region scale_region() const;
};

// Writes D's transpose, B A'. A sum that leaves i32 is a violation.
void multiply_int8(const Codes& a, const Codes& b, const Region& d);

// Gives D's transpose, scaled. As on Hopper, a sum keeps 14 bits, and goes on in f32 after every 128 products.
Values multiply_fp8(const Codes& a, const Codes& b);

}  // namespace stand_in::cuda
