// Stacks that take turns on one thread of the host.
#pragma once

#include <setjmp.h>

#include <cstddef>
#include <vector>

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

    // Makes the next switch to this fibre start `main` afresh.
    void rewind() { rewound_ = true; }
    bool rewound() const { return rewound_; }

    // A fibre that is not running can be put aside, used for something else, and brought back.
    void save(std::vector<char>& image) const;
    // Returns where the next fibre's image starts.
    const char* restore(const char* image);

private:
    [[noreturn]] void start();
    [[noreturn]] static void enter();

    jmp_buf entry_, saved_;
    void (*main_)() = nullptr;
    char *top_ = nullptr, *bottom_ = nullptr;  // of the part of the stack that is in use
    bool rewound_ = false;
};

}  // namespace stand_in::cuda
