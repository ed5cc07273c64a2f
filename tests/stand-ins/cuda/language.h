// What CUDA C++ adds to C++, for kernels that are compiled for the host inside `namespace device`.
#pragma once

#include <cmath>
#include <cstring>

#include "accesses.h"
#include "common/arithmetic.h"
#include "grid.h"
#include "spinning.h"
#include "tensor_cores.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// prepare.sh reads the bound from the text.
#define __launch_bounds__(...)
// `used` tells the compiler that others write it too, as the poisoning does.
#define __shared__ __attribute__((used)) thread_local

#define threadIdx (::device::uint3{::stand_in::cuda::running.thread, 0, 0})
#define blockIdx (::device::uint3{::stand_in::cuda::running.block, 0, 0})
#define blockDim (::device::uint3{::stand_in::cuda::running.grid->threads, 1, 1})
#define gridDim (::device::uint3{::stand_in::cuda::running.grid->blocks, 1, 1})

namespace device {

namespace host = stand_in::cuda;

constexpr int warpSize = host::kWarpSize;

struct uint3 {
    unsigned x, y, z;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// The other mathematical functions are C's.
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
inline float __fadd_rn(float x, float y) { return x + y; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline unsigned min(unsigned x, unsigned y) { return x < y ? x : y; }
inline unsigned max(unsigned x, unsigned y) { return x < y ? y : x; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline unsigned own_lane() { return host::running.thread % warpSize; }

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    host::meet_block(false, file, line);
}

inline int __syncthreads_or(int vote, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return host::meet_block(vote, file, line) > 0;
}

inline int __syncthreads_and(int vote, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return host::meet_block(!vote, file, line) == 0;
}

inline void __threadfence() { host::fence(host::Scope::Device); }
inline void __threadfence_system() { host::fence(host::Scope::System); }

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
    host::meet_lanes(host::Intrinsic::SyncWarp, mask, 0, own_lane(), line);
}

template <class T>
T shuffle_from(unsigned source, host::Intrinsic intrinsic, unsigned mask, T value, int width, int line) {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
    STAND_IN_REQUIRE(width > 0 && warpSize % width == 0, "a shuffle has the width %d, on line %d", width, line);
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = host::meet_lanes(intrinsic, mask, bits, source, line);
    memcpy(&value, &bits, sizeof value);
    return value;
}

// A warp is cut into groups of `width` lanes.
template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize, int line = __builtin_LINE()) {
    unsigned source = (own_lane() & -width) | (lane & (width - 1));
    return shuffle_from(source, host::Intrinsic::Shuffle, mask, value, width, line);
}

// With these two, a lane whose source lies outside its group keeps its value.
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize, int line = __builtin_LINE()) {
    unsigned source = (own_lane() & (width - 1)) >= delta ? own_lane() - delta : own_lane();
    return shuffle_from(source, host::Intrinsic::ShuffleUp, mask, value, width, line);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize, int line = __builtin_LINE()) {
    unsigned source = delta < width - (own_lane() & (width - 1)) ? own_lane() + delta : own_lane();
    return shuffle_from(source, host::Intrinsic::ShuffleDown, mask, value, width, line);
}

// This one may read from an earlier group, but not from a later one.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize, int line = __builtin_LINE()) {
    unsigned partner = (own_lane() ^ flip) % warpSize;
    unsigned source = partner <= (own_lane() | (width - 1)) ? partner : own_lane();
    return shuffle_from(source, host::Intrinsic::ShuffleXor, mask, value, width, line);
}

// The rest is what the kernels define for NVRTC alone: access to device memory, and a few instructions.

template <class T>
T read(uintptr_t address) {
    T value;
    memcpy(&value, host::locate<T>(host::windows->readable, address), sizeof(T));
    return value;
}

template <class T>
void write(uintptr_t address, T value) {
    memcpy(host::locate<T>(host::windows->writable, address), &value, sizeof(T));
}

using host::load_relaxed, host::store_relaxed, host::add_atomically;
using host::nanoseconds, host::pause;
using host::read_from_host, host::write_to_host;

inline float widen_f16(uint16_t bits) { return stand_in::decode(stand_in::DType::F16, &bits); }

inline uint16_t narrow_f16(float value) {
    uint16_t bits;
    stand_in::encode(stand_in::DType::F16, value, &bits);
    return bits;
}

inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) { return (bits & mask) | set; }

using host::fma_pairs, host::mma;

}  // namespace device
