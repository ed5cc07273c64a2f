// A generator that costs nothing to seed, since each launch has one. It is SplitMix64.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace stand_in::cuda {

class Random {
public:
    using result_type = uint64_t;
    static constexpr uint64_t min() { return 0; }
    static constexpr uint64_t max() { return UINT64_MAX; }

    Random(std::initializer_list<uint64_t> seeds) {
        for (uint64_t seed : seeds) state_ = (*this)() ^ seed;
    }

    uint64_t operator()() {
        uint64_t bits = state_ += 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return bits ^ bits >> 31;
    }
    uint32_t below(uint32_t limit) { return ((*this)() >> 32) * limit >> 32; }
    // Never, for 0.
    bool one_in(uint32_t cases) { return cases && below(cases) == 0; }
    template <class T>
    T pick(std::initializer_list<T> choices) {
        return choices.begin()[below(choices.size())];
    }

private:
    uint64_t state_ = 0;
};

}  // namespace stand_in::cuda
