// The CUDA driver: the functions that the backend calls, and those that tests call as an engine would.
//
// COC_STAND_IN_DEVICES (16), COC_STAND_IN_ARCHITECTURE (90), COC_STAND_IN_MULTIPROCESSORS (132) and
// COC_STAND_IN_DRIVER_VERSION (13000) set what it claims.
#include "driver.h"

#include <cstring>
#include <thread>
#include <utility>

#include "context.h"

using namespace stand_in;
using namespace stand_in::cuda;

// A part of a device's primary context, whose memory, modules and events it shares.
struct CUgreenCtx_st {
    CUctx_st as_context;
};

struct CUstream_st {
    CUcontext context;
    StreamRef queue;
    CUgreenCtx green = nullptr;
};

struct CUmod_st {
    CUcontext context;
};

struct CUuserObject_st {
    void* pointer;
    CUhostFn destroy;

    // CUDA runs it later, on a thread of its own.
    ~CUuserObject_st() { std::thread(destroy, pointer).detach(); }
};

struct CUgraph_st {
    // Null until the capture has ended.
    GraphRef work;
    // Shared with the graph's executables and their launches.
    std::vector<std::shared_ptr<void>> retained;
};

namespace {

std::mutex mutex;
bool initialised = false;
CUcontext primaries[kDeviceCount];

// Plain arrays, since destructors of threads still call the driver.
thread_local CUcontext context_stack[32];
thread_local int context_depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

struct Function {
    CUmodule module;
    Kernel kernel;
};

Handles<CUstream, CUstream_st> streams("stream");
Handles<CUevent, Event> events("event");
Handles<CUmodule, CUmod_st> modules("module");
Handles<CUgraph, CUgraph_st> graphs("graph");
Handles<CUgraphExec, CUgraph_st> executables("executable graph");
Handles<CUuserObject, CUuserObject_st> user_objects("user object");
auto& graphs_in_capture = *new std::map<uint64_t, CUgraph>;

CUgraph graph_in_capture(uint64_t id) {
    std::lock_guard lock(mutex);
    return id ? graphs_in_capture.at(id) : nullptr;
}

StreamRef stream_of_thread(CUcontext context) {
    thread_local auto* by_context = new std::map<CUcontext, StreamRef>;
    StreamRef& queue = (*by_context)[context];
    return queue ? queue : queue = create_stream(context->device);
}

CUstream_st find_stream(CUstream stream, const char* user) {
    if (stream == CU_STREAM_PER_THREAD) return {current_context(user), stream_of_thread(current_context(user))};
    if (stream != nullptr && stream != CU_STREAM_LEGACY) return *streams[stream];
    CUcontext context = current_context(user);
    return {context, context->default_stream};
}

CUresult result_of(Status status) {
    switch (status) {
        case Status::Ok: return CUDA_SUCCESS;
        case Status::NotReady: return CUDA_ERROR_NOT_READY;
        case Status::IllegalDuringCapture: return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        case Status::CrossesCapture: return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
        case Status::CaptureNotJoined: return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
        default: return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }
}

CaptureMode mode_of(CUstreamCaptureMode mode) {
    return mode == CU_STREAM_CAPTURE_MODE_GLOBAL         ? CaptureMode::Global
           : mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL ? CaptureMode::ThreadLocal
                                                         : CaptureMode::Relaxed;
}

int multiprocessors() { return setting("COC_STAND_IN_MULTIPROCESSORS", 132); }

void free_unused(uintptr_t address, bool pinned, const char* user) {
    Allocation allocation = find_allocation(address);
    STAND_IN_REQUIRE(allocation.pinned == pinned && !allocation.imported(), "%s was given another kind of memory",
                     user);
    count("host waits");
    end_export(address, user);
    synchronize_implicitly(user);
    check_host_access({address, allocation.bytes}, true, user);
    release(reinterpret_cast<void*>(address));
}

}  // namespace

CUcontext stand_in::cuda::current_context(const char* user) {
    STAND_IN_REQUIRE(context_depth > 0, "%s was called with no current context", user);
    CUcontext context = context_stack[context_depth - 1];
    std::lock_guard lock(mutex);
    STAND_IN_REQUIRE(context->references > 0, "%s was called in a context that was released", user);
    return context;
}

