// The stand-in libascendcl.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "acl_graphs.h"

using namespace stand_in;
using namespace stand_in::ascend;

namespace {

// Newer than the headers.
constexpr aclError kStreamAborted = 107023, kSynchronizeTimeout = 507046;
constexpr uintptr_t kCopyAlignment = 64;

struct NpuContext {
    int device = 0;
    // A device-wide wait holds it throughout, and an abort needs it.
    std::mutex stream_lock;
    std::atomic<bool> stops_on_failure{false}, destroyed{false};
    std::atomic<aclError> fault{ACL_SUCCESS};
};

struct Aborts {
    std::atomic<int> begun{0}, over{0};
    std::atomic<aclError> status{kStreamAborted};
};

struct NpuStream {
    StreamRef queue;
    NpuContext* context;
    // Shared with the work that was queued since the last abort.
    std::shared_ptr<std::atomic<bool>> dropped = std::make_shared<std::atomic<bool>>(false);
    std::shared_ptr<Aborts> aborts = std::make_shared<Aborts>();
};

struct NpuEvent {
    EventRef order;
    // Of the latest record. If an abort drops that, streams never see it fire, but the host reads it as complete.
    std::shared_ptr<std::atomic<bool>> fired = std::make_shared<std::atomic<bool>>(true);
    std::shared_ptr<std::atomic<bool>> dropped = std::make_shared<std::atomic<bool>>(false);
    bool captured = false;
    bool timed = false;
    // A timed event that has run reads as not ready until its task is reclaimed, which a query only sets off.
    std::shared_ptr<std::atomic<int>> queries_until_reclaimed = std::make_shared<std::atomic<int>>(timed ? 2 : 0);
};

std::mutex mutex;
auto& streams = *new std::map<void*, NpuStream>;
auto& events = *new std::map<void*, NpuEvent>;
// The ends of aborted work that the host has not seen pass.
auto& draining = *new std::vector<EventRef>;
std::atomic<bool> initialised;
NpuContext default_contexts[kDeviceCount];
thread_local NpuContext* context;
thread_local int device = -1;
thread_local const char* recent_error;

template <class Object>
void* add(std::map<void*, Object>& table, Object object) {
    static uintptr_t last = 0;
    std::lock_guard lock(mutex);
    return table.emplace(reinterpret_cast<void*>(last += 16), std::move(object)).first->first;
}

template <class Object>
Object look_up(const std::map<void*, Object>& table, void* handle, const char* user) {
    std::lock_guard lock(mutex);
    auto found = table.find(handle);
    STAND_IN_REQUIRE(found != table.end(), "%s is given %p, which is destroyed or no handle", user, handle);
    return found->second;
}

NpuStream stream_of(aclrtStream handle, const char* user) {
    NpuStream stream = look_up(streams, handle, user);
    STAND_IN_REQUIRE(device_of(stream.queue) == current_device(user), "%s on device %d uses a stream of device %d",
                     user, device, device_of(stream.queue));
    STAND_IN_REQUIRE(stream.context == context, "%s uses a stream of another context", user);
    return stream;
}

// An abort stops work at once, while here the device's thread skips it later. What may touch its memory waits for that.
void await_aborted_work() {
    std::unique_lock lock(mutex);
    while (!draining.empty()) {
        EventRef end = draining.back();
        lock.unlock();
        synchronize(end, std::chrono::seconds(10));
        lock.lock();
        draining.erase(std::remove(draining.begin(), draining.end(), end), draining.end());
    }
}

// Only a wait that overlaps an abort learns of it.
aclError await_stream(const NpuStream& stream, std::chrono::steady_clock::time_point deadline) {
    int over = stream.aborts->over;
    do {
        Status status = synchronize(stream.queue, std::chrono::milliseconds(2));
        if (stream.aborts->begun != over) return stream.aborts->status;
        if (status == Status::Ok) return stream.context->fault;
        STAND_IN_REQUIRE(status == Status::NotReady, "the host waits for a stream that is being captured");
    } while (std::chrono::steady_clock::now() < deadline);
    return kSynchronizeTimeout;
}

std::chrono::steady_clock::time_point deadline_after(int32_t milliseconds) {
    return std::chrono::steady_clock::now() + (milliseconds < 0 ? kForever : std::chrono::milliseconds(milliseconds));
}

char* host_view(const void* pointer, size_t bytes, bool on_device, bool write) {
    if (!on_device) return static_cast<char*>(const_cast<void*>(pointer));
    Region region = Region::flat(pointer, bytes);
    check(region, device, "aclrtMemcpy");
    await_aborted_work();
    check_host_access(region, write, "aclrtMemcpy, which waits for no stream");
    return resolve(region, "aclrtMemcpy");
}

// The second half of an abort. The caller holds the context's lock.
void drop_work(aclrtStream stream) {
    EventRef end = create_event();
    std::lock_guard lock(mutex);
    STAND_IN_REQUIRE(streams.count(stream), "a stream is destroyed while it is being aborted");
    NpuStream& aborted = streams.at(stream);
    STAND_IN_REQUIRE(!capture_id(aborted.queue), "a stream that is being captured is aborted");
    record(aborted.queue, end);
    draining.push_back(end);
    *std::exchange(aborted.dropped, std::make_shared<std::atomic<bool>>(false)) = true;
    aborted.aborts->over++;
}

}  // namespace

