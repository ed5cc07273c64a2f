// What the stand-in libascendcl's graphs share with the rest of it.
#pragma once

#include <atomic>

#include "runtime.h"

namespace stand_in::ascend {

// Counts a call. Returns an injected status, or why the thread cannot make the call.
aclError begin(const char* function, bool needs_device);

#define BEGIN(needs_device) \
    if (aclError status = begin(__func__, needs_device)) return status

// Sets the thread's message.
aclError refuse(aclError status, const char* why);
bool is_of_current_context(aclrtStream stream, const char* user);
// The stream must be live, and of the current context.
StreamRef queue_of(aclrtStream stream, const char* user);
// It is set if an abort drops the work that the stream has been given by now.
std::shared_ptr<std::atomic<bool>> dropped_flag(aclrtStream stream, const char* user);

// For a stream that is being captured, in place of `enqueue`, `record` and `wait`. The wait may join it to a capture.
void capture_work(const StreamRef& queue, Work work);
void capture_record(const StreamRef& queue, const EventRef& event);
void capture_wait(const StreamRef& queue, const EventRef& event);

// A violation if the mode of a capture forbids this thread a call that waits for the device.
void require_allowed_by_captures(const char* user);
// Ends the replays that the device has been given.
void drop_replays(int device);

}  // namespace stand_in::ascend
