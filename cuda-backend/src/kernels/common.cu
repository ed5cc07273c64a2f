// What all kernels share. Each module's source starts with this, and includes nothing, so that NVRTC needs no toolkit.
//
// The tests' stand-in for the driver compiles these same files for the host, with its own version of the blocks for
// NVRTC alone. Each argument struct has a twin in Rust, and a footprint in the stand-in.

typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

#ifdef __CUDACC_RTC__
template <class T>
__device__ T read(u64 address) {
    return *reinterpret_cast<const T*>(address);
}

template <class T>
__device__ void write(u64 address, T value) {
    *reinterpret_cast<T*>(address) = value;
}

__device__ void write_to_host(u64 address, u32 value) { *reinterpret_cast<volatile u32*>(address) = value; }

__device__ float widen_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ u16 narrow_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

enum : u64 { F16, BF16, F32 };
enum : u64 { NONE, RELU, LEAKY_RELU, GELU, GELU_TANH, QUICK_GELU, SIGMOID, SILU };

// A single row has the pitch 0, so that a bias or a norm's weight serves every row.
struct Operand {
    u64 address, dtype, pitch;
};

struct Epilogue {
    Operand bias;  // at address 0 if there is none
    u64 activation;
    u64 up_offset;  // the columns from a gate to what it multiplies; 0 if there is no gate
};

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

__device__ u64 first_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ u64 thread_count() { return u64(gridDim.x) * blockDim.x; }

template <class Combine>
__device__ float warp_reduce(float value, Combine combine) {
    for (int distance = 16; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    return value;
}

__shared__ float warp_results[32];

// Combines the values of all the block's threads, which form whole warps, and gives each the result.
template <class Combine>
__device__ float block_reduce(float value, float neutral, Combine combine) {
    u32 lane = threadIdx.x % 32;
    value = warp_reduce(value, combine);
    if (lane == 0) warp_results[threadIdx.x / 32] = value;
    __syncthreads();
    value = lane < blockDim.x / 32 ? warp_results[lane] : neutral;
    // The next reduction overwrites the results.
    __syncthreads();
    return warp_reduce(value, combine);
}

__device__ float block_sum(float value) {
    return block_reduce(value, 0.0f, [](float x, float y) { return x + y; });
}

__device__ float block_max(float value, float lowest) {
    return block_reduce(value, lowest, [](float x, float y) { return fmaxf(x, y); });
}

__device__ u16 narrow_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

__device__ u16 narrow(u64 dtype, float value) { return dtype == F16 ? narrow_f16(value) : narrow_bf16(value); }
__device__ float widen(u64 dtype, u16 bits) {
    return dtype == F16 ? widen_f16(bits) : __uint_as_float(u32(bits) << 16);
}
__device__ float round_to(u64 dtype, float value) { return dtype == F32 ? value : widen(dtype, narrow(dtype, value)); }

template <int N>
__device__ Pack<float, N> load(const Operand& from, u64 index) {
    if (from.dtype == F32) return read<Pack<float, N>>(from.address + index * 4);
    Pack<u16, N> bits = read<Pack<u16, N>>(from.address + index * 2);
    Pack<float, N> values;
    for (int i = 0; i < N; i++) values.at[i] = widen(from.dtype, bits.at[i]);
    return values;
}

template <int N>
__device__ void store(const Operand& to, u64 index, Pack<float, N> values) {
    if (to.dtype == F32) return write(to.address + index * 4, values);
    Pack<u16, N> bits;
    for (int i = 0; i < N; i++) bits.at[i] = narrow(to.dtype, values.at[i]);
    write(to.address + index * 2, bits);
}

// N adjacent elements of a row.
template <int N>
struct Span {
    u64 row, col;

    __device__ Pack<float, N> get(const Operand& from, u64 offset = 0) const {
        return load<N>(from, row * from.pitch + col + offset);
    }
    __device__ void put(const Operand& to, Pack<float, N> values) const { store(to, row * to.pitch + col, values); }
};

// The compiler never fuses this addition with a multiplication, so all forms of a kernel give the same bits.
template <int N>
__device__ void add(Pack<float, N>& sum, Pack<float, N> term) {
    for (int i = 0; i < N; i++) sum.at[i] = __fadd_rn(sum.at[i], term.at[i]);
}

// The comparisons are such that NaN passes through. All N values share each branch.
template <int N>
__device__ void activate(u64 activation, Pack<float, N>& values) {
    float* x = values.at;
    if (activation == RELU || activation == LEAKY_RELU) {
        for (int i = 0; i < N; i++) x[i] = x[i] < 0.0f ? (activation == RELU ? 0.0f : 0.01f * x[i]) : x[i];
    } else if (activation == GELU) {
        // 1 + erf and 1 + tanh would cancel where x is negative.
        for (int i = 0; i < N; i++) x[i] = 0.5f * x[i] * erfcf(-x[i] * 0.70710678f);
    } else if (activation != NONE) {
        // One sigmoid serves four activations, since every join compiles each copy of this function.
        float slope = activation == GELU_TANH ? 1.59576912f : activation == QUICK_GELU ? 1.702f : 1.0f;
        for (int i = 0; i < N; i++) {
            float cubic = x[i] + 0.044715f * x[i] * x[i] * x[i];
            float sigmoid = 1.0f / (1.0f + expf(-slope * (activation == GELU_TANH ? cubic : x[i])));
            x[i] = activation == SIGMOID ? sigmoid : x[i] * sigmoid;
        }
    }
}

// `result(offset)` gives the values that lie `offset` columns to the right of the span.
template <int N, class Result>
__device__ Pack<float, N> apply(const Epilogue& epilogue, Span<N> span, Result result) {
    auto biased = [&](u64 offset) {
        Pack<float, N> values = result(offset);
        if (epilogue.bias.address) add(values, span.get(epilogue.bias, offset));
        return values;
    };
    Pack<float, N> values = biased(0);
    activate(epilogue.activation, values);
    if (epilogue.up_offset) {
        Pack<float, N> up = biased(epilogue.up_offset);
        for (int i = 0; i < N; i++) values.at[i] *= up.at[i];
    }
    return values;
}
