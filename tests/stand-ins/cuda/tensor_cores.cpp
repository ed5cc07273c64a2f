#include "tensor_cores.h"

#include <cmath>

#include "common/arithmetic.h"
#include "grid.h"

namespace stand_in::cuda {
namespace {

float half_of(bool is_f16, uint32_t pair, int half) {
    uint16_t bits = pair >> 16 * half;
    return is_f16 ? decode(DType::F16, &bits) : __builtin_bit_cast(float, uint32_t(bits) << 16);
}

struct Tiles {
    float a[16][16], b_transposed[8][16];
};

// A lane may reach its next product before the others have left this one, so each warp has two places in turn.
struct Exchange {
    Tiles tiles[kMaxBlockThreads / kWarpSize][2];
    bool turn[kMaxBlockThreads];
};

}  // namespace

uint32_t fma_pairs(bool is_f16, uint32_t a, uint32_t b, uint32_t c) {
    uint16_t bits[2];
    for (int half = 0; half < 2; half++) {
        double exact = double(half_of(is_f16, a, half)) * half_of(is_f16, b, half) + half_of(is_f16, c, half);
        encode(is_f16 ? DType::F16 : DType::BF16, exact, &bits[half]);
    }
    return uint32_t(bits[1]) << 16 | bits[0];
}

void mma(bool is_f16, const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4], int line) {
    thread_local auto* exchange = new Exchange();
    unsigned thread = running.thread, lane = thread % kWarpSize, group = lane / 4, pair = lane % 4 * 2;
    Tiles& tiles = exchange->tiles[thread / kWarpSize][exchange->turn[thread] ^= true];
    for (int half = 0; half < 2; half++) {
        for (int i = 0; i < 4; i++) tiles.a[group + i % 2 * 8][pair + half + i / 2 * 8] = half_of(is_f16, a[i], half);
        for (int i = 0; i < 2; i++) tiles.b_transposed[group][pair + half + i * 8] = half_of(is_f16, b[i], half);
    }
    meet_lanes(Intrinsic::Mma, ~0u, 0, lane, line);
    for (int i = 0; i < 4; i++) {
        double sum = c[i];
        for (int k = 0; k < 16; k++) sum += double(tiles.a[group + i / 2 * 8][k]) * tiles.b_transposed[pair + i % 2][k];
        c[i] = sum;
        if (std::isfinite(c[i]) && std::fabs(c[i]) > std::fabs(sum)) c[i] = std::nextafter(c[i], 0.0f);
    }
}

}  // namespace stand_in::cuda
