// Runs a kernel's blocks, in turns that the seed picks.
//
// A block that never waits runs to its end in one turn. One whose threads spin is put aside until the memory changes,
// and the device's thread meanwhile serves its other streams, or sleeps.
#pragma once

#include <chrono>
#include <vector>

#include "accesses.h"
#include "common/queue.h"
#include "grid.h"
#include "relaxed.h"

namespace stand_in::cuda {

struct Footprint {
    // Memory of the kernel's own device or of the host. Streams and events must order these accesses.
    std::vector<Region> reads, writes;
    // Memory that `read` and `write` do not reach, and that other kernels may use meanwhile. It may be a peer's.
    std::vector<Region> relaxed = {};
};

Work work_of(Grid grid, Footprint operands, const Site& site);

class Launch {
    using Clock = std::chrono::steady_clock;

    // Constructed before `memory`, which draws from it.
    Random random_;

public:
    Launch(const Grid& grid, const Footprint& operands, const Site& site);

    // That of the running thread.
    static Launch& current() { return *current_; }

    // Returns true when all blocks have ended and all stores have arrived.
    bool step();

    // The running thread calls these. All but the first three may yield.
    void after_store();
    void after_store_to_host() { running_->has_stored = true; }
    void note_atomic() { atomics_++; }
    void before_load(uintptr_t address);
    void before_poll(uintptr_t address);
    void before_look(uintptr_t address);  // at the clock or the host
    void spin();

    RelaxedMemory memory;

private:
    struct Thread {
        // A thread spins if it comes back to this address, which moves on at each power of two of its polls.
        uintptr_t landmark = 0;
        uint64_t polls = 0;
        // Whether it has stored since its last load, spun since its last store, and then looked at the clock or the
        // host.
        bool has_stored = false, has_spun = false, has_looked = false;
    };
    struct Block {
        SuspendedRef suspended;
        std::vector<Thread> threads;
        // Of its last turn.
        uint64_t changes_seen = 0;
        unsigned spinning = 0;
        bool preempted = false, lagging = false, has_stored = false, all_have_looked = true;
    };

    bool advance();
    Block* pick_ready();
    void start();
    bool resume(Block& block, unsigned polls);
    bool has_waited();
    void stall();
    bool resting();
    Thread& running_thread();
    uint64_t changes() const { return memory.changes_to_loaded() + atomics_; }

    static __thread Launch* current_ __attribute__((tls_model("initial-exec")));

    const Grid grid_;
    const Footprint operands_;
    const unsigned device_room_, block_room_;
    Windows windows_;

    // How the seed treats this launch.
    const unsigned preempted_one_in_;
    const bool lags_;
    size_t resident_limit_;

    std::vector<unsigned> unstarted_;
    std::vector<Block> resident_;
    Block* running_ = nullptr;
    uint64_t atomics_ = 0, changes_in_stall_ = 0;
    unsigned polls_left_ = 0, lags_ended_ = 0;
    bool burst_is_for_all_ = false;
    Clock::time_point rest_end_, stall_limit_, wait_end_, next_burst_;
};

}  // namespace stand_in::cuda
