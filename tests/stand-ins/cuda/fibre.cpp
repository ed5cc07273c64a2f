// The fortified longjmp refuses to jump to another stack.
#undef _FORTIFY_SOURCE

#include "fibre.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>

#include "common/probe.h"

namespace stand_in::cuda {
namespace {

thread_local Fibre* starting;

}  // namespace

Fibre::Fibre(void (*main)()) : main_(main), rewound_(true) {}

// swapcontext would make a system call on every switch.
void Fibre::switch_to(Fibre& next) {
    constexpr size_t kOwnFrameBytes = 128;
    bottom_ = static_cast<char*>(__builtin_frame_address(0)) - kOwnFrameBytes;
    if (_setjmp(saved_)) return;
    if (!next.rewound_) _longjmp(next.saved_, 1);
    next.rewound_ = false;
    if (!next.top_) next.start();
    _longjmp(next.entry_, 1);
}

void Fibre::save(std::vector<char>& image) const {
    auto append = [&](const void* from, size_t bytes) {
        image.insert(image.end(), static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
    };
    append(&saved_, sizeof saved_);
    append(&bottom_, sizeof bottom_);
    append(bottom_, top_ - bottom_);
}

const char* Fibre::restore(const char* image) {
    auto take = [&](void* to, size_t bytes) { memcpy(to, image, bytes), image += bytes; };
    take(&saved_, sizeof saved_);
    take(&bottom_, sizeof bottom_);
    take(bottom_, top_ - bottom_);
    rewound_ = false;
    return image;
}

void Fibre::enter() {
    Fibre* volatile self = starting;
    _setjmp(self->entry_);
    self->main_();
    violation("a fibre has returned");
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
    top_ = stack + context.uc_stack.ss_size;
    starting = this;
    makecontext(&context, enter, 0);
    setcontext(&context);
    violation("the host cannot start a fibre");
}

}  // namespace stand_in::cuda
