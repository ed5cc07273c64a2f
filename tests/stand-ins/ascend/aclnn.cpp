// The stand-in libnnopbase, and libopapi's copies and element-wise operators.
#include "aclnn.h"

#include <algorithm>
#include <cmath>

struct aclScalar {
    float value;
};

int stand_in::ascend::hand_over(aclOpExecutor planned, uint64_t* bytes, aclOpExecutor** executor) {
    std::vector<aclTensor> others = planned.inputs;
    for (const aclTensor& output : planned.outputs) {
        for (const aclTensor& other : others)
            STAND_IN_REQUIRE(!other.region().overlaps(output.region()), "%s: an output overlaps another operand",
                             planned.name);
        others.push_back(output);
    }
    *bytes = planned.workspace_bytes;
    *executor = new aclOpExecutor(std::move(planned));
    count("live handles");
    return ACL_SUCCESS;
}

int stand_in::ascend::execute(const char* name, void* workspace, uint64_t bytes, aclOpExecutor* planned,
                              aclrtStream stream) {
    std::unique_ptr<aclOpExecutor> executor(planned);
    count("live handles", -1);
    if (int injected = enter(name)) return injected;
    STAND_IN_REQUIRE(strcmp(name, executor->name) == 0, "%s is given an executor of %s", name, executor->name);
    STAND_IN_REQUIRE(bytes >= executor->workspace_bytes, "%s is given too little workspace", name);
    Region scratch = Region::flat(workspace, executor->workspace_bytes);
    // Overwriting all of a norm's 16 MiB would take most of a test's time.
    Region start = Region::flat(workspace, std::min<uint64_t>(executor->workspace_bytes, 256 << 10));
    Work work{name, {}, {scratch}, [=, compute = executor->compute] {
                  scribble(start, name);
                  compute();
                  return true;
              }};
    for (const aclTensor& input : executor->inputs) work.reads.push_back(input.region());
    for (const aclTensor& output : executor->outputs) work.writes.push_back(output.region());
    submit(stream, std::move(work));
    return ACL_SUCCESS;
}

namespace {

// Stretches extents of 1. Returns whether the shapes then agree.
bool broadcast(aclTensor& tensor, const aclTensor& like) {
    for (int axis = 0; axis < 3; axis++) {
        if (tensor.dims[axis] == like.dims[axis]) continue;
        if (tensor.dims[axis] != 1) return false;
        tensor.dims[axis] = like.dims[axis], tensor.strides[axis] = 0;
    }
    return true;
}

// As in the real library, each operand that is strided or converted passes through the workspace.
int plan(const char* name, std::vector<aclTensor> inputs, const aclTensor& output, std::function<void()> compute,
         uint64_t* bytes, aclOpExecutor** executor) {
    size_t copies = !output.dense();
    for (const aclTensor& input : inputs) copies += !input.dense() || input.type != output.type;
    uint64_t workspace = copies * output.count() * output.element_bytes();
    return hand_over({name, std::move(inputs), {output}, std::move(compute), workspace}, bytes, executor);
}

template <class Function>
int plan_map(const char* name, aclTensor x, aclTensor out, Function function, uint64_t* bytes,
             aclOpExecutor** executor) {
    if (!same_shape(x, out)) return kInvalidParameter;
    auto compute = [=] {
        Values values = x.load(name);
        for (float& value : values.data) value = function(value);
        out.store(values, name);
    };
    return plan(name, {x}, out, compute, bytes, executor);
}

int plan_triangle(const char* name, aclTensor matrices, int64_t diagonal, bool lower, uint64_t* bytes,
                  aclOpExecutor** executor) {
    auto compute = [=] {
        matrices.for_each(name, [&](char* element, int64_t row, int64_t col) {
            if (lower ? col - row > diagonal : col - row < diagonal) encode(matrices.dtype(), 0, element);
        });
    };
    return plan(name, {}, matrices, compute, bytes, executor);
}

}  // namespace

