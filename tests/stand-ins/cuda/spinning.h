// The instructions of kernels that wait for other kernels or for the host.
#pragma once

#include <cstdint>

#include "relaxed.h"

namespace stand_in::cuda {

// st.relaxed.sys.v2.u64 and ld.relaxed.sys.v2.u64, within the footprint's `relaxed` regions.
void store_relaxed(uintptr_t address, uint64_t first, uint64_t second);
void load_relaxed(uintptr_t address, unsigned long long& first, unsigned long long& second);

void fence(Scope scope);

// These three may use a `relaxed` region too, though not a peer's. The first returns the old value.
uint32_t add_atomically(uintptr_t address, uint32_t value);
uint32_t read_from_host(uintptr_t address);
void write_to_host(uintptr_t address, uint32_t value);

// The host's steady clock, times a rate that is 1 at first.
unsigned long long nanoseconds();
extern "C" void coc_stand_in_set_clock_rate(uint64_t rate);
void pause();

}  // namespace stand_in::cuda
