// Conversions between floats and codes, before and after cuBLASLt's products. They follow common.cu.

typedef signed char i8;
typedef long long i64;

enum : u32 { INT8, FP8, INT4 };

// A weight as layout.rs describes it. The tables lie at offsets from `address`, and an absent one at 0.
struct Weight {
    u64 address, bytes, pitch_bytes, scales_at, zero_points_at, sums_at;
    u32 codes, k, group, block_rows, block_stride, group_stride, interleaved_cols;
    u32 first;  // the feature that the kernel calls 0

    __device__ u64 row(u32 feature) const { return address + (first + feature) * pitch_bytes; }
    __device__ u64 first_entry(u32 feature) const { return u64((first + feature) / block_rows) * block_stride; }
    __device__ float scale(u64 entry) const { return read<float>(address + scales_at + entry * 4); }
    __device__ int zero_point(u64 entry) const {
        return zero_points_at ? read<i8>(address + zero_points_at + entry) : 0;
    }
};

constexpr u32 INFINITE_BITS = 0x7f800000, NAN_BITS = 0x7fffffff;

// The subnormals of fp8 land on those of f32.
__device__ float widen_fp8(u32 code) { return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f; }

// Adding a power of two that is 20 binades higher leaves 3 bits of fraction, rounded to nearest even.
__device__ u8 narrow_fp8(float value) {
    float size = fminf(fabsf(value), 448.0f);
    u32 binade = max(__float_as_uint(size) & INFINITE_BITS, 121u << 23), higher = binade + (20u << 23);
    u32 steps = __float_as_uint(size + __uint_as_float(higher)) - higher;
    return u8((steps + (binade >> 20) - (121u << 3)) | (__float_as_uint(value) >> 24 & 0x80));
}

// The values of a piece: 8 adjacent codes.
__device__ Pack<float, 8> read_piece(u32 codes, u64 address) {
    Pack<float, 8> values;
    if (codes == INT4) {
        u32 word = read<u32>(address);
        for (int i = 0; i < 8; i++) values.at[i] = float(int(word >> (i / 2 * 4 + i % 2 * 16) & 15) - 8);
        return values;
    }
    u64 bytes = read<u64>(address);
    for (int i = 0; i < 8; i++) values.at[i] = codes == FP8 ? widen_fp8(u8(bytes >> 8 * i)) : float(i8(bytes >> 8 * i));
    return values;
}

struct Affine {
    float zero_point, scale;
};

// Writes the part of a piece that lies within `k` columns. `affine_of(group)` says what its codes stand for.
template <class AffineOf>
__device__ void put_piece(const Operand& to, u64 row, u32 col, u32 k, u32 group, Pack<float, 8> values,
                          AffineOf affine_of) {
    if ((k | group) % 8 == 0) {
        Affine affine = affine_of(col / group);
        for (int i = 0; i < 8; i++) values.at[i] = (values.at[i] - affine.zero_point) * affine.scale;
        return Span<8>{row, col}.put(to, values);
    }
#pragma unroll 1
    for (u32 at = col; at < min(col + 8, k); at++) {
        Affine affine = affine_of(at / group);
        Span<1>{row, at}.put(to, {{(values.at[0] - affine.zero_point) * affine.scale}});
        // An index that varies would move the array out of the registers.
        for (int i = 0; i < 7; i++) values.at[i] = values.at[i + 1];
    }
}

struct WidenArguments {
    Weight weight;
    Operand to;
    u32 features;
    float factor;
};

extern "C" __global__ void coc_widen(WidenArguments a) {
    const Weight& w = a.weight;
    u32 piece_bytes = w.codes == INT4 ? 4 : 8, unit_pieces = 64 / piece_bytes;
    for (u32 feature = blockIdx.x; feature < a.features; feature += gridDim.x) {
        u64 first_entry = w.first_entry(feature);
        for (u32 piece = threadIdx.x; piece * 8 < w.k; piece += blockDim.x) {
            u32 within = piece & (unit_pieces - 1), offset = piece * piece_bytes;
            if (piece * 8 < w.interleaved_cols) offset = offset / 64 * 64 + within % 4 * 16 + within / 4 * piece_bytes;
            Pack<float, 8> codes = read_piece(w.codes, w.row(feature) + offset);
            put_piece(a.to, feature, piece * 8, w.k, w.group, codes, [&](u32 group) {
                u64 entry = first_entry + u64(group) * w.group_stride;
                return Affine{float(w.zero_point(entry)), w.scale(entry) * a.factor};
            });
        }
    }
}

