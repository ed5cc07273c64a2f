#include "code_products.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/probe.h"

namespace stand_in::cuda {
namespace {

constexpr char kUser[] = "cublasLtMatmul";
constexpr size_t kGroup = 128, kInstruction = 32;

size_t groups_of(size_t count) { return (count + kGroup - 1) / kGroup; }

float decode_e4m3(uint8_t code) {
    int exponent = code >> 3 & 15, fraction = code & 7;
    float size = exponent ? std::ldexp(8.0f + fraction, exponent - 10) : std::ldexp(float(fraction), -9);
    return (code & 0x7f) == 0x7f ? NAN : code & 0x80 ? -size : size;
}

Values values_of(const Region& rows) {
    Values values(rows.rows, rows.row_bytes);
    const char* host = resolve(rows, kUser);
    for (size_t row = 0; row < values.rows; row++)
        for (size_t col = 0; col < values.cols; col++)
            values.at(row, col) = decode_e4m3(host[row * rows.pitch_bytes + col]);
    return values;
}

// For each row and group.
Values scales_of(const Codes& codes) {
    Values scales(codes.rows.rows, groups_of(codes.rows.row_bytes));
    auto* host = codes.scales.address ? reinterpret_cast<const float*>(resolve(codes.scale_region(), kUser)) : nullptr;
    for (size_t row = 0; row < scales.rows; row++)
        for (size_t group = 0; group < scales.cols; group++)
            scales.at(row, group) = host ? host[codes.scale_index(row, group)] : 1.0f;
    return scales;
}

float keep_14_bits(float value) { return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & ~0x3ffu); }

}  // namespace

const char* Scales::name() const {
    switch (mode) {
        case CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F: return address ? "fp8 tensor products" : "fp8 unscaled products";
        case CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F: return "fp8 vector products";
        default: return "fp8 block products";
    }
}

size_t Codes::scale_index(size_t row, size_t group) const {
    switch (scales.mode) {
        case CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F: return row;
        case CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F: return group * rows.rows + row;
        case CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F:
            return row / kGroup * ((groups_of(rows.row_bytes) + 3) / 4 * 4) + group;
        default: return 0;
    }
}

Region Codes::scale_region() const {
    if (!scales.address && scales.mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F) return {};
    STAND_IN_REQUIRE(scales.address && scales.address % 16 == 0, "scales are missing, or not aligned to 16 bytes");
    size_t count = scale_index(rows.rows - 1, groups_of(rows.row_bytes) - 1) + 1;
    bool is_padded = scales.mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    return {scales.address, (is_padded ? (count + 3) / 4 * 4 : count) * sizeof(float)};
}

void multiply_int8(const Codes& a, const Codes& b, const Region& d) {
    auto *weights = reinterpret_cast<const int8_t*>(resolve(a.rows, kUser)),
         *inputs = reinterpret_cast<const int8_t*>(resolve(b.rows, kUser));
    char* out = resolve(d, kUser);
    for (size_t row = 0; row < b.rows.rows; row++)
        for (size_t col = 0; col < a.rows.rows; col++) {
            int64_t sum = 0;
            for (size_t i = 0; i < a.rows.row_bytes; i++)
                sum += inputs[row * b.rows.pitch_bytes + i] * weights[col * a.rows.pitch_bytes + i];
            int32_t narrow = sum;
            STAND_IN_REQUIRE(narrow == sum, "an int8 product overflows i32");
            memcpy(out + row * d.pitch_bytes + col * sizeof narrow, &narrow, sizeof narrow);
        }
}

Values multiply_fp8(const Codes& a, const Codes& b) {
    Values weights = values_of(a.rows), inputs = values_of(b.rows), of_a = scales_of(a), of_b = scales_of(b);
    Values product(inputs.rows, weights.rows);
    bool has_blocks = a.scales.mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    for (size_t row = 0; row < product.rows; row++)
        for (size_t col = 0; col < product.cols; col++) {
            float total = 0;
            for (size_t group = 0; group < of_a.cols; group++) {
                float sum = 0;
                for (size_t i = group * kGroup; i < std::min((group + 1) * kGroup, inputs.cols); i++) {
                    sum += inputs.at(row, i) * weights.at(col, i);
                    if (i % kInstruction == kInstruction - 1) sum = keep_14_bits(sum);
                }
                total += keep_14_bits(sum) * (has_blocks ? of_a.at(col, group) * of_b.at(row, group) : 1.0f);
            }
            product.at(row, col) = has_blocks ? total : total * of_a.at(col, 0) * of_b.at(row, 0);
        }
    return product;
}

}  // namespace stand_in::cuda
