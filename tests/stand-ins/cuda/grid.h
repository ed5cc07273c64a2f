// Runs a block's threads on one thread of the host, in a seeded order.
//
// A thread runs until it ends or must wait, and a warp until all its threads have ended or stand at a barrier. Warps
// thus drift as far apart as the barriers allow, which is what shows a missing one.
//
// COC_STAND_IN_SKIP_BARRIER=FILE:LINE leaves out the `__syncthreads` on that line of the file with that base name.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "shared_memory.h"

namespace stand_in::cuda {

constexpr unsigned kWarpSize = 32, kMaxBlockThreads = 1024;

struct Grid {
    const char* name;
    unsigned blocks, threads;
    const SharedMemory& shared;
    std::function<void()> kernel;
};

// A block that has been put aside, with its stacks and its shared memory, since all its threads yield or wait.
struct Suspended;
using SuspendedRef = std::shared_ptr<Suspended>;

// These run a block until it has ended, and then return null, or until it is suspended.
SuspendedRef start_block(const Grid& grid, unsigned block);
SuspendedRef resume_block(SuspendedRef block);

// The running thread goes on when its block is resumed.
void yield_thread();

// Which thread of which grid is running.
struct Position {
    const Grid* grid;
    unsigned block, thread;
    unsigned barriers;  // how many the block has passed
};
extern __thread Position running __attribute__((tls_model("initial-exec")));

// Waits for the whole block. Unlike on a GPU, a thread that has ended does not count as having come. Returns how many
// threads gave a true `vote`.
unsigned meet_block(bool vote, const char* file, int line);

// Waits until the lanes of `mask` have all called the same `intrinsic` with that mask. Returns the `value` that lane
// `source` gave.
enum class Intrinsic { SyncWarp, Shuffle, ShuffleUp, ShuffleDown, ShuffleXor, Mma };
uint64_t meet_lanes(Intrinsic intrinsic, uint32_t mask, uint64_t value, unsigned source, int line);

}  // namespace stand_in::cuda
