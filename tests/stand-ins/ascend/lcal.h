// The layer under lcoc: its groups and kernels. Code of either C++ ABI can use it.
#pragma once

#include <functional>
#include <optional>

#include "codes.h"

namespace stand_in::ascend {

struct LcocGroup;

// Returns the process's group for this rank and domain, whatever size and mode it was formed with.
// The first call blocks until all ranks have come. Returns null if the group cannot be formed.
LcocGroup* lcoc_group(const char* domain, int rank, int size, bool threads);
size_t buffer_bytes(const LcocGroup& group);

// Every type is a gather within one set of ranks, a product, and a sum within another.
struct LcocCall {
    int type, size;
    std::vector<int> gather_ranks, sum_ranks;
    bool scatter;
    Numbers x;
    // The weight, and what `multiply` reads besides.
    std::vector<Region> weight;
    // The product of gathered rows with the weight.
    std::function<Values(const Values&)> multiply;
    Matrix out;
    Region workspace;
    // `token_scales` has one for each row of the product.
    std::optional<Matrix> bias = {}, gathered = {}, token_scales = {};
};

void launch_lcoc(LcocGroup& group, const LcocCall& call, aclrtStream stream);

}  // namespace stand_in::ascend