// What the floats that are made from quantised rows are multiplied with: nothing, each group's scale over the row's
// largest, or each group's scale.
enum : u32 { UNSCALED, RELATIVE, SCALED };

// An input's rows of codes, and what to make of them. Whatever is at address 0 is left out.
struct RowsArguments {
    Operand from;  // floats, from which the rows are made first
    Operand floats;
    u64 address, pitch_bytes;
    u64 given;   // a static scale and zero point
    u64 scales;  // [scale_count][rows]. A single one is the row's largest
    u64 terms;   // each row's zero point and sum of codes
    u32 rows, k, codes, group, groups, scales_at, zero_point_at, row_bytes;
    u32 team;  // the threads that share a group: the block if there is one group, else a power of two up to 32
    u32 scale_count, form;
};

template <int N>
__device__ void quantise_row(const RowsArguments& a, u64 row, u64 to) {
    float infinity = __uint_as_float(INFINITE_BITS), zero_point = a.given ? read<float>(a.given + 4) : 0.0f;
    u32 member = threadIdx.x % a.team;
    for (u32 first = 0; first < a.groups; first += blockDim.x / a.team) {
        u32 group = first + threadIdx.x / a.team, bits = 0;
        u32 start = group * a.group + member * N, end = group < a.groups ? min((group + 1) * a.group, a.k) : 0;
        for (u32 col = start; col < end; col += a.team * N) {
            Pack<float, N> values = Span<N>{row, col}.get(a.from);
            // As an integer a NaN is the largest of all, whereas fmaxf would drop it.
            for (int i = 0; i < N; i++) bits = max(bits, __float_as_uint(fabsf(values.at[i])));
        }
        float largest = __uint_as_float(min(bits, INFINITE_BITS));
        if (a.groups == 1) largest = block_max(largest, 0.0f);
        for (u32 distance = a.groups == 1 ? 0 : a.team / 2; distance > 0; distance /= 2)
            largest = fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, distance));
        float scale = a.given ? read<float>(a.given) : largest / (a.codes == FP8 ? 448.0f : 127.0f);
        if (largest == infinity) scale = __uint_as_float(NAN_BITS);
        if (member == 0 && end > 0) write(to + a.scales_at + u64(group) * 4, scale);
        // With one scale for all rows, only NaN codes can tell cuBLASLt of a bad row.
        u8 spoilt = largest == infinity ? 0x7f : 0;
        for (u32 col = start; col < end; col += a.team * N) {
            Pack<float, N> values = Span<N>{row, col}.get(a.from);
            struct alignas(N) {
                u8 at[N];
            } codes;
            for (int i = 0; i < N; i++) values.at[i] /= scale == 0.0f ? infinity : scale;
            if (a.codes == FP8)
                for (int i = 0; i < N; i++) codes.at[i] = narrow_fp8(values.at[i]) | spoilt;
            else
                for (int i = 0; i < N; i++)
                    codes.at[i] = u8(int(fminf(fmaxf(rintf(values.at[i]) + zero_point, -128.0f), 127.0f)));
            write(to + col, codes);
        }
    }
    if (a.k + threadIdx.x < a.scales_at) write(to + a.k + threadIdx.x, u8(0));
    u64 after_scales = a.scales_at + u64(a.groups + threadIdx.x) * 4;
    if (after_scales < a.row_bytes) write(to + after_scales, after_scales == a.zero_point_at ? zero_point : 0.0f);
}

