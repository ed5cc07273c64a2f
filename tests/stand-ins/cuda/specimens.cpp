// Small kernels, right and wrong, that test the stand-in itself. `specimens NAME` runs one on two blocks of 64 threads.
#include "specimens.h"

namespace device {

constexpr unsigned kAll = ~0u;

__global__ void shuffles() {
    unsigned self = threadIdx.x, lane = self % 32;
    EXPECT(__shfl_sync(kAll, self, 35) == self - lane + 3);
    EXPECT(__shfl_sync(kAll, self, 1, 8) == self / 8 * 8 + 1);
    EXPECT(__shfl_down_sync(kAll, self, 3, 16) == (lane % 16 < 13 ? self + 3 : self));
    EXPECT(__shfl_up_sync(kAll, self, 3, 16) == (lane % 16 >= 3 ? self - 3 : self));
    EXPECT(__shfl_xor_sync(kAll, self + 0.1, 5) == (self ^ 5) + 0.1);
    EXPECT(__shfl_xor_sync(kAll, self, 16, 16) == (lane < 16 ? self : self - 16));
    // The upper half waits in the second call while the lower makes the first.
    if (lane < 16) EXPECT(__shfl_xor_sync(0xffffu, self, 1) == (self ^ 1));
    EXPECT(__shfl_xor_sync(kAll, self, 16) == (self ^ 16));
}

__global__ void shared_memory() {
    __shared__ float slots[64];
    EXPECT(std::isnan(slots[threadIdx.x]));
    slots[threadIdx.x] = threadIdx.x;
    __syncwarp();
    EXPECT(slots[threadIdx.x ^ 31] == (threadIdx.x ^ 31));
    __syncthreads();
    EXPECT(slots[63 - threadIdx.x] == 63 - threadIdx.x);
}

__global__ void votes() {
    EXPECT(__syncthreads_or(threadIdx.x == 40) && !__syncthreads_or(false));
    EXPECT(__syncthreads_and(true) && !__syncthreads_and(threadIdx.x != 40));
}

__global__ void order() { printf("%u\n", blockIdx.x * blockDim.x + threadIdx.x); }

__global__ void barrier_for_some() {
    if (threadIdx.x != 40) __syncthreads();
}

__global__ void two_barriers() {
    if (threadIdx.x < 32) __syncthreads();
    if (threadIdx.x >= 32) __syncthreads();
}

__global__ void absent_lane() {
    if (threadIdx.x != 40) __shfl_xor_sync(kAll, 0, 1);
    __syncthreads();
}

__global__ void two_intrinsics() { threadIdx.x % 2 ? __shfl_xor_sync(kAll, 0, 1) : __shfl_down_sync(kAll, 0, 1); }

__global__ void caller_outside_mask() { __syncwarp(0xffffu); }

__global__ void source_outside_mask() {
    if (threadIdx.x < 16) __shfl_down_sync(0xffffu, 0, 1);
}

__global__ void misaligned_shared() {
    __shared__ __align__(16) float slots[128];
    *reinterpret_cast<float4*>(slots + threadIdx.x) = make_float4(0, 0, 0, 0);
}

__global__ void misaligned_global() { read<uint4>(8); }

__global__ void outside_shared() {
    __shared__ float slots[63];
    slots[threadIdx.x] = 0;
}

}  // namespace device

int main(int count, char** arguments) {
    using namespace stand_in::cuda;
    const std::pair<const char*, void (*)()> specimens[] = {
        SPECIMEN(shuffles),
        SPECIMEN(shared_memory),
        SPECIMEN(votes),
        SPECIMEN(order),
        SPECIMEN(barrier_for_some),
        SPECIMEN(two_barriers),
        SPECIMEN(absent_lane),
        SPECIMEN(two_intrinsics),
        SPECIMEN(caller_outside_mask),
        SPECIMEN(source_outside_mask),
        SPECIMEN(misaligned_shared),
        SPECIMEN(misaligned_global),
        SPECIMEN(outside_shared),
    };
    for (auto [name, kernel] : specimens) {
        if (count != 2 || strcmp(name, arguments[1]) != 0) continue;
        SharedMemory shared(reinterpret_cast<const void*>(kernel));
        EXPECT(work_of({name, 2, 64, shared, kernel}, {}, {0, 1, 0}).step());
        return 0;
    }
    fputs("usage: specimens NAME\n", stderr);
    return 2;
}
