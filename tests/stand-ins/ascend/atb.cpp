// The stand-in libatb's contexts, and the life of its operations.
#include "atb.h"

#include <atb/utils.h>

#include <atomic>
#include <mutex>

namespace stand_in::ascend {
namespace {

class Context final : public atb::Context {
public:
    atb::Status SetExecuteStream(aclrtStream stream) override { return stream_ = stream, atb::NO_ERROR; }
    aclrtStream GetExecuteStream() const override { return stream_; }
    atb::Status SetAsyncTilingCopyStatus(bool) override { unmodelled(); }
    bool GetAsyncTilingCopyStatus() const override { unmodelled(); }
    atb::Status SetExecuteStreams(const std::vector<aclrtStream>&) override { unmodelled(); }
    std::vector<aclrtStream> GetExecuteStreams() override { unmodelled(); }
    atb::Status SetExecuteType(atb::ExecuteType) override { unmodelled(); }
    atb::ExecuteType GetExecuteType() override { unmodelled(); }

    const int device = current_device("CreateContext");
    // Stands for the tiling buffers, which queued kernels read.
    void* const memory = allocate(device, 96 << 20);
    int operations = 0;
    std::mutex in_use;

private:
    [[noreturn]] static void unmodelled() { violation("a method of atb::Context that the stand-in lacks is called"); }
    aclrtStream stream_ = nullptr;
};

// Contexts have no locks of their own.
std::unique_lock<std::mutex> use(atb::Context* base, const char* user) {
    STAND_IN_REQUIRE(base, "%s is given no context", user);
    auto& context = static_cast<Context&>(*base);
    STAND_IN_REQUIRE(context.device == current_device(user), "%s is called on another device than its context's", user);
    std::unique_lock lock(context.in_use, std::try_to_lock);
    STAND_IN_REQUIRE(lock.owns_lock(), "%s: two threads use one atb::Context", user);
    return lock;
}

uint64_t bytes_of(const atb::TensorDesc& desc) {
    int size = desc.dtype == ACL_INT8                                ? 1
               : desc.dtype == ACL_FLOAT16 || desc.dtype == ACL_BF16 ? 2
               : desc.dtype == ACL_INT64                             ? 8
                                                                     : 4;
    return desc.shape.dimNum == 0 ? 0 : rows_of(desc) * cols_of(desc) * size;
}

Descs descs_of(const atb::SVector<atb::Tensor>& tensors) {
    Descs descs;
    for (auto& tensor : tensors) descs.push_back(tensor.desc);
    return descs;
}

}  // namespace

int64_t rows_of(const atb::TensorDesc& desc) {
    int64_t rows = 1;
    for (size_t axis = 0; axis + 1 < desc.shape.dimNum; axis++) rows *= desc.shape.dims[axis];
    return rows;
}

Matrix matrix_of(const atb::Tensor& tensor) {
    size_t cols = cols_of(tensor.desc);
    STAND_IN_REQUIRE(tensor.desc.format == ACL_FORMAT_ND, "the stand-in computes on ND tensors only");
    return {uintptr_t(tensor.deviceData), to_dtype(tensor.desc.dtype), size_t(rows_of(tensor.desc)), cols, cols};
}

bool same_shape(const atb::TensorDesc& a, const atb::TensorDesc& b) {
    return std::equal(a.shape.dims, a.shape.dims + a.shape.dimNum, b.shape.dims, b.shape.dims + b.shape.dimNum);
}

atb::Status enter_atb(const char* function) {
    int injected = enter(function);
    if (injected < 0) throw std::runtime_error("a fault that the test injected");
    return injected;
}

Operation::Operation(const char* name, uint32_t inputs, uint32_t outputs)
    : name_(name), inputs_(inputs), outputs_(outputs) {
    count("creations");
    count("live handles");
}

Operation::~Operation() {
    if (context_) static_cast<Context*>(context_)->operations--;
    count("live handles", -1);
}

atb::Status Operation::check_inputs(const Descs& inputs) const {
    if (inputs.size() != inputs_) return atb::ERROR_INVALID_IN_TENSOR_NUM;
    for (size_t index = 0; index < inputs.size(); index++) {
        const atb::Dims& shape = inputs[index].shape;
        bool may_be_absent = index == 2 && inputs.size() > 3;
        if (shape.dimNum > atb::MAX_DIM || (shape.dimNum == 0 && !may_be_absent))
            return atb::ERROR_INVALID_TENSOR_DIM_NUM;
        if (std::any_of(shape.dims, shape.dims + shape.dimNum, [](int64_t extent) { return extent <= 0; }))
            return atb::ERROR_INVALID_TENSOR_SIZE;
    }
    return atb::NO_ERROR;
}

void Operation::check_thread(const char* user) {
    // The system's own ids are used again.
    static std::atomic<uint64_t> threads;
    thread_local const uint64_t own = ++threads;
    if (thread_ == 0) thread_ = own;
    STAND_IN_REQUIRE(thread_ == own || !is_bound_to_thread(), "%s of %s uses the tiling cache of another thread", user,
                     name_);
}

atb::Status Operation::InferShape(const Descs& inputs, Descs& outputs) const {
    if (atb::Status status = enter_atb("InferShape")) return status;
    if (atb::Status status = check_inputs(inputs)) return status;
    outputs.resize(outputs_);
    return infer(inputs, outputs, false);
}

atb::Status Operation::Setup(const atb::VariantPack& pack, uint64_t& workspace_bytes, atb::Context* context) {
    ready_ = false;
    if (atb::Status status = enter_atb("Setup")) return status;
    auto lock = use(context, "Setup");
    check_thread("Setup");
    Descs inputs = descs_of(pack.inTensors), expected;
    if (atb::Status status = check_inputs(inputs)) return status;
    if (pack.outTensors.size() != outputs_) return atb::ERROR_INVALID_IN_TENSOR_NUM;
    for (auto* tensors : {&pack.inTensors, &pack.outTensors})
        for (auto& tensor : *tensors)
            if (tensor.dataSize != bytes_of(tensor.desc)) return atb::ERROR_INVALID_TENSOR_SIZE;
    expected.resize(outputs_);
    if (atb::Status status = infer(inputs, expected, true)) return status;
    if (!same_shape(expected[0], pack.outTensors[0].desc)) return atb::ERROR_INVALID_TENSOR_DIM;
    if (atb::Status status = prepare(inputs, workspace_bytes)) return status;
    if (context_) static_cast<Context*>(context_)->operations--;
    static_cast<Context*>(context_ = context)->operations++;
    ready_ = true, set_up_for_ = inputs, workspace_bytes_ = workspace_bytes;
    return atb::NO_ERROR;
}

atb::Status Operation::Execute(const atb::VariantPack& pack, uint8_t* workspace, uint64_t workspace_bytes,
                               atb::Context* context) {
    if (atb::Status status = enter_atb("Execute")) return status;
    auto lock = use(context, "Execute");
    check_thread("Execute");
    aclrtStream stream = context->GetExecuteStream();
    if (!ready_ || !stream || workspace_bytes < workspace_bytes_) return atb::ERROR_INVALID_PARAM;
    if (pack.inTensors.size() != inputs_ || pack.outTensors.size() != outputs_) return atb::ERROR_INVALID_IN_TENSOR_NUM;
    for (size_t index = 0; index < inputs_; index++)
        if (pack.inTensors[index].dataSize != bytes_of(set_up_for_[index])) return atb::ERROR_INVALID_PARAM;
    if (atb::Status status = check_launch(pack)) return status;
    if (getenv("COC_STAND_IN_HOST_ONLY")) return atb::NO_ERROR;

    STAND_IN_REQUIRE(context == context_, "%s is executed in another context than it was set up in", name_);
    Descs inputs = descs_of(pack.inTensors), expected;
    for (size_t index = 0; index < inputs_; index++)
        STAND_IN_REQUIRE(same_shape(inputs[index], set_up_for_[index]), "%s runs with the shapes of a stale Setup",
                         name_);
    expected.resize(outputs_);
    STAND_IN_REQUIRE(infer(inputs, expected, false) == atb::NO_ERROR, "%s overruns an input that Setup did not check",
                     name_);
    for (size_t index = 0; index < outputs_; index++) {
        const atb::TensorDesc& given = pack.outTensors[index].desc;
        STAND_IN_REQUIRE(same_shape(expected[index], given) && expected[index].dtype == given.dtype,
                         "%s overruns output %zu, which Setup did not check", name_, index);
    }
    launch(pack, Region::flat(workspace, workspace_bytes_), stream);
    submit(stream,
           {"ATB's tiling", {Region::flat(static_cast<Context*>(context)->memory, 1)}, {}, [] { return true; }});
    return atb::NO_ERROR;
}

}  // namespace stand_in::ascend

namespace atb {

namespace npu = stand_in::ascend;

std::string Utils::GetAtbVersion() { return "stand-in"; }

Status CreateContext(Context** context) {
    if (Status status = npu::enter_atb("CreateContext")) return status;
    auto created = std::make_unique<npu::Context>();
    if (!created->memory) return ERROR_OUT_OF_DEVICE_MEMORY;
    *context = created.release();
    return NO_ERROR;
}

Status DestroyContext(Context* base) {
    npu::use(base, "DestroyContext");
    std::unique_ptr<npu::Context> context(static_cast<npu::Context*>(base));
    STAND_IN_REQUIRE(context->operations == 0, "a context is destroyed before its operations");
    return aclrtFree(context->memory) == ACL_SUCCESS ? NO_ERROR : ERROR_RT_FAIL;
}

Status DestroyOperation(Operation* operation) {
    delete operation;
    return npu::enter_atb("DestroyOperation");
}

}  // namespace atb
