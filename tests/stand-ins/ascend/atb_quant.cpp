#include "atb_quant.h"

namespace stand_in::ascend {
namespace {

using Param = atb::infer::LinearParallelParam;

constexpr const char* kName = "lcoc";
// The 8.1.RC1 headers call this the end of the quantisation types.
constexpr int kPerToken = 3;

bool is_older() { return getenv("COC_STAND_IN_ATB_8_1"); }
bool is_absent(const atb::TensorDesc& desc) { return desc.shape.dimNum == 0; }

// The bytes of the copy that pads an operand's rows to 512 bytes. ATB counts its elements in 32 bits.
uint64_t copy_bytes(const atb::TensorDesc& desc, int64_t element_bytes, bool always) {
    int64_t alignment = 512 / element_bytes, padded = (cols_of(desc) + alignment - 1) / alignment * alignment;
    return always || padded != cols_of(desc) ? int32_t(rows_of(desc) * padded) * element_bytes : 0;
}

// `scales` are read as f32 that lie `step` apart.
Values multiply_w8a8(const Values& x, const Values& weight, const std::optional<Numbers>& offsets, Numbers scales,
                     size_t step) {
    std::vector<int32_t> sums = multiply_codes(x, weight, kName);
    auto* factors = reinterpret_cast<const float*>(resolve(scales.region(), kName));
    auto* terms = offsets ? reinterpret_cast<const int32_t*>(resolve(offsets->region(), kName)) : nullptr;
    Values product(x.rows, weight.rows);
    for (size_t index = 0; index < sums.size(); index++) {
        size_t entry = index % weight.rows % scales.cols;
        product.data[index] = float(sums[index] + (terms ? terms[entry] : 0)) * factors[entry * step];
    }
    return product;
}

}  // namespace

bool is_per_token(const Param& param) { return int(param.quantType) == kPerToken && !is_older(); }

bool is_quantised(const Param& param) {
    return is_per_token(param) || (int(param.quantType) >= 0 && int(param.quantType) < kPerToken);
}

Numbers numbers_of(const atb::Tensor& tensor) {
    const atb::TensorDesc& desc = tensor.desc;
    return {uintptr_t(tensor.deviceData), desc.dtype, size_t(rows_of(desc)), size_t(cols_of(desc)),
            desc.format == ACL_FORMAT_FRACTAL_NZ};
}

atb::Status check_quantised(const Param& param, const Descs& inputs, int64_t n) {
    const atb::TensorDesc &x = inputs[0], &weight = inputs[1], &offset = inputs[2], &scale = inputs[3];
    aclDataType out = param.outDataType == ACL_DT_UNDEFINED ? x.dtype : param.outDataType;
    bool is_w8a8 = x.dtype == ACL_INT8;
    bool scale_fits = is_w8a8 ? scale.dtype == ACL_INT64 || (scale.dtype == ACL_FLOAT && out == ACL_BF16)
                              : scale.dtype == x.dtype && out == x.dtype && weight.format == ACL_FORMAT_ND;
    if (!scale_fits || weight.dtype != ACL_INT8 || (out != ACL_FLOAT16 && out != ACL_BF16) ||
        (!is_absent(offset) && offset.dtype != (is_w8a8 ? ACL_INT32 : x.dtype)))
        return atb::ERROR_INVALID_TENSOR_INI_MATCH;
    int64_t group = param.quantGroupSize, groups = group > 0 ? (cols_of(x) + group - 1) / group : 1;
    int64_t width = param.quantType == Param::QUANT_TYPE_PER_TENSOR ? 1 : n;
    for (const atb::TensorDesc* table : {&offset, &scale})
        if (!is_absent(*table) && (rows_of(*table) != groups || cols_of(*table) != width))
            return atb::ERROR_INVALID_TENSOR_DIM;
    return atb::NO_ERROR;
}

uint64_t quantised_workspace(const Param& param, const Descs& inputs, int64_t outputs) {
    const atb::TensorDesc &x = inputs[0], &weight = inputs[1];
    bool is_w8a8 = x.dtype == ACL_INT8;
    uint64_t bytes = copy_bytes(x, bytes_of(x.dtype), false);
    if (weight.format == ACL_FORMAT_ND) bytes += copy_bytes(weight, bytes_of(x.dtype), !is_w8a8);
    if (!is_w8a8 || param.outDataType != ACL_BF16) return bytes;
    // The sums keep 1 to 15 pairs of i32 tiles for each of 24 cores. Tuned tables pick that number, in no order of m.
    uint64_t tiles = (rows_of(x) % 2 ? 15 : 1) * 2 * 24 * 128 * 256;
    return bytes + 4 * (param.type <= Param::LINEAR_REDUCE_SCATTER ? tiles : rows_of(x) * outputs);
}

void add_quantised_product(const Param& param, const atb::SVector<atb::Tensor>& inputs, LcocCall& call) {
    Numbers stored = numbers_of(inputs[1]), scales = numbers_of(inputs[3]);
    std::optional<Numbers> offsets;
    if (!is_absent(inputs[2].desc)) call.weight.push_back(offsets.emplace(numbers_of(inputs[2])).region());
    call.weight.push_back(scales.region());
    bool is_w8a8 = call.x.type == ACL_INT8, has_groups = param.quantType == Param::QUANT_TYPE_PER_GROUP;
    bool transposed = param.transWeight, moves_rows = call.type == 1 || call.type == 2;
    STAND_IN_REQUIRE(call.type <= 3 && !param.keepIntermediate, "this kernel of lcoc ignores quantisation");
    STAND_IN_REQUIRE(!(moves_rows && is_older()), "before 8.2.RC1, lcoc quantises no gather or scatter");
    STAND_IN_REQUIRE(is_w8a8 ? !has_groups : !is_per_token(param),
                     "lcoc has no kernel for this quantisation of this x");
    STAND_IN_REQUIRE(!(has_groups && transposed && param.quantGroupSize % 16), "lcoc rounds this group up to 16s");
    STAND_IN_REQUIRE(!(is_per_token(param) && param.hasResidual), "lcoc may multiply the bias by per-token scales");
    STAND_IN_REQUIRE(!(stored.tiled && transposed && (stored.rows % 32 || stored.rows > UINT16_MAX)),
                     "lcoc misplaces the strips of this FRACTAL_NZ weight");
    STAND_IN_REQUIRE(!(has_groups && transposed && offsets && stored.rows < 48),
                     "a core of lcoc with no output feature divides by zero");
    if (is_per_token(param))
        call.token_scales = {uintptr_t(inputs[4].deviceData), DType::F32, 1, call.x.rows, call.x.rows};
    // With per-token scales and bf16, an INT64 scale is read as f32 too.
    size_t step = scales.type == ACL_INT64 && !(is_per_token(param) && call.out.dtype == DType::BF16) ? 2 : 1;
    size_t group = has_groups ? param.quantGroupSize : 0;
    call.multiply = [=, dtype = call.out.dtype](const Values& x) {
        Values weight = transposed ? stored.load(kName) : stored.load(kName).transposed();
        if (is_w8a8) return multiply_w8a8(x, weight, offsets, scales, step);
        // A table is described as [groups, n], but the kernel reads it in the weight's order.
        auto table = [&](Numbers described) {
            if (transposed) std::swap(described.rows, described.cols);
            return transposed ? described.load(kName) : described.load(kName).transposed();
        };
        return multiply_weight_only(x, weight, offsets ? table(*offsets) : Values(), table(scales), group, dtype);
    };
}

}  // namespace stand_in::ascend
