// Compiled once for each C++ ABI, with the namespace `atb` renamed: see build.rs.
#include "shim.h"

#include <atb/context.h>
#include <atb/infer_op_params.h>
#include <atb/operation.h>
#include <atb/types.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <string>
#include <type_traits>

#ifndef __GLIBCXX__
#error "libatb takes libstdc++'s std::string, so the shim needs libstdc++ too"
#endif

namespace {

using atb::Status;
using Parallel = atb::infer::LinearParallelParam;

static_assert(COC_ATB_MAX_DIMS == atb::MAX_DIM);

thread_local char message[256];

Status fail(Status code, const char* text) noexcept {
    std::snprintf(message, sizeof message, "%s", text);
    return code;
}

template <typename Body>
Status guarded(Body body) noexcept {
    try {
        return body();
    } catch (const std::exception& error) {
        return fail(COC_ATB_EXCEPTION, error.what());
    } catch (...) {
        return fail(COC_ATB_EXCEPTION, "an exception of an unknown type");
    }
}

struct Handle {
    atb::Operation* operation = nullptr;
    atb::VariantPack pack;
};

Handle& unwrap(coc_atb_operation* operation) { return *reinterpret_cast<Handle*>(operation); }
const Handle& unwrap(const coc_atb_operation* operation) { return *reinterpret_cast<const Handle*>(operation); }
atb::Context* unwrap(coc_atb_context* context) { return reinterpret_cast<atb::Context*>(context); }

template <typename, typename = void>
constexpr bool has_two_dim = false;
template <typename P>
constexpr bool has_two_dim<P, std::void_t<decltype(P::twoDimTPInfo)>> = true;
template <typename, typename = void>
constexpr bool has_moe = false;
template <typename P>
constexpr bool has_moe<P, std::void_t<decltype(P::moeInfo)>> = true;

// A template, so that the fields which older headers lack are never looked up.
template <typename P>
Status set_newer_fields([[maybe_unused]] P& to, const coc_atb_linear_parallel& from) {
    if (from.has_two_dim) {
        if constexpr (has_two_dim<P>) {
            to.twoDimTPInfo.agDim = from.ag_dim;
            to.twoDimTPInfo.rsDim = from.rs_dim;
            to.twoDimTPInfo.innerDimIsAg = from.inner_dim_is_ag;
        } else {
            return fail(COC_ATB_NOT_IN_HEADERS, "twoDimTPInfo, which came with ATB 8.1.RC1");
        }
    }
    if (from.has_moe) {
        if constexpr (has_moe<P>) {
            to.moeInfo.localExpertNums = from.local_expert_nums;
            to.moeInfo.epSize = from.ep_size;
            to.moeInfo.tpSize = from.tp_size;
        } else {
            return fail(COC_ATB_NOT_IN_HEADERS, "moeInfo, which came with ATB 8.2.RC1");
        }
    }
    return atb::NO_ERROR;
}

template <typename Enum>
void set_enum(Enum& field, int32_t value) {
    field = static_cast<Enum>(value);
}

std::string to_string(coc_atb_text text) { return text.length ? std::string(text.bytes, text.length) : ""; }

atb::TensorDesc to_desc(const coc_atb_tensor& tensor) {
    atb::TensorDesc desc;
    set_enum(desc.dtype, tensor.dtype);
    set_enum(desc.format, tensor.format);
    desc.shape.dimNum = tensor.dim_count;
    std::copy_n(tensor.dims, COC_ATB_MAX_DIMS, desc.shape.dims);
    return desc;
}

void assign(atb::SVector<atb::Tensor>& list, const coc_atb_tensor* tensors, size_t count) {
    list.clear();
    for (size_t i = 0; i < count; ++i) {
        atb::Tensor tensor;
        tensor.desc = to_desc(tensors[i]);
        tensor.deviceData = tensors[i].data;
        tensor.dataSize = tensors[i].bytes;
        list.push_back(tensor);
    }
}

// Creates an operation from a default `Param` that `fill` has changed.
template <typename Param, typename Fill>
Status create(void* entry, coc_atb_operation** operation, Fill fill) {
    return guarded([&]() -> Status {
        Param param;
        if (Status status = fill(param)) return status;
        auto handle = std::make_unique<Handle>();
        auto create_operation = reinterpret_cast<decltype(&atb::CreateOperation<Param>)>(entry);
        if (Status status = create_operation(param, &handle->operation)) return status;
        if (!handle->operation) return atb::ERROR_INVALID_OPERATION_ADDR;
        *operation = reinterpret_cast<coc_atb_operation*>(handle.release());
        return atb::NO_ERROR;
    });
}

const char* last_message() { return message; }

Status version(void* entry, char* text, size_t capacity) {
    return guarded([&] {
        std::snprintf(text, capacity, "%s", reinterpret_cast<std::string (*)()>(entry)().c_str());
        return atb::NO_ERROR;
    });
}

Status create_context(void* entry, coc_atb_context** context) {
    return guarded([&]() -> Status {
        atb::Context* created = nullptr;
        if (Status status = reinterpret_cast<Status (*)(atb::Context**)>(entry)(&created)) return status;
        *context = reinterpret_cast<coc_atb_context*>(created);
        return created ? atb::NO_ERROR : atb::ERROR_INVALID_CONTEXT_ADDR;
    });
}

Status set_stream(coc_atb_context* context, void* stream) {
    return guarded([&] { return unwrap(context)->SetExecuteStream(stream); });
}

Status destroy_context(void* entry, coc_atb_context* context) {
    return guarded([&] { return reinterpret_cast<decltype(&atb::DestroyContext)>(entry)(unwrap(context)); });
}

Status create_linear_parallel(void* entry, const coc_atb_linear_parallel* from, coc_atb_operation** operation) {
    return create<Parallel>(entry, operation, [&](Parallel& to) {
        to.transWeight = from->trans_weight;
        to.rank = from->rank;
        to.rankSize = from->rank_size;
        to.rankRoot = from->rank_root;
        to.hasResidual = from->has_residual;
        to.backend = to_string(from->backend);
        to.hcclComm = from->hccl_comm;
        set_enum(to.commMode, from->comm_mode);
        to.rankTableFile = to_string(from->rank_table_file);
        set_enum(to.type, from->parallel_type);
        to.keepIntermediate = from->keep_intermediate;
        set_enum(to.quantType, from->quant_type);
        to.quantGroupSize = from->quant_group_size;
        set_enum(to.outDataType, from->out_data_type);
        to.commDomain = to_string(from->comm_domain);
        return set_newer_fields(to, *from);
    });
}

Status create_linear(void* entry, bool transpose_a, bool transpose_b, bool has_bias, bool en_accum,
                     coc_atb_operation** operation) {
    return create<atb::infer::LinearParam>(entry, operation, [&](auto& to) {
        to.transposeA = transpose_a;
        to.transposeB = transpose_b;
        to.hasBias = has_bias;
        to.enAccum = en_accum;
        return atb::NO_ERROR;
    });
}

Status create_elewise(void* entry, int32_t type, coc_atb_operation** operation) {
    return create<atb::infer::ElewiseParam>(entry, operation, [&](auto& to) {
        set_enum(to.elewiseType, type);
        return atb::NO_ERROR;
    });
}

Status create_activation(void* entry, int32_t type, int32_t gelu_mode, coc_atb_operation** operation) {
    return create<atb::infer::ActivationParam>(entry, operation, [&](auto& to) {
        set_enum(to.activationType, type);
        set_enum(to.geluMode, gelu_mode);
        return atb::NO_ERROR;
    });
}

Status create_softmax(void* entry, int64_t axis, coc_atb_operation** operation) {
    return create<atb::infer::SoftmaxParam>(entry, operation, [&](auto& to) {
        to.axes.push_back(axis);
        return atb::NO_ERROR;
    });
}

Status destroy_operation(void* entry, coc_atb_operation* operation) {
    return guarded([&] {
        std::unique_ptr<Handle> handle(&unwrap(operation));
        return reinterpret_cast<decltype(&atb::DestroyOperation)>(entry)(handle->operation);
    });
}

Status count_tensors(const coc_atb_operation* operation, uint32_t* inputs, uint32_t* outputs) {
    return guarded([&] {
        *inputs = unwrap(operation).operation->GetInputNum();
        *outputs = unwrap(operation).operation->GetOutputNum();
        return atb::NO_ERROR;
    });
}

Status infer_shape(const coc_atb_operation* operation, const coc_atb_tensor* inputs, size_t input_count,
                   coc_atb_tensor* outputs, size_t output_count) {
    return guarded([&]() -> Status {
        atb::SVector<atb::TensorDesc> given, inferred;
        for (size_t i = 0; i < input_count; ++i) given.push_back(to_desc(inputs[i]));
        inferred.resize(output_count);
        if (Status status = unwrap(operation).operation->InferShape(given, inferred)) return status;
        for (size_t i = 0; i < output_count; ++i) {
            const atb::TensorDesc& desc = inferred.at(i);
            if (desc.shape.dimNum > COC_ATB_MAX_DIMS) return atb::ERROR_INVALID_TENSOR_DIM_NUM;
            outputs[i] = {desc.dtype, desc.format, desc.shape.dimNum, {}, nullptr, 0};
            std::copy_n(desc.shape.dims, desc.shape.dimNum, outputs[i].dims);
        }
        return atb::NO_ERROR;
    });
}

Status setup(coc_atb_operation* operation, coc_atb_context* context, const coc_atb_tensor* inputs, size_t input_count,
             const coc_atb_tensor* outputs, size_t output_count, uint64_t* workspace_bytes) {
    return guarded([&] {
        Handle& handle = unwrap(operation);
        assign(handle.pack.inTensors, inputs, input_count);
        assign(handle.pack.outTensors, outputs, output_count);
        return handle.operation->Setup(handle.pack, *workspace_bytes, unwrap(context));
    });
}

Status execute(coc_atb_operation* operation, coc_atb_context* context, void* workspace, uint64_t workspace_bytes) {
    return guarded([&] {
        Handle& handle = unwrap(operation);
        return handle.operation->Execute(handle.pack, static_cast<uint8_t*>(workspace), workspace_bytes,
                                         unwrap(context));
    });
}

constexpr coc_atb_shim shim = {
    _GLIBCXX_USE_CXX11_ABI,
    has_two_dim<Parallel>,
    has_moe<Parallel>,
    last_message,
    version,
    create_context,
    set_stream,
    destroy_context,
    create_linear_parallel,
    create_linear,
    create_elewise,
    create_activation,
    create_softmax,
    destroy_operation,
    count_tensors,
    infer_shape,
    setup,
    execute,
};

}  // namespace

const coc_atb_shim* COC_ATB_ENTRY(void) { return &shim; }
