#include "queue.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "probe.h"

namespace stand_in {

using namespace std::chrono;

// For each stream, how many of its items come before a point.
using Clock = std::map<StreamRef, uint64_t>;

struct Item {
    std::function<bool()> step;  // none for a wait
    StreamRef awaited;
    uint64_t awaited_position = 0;
};

struct Stream {
    int device;
    std::deque<Item> items;
    uint64_t queued = 0, finished = 0, seen_by_host = 0, last_spinning = 0;
    Clock after;  // of other streams
    double microseconds = 0;
    GraphRef capture;
};

struct Event {
    bool timed = false;
    StreamRef stream;
    Clock clock;
    double microseconds = 0;
    GraphRef capture;
    size_t node = 0;
};

struct Graph {
    struct Node {
        enum { Run, Record, Wait } kind;
        size_t lane;
        Work work;
        size_t awaited_node;
    };
    uint64_t id;
    std::thread::id thread;
    CaptureMode mode;
    enum { Capturing, Invalidated, Ended } state = Capturing;
    std::vector<StreamRef> lanes;  // the origin first
    std::vector<Node> nodes;
};

namespace {

// How long work lies in a queue when nobody waits for it.
constexpr auto kLateness = milliseconds(2);

struct Device {
    std::vector<StreamRef> busy;
    std::vector<std::weak_ptr<Stream>> streams;
    std::condition_variable wake, progress;
    bool started = false, stalled = false, hurried = false;
};

struct Access {
    Region region;
    bool write;
    const char* user;
    StreamRef stream;
    uint64_t position;
};

std::mutex mutex;
using Lock = std::unique_lock<std::mutex>;
Device* const devices = new Device[kDeviceCount];
// The accesses that the host has not waited for, by allocation.
auto& history = *new std::map<uintptr_t, std::vector<Access>>;
auto& captures = *new std::vector<GraphRef>;
thread_local bool progressed = false;

bool try_head(Stream& stream, Lock& lock) {
    Item& item = stream.items.front();
    if (item.awaited && item.awaited->finished < item.awaited_position) return false;
    if (item.step) {
        lock.unlock();
        bool done = item.step();
        if (done) item.step = nullptr;
        lock.lock();
        if (!done) return false;
    }
    stream.items.pop_front();
    stream.finished++;
    return true;
}

void serve(int index) {
    Device& device = devices[index];
    std::mt19937_64 random(seed() * kDeviceCount + index);
    Lock lock(mutex);
    for (;;) {
        device.wake.wait(lock, [&] { return !device.busy.empty() && !device.stalled; });
        device.wake.wait_for(lock, kLateness, [&] { return device.hurried; });
        for (auto pause = microseconds(20); !device.busy.empty() && !device.stalled;) {
            auto order = device.busy;
            std::shuffle(order.begin(), order.end(), random);
            auto ran = std::find_if(order.begin(), order.end(), [&](auto& s) { return try_head(*s, lock); });
            if (std::exchange(progressed, false)) pause = microseconds(20);
            if (ran == order.end()) {
                device.wake.wait_for(lock, pause = std::min(pause * 2, microseconds(2000)));
                continue;
            }
            pause = microseconds(20);
            if ((*ran)->items.empty()) device.busy.erase(std::find(device.busy.begin(), device.busy.end(), *ran));
            device.progress.notify_all();
        }
        device.hurried = false;
    }
}

void push(const StreamRef& stream, Item item) {
    Device& device = devices[stream->device];
    if (!std::exchange(device.started, true)) std::thread(serve, stream->device).detach();
    if (device.busy.empty()) device.wake.notify_one();
    if (stream->items.empty()) device.busy.push_back(stream);
    stream->items.push_back(std::move(item));
    stream->queued++;
}

Clock clock_of(const StreamRef& stream) {
    Clock clock = stream->after;
    clock[stream] = stream->queued;
    return clock;
}

bool seen_by_host(const Access& access) { return access.position <= access.stream->seen_by_host; }

void check_order(uintptr_t key, const Access& access) {
    auto found = history.find(key);
    if (found == history.end()) return;
    for (const Access& earlier : found->second) {
        if (earlier.stream == access.stream || !(earlier.write || access.write) || seen_by_host(earlier)) continue;
        if (access.stream) {
            auto known = access.stream->after.find(earlier.stream);
            if (known != access.stream->after.end() && known->second >= earlier.position) continue;
        }
        STAND_IN_REQUIRE(!earlier.region.overlaps(access.region),
                         "race: nothing orders the %s of %s after the %s of %s", access.write ? "write" : "read",
                         access.user, earlier.write ? "write" : "read", earlier.user);
    }
}

void note(uintptr_t key, const Access& access) {
    check_order(key, access);
    for (Access& earlier : history[key]) {
        if (earlier.stream == access.stream && earlier.write == access.write && earlier.region == access.region) {
            earlier = access;
            return;
        }
    }
    history[key].push_back(access);
}

void observe(const Clock& clock) {
    for (auto& [stream, position] : clock) {
        stream->seen_by_host = std::max(stream->seen_by_host, position);
        if (stream->seen_by_host == stream->queued) stream->after.clear();
    }
    for (auto entry = history.begin(); entry != history.end();) {
        auto& accesses = entry->second;
        accesses.erase(std::remove_if(accesses.begin(), accesses.end(), seen_by_host), accesses.end());
        entry = accesses.empty() ? history.erase(entry) : std::next(entry);
    }
}

bool reach(Lock& lock, int index, const Clock& clock, milliseconds limit) {
    Device& device = devices[index];
    auto reached = [&] {
        return std::all_of(clock.begin(), clock.end(),
                           [](auto& point) { return point.first->finished >= point.second; });
    };
    if (reached()) return true;
    if (!std::exchange(device.hurried, true)) device.wake.notify_one();
    return limit != limit.zero() && device.progress.wait_for(lock, limit, reached);
}

Status await(Lock& lock, int index, Clock clock, milliseconds limit) {
    if (!reach(lock, index, clock, limit)) return Status::NotReady;
    observe(clock);
    return Status::Ok;
}

Status invalidate(const GraphRef& capture, Status why) {
    if (capture && capture->state == Graph::Capturing) capture->state = Graph::Invalidated;
    return why;
}

Status capture_node(const StreamRef& stream, decltype(Graph::Node::kind) kind, Work work = {}, size_t awaited = 0) {
    Graph& graph = *stream->capture;
    if (graph.state != Graph::Capturing) return Status::CaptureInvalidated;
    size_t lane = std::find(graph.lanes.begin(), graph.lanes.end(), stream) - graph.lanes.begin();
    graph.nodes.push_back({kind, lane, std::move(work), awaited});
    return Status::Ok;
}

// Whether all captured work comes before the end of the origin stream.
bool is_joined(const Graph& graph) {
    using Counts = std::vector<size_t>;
    std::vector<Counts> lanes(graph.lanes.size(), Counts(graph.lanes.size())), at_node;
    for (auto& node : graph.nodes) {
        Counts& known = lanes[node.lane];
        if (node.kind == Graph::Node::Run) known[node.lane]++;
        for (size_t lane = 0; node.kind == Graph::Node::Wait && lane < known.size(); lane++)
            known[lane] = std::max(known[lane], at_node[node.awaited_node][lane]);
        at_node.push_back(known);
    }
    for (size_t lane = 0; lane < lanes.size(); lane++)
        if (lanes[0][lane] != lanes[lane][lane]) return false;
    return true;
}

StreamRef new_stream(int device) {
    auto stream = std::make_shared<Stream>();
    stream->device = device;
    auto& streams = devices[device].streams;
    streams.erase(std::remove_if(streams.begin(), streams.end(), [](auto& s) { return s.expired(); }), streams.end());
    streams.push_back(stream);
    return stream;
}

std::string& times_of_thread() {
    thread_local auto* times = new std::string(getenv("COC_STAND_IN_TIMES") ? getenv("COC_STAND_IN_TIMES") : "");
    return *times;
}

double microseconds_of(const Work& work) {
    if (work.reads.empty() && work.writes.empty()) return 0;
    size_t first_bytes = work.writes.empty() ? 0 : work.writes[0].rows * work.writes[0].row_bytes;
    double kibibytes = (work.output_bytes ? work.output_bytes : first_bytes) / 1024.0, fixed, rate;
    char prefix[64];
    int length;
    const char* rest = times_of_thread().c_str();
    for (; sscanf(rest, " %63[^=]=%lf+%lf%n", prefix, &fixed, &rate, &length) == 3; rest += length)
        if (strncmp(work.name, prefix, strlen(prefix)) == 0) return fixed + rate * kibibytes;
    STAND_IN_REQUIRE(!*rest, "times are NAME=FIXED+RATE, with spaces between them, not \"%s\"", rest);
    return 10;
}

thread_local const char* spoilt_name = nullptr;

void spoil_if_asked(Work& work) {
    if (!spoilt_name || strncmp(work.name, spoilt_name, strlen(spoilt_name)) != 0) return;
    work.step = [step = work.step, output = work.writes.at(0)] {
        if (!step()) return false;
        resolve(output, "a spoilt result")[output.span() - 1] = 0x50;
        return true;
    };
}

Status enqueue_locked(const StreamRef& stream, Work work) {
    spoil_if_asked(work);
    for (auto* regions : {&work.reads, &work.writes})
        for (const Region& region : *regions) check(region, stream->device, work.name);
    if (stream->capture) return capture_node(stream, Graph::Node::Run, std::move(work));
    stream->microseconds += microseconds_of(work);
    push(stream, {std::move(work.step), nullptr});
    for (auto* regions : {&work.reads, &work.writes})
        for (const Region& region : *regions)
            if (!region.empty())
                note(find_allocation(region.address).address,
                     {region, regions == &work.writes, work.name, stream, stream->queued});
    if (work.spins) stream->last_spinning = stream->queued;
    if (work.exclusive)
        note(uintptr_t(work.exclusive), {Region::flat(work.exclusive, 1), true, work.name, stream, stream->queued});
    return Status::Ok;
}

Status record_locked(const StreamRef& stream, Event& event) {
    if (stream->capture) {
        event = {event.timed, nullptr, {}, 0, stream->capture, stream->capture->nodes.size()};
        return capture_node(stream, Graph::Node::Record);
    }
    push(stream, {[] { return true; }, nullptr});
    event = {event.timed, stream, clock_of(stream), stream->microseconds, nullptr};
    return Status::Ok;
}

Status wait_locked(const StreamRef& stream, const Event& event) {
    if (event.capture) {
        if (event.capture->state == Graph::Ended || (stream->capture && stream->capture != event.capture))
            return invalidate(stream->capture, Status::CrossesCapture);
        if (!stream->capture) (stream->capture = event.capture)->lanes.push_back(stream);
        return capture_node(stream, Graph::Node::Wait, {}, event.node);
    }
    if (!event.stream) return Status::Ok;
    if (stream->capture) return invalidate(stream->capture, Status::CrossesCapture);
    push(stream, {nullptr, event.stream, event.clock.at(event.stream)});
    stream->microseconds = std::max(stream->microseconds, event.microseconds);
    for (auto& [other, position] : event.clock)
        if (other != stream && position > other->seen_by_host)
            stream->after[other] = std::max(stream->after[other], position);
    return Status::Ok;
}

}  // namespace

StreamRef create_stream(int device) {
    count("creations");
    Lock lock(mutex);
    return new_stream(device);
}

EventRef create_event(bool timed) {
    count("creations");
    return std::make_shared<Event>(Event{timed, nullptr, {}, 0, nullptr});
}

int device_of(const StreamRef& stream) { return stream->device; }

void note_progress() { progressed = true; }

Status enqueue(const StreamRef& stream, Work work) {
    count("launches");
    Lock lock(mutex);
    return enqueue_locked(stream, std::move(work));
}

Status record(const StreamRef& stream, const EventRef& event) {
    Lock lock(mutex);
    return record_locked(stream, *event);
}

Status wait(const StreamRef& stream, const EventRef& event) {
    if (enter("event waits")) return Status::Ok;
    Lock lock(mutex);
    return wait_locked(stream, *event);
}

Status synchronize(const StreamRef& stream, milliseconds limit) {
    count("host waits");
    Lock lock(mutex);
    if (stream->capture) return invalidate(stream->capture, Status::IllegalDuringCapture);
    return await(lock, stream->device, clock_of(stream), limit);
}

Status synchronize(const EventRef& event, milliseconds limit) {
    count("host waits");
    Lock lock(mutex);
    if (event->capture) return invalidate(event->capture, Status::IllegalDuringCapture);
    return event->stream ? await(lock, event->stream->device, event->clock, limit) : Status::Ok;
}

Status synchronize_device(int device, milliseconds limit) {
    count("host waits");
    Lock lock(mutex);
    Clock clock;
    for (auto& weak : devices[device].streams) {
        StreamRef stream = weak.lock();
        if (stream && stream->capture) return invalidate(stream->capture, Status::IllegalDuringCapture);
        if (stream) clock[stream] = stream->queued;
    }
    return await(lock, device, clock, limit);
}

Status outwait_spinning_work(int device, milliseconds limit) {
    Lock lock(mutex);
    Clock clock;
    for (const StreamRef& stream : devices[device].busy) clock[stream] = stream->last_spinning;
    return reach(lock, device, clock, limit) ? Status::Ok : Status::NotReady;
}

float milliseconds_between(const EventRef& start, const EventRef& end) {
    Lock lock(mutex);
    STAND_IN_REQUIRE(start->timed && end->timed, "an event that was made without timing has no time");
    for (const EventRef& event : {start, end})
        STAND_IN_REQUIRE(event->stream && event->stream->seen_by_host >= event->clock.at(event->stream),
                         "the time of an event is read before the host has seen it reached");
    return float((end->microseconds - start->microseconds) / 1000);
}

void check_host_access(const Region& region, bool write, const char* user) {
    Lock lock(mutex);
    check_order(find_allocation(region.address).address, {region, write, user, nullptr, 0});
}

void check_host_exclusive(const void* resource, const char* user) {
    Lock lock(mutex);
    check_order(uintptr_t(resource), {Region::flat(resource, 1), true, user, nullptr, 0});
}

void forget_exclusive(const void* resource) {
    Lock lock(mutex);
    history.erase(uintptr_t(resource));
}

Status begin_capture(const StreamRef& stream, CaptureMode mode) {
    static uint64_t last_id = 0;
    Lock lock(mutex);
    if (stream->capture) return Status::IllegalDuringCapture;
    stream->capture =
        std::make_shared<Graph>(Graph{++last_id, std::this_thread::get_id(), mode, Graph::Capturing, {stream}, {}});
    captures.push_back(stream->capture);
    return Status::Ok;
}

Status end_capture(const StreamRef& stream, GraphRef& graph) {
    Lock lock(mutex);
    GraphRef capture = stream->capture;
    if (!capture || capture->lanes[0] != stream) return invalidate(capture, Status::IllegalDuringCapture);
    captures.erase(std::find(captures.begin(), captures.end(), capture));
    for (StreamRef& lane : capture->lanes) std::exchange(lane, new_stream(lane->device))->capture = nullptr;
    if (std::exchange(capture->state, Graph::Ended) == Graph::Invalidated) return Status::CaptureInvalidated;
    if (!is_joined(*capture)) return Status::CaptureNotJoined;
    graph = capture;
    return Status::Ok;
}

uint64_t capture_id(const StreamRef& stream) {
    Lock lock(mutex);
    return stream->capture ? stream->capture->id : 0;
}

bool invalidate_captures_that_forbid(CaptureMode mode) {
    if (mode == CaptureMode::Relaxed) return false;
    Lock lock(mutex);
    bool any = false;
    for (const GraphRef& capture : captures) {
        bool forbids = capture->thread == std::this_thread::get_id()
                           ? capture->mode != CaptureMode::Relaxed
                           : capture->mode == CaptureMode::Global && mode == CaptureMode::Global;
        if (!forbids) continue;
        capture->state = Graph::Invalidated;
        any = true;
    }
    return any;
}

Status launch(const GraphRef& graph, const StreamRef& stream) {
    count("launches");
    Lock lock(mutex);
    if (stream->capture) return invalidate(stream->capture, Status::IllegalDuringCapture);
    std::vector<Event> events(graph->nodes.size());
    for (size_t index = 0; index < graph->nodes.size(); index++) {
        const Graph::Node& node = graph->nodes[index];
        const StreamRef& lane = node.lane == 0 ? stream : graph->lanes[node.lane];
        if (node.kind == Graph::Node::Run) enqueue_locked(lane, node.work);
        if (node.kind == Graph::Node::Record) record_locked(lane, events[index]);
        if (node.kind == Graph::Node::Wait) wait_locked(lane, events[node.awaited_node]);
    }
    return Status::Ok;
}

}  // namespace stand_in

void coc_stand_in_stall(int device, int stalled) {
    using namespace stand_in;
    Lock lock(mutex);
    devices[device].stalled = stalled;
    devices[device].wake.notify_one();
}

void coc_stand_in_set_times(const char* times) { stand_in::times_of_thread() = times; }

void coc_stand_in_spoil(const char* name) { stand_in::spoilt_name = name; }
