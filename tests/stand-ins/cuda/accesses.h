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

// Where the host finds the `T` at a device's address.
template <class T>
char* locate(const std::vector<Window>& allowed, uintptr_t address) {
    STAND_IN_REQUIRE(address % alignof(T) == 0, "%s makes a misaligned access of %zu bytes", running.grid->name,
                     sizeof(T));
    for (auto& [region, host] : allowed) {
        size_t offset = address - region.address;
        if (offset >= region.span()) continue;
        bool gapless = region.rows == 1 || region.pitch_bytes == region.row_bytes;
        if (gapless ? offset + sizeof(T) <= region.span() : offset % region.pitch_bytes + sizeof(T) <= region.row_bytes)
            return host + offset;
    }
    violation("%s touches %#lx, outside its operands", running.grid->name, address);
}

}  // namespace stand_in::cuda
