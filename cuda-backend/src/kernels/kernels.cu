// The kernels that cuBLASLt does not provide. They include nothing, so that NVRTC needs no toolkit.
//
// The tests' stand-in for the driver compiles this same file for the host, with its own version of the next block.
// Each argument struct has a twin in mod.rs, and a footprint in the stand-in.

typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;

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

struct Operand {
    u64 address, dtype, pitch;
};

struct Epilogue {
    Operand bias;  // at address 0 if there is none
    u64 activation;
};

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

__device__ u64 first_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ u64 thread_count() { return u64(gridDim.x) * blockDim.x; }

__shared__ float warp_results[32];

// Combines the values of all the block's threads, which form whole warps, and gives each the result.
template <class Combine>
__device__ float block_reduce(float value, Combine combine) {
    for (int distance = 16; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    if (threadIdx.x % 32 == 0) warp_results[threadIdx.x / 32] = value;
    __syncthreads();
    value = warp_results[0];
    for (u32 warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, warp_results[warp]);
    // The next reduction overwrites the results.
    __syncthreads();
    return value;
}

__device__ u16 narrow_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <int N>
__device__ Pack<float, N> load(const Operand& from, u64 index) {
    if (from.dtype == F32) return read<Pack<float, N>>(from.address + index * 4);
    Pack<u16, N> narrow = read<Pack<u16, N>>(from.address + index * 2);
    Pack<float, N> wide;
    for (int i = 0; i < N; i++)
        wide.at[i] = from.dtype == F16 ? widen_f16(narrow.at[i]) : __uint_as_float(u32(narrow.at[i]) << 16);
    return wide;
}

template <int N>
__device__ void store(const Operand& to, u64 index, Pack<float, N> wide) {
    if (to.dtype == F32) return write(to.address + index * 4, wide);
    Pack<u16, N> narrow;
    for (int i = 0; i < N; i++) narrow.at[i] = to.dtype == F16 ? narrow_f16(wide.at[i]) : narrow_bf16(wide.at[i]);
    write(to.address + index * 2, narrow);
}

template <int N>
__device__ void add(Pack<float, N>& sum, Pack<float, N> term) {
    for (int i = 0; i < N; i++) sum.at[i] += term.at[i];
}

__device__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// The comparisons are such that NaN passes through.
__device__ float activate(u64 activation, float x) {
    switch (activation) {
        case RELU: return x < 0.0f ? 0.0f : x;
        case LEAKY_RELU: return x < 0.0f ? 0.01f * x : x;
        // 1 + erf and 1 + tanh would cancel where x is negative.
        case GELU: return 0.5f * x * erfcf(-x * 0.70710678f);
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
        case QUICK_GELU: return x * sigmoid(1.702f * x);
        case SIGMOID: return sigmoid(x);
        case SILU: return x * sigmoid(x);
        default: return x;
    }
}

template <int N>
__device__ void finish(Pack<float, N> value, const Epilogue& epilogue, const Operand& out, u64 row, u64 col) {
    if (epilogue.bias.address) add(value, load<N>(epilogue.bias, col));
    for (int i = 0; i < N; i++) value.at[i] = activate(epilogue.activation, value.at[i]);
    store(out, row * out.pitch + col, value);
}

struct SumArguments {
    Operand first, out;
    Epilogue epilogue;
    u64 rows, cols, count, stride;
};

// Each thread takes N adjacent elements at a time.
template <int N>
__device__ void sum(const SumArguments& a) {
    u64 per_row = a.cols / N;
    for (u64 index = first_index(); index < a.rows * per_row; index += thread_count()) {
        u64 row = index / per_row, col = index % per_row * N, first = row * a.first.pitch + col;
        Pack<float, N> total = a.count ? load<N>(a.first, first) : Pack<float, N>{};
        for (u64 part = 1; part < a.count; part++) add(total, load<N>(a.first, first + part * a.stride));
        finish(total, a.epilogue, a.out, row, col);
    }
}

extern "C" __global__ void coc_sum(SumArguments a) { sum<1>(a); }
extern "C" __global__ void coc_sum_wide(SumArguments a) { sum<8>(a); }

struct CopyArguments {
    u64 from, from_pitch_bytes, to, to_pitch_bytes, rows, row_bytes;
};

template <class Unit>
__device__ void copy(const CopyArguments& a) {
    u64 per_row = a.row_bytes / sizeof(Unit);
    for (u64 index = first_index(); index < a.rows * per_row; index += thread_count()) {
        u64 row = index / per_row, offset = index % per_row * sizeof(Unit);
        write(a.to + row * a.to_pitch_bytes + offset, read<Unit>(a.from + row * a.from_pitch_bytes + offset));
    }
}

extern "C" __global__ void coc_copy(CopyArguments a) { copy<u16>(a); }
extern "C" __global__ void coc_copy_wide(CopyArguments a) { copy<Pack<u32, 4>>(a); }

struct SoftmaxArguments {
    Operand scores, out;
    u64 rows, cols, causal_queries;  // 0 queries: no mask
};

// A block takes a row at a time, since decoding has few rows and long ones.
extern "C" __global__ void __launch_bounds__(256) coc_softmax(SoftmaxArguments a) {
    for (u64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
        u64 visible = a.causal_queries ? a.cols - a.causal_queries + row % a.causal_queries + 1 : a.cols;
        auto score = [&](u64 col) { return load<1>(a.scores, row * a.scores.pitch + col).at[0]; };
        float largest = __uint_as_float(0xff800000u), total = 0.0f;
        for (u64 col = threadIdx.x; col < visible; col += blockDim.x) largest = fmaxf(largest, score(col));
        largest = block_reduce(largest, [](float x, float y) { return fmaxf(x, y); });
        for (u64 col = threadIdx.x; col < visible; col += blockDim.x) total += expf(score(col) - largest);
        total = block_reduce(total, [](float x, float y) { return x + y; });
        for (u64 col = threadIdx.x; col < a.cols; col += blockDim.x)
            store<1>(a.out, row * a.out.pitch + col, {{col < visible ? expf(score(col) - largest) / total : 0.0f}});
    }
}

struct MatmulArguments {
    Operand a, b, out;
    Epilogue epilogue;
    u64 m, k, n, a_transposed, b_transposed, accumulate;
    float scale;
};

// Slow, and only for products that cuBLASLt has no algorithm for.
extern "C" __global__ void coc_matmul(MatmulArguments p) {
    for (u64 index = first_index(); index < p.m * p.n; index += thread_count()) {
        u64 row = index / p.n, col = index % p.n;
        float product = 0.0f;
        for (u64 i = 0; i < p.k; i++)
            product += load<1>(p.a, p.a_transposed ? i * p.a.pitch + row : row * p.a.pitch + i).at[0] *
                       load<1>(p.b, p.b_transposed ? col * p.b.pitch + i : i * p.b.pitch + col).at[0];
        Pack<float, 1> value = {{product * p.scale}};
        if (p.accumulate) add(value, load<1>(p.out, row * p.out.pitch + col));
        finish(value, p.epilogue, p.out, row, col);
    }
}

struct SignalArguments {
    u64 address, value;
};

extern "C" __global__ void coc_signal(SignalArguments a) { write_to_host(a.address, u32(a.value)); }
