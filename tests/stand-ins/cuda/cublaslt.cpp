// cuBLASLt, in its default column-major order. Its algorithms use every freedom that the preferences leave:
// they rely on the promised alignment, scribble on the workspace, and add partial sums in the output's type.
// The kernel depends on the shape, and is loaded on its first launch.
//
// COC_STAND_IN_CUBLAS_VERSION sets the release whose rules for int8 and fp8 it has. With COC_STAND_IN_NO_ALGORITHMS=1
// it refuses every product, and with COC_STAND_IN_NO_CODE_ALGORITHMS=1 those of int8 and fp8.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

#include "code_products.h"
#include "common/arithmetic.h"
#include "driver.h"

using namespace stand_in;
using namespace stand_in::cuda;

struct cublasLtContext {
    int device;
};

namespace {

constexpr int kAlgorithms = 4;

struct Description {
    int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N, sm_count_target = 0;
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    uintptr_t bias = 0;
    bool is_integer = false;
    Scales scales[2] = {};
};

int version() { return setting("COC_STAND_IN_CUBLAS_VERSION", CUBLAS_VERSION); }

struct Layout {
    cudaDataType type;
    uint64_t rows, cols;
    int64_t ld;
    int32_t batch_count = 1;
    int64_t batch_stride = 0;

    bool has_codes() const { return type == CUDA_R_8I || type == CUDA_R_8F_E4M3; }
    DType dtype() const { return type == CUDA_R_16F ? DType::F16 : type == CUDA_R_16BF ? DType::BF16 : DType::F32; }
    size_t size() const { return has_codes() ? 1 : size_of(dtype()); }

