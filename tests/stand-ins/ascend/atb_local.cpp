// The stand-in libatb's operations that need no peers. Each takes only the dtypes that ATB lists for it.
#include <cmath>
#include <cstring>

#include "atb.h"

namespace stand_in::ascend {
namespace {

using namespace atb::infer;

// Computes one output from its inputs, when the stream gets there.
class Local : public Operation {
public:
    using Inputs = std::vector<Values>;
    using Compute = std::function<Values(Inputs&)>;
    Local(const char* name, uint32_t inputs, Compute compute) : Operation(name, inputs, 1), compute_(compute) {}

protected:
    atb::Status infer(const Descs& inputs, Descs& outputs, bool) const override {
        outputs[0] = inputs[0];
        return is_float(inputs[0].dtype) ? atb::NO_ERROR : atb::ERROR_INVALID_TENSOR_INI_MATCH;
    }

    // The real sizes are not recorded. This one grows with the input, so that callers must ask.
    atb::Status prepare(const Descs& inputs, uint64_t& workspace_bytes) override {
        workspace_bytes = 512 * (1 + rows_of(inputs[0]) / 8);
        return atb::NO_ERROR;
    }

    virtual bool may_alias(size_t) const { return false; }

    void launch(const atb::VariantPack& pack, Region workspace, aclrtStream stream) override {
        std::vector<Matrix> inputs;
        Matrix out = matrix_of(pack.outTensors[0]);
        Work work{name_, {}, {out.region(), workspace}, {}};
        for (auto& tensor : pack.inTensors) {
            Region region = inputs.emplace_back(matrix_of(tensor)).region();
            STAND_IN_REQUIRE(may_alias(inputs.size() - 1) ? region == out.region() : !region.overlaps(out.region()),
                             "%s: only an accumulator may be, and must be, the output too", name_);
            work.reads.push_back(region);
        }
        work.step = [=, name = name_, compute = compute_] {
            scribble(workspace, name);
            Inputs values;
            for (const Matrix& input : inputs) values.push_back(input.load(name));
            out.store(compute(values), name);
            return true;
        };
        submit(stream, std::move(work));
    }

    Compute compute_;
};

// Adds `term`, which is repeated if it is smaller.
Values add(Values sum, const Values& term) {
    for (size_t index = 0; index < sum.data.size(); index++) sum.data[index] += term.data[index % term.data.size()];
    return sum;
}

template <class Function>
Local::Compute map(Function function) {
    return [=](Local::Inputs& inputs) {
        for (float& value : inputs[0].data) value = function(value);
        return inputs[0];
    };
}

class Linear final : public Local {
public:
    explicit Linear(const LinearParam& param)
        : Local("Linear", 2 + (param.hasBias || param.enAccum), nullptr), param_(param) {}

private:
    bool may_alias(size_t input) const override { return param_.enAccum && input == 2; }

    atb::Status infer(const Descs& inputs, Descs& outputs, bool) const override {
        const atb::TensorDesc &x = inputs[0], &weight = inputs[1];
        atb::TensorDesc& out = outputs[0] = x;
        if (param_.enAccum) out.dtype = ACL_FLOAT;
        if ((x.dtype != ACL_FLOAT16 && x.dtype != ACL_BF16) || weight.dtype != x.dtype ||
            (inputs.size() == 3 && inputs[2].dtype != out.dtype))
            return atb::ERROR_INVALID_TENSOR_INI_MATCH;
        size_t dims = x.shape.dimNum;
        if (dims < 2 || dims > 3 || weight.shape.dimNum != dims) return atb::ERROR_INVALID_TENSOR_DIM_NUM;
        const int64_t* stored = weight.shape.dims + dims - 2;
        if (cols_of(x) != stored[param_.transposeB] || batch_of(x) != batch_of(weight))
            return atb::ERROR_INVALID_TENSOR_DIM;
        out.shape.dims[dims - 1] = stored[!param_.transposeB];
        if (param_.enAccum && !same_shape(inputs[2], out)) return atb::ERROR_INVALID_TENSOR_DIM;
        if (param_.hasBias && (rows_of(inputs[2]) != batch_of(x) || cols_of(inputs[2]) != cols_of(out)))
            return atb::ERROR_INVALID_TENSOR_DIM;
        return atb::NO_ERROR;
    }

    void launch(const atb::VariantPack& pack, Region workspace, aclrtStream stream) override {
        size_t batch = batch_of(pack.inTensors[0].desc);
        STAND_IN_REQUIRE(batch == 1 || !param_.hasBias, "the stand-in's Linear has no bias for batches");
        compute_ = [batch, transposed = param_.transposeB,
                    dtype = to_dtype(pack.outTensors[0].desc.dtype)](Inputs& in) {
            Values product = multiply_stacks(in[0], in[1], batch, transposed);
            // Nothing promises that a 16-bit bias is added before the product is rounded.
            for (float& value : product.data) value = round_to(dtype, value);
            return in.size() == 3 ? add(product, in[2]) : product;
        };
        Local::launch(pack, workspace, stream);
    }

