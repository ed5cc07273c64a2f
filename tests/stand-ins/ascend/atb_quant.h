// The quantised modes of the stand-in's LinearParallel. Its inputs are x, the weight, the offset, the scale, and then
// the bias or the per-token scale.
#pragma once

#include "atb.h"
#include "lcal.h"

namespace stand_in::ascend {

bool is_quantised(const atb::infer::LinearParallelParam& param);
bool is_per_token(const atb::infer::LinearParallelParam& param);

Numbers numbers_of(const atb::Tensor& tensor);

// What ATB's host code says of the dtypes, and of the shapes of the offset and the scale.
atb::Status check_quantised(const atb::infer::LinearParallelParam& param, const Descs& inputs, int64_t n);

// Each of x's rows makes `outputs` elements of the product.
uint64_t quantised_workspace(const atb::infer::LinearParallelParam& param, const Descs& inputs, int64_t outputs);

void add_quantised_product(const atb::infer::LinearParallelParam& param, const atb::SVector<atb::Tensor>& inputs,
                           LcocCall& call);

}  // namespace stand_in::ascend
