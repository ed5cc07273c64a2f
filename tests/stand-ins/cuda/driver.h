// What the stand-ins for cuBLASLt, NVRTC and NCCL need from the one for the driver.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>
#include <string>

#include "common/probe.h"
#include "common/queue.h"
#include "links.h"

// Opens a vendor's function: counts the call, and returns the status that a test injected.
#define ENTER(Status) \
    if (int injected = ::stand_in::enter(__func__)) return static_cast<Status>(injected)

namespace stand_in::cuda {

// The live objects of one kind. Handles are never reused, and an unknown one is a violation.
template <class Handle, class Object>
class Handles {
public:
    explicit Handles(const char* kind) : kind_(kind) {}

    Handle add(std::shared_ptr<Object> object) {
        count("live handles");
        std::lock_guard lock(mutex_);
        Handle handle = reinterpret_cast<Handle>(last_ += 16);
        objects_[handle] = std::move(object);
        return handle;
    }
    std::shared_ptr<Object> operator[](Handle handle) {
        std::lock_guard lock(mutex_);
        auto found = objects_.find(handle);
        STAND_IN_REQUIRE(found != objects_.end(), "%p is not a live %s", static_cast<const void*>(handle), kind_);
        return found->second;
    }
    std::shared_ptr<Object> remove(Handle handle) {
        count("live handles", -1);
        auto object = (*this)[handle];
        std::lock_guard lock(mutex_);
        objects_.erase(handle);
        return object;
    }

private:
    const char* kind_;
    uintptr_t last_ = reinterpret_cast<uintptr_t>(this) << 12;
    std::mutex mutex_;
    std::map<Handle, std::shared_ptr<Object>>& objects_ = *new std::map<Handle, std::shared_ptr<Object>>;
};

// The device of this thread's context. Having none is a violation.
int current_device(const char* user);

bool in_primary_context(const char* user);

// Where a kernel runs that this thread launches now.
Site current_site(const char* user);

// A stream of this thread's context.
StreamRef stream_of(CUstream stream, const char* user);

// If the stream is being captured: keeps `object` for as long as the graph can run, and returns true.
bool retain_in_graph(const StreamRef& stream, std::shared_ptr<void> object);

// What NVRTC's stand-in gives for machine code, and the driver's accepts.
inline std::string cubin_for(int architecture) { return "stand-in cubin for sm_" + std::to_string(architecture); }

inline int setting(const char* variable, int otherwise) {
    const char* text = getenv(variable);
    return text ? atoi(text) : otherwise;
}

inline int architecture() { return setting("COC_STAND_IN_ARCHITECTURE", 90); }

// One of the backend's kernels, compiled for the host. Gives the work of a launch.
using Kernel = Work (*)(void** parameters, unsigned blocks, unsigned threads, const Site& site);
Kernel find_kernel(const std::string& name);

}  // namespace stand_in::cuda
