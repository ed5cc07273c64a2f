// The stand-in libascendcl's graphs, which ACL calls models. What the runtime refuses during a capture is a violation.
#include "acl_graphs.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

using namespace stand_in;
using namespace stand_in::ascend;

namespace {

// Newer than the headers.
constexpr aclError kModelRunning = 107037;

struct Model {
    int device;
    uint64_t capture;
    StreamRef origin;
    // The other streams of the capture, each with its last task if that is a record which no stream waits for yet.
    std::map<StreamRef, EventRef> unjoined;
    // The graph's work refers to these, so that they go with the model, although an event may still hold the graph.
    std::vector<std::function<bool()>> steps;
    std::map<void (*)(void*), void*> callbacks;
    GraphRef graph;
    EventRef replayed = create_event();
    // The device's `aborts` when the running replay was queued, or -1 if it was dropped before it began.
    std::atomic<int> aborts_before{-1};
};

std::mutex mutex;
// As in the runtime, the handle of a destroyed model is given out again.
auto& models = *new std::map<uintptr_t, std::shared_ptr<Model>>;
std::atomic<int> aborts[kDeviceCount];
thread_local aclmdlRICaptureMode thread_mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;

CaptureMode to_mode(aclmdlRICaptureMode mode) {
    return mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL         ? CaptureMode::Global
           : mode == ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL ? CaptureMode::ThreadLocal
                                                            : CaptureMode::Relaxed;
}

// Here and in `model_of`, the caller holds the lock.
auto capturing(const StreamRef& queue) {
    uint64_t id = capture_id(queue);
    return std::find_if(models.begin(), models.end(), [id](auto& entry) { return entry.second->capture == id; });
}

std::shared_ptr<Model> model_of(aclmdlRI handle, const char* user) {
    auto found = models.find(uintptr_t(handle));
    STAND_IN_REQUIRE(found != models.end(), "%s is given %p, which is destroyed or no model", user, handle);
    return found->second;
}

void require_ok(Status status, const char* what) { STAND_IN_REQUIRE(status == Status::Ok, "%s", what); }

}  // namespace

namespace stand_in::ascend {

bool is_capturing(aclrtStream stream, const char* user) { return capture_id(queue_of(stream, user)) != 0; }

void capture_work(const StreamRef& queue, Work work) {
    std::lock_guard lock(mutex);
    std::shared_ptr<Model> model = capturing(queue)->second;
    if (queue != model->origin) model->unjoined[queue] = nullptr;
    model->steps.push_back(std::move(work.step));
    // Each replay runs a fresh copy of the step.
    work.step = [model, index = model->steps.size() - 1, step = std::function<bool()>()]() mutable {
        if (model->aborts_before != aborts[model->device]) return true;
        if (!step) step = model->steps[index];
        return step();
    };
    require_ok(enqueue(queue, std::move(work)), "work is added to a capture that was invalidated");
}

void capture_record(const StreamRef& queue, const EventRef& event) {
    std::lock_guard lock(mutex);
    Model& model = *capturing(queue)->second;
    for (auto& [other, last] : model.unjoined)
        if (last == event) last = nullptr;
    if (queue != model.origin) model.unjoined[queue] = event;
    require_ok(record(queue, event), "an event is recorded in a capture that was invalidated");
}

void capture_wait(const StreamRef& queue, const EventRef& event) {
    require_ok(wait(queue, event), "a stream waits for an event across the bounds of a capture");
    std::lock_guard lock(mutex);
    Model& model = *capturing(queue)->second;
    auto source =
        std::find_if(model.unjoined.begin(), model.unjoined.end(), [&](auto& entry) { return entry.second == event; });
    if (source != model.unjoined.end()) model.unjoined.erase(source);
    if (queue != model.origin) model.unjoined[queue] = nullptr;
}

void require_allowed_by_captures(const char* user) {
    STAND_IN_REQUIRE(!invalidate_captures_that_forbid(to_mode(thread_mode)), "the mode of a capture forbids %s", user);
}

void drop_replays(int device) { aborts[device]++; }

}  // namespace stand_in::ascend

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode) {
    BEGIN(true);
    StreamRef queue = queue_of(stream, __func__);
    std::lock_guard lock(mutex);
    require_ok(begin_capture(queue, to_mode(mode)), "a stream that is being captured begins a capture");
    uintptr_t handle = 16;
    while (models.count(handle)) handle += 16;
    Model& model = *(models[handle] = std::make_shared<Model>());
    model.device = device_of(queue), model.capture = capture_id(queue), model.origin = queue;
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI* model) {
    BEGIN(true);
    if (!is_of_current_context(stream, __func__))
        return refuse(ACL_ERROR_RT_STREAM_CONTEXT, "the stream is not of the current context");
    StreamRef queue = queue_of(stream, __func__);
    std::lock_guard lock(mutex);
    auto found = capturing(queue);
    *status = found != models.end() ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    if (model) *model = found != models.end() ? aclmdlRI(found->first) : nullptr;
    return ACL_SUCCESS;
}

extern "C" aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
    BEGIN(true);
    std::swap(*mode, thread_mode);
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* handle) {
    BEGIN(true);
    StreamRef queue = queue_of(stream, __func__);
    std::lock_guard lock(mutex);
    auto found = capturing(queue);
    STAND_IN_REQUIRE(found != models.end(), "a stream that is not being captured ends a capture");
    STAND_IN_REQUIRE(found->second->unjoined.empty(),
                     "a stream that joined a capture does not end with an event that another waits for");
    require_ok(end_capture(queue, found->second->graph), "a capture is not joined back, or ends on another stream");
    *handle = aclmdlRI(found->first);
    return ACL_SUCCESS;
}

// A replay runs on streams of the model's own, so an abort of `stream` drops it only if it has not begun.
aclError aclmdlRIExecuteAsync(aclmdlRI handle, aclrtStream stream) {
    BEGIN(true);
    StreamRef queue = queue_of(stream, __func__);
    auto dropped = dropped_flag(stream, __func__);
    std::lock_guard lock(mutex);
    std::shared_ptr<Model> model = model_of(handle, __func__);
    STAND_IN_REQUIRE(model->graph && !capture_id(queue), "a model is executed during a capture");
    auto start = [model, dropped, before = aborts[model->device].load()] {
        model->aborts_before = *dropped ? -1 : before;
        return true;
    };
    enqueue(queue, {__func__, {}, {}, start});
    launch(model->graph, queue);
    record(queue, model->replayed);
    return ACL_SUCCESS;
}

// The runtime tells callbacks apart by their function alone.
extern "C" aclError aclmdlRIDestroyRegisterCallback(aclmdlRI handle, void (*callback)(void*), void* argument) {
    BEGIN(true);
    std::lock_guard lock(mutex);
    bool is_new = model_of(handle, __func__)->callbacks.emplace(callback, argument).second;
    return is_new ? ACL_SUCCESS : refuse(ACL_ERROR_RT_PARAM_INVALID, "the function is registered already");
}

aclError aclmdlRIDestroy(aclmdlRI handle) {
    BEGIN(true);
    std::unique_lock lock(mutex);
    std::shared_ptr<Model> model = model_of(handle, __func__);
    STAND_IN_REQUIRE(model->graph, "a model is destroyed during its capture");
    lock.unlock();
    if (synchronize(model->replayed, std::chrono::seconds(10)) != Status::Ok)
        return refuse(kModelRunning, "the model is still running");
    for (auto [callback, argument] : model->callbacks) callback(argument);
    lock.lock();
    model->steps.clear();
    model->graph = nullptr;
    models.erase(uintptr_t(handle));
    return ACL_SUCCESS;
}