bool stand_in::cuda::breaks_a_capture(const char* user) {
    current_context(user);
    return invalidate_captures_that_forbid(mode_of(capture_mode));
}

void stand_in::cuda::synchronize_implicitly(const char* user) {
    Status status = outwait_spinning_work(current_device(user), std::chrono::minutes(5));
    STAND_IN_REQUIRE(status == Status::Ok, "%s hangs behind a kernel that spins", user);
}

Site stand_in::cuda::current_site(const char* user) {
    CUcontext context = current_context(user);
    return {context->device, multiprocessors(), context->peers};
}

int stand_in::cuda::current_device(const char* user) { return current_context(user)->device; }

bool stand_in::cuda::in_primary_context(const char* user) {
    CUcontext context = current_context(user);
    std::lock_guard lock(mutex);
    return context == primaries[context->device];
}

StreamRef stand_in::cuda::stream_of(CUstream stream, const char* user) {
    CUstream_st found = find_stream(stream, user);
    bool usable = found.green ? in_primary_context(user) && found.context->device == current_device(user)
                              : found.context == current_context(user);
    STAND_IN_REQUIRE(usable, "%s was given a stream of another context", user);
    return found.queue;
}

bool stand_in::cuda::retain_in_graph(const StreamRef& stream, std::shared_ptr<void> object) {
    CUgraph graph = graph_in_capture(capture_id(stream));
    if (graph) graphs[graph]->retained.push_back(std::move(object));
    return graph;
}

