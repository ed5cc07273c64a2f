// What the operators of the stand-in libopapi share. No public package has its headers, so the declarations
// follow Huawei's manual.
#pragma once

#include <cstring>

#include "codes.h"

using namespace stand_in;
using namespace stand_in::ascend;

// A stack of strided matrices.
struct aclTensor {
    uintptr_t address;
    aclDataType type;
    // The number of dimensions that the caller gave, which are the last ones.
    size_t rank;
    size_t dims[3] = {1, 1, 1}, strides[3] = {0, 0, 1};
    // Whether it is a dense matrix of int8 in FRACTAL_NZ.
    bool tiled = false;

    DType dtype() const { return to_dtype(type); }
    size_t element_bytes() const { return bytes_of(type); }
    size_t count() const { return dims[0] * dims[1] * dims[2]; }
    bool dense() const {
        return (dims[2] == 1 || strides[2] == 1) && (dims[1] == 1 || strides[1] == dims[2]) &&
               (dims[0] == 1 || strides[0] == dims[1] * dims[2]);
    }

    Region region() const {
        size_t size = element_bytes(), last = 0;
        for (int axis = 0; axis < 3; axis++) last += (dims[axis] - 1) * strides[axis];
        bool rows_apart = dims[0] == 1 && strides[2] == 1 && strides[1] > dims[2];
        return rows_apart ? Region{address, dims[2] * size, dims[1], strides[1] * size}
                          : Region{address, (last + 1) * size};
    }

    // Calls `visit(element, row, column)` in row-major order.
    template <class Visit>
    void for_each(const char* user, Visit visit) const {
        STAND_IN_REQUIRE(!tiled, "%s does not read FRACTAL_NZ", user);
        char* host = resolve(region(), user);
        for (size_t matrix = 0; matrix < dims[0]; matrix++)
            for (size_t row = 0; row < dims[1]; row++)
                for (size_t col = 0; col < dims[2]; col++)
                    visit(host + (matrix * strides[0] + row * strides[1] + col * strides[2]) * element_bytes(), row,
                          col);
    }

    std::vector<char> bits(const char* user) const {
        size_t size = element_bytes();
        std::vector<char> all(count() * size);
        char* next = all.data();
        for_each(user, [&](char* element, size_t, size_t) { memcpy(next, element, size), next += size; });
        return all;
    }

    void set_bits(const void* all, const char* user) const {
        size_t size = element_bytes();
        auto* next = static_cast<const char*>(all);
        for_each(user, [&](char* element, size_t, size_t) { memcpy(element, next, size), next += size; });
    }

    Values load(const char* user) const {
        Values values(dims[0] * dims[1], dims[2]);
        float* next = values.data.data();
        for_each(user, [&](char* element, size_t, size_t) { *next++ = read_number(type, element); });
        return values;
    }

    void store(const Values& values, const char* user) const {
        const float* next = values.data.data();
        for_each(user, [&](char* element, size_t, size_t) { write_number(type, *next++, element); });
    }
};

struct aclScalar {
    aclDataType type;
    // The first is an f32 scalar's, and the second any one's.
    float value;
    char bits[8];
};

struct aclIntArray {
    std::vector<int64_t> values;
};

struct aclOpExecutor {
    const char* name;
    std::vector<aclTensor> inputs, outputs;
    std::function<void()> compute;
    uint64_t workspace_bytes;
};

namespace stand_in::ascend {

constexpr int kNullParameter = 161001, kInvalidParameter = 161002;

inline bool same_shape(const aclTensor& a, const aclTensor& b) { return memcmp(a.dims, b.dims, sizeof a.dims) == 0; }

// An operator's first call. An operand that it updates counts as an output only.
int hand_over(aclOpExecutor planned, uint64_t* bytes, aclOpExecutor** executor);

// An operator's second call.
int execute(const char* name, void* workspace, uint64_t bytes, aclOpExecutor* planned, aclrtStream stream);

}  // namespace stand_in::ascend

// Defines an operator's second call, and begins its first.
#define OPERATOR(name, ...)                                                                  \
    int name(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream stream) { \
        return execute(#name, workspace, bytes, executor, stream);                           \
    }                                                                                        \
    int name##GetWorkspaceSize(__VA_ARGS__, uint64_t* bytes, aclOpExecutor** executor)
