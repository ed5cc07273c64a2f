// Arithmetic on the host, through f32.
#pragma once

#include <vector>

#include "memory.h"

namespace stand_in {

enum class DType { F16, BF16, F32 };

constexpr size_t size_of(DType dtype) { return dtype == DType::F32 ? 4 : 2; }

float decode(DType dtype, const void* element);
// Rounds to the nearest, ties to even.
void encode(DType dtype, float value, void* element);
float round_to(DType dtype, float value);

// A packed row-major matrix on the host.
struct Values {
    size_t rows = 0, cols = 0;
    std::vector<float> data;

    Values() = default;
    Values(size_t rows, size_t cols) : rows(rows), cols(cols), data(rows * cols) {}
    float& at(size_t row, size_t col) { return data[row * cols + col]; }
    float at(size_t row, size_t col) const { return data[row * cols + col]; }
    Values transposed() const;
};

// Accumulates in f32.
Values multiply(const Values& a, const Values& b);

// A row-major matrix in device memory. A column-major one is the transpose of this.
struct Matrix {
    uintptr_t address;
    DType dtype;
    size_t rows, cols, pitch;  // in elements

    Region region() const { return {address, cols * size_of(dtype), rows, pitch * size_of(dtype)}; }
    Values load(const char* user) const;
    void store(const Values& values, const char* user) const;
};

}  // namespace stand_in
