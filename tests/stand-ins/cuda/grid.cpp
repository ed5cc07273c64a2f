#include "grid.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "common/probe.h"
#include "fibre.h"

namespace stand_in::cuda {

__thread Position running;

namespace {

constexpr unsigned kMaxWarps = kMaxBlockThreads / kWarpSize;

// What a thread that waits has left behind.
struct Waiter {
    Fibre* fibre;
    int line;
    Intrinsic intrinsic;
    uint32_t mask;
    unsigned source;
    uint64_t given, received;
};

// The barrier and the exchanges that only some of a block's threads have come to.
struct Meetings {
    uint32_t waiting_lanes[kMaxWarps] = {};
    unsigned at_barrier = 0, votes = 0;
    int barrier_line = 0;
};

}  // namespace

struct Suspended {
    Position position;
    Meetings meetings;
    std::vector<Waiter> waiters;
    std::vector<uint16_t> yielded;
    std::vector<char> stacks, shared;
};

namespace {

// A thread starts on the fibre where the last one ended, so only threads that wait cost a switch or a stack. All blocks
// use the same fibres: a stack for each thread of each resident block would be more mappings than Linux allows.
class Scheduler {
public:
    SuspendedRef start(const Grid& grid, unsigned block) {
        running = {&grid, block, 0, 0};
        grid.shared.poison();
        release_block();
        switch_to(idle_fibre());
        return yielded_.empty() ? nullptr : suspend(std::make_shared<Suspended>());
    }

    SuspendedRef resume(SuspendedRef block) {
        running = block->position;
        running.grid->shared.restore(block->shared);
        meetings_ = block->meetings;
        std::copy(block->waiters.begin(), block->waiters.end(), waiters_);
        const char* image = block->stacks.data();
        for (const Waiter& waiter : block->waiters)
            if (waiter.fibre) image = waiter.fibre->restore(image);
        idle_.erase(std::remove_if(idle_.begin(), idle_.end(), [](Fibre* f) { return !f->rewound(); }), idle_.end());
        std::shuffle(block->yielded.begin(), block->yielded.end(), random_);
        for (uint16_t thread : block->yielded) ready_[ready_count_++] = thread;
        switch_to(*waiters_[block->yielded.back()].fibre);
        return yielded_.empty() ? nullptr : suspend(std::move(block));
    }

    void yield() {
        yielded_.push_back(running.thread);
        wait();
    }

    unsigned meet_block(bool vote, const char* file, int line) {
        if (line == skipped_line_ && strcmp(basename(file), skipped_file_) == 0) return vote;
        STAND_IN_REQUIRE(meetings_.at_barrier == 0 || line == meetings_.barrier_line,
                         "threads of a block of %s wait at different barriers, on lines %d and %d", running.grid->name,
                         meetings_.barrier_line, line);
        meetings_.barrier_line = line;
        meetings_.votes += vote;
        if (++meetings_.at_barrier == running.grid->threads) running.barriers++, release_block();
        wait();
        return last_votes_;
    }

    uint64_t meet_lanes(Intrinsic intrinsic, uint32_t mask, uint64_t value, unsigned source, int line) {
        unsigned warp = running.thread / kWarpSize, lane = running.thread % kWarpSize;
        STAND_IN_REQUIRE(mask >> lane & 1, "lane %u of %s is not in its own mask %#x, on line %d", lane,
                         running.grid->name, mask, line);
        STAND_IN_REQUIRE(mask >> source & 1, "%s reads lane %u, which is not in the mask %#x, on line %d",
                         running.grid->name, source, mask, line);
        Waiter& self = waiters_[running.thread];
        self = {nullptr, line, intrinsic, mask, source, value, 0};
        meetings_.waiting_lanes[warp] |= 1u << lane;
        if ((meetings_.waiting_lanes[warp] & mask) == mask) exchange_if_agreed(warp, intrinsic, mask);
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

    SuspendedRef suspend(SuspendedRef block) {
        block->position = running;
        block->shared = running.grid->shared.save();
        block->meetings = std::exchange(meetings_, {});
        block->waiters.assign(waiters_, waiters_ + running.grid->threads);
        block->yielded = std::exchange(yielded_, {});
        block->stacks.clear();
        for (unsigned thread = 0; thread < running.grid->threads; thread++) {
            Fibre* fibre = std::exchange(waiters_[thread].fibre, nullptr);
            if (!fibre) continue;
            bool in_exchange = block->meetings.waiting_lanes[thread / kWarpSize] >> thread % kWarpSize & 1;
            STAND_IN_REQUIRE(!in_exchange || waiters_[thread].intrinsic != Intrinsic::Mma,
                             "a lane that yields while its warp is in an mma is not modelled");
            fibre->save(block->stacks);
            make_idle(fibre);
        }
        return block;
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
            make_idle(current_);
            switch_to(*next);
        }
    }

    void wait() {
        if (ready_count_ == 0) require_no_waiters();
        Waiter& self = waiters_[running.thread];
        self.fibre = current_;
        Fibre* next = ready_count_ ? waiters_[ready_[ready_count_ - 1]].fibre : &host_;
        if (next != current_) switch_to(next ? *next : idle_fibre());
        running.thread = ready_[--ready_count_];
        self.fibre = nullptr;
    }

    void switch_to(Fibre& next) {
        Fibre* previous = current_;
        current_ = &next;
        previous->switch_to(next);
    }

    void make_idle(Fibre* fibre) {
        fibre->rewind();
        idle_.push_back(fibre);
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
        meetings_.waiting_lanes[warp] &= ~mask;
        release_lanes(warp, mask);
    }

    void release_block() {
        meetings_.at_barrier = 0;
        last_votes_ = std::exchange(meetings_.votes, 0);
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

    // For when no thread can run: unless some have yielded, one that still waits would do so for ever.
    void require_no_waiters() const {
        if (!yielded_.empty()) return;
        for (unsigned warp = 0; warp < kMaxWarps; warp++) {
            if (!meetings_.waiting_lanes[warp]) continue;
            const Waiter& waiter = waiters_[warp * kWarpSize + __builtin_ctz(meetings_.waiting_lanes[warp])];
            violation("not all lanes of the mask %#x make the same call as on line %d of %s", waiter.mask, waiter.line,
                      running.grid->name);
        }
        STAND_IN_REQUIRE(meetings_.at_barrier == 0, "only %u of %u threads reach the barrier on line %d of %s",
                         meetings_.at_barrier, running.grid->threads, meetings_.barrier_line, running.grid->name);
    }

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
    std::vector<uint16_t> yielded_;
    Meetings meetings_;
    unsigned last_votes_ = 0;
};

}  // namespace

SuspendedRef start_block(const Grid& grid, unsigned block) { return Scheduler::of_this_thread().start(grid, block); }

SuspendedRef resume_block(SuspendedRef block) { return Scheduler::of_this_thread().resume(std::move(block)); }

void yield_thread() { Scheduler::of_this_thread().yield(); }

unsigned meet_block(bool vote, const char* file, int line) {
    return Scheduler::of_this_thread().meet_block(vote, file, line);
}

uint64_t meet_lanes(Intrinsic intrinsic, uint32_t mask, uint64_t value, unsigned source, int line) {
    return Scheduler::of_this_thread().meet_lanes(intrinsic, mask, value, source, line);
}

}  // namespace stand_in::cuda