namespace stand_in::ascend {

aclError refuse(aclError status, const char* why) {
    recent_error = why;
    return status;
}

aclError begin(const char* function, bool needs_device) {
    if (int injected = enter(function)) return refuse(injected, "a fault that the test injected");
    if (!initialised) return refuse(ACL_ERROR_UNINITIALIZE, "aclInit was not called");
    STAND_IN_REQUIRE(!needs_device || !context || !context->destroyed, "%s is called in a destroyed context", function);
    return needs_device && device < 0 ? refuse(ACL_ERROR_RT_CONTEXT_NULL, "no device is set") : ACL_SUCCESS;
}

bool is_of_current_context(aclrtStream stream, const char* user) {
    return look_up(streams, stream, user).context == context;
}

StreamRef queue_of(aclrtStream stream, const char* user) { return stream_of(stream, user).queue; }

std::shared_ptr<std::atomic<bool>> dropped_flag(aclrtStream stream, const char* user) {
    await_aborted_work();
    return stream_of(stream, user).dropped;
}

int current_device(const char* user) {
    STAND_IN_REQUIRE(device >= 0, "%s is called on a thread that has no device", user);
    return device;
}

int visible_devices() {
    const char* list = getenv("ASCEND_RT_VISIBLE_DEVICES");
    return !list ? kDeviceCount : *list ? 1 + std::count(list, list + strlen(list), ',') : 0;
}

int physical_device(int visible) {
    const char* list = getenv("ASCEND_RT_VISIBLE_DEVICES");
    while (list && visible-- > 0) list = strchr(list, ',') + 1;
    return list ? atoi(list) : visible;
}

bool is_a2_or_a3() {
    std::string chip = aclrtGetSocName();
    for (const char* model :
         {"B1", "B2", "B2C", "B3", "B4", "B4-1", "_9391", "_9392", "_9381", "_9382", "_9372", "_9361", "_9362"})
        if (chip == std::string("Ascend910") + model) return true;
    return false;
}

void submit(aclrtStream handle, Work work) {
    await_aborted_work();
    NpuStream stream = stream_of(handle, work.name);
    if (int fault = enter("kernel fault")) work.step = [fault, owner = context] { return owner->fault = fault, true; };
    if (capture_id(stream.queue)) return capture_work(stream.queue, std::move(work));
    work.step = [dropped = stream.dropped, step = std::move(work.step)] { return *dropped || step(); };
    enqueue(stream.queue, std::move(work));
}

Values multiply_stacks(const Values& a, const Values& b, size_t count, bool transposed) {
    auto layer = [count](const Values& stack, size_t index) {
        Values one(stack.rows / count, stack.cols);
        std::copy_n(stack.data.begin() + index * one.data.size(), one.data.size(), one.data.begin());
        return one;
    };
    Values stack(a.rows, transposed ? b.rows / count : b.cols);
    for (size_t index = 0; index < count; index++) {
        Values product = multiply(layer(a, index), transposed ? layer(b, index).transposed() : layer(b, index));
        std::copy(product.data.begin(), product.data.end(), stack.data.begin() + index * product.data.size());
    }
    return stack;
}

void scribble(const Region& workspace, const char* user) {
    if (!workspace.empty()) memset(resolve(workspace, user), 0xff, workspace.row_bytes);
}

}  // namespace stand_in::ascend