CUresult cuInit(unsigned flags) {
    ENTER(CUresult);
    std::lock_guard lock(mutex);
    initialised = true;
    return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) {
    *version = setting("COC_STAND_IN_DRIVER_VERSION", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(code)  \
    {               \
        code, #code \
    }
    static const std::map<int, const char*> names = {
        NAME(CUDA_ERROR_INVALID_VALUE),
        NAME(CUDA_ERROR_OUT_OF_MEMORY),
        NAME(CUDA_ERROR_NO_DEVICE),
        NAME(CUDA_ERROR_INVALID_DEVICE),
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS),
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
        NAME(CUDA_ERROR_INVALID_CONTEXT),
        NAME(CUDA_ERROR_INVALID_HANDLE),
        NAME(CUDA_ERROR_MAP_FAILED),
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED),
        NAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED),
    };
    auto found = names.find(error);
    *name = found == names.end() ? nullptr : found->second;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGetCount(int* devices) {
    std::lock_guard lock(mutex);
    *devices = setting("COC_STAND_IN_DEVICES", kDeviceCount);
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < kDeviceCount ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
    snprintf(name, length, "Stand-in GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    *uuid = {{char(device)}};
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture() / 10; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = architecture() % 10; break;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = multiprocessors(); break;
        default: violation("device attribute %d is not modelled", attribute);
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    ENTER(CUresult);
    if (device < 0 || device >= kDeviceCount) return CUDA_ERROR_INVALID_DEVICE;
    std::lock_guard lock(mutex);
    if (!primaries[device]) primaries[device] = new CUctx_st{device, create_stream(device), 0};
    (*context = primaries[device])->references++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    std::lock_guard lock(mutex);
    STAND_IN_REQUIRE(primaries[device] && primaries[device]->references-- > 0, "a context was released twice");
    // The last release resets the context, which ends peer access from it and to it.
    if (primaries[device]->references > 0) return CUDA_SUCCESS;
    primaries[device]->peers = 0;
    for (CUcontext other : primaries)
        if (other) other->peers &= ~(1u << device);
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
    return cuCtxPushCurrent(*context = new CUctx_st{device, create_stream(device), 1});
}

CUresult cuCtxDestroy(CUcontext context) {
    if (context_depth > 0 && context_stack[context_depth - 1] == context) context_depth--;
    std::lock_guard lock(mutex);
    context->references = 0;
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc, CUdevice device, unsigned) {
    *green = new CUgreenCtx_st{{device, create_stream(device), 1}};
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx green, unsigned, int) {
    CUcontext context = &green->as_context;
    *stream = streams.add(std::make_shared<CUstream_st>(CUstream_st{context, create_stream(context->device), green}));
    return CUDA_SUCCESS;
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) {
    *green = find_stream(stream, __func__).green;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    STAND_IN_REQUIRE(context && context_depth < 32, "a null context was pushed, or contexts are never popped");
    context_stack[context_depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    STAND_IN_REQUIRE(context_depth > 0, "there is no context to pop");
    context_depth--;
    if (context) *context = context_stack[context_depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = context_depth > 0 ? context_stack[context_depth - 1] : nullptr;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
    if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_device(__func__);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
    ENTER(CUresult);
    int devices = setting("COC_STAND_IN_DEVICES", kDeviceCount);
    if (std::min(device, peer) < 0 || std::max(device, peer) >= devices) return CUDA_ERROR_INVALID_DEVICE;
    *can = device != peer && link_between(device, peer).exists;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    CUcontext own = current_context(__func__);
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard lock(mutex);
    if (!peer || peer == own || peer->references == 0) return CUDA_ERROR_INVALID_CONTEXT;
    if (peer->device == own->device || !link_between(own->device, peer->device).exists)
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    STAND_IN_REQUIRE(own == primaries[own->device] && peer == primaries[peer->device],
                     "peer access is modelled only between primary contexts");
    uint32_t bit = 1u << peer->device;
    return own->peers.fetch_or(bit) & bit ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    current_context(__func__);
    *least = 0, *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    *pointer = reinterpret_cast<CUdeviceptr>(allocate(current_device(__func__), bytes));
    return *pointer ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    free_unused(pointer, false, __func__);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    STAND_IN_REQUIRE(flags & CU_MEMHOSTALLOC_DEVICEMAP, "only mapped host memory is modelled");
    *pointer = allocate_pinned(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* pointer) {
    FORBID_DURING_CAPTURE();
    free_unused(uintptr_t(pointer), true, __func__);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    ENTER(CUresult);
    Region region{to, bytes};
    auto step = [=] { return memset(resolve(region, "a memset"), value, bytes), true; };
    return result_of(enqueue(stream_of(stream, __func__), {"a memset", {}, {region}, step}));
}

// Host memory is taken as pageable: it is staged on the way in, and the call blocks on the way out.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    ENTER(CUresult);
    Region region{to, bytes};
    auto staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
    auto step = [=] { return staged->copy(resolve(region, "an upload"), bytes), true; };
    return result_of(enqueue(stream_of(stream, __func__), {"an upload", {}, {region}, step}));
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER(CUresult);
    Region region{from, bytes};
    auto step = [=] { return memcpy(to, resolve(region, "a download"), bytes), true; };
    StreamRef queue = stream_of(stream, __func__);
    enqueue(queue, {"a download", {region}, {}, step});
    return result_of(synchronize(queue));
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
    ENTER(CUresult);
    STAND_IN_REQUIRE(flags == CU_STREAM_NON_BLOCKING, "streams that wait for the default stream are not modelled");
    CUcontext context = current_context(__func__);
    *stream = streams.add(std::make_shared<CUstream_st>(CUstream_st{context, create_stream(context->device)}));
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    streams.remove(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
    *context = find_stream(stream, __func__).context;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    Status status = synchronize(stream_of(stream, __func__), std::chrono::minutes(5));
    STAND_IN_REQUIRE(status != Status::NotReady, "cuStreamSynchronize hangs");
    return result_of(status);
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    return result_of(synchronize(stream_of(stream, __func__), std::chrono::milliseconds(0)));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER(CUresult);
    STAND_IN_REQUIRE(flags == 0, "external event waits are not modelled");
    return result_of(wait(stream_of(stream, __func__), events[event]));
}

// The function runs on the device's thread, so it holds up the device's other streams too.
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
    auto step = [=] { return function(argument), true; };
    return result_of(enqueue(stream_of(stream, __func__), {"a host function", {}, {}, step}));
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    ENTER(CUresult);
    current_context(__func__);
    *event = events.add(create_event(!(flags & CU_EVENT_DISABLE_TIMING)));
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    events.remove(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(CUresult);
    return result_of(record(stream_of(stream, __func__), events[event]));
}

CUresult cuEventQuery(CUevent event) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    return result_of(synchronize(events[event], std::chrono::milliseconds(0)));
}

// Every driver has this form. The header of CUDA 13 gives its name to a newer one.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    ENTER(CUresult);
    *milliseconds = milliseconds_between(events[start], events[end]);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    bool capturing = capture_id(find_stream(stream, __func__).queue) != 0;
    *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

// Every driver since CUDA 11.3 has this form. The header of CUDA 13 declares it only for the driver's own build.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                              CUgraph* graph, const CUgraphNode** dependencies, size_t* count) {
    STAND_IN_REQUIRE(!dependencies && !count, "a graph's nodes are not modelled");
    *id = capture_id(find_stream(stream, __func__).queue);
    *graph = graph_in_capture(*id);
    return cuStreamIsCapturing(stream, status);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    if (stream == nullptr || stream == CU_STREAM_LEGACY) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    StreamRef queue = stream_of(stream, __func__);
    Status status = begin_capture(queue, mode_of(mode));
    std::lock_guard lock(mutex);
    if (status == Status::Ok) graphs_in_capture[capture_id(queue)] = graphs.add(std::make_shared<CUgraph_st>());
    return result_of(status);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    StreamRef queue = stream_of(stream, __func__);
    uint64_t id = capture_id(queue);
    GraphRef captured;
    Status status = end_capture(queue, captured);
    *graph = nullptr;
    if (status == Status::IllegalDuringCapture) return result_of(status);
    CUgraph ended = graph_in_capture(id);
    graphs[ended]->work = captured;
    if (captured) *graph = ended;
    if (!captured) graphs.remove(ended);
    std::lock_guard lock(mutex);
    graphs_in_capture.erase(id);
    return result_of(status);
}

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy, unsigned references,
                            unsigned flags) {
    ENTER(CUresult);
    STAND_IN_REQUIRE(references == 1, "only user objects with one reference are modelled");
    if (flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) return CUDA_ERROR_INVALID_VALUE;
    *object = user_objects.add(std::shared_ptr<CUuserObject_st>(new CUuserObject_st{pointer, destroy}));
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned) { return user_objects.remove(object), CUDA_SUCCESS; }

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned flags) {
    ENTER(CUresult);
    graphs[graph]->retained.push_back(flags & CU_GRAPH_USER_OBJECT_MOVE ? user_objects.remove(object)
                                                                        : user_objects[object]);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    *executable = executables.add(std::make_shared<CUgraph_st>(*graphs[graph]));
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    auto graph = executables[executable];
    StreamRef queue = stream_of(stream, __func__);
    Status status = launch(graph->work, queue);
    // A launch holds what the graph retains until it has ended.
    if (status == Status::Ok) status = enqueue(queue, {"the end of a graph", {}, {}, [graph] { return true; }});
    return result_of(status);
}

CUresult cuGraphDestroy(CUgraph graph) {
    graphs.remove(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    executables.remove(executable);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ENTER(CUresult);
    FORBID_DURING_CAPTURE();
    if (static_cast<const char*>(image) != cubin_for(architecture())) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    count("creations");
    synchronize_implicitly(__func__);
    *module = modules.add(std::make_shared<CUmod_st>(CUmod_st{current_context(__func__)}));
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    synchronize_implicitly(__func__);
    modules.remove(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    Kernel kernel = find_kernel(name);
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    // With lazy loading, this is the call that loads the kernel.
    synchronize_implicitly(__func__);
    *function = reinterpret_cast<CUfunction>(new Function{module, kernel});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
    ENTER(CUresult);
    auto& function = *reinterpret_cast<Function*>(handle);
    STAND_IN_REQUIRE(modules[function.module]->context == current_context(__func__), "a kernel of another context");
    if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
    STAND_IN_REQUIRE(grid_y * grid_z * block_y * block_z == 1 && shared_bytes == 0 && !extra,
                     "only one-dimensional launches without dynamic shared memory are modelled");
    Work work = function.kernel(parameters, blocks, threads, current_site(__func__));
    return result_of(enqueue(stream_of(stream, __func__), std::move(work)));
}
