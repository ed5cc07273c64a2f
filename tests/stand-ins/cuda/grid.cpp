#include "grid.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "common/probe.h"
#include "fibre.h"

namespace stand_in::cuda {

__thread Position running;

namespace {

// What a thread that waits has left behind.
struct Waiter {
    Fibre* fibre;
    int line;
    Intrinsic intrinsic;
    uint32_t mask;
    unsigned source;
    uint64_t given, received;
};

// A thread starts on the fibre where the last one ended, so only threads that wait cost a switch or a stack.
class Scheduler {
public:
    void run(const Grid& grid) {
        std::vector<unsigned> blocks(grid.blocks);
        std::iota(blocks.begin(), blocks.end(), 0);
        std::shuffle(blocks.begin(), blocks.end(), random_);
        for (unsigned block : blocks) {
            running = {&grid, block, 0};
            grid.shared.poison();
            release_block();
            switch_to(idle_fibre());
        }
    }

    void meet_block(const char* file, int line) {
        if (line == skipped_line_ && strcmp(basename(file), skipped_file_) == 0) return;
        STAND_IN_REQUIRE(at_barrier_ == 0 || line == barrier_line_,
                         "threads of a block of %s wait at different barriers, on lines %d and %d", running.grid->name,
                         barrier_line_, line);
        barrier_line_ = line;
        if (++at_barrier_ == running.grid->threads) release_block();
        wait();
    }

    uint64_t meet_lanes(Intrinsic intrinsic, uint32_t mask, uint64_t value, unsigned source, int line) {
        unsigned warp = running.thread / kWarpSize, lane = running.thread % kWarpSize;
        STAND_IN_REQUIRE(mask >> lane & 1, "lane %u of %s is not in its own mask %#x, on line %d", lane,
                         running.grid->name, mask, line);
        STAND_IN_REQUIRE(mask >> source & 1, "%s reads lane %u, which is not in the mask %#x, on line %d",
                         running.grid->name, source, mask, line);
        Waiter& self = waiters_[running.thread];
        self = {nullptr, line, intrinsic, mask, source, value, 0};
        waiting_lanes_[warp] |= 1u << lane;
        if ((waiting_lanes_[warp] & mask) == mask) exchange_if_agreed(warp, intrinsic, mask);
        wait();
        return self.received;
    }

    static Scheduler& of_this_thread() {
        thread_local auto* scheduler = new Scheduler;
        return *scheduler;
    }

private:
    Scheduler() {
        if (const char* place = getenv("COC_STAND_IN_SKIP_BARRIER"))
            sscanf(place, "%63[^:]:%d", skipped_file_, &skipped_line_);
    }

    // The main function of every fibre.
    [[noreturn]] void serve() {
        for (;;) {
            Fibre* next = ready_count_ ? waiters_[ready_[ready_count_ - 1]].fibre : &host_;
            if (!next) {
                running.thread = ready_[--ready_count_];
                running.grid->kernel();
                continue;
            }
            if (next == &host_) require_no_waiters();
            idle_.push_back(current_);
            switch_to(*next);
        }
    }

    void wait() {
        if (ready_count_ == 0) require_no_waiters();
        Waiter& self = waiters_[running.thread];
        self.fibre = current_;
        Fibre* next = waiters_[ready_[ready_count_ - 1]].fibre;
        if (next != current_) switch_to(next ? *next : idle_fibre());
        running.thread = ready_[--ready_count_];
        self.fibre = nullptr;
    }

    void switch_to(Fibre& next) {
        Fibre* previous = current_;
        current_ = &next;
        previous->switch_to(next);
    }

    Fibre& idle_fibre() {
        if (idle_.empty()) return *new Fibre([] { of_this_thread().serve(); });
        Fibre* fibre = idle_.back();
        idle_.pop_back();
        return *fibre;
    }

    // A lane with another mask may be in an earlier exchange, and come to this one later.
    void exchange_if_agreed(unsigned warp, Intrinsic intrinsic, uint32_t mask) {
        Waiter* lanes = &waiters_[warp * kWarpSize];
        for (unsigned lane = 0; lane < kWarpSize; lane++)
            if (mask >> lane & 1 && (lanes[lane].mask != mask || lanes[lane].intrinsic != intrinsic)) return;
        for (unsigned lane = 0; lane < kWarpSize; lane++)
            if (mask >> lane & 1) lanes[lane].received = lanes[lanes[lane].source].given;
        waiting_lanes_[warp] &= ~mask;
        release_lanes(warp, mask);
    }

    void release_block() {
        at_barrier_ = 0;
        unsigned threads = running.grid->threads, count = (threads + kWarpSize - 1) / kWarpSize, warps[kMaxWarps];
        std::iota(warps, warps + count, 0);
        std::shuffle(warps, warps + count, random_);
        for (unsigned index = 0; index < count; index++) {
            unsigned lanes = std::min(kWarpSize, threads - warps[index] * kWarpSize);
            release_lanes(warps[index], ~0u >> (kWarpSize - lanes));
        }
    }

    // An odd step visits every lane once, and costs less than a shuffle.
    void release_lanes(unsigned warp, uint32_t mask) {
        uint64_t bits = random_();
        unsigned first = bits % kWarpSize, step = bits / kWarpSize % kWarpSize | 1;
        for (unsigned index = 0; index < kWarpSize; index++) {
            unsigned lane = (first + index * step) % kWarpSize;
            if (mask >> lane & 1) ready_[ready_count_++] = warp * kWarpSize + lane;
        }
    }

    // For when no thread can run: one that still waits would do so for ever.
    void require_no_waiters() const {
        for (unsigned warp = 0; warp < kMaxWarps; warp++) {
            if (!waiting_lanes_[warp]) continue;
            const Waiter& waiter = waiters_[warp * kWarpSize + __builtin_ctz(waiting_lanes_[warp])];
            violation("not all lanes of the mask %#x make the same call as on line %d of %s", waiter.mask, waiter.line,
                      running.grid->name);
        }
        STAND_IN_REQUIRE(at_barrier_ == 0, "only %u of %u threads reach the barrier on line %d of %s", at_barrier_,
                         running.grid->threads, barrier_line_, running.grid->name);
    }

    static constexpr unsigned kMaxWarps = kMaxBlockThreads / kWarpSize;

    std::mt19937_64 random_{seed()};
    char skipped_file_[64] = {};
    int skipped_line_ = 0;

    Fibre host_;
    Fibre* current_ = &host_;
    std::vector<Fibre*> idle_;

    // A stack, so that lanes which have just met go on before any other warp. A thread takes itself off.
    uint16_t ready_[kMaxBlockThreads];
    unsigned ready_count_ = 0;
    Waiter waiters_[kMaxBlockThreads] = {};
    uint32_t waiting_lanes_[kMaxWarps] = {};
    unsigned at_barrier_ = 0;
    int barrier_line_ = 0;
};

}  // namespace

void run(const Grid& grid) { Scheduler::of_this_thread().run(grid); }

void meet_block(const char* file, int line) { Scheduler::of_this_thread().meet_block(file, line); }

uint64_t meet_lanes(Intrinsic intrinsic, uint32_t mask, uint64_t value, unsigned source, int line) {
    return Scheduler::of_this_thread().meet_lanes(intrinsic, mask, value, source, line);
}

}  // namespace stand_in::cuda