aclError aclInit(const char*) {
    if (int injected = enter(__func__)) return injected;
    return initialised.exchange(true) ? ACL_ERROR_REPEAT_INITIALIZE : ACL_SUCCESS;
}

aclError aclrtGetVersion(int32_t* major, int32_t* minor, int32_t* patch) {
    *major = ACL_MAJOR_VERSION, *minor = ACL_MINOR_VERSION, *patch = ACL_PATCH_VERSION;
    return ACL_SUCCESS;
}

const char* aclrtGetSocName() {
    const char* name = getenv("COC_STAND_IN_SOC");
    return name ? name : "Ascend910B3";
}

const char* aclGetRecentErrMsg() { return std::exchange(recent_error, nullptr); }

aclError aclrtGetDeviceCount(uint32_t* count) {
    BEGIN(false);
    *count = visible_devices();
    return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t wanted) {
    BEGIN(false);
    if (wanted < 0 || wanted >= visible_devices()) return refuse(ACL_ERROR_RT_INVALID_DEVICEID, "no such device");
    std::lock_guard lock(mutex);
    context = &default_contexts[wanted];
    device = context->device = wanted;
    return ACL_SUCCESS;
}

aclError aclrtCreateContext(aclrtContext* created, int32_t wanted) {
    if (aclError status = aclrtSetDevice(wanted)) return status;
    *created = context = new NpuContext;
    context->device = wanted;
    return ACL_SUCCESS;
}

aclError aclrtDestroyContext(aclrtContext destroyed) {
    BEGIN(false);
    static_cast<NpuContext*>(destroyed)->destroyed = true;
    if (context == destroyed) context = nullptr, device = -1;
    return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext* current) {
    BEGIN(true);
    *current = context;
    return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext wanted) {
    BEGIN(false);
    if (!wanted) return refuse(ACL_ERROR_INVALID_PARAM, "no context");
    std::lock_guard lock(mutex);
    context = static_cast<NpuContext*>(wanted);
    device = context->device;
    return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* current) {
    BEGIN(true);
    *current = device;
    return ACL_SUCCESS;
}

aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy) {
    BEGIN(true);
    if (bytes == 0) return refuse(ACL_ERROR_INVALID_PARAM, "the size is 0");
    *memory = allocate(device, bytes);
    return *memory ? ACL_SUCCESS : refuse(ACL_ERROR_RT_MEMORY_ALLOCATION, "the device is full");
}

aclError aclrtFree(void* memory) {
    BEGIN(true);
    Region region = Region::flat(memory, find_allocation(uintptr_t(memory)).bytes);
    await_aborted_work();
    check_host_access(region, true, "aclrtFree, which waits for no stream");
    release(memory);
    return ACL_SUCCESS;
}

aclError aclrtMallocHost(void** memory, size_t bytes) {
    BEGIN(true);
    if (bytes == 0) return refuse(ACL_ERROR_INVALID_PARAM, "the size is 0");
    *memory = allocate_pinned(bytes);
    return ACL_SUCCESS;
}

