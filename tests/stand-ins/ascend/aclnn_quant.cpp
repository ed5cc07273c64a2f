// The stand-in libopapi's quantiser and quantised matmuls, with the forms that the manual lists for an A2 or A3.
#include <optional>

#include "aclnn.h"

namespace {

constexpr size_t kMostExtent = 65'535;
constexpr uint64_t kLibraryBytes = 16 << 20;

bool is_16_bit(aclDataType type) { return type == ACL_FLOAT16 || type == ACL_BF16; }
bool is_vector(const aclTensor& tensor, size_t length) { return tensor.rank == 1 && tensor.dims[2] == length; }

bool is_matrix(const aclTensor& tensor, size_t rows, size_t cols) {
    return tensor.rank == 2 && tensor.dims[1] == rows && tensor.dims[2] == cols;
}

// The dense matrix of which `view` is the transpose, if it is one.
std::optional<aclTensor> untransposed(aclTensor view) {
    std::swap(view.dims[1], view.dims[2]), std::swap(view.strides[1], view.strides[2]);
    return view.rank == 2 && view.dense() ? std::optional(view) : std::nullopt;
}

Numbers numbers_of(const aclTensor& dense) {
    return {dense.address, dense.type, dense.dims[1], dense.dims[2], dense.tiled};
}

int plan(aclOpExecutor planned, uint64_t* bytes, aclOpExecutor** executor) {
    STAND_IN_REQUIRE(is_a2_or_a3(), "the stand-in has %s for an A2 or A3 only", planned.name);
    for (auto* operands : {&planned.inputs, &planned.outputs})
        for (const aclTensor& operand : *operands)
            if (!operand.dense()) return kInvalidParameter;
    return hand_over(std::move(planned), bytes, executor);
}

// `weight` is [n, k].
int plan_w8a8(const char* name, aclTensor x, aclTensor weight, const aclTensor* x_scale, aclTensor scale, aclTensor out,
              uint64_t* bytes, aclOpExecutor** executor) {
    size_t m = x.dims[1], k = x.dims[2], n = weight.dims[1];
    bool types_fit =
        x.type == ACL_INT8 && weight.type == ACL_INT8 && scale.type == ACL_FLOAT &&
        (x_scale ? x_scale->type == ACL_FLOAT && is_16_bit(out.type) : out.type == ACL_BF16 || out.type == ACL_INT32);
    bool shapes_fit = is_matrix(x, m, k) && is_matrix(weight, n, k) && is_matrix(out, m, n) && is_vector(scale, n) &&
                      (!x_scale || is_vector(*x_scale, m)) && k <= kMostExtent;
    if (!types_fit || !shapes_fit) return kInvalidParameter;
    // The library guesses from the strides whether the weight is transposed.
    STAND_IN_REQUIRE(k > 1 && n > 1, "%s is given a weight with an extent of 1", name);
    std::vector<aclTensor> inputs{x, weight, scale};
    if (x_scale) inputs.push_back(*x_scale);
    auto compute = [=] {
        std::vector<int32_t> sums = multiply_codes(x.load(name), numbers_of(weight).load(name), name);
        if (out.type == ACL_INT32) return out.set_bits(sums.data(), name);
        Values product(m, n), scales = scale.load(name), factors = inputs.back().load(name);
        for (size_t index = 0; index < sums.size(); index++)
            product.data[index] =
                sums[index] * scales.data[index % n] * (inputs.size() > 3 ? factors.data[index / n] : 1);
        out.store(product, name);
    };
    return plan({name, inputs, {out}, compute, kLibraryBytes + 4 * m * n}, bytes, executor);
}

// A weight of [n, k] int8, or of i32 that hold eight int4 each, the first in the lowest bits.
Values load_weight(aclTensor weight, const char* user) {
    if (weight.type == ACL_INT8) return weight.load(user);
    std::vector<char> bytes = weight.bits(user);
    Values codes(weight.dims[1], 8 * weight.dims[2]);
    for (size_t index = 0; index < codes.data.size(); index++)
        codes.data[index] = ((bytes[index / 2] >> (index % 2 * 4) & 0xf) ^ 8) - 8;
    return codes;
}

}  // namespace

