// What all operations of the stand-in libatb share.
#pragma once

#include <atb/context.h>
#include <atb/infer_op_params.h>
#include <atb/operation.h>

#include <algorithm>

#include "runtime.h"

namespace stand_in::ascend {

using Descs = atb::SVector<atb::TensorDesc>;

// The product of all extents but the last, and the last.
int64_t rows_of(const atb::TensorDesc& desc);
inline int64_t cols_of(const atb::TensorDesc& desc) { return desc.shape.dims[desc.shape.dimNum - 1]; }
Matrix matrix_of(const atb::Tensor& tensor);
bool same_shape(const atb::TensorDesc& a, const atb::TensorDesc& b);

class Operation : public atb::Operation {
public:
    Operation(const char* name, uint32_t inputs, uint32_t outputs);
    ~Operation() override;

    std::string GetName() const final { return name_; }
    uint32_t GetInputNum() const final { return inputs_; }
    uint32_t GetOutputNum() const final { return outputs_; }
    atb::Status InferShape(const Descs& inputs, Descs& outputs) const final;
    atb::Status Setup(const atb::VariantPack& pack, uint64_t& workspace_bytes, atb::Context* context) final;
    atb::Status Execute(const atb::VariantPack& pack, uint8_t* workspace, uint64_t workspace_bytes,
                        atb::Context* context) final;

protected:
    // With `for_setup`, it leaves out the checks that the real Setup lacks.
    virtual atb::Status infer(const Descs& inputs, Descs& outputs, bool for_setup) const = 0;
    virtual atb::Status prepare(const Descs& inputs, uint64_t& workspace_bytes) = 0;
    // All but lcoc's keep a pointer into a tiling cache of the thread that first set them up.
    virtual bool is_bound_to_thread() const { return true; }
    // What Execute still refuses.
    virtual atb::Status check_launch(const atb::VariantPack&) const { return atb::NO_ERROR; }
    virtual void launch(const atb::VariantPack& pack, Region workspace, aclrtStream stream) = 0;

    const char* const name_;

private:
    atb::Status check_inputs(const Descs& inputs) const;
    void check_thread(const char* user);

    const uint32_t inputs_, outputs_;
    uint64_t thread_ = 0;
    atb::Context* context_ = nullptr;
    bool ready_ = false;
    Descs set_up_for_;
    uint64_t workspace_bytes_ = 0;
};

// Counts the call. Returns an injected status, or throws if it is negative.
atb::Status enter_atb(const char* function);

template <size_t N>
bool all_zero(const uint8_t (&bytes)[N], size_t first = 0) {
    return std::all_of(bytes + first, bytes + N, [](uint8_t byte) { return byte == 0; });
}

}  // namespace stand_in::ascend
