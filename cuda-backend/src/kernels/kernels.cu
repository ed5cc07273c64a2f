// The kernels that cuBLASLt does not provide. They include nothing, so that NVRTC needs no toolkit.
//
// The tests' stand-in for the driver compiles this same file for the host, with its own version of the next block.
// Each argument struct has a twin in arguments.rs, and a footprint in the stand-in.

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

// The comparisons are such that NaN passes through.
__device__ float activate(u64 activation, float x) {
    float argument = x;
    switch (activation) {
        case RELU: return x < 0.0f ? 0.0f : x;
        case LEAKY_RELU: return x < 0.0f ? 0.01f * x : x;
        // 1 + erf and 1 + tanh would cancel where x is negative.
        case GELU: return 0.5f * x * erfcf(-x * 0.70710678f);
        case GELU_TANH: argument = 1.59576912f * (x + 0.044715f * x * x * x); break;
        case QUICK_GELU: argument = 1.702f * x; break;
        case SIGMOID:
        case SILU: break;
        default: return x;
    }
    // One sigmoid serves four activations, since every join compiles each copy of this function.
    float sigmoid = 1.0f / (1.0f + expf(-argument));
    return activation == SIGMOID ? sigmoid : x * sigmoid;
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
    if (epilogue.activation != NONE)
        for (int i = 0; i < N; i++) values.at[i] = activate(epilogue.activation, values.at[i]);
    if (epilogue.up_offset) {
        Pack<float, N> up = biased(epilogue.up_offset);
        for (int i = 0; i < N; i++) values.at[i] *= up.at[i];
    }
    return values;
}

struct SumArguments {
    Operand first, out;
    Operand residual;  // at address 0 if there is none
    Epilogue epilogue;
    u64 rows, cols, count, stride;
};

// The sum of the parts after its epilogue. With a residual, it is what the residual becomes. This writes nothing.
template <int N>
__device__ Pack<float, N> total_of(const SumArguments& a, Span<N> span) {
    Pack<float, N> total = apply(a.epilogue, span, [&](u64 offset) {
        Pack<float, N> sum = a.count ? span.get(a.first, offset) : Pack<float, N>{};
        for (u64 part = 1; part < a.count; part++) add(sum, span.get(a.first, offset + part * a.stride));
        return sum;
    });
    if (a.residual.address) {
        add(total, span.get(a.residual));
        for (int i = 0; i < N; i++) total.at[i] = round_to(a.residual.dtype, total.at[i]);
    }
    return total;
}

// Each thread takes N adjacent elements at a time.
template <int N>
__device__ void sum(const SumArguments& a) {
    u64 per_row = a.cols / N;
    for (u64 index = first_index(); index < a.rows * per_row; index += thread_count()) {
        Span<N> span = {index / per_row, index % per_row * N};
        Pack<float, N> total = total_of(a, span);
        if (a.residual.address && a.residual.address != a.out.address) span.put(a.residual, total);
        span.put(a.out, total);
    }
}

extern "C" __global__ void coc_sum(SumArguments a) { sum<1>(a); }
extern "C" __global__ void coc_sum_wide(SumArguments a) { sum<8>(a); }

struct NormArguments {
    SumArguments sum;
    Operand weight;
    float eps, offset;
};

// Visits this thread's spans of a row, in runs of 8 elements whatever N is. So ranks whose operands are aligned
// differently still add in the same order.
template <int N, class Visit>
__device__ void for_own_spans(u64 row, u64 cols, Visit visit) {
    u32 number = 0;
#pragma unroll 1
    for (u64 run = threadIdx.x * 8; run < cols; run += blockDim.x * 8)
#pragma unroll 1
        for (u64 i = 0; i < 8 && run + i < cols; i += N) visit(Span<N>{row, run + i}, number++);
}

// A block takes a row at a time. A thread keeps its first two spans in registers between the passes, which in the wide
// form is all of a row of up to 16384 columns. It writes only the elements that it reads, so `out` may be the one part.
template <int N>
__device__ void sum_and_norm(const NormArguments& n) {
    const SumArguments& a = n.sum;
    for (u64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
        Pack<float, N> first = {}, second = {};
        float squares = 0.0f;
        for_own_spans<N>(row, a.cols, [&](Span<N> span, u32 number) {
            Pack<float, N> h = total_of(a, span);
            if (a.residual.address) span.put(a.residual, h);
            for (int i = 0; i < N; i++) squares = fmaf(h.at[i], h.at[i], squares);
            if (number == 0) first = h;
            if (number == 1) second = h;
        });
        float scale = 1.0f / sqrtf(block_sum(squares) / float(a.cols) + n.eps);
        for_own_spans<N>(row, a.cols, [&](Span<N> span, u32 number) {
            Pack<float, N> h = first;
            if (number == 1) h = second;
            if (number > 1) h = a.residual.address ? span.get(a.residual) : total_of(a, span);
            Pack<float, N> weight = span.get(n.weight);
            // In this order a subnormal h is rounded only once.
            for (int i = 0; i < N; i++) h.at[i] *= scale * (n.offset + weight.at[i]);
            span.put(a.out, h);
        });
    }
}

extern "C" __global__ void __launch_bounds__(1024) coc_norm(NormArguments n) { sum_and_norm<1>(n); }
extern "C" __global__ void __launch_bounds__(1024) coc_norm_wide(NormArguments n) { sum_and_norm<8>(n); }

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

extern "C" __global__ void coc_copy_bytes(CopyArguments a) { copy<u8>(a); }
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
        float lowest = __uint_as_float(0xff800000u), largest = lowest, total = 0.0f;
        for (u64 col = threadIdx.x; col < visible; col += blockDim.x) largest = fmaxf(largest, score(col));
        largest = block_reduce(largest, lowest, [](float x, float y) { return fmaxf(x, y); });
        for (u64 col = threadIdx.x; col < visible; col += blockDim.x) total += expf(score(col) - largest);
        total = block_sum(total);
        for (u64 col = threadIdx.x; col < a.cols; col += blockDim.x)
            store<1>(a.out, row * a.out.pitch + col, {{col < visible ? expf(score(col) - largest) / total : 0.0f}});
    }
}

struct MatmulArguments {
    Operand a, b, out;
    Epilogue epilogue;
    u64 rows, cols, k, a_transposed, b_transposed, accumulate;
    float scale;
};

// Slow, and only for products that cuBLASLt has no algorithm for.
extern "C" __global__ void coc_matmul(MatmulArguments p) {
    auto element = [](const Operand& from, u64 transposed, u64 row, u64 col) {
        return load<1>(from, transposed ? col * from.pitch + row : row * from.pitch + col).at[0];
    };
    for (u64 index = first_index(); index < p.rows * p.cols; index += thread_count()) {
        Span<1> span = {index / p.cols, index % p.cols};
        Pack<float, 1> value = apply(p.epilogue, span, [&](u64 offset) {
            float product = 0.0f;
            for (u64 i = 0; i < p.k; i++)
                product += round_to(p.b.dtype, element(p.a, p.a_transposed, span.row, i)) *
                           element(p.b, p.b_transposed, i, span.col + offset);
            return Pack<float, 1>{{product * p.scale}};
        });
        if (p.accumulate) add(value, span.get(p.out));
        span.put(p.out, value);
    }
}

struct SignalArguments {
    u64 address, value;
};

extern "C" __global__ void coc_signal(SignalArguments a) { write_to_host(a.address, u32(a.value)); }
