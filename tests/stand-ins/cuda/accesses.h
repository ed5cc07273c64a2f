// Checks a kernel's loads and stores. Each must be aligned, and lie within an operand of the launch.
#pragma once

#include <vector>

#include "common/memory.h"
#include "common/probe.h"
#include "grid.h"

namespace stand_in::cuda {

struct Window {
    Region region;
    char* host;
};

struct Windows {
    std::vector<Window> readable, writable;
};

// Those of the running grid.
extern __thread const Windows* windows __attribute__((tls_model("initial-exec")));

inline bool holds(const Region& region, uintptr_t address, size_t bytes) {
    size_t offset = address - region.address;
    if (offset >= region.span()) return false;
    bool gapless = region.rows == 1 || region.pitch_bytes == region.row_bytes;
    return gapless ? offset + bytes <= region.span() : offset % region.pitch_bytes + bytes <= region.row_bytes;
}

// Where the host finds the `T` at a device's address.
template <class T>
char* locate(const std::vector<Window>& allowed, uintptr_t address) {
    STAND_IN_REQUIRE(address % alignof(T) == 0, "%s makes a misaligned access of %zu bytes", running.grid->name,
                     sizeof(T));
    for (auto& [region, host] : allowed)
        if (holds(region, address, sizeof(T))) return host + (address - region.address);
    violation("%s touches %#lx, outside its operands", running.grid->name, address);
}

}  // namespace stand_in::cuda
