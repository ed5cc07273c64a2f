// The stand-in libopapi's operators on whole rows: the RMSNorms and SwiGLU. Where Huawei's releases, chips or
// tilings differ, these take the fewest operands and round the most.
#include <cmath>
#include <optional>

#include "aclnn.h"

namespace {

constexpr int kTilingError = 561002;
// What each of their tilings asks for, whatever the shape.
constexpr uint64_t kWorkspaceBytes = 16 << 20;

int plan(aclOpExecutor planned, uint64_t* bytes, aclOpExecutor** executor) {
    const char* chip = aclrtGetSocName();
    STAND_IN_REQUIRE(is_a2_or_a3() || strncmp(chip, "Ascend950", 9) == 0, "%s is absent or limited on an %s",
                     planned.name, chip);
    for (auto* operands : {&planned.inputs, &planned.outputs})
        for (const aclTensor& operand : *operands)
            STAND_IN_REQUIRE(operand.dense(), "%s takes no strided tensor", planned.name);
    return hand_over(std::move(planned), bytes, executor);
}

bool alike(const aclTensor& a, const aclTensor& b) { return a.type == b.type && a.rank == b.rank && same_shape(a, b); }

// `out` is the norm of `x`, or of `x + term`, which then goes to `sum`.
struct Norm {
    const char* name;
    aclTensor x, gamma, out, rstd;
    double eps;
    std::optional<aclTensor> term = {}, sum = {};

    int check() const {
        if (!is_float(x.type) || gamma.type != x.type || rstd.type != ACL_FLOAT || !alike(x, out))
            return kInvalidParameter;
        if (term && !(alike(x, *term) && alike(x, *sum))) return kInvalidParameter;
        if (!(eps >= 0) || x.rank < 2 || gamma.rank > x.rank || rstd.rank != x.rank) return kTilingError;
        // All of gamma's dimensions are normed over, even those of extent 1.
        for (size_t axis = 0; axis < 3; axis++) {
            bool is_normed = axis >= 3 - gamma.rank;
            if (is_normed ? gamma.dims[axis] != x.dims[axis] || rstd.dims[axis] != 1 : rstd.dims[axis] != x.dims[axis])
                return kTilingError;
        }
        return ACL_SUCCESS;
    }

    void operator()() const {
        Values values = x.load(name), weights = gamma.load(name), factors(rstd.count(), 1);
        if (term) {
            Values terms = term->load(name);
            for (size_t index = 0; index < values.data.size(); index++) values.data[index] += terms.data[index];
            sum->store(values, name);
            // Some bf16 kernels of the A2 and A3, and those of the 950, go on with the unrounded sum.
            if (x.type == ACL_FLOAT16 && is_a2_or_a3()) values = sum->load(name);
        }
        size_t width = gamma.count();
        for (size_t row = 0; row < factors.rows; row++) {
            float* elements = values.data.data() + row * width;
            double squares = 0;
            for (size_t col = 0; col < width; col++) squares += elements[col] * elements[col];
            float factor = factors.data[row] = 1 / std::sqrt(float(squares) / width + float(eps));
            for (size_t col = 0; col < width; col++)
                elements[col] = round_to(x.dtype(), elements[col] * factor) * weights.data[col];
        }
        out.store(values, name), rstd.store(factors, name);
    }
};

int plan_norm(const Norm& norm, std::vector<aclTensor> inputs, std::vector<aclTensor> outputs, uint64_t* bytes,
              aclOpExecutor** executor) {
    if (int status = norm.check()) return status;
    return plan({norm.name, std::move(inputs), std::move(outputs), norm, kWorkspaceBytes}, bytes, executor);
}

}  // namespace

extern "C" {

OPERATOR(aclnnRmsNorm, const aclTensor* x, const aclTensor* gamma, double eps, const aclTensor* out,
         const aclTensor* rstd) {
    if (!rstd) return kNullParameter;
    return plan_norm({"aclnnRmsNorm", *x, *gamma, *out, *rstd, eps}, {*x, *gamma}, {*out, *rstd}, bytes, executor);
}

OPERATOR(aclnnAddRmsNorm, const aclTensor* x, const aclTensor* y, const aclTensor* gamma, double eps, aclTensor* out,
         aclTensor* rstd, aclTensor* sum) {
    if (!rstd || !sum) return kNullParameter;
    Norm norm{"aclnnAddRmsNorm", *x, *gamma, *out, *rstd, eps, *y, *sum};
    return plan_norm(norm, {*x, *y, *gamma}, {*out, *rstd, *sum}, bytes, executor);
}

OPERATOR(aclnnInplaceAddRmsNorm, aclTensor* x, aclTensor* y, const aclTensor* gamma, double eps,
         const aclTensor* rstd) {
    if (!rstd) return kNullParameter;
    Norm norm{"aclnnInplaceAddRmsNorm", *x, *gamma, *x, *rstd, eps, *y, *y};
    return plan_norm(norm, {*gamma}, {*x, *y, *rstd}, bytes, executor);
}

OPERATOR(aclnnSwiGlu, const aclTensor* input, int64_t axis, const aclTensor* output) {
    const char* name = "aclnnSwiGlu";
    STAND_IN_REQUIRE(axis == -1, "the stand-in's aclnnSwiGlu halves the last axis");
    aclTensor x = *input, out = *output, doubled = out;
    doubled.dims[2] *= 2;
    if (!is_float(x.type) || !alike(x, doubled)) return kInvalidParameter;
    auto compute = [=] {
        Values whole = x.load(name), gated(whole.rows, whole.cols / 2);
        for (size_t row = 0; row < gated.rows; row++)
            for (size_t col = 0; col < gated.cols; col++) {
                float gate = whole.at(row, col);
                gated.at(row, col) = gate / (1 + std::exp(-gate)) * whole.at(row, gated.cols + col);
            }
        out.store(gated, name);
    };
    return plan({name, {x}, {out}, compute, kWorkspaceBytes}, bytes, executor);
}

}  // extern "C"
