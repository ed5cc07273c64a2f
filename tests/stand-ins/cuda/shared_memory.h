// `__shared__` variables are thread-local ones of the host, in a binary that has no others.
#pragma once

#include <cstddef>
#include <vector>

namespace stand_in::cuda {

class SharedMemory {
public:
    // That of all kernels in the binary that holds `code`.
    explicit SharedMemory(const void* code);

    // Makes this thread's copy read as NaN in every dtype.
    void poison() const;
    std::vector<char> save() const { return {start(), start() + bytes_}; }
    void restore(const std::vector<char>& saved) const;

private:
    char* start() const;

    size_t module_ = 0, bytes_ = 0;
};

}  // namespace stand_in::cuda
