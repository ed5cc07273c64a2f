// The driver's memory handles between processes.
//
// Exported memory moves into an anonymous file, which an importer opens through /proc. An importer holds a shared lock
// on it, which also ends with its process.
//
// With COC_STAND_IN_NO_IPC_EXPORT=1 a process gets no handles, and with COC_STAND_IN_NO_IPC_OPEN=1 it opens none.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "context.h"

using namespace stand_in;
using namespace stand_in::cuda;

namespace {

// What a CUipcMemHandle holds.
struct Export {
    uint64_t token, bytes;
    int process, descriptor, device;

    std::string file_name() const { return "coc-stand-in-" + std::to_string(token) + "-"; }
};

struct Import {
    uint64_t token;
    CUcontext context;
    int descriptor, references;
};

std::mutex mutex;
auto& exports = *new std::map<CUdeviceptr, Export>;
auto& imports = *new std::map<CUdeviceptr, Import>;

Export move_into_file(const Allocation& allocation) {
    std::random_device random;
    Export made{uint64_t(random()) << 32 | random(), allocation.bytes, getpid(), -1, allocation.device};
    made.descriptor = memfd_create(made.file_name().c_str(), MFD_CLOEXEC);
    auto move = [&] {
        Region whole{allocation.address, allocation.bytes};
        const char* data = resolve(whole, "an export");
        auto backing = backing_of(whole, "an export");
        for (size_t done = 0; done < backing->mapped_bytes;) {
            ssize_t written = write(made.descriptor, data + done, backing->mapped_bytes - done);
            STAND_IN_REQUIRE(written > 0, "no shared memory: %s", strerror(errno));
            done += written;
        }
        backing->map_file(made.descriptor);
        return true;
    };
    // On the device's thread, so that no queued work writes the old pages meanwhile.
    StreamRef stream = create_stream(allocation.device);
    enqueue(stream, {"an export", {}, {}, move});
    synchronize(stream);
    return made;
}

bool names_file_of(const std::string& path, const Export& wanted) {
    char target[128] = {};
    return readlink(path.c_str(), target, sizeof target - 1) > 0 && strstr(target, wanted.file_name().c_str());
}

// Returns -1 if the memory has been freed or its owner has ended. By then the number may be another file's.
int open_and_lock(const Export& wanted) {
    std::string path = "/proc/" + std::to_string(wanted.process) + "/fd/" + std::to_string(wanted.descriptor);
    int descriptor = names_file_of(path, wanted) ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
    if (descriptor < 0 || (flock(descriptor, LOCK_SH | LOCK_NB) == 0 && names_file_of(path, wanted))) return descriptor;
    close(descriptor);
    return -1;
}

}  // namespace

void stand_in::cuda::end_export(uintptr_t address, const char* user) {
    std::lock_guard lock(mutex);
    auto found = exports.find(address);
    if (found == exports.end()) return;
    STAND_IN_REQUIRE(flock(found->second.descriptor, LOCK_EX | LOCK_NB) == 0,
                     "%s frees memory that another process still has open", user);
    close(found->second.descriptor);
    exports.erase(found);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr pointer) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    if (setting("COC_STAND_IN_NO_IPC_EXPORT", 0)) return CUDA_ERROR_MAP_FAILED;
    Allocation allocation = find_allocation(pointer);
    if (!allocation.address || allocation.pinned || allocation.imported()) return CUDA_ERROR_INVALID_VALUE;
    // The driver would give a handle to the base, and the importer would miss the offset.
    STAND_IN_REQUIRE(pointer == allocation.address, "%s was given an address inside an allocation", __func__);
    if (allocation.device != current_device(__func__)) return CUDA_ERROR_INVALID_CONTEXT;
    std::lock_guard lock(mutex);
    if (!exports.count(pointer)) exports[pointer] = move_into_file(allocation);
    *handle = {};
    memcpy(handle, &exports[pointer], sizeof(Export));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pointer, CUipcMemHandle handle, unsigned flags) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    CUcontext context = current_context(__func__);
    Export wanted;
    memcpy(&wanted, &handle, sizeof wanted);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (setting("COC_STAND_IN_NO_IPC_OPEN", 0)) return CUDA_ERROR_MAP_FAILED;
    if (wanted.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (wanted.device != context->device && !link_between(context->device, wanted.device).exists)
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    std::lock_guard lock(mutex);
    for (auto& [address, open] : imports) {
        if (open.token != wanted.token || open.context->device != context->device) continue;
        if (open.context != context) return CUDA_ERROR_INVALID_CONTEXT;
        open.references++;
        *pointer = address;
        return CUDA_SUCCESS;
    }
    int descriptor = open_and_lock(wanted);
    if (descriptor < 0) return CUDA_ERROR_INVALID_HANDLE;
    *pointer = reinterpret_cast<CUdeviceptr>(import(wanted.device, context->device, wanted.bytes, descriptor));
    imports[*pointer] = {wanted.token, context, descriptor, 1};
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    CUcontext context = current_context(__func__);
    synchronize_implicitly(__func__);
    std::lock_guard lock(mutex);
    auto found = imports.find(pointer);
    STAND_IN_REQUIRE(found != imports.end() && found->second.context == context,
                     "%s was given an address that this context has not opened", __func__);
    if (--found->second.references > 0) return CUDA_SUCCESS;
    release(reinterpret_cast<void*>(pointer));
    flock(found->second.descriptor, LOCK_UN);
    close(found->second.descriptor);
    imports.erase(found);
    return CUDA_SUCCESS;
}
