// cuBLASLt, in its default column-major order. Its algorithms use every freedom that the preferences leave:
// they rely on the promised alignment, scribble on the workspace, and add partial sums in the output's type.
// The kernel depends on the shape, and is loaded on its first launch.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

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
};

struct Layout {
    DType dtype;
    uint64_t rows, cols;
    int64_t ld;
    int32_t batch_count = 1;
    int64_t batch_stride = 0;

    // Row-major memory holds the transpose.
    Matrix stored(const void* pointer, int index) const {
        return {uintptr_t(pointer) + index * batch_stride * size_of(dtype), dtype, cols, rows, size_t(ld)};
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
        // NVIDIA's table for CUBLAS_COMPUTE_32F. In each of its rows the bias has D's type, and is read so.
        bool types_agree = a.dtype == b.dtype && c.dtype == d.dtype && (d.dtype == a.dtype || d.dtype == DType::F32);
        return types_agree ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
    }

    // An algorithm serves other extents too, as long as all stay as aligned as they were.
    uint64_t hash() const {
        uint64_t hash = description.transpose_a + 2 * description.transpose_b + 4 * description.epilogue;
        for (const Layout& l : {a, b, c, d})
            for (uint64_t field : {uint64_t(l.dtype), l.rows % 256, l.cols % 256, uint64_t(l.ld) % 256,
                                   uint64_t(l.batch_count), uint64_t(l.batch_stride)})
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
    static auto& loaded = *new std::set<std::tuple<int, DType, DType, int, int, bool, uint32_t, bool, bool>>;
    bool aligned = *std::min_element(algorithm.alignment, algorithm.alignment + 4) >= 16;
    for (const Layout& layout : {problem.a, problem.b, problem.d})
        aligned &= layout.ld * size_of(layout.dtype) % 16 == 0;
    const Description& description = problem.description;
    std::lock_guard lock(mutex);
    if (loaded
            .emplace(current_device("cuBLASLt"), problem.a.dtype, problem.d.dtype, description.transpose_a,
                     description.transpose_b, problem.has_bias(), algorithm.tile, algorithm.splits > 1, aligned)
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
                algorithm.sums_in_output_type ? round_to(problem.d.dtype, partial.data[i]) : partial.data[i];
    }
    return total;
}

}  // namespace

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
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
    STAND_IN_REQUIRE(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F, "compute type %d is not plain f32", compute);
    return create(descriptions, description, {});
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
        default: violation("matmul attribute %d is not modelled", attribute);
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
    ENTER(cublasStatus_t);
    STAND_IN_REQUIRE(type == CUDA_R_16F || type == CUDA_R_16BF || type == CUDA_R_32F, "type %d is not modelled", type);
    return create(layouts, layout,
                  {type == CUDA_R_16F    ? DType::F16
                   : type == CUDA_R_16BF ? DType::BF16
                                         : DType::F32,
                   rows, cols, ld});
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
    // PyTorch keeps these away from cuBLASLt, since its heuristic has refused them so.
    if (problem.has_bias() && std::min({problem.d.rows, problem.d.cols, problem.inner()}) == 1)
        return CUBLAS_STATUS_INVALID_VALUE;
    Preference preference = *preferences[preference_handle];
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
    Matrix bias{problem.description.bias, problem.d.dtype, problem.has_bias(), problem.d.rows, problem.d.rows};
    STAND_IN_REQUIRE(bias.address % algorithm.bias_alignment == 0,
                     "the bias is less aligned than it was for the heuristic");
    Region scribbled = Region::flat(workspace, algorithm.workspace_bytes);
    Work work{name, {bias.region()}, {Region::flat(workspace, workspace_bytes)}, nullptr};
    for (int index = 0; index < problem.d.batch_count; index++) {
        Matrix operands[] = {problem.a.stored(a, index), problem.b.stored(b, index), problem.c.stored(c, index),
                             problem.d.stored(d, index)};
        for (int which = 0; which < 4; which++)
            STAND_IN_REQUIRE(operands[which].address % algorithm.alignment[which] == 0,
                             "matrix %c is not aligned to the %u bytes that were promised", 'A' + which,
                             algorithm.alignment[which]);
        for (int which = 0; which < (beta != 0 ? 3 : 2); which++) work.reads.push_back(operands[which].region());
        work.writes.push_back(operands[3].region());
        STAND_IN_REQUIRE(!operands[3].region().overlaps(operands[0].region()) &&
                             !operands[3].region().overlaps(operands[1].region()),
                         "matrix D overlaps A or B");
    }
    for (auto* regions : {&work.reads, &work.writes})
        for (const Region& region : *regions)
            STAND_IN_REQUIRE(&region == &work.writes[0] || !region.overlaps(work.writes[0]),
                             "an operand of cublasLtMatmul lies on its workspace");
    work.step = [=] {
        std::fill_n(resolve(scribbled, name), scribbled.row_bytes, char(0xff));
        Values added = bias.load(name);
        for (int index = 0; index < problem.d.batch_count; index++) {
            Values result = product(problem, algorithm, problem.a.stored(a, index), problem.b.stored(b, index));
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
