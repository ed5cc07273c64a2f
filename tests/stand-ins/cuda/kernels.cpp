// Runs the backend's own kernels.cu on the host, one thread after another. Each load and store must be
// aligned, and lie within an operand that the launch's arguments describe.
#include <cmath>
#include <cstring>

#include "common/arithmetic.h"
#include "driver.h"

namespace {

using stand_in::Region;

struct Window {
    Region region;
    char* host;
};

struct Launch {
    const char* name;
    std::vector<Window> readable, writable;
    unsigned block, blocks, thread, threads;
    // What the first lane of the warp got from each reduction, and how many of them this lane has used.
    std::vector<float> reductions;
    size_t reductions_used;
};

__attribute__((tls_model("initial-exec"))) thread_local Launch* running;

char* locate(const std::vector<Window>& windows, uintptr_t address, size_t bytes, size_t alignment) {
    STAND_IN_REQUIRE(address % alignment == 0, "%s makes a misaligned access of %zu bytes", running->name, bytes);
    for (auto& [region, host] : windows) {
        size_t offset = address - region.address;
        if (offset >= region.span()) continue;
        bool gapless = region.rows == 1 || region.pitch_bytes == region.row_bytes;
        if (gapless ? offset + bytes <= region.span() : offset % region.pitch_bytes + bytes <= region.row_bytes)
            return host + offset;
    }
    stand_in::violation("%s touches %#lx, outside its operands", running->name, address);
}

}  // namespace

namespace device {

struct Dimension {
    unsigned x;
};

#define __device__
#define __global__
#define blockIdx (Dimension{running->block})
#define gridDim (Dimension{running->blocks})
#define threadIdx (Dimension{running->thread})
#define blockDim (Dimension{running->threads})

template <class T>
T read(uintptr_t address) {
    T value;
    memcpy(&value, locate(running->readable, address, sizeof(T), alignof(T)), sizeof(T));
    return value;
}

template <class T>
void write(uintptr_t address, T value) {
    memcpy(locate(running->writable, address, sizeof(T), alignof(T)), &value, sizeof(T));
}

void write_to_host(uintptr_t address, unsigned value) {
    __atomic_store_n(reinterpret_cast<unsigned*>(locate(running->writable, address, 4, 4)), value, __ATOMIC_RELEASE);
}

float widen_f16(uint16_t bits) { return stand_in::decode(stand_in::DType::F16, &bits); }

uint16_t narrow_f16(float value) {
    uint16_t bits;
    stand_in::encode(stand_in::DType::F16, value, &bits);
    return bits;
}

unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

template <class Partial, class Combine>
float warp_reduce(Partial partial, Combine combine) {
    STAND_IN_REQUIRE(running->threads % 32 == 0, "%s needs whole warps", running->name);
    if (running->thread % 32 == 0) {
        float value = partial(0);
        for (unsigned lane = 1; lane < 32; lane++) value = combine(value, partial(lane));
        running->reductions.push_back(value);
    }
    STAND_IN_REQUIRE(running->reductions_used < running->reductions.size(), "a warp of %s diverges", running->name);
    return running->reductions[running->reductions_used++];
}

#include "kernels.cu"

}  // namespace device

namespace {

using namespace device;

struct Footprint {
    std::vector<Region> reads, writes;
};

Region region_of(const Operand& operand, u64 rows, u64 cols, u64 offset = 0) {
    size_t size = operand.dtype == F32 ? 4 : 2;
    return {operand.address + offset * size, cols * size, rows, operand.pitch * size};
}

Footprint finishing(const Epilogue& epilogue, const Operand& out, u64 rows, u64 cols) {
    return {{region_of(epilogue.bias, epilogue.bias.address ? 1 : 0, cols)}, {region_of(out, rows, cols)}};
}

Footprint footprint(const SumArguments& a) {
    Footprint all = finishing(a.epilogue, a.out, a.rows, a.cols);
    for (u64 part = 0; part < a.count; part++) all.reads.push_back(region_of(a.first, a.rows, a.cols, part * a.stride));
    return all;
}

Footprint footprint(const CopyArguments& a) {
    return {{{a.from, a.row_bytes, a.rows, a.from_pitch_bytes}}, {{a.to, a.row_bytes, a.rows, a.to_pitch_bytes}}};
}

Footprint footprint(const SoftmaxArguments& a) {
    return {{region_of(a.scores, a.rows, a.cols)}, {region_of(a.out, a.rows, a.cols)}};
}

Footprint footprint(const MatmulArguments& p) {
    Footprint all = finishing(p.epilogue, p.out, p.m, p.n);
    all.reads.push_back(p.a_transposed ? region_of(p.a, p.k, p.m) : region_of(p.a, p.m, p.k));
    all.reads.push_back(p.b_transposed ? region_of(p.b, p.n, p.k) : region_of(p.b, p.k, p.n));
    if (p.accumulate) all.reads.push_back(all.writes[0]);
    return all;
}

Footprint footprint(const SignalArguments& a) { return {{}, {{a.address, 4}}}; }

template <class Arguments>
stand_in::Work work_of(const char* name, void (*kernel)(Arguments), void** parameters, unsigned blocks,
                       unsigned threads) {
    Arguments arguments = *static_cast<const Arguments*>(parameters[0]);
    Footprint operands = footprint(arguments);
    // Threads run in any order, so only an operand that is updated in place may be both read and written.
    for (const Region& input : operands.reads)
        STAND_IN_REQUIRE(input == operands.writes[0] || !input.overlaps(operands.writes[0]),
                         "the output of %s overlaps an input", name);
    auto step = [=] {
        Launch launch{name, {}, {}, 0, blocks, 0, threads, {}, 0};
        for (const Region& region : operands.reads) launch.readable.push_back({region, resolve(region, name)});
        for (const Region& region : operands.writes) launch.writable.push_back({region, resolve(region, name)});
        running = &launch;
        for (launch.block = 0; launch.block < blocks; launch.block++) {
            for (launch.thread = 0; launch.thread < threads; launch.thread++) {
                if (launch.thread % 32 == 0) launch.reductions.clear();
                launch.reductions_used = 0;
                kernel(arguments);
            }
        }
        running = nullptr;
        return true;
    };
    return {name, operands.reads, operands.writes, step};
}

}  // namespace

stand_in::cuda::Kernel stand_in::cuda::find_kernel(const std::string& name) {
#define OFFER(kernel)                                                 \
    if (name == #kernel)                                              \
    return [](void** parameters, unsigned blocks, unsigned threads) { \
        count(#kernel);                                               \
        return work_of(#kernel, kernel, parameters, blocks, threads); \
    }
    OFFER(coc_sum);
    OFFER(coc_sum_wide);
    OFFER(coc_copy);
    OFFER(coc_copy_wide);
    OFFER(coc_softmax);
    OFFER(coc_matmul);
    OFFER(coc_signal);
    return nullptr;
}
