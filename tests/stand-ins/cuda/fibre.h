// Stacks that take turns on one thread of the host.
#pragma once

#include <setjmp.h>

#include <cstddef>

namespace stand_in::cuda {

class Fibre {
public:
    // Stands for the stack that the host's thread came with.
    Fibre() = default;
    // `main` starts at the first switch to this fibre, and must not return. The stack is never freed.
    explicit Fibre(void (*main)());
    Fibre(const Fibre&) = delete;

    // Leaves this fibre, which is the running one, until another switches back.
    void switch_to(Fibre& next);

private:
    [[noreturn]] void start();

    jmp_buf saved_;
    void (*unstarted_main_)() = nullptr;
};

}  // namespace stand_in::cuda