aclError aclrtFreeHost(void* memory) {
    BEGIN(true);
    STAND_IN_REQUIRE(find_allocation(uintptr_t(memory)).pinned, "aclrtFreeHost is given other memory");
    release(memory);
    return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, aclrtMemcpyKind kind) {
    BEGIN(true);
    require_allowed_by_captures(__func__);
    if (!to || !from || bytes == 0 || bytes > capacity) return refuse(ACL_ERROR_INVALID_PARAM, "bad buffer or size");
    bool within = kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
    memcpy(host_view(to, bytes, within || kind == ACL_MEMCPY_HOST_TO_DEVICE, true),
           host_view(from, bytes, within || kind == ACL_MEMCPY_DEVICE_TO_HOST, false), bytes);
    return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream stream) {
    BEGIN(true);
    if (bytes == 0 || bytes > capacity) return refuse(ACL_ERROR_INVALID_PARAM, "bad size");
    Region source = Region::flat(from, bytes), target = Region::flat(to, bytes);
    bool to_host = find_allocation(target.address).pinned;
    STAND_IN_REQUIRE(kind == (to_host ? ACL_MEMCPY_DEVICE_TO_HOST : ACL_MEMCPY_DEVICE_TO_DEVICE),
                     "the stand-in queues copies within a device, or to page-locked memory, only");
    STAND_IN_REQUIRE((source.address | target.address) % kCopyAlignment == 0 && !source.overlaps(target),
                     "aclrtMemcpyAsync needs distinct buffers, aligned to 64 bytes");
    const char* name = __func__;
    submit(stream,
           {name, {source}, {target}, [=] { return memcpy(resolve(target, name), resolve(source, name), bytes); }});
    return ACL_SUCCESS;
}

aclError aclrtMemsetAsync(void* to, size_t capacity, int32_t value, size_t bytes, aclrtStream stream) {
    BEGIN(true);
    if (bytes == 0 || bytes > capacity) return refuse(ACL_ERROR_INVALID_PARAM, "bad size");
    Region target = Region::flat(to, bytes);
    const char* name = __func__;
    submit(stream, {name, {}, {target}, [=] { return memset(resolve(target, name), value, bytes); }});
    return ACL_SUCCESS;
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
    BEGIN(true);
    stream_of(stream, __func__);
    if (mode > ACL_STOP_ON_FAILURE) return refuse(ACL_ERROR_RT_PARAM_INVALID, "no such mode");
    if (mode == ACL_STOP_ON_FAILURE) context->stops_on_failure = true;
    return ACL_SUCCESS;
}

aclError aclrtCreateStream(aclrtStream* stream) {
    BEGIN(true);
    *stream = add(streams, {create_stream(device), context});
    count("live handles");
    return ACL_SUCCESS;
}

aclError aclrtDestroyStream(aclrtStream stream) {
    BEGIN(true);
    STAND_IN_REQUIRE(synchronize(stream_of(stream, __func__).queue, std::chrono::seconds(120)) == Status::Ok,
                     "aclrtDestroyStream waits for work that does not end");
    count("live handles", -1);
    std::lock_guard lock(mutex);
    streams.erase(stream);
    return ACL_SUCCESS;
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t milliseconds) {
    BEGIN(true);
    if (milliseconds == 0 || milliseconds < -1) return refuse(ACL_ERROR_RT_PARAM_INVALID, "bad timeout");
    return await_stream(stream_of(stream, __func__), deadline_after(milliseconds));
}

// Waits for each stream of the context in turn, the oldest first.
extern "C" aclError aclrtSynchronizeDeviceWithTimeout(int32_t milliseconds) {
    BEGIN(true);
    std::lock_guard held(context->stream_lock);
    count("device waits");
    std::unique_lock lock(mutex);
    auto all = streams;
    lock.unlock();
    auto deadline = deadline_after(milliseconds);
    for (auto& [handle, stream] : all)
        if (aclError status = stream.context == context ? await_stream(stream, deadline) : ACL_SUCCESS) return status;
    return ACL_SUCCESS;
}

