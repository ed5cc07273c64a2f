#include "spinning.h"

#include <atomic>
#include <chrono>
#include <tuple>

#include "launch.h"

namespace stand_in::cuda {
namespace {

const auto started = std::chrono::steady_clock::now();
std::atomic<uint64_t> clock_rate = 1;

// The host's memory has the same address on both sides.
uint32_t* word_of_host(const std::vector<Window>& otherwise, uintptr_t address) {
    uint32_t* word = Launch::current().memory.word_at(address, otherwise);
    STAND_IN_REQUIRE(uintptr_t(word) == address, "%s takes device memory for the host's", running.grid->name);
    return word;
}

}  // namespace

void store_relaxed(uintptr_t address, uint64_t first, uint64_t second) {
    Launch::current().memory.store(address, first, second);
    Launch::current().after_store();
}

void load_relaxed(uintptr_t address, unsigned long long& first, unsigned long long& second) {
    Launch::current().before_load(address);
    std::tie(first, second) = Launch::current().memory.load(address);
}

void fence(Scope scope) { Launch::current().memory.fence(scope); }

uint32_t add_atomically(uintptr_t address, uint32_t value) {
    Launch::current().before_poll(address);
    if (value) Launch::current().note_atomic();
    return __atomic_fetch_add(Launch::current().memory.word_at(address, windows->writable), value, __ATOMIC_RELAXED);
}

uint32_t read_from_host(uintptr_t address) {
    Launch::current().before_look(address);
    return __atomic_load_n(word_of_host(windows->readable, address), __ATOMIC_ACQUIRE);
}

void write_to_host(uintptr_t address, uint32_t value) {
    Launch::current().memory.store_to_host(word_of_host(windows->writable, address), value);
    Launch::current().after_store_to_host();
}

unsigned long long nanoseconds() {
    constexpr uintptr_t kClock = 1;
    Launch::current().before_look(kClock);
    return std::chrono::nanoseconds(std::chrono::steady_clock::now() - started).count() * clock_rate;
}

extern "C" void coc_stand_in_set_clock_rate(uint64_t rate) { clock_rate = rate; }

void pause() { Launch::current().spin(); }

}  // namespace stand_in::cuda
