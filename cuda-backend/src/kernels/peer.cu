// An all-reduce with its bias, activation, residual and norm, in one launch. It follows kernels.cu.
//
// Each thread has a channel to the same thread of the same block on every peer. In a round it pushes 16 bytes to each
// peer and waits for theirs. Every 8-byte word carries the round's number as a tag, so data needs no flag and no fence.
// A round fills its channel's whole slot in one of two buffers, and a sender is never more than one round ahead. A word
// therefore has this round's tag or that of two rounds ago, whatever the calls' shapes and however often tags wrap.

#ifdef __CUDACC_RTC__
// Each 8 bytes of a pair are atomic, but not the pair.
__device__ void store_relaxed(u64 address, u64 first, u64 second) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(first), "l"(second) : "memory");
}

__device__ void load_relaxed(u64 address, u64& first, u64& second) {
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(address) : "memory");
}

__device__ u32 read_from_host(u64 address) {
    u32 value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

__device__ u32 add_atomically(u64 address, u32 value) { return atomicAdd(reinterpret_cast<u32*>(address), value); }

__device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ void pause() { asm volatile("nanosleep.u32 20;"); }
#endif

constexpr u32 PEER_RANKS = 8, PEER_BLOCKS = 128, PEER_THREADS = 128;
// The blocks that share a row for its norm are a team of up to 32 neighbours, whose numbers differ modulo 64.
constexpr u32 MATES = 64;
constexpr u64 LINE_BYTES = 16, CHANNELS = PEER_BLOCKS * PEER_THREADS, TEAM_CHANNELS = PEER_BLOCKS * MATES;
// An inbox holds one sender's two buffers, in which each channel has two lines.
constexpr u64 INBOX_BYTES = 2 * 2 * CHANNELS * LINE_BYTES;

// Where a rank keeps its own state. It takes the room of one inbox, at the start of the arena, which begins as zeros.
constexpr u64 ROUNDS_AT = 0, TEAM_ROUNDS_AT = ROUNDS_AT + 4 * CHANNELS;
constexpr u64 TEAM_LINES_AT = TEAM_ROUNDS_AT + 4 * TEAM_CHANNELS;
constexpr u64 LOST_AT = TEAM_LINES_AT + 2 * TEAM_CHANNELS * LINE_BYTES, ENDED_WARPS_AT = LOST_AT + LINE_BYTES;
static_assert(ENDED_WARPS_AT < INBOX_BYTES / 2, "the second half is for the test at the join");

// Tags wrap in a channel's seventeenth round, and not for the first time after days of decoding.
constexpr u32 FIRST_TAG = -16u;
constexpr u32 POLLS_BETWEEN_LOOKS = 256;
// The lowest bit of the pulse, and the values of the replay word.
constexpr u32 ABORTED = 1, REPLAY_STARTED = 1, REPLAY_ENDED = 2;

struct PeerArguments {
    NormArguments norm;  // of one part, this rank's; the weight is at address 0 if there is no norm
    u64 team, is_aligned;
    u64 replay_word;  // in host memory; 0 outside a graph
    u64 rank, ranks;
    u64 arena, outboxes[PEER_RANKS - 1];  // this rank's inbox in each peer's arena, in any order
    u64 pulse, gave_up;                   // in host memory
    u64 patience;                         // in nanoseconds
};

// The bits of 16 bytes of a partial, and their values: 8 of 16 bits, or 4 of 32.
typedef Pack<u32, 4> Payload;
typedef Pack<float, 8> Values;

// Branches on a dtype once, where the compiler would for each element.
template <class Work>
__device__ void with_constant(u64 dtype, Work work) {
    dtype == F32 ? work(F32) : dtype == F16 ? work(F16) : work(BF16);
}

__device__ Payload payload_of(u64 dtype, Values values) {
    Payload bits;
    with_constant(dtype, [&](u64 to) {
        for (int i = 0; i < 4; i++)
            bits.at[i] = to == F32 ? __float_as_uint(values.at[i])
                                   : narrow(to, values.at[2 * i]) | u32(narrow(to, values.at[2 * i + 1])) << 16;
    });
    return bits;
}

__device__ Values values_of(u64 dtype, Payload bits) {
    Values values = {};
    if (dtype == F32)
        for (int i = 0; i < 4; i++) values.at[i] = __uint_as_float(bits.at[i]);
    else
        for (int i = 0; i < 8; i++) values.at[i] = widen(dtype, u16(bits.at[i / 2] >> i % 2 * 16));
    return values;
}

// A thread's elements in one round, in the order of the rows. Only an unaligned run can be short or pass a row's end.
struct Run {
    u64 row, col, cols;
    u32 count;
    bool is_aligned;

    template <class Visit>
    __device__ void for_elements(Visit visit) const {
        Span<1> at = {row, col};
#pragma unroll 1
        for (u32 index = 0; index < count; index++) {
            visit(at, index);
            if (++at.col == cols) at = {at.row + 1, 0};
        }
    }

    // Here and in `put`, an index that is not a constant would move the values from registers to local memory.
    __device__ Values get(const Operand& from) const {
        Values values = {};
        if (!from.address || !count) return values;
        if (is_aligned && count == 8) return Span<8>{row, col}.get(from);
        if (is_aligned) {
            Pack<float, 4> half = Span<4>{row, col}.get(from);
            return {{half.at[0], half.at[1], half.at[2], half.at[3]}};
        }
        for_elements([&](Span<1> at, u32 index) {
            float value = at.get(from).at[0];
            for (u32 i = 0; i < 8; i++) values.at[i] = i == index ? value : values.at[i];
        });
        return values;
    }

    __device__ void put(const Operand& to, Values values) const {
        if (is_aligned && count == 8) return Span<8>{row, col}.put(to, values);
        if (is_aligned && count == 4)
            return Span<4>{row, col}.put(to, {{values.at[0], values.at[1], values.at[2], values.at[3]}});
        for_elements([&](Span<1> at, u32) {
            at.put(to, {{values.at[0]}});
            for (int i = 0; i < 7; i++) values.at[i] = values.at[i + 1];
        });
    }
};

__device__ u64 tagged(u32 bits, u32 tag) { return u64(tag) << 32 | bits; }
__device__ bool has_tag(u64 word, u32 tag) { return u32(word >> 32) == tag; }
__device__ u32 buffer_of(u32 tag) { return tag % 2; }

// A thread's end of its channels. Once it has given up, it neither sends nor waits, and its sums are NaN.
struct Channel {
    const PeerArguments& a;
    u32 rounds;
    bool is_lost;

    // The host's watchdog applies the domain's timeout, and moves the pulse to show that it does. The timer is for a
    // host that has stopped.
    template <class Look>
    __device__ void wait_until(Look has_arrived) {
        u64 since = 0;
        for (u32 polls = 1, last_pulse = 0; !has_arrived(); polls++) {
            pause();
            if (polls % POLLS_BETWEEN_LOOKS) continue;
            u32 pulse = read_from_host(a.pulse);
            u64 now = nanoseconds();
            // The watchdog needs to know only of a replay that waits. The fence keeps this ahead of the replay's end.
            if (!since && a.replay_word) write_to_host(a.replay_word, REPLAY_STARTED), __threadfence_system();
            if (!since || pulse != last_pulse || now < since) since = now, last_pulse = pulse;
            if (pulse & ABORTED || now - since > a.patience) {
                is_lost = true;
                store_relaxed(a.arena + LOST_AT, 1, 1);
                write_to_host(a.gave_up, 1);
                return __threadfence_system();
            }
        }
    }

    // Starts a round, and returns its tag.
    __device__ u32 push(Payload own) {
        u32 tag = FIRST_TAG + rounds++;
#pragma unroll
        for (u32 peer = 0; peer < PEER_RANKS - 1; peer++)
            for (u32 line = 0; line < 2; line++)
                if (peer < a.ranks - 1 && !is_lost)
                    store_relaxed(a.outboxes[peer] + offset_of(line, tag), tagged(own.at[2 * line], tag),
                                  tagged(own.at[2 * line + 1], tag));
        return tag;
    }

    // Ends the round with the sum of all ranks' payloads, in rank order.
    __device__ Values sum(Payload own, u32 tag) {
        Pack<u64, 4> words[PEER_RANKS];
#pragma unroll
        for (u32 rank = 0; rank < PEER_RANKS; rank++)
            for (int i = 0; i < 4; i++) words[rank].at[i] = tagged(own.at[i], tag);
        // All loads are under way before the first tag is looked at.
        auto have_arrived = [&] {
#pragma unroll
            for (u32 rank = 0; rank < PEER_RANKS; rank++)
                for (u32 line = 0; line < 2; line++)
                    if (rank < a.ranks && rank != a.rank)
                        load_relaxed(a.arena + (rank + (rank < a.rank)) * INBOX_BYTES + offset_of(line, tag),
                                     words[rank].at[2 * line], words[rank].at[2 * line + 1]);
            bool all = true;
#pragma unroll
            for (u32 rank = 0; rank < PEER_RANKS; rank++)
                for (int i = 0; i < 4; i++) all &= has_tag(words[rank].at[i], tag);
            return all;
        };
        if (!is_lost) wait_until(have_arrived);
        // Adding to -0 changes nothing, not even the sign of a zero.
        Values total;
        for (int i = 0; i < 8; i++) total.at[i] = is_lost ? __uint_as_float(0x7fffffff) : -0.0f;
        with_constant(a.norm.sum.first.dtype, [&](u64 dtype) {
#pragma unroll
            for (u32 rank = 0; rank < PEER_RANKS; rank++) {
                Payload bits;
                for (int i = 0; i < 4; i++) bits.at[i] = u32(words[rank].at[i]);
                if (rank < a.ranks) add(total, values_of(dtype, bits));
            }
        });
        return total;
    }

    // The sum over all threads of the team. Teams change with the shape, so each pair of blocks has a channel of its
    // own.
    __device__ float team_sum(float value) {
        value = block_sum(value);
        if (a.team == 1) return value;
        u64 word = 0, twin;
        if (threadIdx.x < a.team && !is_lost) {
            u32 mate = blockIdx.x - blockIdx.x % u32(a.team) + threadIdx.x;
            u64 here = blockIdx.x * MATES + mate % MATES, there = mate * MATES + blockIdx.x % MATES;
            u64 counter = a.arena + TEAM_ROUNDS_AT + 4 * here;
            u32 done = read<u32>(counter), tag = FIRST_TAG + done;
            u64 lines = a.arena + TEAM_LINES_AT + buffer_of(tag) * TEAM_CHANNELS * LINE_BYTES;
            store_relaxed(lines + there * LINE_BYTES, tagged(__float_as_uint(value), tag), 0);
            write(counter, done + 1);
            wait_until([&] { return load_relaxed(lines + here * LINE_BYTES, word, twin), has_tag(word, tag); });
        }
        return block_sum(__uint_as_float(is_lost ? 0x7fffffff : u32(word)));
    }

    __device__ static u64 number() { return blockIdx.x * PEER_THREADS + threadIdx.x; }
    __device__ static u64 offset_of(u32 line, u32 tag) {
        return ((2 * buffer_of(tag) + line) * CHANNELS + number()) * LINE_BYTES;
    }
};

// A team takes a segment at a time: a row if there is a norm, or else all elements. A norm makes two passes, and a row
// that is too long for one round travels in both. A thread writes only elements that it has read, in the last pass, so
// the partial may be the output.
__device__ void sum_over_peers(const PeerArguments& a, Channel& channel) {
    const SumArguments& s = a.norm.sum;
    bool has_norm = a.norm.weight.address;
    u32 team = a.team, each = s.first.dtype == F32 ? 4 : 8, lane = threadIdx.x % 32;
    u64 segments = has_norm ? s.rows : 1, length = has_norm ? s.cols : s.rows * s.cols;
    u64 start = (blockIdx.x % team * blockDim.x + threadIdx.x) * each, step = team * blockDim.x * each;
    for (u64 segment = blockIdx.x / team; segment < segments; segment += gridDim.x / team) {
        Values h = {}, weight = {};
        float squares = 0.0f, scale = 0.0f;
#pragma unroll 1
        for (int passes_left = has_norm; passes_left >= 0; passes_left--) {
            // Whole warps take part, so that their lanes stay in one buffer and their stores coalesce.
            for (u64 first = start; first - lane * each < length; first += step) {
                u64 left = first < length ? length - first : 0;
                Run run = {segment, first, s.cols, left < each ? u32(left) : each, a.is_aligned != 0};
                if (first >= s.cols) run.row += first / s.cols, run.col = first % s.cols;
                if (passes_left || !has_norm || length > step) {
                    Payload own = payload_of(s.first.dtype, run.get(s.first));
                    u32 tag = channel.push(own);
                    // These loads pass while the partials travel.
                    Values residual = run.get(s.residual), bias = run.get(s.epilogue.bias);
                    weight = run.get(a.norm.weight);
                    h = channel.sum(own, tag);
                    if (s.epilogue.bias.address) add(h, bias);
                    activate(s.epilogue.activation, h);
                    if (s.residual.address) {
                        add(h, residual);
                        for (int i = 0; i < 8; i++) h.at[i] = round_to(s.residual.dtype, h.at[i]);
                    }
                }
                if (passes_left) {
                    for (u32 i = 0; i < 8; i++) squares = i < run.count ? fmaf(h.at[i], h.at[i], squares) : squares;
                    continue;
                }
                if (s.residual.address && s.residual.address != s.out.address) run.put(s.residual, h);
                if (has_norm)
                    for (int i = 0; i < 8; i++) h.at[i] *= scale * (a.norm.offset + weight.at[i]);
                run.put(s.out, h);
            }
            if (passes_left) scale = 1.0f / sqrtf(channel.team_sum(squares) / float(s.cols) + a.norm.eps);
        }
    }
}

// All of its blocks must be able to run at once. The rounds are counted on the device, so that a graph can replay it.
extern "C" __global__ void __launch_bounds__(PEER_THREADS) coc_peer_sum(PeerArguments a) {
    u64 counter = a.arena + ROUNDS_AT + 4 * Channel::number(), lost, twin;
    load_relaxed(a.arena + LOST_AT, lost, twin);
    Channel channel = {a, read<u32>(counter), lost != 0};
    sum_over_peers(a, channel);
    write(counter, channel.rounds);
    if (!a.replay_word) return;
    // The last warp to end says so, and leaves the count at zero.
    __syncwarp();
    u32 warps = gridDim.x * blockDim.x / 32;
    if (threadIdx.x % 32 == 0 && add_atomically(a.arena + ENDED_WARPS_AT, 1) == warps - 1) {
        add_atomically(a.arena + ENDED_WARPS_AT, -warps);
        write_to_host(a.replay_word, REPLAY_ENDED);
    }
}
