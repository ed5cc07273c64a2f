/* A C interface over ATB's C++ one. It includes none of Huawei's headers and links to none of its
 * libraries: each `entry` is the address of a function of libatb, which the caller looked up. */
#ifndef COC_ATB_SHIM_H
#define COC_ATB_SHIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** A C++ exception was caught; `last_message` has its text. */
#define COC_ATB_EXCEPTION (-1)
/** The headers of this build lack a field that the call needs; `last_message` names it. */
#define COC_ATB_NOT_IN_HEADERS (-2)
/** The most dimensions of a tensor. */
#define COC_ATB_MAX_DIMS 8

/** An `atb::Context`. */
typedef struct coc_atb_context coc_atb_context;
/** An `atb::Operation`, with the tensors of its last setup. */
typedef struct coc_atb_operation coc_atb_operation;

/** A dense tensor in device memory. */
typedef struct coc_atb_tensor {
    int32_t dtype;
    int32_t format;
    uint64_t dim_count;
    int64_t dims[COC_ATB_MAX_DIMS];
    void* data;
    uint64_t bytes;
} coc_atb_tensor;

/** Text that need not end in a zero byte. */
typedef struct coc_atb_text {
    const char* bytes;
    size_t length;
} coc_atb_text;

/** The fields of `atb::infer::LinearParallelParam`. */
typedef struct coc_atb_linear_parallel {
    bool trans_weight;
    int32_t rank;
    int32_t rank_size;
    int32_t rank_root;
    bool has_residual;
    coc_atb_text backend;
    void* hccl_comm;
    int32_t comm_mode;
    coc_atb_text rank_table_file;
    int32_t parallel_type;
    bool keep_intermediate;
    int32_t quant_type;
    int32_t quant_group_size;
    int32_t out_data_type;
    coc_atb_text comm_domain;
    /** Whether the next three fields are set. */
    bool has_two_dim;
    uint16_t ag_dim;
    uint16_t rs_dim;
    bool inner_dim_is_ag;
    /** Whether the next three fields are set. */
    bool has_moe;
    int16_t local_expert_nums;
    int8_t ep_size;
    int8_t tp_size;
} coc_atb_linear_parallel;

/** The shim's functions for one C++ ABI. Those that return `int32_t` return an `atb::Status`, or
 *  one of the two negative codes. None throws. */
typedef struct coc_atb_shim {
    /** The value of `_GLIBCXX_USE_CXX11_ABI` that the compiler really used. */
    int32_t cxx_abi;
    /** Whether the headers have `twoDimTPInfo`. */
    bool has_two_dim;
    /** Whether the headers have `moeInfo`. */
    bool has_moe;

    /** What went with this thread's last negative code. */
    const char* (*last_message)(void);
    int32_t (*version)(void* entry, char* text, size_t capacity);

    int32_t (*create_context)(void* entry, coc_atb_context** context);
    int32_t (*set_stream)(coc_atb_context* context, void* stream);
    int32_t (*destroy_context)(void* entry, coc_atb_context* context);

    int32_t (*create_linear_parallel)(void* entry, const coc_atb_linear_parallel* param, coc_atb_operation** operation);
    int32_t (*create_linear)(void* entry, bool transpose_a, bool transpose_b, bool has_bias, bool en_accum,
                             coc_atb_operation** operation);
    int32_t (*create_elewise)(void* entry, int32_t type, coc_atb_operation** operation);
    int32_t (*create_activation)(void* entry, int32_t type, int32_t gelu_mode, coc_atb_operation** operation);
    int32_t (*create_softmax)(void* entry, int64_t axis, coc_atb_operation** operation);
    int32_t (*destroy_operation)(void* entry, coc_atb_operation* operation);

    int32_t (*count_tensors)(const coc_atb_operation* operation, uint32_t* inputs, uint32_t* outputs);
    /** Fills in the dtype, format and shape of each output. */
    int32_t (*infer_shape)(const coc_atb_operation* operation, const coc_atb_tensor* inputs, size_t input_count,
                           coc_atb_tensor* outputs, size_t output_count);
    int32_t (*setup)(coc_atb_operation* operation, coc_atb_context* context, const coc_atb_tensor* inputs,
                     size_t input_count, const coc_atb_tensor* outputs, size_t output_count, uint64_t* workspace_bytes);
    /** Runs on the tensors of the last `setup`, so that their shapes cannot be stale. */
    int32_t (*execute)(coc_atb_operation* operation, coc_atb_context* context, void* workspace,
                       uint64_t workspace_bytes);
} coc_atb_shim;

/** The shim compiled for `cxx_abi_0`. */
const coc_atb_shim* coc_atb_shim_abi0(void);
/** The shim compiled for `cxx_abi_1`. */
const coc_atb_shim* coc_atb_shim_abi1(void);

#ifdef __cplusplus
}
#endif

#endif