extern "C" {

aclTensor* aclCreateTensor(const int64_t* dims, uint64_t rank, aclDataType dtype, const int64_t* strides,
                           int64_t offset, aclFormat format, const int64_t* storage, uint64_t storage_rank,
                           void* data) {
    STAND_IN_REQUIRE(rank >= 1 && rank <= 3 && format == ACL_FORMAT_ND && storage_rank == 1,
                     "the stand-in's tensors are ND, of 1 to 3 dimensions, in flat storage");
    auto* tensor = new aclTensor{uintptr_t(data) + offset * bytes_of(dtype), dtype, rank};
    STAND_IN_REQUIRE(tensor->address % bytes_of(dtype) == 0, "aclCreateTensor: the address is not aligned");
    std::copy_n(dims, rank, tensor->dims + 3 - rank);
    std::copy_n(strides, rank, tensor->strides + 3 - rank);
    STAND_IN_REQUIRE(tensor->count() > 0 && tensor->region().span() <= (storage[0] - offset) * bytes_of(dtype),
                     "aclCreateTensor: the view is empty, or exceeds its storage");
    count("live handles");
    return tensor;
}

int aclDestroyTensor(const aclTensor* tensor) {
    delete tensor;
    count("live handles", -1);
    return ACL_SUCCESS;
}

aclScalar* aclCreateScalar(void* value, aclDataType dtype) {
    count("live handles");
    return new aclScalar{decode(to_dtype(dtype), value)};
}

int aclDestroyScalar(const aclScalar* scalar) {
    delete scalar;
    count("live handles", -1);
    return ACL_SUCCESS;
}

OPERATOR(aclnnInplaceCopy, aclTensor* target, const aclTensor* source) {
    const char* name = "aclnnInplaceCopy";
    aclTensor from = *source, to = *target;
    if (!broadcast(from, to)) return kInvalidParameter;
    if (from.type != to.type) return plan_map(name, from, to, [](float x) { return x; }, bytes, executor);
    auto copy_bits = [=, size = to.element_bytes()] {
        std::vector<char> bits(to.count() * size);
        char* next = bits.data();
        from.for_each(name, [&](char* element, size_t, size_t) { memcpy(next, element, size), next += size; });
        next = bits.data();
        to.for_each(name, [&](char* element, size_t, size_t) { memcpy(element, next, size), next += size; });
    };
    return plan(name, {from}, to, copy_bits, bytes, executor);
}

OPERATOR(aclnnInplaceFillScalar, aclTensor* target, const aclScalar* scalar) {
    const char* name = "aclnnInplaceFillScalar";
    auto fill = [name, to = *target, value = scalar->value] {
        to.for_each(name, [&](char* element, size_t, size_t) { encode(to.dtype(), value, element); });
    };
    return plan(name, {}, *target, fill, bytes, executor);
}

OPERATOR(aclnnInplaceTril, const aclTensor* matrices, int64_t diagonal) {
    return plan_triangle("aclnnInplaceTril", *matrices, diagonal, true, bytes, executor);
}

OPERATOR(aclnnInplaceTriu, aclTensor* matrices, int64_t diagonal) {
    return plan_triangle("aclnnInplaceTriu", *matrices, diagonal, false, bytes, executor);
}

OPERATOR(aclnnSigmoid, const aclTensor* x, aclTensor* out) {
    return plan_map("aclnnSigmoid", *x, *out, [](float x) { return 1 / (1 + std::exp(-x)); }, bytes, executor);
}

OPERATOR(aclnnRelu, const aclTensor* x, const aclTensor* out) {
    return plan_map("aclnnRelu", *x, *out, [](float x) { return x < 0 ? 0 : x; }, bytes, executor);
}

OPERATOR(aclnnMuls, const aclTensor* x, const aclScalar* scalar, aclTensor* out) {
    return plan_map("aclnnMuls", *x, *out, [factor = scalar->value](float x) { return x * factor; }, bytes, executor);
}

OPERATOR(aclnnAdds, const aclTensor* x, const aclScalar* other, const aclScalar* alpha, aclTensor* out) {
    auto add = [term = alpha->value * other->value](float x) { return x + term; };
    return plan_map("aclnnAdds", *x, *out, add, bytes, executor);
}

OPERATOR(aclnnLeakyRelu, const aclTensor* x, const aclScalar* scalar, aclTensor* out) {
    auto leak = [slope = scalar->value](float x) { return x > 0 ? x : slope * x; };
    return plan_map("aclnnLeakyRelu", *x, *out, leak, bytes, executor);
}

OPERATOR(aclnnMul, const aclTensor* left, const aclTensor* right, aclTensor* product) {
    const char* name = "aclnnMul";
    aclTensor x = *left, y = *right, out = *product;
    if (!broadcast(x, out) || !broadcast(y, out)) return kInvalidParameter;
    auto compute = [=] {
        Values values = x.load(name), factors = y.load(name);
        for (size_t index = 0; index < values.data.size(); index++) values.data[index] *= factors.data[index];
        out.store(values, name);
    };
    return plan(name, {x, y}, out, compute, bytes, executor);
}

OPERATOR(aclnnMatmul, const aclTensor* left, const aclTensor* right, aclTensor* product, int8_t math) {
    const char* name = "aclnnMatmul";
    aclTensor a = *left, b = *right, out = *product;
    STAND_IN_REQUIRE(math == 0, "aclnnMatmul may drop precision with cubeMathType %d", math);
    bool fits = a.dims[2] == b.dims[1] && out.dims[1] == a.dims[1] && out.dims[2] == b.dims[2] &&
                a.dims[0] == out.dims[0] && b.dims[0] == out.dims[0];
    if (!fits || a.type != b.type || a.type != out.type) return kInvalidParameter;
    auto compute = [=] { out.store(multiply_stacks(a.load(name), b.load(name), out.dims[0], false), name); };
    return plan(name, {a, b}, out, compute, bytes, executor);
}

}  // extern "C"
