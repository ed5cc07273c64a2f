// The stand-in libnnopbase, and libopapi's copies, element-wise operators and reductions.
#include "aclnn.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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

// An operator that would promote integers, or round a quotient, is given floats of one dtype here.
template <class Function>
int plan_float_map(const char* name, aclTensor x, aclTensor out, Function function, uint64_t* bytes,
                   aclOpExecutor** executor) {
    if (!is_float(x.type) || out.type != x.type) return kInvalidParameter;
    return plan_map(name, x, out, function, bytes, executor);
}

template <class Function>
int plan_pairs(const char* name, aclTensor x, aclTensor y, aclTensor out, Function function, uint64_t* bytes,
               aclOpExecutor** executor) {
    for (int axis = 0; axis < 3; axis++)
        if (out.dims[axis] != std::max(x.dims[axis], y.dims[axis])) return kInvalidParameter;
    if (!is_float(x.type) || !is_float(y.type) || !broadcast(x, out) || !broadcast(y, out)) return kInvalidParameter;
    auto compute = [=] {
        Values values = x.load(name), others = y.load(name);
        for (size_t index = 0; index < values.data.size(); index++)
            values.data[index] = function(values.data[index], others.data[index]);
        out.store(values, name);
    };
    return plan(name, {x, y}, out, compute, bytes, executor);
}

