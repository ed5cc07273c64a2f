// The stand-in libatb's LinearParallel, backend lcoc. It answers as ATB's host code of CANN 9.1 does
// (see atb-sys/tests/statuses.tsv), and ends the process where the real kernel would go wrong in silence.
#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <sstream>

#include "atb_quant.h"

namespace stand_in::ascend {
namespace {

using Param = atb::infer::LinearParallelParam;

enum Type { kAllReduce, kReduceScatter, kAllGather, kPure, kTwoDim, kMoeGather, kMoeScatter };

// Releases from 8.2.RC1 read this from what the 8.1.RC1 headers call the first reserved bytes.
struct MoeInfo {
    int16_t local_experts;
    int8_t ep_size, tp_size;
};

std::string describe(const Param& param) {
    MoeInfo moe;
    memcpy(&moe, param.rsv, sizeof moe);
    std::ostringstream text;
    text << "rank=" << param.rank << " rankSize=" << param.rankSize << " rankRoot=" << param.rankRoot
         << " backend=" << param.backend << " commMode=" << param.commMode << " type=" << param.type
         << " transWeight=" << param.transWeight << " hasResidual=" << param.hasResidual
         << " keepIntermediate=" << param.keepIntermediate << " twoDimTPInfo=" << param.twoDimTPInfo.agDim << ','
         << param.twoDimTPInfo.rsDim << ',' << int(param.twoDimTPInfo.innerDimIsAg) << " quantType=" << param.quantType
         << " quantGroupSize=" << param.quantGroupSize << " outDataType=" << param.outDataType
         << " moeInfo=" << moe.local_experts << ',' << int(moe.ep_size) << ',' << int(moe.tp_size)
         << " hcclComm=" << uintptr_t(param.hcclComm) << " rankTableFile=" << param.rankTableFile
         << " commDomain=" << param.commDomain;
    return text.str();
}

std::string describe(const atb::SVector<atb::Tensor>& tensors) {
    std::ostringstream text;
    for (auto& tensor : tensors)
        text << ' ' << rows_of(tensor.desc) << 'x' << cols_of(tensor.desc) << '@' << tensor.deviceData;
    return text.str();
}

template <class Line>
void log(Line line) {
    const char* path = getenv("COC_STAND_IN_ATB_LOG");
    if (!path) return;
    std::string text = line() + "\n";
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    STAND_IN_REQUIRE(write(file, text.data(), text.size()) == ssize_t(text.size()), "cannot write %s", path);
    close(file);
}

int64_t padded(int64_t cols) { return (cols + 255) / 256 * 256; }

// The elements of the aligned copy that the kernel makes of an operand.
int64_t copy_elements(const atb::TensorDesc& desc) {
    return cols_of(desc) % 256 == 0 ? 0 : rows_of(desc) * padded(cols_of(desc));
}

uint32_t count_inputs(const Param& param) {
    bool quantised = is_quantised(param), moe = int(param.type) >= kMoeGather;
    return 2 + (moe ? 2 + quantised : 2 * quantised) + param.hasResidual + is_per_token(param);
}

class LinearParallel final : public Operation {
public:
    explicit LinearParallel(const Param& param)
        : Operation("LinearParallel", count_inputs(param), 1 + param.keepIntermediate),
          param_(param),
          type_(Type(param.type)),
          gathering_(type_ == kAllGather ? param.rankSize
                     : type_ == kTwoDim  ? param.twoDimTPInfo.agDim
                                         : 1),
          summing_(type_ <= kReduceScatter ? param.rankSize
                   : type_ == kTwoDim      ? param.twoDimTPInfo.rsDim
                                           : 1) {}

private:
    bool quantised() const { return is_quantised(param_); }
    bool is_bound_to_thread() const override { return param_.backend != "lcoc"; }
    int64_t n_of(const atb::TensorDesc& weight) const {
        return weight.shape.dims[weight.shape.dimNum - 1 - param_.transWeight];
    }