__device__ void unpack_row(const RowsArguments& a, u64 row, u64 from) {
    auto scale_of = [&](u32 group) { return read<float>(from + a.scales_at + u64(group) * 4); };
    float zero_point = a.zero_point_at ? read<float>(from + a.zero_point_at) : 0.0f, largest = scale_of(0);
    if (a.form == RELATIVE && a.groups > 1) {
        for (u32 group = threadIdx.x; group < a.groups; group += blockDim.x) largest = fmaxf(largest, scale_of(group));
        largest = block_max(largest, 0.0f);
    }
    for (u32 group = threadIdx.x; group < a.scale_count; group += blockDim.x)
        write(a.scales + (u64(group) * a.rows + row) * 4,
              a.scale_count == 1 || a.groups == 1 ? largest : scale_of(group));
    if (!a.floats.address && !a.terms) return;
    // It is exact, since rows that need it have under 2^17 codes.
    float sum = 0.0f;
    for (u32 col = threadIdx.x * 8; col < a.k; col += blockDim.x * 8) {
        Pack<float, 8> codes = read_piece(a.codes, from + col);
        for (int i = 0; i < 8; i++) sum += codes.at[i];
        if (!a.floats.address) continue;
        put_piece(a.floats, row, col, a.k, a.group, codes, [&](u32 group) {
            float scale = a.form == UNSCALED ? 1.0f : scale_of(group);
            return Affine{zero_point, a.form == RELATIVE && largest > 0.0f ? scale / largest : scale};
        });
    }
    if (!a.terms) return;
    sum = block_sum(sum);
    if (threadIdx.x == 0) write(a.terms + row * 8, Pack<int, 2>{{int(zero_point), int(sum)}});
}

// A block takes a row at a time.
template <int N>
__device__ void convert_rows(const RowsArguments& a) {
    for (u64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
        u64 address = a.address + row * a.pitch_bytes;
        if (a.from.address) quantise_row<N>(a, row, address);
        if (!a.scales && !a.floats.address) continue;
        __syncthreads();
        unpack_row(a, row, address);
    }
}

extern "C" __global__ void coc_rows(RowsArguments a) { convert_rows<1>(a); }
extern "C" __global__ void coc_rows_wide(RowsArguments a) { convert_rows<8>(a); }

// Whatever is at address 0 is left out.
struct DequantiseArguments {
    Weight weight;  // with a scale for each feature
    Operand out;
    Epilogue epilogue;
    u64 product;  // packed f32, or i32 if the weight is int8
    u64 row_scales, row_terms;
    u32 rows, cols;
};

// The product of the codes less their zero points, which may not fit 32 bits.
__device__ float without_zero_points(const DequantiseArguments& a, u64 row, u32 feature, int product) {
    const Weight& w = a.weight;
    Pack<int, 2> terms = read<Pack<int, 2>>(a.row_terms + row * 8);
    i64 weight_sum = w.sums_at ? read<int>(w.address + w.sums_at + u64(w.first + feature) * 4) : 0;
    return float(product - terms.at[0] * weight_sum - i64(terms.at[1]) * w.zero_point(w.first + feature));
}

template <int N>
__device__ void dequantise(const DequantiseArguments& a) {
    const Weight& w = a.weight;
    u64 per_row = a.cols / N, features = a.cols + a.epilogue.up_offset;
    for (u64 index = first_index(); index < a.rows * per_row; index += thread_count()) {
        Span<N> span = {index / per_row, index % per_row * N};
        span.put(a.out, apply(a.epilogue, span, [&](u64 offset) {
                     u32 feature = u32(span.col + offset);
                     Pack<u32, N> bits = read<Pack<u32, N>>(a.product + (span.row * features + feature) * 4);
                     float row_scale = a.row_scales ? read<float>(a.row_scales + span.row * 4) : 1.0f;
                     Pack<float, N> values;
#pragma unroll
                     for (int i = 0; i < N; i++) {
                         float product =
                             w.address && w.codes == INT8 ? float(int(bits.at[i])) : __uint_as_float(bits.at[i]);
                         if (a.row_terms) product = without_zero_points(a, span.row, feature + i, int(bits.at[i]));
                         values.at[i] = product * row_scale;
                     }
                     if (!w.address) return values;
                     Pack<float, N> scales = read<Pack<float, N>>(w.address + w.scales_at + u64(w.first + feature) * 4);
                     for (int i = 0; i < N; i++) values.at[i] *= scales.at[i];
                     return values;
                 }));
    }
}

extern "C" __global__ void coc_dequantise(DequantiseArguments a) { dequantise<1>(a); }
extern "C" __global__ void coc_dequantise_wide(DequantiseArguments a) { dequantise<4>(a); }
