#include "launch.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace stand_in::cuda {

using namespace std::chrono_literals;

__thread Launch* Launch::current_;

namespace {

// A multiprocessor always has room for one block, and has the registers for 8 warps of any kernel.
constexpr unsigned kWarpsOfMultiprocessor = 8;
// What the resident blocks of this thread's device take, in warps.
thread_local unsigned room_taken = 0;

// Kernels look at the clock or an abort word only every few thousand polls, so a launch in which nothing happens
// lets a block poll this often now and then. Threads that have yet to look come first.
constexpr unsigned kBurstPolls = 16384;
constexpr auto kBurstGap = 10ms;
// A stall lasts until the peers have been silent for the first of these, or at most for the second.
constexpr auto kSilence = 6ms, kLongestStall = 50ms;

Random random_for(const Footprint& operands, const Site& site) {
    thread_local uint64_t launches = 0;
    // Processes that share a device differ only in which memory is their own.
    uint64_t imported = 0;
    for (const Region& region : operands.relaxed) imported = imported * 2 + find_allocation(region.address).imported();
    return {seed(), uint64_t(site.device), launches++, imported};
}

}  // namespace

Work work_of(Grid grid, Footprint operands, const Site& site) {
    // Threads run in any order, so only an operand that is updated in place may be both read and written.
    for (const Region& output : operands.writes)
        for (const Region& input : operands.reads)
            STAND_IN_REQUIRE(input == output || !input.overlaps(output), "an output of %s overlaps an input",
                             grid.name);
    Work work{grid.name, operands.reads, operands.writes, nullptr};
    work.spins = !operands.relaxed.empty();
    work.step = [=, launch = std::shared_ptr<Launch>()]() mutable {
        if (!launch) launch = std::make_shared<Launch>(grid, operands, site);
        return launch->step();
    };
    return work;
}

Launch::Launch(const Grid& grid, const Footprint& operands, const Site& site)
    : random_(random_for(operands, site)),
      memory(grid.name, operands.relaxed, site, random_),
      grid_(grid),
      operands_(operands),
      device_room_(site.multiprocessors * kWarpsOfMultiprocessor),
      block_room_(std::min((grid.threads + kWarpSize - 1) / kWarpSize, kWarpsOfMultiprocessor)),
      preempted_one_in_(random_.pick({0, 0, 256, 8})),
      // There is a region for each rank or so, and about one rank in a call should lag.
      lags_(random_.one_in(operands.relaxed.size() + 1)),
      resident_limit_(random_.pick({1u, 1 + random_.below(grid.blocks), grid.blocks, grid.blocks})),
      unstarted_(grid.blocks) {
    std::iota(unstarted_.begin(), unstarted_.end(), 0);
    std::shuffle(unstarted_.begin(), unstarted_.end(), random_);
}

bool Launch::step() {
    if (resting()) return false;
    windows_ = {};
    for (const Region& region : operands_.reads) windows_.readable.push_back({region, resolve(region, grid_.name)});
    for (const Region& region : operands_.writes) windows_.writable.push_back({region, resolve(region, grid_.name)});
    windows = &windows_;
    current_ = this;
    while (!unstarted_.empty() || !resident_.empty() || memory.in_flight()) {
        if (!advance()) return false;
        if (resident_.empty() && !memory.in_flight()) continue;
        note_progress();
        if (random_.one_in(16)) memory.deliver_one_in(2);
        if (random_.one_in(8) || resting()) return false;
    }
    return true;
}

// Takes one turn, or returns false if there is none to take yet.
bool Launch::advance() {
    Block* ready = pick_ready();
    bool has_room = !unstarted_.empty() && room_taken + block_room_ <= device_room_;
    if (has_room && resident_.size() < resident_limit_ && (!ready || random_.one_in(2))) return start(), true;

    auto began = Clock::now();
    // What a turn costs in vain is paid back in sleep, since many ranks share few cores.
    auto repaid = [&](int factor) {
        return began + std::min<Clock::duration>((Clock::now() - began) * factor, kLongestStall);
    };
    if (ready) {
        if (!resume(*ready, 0)) rest_end_ = repaid(4);
        next_burst_ = Clock::now() + kBurstGap;
        return true;
    }
    if (memory.in_flight()) return has_waited() && (memory.deliver_one_in(random_.pick({1, 1, 2})), true);
    // Other work has held the multiprocessors so far, but it ends.
    if (has_room) return has_waited() && (resident_limit_ *= 4, true);
    if (std::any_of(resident_.begin(), resident_.end(), [](const Block& block) { return block.lagging; }))
        return stall(), true;
    if (resident_.empty() || began < next_burst_) return false;
    if (resume(resident_[random_.below(resident_.size())], kBurstPolls)) return true;
    next_burst_ = repaid(50) + kBurstGap;
    return false;
}

