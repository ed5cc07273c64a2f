// NCCL's own memory, and the windows that a communicator has registered in it.
#pragma once

#include <nccl.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "driver.h"

namespace stand_in::cuda {

// What ncclMemAlloc has given. Only that can become a window.
class NcclMemory {
public:
    void* allocate(int device, size_t bytes) {
        void* memory = stand_in::allocate(device, bytes);
        std::lock_guard lock(mutex_);
        if (memory) live_[uintptr_t(memory)] = std::make_shared<int>(), count("window bytes", bytes);
        return memory;
    }
    // A window holds this for as long as it maps the memory.
    std::shared_ptr<int> share(uintptr_t address) {
        std::lock_guard lock(mutex_);
        auto found = live_.find(find_allocation(address).address);
        STAND_IN_REQUIRE(found != live_.end(), "the memory is not from ncclMemAlloc");
        return found->second;
    }
    // Unlike cuMemFree, it does not wait for the device.
    void free(void* memory) {
        Allocation allocation = find_allocation(uintptr_t(memory));
        STAND_IN_REQUIRE(share(allocation.address).use_count() == 2, "ncclMemFree was given a registered window");
        check_host_access({allocation.address, allocation.bytes}, true, "ncclMemFree");
        std::lock_guard lock(mutex_);
        live_.erase(allocation.address);
        count("window bytes", -int64_t(allocation.bytes));
        release(memory);
    }

private:
    std::mutex mutex_;
    std::map<uintptr_t, std::shared_ptr<int>> live_;
};

// One communicator's symmetric windows. Ranks match them by the order of their registration.
class Windows {
public:
    ncclWindow_t add(Region region, std::shared_ptr<int> memory) {
        windows_[++registrations_] = {region, std::move(memory)};
        return reinterpret_cast<ncclWindow_t>(registrations_);
    }
    void remove(ncclWindow_t handle) {
        auto found = windows_.find(reinterpret_cast<uintptr_t>(handle));
        STAND_IN_REQUIRE(found != windows_.end(), "%p is not a window of this communicator",
                         static_cast<void*>(handle));
        check_host_access(found->second.region, true, "ncclCommWindowDeregister");
        windows_.erase(found);
    }
    void clear() { windows_.clear(); }
    // Where a buffer lies, in words that must be equal on all ranks. NCCL looks only at its first byte.
    std::optional<std::string> place_of(const Region& buffer) const {
        for (auto& [number, window] : windows_) {
            size_t offset = buffer.address - window.region.address;
            if (offset >= window.region.row_bytes) continue;
            STAND_IN_REQUIRE(offset + buffer.row_bytes <= window.region.row_bytes, "a buffer passes its window's end");
            return " at " + std::to_string(offset) + " of window " + std::to_string(number);
        }
        return std::nullopt;
    }

private:
    struct Window {
        Region region;
        std::shared_ptr<int> memory;
    };
    std::map<uintptr_t, Window> windows_;
    uintptr_t registrations_ = 0;
};

}  // namespace stand_in::cuda