template <class Function>
int plan_reduction(const char* name, aclTensor x, const aclIntArray& axes, bool keep, aclTensor out, float start,
                   Function function, uint64_t* bytes, aclOpExecutor** executor) {
    STAND_IN_REQUIRE(keep && axes.values == std::vector{int64_t(x.rank) - 1}, "%s: only the last axis, kept", name);
    aclTensor column = x;
    column.dims[2] = 1;
    if (!is_float(x.type) || out.rank != x.rank || !same_shape(column, out)) return kInvalidParameter;
    auto compute = [=] {
        Values values = x.load(name), results(values.rows, 1);
        for (size_t row = 0; row < values.rows; row++) {
            const float* first = &values.at(row, 0);
            results.data[row] = std::accumulate(first, first + values.cols, start, function);
        }
        out.store(results, name);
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
    bool tiled = format == ACL_FORMAT_FRACTAL_NZ;
    STAND_IN_REQUIRE(rank >= 1 && rank <= 3 && (tiled || (format == ACL_FORMAT_ND && storage_rank == 1)),
                     "the stand-in's tensors have 1 to 3 dimensions, and are tiled or in flat storage");
    STAND_IN_REQUIRE(
        !tiled || (dtype == ACL_INT8 && rank == 2 && strides[0] == dims[1] && storage_rank == 4 &&
                   storage[0] * 32 == dims[1] && storage[1] * 16 == dims[0] && storage[2] == 16 && storage[3] == 32),
        "aclCreateTensor: the stand-in's FRACTAL_NZ is a matrix of whole int8 tiles");
    int64_t stored = std::accumulate(storage, storage + storage_rank, int64_t{1}, std::multiplies());
    auto* tensor = new aclTensor{uintptr_t(data) + offset * bytes_of(dtype), dtype, rank};
    STAND_IN_REQUIRE(tensor->address % bytes_of(dtype) == 0, "aclCreateTensor: the address is not aligned");
    tensor->tiled = tiled;
    std::copy_n(dims, rank, tensor->dims + 3 - rank);
    std::copy_n(strides, rank, tensor->strides + 3 - rank);
    STAND_IN_REQUIRE(tensor->count() > 0 && tensor->region().span() <= (stored - offset) * bytes_of(dtype),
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
    auto* scalar = new aclScalar{dtype, dtype == ACL_FLOAT ? read_number(dtype, value) : NAN, {}};
    memcpy(scalar->bits, value, bytes_of(dtype));
    return scalar;
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t size) {
    count("live handles");
    return new aclIntArray{{values, values + size}};
}

int aclDestroyIntArray(const aclIntArray* array) {
    delete array;
    count("live handles", -1);
    return ACL_SUCCESS;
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
    auto copy_bits = [=] { to.set_bits(from.bits(name).data(), name); };
    return plan(name, {from}, to, copy_bits, bytes, executor);
}

OPERATOR(aclnnInplaceFillScalar, aclTensor* target, const aclScalar* scalar) {
    const char* name = "aclnnInplaceFillScalar";
    auto fill = [name, to = *target, value = scalar->value] {
        to.for_each(name, [&](char* element, size_t, size_t) { write_number(to.type, value, element); });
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

OPERATOR(aclnnAbs, const aclTensor* x, aclTensor* out) {
    return plan_float_map("aclnnAbs", *x, *out, [](float x) { return std::fabs(x); }, bytes, executor);
}

OPERATOR(aclnnRound, const aclTensor* x, aclTensor* out) {
    return plan_float_map("aclnnRound", *x, *out, [](float x) { return std::nearbyint(x); }, bytes, executor);
}

OPERATOR(aclnnFloor, const aclTensor* x, aclTensor* out) {
    return plan_float_map("aclnnFloor", *x, *out, [](float x) { return std::floor(x); }, bytes, executor);
}

// The manual promises nothing for a NaN here or in aclnnAmax, so both lose it.
OPERATOR(aclnnClamp, const aclTensor* x, const aclScalar* least, const aclScalar* most, aclTensor* out) {
    auto clamp = [low = least->value, high = most->value](float x) { return std::fmin(std::fmax(x, low), high); };
    return plan_float_map("aclnnClamp", *x, *out, clamp, bytes, executor);
}

OPERATOR(aclnnNanToNum, const aclTensor* x, float nan, float infinity, float minus_infinity, aclTensor* out) {
    auto mend = [=](float x) { return std::isfinite(x) ? x : std::isnan(x) ? nan : x > 0 ? infinity : minus_infinity; };
    return plan_float_map("aclnnNanToNum", *x, *out, mend, bytes, executor);
}

OPERATOR(aclnnBitwiseAndScalar, const aclTensor* input, const aclScalar* scalar, aclTensor* output) {
    const char* name = "aclnnBitwiseAndScalar";
    aclTensor x = *input, out = *output;
    // With another dtype, the real one promotes the tensor to the scalar's.
    if (is_float(x.type) || scalar->type != x.type || out.type != x.type || !same_shape(x, out))
        return kInvalidParameter;
    auto compute = [=, mask = *scalar, size = x.element_bytes()] {
        std::vector<char> bits = x.bits(name);
        for (size_t index = 0; index < bits.size(); index++) bits[index] &= mask.bits[index % size];
        out.set_bits(bits.data(), name);
    };
    return plan(name, {x}, out, compute, bytes, executor);
}

OPERATOR(aclnnMul, const aclTensor* x, const aclTensor* y, aclTensor* out) {
    return plan_pairs("aclnnMul", *x, *y, *out, std::multiplies(), bytes, executor);
}

OPERATOR(aclnnDiv, const aclTensor* x, const aclTensor* y, aclTensor* out) {
    return plan_pairs("aclnnDiv", *x, *y, *out, std::divides(), bytes, executor);
}

OPERATOR(aclnnAdd, const aclTensor* x, const aclTensor* y, const aclScalar* alpha, aclTensor* out) {
    auto add = [factor = alpha->value](float x, float y) { return x + factor * y; };
    return plan_pairs("aclnnAdd", *x, *y, *out, add, bytes, executor);
}

OPERATOR(aclnnAmax, const aclTensor* x, const aclIntArray* axes, bool keep, aclTensor* out) {
    if (out->type != x->type) return kInvalidParameter;
    auto larger = [](float a, float b) { return std::fmax(a, b); };
    return plan_reduction("aclnnAmax", *x, *axes, keep, *out, -INFINITY, larger, bytes, executor);
}

OPERATOR(aclnnReduceSum, const aclTensor* x, const aclIntArray* axes, bool keep, aclDataType dtype, aclTensor* out) {
    if (out->type != dtype) return kInvalidParameter;
    return plan_reduction("aclnnReduceSum", *x, *axes, keep, *out, 0, std::plus(), bytes, executor);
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
