// The kernels for floats that cuBLASLt does not provide. They follow common.cu.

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
        largest = block_max(largest, lowest);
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
