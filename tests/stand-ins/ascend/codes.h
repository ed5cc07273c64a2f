// Integers, and the quantised products that aclnn's and lcoc's stand-ins share.
#pragma once

#include <cmath>
#include <cstring>

#include "runtime.h"

namespace stand_in::ascend {

inline float read_number(aclDataType type, const void* element) {
    switch (type) {
        case ACL_INT8: return *static_cast<const int8_t*>(element);
        case ACL_INT16: return *static_cast<const int16_t*>(element);
        case ACL_INT32: return *static_cast<const int32_t*>(element);
        default: return decode(to_dtype(type), element);
    }
}

// An integer gets the value without its fraction. One that cannot hold it gets junk, and so does a NaN.
inline void write_number(aclDataType type, float value, void* element) {
    if (is_float(type)) return encode(to_dtype(type), value, element);
    float limit = std::ldexp(1.0f, 8 * bytes_of(type) - 1);
    int64_t whole = value >= -limit && value < limit ? int64_t(value) : 0x55555555;
    memcpy(element, &whole, bytes_of(type));
}

inline Values read_numbers(aclDataType type, const void* elements, size_t rows, size_t cols) {
    Values values(rows, cols);
    auto* next = static_cast<const char*>(elements);
    for (float& value : values.data) value = read_number(type, next), next += bytes_of(type);
    return values;
}

// A dense matrix of floats or integers in device memory.
struct Numbers {
    uintptr_t address;
    aclDataType type;
    size_t rows, cols;
    // FRACTAL_NZ, for int8: strips of 32 columns, each row-major.
    bool tiled = false;

    Region region() const { return {address, rows * cols * bytes_of(type)}; }

    Values load(const char* user) const {
        Values stored = read_numbers(type, resolve(region(), user), rows, cols);
        if (!tiled) return stored;
        STAND_IN_REQUIRE(rows % 16 == 0 && cols % 32 == 0, "%s reads the padding of a FRACTAL_NZ matrix", user);
        Values values(rows, cols);
        for (size_t row = 0; row < rows; row++)
            for (size_t col = 0; col < cols; col++)
                values.at(row, col) = stored.data[(col / 32 * rows + row) * 32 + col % 32];
        return values;
    }
};

// The sums of codes `x` with those of a weight that is [n, k], row by row.
inline std::vector<int32_t> multiply_codes(const Values& x, const Values& weight, const char* user) {
    std::vector<int32_t> sums;
    for (size_t row = 0; row < x.rows; row++)
        for (size_t feature = 0; feature < weight.rows; feature++) {
            int64_t sum = 0;
            for (size_t col = 0; col < x.cols; col++) sum += int(x.at(row, col) * weight.at(feature, col));
            STAND_IN_REQUIRE(sum == int32_t(sum), "%s overflows its i32 sums", user);
            sums.push_back(sum);
        }
    return sums;
}

// The product of `x` with `(weight + offset) * scale`, which is rounded to `dtype` first. The weight is [n, k].
// The tables are [n, groups], with an extent of 1 stretched; `offsets` may be empty.
inline Values multiply_weight_only(const Values& x, Values weight, const Values& offsets, const Values& scales,
                                   size_t group, DType dtype) {
    for (size_t feature = 0; feature < weight.rows; feature++)
        for (size_t col = 0; col < weight.cols; col++) {
            size_t entry = feature % scales.rows * scales.cols + (group ? col / group : 0);
            float code = weight.at(feature, col) + (offsets.data.empty() ? 0 : offsets.data[entry]);
            weight.at(feature, col) = round_to(dtype, code * scales.data[entry]);
        }
    return multiply(x, weight.transposed());
}

}  // namespace stand_in::ascend