    // Row-major memory holds the transpose.
    Region region(const void* pointer, int index) const {
        return {uintptr_t(pointer) + index * batch_stride * size(), rows * size(), cols, ld * size()};
    }
    Matrix stored(const void* pointer, int index) const {
        return {region(pointer, index).address, dtype(), cols, rows, size_t(ld)};
    }
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reduction_mask = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignment[4] = {256, 256, 256, 256};
};

struct Algorithm {
    uint64_t problem, workspace_bytes;
    uint32_t alignment[4], bias_alignment, splits, tile;
    bool sums_in_output_type;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

Handles<cublasLtHandle_t, cublasLtContext> handles("cuBLASLt handle");
Handles<cublasLtMatmulDesc_t, Description> descriptions("matmul description");
Handles<cublasLtMatrixLayout_t, Layout> layouts("matrix layout");
Handles<cublasLtMatmulPreference_t, Preference> preferences("preference");

template <class T>
cublasStatus_t set(T& field, const void* value, size_t bytes) {
    if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

template <class Handle, class Object>
cublasStatus_t create(Handles<Handle, Object>& all, Handle* handle, Object object) {
    count("creations");
    *handle = all.add(std::make_shared<Object>(object));
    return CUBLAS_STATUS_SUCCESS;
}

struct Problem {
    Description description;
    Layout a, b, c, d;

    bool has_bias() const { return description.epilogue == CUBLASLT_EPILOGUE_BIAS; }
    uint64_t inner() const { return description.transpose_a ? a.rows : a.cols; }

    cublasStatus_t validate() const {
        STAND_IN_REQUIRE(has_bias() || description.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
                         "cuBLASLt's activations promise nothing about NaN or accuracy");
        if ((description.transpose_a ? a.cols : a.rows) != d.rows ||
            (description.transpose_b ? b.rows : b.cols) != d.cols ||
            (description.transpose_b ? b.cols : b.rows) != inner() || c.rows != d.rows || c.cols != d.cols ||
            (has_bias() && !description.bias))
            return CUBLAS_STATUS_INVALID_VALUE;
        for (const Layout& layout : {a, b, c, d}) {
            if (layout.rows == 0 || layout.cols == 0 || layout.ld < int64_t(layout.rows) ||
                layout.batch_count != d.batch_count)
                return CUBLAS_STATUS_INVALID_VALUE;
            if (layout.ld > INT32_MAX || layout.cols > INT32_MAX) return CUBLAS_STATUS_NOT_SUPPORTED;
        }
        bool is_supported = a.type == b.type && c.type == d.type && description.is_integer == (a.type == CUDA_R_8I) &&
                            (a.type == CUDA_R_8I        ? takes_int8()
                             : a.type == CUDA_R_8F_E4M3 ? takes_fp8()
                                                        : takes_floats());
        return is_supported ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
    }

    // These three follow the tables and the requirements that NVIDIA lists under cublasLtMatmul.
    bool takes_floats() const {
        return a.type != CUDA_R_32I && (d.type == a.type || d.type == CUDA_R_32F) && !has_scales();
    }

    bool takes_int8() const {
        STAND_IN_REQUIRE(version() < 130000 || version() >= 130002, "int8 products can be wrong in this cuBLAS");
        bool is_too_long = d.cols > 65536 && version() >= 130002 && version() < 130200;
        return d.type == CUDA_R_32I && is_tn() && !has_bias() && !has_scales() && !is_too_long &&
               (a.ld | b.ld | d.ld | d.rows | inner()) % 4 == 0;
    }

    bool takes_fp8() const {
        int32_t of_a = description.scales[0].mode, of_b = description.scales[1].mode;
        bool is_hopper = architecture() == 90 && version() >= 120900;
        bool has_tensors = of_a == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F && of_b == of_a;
        bool has_vectors = of_a == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F && of_b == of_a;
        bool has_blocks = of_a == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F &&
                          of_b == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F && d.rows % 4 == 0 && d.cols % 8 == 0;
        return architecture() >= 89 && is_tn() && !d.has_codes() && d.type != CUDA_R_32I &&
               (has_tensors || (is_hopper && (has_vectors || has_blocks))) &&
               (a.ld | b.ld | inner() | d.ld * d.size() | d.rows * d.size()) % 16 == 0;
    }

    bool is_tn() const { return description.transpose_a && !description.transpose_b && d.batch_count == 1; }
    bool has_scales() const { return description.scales[0].address || description.scales[1].address; }
    DType bias_dtype() const { return a.type == CUDA_R_8F_E4M3 && d.type == CUDA_R_32F ? DType::BF16 : d.dtype(); }

    // An algorithm serves other extents too, as long as all stay as aligned as they were.
    uint64_t hash() const {
        uint64_t hash = description.transpose_a + 2 * description.transpose_b + 4 * description.epilogue +
                        64 * description.scales[0].mode;
        for (const Layout& l : {a, b, c, d})
            for (uint64_t field : {uint64_t(l.type), l.rows % 256, l.cols % 256, uint64_t(l.ld) % 256,
                                   uint64_t(l.batch_count > 1), uint64_t(l.batch_stride) % 256})
                hash = (hash ^ field) * 0x100000001b3;
        return hash;
    }
};

Problem problem_of(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
                   cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
    STAND_IN_REQUIRE(handles[handle]->device == current_device("cuBLASLt"), "a cuBLASLt handle of another device");
    return {*descriptions[description], *layouts[a], *layouts[b], *layouts[c], *layouts[d]};
}

uint32_t tile_for(uint64_t cols) { return (cols > 1) + (cols > 8) + (cols > 24) + (cols > 48); }

// On a GPU, loading a kernel can wait for all work there.
void load_kernel(const Problem& problem, const Algorithm& algorithm) {
    static std::mutex mutex;
    static auto& loaded =
        *new std::set<std::tuple<int, cudaDataType, cudaDataType, int32_t, int, int, bool, uint32_t, bool, bool, bool>>;
    bool aligned = *std::min_element(algorithm.alignment, algorithm.alignment + 4) >= 16;
    for (const Layout& layout : {problem.a, problem.b, problem.d}) aligned &= layout.ld * layout.size() % 16 == 0;
    const Description& description = problem.description;
    std::lock_guard lock(mutex);
    if (loaded
            .emplace(current_device("cuBLASLt"), problem.a.type, problem.d.type, description.scales[0].mode,
                     description.transpose_a, description.transpose_b, problem.has_bias(), algorithm.tile,
                     algorithm.splits > 1, problem.d.batch_count > 1, aligned)
            .second)
        count("kernel loads");
}

// Gives D's transpose, op(B)' op(A)', which is how row-major memory holds D.
Values product(const Problem& problem, const Algorithm& algorithm, Matrix a, Matrix b) {
    Values total(problem.d.cols, problem.d.rows);
    auto part = [](Matrix matrix, bool inner_is_rows, bool transpose, size_t start, size_t end) {
        matrix.address += start * (inner_is_rows ? matrix.pitch : 1) * size_of(matrix.dtype);
        (inner_is_rows ? matrix.rows : matrix.cols) = end - start;
        Values values = matrix.load("cublasLtMatmul");
        return transpose ? values.transposed() : values;
    };
    bool transpose_a = problem.description.transpose_a, transpose_b = problem.description.transpose_b;
    for (uint64_t split = 0; split < algorithm.splits; split++) {
        size_t start = problem.inner() * split / algorithm.splits,
               end = problem.inner() * (split + 1) / algorithm.splits;
        Values partial =
            multiply(part(b, transpose_b, transpose_b, start, end), part(a, !transpose_a, transpose_a, start, end));
        for (size_t i = 0; i < total.data.size(); i++)
            total.data[i] +=
                algorithm.sums_in_output_type ? round_to(problem.d.dtype(), partial.data[i]) : partial.data[i];
    }
    return total;
}

}  // namespace

size_t cublasLtGetVersion() { return version(); }
size_t cublasLtGetCudartVersion() { return CUDA_VERSION; }

const char* cublasLtGetStatusName(cublasStatus_t status) {
    switch (status) {
        case CUBLAS_STATUS_INVALID_VALUE: return "CUBLAS_STATUS_INVALID_VALUE";
        case CUBLAS_STATUS_NOT_SUPPORTED: return "CUBLAS_STATUS_NOT_SUPPORTED";
        case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
        default: return "<unknown>";
    }
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    ENTER(cublasStatus_t);
    return create(handles, handle, {current_device(__func__)});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    count("host waits");
    return handles.remove(handle), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
    ENTER(cublasStatus_t);
    Description made;
    made.is_integer = compute == CUBLAS_COMPUTE_32I && scale == CUDA_R_32I;
    STAND_IN_REQUIRE(made.is_integer || (compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F),
                     "compute type %d is not plain f32 or i32", compute);
    return create(descriptions, description, made);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
    return descriptions.remove(description), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
    auto description = descriptions[handle];
    switch (attribute) {
        case CUBLASLT_MATMUL_DESC_TRANSA: return set(description->transpose_a, value, bytes);
        case CUBLASLT_MATMUL_DESC_TRANSB: return set(description->transpose_b, value, bytes);
        case CUBLASLT_MATMUL_DESC_EPILOGUE: return set(description->epilogue, value, bytes);
        case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set(description->bias, value, bytes);
        case CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET: return set(description->sm_count_target, value, bytes);
        case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return set(description->scales[0].address, value, bytes);
        case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return set(description->scales[1].address, value, bytes);
        case CUBLASLT_MATMUL_DESC_A_SCALE_MODE:
        case CUBLASLT_MATMUL_DESC_B_SCALE_MODE:
            if (version() < 120800) return CUBLAS_STATUS_INVALID_VALUE;
            return set(description->scales[attribute == CUBLASLT_MATMUL_DESC_B_SCALE_MODE].mode, value, bytes);
        default: violation("matmul attribute %d is not modelled", attribute);
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
    ENTER(cublasStatus_t);
    STAND_IN_REQUIRE(type == CUDA_R_16F || type == CUDA_R_16BF || type == CUDA_R_32F || type == CUDA_R_8I ||
                         type == CUDA_R_32I || type == CUDA_R_8F_E4M3,
                     "type %d is not modelled", type);
    return create(layouts, layout, {type, rows, cols, ld});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return layouts.remove(layout), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                size_t bytes) {
    auto layout = layouts[handle];
    switch (attribute) {
        case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return set(layout->batch_count, value, bytes);
        case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return set(layout->batch_stride, value, bytes);
        default: violation("layout attribute %d is not modelled", attribute);
    }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
    return create(preferences, preference, {});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return preferences.remove(preference), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t bytes) {
    auto preference = preferences[handle];
    switch (attribute) {
        case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return set(preference->workspace_bytes, value, bytes);
        case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return set(preference->reduction_mask, value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return set(preference->alignment[0], value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return set(preference->alignment[1], value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return set(preference->alignment[2], value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return set(preference->alignment[3], value, bytes);
        default: violation("preference %d is not modelled", attribute);
    }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference_handle, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int* returned) {
    ENTER(cublasStatus_t);
    count("creations");
    Problem problem = problem_of(handle, description, a, b, c, d);
    if (cublasStatus_t status = problem.validate()) return status;
    if (setting("COC_STAND_IN_NO_ALGORITHMS", 0)) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (problem.a.has_codes() && setting("COC_STAND_IN_NO_CODE_ALGORITHMS", 0)) return CUBLAS_STATUS_NOT_SUPPORTED;
    // PyTorch keeps these away from cuBLASLt, since its heuristic has refused them so.
    if (problem.has_bias() && std::min({problem.d.rows, problem.d.cols, problem.inner()}) == 1)
        return CUBLAS_STATUS_INVALID_VALUE;
    Preference preference = *preferences[preference_handle];
    uint32_t needed = problem.a.type == CUDA_R_8F_E4M3 ? 16 : problem.a.type == CUDA_R_8I ? 4 : 1;
    if (*std::min_element(preference.alignment, preference.alignment + 4) < needed) return CUBLAS_STATUS_NOT_SUPPORTED;
    uintptr_t bias = problem.description.bias | 16;
    *returned = std::min(requested, kAlgorithms);
    for (int index = 0; index < *returned; index++) {
        Algorithm algorithm{problem.hash(),
                            std::min<uint64_t>(preference.workspace_bytes, 1024),
                            {},
                            uint32_t(bias & -bias),
                            1u + index,
                            tile_for(problem.d.cols),
                            false};
        std::copy_n(preference.alignment, 4, algorithm.alignment);
        if (preference.reduction_mask & (CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE))
            algorithm.splits++, algorithm.sums_in_output_type = true;
        results[index] = {{}, algorithm.workspace_bytes, CUBLAS_STATUS_SUCCESS, 1.0f, {}};
        memcpy(&results[index].algo, &algorithm, sizeof algorithm);
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* chosen,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void* value,
                                                    size_t bytes, size_t* written) {
    Algorithm algorithm;
    memcpy(&algorithm, chosen, sizeof algorithm);
    bool is_short =
        attribute == CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID || attribute == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
    if (bytes != (is_short ? 2 : 4)) return CUBLAS_STATUS_INVALID_VALUE;
    uint32_t found = attribute == CUBLASLT_ALGO_CONFIG_TILE_ID      ? algorithm.tile
                     : attribute == CUBLASLT_ALGO_CONFIG_SPLITK_NUM ? algorithm.splits
                     : attribute == CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME
                         ? (algorithm.splits > 1) * CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                         : 0;
    memcpy(value, &found, *written = bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha_pointer,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta_pointer, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
    ENTER(cublasStatus_t);
    static const char* const name = "cublasLtMatmul";
    Problem problem = problem_of(handle, description, a_layout, b_layout, c_layout, d_layout);
    if (cublasStatus_t status = problem.validate()) return status;
    Algorithm algorithm;
    memcpy(&algorithm, chosen, sizeof algorithm);
    STAND_IN_REQUIRE(algorithm.problem == problem.hash(), "the algorithm was chosen for another problem");
    if (uintptr_t(workspace) % 256 != 0 || workspace_bytes < algorithm.workspace_bytes)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (algorithm.splits > 1) count("split products");
    load_kernel(problem, algorithm);

    float alpha = *static_cast<const float*>(alpha_pointer), beta = *static_cast<const float*>(beta_pointer);
    if (problem.description.is_integer) {
        int32_t one = *static_cast<const int32_t*>(alpha_pointer), zero = *static_cast<const int32_t*>(beta_pointer);
        STAND_IN_REQUIRE(one == 1 && zero == 0, "only an i32 alpha of 1 and a beta of 0 are modelled");
    }
    const Scales* scales = problem.description.scales;
    Codes codes[] = {{problem.a.region(a, 0), scales[0]}, {problem.b.region(b, 0), scales[1]}};
    if (problem.a.has_codes()) count(problem.description.is_integer ? "int8 products" : codes[0].scales.name());
    Matrix bias{problem.description.bias, problem.bias_dtype(), problem.has_bias(), problem.d.rows, problem.d.rows};
    STAND_IN_REQUIRE(bias.address % algorithm.bias_alignment == 0,
                     "the bias is less aligned than it was for the heuristic");
    count(("products for " + std::to_string(problem.description.sm_count_target) + " multiprocessors").c_str());
    if (problem.d.batch_count > 1) count("batched products");
    Region scribbled = Region::flat(workspace, algorithm.workspace_bytes);
    Work work{name,
              {bias.region(), codes[0].scale_region(), codes[1].scale_region()},
              {Region::flat(workspace, workspace_bytes)},
              nullptr};
    for (int index = 0; index < problem.d.batch_count; index++) {
        Region operands[] = {problem.a.region(a, index), problem.b.region(b, index), problem.c.region(c, index),
                             problem.d.region(d, index)};
        for (int which = 0; which < 4; which++)
            STAND_IN_REQUIRE(operands[which].address % algorithm.alignment[which] == 0,
                             "matrix %c is not aligned to the %u bytes that were promised", 'A' + which,
                             algorithm.alignment[which]);
        for (int which = 0; which < (beta != 0 ? 3 : 2); which++) work.reads.push_back(operands[which]);
        work.writes.push_back(operands[3]);
        work.output_bytes += operands[3].rows * operands[3].row_bytes;
        STAND_IN_REQUIRE(!operands[3].overlaps(operands[0]) && !operands[3].overlaps(operands[1]),
                         "matrix D overlaps A or B");
    }
    for (auto* regions : {&work.reads, &work.writes})
        for (const Region& region : *regions)
            STAND_IN_REQUIRE(&region == &work.writes[0] || !region.overlaps(work.writes[0]),
                             "an operand of cublasLtMatmul lies on its workspace");
    work.step = [=] {
        std::fill_n(resolve(scribbled, name), scribbled.row_bytes, char(0xff));
        if (problem.description.is_integer) return multiply_int8(codes[0], codes[1], problem.d.region(d, 0)), true;
        Values added = bias.load(name);
        for (int index = 0; index < problem.d.batch_count; index++) {
            Values result = problem.a.has_codes()
                                ? multiply_fp8(codes[0], codes[1])
                                : product(problem, algorithm, problem.a.stored(a, index), problem.b.stored(b, index));
            Values old = beta != 0 ? problem.c.stored(c, index).load(name) : Values();
            for (size_t i = 0; i < result.data.size(); i++) {
                result.data[i] *= alpha;
                if (beta != 0) result.data[i] += beta * old.data[i];
                if (problem.has_bias()) result.data[i] += added.data[i % result.cols];
            }
            problem.d.stored(d, index).store(result, name);
        }
        return true;
    };
    return enqueue(stream_of(stream, name), work) == Status::Ok ? CUBLAS_STATUS_SUCCESS
                                                                : CUBLAS_STATUS_EXECUTION_FAILED;
}
