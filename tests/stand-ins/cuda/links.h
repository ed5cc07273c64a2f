// The links between devices, and the faults that a test gives them.
//
// COC_STAND_IN_LINKS lists faults as FROM>TO:FAULT, with commas between them. FROM and TO are devices, or `*`.
//   absent    FROM has no peer access to TO
//   lossy     it claims access, but its stores never arrive
//   flip=HEX  each 8 bytes that it stores arrive with these bits inverted
// With the same device twice, the last two hit the memory of other processes on that device.
#pragma once

#include <cstdint>

namespace stand_in::cuda {

struct Link {
    bool exists = true, lossy = false;
    uint64_t flipped = 0;
};

Link link_between(int from, int to);

// Where a kernel runs.
struct Site {
    int device, multiprocessors;
    uint32_t peers;  // a bit for each device whose memory in this process it may reach
};

}  // namespace stand_in::cuda

// Takes the place of COC_STAND_IN_LINKS for this process, in kernels that start from now on.
extern "C" void coc_stand_in_set_links(const char* faults);