#define W8A8_OPERATOR(name, wants_tiles)                                                                           \
    OPERATOR(name, const aclTensor* x, const aclTensor* weight, const aclTensor* x_scale, const aclTensor* scale,  \
             const aclTensor* out_scale, const aclTensor* x_offset, const aclTensor* offset,                       \
             const aclTensor* out_offset, const aclTensor* bias, bool transpose_x, bool transpose_weight,          \
             int64_t group, aclTensor* out) {                                                                      \
        if (!x || !weight || !scale || !out) return kNullParameter;                                                \
        if (out_scale || x_offset || offset || out_offset || group || weight->tiled != wants_tiles)                \
            return kInvalidParameter;                                                                              \
        STAND_IN_REQUIRE(!bias && !transpose_x && transpose_weight, "the stand-in's " #name " is x w^T, no more"); \
        return plan_w8a8(#name, *x, *weight, x_scale, *scale, *out, bytes, executor);                              \
    }

extern "C" {

W8A8_OPERATOR(aclnnQuantMatmulV5, false)
W8A8_OPERATOR(aclnnQuantMatmulWeightNz, true)

// As the kernel does, it multiplies by 127 over the largest magnitude. The manual says nothing of rows that are zero
// or not finite, so the first get junk and a NaN scale, and the others a scale that hides their NaN.
OPERATOR(aclnnDynamicQuant, const aclTensor* input, const aclTensor* smoothing, const aclTensor* codes_out,
         const aclTensor* scales_out) {
    const char* name = "aclnnDynamicQuant";
    STAND_IN_REQUIRE(!smoothing && input->rank == 2, "the stand-in's aclnnDynamicQuant takes a matrix, unsmoothed");
    aclTensor x = *input, codes = *codes_out, scales = *scales_out;
    if (!is_16_bit(x.type) || codes.type != ACL_INT8 || scales.type != ACL_FLOAT ||
        !is_matrix(codes, x.dims[1], x.dims[2]) || !is_vector(scales, x.dims[1]))
        return kInvalidParameter;
    auto compute = [=] {
        Values values = x.load(name), steps(values.rows, 1);
        for (size_t row = 0; row < values.rows; row++) {
            float largest = 0;
            for (size_t col = 0; col < values.cols; col++) largest = std::fmax(largest, std::fabs(values.at(row, col)));
            float factor = 127 / largest;
            steps.data[row] = largest == 0 ? NAN : 1 / factor;
            for (size_t col = 0; col < values.cols; col++)
                values.at(row, col) = std::nearbyint(values.at(row, col) * factor);
        }
        codes.store(values, name), scales.store(steps, name);
    };
    return plan({name, {x}, {codes, scales}, compute, kLibraryBytes}, bytes, executor);
}

OPERATOR(aclnnWeightQuantBatchMatmulV2, const aclTensor* input, const aclTensor* weight_view, const aclTensor* scale,
         const aclTensor* offset, const aclTensor* out_scale, const aclTensor* out_offset, const aclTensor* bias,
         int group, const aclTensor* output) {
    const char* name = "aclnnWeightQuantBatchMatmulV2";
    if (!input || !weight_view || !scale || !output) return kNullParameter;
    std::optional<aclTensor> stored = untransposed(*weight_view);
    STAND_IN_REQUIRE(stored && !stored->tiled && !out_scale && !out_offset && !bias,
                     "the stand-in's %s takes a transposed ND weight and its tables, no more", name);
    aclTensor x = *input, weight = *stored, out = *output;
    size_t m = x.dims[1], k = x.dims[2], n = weight.dims[1], per_element = weight.type == ACL_INT32 ? 8 : 1;
    STAND_IN_REQUIRE(n > 1 && weight.dims[2] > 1, "%s cannot tell that a weight with an extent of 1 is transposed",
                     name);
    bool fits = is_16_bit(x.type) && out.type == x.type && (weight.type == ACL_INT8 || weight.type == ACL_INT32) &&
                is_matrix(x, m, weight.dims[2] * per_element) && is_matrix(out, m, n) &&
                std::max(k, n) <= kMostExtent && (group == 0 || (group > 0 && group % 32 == 0 && size_t(group) < k));
    if (!fits) return kInvalidParameter;
    STAND_IN_REQUIRE(group || m > 64 || k % 32 || n % 32, "%s rounds a few rows to int8 digits, unless it has groups",
                     name);
    size_t groups = group ? (k + group - 1) / group : 1;
    std::vector<aclTensor> inputs{x, weight};
    for (const aclTensor* table : {scale, offset}) {
        if (!table) continue;
        if (table->type != x.type || !(group ? is_matrix(*table, groups, n) : is_vector(*table, n)))
            return kInvalidParameter;
        std::optional<aclTensor> rows = group ? untransposed(*table) : *table;
        STAND_IN_REQUIRE(rows, "%s reads a table as transposed, since the weight is", name);
        inputs.push_back(*rows);
    }
    auto compute = [=] {
        auto table = [&](size_t index) {
            if (index >= inputs.size()) return Values();
            return Numbers{inputs[index].address, x.type, n, groups}.load(name);
        };
        out.store(multiply_weight_only(x.load(name), load_weight(weight, name), table(3), table(2), group, x.dtype()),
                  name);
    };
    // The tiling for few rows wants a fixed size, and the other one up to two expanded copies of the weight.
    uint64_t workspace = m <= 64 ? 64 << 20 : kLibraryBytes + 4 * n * ((k + 255) / 256 * 256);
    return plan({name, inputs, {out}, compute, workspace}, bytes, executor);
}

}  // extern "C"
