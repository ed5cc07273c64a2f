// What the stand-in libascendcl offers the other Ascend stand-ins. It holds no std::string, so that
// code of either C++ ABI can use it.
//
// Variables that steer the stand-ins, besides those of common/:
//   COC_STAND_IN_SOC         the chip's name (default Ascend910B3)
//   COC_STAND_IN_ATB_LOG     a file that gets a line for each LinearParallel created or executed
//   COC_STAND_IN_ATB_8_1     lcoc quantises as before 8.2.RC1: no gather or scatter, and no per-token scales
//   COC_STAND_IN_HOST_ONLY   lcoc groups form without their peers, and ATB launches no kernel
//   COC_STAND_IN_LCOC_ABSENT the rank that never arrives in its lcoc group
//   COC_STAND_IN_LCOC_FAILS  forming an lcoc group fails at once in this process
//   COC_STAND_IN_LCOC_WRONG  the least M at which lcoc gets the last element of this process's outputs wrong
//   COC_STAND_IN_HCCL_ABSENT this process never arrives in HCCL's first collective
//   COC_STAND_IN_HCCL_SLOW   each call of HCCL takes 2 ms on the host, so that two threads' calls overlap
//
// A status injected for "kernel fault" makes the thread's next queued work fault with it.
#pragma once

#include <acl/acl.h>

#include "common/arithmetic.h"
#include "common/probe.h"
#include "common/queue.h"

namespace stand_in::ascend {

// The device of this thread. Having none is a violation.
int current_device(const char* user);
// ASCEND_RT_VISIBLE_DEVICES picks and renumbers the 16 devices.
int visible_devices();
int physical_device(int visible);
// Whether the chip is an Atlas A2 or A3, the only ones with lcoc and with Linear's accumulator.
bool is_a2_or_a3();

// Queues work that aclrtStreamAbort can drop. The stream must be live, and of the current device.
void submit(aclrtStream stream, Work work);
bool is_capturing(aclrtStream stream, const char* user);

inline bool is_float(aclDataType dtype) { return dtype == ACL_FLOAT || dtype == ACL_FLOAT16 || dtype == ACL_BF16; }

inline DType to_dtype(aclDataType dtype) {
    STAND_IN_REQUIRE(is_float(dtype), "the stand-in does not compute in ACL's dtype %d", dtype);
    return dtype == ACL_FLOAT ? DType::F32 : dtype == ACL_FLOAT16 ? DType::F16 : DType::BF16;
}

// The size of a float, or of an integer that the stand-ins move.
inline size_t bytes_of(aclDataType dtype) {
    switch (dtype) {
        case ACL_INT8: return 1;
        case ACL_INT16: return 2;
        case ACL_INT32: return 4;
        case ACL_INT64: return 8;
        default: return size_of(to_dtype(dtype));
    }
}

// The stacked products of two stacks of `count` matrices. Each of `b` may be stored transposed.
Values multiply_stacks(const Values& a, const Values& b, size_t count, bool transposed);

// Overwrites workspace, as a kernel may.
void scribble(const Region& workspace, const char* user);

}  // namespace stand_in::ascend
