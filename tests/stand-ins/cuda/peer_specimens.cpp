// Programs, right and wrong, that test how the stand-in runs kernels that wait for each other.
//
// `peer_specimens NAME WORD...` runs one. The words pick its variant, and say what its ranks are: threads with a device
// each, unless they are `processes`, or are on `one_device`.
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "driver.h"
#include "specimens.h"

#define CHECK(call) EXPECT((call) == CUDA_SUCCESS)

namespace device {

using namespace stand_in;
using u64 = unsigned long long;
using Body = std::function<void()>;

constexpr u64 kArenaBytes = 1 << 20, kMillisecond = 1000000, kPatience = 60000 * kMillisecond;
constexpr int kMostRanks = 8;

std::vector<std::string> words;

bool given(const char* word) { return std::count(words.begin(), words.end(), word); }

// What the ranks tell each other, in memory that a fork shares.
struct Board {
    std::atomic<int> arrivals;
    CUcontext contexts[kMostRanks];
    u64 arenas[kMostRanks];
    CUipcMemHandle handles[kMostRanks];
    std::atomic<bool> seen;
}* board;

struct Rank {
    int index, size, meetings = 0;
    CUstream stream = nullptr;
    u64 arenas[kMostRanks] = {};

    // Leaves each rank with a zeroed arena of its own.
    Rank(int index, int size) : index(index), size(size) {
        CHECK(cuInit(0));
        CHECK(cuDevicePrimaryCtxRetain(&board->contexts[index], given("one_device") ? 0 : index));
        CHECK(cuCtxPushCurrent(board->contexts[index]));
        CHECK(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
        board->arenas[index] = zeros(kArenaBytes);
        if (given("processes")) CHECK(cuIpcGetMemHandle(&board->handles[index], board->arenas[index]));
        meet();
        std::copy_n(board->arenas, size, arenas);
    }

    CUresult map(int peer) {
        if (given("processes"))
            return cuIpcOpenMemHandle(&arenas[peer], board->handles[peer], CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        return given("one_device") ? CUDA_SUCCESS : cuCtxEnablePeerAccess(board->contexts[peer], 0);
    }

    void map_all() {
        for (int peer = 0; peer < size; peer++)
            if (peer != index) CHECK(map(peer));
        meet();
    }

    u64 zeros(size_t bytes) {
        CUdeviceptr address;
        CHECK(cuMemAlloc(&address, bytes));
        CHECK(cuMemsetD8Async(address, 0, bytes, stream));
        synchronize();
        return address;
    }

    void launch(unsigned blocks, unsigned threads, Body kernel, host::Footprint operands = {}) {
        static const host::SharedMemory shared(reinterpret_cast<const void*>(given));
        for (int peer = 0; peer < size; peer++) operands.relaxed.push_back({arenas[peer], kArenaBytes});
        Work work = work_of({"a specimen", blocks, threads, shared, kernel}, operands, host::current_site(__func__));
        EXPECT(enqueue(host::stream_of(stream, __func__), work) == Status::Ok);
    }

    void run(unsigned blocks, unsigned threads, Body kernel, host::Footprint operands = {}) {
        launch(blocks, threads, kernel, operands);
        synchronize();
    }

    void synchronize() { CHECK(cuStreamSynchronize(stream)); }

    void meet() {
        board->arrivals++;
        for (meetings++; board->arrivals < meetings * size;) usleep(100);
    }
};

// Rank 0 is this thread. Returns the other ranks' processes, which end with this one at the latest.
std::vector<pid_t> start_ranks(int size, std::function<void(Rank&)> rank_main) {
    auto as_rank = [&](int index) {
        Rank rank(index, size);
        rank_main(rank);
    };
    std::vector<std::thread> threads;
    std::vector<pid_t> processes;
    for (int index = 1; index < size; index++) {
        if (!given("processes")) {
            threads.emplace_back(as_rank, index);
        } else if (!processes.emplace_back(fork())) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            as_rank(index);
            _exit(0);
        }
    }
    as_rank(0);
    for (std::thread& thread : threads) thread.join();
    return processes;
}

void ranks(int size, std::function<void(Rank&)> rank_main) {
    int status;
    for (pid_t process : start_ranks(size, rank_main)) EXPECT(waitpid(process, &status, 0) == process && status == 0);
}

struct Pair {
    u64 first, second;
};

__device__ Pair load(u64 address) {
    Pair pair;
    load_relaxed(address, pair.first, pair.second);
    return pair;
}

template <class Done>
__device__ bool spin_until(Done done, u64 patience = kPatience) {
    for (u64 start = nanoseconds(), polls = 1; !done(); polls++)
        if (polls % 1024 == 0 && nanoseconds() - start > patience) return false;
    return true;
}

// Rank 0 stores data and then a flag, and rank 1 loads them in the other order. Prints what it should not have seen.
void message_passing() {
    ranks(2, [](Rank& rank) {
        rank.map_all();
        u64 flag = rank.arenas[1], data = flag + 16, count = rank.zeros(4);
        auto send = [=](u64 round) {
            store_relaxed(data + (blockIdx.x * blockDim.x + threadIdx.x) * 16, round, round);
            if (!given("no_barrier")) __syncthreads();
            if (threadIdx.x != 0) return;
            if (!given("no_device_fence")) __threadfence();
            // The block that comes last sets the flag.
            if (add_atomically(count, 1) % gridDim.x != gridDim.x - 1) return;
            if (!given("no_system_fence")) __threadfence_system();
            store_relaxed(flag, round, round);
        };
        auto receive = [=](u64 round) {
            EXPECT(spin_until([=] { return load(flag).first == round; }));
            __threadfence_system();
            if (load(data + (blockIdx.x * blockDim.x + threadIdx.x) * 16).first != round) board->seen = true;
        };
        for (u64 round = 1; round <= (words.size() > 1 ? 2000 : 60) && !board->seen; round++) {
            rank.meet();
            rank.run(2, 64, [=] { rank.index == 0 ? send(round) : receive(round); }, {{}, {{count, 4}}});
            rank.meet();
        }
    });
    puts(board->seen ? "stale" : "in order");
}

// One thread counts up in one place. Neither it nor a peer may see the count go back, and the end of the kernel
// brings the last store home.
void same_address() {
    ranks(2, [](Rank& rank) {
        rank.map_all();
        for (u64 round = 0, place = rank.arenas[1]; round < 20; round++, place += 32) {
            rank.run(1, 1, [=] {
                for (u64 value = 1; rank.index == 0 && value <= 100; value++) {
                    store_relaxed(place, value, value);
                    if (value % 10 == 0) EXPECT(load(place).second == value);
                }
                u64 latest = 0;
                EXPECT(spin_until([&] {
                    u64 earlier = std::exchange(latest, load(place).first);
                    return EXPECT(earlier <= latest), latest == 100;
                }));
                if (rank.index == 0) store_relaxed(place + 16, 1, 1);
            });
            rank.meet();
            rank.run(1, 1, [=] { EXPECT(load(place + 16).first && load(place + 16).second); });
        }
    });
}

// Two blocks store to one word of the host's, the second after it has counted the first. Prints which stores came last.
void host_word() {
    ranks(1, [](Rank& rank) {
        unsigned *word, last = 0;
        CHECK(cuMemHostAlloc(reinterpret_cast<void**>(&word), 4, CU_MEMHOSTALLOC_DEVICEMAP));
        auto kernel = [=] {
            if (blockIdx.x == 1) EXPECT(spin_until([=] { return add_atomically(rank.arenas[0], 0) % 2; }));
            write_to_host(u64(word), 1 << blockIdx.x);
            if (!given("no_fence")) __threadfence_system();
            add_atomically(rank.arenas[0], 1);
        };
        for (int round = 0; round < (given("no_fence") ? 2000 : 100) && !(last & 1); round++)
            rank.run(2, 1, kernel, {{}, {Region::flat(word, 4)}}), last |= *word;
        puts(last == 2 ? "the second" : "either");
    });
}

// An all-gather in which each 8 bytes carry their call's number, replayed from a graph. The words name its flaws.
void tagged_push() {
    constexpr unsigned kBlocks = 3, kThreads = 64;
    bool one_buffer = given("one_buffer"), no_check = given("no_check"), one_half = given("one_half");
    bool host_counter = given("host_counter"), voting = given("voting");
    unsigned calls = one_buffer || no_check || one_half || host_counter ? 2000 : 20;
    ranks(given("eight") ? 8 : 2, [=](Rank& rank) {
        rank.map_all();
        u64 input = rank.zeros(4), counters = rank.zeros(4 * kBlocks);
        auto kernel = [=] {
            __shared__ unsigned block, tag;
            if (threadIdx.x == 0) {
                block = blockIdx.x;
                tag = host_counter ? 1 : read<unsigned>(counters + 4 * block) + 1;
                write(counters + 4 * block, tag);
            }
            __syncthreads();
            u64 thread = blockIdx.x * kThreads + threadIdx.x, buffer = one_buffer ? 0 : tag % 2;
            auto place = [&](int from) { return ((buffer * kMostRanks + from) * kBlocks * kThreads + thread) * 16; };
            auto word = [&](int from) { return u64(tag) << 32 | read<unsigned>(input) << 16 | thread << 4 | from; };
            for (int to = 0; to < rank.size; to++)
                store_relaxed(rank.arenas[to] + place(rank.index), word(rank.index), word(rank.index));
            for (int from = 0; from < rank.size; from++) {
                Pair got;
                EXPECT(spin_until([&] {
                    got = load(rank.arenas[rank.index] + place(from));
                    bool arrived = no_check || (got.first >> 32 >= tag && (one_half || got.second >> 32 >= tag));
                    return voting ? !__syncthreads_or(!arrived) : arrived;
                }));
                bool right_data = got.first == word(from) && got.second == word(from);
                EXPECT(right_data);
            }
            EXPECT(block == blockIdx.x);
        };
        CUgraph graph;
        CUgraphExec executable;
        CHECK(cuStreamBeginCapture(rank.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        rank.launch(kBlocks, kThreads, kernel, {{{input, 4}, {counters, 4 * kBlocks}}, {{counters, 4 * kBlocks}}});
        CHECK(cuStreamEndCapture(rank.stream, &graph));
        CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
        for (unsigned call = 0; call < calls; call++) {
            CHECK(cuMemcpyHtoDAsync(input, &call, 4, rank.stream));
            CHECK(cuGraphLaunch(executable, rank.stream));
        }
        rank.synchronize();
        for (int peer = 0; peer < rank.size && given("processes"); peer++)
            if (peer != rank.index) CHECK(cuIpcCloseMemHandle(rank.arenas[peer]));
        rank.meet();
        CHECK(cuMemFree(rank.arenas[rank.index]));
    });
}

// Two kernels of two blocks on one device. Each block prints its letter at each of its steps.
void interleaving() {
    ranks(2, [](Rank& rank) {
        coc_stand_in_stall(0, true);
        rank.launch(2, 1, [=] {
            for (int step = 0; step < 3; step++) putchar('a' + rank.index * 2 + blockIdx.x), pause();
        });
        rank.meet();
        coc_stand_in_stall(0, false);
        rank.synchronize();
    });
}

// Each block waits for all others, which works only if they fit on the device together.
void grid_barrier() {
    ranks(1, [](Rank& rank) {
        u64 patience = given("briefly") ? 100 * kMillisecond : kPatience;
        rank.run(4, given("small") ? 64 : 256, [=] {
            if (threadIdx.x != 0) return;
            add_atomically(rank.arenas[0], 1);
            if (!spin_until([=] { return add_atomically(rank.arenas[0], 0) == 4; }, patience)) board->seen = true;
        });
    });
    puts(board->seen ? "stuck" : "met");
}

// A kernel spins for a while on a word that is set only after a call that may wait for the device.
void implicit_wait() {
    ranks(1, [](Rank& rank) {
        unsigned* word;
        CUmodule module;
        CHECK(cuMemHostAlloc(reinterpret_cast<void**>(&word), 4, CU_MEMHOSTALLOC_DEVICEMAP));
        *word = 0;
        u64 spare = rank.zeros(4), patience = given("allocate") ? kPatience : 50 * kMillisecond;
        auto kernel = [=] { board->seen = spin_until([=] { return read_from_host(u64(word)); }, patience); };
        rank.launch(1, 1, kernel, {{Region::flat(word, 4)}, {}});
        if (given("allocate")) CHECK(cuMemAlloc(&spare, 4));
        if (given("free")) CHECK(cuMemFree(spare));
        if (given("load")) CHECK(cuModuleLoadData(&module, host::cubin_for(host::architecture()).c_str()));
        __atomic_store_n(word, 1, __ATOMIC_RELEASE);
        rank.synchronize();
    });
    puts(board->seen ? "released" : "timed out");
}

// Prints the status of mapping rank 1's arena on rank 0, and then what arrives of a store.
void link() {
    ranks(2, [](Rank& rank) {
        if (rank.index == 0) {
            CUresult status = rank.map(1);
            if (status == CUDA_SUCCESS) rank.run(1, 1, [=] { store_relaxed(rank.arenas[1], 0x10, 0x20); });
            printf("%d ", status), fflush(stdout);
        }
        rank.meet();
        if (rank.index == 0) return;
        rank.run(1, 1, [=] { printf("%llx %llx\n", load(rank.arenas[1]).first, load(rank.arenas[1]).second); });
        fflush(stdout);
    });
}

void peer_statuses() {
    ranks(2, [](Rank& rank) {
        if (rank.index != 0) return rank.meet(), CHECK(cuDevicePrimaryCtxRelease(1)), rank.meet();
        int can;
        EXPECT(cuDeviceCanAccessPeer(&can, 0, 1) == CUDA_SUCCESS && can);
        EXPECT(cuDeviceCanAccessPeer(&can, 0, 0) == CUDA_SUCCESS && !can);
        EXPECT(cuDeviceCanAccessPeer(&can, 0, kDeviceCount) == CUDA_ERROR_INVALID_DEVICE);
        coc_stand_in_set_links("1>0:absent");
        EXPECT(cuDeviceCanAccessPeer(&can, 1, 0) == CUDA_SUCCESS && !can);
        EXPECT(rank.map(0) == CUDA_ERROR_INVALID_CONTEXT);
        EXPECT(cuCtxEnablePeerAccess(board->contexts[1], 1) == CUDA_ERROR_INVALID_VALUE);
        CHECK(rank.map(1));
        EXPECT(rank.map(1) == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
        rank.meet(), rank.meet();
        EXPECT(rank.map(1) == CUDA_ERROR_INVALID_CONTEXT);
        CHECK(cuDevicePrimaryCtxRetain(&board->contexts[1], 1));
        CHECK(rank.map(1));
    });
}

void ipc_statuses() {
    ranks(2, [](Rank& rank) {
        if (rank.index != 0) return rank.meet(), CHECK(cuMemFree(rank.arenas[1])), rank.meet(), rank.meet();
        CUipcMemHandle handle;
        CUdeviceptr address;
        EXPECT(cuIpcGetMemHandle(&handle, u64(&handle)) == CUDA_ERROR_INVALID_VALUE);
        EXPECT(rank.map(0) == CUDA_ERROR_INVALID_CONTEXT);
        EXPECT(cuIpcOpenMemHandle(&address, board->handles[1], 0) == CUDA_ERROR_INVALID_VALUE);
        CHECK(rank.map(1));
        address = rank.arenas[1];
        EXPECT(rank.map(1) == CUDA_SUCCESS && rank.arenas[1] == address);
        EXPECT(cuIpcGetMemHandle(&handle, address) == CUDA_ERROR_INVALID_VALUE);
        CHECK(cuIpcCloseMemHandle(address));
        rank.run(1, 1, [=] { load(address); });
        CHECK(cuIpcCloseMemHandle(address));
        rank.meet(), rank.meet();
        EXPECT(rank.map(1) == CUDA_ERROR_INVALID_HANDLE);
        rank.meet();
    });
}

// The survivor can still store to the dead rank's arena, close it, and free its own, which the dead rank had open.
void killed_peer() {
    start_ranks(2, [](Rank& rank) {
        rank.map_all();
        if (rank.index == 1) raise(SIGKILL);
        EXPECT(wait(nullptr) > 0);
        rank.run(1, 1, [=] { store_relaxed(rank.arenas[1], 1, 1); });
        CHECK(cuIpcCloseMemHandle(rank.arenas[1]));
        EXPECT(rank.map(1) == CUDA_ERROR_INVALID_HANDLE);
        CHECK(cuMemFree(rank.arenas[0]));
    });
}

// Rank 0 does what the word says, while rank 1 stands by.
void misuse() {
    ranks(2, [](Rank& rank) {
        if (!given("no_access")) rank.map_all();
        u64 own = rank.arenas[0], peer = rank.arenas[1];
        if (rank.index != 0) {
            while (given("freed_by_peer") && !board->seen) usleep(100);
            if (given("freed_by_peer")) CHECK(cuMemFree(peer));
            return rank.meet();
        }
        CUipcMemHandle handle;
        if (given("no_access")) rank.run(1, 1, [=] { store_relaxed(peer, 1, 1); });
        if (given("plain_operand")) rank.run(1, 1, [=] { read<u64>(peer); }, {{{peer, 8}}, {}});
        if (given("plain_write")) rank.run(1, 1, [=] { write<u64>(peer, 1); });
        if (given("atomic")) rank.run(1, 1, [=] { add_atomically(peer, 1); });
        if (given("misaligned")) rank.run(1, 1, [=] { store_relaxed(peer + 8, 1, 1); });
        if (given("outside")) rank.run(1, 1, [=] { load(own + kArenaBytes); });
        if (given("not_host")) rank.run(1, 1, [=] { read_from_host(own); });
        if (given("freed_by_peer"))
            rank.run(1, 1, [=] { spin_until([=] { return load(peer), !(board->seen = true); }); });
        if (given("inner_handle")) cuIpcGetMemHandle(&handle, own + 512);
        if (given("free_while_open")) cuMemFree(own);
        if (given("free_import")) cuMemFree(peer);
        if (given("close_own")) cuIpcCloseMemHandle(own);
        if (given("closed")) cuIpcCloseMemHandle(peer), rank.run(1, 1, [=] { load(peer); });
        rank.meet();
    });
}

}  // namespace device

int main(int count, char** arguments) {
    using namespace device;
    constexpr unsigned kDeadlineSeconds = 120;
    alarm(kDeadlineSeconds);
    words.assign(arguments + 1, arguments + count);
    board =
        static_cast<Board*>(mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    for (auto [name, specimen] :
         {SPECIMEN(message_passing), SPECIMEN(same_address), SPECIMEN(host_word), SPECIMEN(tagged_push),
          SPECIMEN(interleaving), SPECIMEN(grid_barrier), SPECIMEN(implicit_wait), SPECIMEN(link),
          SPECIMEN(peer_statuses), SPECIMEN(ipc_statuses), SPECIMEN(killed_peer), SPECIMEN(misuse)}) {
        if (words.empty() || words[0] != name) continue;
        specimen();
        return 0;
    }
    fputs("usage: peer_specimens NAME WORD...\n", stderr);
    return 2;
}
