// Streams, events and graphs.
//
// Each device has a thread that runs queued work late, in a seeded order that only streams and events
// constrain. Apart from that order, two accesses to the same bytes, one of them a write, are a violation
// unless a stream, an event or a wait of the host puts one before the other.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "memory.h"

namespace stand_in {

struct Work {
    const char* name;  // a literal
    std::vector<Region> reads, writes;
    // Runs on the device's thread until it returns true, and must not block. A graph runs a copy.
    std::function<bool()> step;
    // Something besides memory, such as a communicator, that unordered work must not share.
    const void* exclusive = nullptr;
    // Whether it is a kernel that may spin on memory.
    bool spins = false;
    // For the virtual clock, if the output is not the first of `writes`.
    size_t output_bytes = 0;
};

enum class Status {
    Ok,
    NotReady,
    // These three invalidate the capture.
    IllegalDuringCapture,
    CrossesCapture,
    CaptureNotJoined,
    CaptureInvalidated,
};

struct Stream;
struct Event;
struct Graph;
using StreamRef = std::shared_ptr<Stream>;
using EventRef = std::shared_ptr<Event>;
using GraphRef = std::shared_ptr<Graph>;

constexpr std::chrono::milliseconds kForever = std::chrono::hours(24);

// Work that is queued still runs after the last reference is dropped.
StreamRef create_stream(int device);
EventRef create_event(bool timed = false);
int device_of(const StreamRef& stream);

// For a step that has got on but not ended: the device comes back to it soon.
void note_progress();

// Checks the work's regions now; `step` resolves them again when it runs.
Status enqueue(const StreamRef& stream, Work work);
Status record(const StreamRef& stream, const EventRef& event);
// Waits for the event's latest record, as of now. An event that was never recorded is complete.
Status wait(const StreamRef& stream, const EventRef& event);

// With a limit of 0 these are queries. Each counts as one of the "host waits".
Status synchronize(const StreamRef& stream, std::chrono::milliseconds limit = kForever);
Status synchronize(const EventRef& event, std::chrono::milliseconds limit = kForever);
Status synchronize_device(int device, std::chrono::milliseconds limit = kForever);
// Waits for the work that `spins` and is queued by now. This orders nothing: a vendor's call only may wait so.
Status outwait_spinning_work(int device, std::chrono::milliseconds limit);

// The time between two events on a virtual clock. Work that touches memory takes 10 microseconds of its stream, and
// streams run side by side. COC_STAND_IN_TIMES, or `coc_stand_in_set_times`, gives other times: with
// "nccl=20+0.5 coc_sum=3+0", work whose name starts with "nccl" takes 20 and another 0.5 for each KiB of its output.
float milliseconds_between(const EventRef& start, const EventRef& end);

// A violation if work that the host has not waited for conflicts with this access by the host.
void check_host_access(const Region& region, bool write, const char* user);
// The same for something that work names as its `exclusive`.
void check_host_exclusive(const void* resource, const char* user);
// Call it for a new resource: its address may have been that of an aborted one, whose work no host waited for.
void forget_exclusive(const void* resource);

// How strict a capture, or a thread, is about calls that are unsafe beside a capture.
enum class CaptureMode { Global, ThreadLocal, Relaxed };

// A stream that waits for a captured event joins the capture, and must be joined back before its end.
Status begin_capture(const StreamRef& stream, CaptureMode mode = CaptureMode::Global);
Status end_capture(const StreamRef& stream, GraphRef& graph);
// A number that identifies the stream's capture, or 0.
uint64_t capture_id(const StreamRef& stream);
// Invalidates the captures that forbid an unsafe call to this thread, which is in `mode`: its own, and in the global
// mode the global ones of all threads. Returns whether there was one.
bool invalidate_captures_that_forbid(CaptureMode mode);
Status launch(const GraphRef& graph, const StreamRef& stream);

}  // namespace stand_in