    static int64_t batch_of(const atb::TensorDesc& desc) { return desc.shape.dimNum == 3 ? desc.shape.dims[0] : 1; }

    const LinearParam param_;
};

class Add final : public Local {
public:
    Add() : Local("ELEWISE_ADD", 2, [](Inputs& in) { return add(in[0], in[1]); }) {}

private:
    atb::Status infer(const Descs& inputs, Descs& outputs, bool) const override {
        const atb::Dims &x = inputs[0].shape, &y = inputs[1].shape;
        if (!is_float(inputs[0].dtype) || inputs[1].dtype != inputs[0].dtype)
            return atb::ERROR_INVALID_TENSOR_INI_MATCH;
        STAND_IN_REQUIRE(x.dimNum == y.dimNum, "the stand-in adds tensors of equally many dimensions only");
        bool fits = (y.dims[0] == 1 || y.dims[0] == x.dims[0]) && std::equal(x.dims + 1, x.dims + x.dimNum, y.dims + 1);
        outputs[0] = inputs[0];
        return fits ? atb::NO_ERROR : atb::ERROR_INVALID_TENSOR_DIM;
    }
};

class Relu final : public Local {
public:
    Relu() : Local("ACTIVATION_RELU", 1, map([](float x) { return x < 0 ? 0 : x; })) {}

private:
    atb::Status infer(const Descs& inputs, Descs& outputs, bool for_setup) const override {
        return inputs[0].dtype == ACL_FLOAT16 ? atb::ERROR_INVALID_TENSOR_INI_MATCH
                                              : Local::infer(inputs, outputs, for_setup);
    }
};

// These forms keep their digits in the negative tail, which a norm may magnify.
float gelu(float x) { return x * std::erfc(-x * float(M_SQRT1_2)) / 2; }

float gelu_tanh(float x) { return x / (1 + std::exp(-2 * std::sqrt(float(M_2_PI)) * (x + 0.044715f * x * x * x))); }

Values softmax(Local::Inputs& inputs) {
    Values& values = inputs[0];
    for (float* row = values.data.data(); row != values.data.data() + values.data.size(); row += values.cols) {
        float largest = *std::max_element(row, row + values.cols), sum = 0;
        for (size_t col = 0; col < values.cols; col++) sum += row[col] = std::exp(row[col] - largest);
        for (size_t col = 0; col < values.cols; col++) row[col] /= sum;
    }
    return values;
}

}  // namespace
}  // namespace stand_in::ascend

namespace atb {

namespace npu = stand_in::ascend;

template <>
Status CreateOperation(const infer::LinearParam& param, Operation** operation) {
    if (Status status = npu::enter_atb("CreateOperation")) return status;
    if (!npu::all_zero(param.rsv) || (param.enAccum && (param.hasBias || !npu::is_a2_or_a3())))
        return ERROR_INVALID_PARAM;
    STAND_IN_REQUIRE(param.outDataType == ACL_DT_UNDEFINED && !param.transposeA,
                     "the stand-in's Linear has no quantisation and no transposed x");
    *operation = new npu::Linear(param);
    return NO_ERROR;
}

template <>
Status CreateOperation(const infer::ElewiseParam& param, Operation** operation) {
    if (Status status = npu::enter_atb("CreateOperation")) return status;
    STAND_IN_REQUIRE(param.elewiseType == infer::ElewiseParam::ELEWISE_ADD, "the stand-in lacks Elewise type %d",
                     param.elewiseType);
    *operation = new npu::Add;
    return NO_ERROR;
}

template <>
Status CreateOperation(const infer::ActivationParam& param, Operation** operation) {
    if (Status status = npu::enter_atb("CreateOperation")) return status;
    if (param.activationType == infer::ACTIVATION_RELU && strncmp(aclrtGetSocName(), "Ascend950", 9) == 0)
        return ERROR_INVALID_PARAM;
    auto gelu = npu::map(param.geluMode == infer::ActivationParam::TANH_MODE ? npu::gelu_tanh : npu::gelu);
    switch (param.activationType) {
        case infer::ACTIVATION_RELU: *operation = new npu::Relu; return NO_ERROR;
        case infer::ACTIVATION_GELU: *operation = new npu::Local("ACTIVATION_GELU", 1, gelu); return NO_ERROR;
        default: stand_in::violation("the stand-in lacks Activation type %d", param.activationType);
    }
}

template <>
Status CreateOperation(const infer::SoftmaxParam& param, Operation** operation) {
    if (Status status = npu::enter_atb("CreateOperation")) return status;
    STAND_IN_REQUIRE(param.axes.size() == 1 && param.axes[0] == -1, "the stand-in's Softmax is along the last axis");
    *operation = new npu::Local("Softmax", 1, npu::softmax);
    return NO_ERROR;
}

}  // namespace atb
