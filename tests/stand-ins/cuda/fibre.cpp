// The fortified longjmp refuses to jump to another stack.
#undef _FORTIFY_SOURCE

#include "fibre.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <utility>

#include "common/probe.h"

namespace stand_in::cuda {

Fibre::Fibre(void (*main)()) : unstarted_main_(main) {}

// swapcontext would make a system call on every switch.
void Fibre::switch_to(Fibre& next) {
    if (_setjmp(saved_)) return;
    if (next.unstarted_main_) next.start();
    _longjmp(next.saved_, 1);
}

void Fibre::start() {
    constexpr size_t kGuardBytes = 64 << 10, kStackBytes = 128 << 10, kCacheLine = 64;
    void* guard = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    STAND_IN_REQUIRE(guard != MAP_FAILED, "the host cannot map a stack");
    char* stack = static_cast<char*>(guard) + kGuardBytes;
    STAND_IN_REQUIRE(mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE) == 0, "the host cannot map a stack");

    // Tops at one offset in their pages would compete for the same few lines of the cache.
    thread_local size_t started = 0;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, kStackBytes - started++ * 5 % 48 * kCacheLine};
    context.uc_link = nullptr;
    makecontext(&context, std::exchange(unstarted_main_, nullptr), 0);
    setcontext(&context);
    violation("the host cannot start a fibre");
}

}  // namespace stand_in::cuda
