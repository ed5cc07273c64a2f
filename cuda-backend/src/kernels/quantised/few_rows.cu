// The product of a few rows with a quantised weight, which reads each code once. It follows conversions.cu.
//
// A code less its zero point is exact in f16 and in bf16, so tensor cores multiply those, and the scales are applied
// to their f32 sums. A block takes a tile of 16 features and 8 rows, and its warps divide K. Four adjacent lanes share
// two features and a row. Each has a piece of 8 codes from every step of 32, and loads 16 bytes of a unit of 64.

#ifdef __CUDACC_RTC__
// Leaves the first-level cache to the input.
__device__ Pack<u32, 4> read_once(u64 address) {
    Pack<u32, 4> words;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(address)
                 : "memory");
    return words;
}

// `bits & mask | set`, for which the compiler would take two instructions.
__device__ u32 mask_and_set(u32 bits, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
    return bits;
}

// `a * b + c` on pairs of 16-bit floats.
__device__ u32 fma_pairs(bool is_f16, u32 a, u32 b, u32 c) {
    if (is_f16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    if (!is_f16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

#define MMA(type)                                                                       \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// A warp's `c += a b`, on the fragments of PTX's m16n8k16.
__device__ void mma(bool is_f16, const u32 (&a)[4], const u32 (&b)[2], float (&c)[4]) {
    if (is_f16) MMA("f16");
    if (!is_f16) MMA("bf16");
}
#endif

struct FewRowsArguments {
    Weight weight;
    Operand input, out;
    Epilogue epilogue;
    u64 row_scales;  // [groups][rows], or at address 0
    u32 rows, cols;
    u32 row_scale_stride;  // from group to group
    u32 groups_per_step;   // times 2^31, rounded up
};

constexpr u32 TILE_FEATURES = 16, TILE_ROWS = 8, TILE_WARPS = 8;

__shared__ float warp_tiles[TILE_WARPS][TILE_ROWS][TILE_FEATURES];

// A lane's share of a tile.
template <u32 CODES, u64 DTYPE>
struct Fragment {
    static constexpr u32 PIECE_WORDS = CODES == INT4 ? 1 : 2, UNIT_STEPS = 4 / PIECE_WORDS;
    static constexpr int FRACTION = DTYPE == F16 ? 10 : 7, BIAS = DTYPE == F16 ? 15 : 127;
    static constexpr u32 BOTH = 0x10001, ONES = (BIAS << FRACTION) * BOTH, SIGNS = 0x8000 * BOTH;

    struct Group {
        u32 index;
        float scales[2];
        int zero_points[2];
    };

    const FewRowsArguments& a;
    // Where its two features and its row of the input have their data, and its two rows of the result.
    u64 codes[2], input;
    u32 entries[2], rows[2];
    float totals[4];

    __device__ static u32 powers_of_two(int exponent) { return ((BIAS + exponent) << FRACTION) * BOTH; }
    __device__ static u32 fma(u32 x, u32 y, u32 z) { return fma_pairs(DTYPE == F16, x, y, z); }

    // The pair at `index` of a piece. Its bits go into the fraction of a power of two, which is then taken away.
    __device__ static u32 decode(const u32* piece, int index, u32 offsets) {
        if (CODES == INT4) {
            int shift = FRACTION - 4 - 4 * index;
            u32 moved = shift > 0 ? piece[0] << shift : piece[0] >> -shift;
            return fma(mask_and_set(moved, (15 << (FRACTION - 4)) * BOTH, powers_of_two(4)), ONES, offsets);
        }
        u32 bytes = __byte_perm(piece[index / 2], 0, index % 2 ? 0x4342 : 0x4140);
        if (CODES == FP8) {
            u32 bits = mask_and_set(bytes << 8, SIGNS, (bytes & 0x7f * BOTH) << (FRACTION - 3));
            return fma(bits, powers_of_two(BIAS - 7), 0);
        }
        // bf16 has no room for 8 bits, so the sign bit, which counts -128, goes apart.
        u32 low = mask_and_set(bytes, 0x7f * BOTH, powers_of_two(FRACTION));
        u32 high = mask_and_set(bytes, 0x80 * BOTH, powers_of_two(FRACTION));
        return fma(fma(high, ONES | SIGNS, low), ONES, offsets);
    }

    __device__ Group group_at(u32 step) const {
        Group group = {u32(u64(step) * a.groups_per_step >> 31), {}, {}};
        for (int half = 0; half < 2; half++) {
            u32 entry = entries[half] + group.index * a.weight.group_stride;
            group.scales[half] = a.weight.scale(entry);
            if (CODES != FP8) group.zero_points[half] = a.weight.zero_point(entry);
        }
        return group;
    }

    // Adds STEPS steps of one group. Each feature's pieces adjoin, and `input_at(step)` gives a piece of the input.
    template <u32 STEPS, class InputAt>
    __device__ void accumulate(const Group& group, const u32* first, const u32* second, InputAt input_at) {
        u32 offsets[2];
        for (int half = 0; half < 2; half++) {
            // An int4 code is stored with 8 added, and is decoded with 16 more.
            float offset = float((CODES == INT4 ? -24 : 0) - group.zero_points[half]);
            offsets[half] = (DTYPE == F16 ? narrow_f16(offset) : __float_as_uint(offset) >> 16) * BOTH;
        }
        float sums[4] = {};
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            Pack<u32, 4> x = input_at(step);
#pragma unroll
            for (int pair = 0; pair < 4; pair += 2) {
                u32 w[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    w[i] = decode((i % 2 ? second : first) + step * PIECE_WORDS, pair + i / 2, offsets[i % 2]);
                mma(DTYPE == F16, w, {x.at[pair], x.at[pair + 1]}, sums);
            }
        }
        // Quantised rows always come as bf16.
        if (DTYPE == BF16 && a.row_scales)
            for (int i = 0; i < 4; i++)
                sums[i] *= read<float>(a.row_scales + u64(rows[i % 2] + group.index * a.row_scale_stride) * 4);
        for (int i = 0; i < 4; i++) totals[i] = fmaf(sums[i], group.scales[i / 2], totals[i]);
    }

    // Adds up to BATCH units, and asks for all their codes and scales before it uses any. FINE: a unit may span groups.
    template <bool FINE, u32 BATCH>
    __device__ void add_units(u32 first, u32 count, u32 quarter) {
        constexpr u32 RUNS = FINE ? UNIT_STEPS : 1, RUN_STEPS = UNIT_STEPS / RUNS;
        constexpr bool INTERLEAVED = FINE || CODES == INT4;
        Pack<u32, 4> words[BATCH][2];
        Group groups[BATCH][RUNS];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            u32 unit = first + min(i, count - 1);
            for (int half = 0; half < 2; half++) words[i][half] = read_once(codes[half] + (unit * 64 + quarter * 16));
            for (u32 run = 0; run < RUNS; run++) groups[i][run] = group_at(unit * UNIT_STEPS + run);
        }
        // No load crosses this. The compiler would put off each one until it is needed.
        __syncwarp();
        u64 x = input + (first * UNIT_STEPS * 64 + quarter * (INTERLEAVED ? 16 : 32));
#pragma unroll
        for (u32 i = 0; i < BATCH * RUNS; i++) {
            u32 unit = i / RUNS, word = i % RUNS * PIECE_WORDS;
            if (unit == count) return;
            accumulate<RUN_STEPS>(
                groups[unit][i % RUNS], words[unit][0].at + word, words[unit][1].at + word,
                [&](u32 step) { return read<Pack<u32, 4>>(x + i * RUN_STEPS * 64 + step * (INTERLEAVED ? 64 : 16)); });
        }
    }

    // Adds a step beyond the last whole unit, which may itself be partial.
    __device__ void add_step(u32 step, u32 quarter) {
        u32 col = step * 32 + quarter * 8, k = a.weight.k;
        Pack<u32, PIECE_WORDS> pieces[2] = {};
        for (int half = 0; half < 2; half++)
            if (col < k) pieces[half] = read<Pack<u32, PIECE_WORDS>>(codes[half] + col / 2 * PIECE_WORDS);
        accumulate<1>(group_at(step), pieces[0].at, pieces[1].at, [&](u32) {
            Pack<u32, 4> x = {};
            for (u32 i = 0; i < 8; i++)
                if (col + i < k) x.at[i / 2] |= u32(read<u16>(input + (col + i) * 2)) << i % 2 * 16;
            return x;
        });
    }
};

template <u32 CODES, u64 DTYPE, bool FINE>
__device__ void few_rows(const FewRowsArguments& a) {
    typedef Fragment<CODES, DTYPE> Own;
    // The units that a warp has in flight, as far as the registers go.
    constexpr u32 BATCH = FINE && CODES == INT4 ? 2 : 4;
    u32 warp = threadIdx.x / 32, warps = blockDim.x / 32, slot = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    // With a gate, a tile has 8 gate features and the 8 that they multiply.
    u32 up_offset = u32(a.epilogue.up_offset), tile_cols = up_offset ? TILE_FEATURES / 2 : TILE_FEATURES;
    u32 row_tiles = (a.rows + TILE_ROWS - 1) / TILE_ROWS, tiles = (a.cols + tile_cols - 1) / tile_cols * row_tiles;
    u32 units = a.weight.k / (32 * Own::UNIT_STEPS), end = (warp + 1) * units / warps;
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        // Blocks that run side by side share their features, which so come from memory once.
        u32 first_row = tile % row_tiles * TILE_ROWS, first_col = tile / row_tiles * tile_cols;
        // Beyond an edge the last row or column is repeated, and its results are dropped.
        auto row = [&](u32 index) { return min(first_row + index, a.rows - 1); };
        Own own = {a, {}, a.input.address + row(slot) * a.input.pitch * 2, {}, {}, {}};
        for (u32 half = 0; half < 2; half++) {
            u32 feature = min(first_col + slot + (up_offset ? 0 : half * 8), a.cols - 1) + half * up_offset;
            own.codes[half] = a.weight.row(feature);
            own.entries[half] = u32(a.weight.first_entry(feature));
            own.rows[half] = row(quarter * 2 + half);
        }
#pragma unroll 1
        for (u32 unit = warp * units / warps; unit < end; unit += BATCH)
            own.template add_units<FINE, BATCH>(unit, min(end - unit, BATCH), quarter);
#pragma unroll 1
        for (u32 step = units * Own::UNIT_STEPS + warp; step * 32 < a.weight.k; step += warps)
            own.add_step(step, quarter);

        for (u32 i = 0; i < 4; i++) warp_tiles[warp][quarter * 2 + i % 2][slot + i / 2 * 8] = own.totals[i];
        __syncthreads();
#pragma unroll 1
        for (u32 index = threadIdx.x; index < TILE_ROWS * TILE_FEATURES; index += blockDim.x) {
            u32 tile_row = index / TILE_FEATURES, tile_col = index % TILE_FEATURES;
            Span<1> span = {first_row + tile_row, first_col + tile_col};
            if (tile_col >= tile_cols || span.row >= a.rows || span.col >= a.cols) continue;
            span.put(a.out, apply(a.epilogue, span, [&](u64 offset) {
                         Pack<float, 1> sum = {};
#pragma unroll 1
                         for (u32 from = 0; from < warps; from++)
                             sum.at[0] += warp_tiles[from][tile_row][tile_col + (offset ? tile_cols : 0)];
                         return sum;
                     }));
        }
        // The next tile overwrites the sums.
        __syncthreads();
    }
}

// Two blocks on a multiprocessor keep its memory busy while one of them computes.
#define FEW_ROWS(name, ...) \
    extern "C" __global__ void __launch_bounds__(256, 2) name(FewRowsArguments a) { few_rows<__VA_ARGS__>(a); }

FEW_ROWS(coc_few_int8_f16, INT8, F16, false)
FEW_ROWS(coc_few_int8_f16_fine, INT8, F16, true)
FEW_ROWS(coc_few_int8_bf16, INT8, BF16, false)
FEW_ROWS(coc_few_int8_bf16_fine, INT8, BF16, true)
FEW_ROWS(coc_few_fp8_f16, FP8, F16, false)
FEW_ROWS(coc_few_fp8_f16_fine, FP8, F16, true)
FEW_ROWS(coc_few_fp8_bf16, FP8, BF16, false)
FEW_ROWS(coc_few_fp8_bf16_fine, FP8, BF16, true)
FEW_ROWS(coc_few_int4_f16, INT4, F16, false)
FEW_ROWS(coc_few_int4_f16_fine, INT4, F16, true)
FEW_ROWS(coc_few_int4_bf16, INT4, BF16, false)
FEW_ROWS(coc_few_int4_bf16_fine, INT4, BF16, true)
