// What the files of the driver's stand-in share.
#pragma once

#include <atomic>

#include "driver.h"

struct CUctx_st {
    int device;
    stand_in::StreamRef default_stream;
    int references;
    // A bit for each device to whose primary context this one has enabled peer access.
    std::atomic<uint32_t> peers{0};
};

// For the calls that CUDA deems unsafe beside a capture.
#define FORBID_DURING_CAPTURE() \
    if (::stand_in::cuda::breaks_a_capture(__func__)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

namespace stand_in::cuda {

// Having none is a violation.
CUcontext current_context(const char* user);

bool breaks_a_capture(const char* user);

// For the calls that may wait for the device. They wait for its kernels that spin, which can be a deadlock.
void synchronize_implicitly(const char* user);

// Call it before memory is freed. If another live process still has it open, that is a violation.
void end_export(uintptr_t address, const char* user);

}  // namespace stand_in::cuda