    atb::Status infer(const Descs& inputs, Descs& outputs, bool for_setup) const override {
        STAND_IN_REQUIRE(param_.backend == "lcoc", "the stand-in has backend lcoc only");
        const atb::TensorDesc &x = inputs[0], &weight = inputs[1];
        if (type_ >= kMoeGather) {
            // Nothing compares the weight with x or with the number of experts.
            atb::TensorDesc& out = outputs[0] = x;
            out.shape.dims[0] = inputs[inputs.size() - 1].shape.dims[0], out.shape.dims[1] = n_of(weight);
            if (param_.outDataType != ACL_DT_UNDEFINED) out.dtype = param_.outDataType;
            return atb::NO_ERROR;
        }
        bool has_table = !quantised() && !param_.hasResidual && getenv("ATB_HOME_PATH");
        if (has_table && ((x.dtype != ACL_FLOAT16 && x.dtype != ACL_BF16) || weight.dtype != x.dtype))
            return atb::ERROR_INVALID_TENSOR_INI_MATCH;
        if (x.shape.dimNum < 2 || x.shape.dimNum > 3 || weight.shape.dimNum != 2)
            return atb::ERROR_INVALID_TENSOR_DIM_NUM;
        if (cols_of(x) != weight.shape.dims[param_.transWeight]) return atb::ERROR_INVALID_TENSOR_DIM;
        if (atb::Status status = quantised() ? check_quantised(param_, inputs, n_of(weight)) : 0) return status;
        if (type_ == kTwoDim && gathering_ * summing_ != param_.rankSize) return atb::ERROR_INVALID_PARAM;
        if (param_.hasResidual && !(for_setup && (type_ == kAllReduce || type_ == kPure))) {
            // With per-token scales, it is those that are checked.
            const atb::TensorDesc& bias = inputs[inputs.size() - 1];
            if (rows_of(bias) != 1 || cols_of(bias) != n_of(weight)) return atb::ERROR_INVALID_TENSOR_DIM;
        }
        atb::TensorDesc& out = outputs[0] = x;
        out.shape.dims[0] *= gathering_;
        if (param_.keepIntermediate) outputs[1] = out;
        out.shape.dims[out.shape.dimNum - 1] = n_of(weight);
        if (param_.outDataType != ACL_DT_UNDEFINED) out.dtype = param_.outDataType;
        if (type_ == kAllReduce) return atb::NO_ERROR;
        int64_t& scattered = out.shape.dims[type_ == kReduceScatter && out.shape.dims[0] == 1];
        if (scattered % summing_ != 0) return atb::ERROR_INVALID_TENSOR_DIM;
        scattered /= summing_;
        return atb::NO_ERROR;
    }

