#include "arithmetic.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "probe.h"

namespace stand_in {
namespace {

template <class To, class From>
To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

float from_f16(uint16_t bits) {
    uint32_t magnitude = bits & 0x7fff;
    float value = magnitude >= 0x7c00  ? (magnitude == 0x7c00 ? INFINITY : NAN)
                  : magnitude < 0x0400 ? magnitude * 0x1p-24f
                                       : bit_cast<float>((magnitude << 13) + (112u << 23));
    return bits & 0x8000 ? -value : value;
}

uint16_t to_f16(float value) {
    uint16_t sign = std::signbit(value) ? 0x8000 : 0;
    float magnitude = std::fabs(value);
    if (std::isnan(value)) return 0x7fff;
    if (magnitude >= 65520.0f) return sign | 0x7c00;
    if (magnitude < 0x1p-14f) return sign | uint16_t(std::nearbyint(magnitude * 0x1p24f));
    uint32_t bits = bit_cast<uint32_t>(magnitude) - (112u << 23);
    return sign | uint16_t((bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

uint16_t to_bf16(float value) {
    uint32_t bits = bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7fff : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace

float decode(DType dtype, const void* element) {
    if (dtype == DType::F32) return *static_cast<const float*>(element);
    uint16_t bits = *static_cast<const uint16_t*>(element);
    return dtype == DType::F16 ? from_f16(bits) : bit_cast<float>(uint32_t(bits) << 16);
}

void encode(DType dtype, float value, void* element) {
    if (dtype == DType::F32) {
        memcpy(element, &value, sizeof value);
    } else {
        uint16_t bits = dtype == DType::F16 ? to_f16(value) : to_bf16(value);
        memcpy(element, &bits, sizeof bits);
    }
}

float round_to(DType dtype, float value) {
    if (dtype == DType::F32) return value;
    uint16_t bits;
    encode(dtype, value, &bits);
    return decode(dtype, &bits);
}

Values Values::transposed() const {
    Values result(cols, rows);
    for (size_t row = 0; row < rows; row++)
        for (size_t col = 0; col < cols; col++) result.at(col, row) = at(row, col);
    return result;
}

Values multiply(const Values& a, const Values& b) {
    STAND_IN_REQUIRE(a.cols == b.rows, "multiplying [%zu, %zu] by [%zu, %zu]", a.rows, a.cols, b.rows, b.cols);
    Values product(a.rows, b.cols);
    for (size_t row = 0; row < a.rows; row++) {
        float* __restrict sums = product.data.data() + row * b.cols;
        for (size_t inner = 0; inner < a.cols; inner++) {
            const float factor = a.at(row, inner), *terms = b.data.data() + inner * b.cols;
            for (size_t col = 0; col < b.cols; col++) sums[col] += factor * terms[col];
        }
    }
    return product;
}

Values Matrix::load(const char* user) const {
    Values values(rows, cols);
    const char* host = resolve(region(), user);
    for (size_t row = 0; row < rows; row++)
        for (size_t col = 0; col < cols; col++)
            values.at(row, col) = decode(dtype, host + (row * pitch + col) * size_of(dtype));
    return values;
}

void Matrix::store(const Values& values, const char* user) const {
    STAND_IN_REQUIRE(values.rows == rows && values.cols == cols, "%s stores [%zu, %zu] in [%zu, %zu]", user,
                     values.rows, values.cols, rows, cols);
    char* host = resolve(region(), user);
    for (size_t row = 0; row < rows; row++)
        for (size_t col = 0; col < cols; col++)
            encode(dtype, values.at(row, col), host + (row * pitch + col) * size_of(dtype));
}

}  // namespace stand_in
