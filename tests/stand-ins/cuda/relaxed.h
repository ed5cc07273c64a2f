// One launch's view of the memory that kernels share while they run, after the PTX ISA's memory consistency model.
//
// Each 8 bytes of a store travel alone, and the seed holds some of them back. A store has arrived at the latest when
// - a thread that is ordered after it uses that address, or passes a fence whose scope includes the memory;
// - the kernel ends.
// A thread is ordered after the stores of its warp, after those of its block before a barrier, and after those that
// any fence has covered.
#pragma once

#include <memory>
#include <vector>

#include "accesses.h"
#include "links.h"
#include "random.h"

namespace stand_in::cuda {

enum class Scope { Device, System };

class RelaxedMemory {
public:
    RelaxedMemory(const char* kernel, const std::vector<Region>& regions, const Site& site, Random& random);

    // These act for the running thread.
    void store(uintptr_t address, uint64_t first, uint64_t second);
    std::pair<uint64_t, uint64_t> load(uintptr_t address);
    void fence(Scope scope);
    void store_to_host(uint32_t* word, uint32_t value);
    // Where the host finds 4 bytes of this device or of the host, in a relaxed region or else in one of the windows.
    uint32_t* word_at(uintptr_t address, const std::vector<Window>& otherwise);

    bool in_flight() const { return in_flight_ > 0; }
    // Each store that is held back arrives with this chance.
    void deliver_one_in(unsigned cases);

    // These grow when any kernel changes the memory that this one has loaded from, or has used at all.
    uint64_t changes_to_loaded() const { return changes(true); }
    uint64_t changes_to_used() const { return changes(false); }

private:
    // A region is looked up at its first use: a kernel that leaves at once may name memory that is gone.
    struct Target {
        Region region;
        std::shared_ptr<Backing> backing = nullptr;
        char* host = nullptr;
        Link link = {};
        bool on_device = false, foreign = false, loaded = false;
    };
    struct Store {
        void* word;  // null in a free slot
        uint64_t value;
        const Target* target;  // null for 4 bytes of the host's
        unsigned block, warp, barriers;
        bool fenced;
    };

    Target* find(uintptr_t address, size_t bytes);
    Target& target_of_pair(uintptr_t address);
    void open(Target& target);
    void require_live(const Target& target) const;
    void send(void* word, uint64_t value, const Target* target);
    Store& slot_of(const void* word);
    bool precedes_running_thread(const Store& store) const;
    void write(const Store& store);
    void deliver(Store& store);
    uint64_t changes(bool only_loaded) const;

    const char* kernel_;
    Site site_;
    Random& random_;
    const unsigned held_one_in_;
    std::vector<Target> targets_;
    // By a hash of the address. A store pushes out the one in its slot.
    std::vector<Store> slots_;
    size_t in_flight_ = 0;
};

}  // namespace stand_in::cuda