    atb::Status prepare(const Descs& inputs, uint64_t& workspace_bytes) override {
        bool threads = param_.commMode == atb::infer::COMM_MULTI_THREAD;
        if (!broken_ && !group_) group_ = lcoc_group(param_.commDomain.c_str(), param_.rank, param_.rankSize, threads);
        if ((broken_ = !group_)) return atb::ERROR_COMM_EMPTY;
        int32_t m = rows_of(inputs[0]), k = cols_of(inputs[0]), n = n_of(inputs[1]);
        if (param_.rankSize == 1 || !is_a2_or_a3() || m > 10'000'000 || std::max(k, n) > 100'000)
            return atb::ERROR_INVALID_SINGLE_OPERATION_PARAM;
        bool a2 = strncmp(aclrtGetSocName(), "Ascend910B", 10) == 0;
        if ((type_ == kAllGather && size_t(padded(k) * param_.rankSize * 512) >= buffer_bytes(*group_)) ||
            (type_ == kReduceScatter && param_.rankSize == 16 && a2) ||
            (type_ == kTwoDim && (m > 200'000 || std::max(k, n) > 32'768)))
            return atb::ERROR_RT_FAIL;
        workspace_bytes = 2 * (int64_t(int32_t(copy_elements(inputs[0]))) + int32_t(copy_elements(inputs[1])));
        if (quantised()) workspace_bytes = quantised_workspace(param_, inputs, n * int64_t{gathering_});
        return atb::NO_ERROR;
    }

    atb::Status check_launch(const atb::VariantPack& pack) const override {
        bool one_row = type_ == kReduceScatter && rows_of(pack.inTensors[0].desc) == 1;
        return one_row ? atb::ERROR_INVALID_SINGLE_OPERATION_PARAM : atb::NO_ERROR;
    }

    // The `size` ranks, `step` apart, that include this one.
    std::vector<int> ranks(int size, int step) const {
        std::vector<int> members;
        int first = param_.rank - param_.rank / step % size * step;
        for (int index = 0; index < size; index++) members.push_back(first + index * step);
        return members;
    }

    void add_float_product(const atb::VariantPack& pack, LcocCall& call) const {
        auto &in = pack.inTensors, &out = pack.outTensors;
        for (auto* tensors : {&in, &out})
            for (auto& tensor : *tensors)
                STAND_IN_REQUIRE(tensor.desc.dtype == in[0].desc.dtype && tensor.desc.dtype != ACL_FLOAT,
                                 "lcoc reads a tensor of dtype %d as 16-bit floats", tensor.desc.dtype);
        STAND_IN_REQUIRE(
            int64_t(call.workspace.row_bytes) == 2 * (copy_elements(in[0].desc) + copy_elements(in[1].desc)),
            "the size of lcoc's workspace overflowed");
        call.multiply = [stored = matrix_of(in[1]), transposed = param_.transWeight](const Values& x) {
            Values weight = stored.load("lcoc");
            return multiply(x, transposed ? weight.transposed() : weight);
        };
    }

    void launch(const atb::VariantPack& pack, Region workspace, aclrtStream stream) override {
        auto &in = pack.inTensors, &out = pack.outTensors;
        log([&] { return "execute " + describe(param_) + " in" + describe(in) + " out" + describe(out); });
        STAND_IN_REQUIRE(type_ <= kTwoDim, "the stand-in has no MoE kernels");
        if (type_ == kTwoDim) {
            int64_t widest = padded(std::max(cols_of(in[0].desc), cols_of(out[0].desc)));
            STAND_IN_REQUIRE(!param_.hasResidual, "lcoc's 2D kernel adds its bias out of bounds");
            STAND_IN_REQUIRE(widest * std::max(gathering_, summing_) <= 204'800,
                             "lcoc's 2D kernel overruns its buffer");
        }
        bool gather_inner = type_ != kTwoDim || param_.twoDimTPInfo.innerDimIsAg;
        LcocCall call{type_,
                      param_.rankSize,
                      ranks(gathering_, gather_inner ? 1 : summing_),
                      ranks(summing_, gather_inner ? gathering_ : 1),
                      type_ != kAllReduce,
                      numbers_of(in[0]),
                      {numbers_of(in[1]).region()},
                      nullptr,
                      matrix_of(out[0]),
                      workspace};
        if (quantised())
            add_quantised_product(param_, in, call);
        else
            add_float_product(pack, call);
        if (param_.hasResidual) call.bias = matrix_of(in[quantised() ? 4 : 2]);
        if (param_.keepIntermediate) call.gathered = matrix_of(out[1]);
        launch_lcoc(*group_, call, stream);
    }

    const Param param_;
    const Type type_;
    const int gathering_, summing_;
    LcocGroup* group_ = nullptr;
    bool broken_ = false;
};

bool is_valid(const Param& param) {
    int size = param.rankSize, type = param.type;
    bool own_group = !param.hcclComm && param.rankTableFile.empty();
    return all_zero(param.rsv, sizeof(MoeInfo)) && all_zero(param.twoDimTPInfo.rsv) && type >= 0 &&
           type <= kMoeScatter && std::min(param.rank, param.rankRoot) >= 0 &&
           std::max(param.rank, param.rankRoot) < size && (param.backend != "lcoc" || (size & (size - 1)) == 0) &&
           (!own_group || size <= visible_devices()) && (!param.keepIntermediate || type == kAllGather) &&
           param.commDomain.size() <= 128 && !(is_per_token(param) && type >= kReduceScatter && type <= kTwoDim);
}

}  // namespace
}  // namespace stand_in::ascend

namespace atb {

template <>
Status CreateOperation(const infer::LinearParallelParam& param, Operation** operation) {
    namespace npu = stand_in::ascend;
    if (Status status = npu::enter_atb("CreateOperation")) return status;
    npu::log([&] { return "create " + npu::describe(param); });
    if (!npu::is_valid(param)) return ERROR_INVALID_PARAM;
    *operation = new npu::LinearParallel(param);
    return NO_ERROR;
}

}  // namespace atb
