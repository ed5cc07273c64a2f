// How a stand-in reports to a test, and how a test steers it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stand_in {

// The exit status of a process that broke a vendor's rule.
constexpr int kViolationStatus = 86;

// Prints "stand-in violation: ..." and ends the process: the real library would corrupt memory or hang.
[[noreturn]] void violation(const char* format, ...) __attribute__((format(printf, 1, 2)));

#define STAND_IN_REQUIRE(condition, ...) ((condition) ? void() : ::stand_in::violation(__VA_ARGS__))

// Adds to a counter. Those that all vendors keep: "allocations", "live allocations", "creations"
// (streams, events, descriptors, operations), "host waits", "event waits" and "launches".
void count(const char* name, int64_t change = 1);

// Counts a call of a vendor's function under its name. Returns the status that a test injected, or 0.
int enter(const char* function);

// COC_STAND_IN_SEED, else 0.
uint64_t seed();

}  // namespace stand_in

// Tests find these with dlsym in any stand-in library. Their presence marks a stand-in.
extern "C" {
// A counter's total over the calls of this thread, so that parallel tests do not disturb each other.
int64_t coc_stand_in_count(const char* name);
int64_t coc_stand_in_process_count(const char* name);
// Makes this thread's call of `function`, after `skip` more good ones, return `status`.
void coc_stand_in_fail(const char* function, int skip, int status);
// The same for the calls of all threads.
void coc_stand_in_fail_anywhere(const char* function, int skip, int status);
// Makes this thread's event wait, after `skip` more, do nothing.
void coc_stand_in_drop_event_wait(int skip);
// Replaces COC_STAND_IN_TIMES for the work that this thread queues.
void coc_stand_in_set_times(const char* times);
// Gives the last element of the output a large value, in this thread's work whose name starts with `name`, a literal.
void coc_stand_in_spoil(const char* name);
// Makes this thread's allocations of more than `bytes` find the device full.
void coc_stand_in_limit_allocations(size_t bytes);
// Holds back or resumes all queued work of a device.
void coc_stand_in_stall(int device, int stalled);
}