// It flags its own stream, which ends the waits for it, and then needs the lock. Afterwards no trace of it is left.
extern "C" aclError aclrtStreamAbort(aclrtStream stream) {
    BEGIN(true);
    NpuStream flagged = stream_of(stream, __func__);
    flagged.aborts->status = kStreamAborted;
    flagged.aborts->begun++;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::lock_guard held(context->stream_lock);
    drop_work(stream);
    return ACL_SUCCESS;
}

// The same for all streams of the device, and the only way to end a replay.
aclError aclrtDeviceTaskAbort(int32_t aborted, uint32_t) {
    BEGIN(true);
    std::unique_lock lock(mutex);
    std::map<void*, NpuStream> flagged;
    for (auto& [handle, stream] : streams) {
        if (stream.context->device != aborted || capture_id(stream.queue)) continue;
        stream.aborts->status = ACL_ERROR_RT_DEVICE_TASK_ABORT;
        stream.aborts->begun++;
        flagged.emplace(handle, stream);
    }
    lock.unlock();
    for (auto& [handle, stream] : flagged) {
        std::lock_guard held(stream.context->stream_lock);
        drop_work(handle);
    }
    drop_replays(aborted);
    return ACL_SUCCESS;
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
    BEGIN(true);
    STAND_IN_REQUIRE(flag & ACL_EVENT_SYNC, "streams cannot wait for an event without ACL_EVENT_SYNC");
    NpuEvent made{create_event(flag & ACL_EVENT_TIME_LINE)};
    made.timed = flag & ACL_EVENT_TIME_LINE;
    *event = add(events, made);
    count("live handles");
    return ACL_SUCCESS;
}

aclError aclrtDestroyEvent(aclrtEvent event) {
    BEGIN(true);
    look_up(events, event, __func__);
    count("live handles", -1);
    std::lock_guard lock(mutex);
    events.erase(event);
    return ACL_SUCCESS;
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
    BEGIN(true);
    NpuEvent latest{look_up(events, event, __func__).order, std::make_shared<std::atomic<bool>>(false),
                    dropped_flag(stream, __func__), is_capturing(stream, __func__),
                    look_up(events, event, __func__).timed};
    if (latest.captured) {
        capture_record(queue_of(stream, __func__), latest.order);
    } else {
        submit(stream, {__func__, {}, {}, [fired = latest.fired] { return *fired = true; }});
        record(queue_of(stream, __func__), latest.order);
    }
    std::lock_guard lock(mutex);
    events.at(event) = latest;
    return ACL_SUCCESS;
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
    BEGIN(true);
    NpuEvent latest = look_up(events, event, __func__);
    if (latest.captured || is_capturing(stream, __func__))
        return capture_wait(queue_of(stream, __func__), latest.order), ACL_SUCCESS;
    wait(queue_of(stream, __func__), latest.order);
    submit(stream, {__func__, {}, {}, [fired = latest.fired] { return fired->load(); }});
    return ACL_SUCCESS;
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
    BEGIN(true);
    for (aclrtEvent event : {start, end})
        if (*look_up(events, event, __func__).queries_until_reclaimed > 0)
            return refuse(ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, "the event has no time yet");
    *milliseconds = milliseconds_between(look_up(events, start, __func__).order, look_up(events, end, __func__).order);
    return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
    BEGIN(true);
    NpuEvent latest = look_up(events, event, __func__);
    STAND_IN_REQUIRE(!latest.captured, "an event that was recorded in a capture is queried");
    // The runtime's source allows this in any mode, but its manual does not.
    require_allowed_by_captures(__func__);
    bool reached = synchronize(latest.order, std::chrono::milliseconds(0)) == Status::Ok || *latest.dropped;
    if (reached && *latest.queries_until_reclaimed > 0) reached = false, --*latest.queries_until_reclaimed;
    // In the other mode, an event behind a kernel that has faulted is simply complete.
    if (context->stops_on_failure && context->fault) return refuse(context->fault, "a kernel has faulted");
    *status = reached ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    return ACL_SUCCESS;
}
