// `__shared__` variables are thread-local ones of the host, in a binary that has no others.
#pragma once

#include <cstddef>

namespace stand_in::cuda {

class SharedMemory {
public:
    // That of all kernels in the binary that holds `code`.
    explicit SharedMemory(const void* code);

    // Makes this thread's copy read as NaN in every dtype.
    void poison() const;

private:
    size_t module_ = 0, bytes_ = 0;
};

}  // namespace stand_in::cuda