Launch::Block* Launch::pick_ready() {
    if (resident_.empty()) return nullptr;
    uint64_t now = changes();
    for (size_t first = random_.below(resident_.size()), index = 0; index < resident_.size(); index++) {
        Block& block = resident_[(first + index) % resident_.size()];
        if (block.preempted || (block.spinning && block.changes_seen != now)) return &block;
    }
    return nullptr;
}

void Launch::start() {
    Block block;
    block.changes_seen = changes();
    running_ = &block;
    polls_left_ = 0;
    block.suspended = start_block(grid_, unstarted_.back());
    running_ = nullptr;
    unstarted_.pop_back();
    if (!block.suspended) return;
    resident_.push_back(std::move(block));
    room_taken += block_room_;
    next_burst_ = Clock::now() + kBurstGap;
}

// Returns whether the block has plainly got on.
bool Launch::resume(Block& block, unsigned polls) {
    unsigned was_spinning = std::exchange(block.spinning, 0);
    bool was_preempted = std::exchange(block.preempted, false);
    block.lagging = block.has_stored = false;
    block.changes_seen = changes();
    running_ = &block;
    polls_left_ = polls;
    burst_is_for_all_ = std::exchange(block.all_have_looked, true);
    block.suspended = resume_block(std::move(block.suspended));
    if (block.suspended) return was_preempted || block.has_stored || block.spinning < was_spinning;
    resident_.erase(resident_.begin() + (&block - resident_.data()));
    room_taken -= block_room_;
    return true;
}

// False for a seeded while, in which peers can look at what has been done so far.
bool Launch::has_waited() {
    auto now = Clock::now();
    if (wait_end_ == Clock::time_point()) wait_end_ = now + random_.pick({0us, 0us, 500us, 3000us});
    if (now < wait_end_) return false;
    wait_end_ = {};
    return true;
}

// All stores have arrived, and the lagging threads have yet to load. The peers may now run ahead.
void Launch::stall() {
    for (Block& block : resident_) block.preempted |= block.lagging;
    if (!random_.one_in(++lags_ended_)) return;
    changes_in_stall_ = memory.changes_to_used();
    rest_end_ = Clock::now() + kSilence;
    stall_limit_ = Clock::now() + kLongestStall;
}

bool Launch::resting() {
    if (rest_end_ == Clock::time_point()) return false;
    auto now = Clock::now();
    uint64_t changes = memory.changes_to_used();
    if (now < stall_limit_ && std::exchange(changes_in_stall_, changes) != changes) rest_end_ = now + kSilence;
    if (now < rest_end_) return true;
    rest_end_ = stall_limit_ = {};
    return false;
}

Launch::Thread& Launch::running_thread() {
    if (running_->threads.empty()) running_->threads.resize(grid_.threads);
    return running_->threads[running.thread];
}

void Launch::after_store() {
    Thread& self = running_thread();
    self.has_stored = running_->has_stored = true;
    self.has_spun = self.has_looked = false;
}

void Launch::before_load(uintptr_t address) {
    if (std::exchange(running_thread().has_stored, false) && lags_) {
        for (unsigned ended = lags_ended_; ended == lags_ended_; yield_thread()) running_->lagging = true;
    }
    before_poll(address);
}

void Launch::before_poll(uintptr_t address) {
    if (running_thread().landmark == address) {
        spin();
    } else if (!running_thread().has_spun && random_.one_in(preempted_one_in_)) {
        running_->preempted = true;
        yield_thread();
    }
    Thread& self = running_thread();
    if ((self.polls & (self.polls + 1)) == 0) self.landmark = address;
    self.polls++;
    if (polls_left_) polls_left_--;
}

void Launch::before_look(uintptr_t address) {
    before_poll(address);
    running_thread().has_looked = running_thread().has_spun;
}

void Launch::spin() {
    Thread& self = running_thread();
    self.landmark = self.polls = 0;
    self.has_spun = true;
    if ((burst_is_for_all_ || !self.has_looked) && polls_left_ && polls_left_--) return;
    running_->all_have_looked &= self.has_looked;
    running_->spinning++;
    yield_thread();
}

}  // namespace stand_in::cuda
