// NCCL. COC_STAND_IN_NCCL_VERSION (22809) sets the release that it claims, and whose faults it has.
//
// Sums are rounded after every addition, in an order that depends on the element's position, as a ring's are.
// Each algorithm and each peer is connected on first use, which takes memory and waits for the peers on the host.
// A dead peer is never reported; only ncclCommAbort ends a call or work that waits for it.
//
// A collective with both buffers in symmetric windows adds in f32 and connects nothing. No abort ends it before 2.29.7,
// nor ever if copy engines run it (NCCL_CTA_POLICY=2). NCCL_WIN_ENABLE=0 makes registration do nothing, as it does
// without peer access: from 2.29 the window is then null. Each launch counts in "launches of N blocks", by its bound.
#include <nccl.h>

#include <cstring>
#include <numeric>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "common/arithmetic.h"
#include "common/transport.h"
#include "driver.h"
#include "nccl_windows.h"

using namespace stand_in;
using namespace stand_in::cuda;
using namespace std::chrono_literals;

namespace {

// A communicator and, with splitShare, all that are split from it. They have one abort flag, and share buffers.
class Family {
public:
    // Whether this connection has no buffers yet.
    bool allocate(const std::string& connection) {
        std::lock_guard lock(mutex_);
        return buffers_.insert(connection).second;
    }
    // The first to use NVSwitch makes buffers for its own channels, and those who share them do not look.
    void use_nvls(int size, int channels) {
        std::lock_guard lock(mutex_);
        STAND_IN_REQUIRE(channels <= nvls_channels_.emplace(size, channels).first->second,
                         "NVLS has buffers for fewer channels than this communicator uses");
    }
    std::shared_ptr<Group> add(const std::string& name, int rank, int size) {
        auto group = std::make_shared<Group>(name, rank, size);
        std::lock_guard lock(mutex_);
        groups_.push_back(group);
        if (aborted_) group->abort();
        return group;
    }
    void abort() {
        std::lock_guard lock(mutex_);
        aborted_ = true;
        for (auto& group : groups_) group->abort();
    }
    // Blocks until `is_done` says so, and returns true, or until the abort.
    bool await(const std::function<bool()>& is_done) const {
        for (auto pause = 20us; !aborted_; pause = std::min(pause * 2, 1000us)) {
            if (is_done()) return !aborted_;
            std::this_thread::sleep_for(pause);
        }
        return false;
    }

private:
    std::mutex mutex_;
    std::vector<std::shared_ptr<Group>> groups_;
    std::set<std::string> buffers_;
    std::map<int, int> nvls_channels_;
    std::atomic<bool> aborted_{false};
};

}  // namespace

struct ncclComm {
    int device, max_ctas;
    bool blocking, split_share;
    std::shared_ptr<Family> family;
    // The device's thread uses the first, and the host the second.
    std::shared_ptr<Group> group, bootstrap;
    // For the work that no abort ends.
    std::shared_ptr<Group> deaf_group;
    Windows windows;
    std::set<std::string> connections;
    // The latest call of a communicator that does not block.
    std::thread job;
    std::atomic<ncclResult_t> state{ncclSuccess};
    int splits = 0;
    // Each graph that uses the communicator holds a share in the first, and each queued launch in the second.
    std::shared_ptr<int> graphs = std::make_shared<int>(), launches = std::make_shared<int>();
    // Held inside each call, to catch a second thread.
    std::mutex entered;
};

namespace {

// A call blocks while this many launches are queued.
constexpr int kMostLaunches = 1024;
// What an H100's 32 channels take.
constexpr int64_t kSendBytes = 32 * (2 << 20), kReceiveBytes = 32 * (10 << 20);

Handles<ncclComm_t, ncclComm> communicators("communicator");
NcclMemory& nccl_memory = *new NcclMemory;

int version() { return setting("COC_STAND_IN_NCCL_VERSION", NCCL_VERSION_CODE); }

// A communicator, for the length of one call.
struct Entered {
    std::shared_ptr<ncclComm> comm;
    std::unique_lock<std::mutex> lock;

    Entered(ncclComm_t handle, const char* user, bool must_be_idle = true)
        : comm(communicators[handle]), lock(comm->entered, std::try_to_lock) {
        STAND_IN_REQUIRE(lock, "%s was called while another thread is using the communicator", user);
        STAND_IN_REQUIRE(!must_be_idle || comm->state != ncclInProgress, "%s was called while a call is in progress",
                         user);
    }
    ncclComm* operator->() const { return comm.get(); }
};

struct Message {
    bool sent;
    int peer;
    Region region;
    ncclComm_t comm;
    cudaStream_t stream;
};

// A broadcast or a reduction.
struct Rooted {
    bool sums;
    int root;
    Region from, to;
    ncclDataType_t type;
    ncclComm_t comm;
    cudaStream_t stream;
};

thread_local int group_depth = 0;
thread_local std::vector<Message> grouped;
thread_local std::vector<Rooted> grouped_rooted;

size_t size_of(ncclDataType_t type) {
    switch (type) {
        case ncclInt8:
        case ncclUint8: return 1;
        case ncclFloat16:
        case ncclBfloat16: return 2;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32: return 4;
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64: return 8;
        default: violation("type %d is not modelled", type);
    }
}

DType summed_as(ncclDataType_t type) {
    STAND_IN_REQUIRE(type == ncclFloat16 || type == ncclBfloat16 || type == ncclFloat32,
                     "sums of type %d are not modelled", type);
    return type == ncclFloat16 ? DType::F16 : type == ncclBfloat16 ? DType::BF16 : DType::F32;
}

Bytes read_bytes(const Region& region) {
    const char* host = resolve(region, "NCCL");
    return Bytes(host, host + region.row_bytes);
}

void write_bytes(const Region& region, const Bytes& bytes) {
    std::copy(bytes.begin(), bytes.end(), resolve(region, "NCCL"));
}

// Adds the ranks' parts, which a transfer has received from `first` on. `owner` gives the last rank for each byte.
void write_sums(const Region& output, ncclDataType_t type, const Transfer& transfer, size_t first, size_t size,
                bool rounds, const std::function<size_t(size_t)>& owner) {
    DType dtype = summed_as(type);
    char* host = resolve(output, "NCCL");
    for (size_t offset = 0; offset < output.row_bytes; offset += size_of(type)) {
        size_t last = owner(offset);
        auto term = [&](size_t hop) { return decode(dtype, &transfer.received(first + (last + hop) % size)[offset]); };
        float sum = term(1);
        for (size_t hop = 2; hop <= size; hop++) sum = rounds ? round_to(dtype, sum + term(hop)) : sum + term(hop);
        encode(dtype, sum, host + offset);
    }
}

// Before 2.27 a job lives in the calling thread, until that thread's next call on the same communicator.
thread_local const ncclComm* owner_of_threads_job = nullptr;

// Runs `job` now, or on a new thread if the communicator does not block.
ncclResult_t run(Entered& comm, std::function<ncclResult_t()> job) {
    STAND_IN_REQUIRE(version() >= 22700 || !owner_of_threads_job || owner_of_threads_job == comm.comm.get(),
                     "NCCL before 2.27 crashes when a call follows one on another communicator that does not block");
    if (comm->blocking) return job();
    owner_of_threads_job = comm.comm.get();
    count("threads");
    if (comm->job.joinable()) comm->job.join();
    comm->state = ncclInProgress;
    comm->job = std::thread([job, state = &comm->state] { *state = job(); });
    return ncclInProgress;
}

// The environment overrides the configuration.
std::shared_ptr<ncclComm> configured(const ncclConfig_t* config, int device) {
    ncclConfig_t expected = NCCL_CONFIG_INITIALIZER;
    expected.blocking = config->blocking, expected.splitShare = config->splitShare, expected.maxCTAs = config->maxCTAs;
    STAND_IN_REQUIRE(memcmp(config, &expected, sizeof expected) == 0,
                     "only blocking, splitShare and maxCTAs are modelled");
    STAND_IN_REQUIRE(config->maxCTAs > 0 || config->maxCTAs == NCCL_CONFIG_UNDEF_INT, "maxCTAs must be positive");
    count("creations");
    auto comm = std::make_shared<ncclComm>();
    comm->device = device;
    comm->max_ctas = config->maxCTAs > 0 ? config->maxCTAs : 32;
    comm->blocking = setting("NCCL_COMM_BLOCKING", config->blocking) != 0;
    comm->split_share = setting("NCCL_COMM_SPLIT_SHARE_RESOURCES", config->splitShare) == 1;
    comm->family = std::make_shared<Family>();
    return comm;
}

bool form(ncclComm& comm, const std::string& name, int rank, int size, const Family& waiter) {
    comm.group = comm.family->add(name, rank, size);
    forget_exclusive(comm.group.get());
    comm.bootstrap = comm.family->add(name + "b", rank, size);
    return waiter.await([&] { return comm.group->try_join() && comm.bootstrap->try_join(); });
}

// One way to one peer, or an algorithm's way to all.
struct Connection {
    std::string name;
    std::vector<int> sends, receives;
    int64_t bytes;
};

bool connect(ncclComm& comm, const std::vector<Connection>& needed) {
    Transfer handshake(comm.bootstrap, "a connection");
    size_t before = comm.connections.size();
    for (const Connection& connection : needed) {
        int size = comm.group->size, nvls_channels = std::min(comm.max_ctas, architecture() >= 100 ? 24 : 16);
        if (connection.name == "nvls") comm.family->use_nvls(size, nvls_channels);
        if (!comm.connections.insert(connection.name).second) continue;
        count("connections");
        if (comm.family->allocate(connection.name + " of " + std::to_string(size)))
            count("connection bytes", connection.bytes);
        for (int peer : connection.sends) handshake.send(peer, {0});
        for (int peer : connection.receives) handshake.receive(peer, 1);
    }
    // A call that needs no handshake goes through after an abort too.
    return comm.connections.size() == before || comm.family->await([&] { return handshake.step(); });
}

// Work that begins a transfer when its turn comes, and hands it to `finish` unless it was aborted.
ncclResult_t submit(Entered& comm, cudaStream_t stream, Work work, std::vector<Connection> needed,
                    std::function<Transfer()> begin, std::function<void(const Transfer&)> finish) {
    STAND_IN_REQUIRE(comm->device == current_device(work.name), "%s: a communicator of another device", work.name);
    // NCCL's own thread has a per-thread stream of its own.
    bool astray = stream == CU_STREAM_PER_THREAD && !comm->blocking;
    StreamRef queue = astray ? create_stream(comm->device) : stream_of(stream, work.name);
    auto launch = retain_in_graph(queue, comm->graphs) ? nullptr : comm->launches;
    count(("launches of " + std::to_string(comm->max_ctas) + " blocks").c_str());
    work.exclusive = comm->group.get();
    work.step = [begin, finish, launch, transfer = std::optional<Transfer>()]() mutable {
        if (!transfer) transfer = begin();
        if (!transfer->step()) return false;
        if (!transfer->aborted()) finish(*transfer);
        return true;
    };
    return run(comm, [work, queue, needed, comm = comm.comm.get()] {
        if (!connect(*comm, needed)) return ncclInternalError;
        if (comm->launches.use_count() > kMostLaunches) count("full queues");
        comm->family->await([&] { return comm->launches.use_count() <= kMostLaunches; });
        return enqueue(queue, work) == Status::Ok ? ncclSuccess : ncclUnhandledCudaError;
    });
}

enum class Collective { AllReduce, ReduceScatter, AllGather };

Connection to_all(const char* name, int size, int64_t bytes = kSendBytes + kReceiveBytes) {
    std::vector<int> all(size);
    std::iota(all.begin(), all.end(), 0);
    return {name, all, all, bytes};
}

Connection algorithm_for(Collective kind, size_t bytes, int size) {
    bool sums_all = kind == Collective::AllReduce;
    const char* name = bytes < 32 << 10    ? (sums_all ? "tree" : "pat")
                       : bytes < 128 << 10 ? "ring"
                       : bytes < 1 << 20   ? (sums_all ? "nvls tree" : "ring")
                                           : "nvls";
    return to_all(name, size);
}

ncclResult_t collective(const char* name, Collective kind, const void* from, void* to, size_t count,
                        ncclDataType_t type, ncclComm_t handle, cudaStream_t stream) {
    STAND_IN_REQUIRE(group_depth == 0, "only broadcasts and reductions are modelled in a group");
    Entered comm(handle, name);
    auto group = comm->group;
    size_t block = count * size_of(type), size = group->size, own = group->rank * block;
    Region input = Region::flat(from, kind == Collective::ReduceScatter ? size * block : block);
    Region output = Region::flat(to, kind == Collective::AllGather ? size * block : block);
    bool in_place = input.address + (kind == Collective::ReduceScatter ? own : 0) ==
                    output.address + (kind == Collective::AllGather ? own : 0);
    STAND_IN_REQUIRE(in_place || !input.overlaps(output), "the buffers of %s overlap, but not in place", name);
    std::string signature = std::string(name) + " of type " + std::to_string(type);
    std::vector<Connection> needed = {algorithm_for(kind, std::max(input.row_bytes, output.row_bytes), size)};
    auto places = std::pair(comm->windows.place_of(input), comm->windows.place_of(output));
    bool is_symmetric = places.first && places.second;
    if (is_symmetric) {
        // In place, the smaller buffer follows from the larger.
        if (!in_place || kind != Collective::AllGather) signature += *places.first;
        if (!in_place || kind == Collective::AllGather) signature += *places.second;
        bool copies = kind == Collective::AllGather && version() >= 22800 && setting("NCCL_CTA_POLICY", 0) == 2;
        // Blackwell takes them for a large gather under any policy.
        copies |= kind == Collective::AllGather && version() >= 22902 && architecture() >= 100 && count > 8 << 20;
        stand_in::count(copies ? "copy engine collectives" : "symmetric collectives");
        needed.clear();
        if (copies) needed.push_back(to_all("copy engines", size, 0));
        if (copies || version() < 22907) group = comm->deaf_group;
    }

    auto begin = [=] {
        if (kind != Collective::ReduceScatter) return Transfer::all_gather(group, signature, read_bytes(input));
        Transfer transfer(group, signature);
        for (size_t peer = 0; peer < size; peer++) {
            transfer.send(peer, read_bytes({input.address + peer * block, block}));
            transfer.receive(peer, block);
        }
        return transfer;
    };
    auto finish = [=](const Transfer& transfer) {
        if (kind == Collective::AllGather) {
            for (size_t peer = 0; peer < size; peer++)
                write_bytes({output.address + peer * block, block}, transfer.received(peer));
            return;
        }
        write_sums(output, type, transfer, 0, size, !is_symmetric, [&](size_t offset) {
            return kind == Collective::ReduceScatter ? group->rank : offset * size / block;
        });
    };
    return submit(comm, stream, {name, {input}, {output}, nullptr}, needed, begin, finish);
}

ncclResult_t add_rooted(bool sums, const void* from, void* to, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    if (root < 0 || root >= Entered(comm, "ncclBroadcast or ncclReduce")->group->size) return ncclInvalidArgument;
    size_t bytes = count * size_of(type);
    ncclGroupStart();
    grouped_rooted.push_back({sums, root, Region::flat(from, bytes), Region::flat(to, bytes), type, comm, stream});
    return ncclGroupEnd();
}

// They have only the ring. A buffer that matters only on the root is not touched elsewhere.
ncclResult_t submit_rooted(const std::vector<Rooted>& calls) {
    Entered comm(calls[0].comm, "ncclGroupEnd");
    auto group = comm->group;
    Work work{"ncclBroadcast or ncclReduce", {}, {}, nullptr};
    std::string all_calls;
    for (const Rooted& call : calls) {
        STAND_IN_REQUIRE(call.comm == calls[0].comm && call.stream == calls[0].stream,
                         "groups over several communicators or streams are not modelled");
        bool is_root = call.root == group->rank;
        STAND_IN_REQUIRE(!is_root || call.from == call.to || !call.from.overlaps(call.to),
                         "the buffers of %s overlap, but not in place", work.name);
        if (call.sums || is_root) work.reads.push_back(call.from);
        if (!call.sums || is_root) work.writes.push_back(call.to);
        for (size_t word : {size_t(call.sums), size_t(call.root), size_t(call.type), call.to.row_bytes})
            all_calls += std::to_string(word) + " ";
    }
    auto begin = [=] {
        Transfer transfer(group, "rooted collectives " + std::to_string(std::hash<std::string>()(all_calls)));
        for (const Rooted& call : calls) {
            // Each rank takes part in the ring, so none ends before all have begun.
            for (int peer = 0; peer < group->size; peer++) {
                auto carries = [&](int from, int to) { return (call.sums ? to : from) == call.root; };
                transfer.send(peer, carries(group->rank, peer) ? read_bytes(call.from) : Bytes(1));
                transfer.receive(peer, carries(peer, group->rank) ? call.to.row_bytes : 1);
            }
        }
        return transfer;
    };
    auto finish = [=](const Transfer& transfer) {
        for (size_t index = 0, size = group->size; index < calls.size(); index++) {
            const Rooted& call = calls[index];
            if (!call.sums) write_bytes(call.to, transfer.received(index * size + call.root));
            if (call.sums && call.root == group->rank)
                write_sums(call.to, call.type, transfer, index * size, size, true, [&](size_t) { return call.root; });
        }
    };
    return submit(comm, calls[0].stream, work, {to_all("ring", group->size)}, begin, finish);
}

ncclResult_t add_message(bool sent, const void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                         cudaStream_t stream) {
    if (peer < 0 || peer >= Entered(comm, "ncclSend or ncclRecv")->group->size) return ncclInvalidArgument;
    ncclGroupStart();
    grouped.push_back({sent, peer, Region::flat(buffer, count * size_of(type)), comm, stream});
    return ncclGroupEnd();
}

}  // namespace

ncclResult_t ncclGetVersion(int* code) { return *code = version(), ncclSuccess; }

const char* ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote process exited or there was a network error" : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    ENTER(ncclResult_t);
    *id = {};
    unique_name().copy(id->internal, sizeof id->internal - 1);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
    ENTER(ncclResult_t);
    STAND_IN_REQUIRE(in_primary_context(__func__), "NCCL works in the primary context, but another is current");
    Entered comm(*handle = communicators.add(configured(config, current_device(__func__))), __func__);
    return run(comm, [=, comm = comm.comm.get()] {
        if (!form(*comm, id.internal, rank, size, *comm->family)) return ncclInternalError;
        Transfer devices = Transfer::all_gather(comm->bootstrap, "init", {char(comm->device)});
        if (!comm->family->await([&] { return devices.step(); })) return ncclInternalError;
        std::set<Bytes> distinct;
        for (int peer = 0; peer < size; peer++) distinct.insert(devices.received(peer));
        return int(distinct.size()) == size || getenv("NCCL_HOSTID") ? ncclSuccess : ncclInvalidUsage;
    });
}

// The child is written only when it is complete.
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* result, ncclConfig_t* config) {
    ENTER(ncclResult_t);
    Entered parent(handle, __func__);
    auto child = configured(config, parent->device);
    if (parent->split_share) child->family = parent->family;
    std::string name = parent->group->name + "." + std::to_string(++parent->splits) + "." + std::to_string(color);
    check_host_exclusive(parent->group.get(), __func__);
    *result = nullptr;
    return run(parent, [=, parent = parent.comm.get()] {
        Transfer choices = Transfer::all_gather(parent->bootstrap, "split", {char(color), char(key)});
        if (!parent->family->await([&] { return choices.step(); })) return ncclInternalError;
        int rank = 0, size = 0;
        for (int peer = 0; peer < parent->group->size; peer++) {
            const Bytes& choice = choices.received(peer);
            size += choice[0] == color;
            rank += choice[0] == color && std::pair<int, int>(choice[1], peer) < std::pair(key, parent->group->rank);
        }
        if (!form(*child, name, rank, size, *parent->family)) return ncclInternalError;
        *result = communicators.add(child);
        return ncclSuccess;
    });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
    Entered comm(handle, __func__, false);
    *state = ncclResult_t(enter(__func__));
    if (*state == ncclSuccess) *state = comm->state;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    Entered comm(handle, __func__);
    return run(comm, [] { return ncclSuccess; });
}

// Until its graphs die they can be replayed. After an abort their kernels quit at once, and nothing reports it.
static ncclResult_t reclaim(ncclComm_t handle, Entered& comm) {
    if (comm->job.joinable()) comm->job.join();
    if (owner_of_threads_job == comm.comm.get()) owner_of_threads_job = nullptr;
    while (comm->graphs.use_count() > 1) std::this_thread::sleep_for(2ms);
    comm->windows.clear();
    return communicators.remove(handle), ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    Entered comm(handle, __func__);
    check_host_exclusive(comm->group.get(), __func__);
    return reclaim(handle, comm);
}

// It frees the communicator, so no other thread may be inside a call with it.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
    ENTER(ncclResult_t);
    Entered comm(handle, __func__, false);
    comm->family->abort();
    return reclaim(handle, comm);
}

ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
    ENTER(ncclResult_t);
    *memory = nccl_memory.allocate(current_device(__func__), bytes);
    return *memory ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* memory) {
    current_device(__func__);
    return nccl_memory.free(memory), ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void* memory, size_t bytes, ncclWindow_t* window, int flags) {
    Entered comm(handle, __func__);
    // A job that fails can set the abort flag.
    if (int injected = enter(__func__)) return comm->family->abort(), ncclResult_t(injected);
    STAND_IN_REQUIRE(version() >= 22700, "NCCL before 2.27 has no windows");
    STAND_IN_REQUIRE(flags == NCCL_WIN_COLL_SYMMETRIC && comm->blocking, "only symmetric windows are modelled");
    Region region = Region::flat(memory, bytes);
    auto share = nccl_memory.share(region.address);
    check(region, comm->device, __func__);
    if ((region.address - find_allocation(region.address).address) % NCCL_WIN_REQUIRED_ALIGNMENT)
        return ncclInvalidArgument;
    if (!setting("NCCL_WIN_ENABLE", 1)) {
        *window = version() >= 22900 ? nullptr : comm->windows.add({}, share);
        return ncclSuccess;
    }
    Transfer sizes = Transfer::all_gather(comm->bootstrap, "a window of " + std::to_string(bytes) + " bytes", {0});
    if (!comm->family->await([&] { return sizes.step(); })) return ncclInternalError;
    if (!comm->deaf_group) {
        comm->deaf_group = std::make_shared<Group>(comm->group->name + "d", comm->group->rank, comm->group->size);
        if (!comm->family->await([&] { return comm->deaf_group->try_join(); })) return ncclInternalError;
    }
    *window = comm->windows.add(region, share);
    return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t handle, ncclWindow_t window) {
    ENTER(ncclResult_t);
    if (window) Entered(handle, __func__)->windows.remove(window);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclResult_t);
    STAND_IN_REQUIRE(op == ncclSum, "only sums are modelled");
    return collective(__func__, Collective::AllReduce, from, to, count, type, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclResult_t);
    STAND_IN_REQUIRE(op == ncclSum, "only sums are modelled");
    return collective(__func__, Collective::ReduceScatter, from, to, count, type, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER(ncclResult_t);
    return collective(__func__, Collective::AllGather, from, to, count, type, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER(ncclResult_t);
    return add_rooted(false, from, to, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclResult_t);
    STAND_IN_REQUIRE(op == ncclSum, "only sums are modelled");
    return add_rooted(true, from, to, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    ENTER(ncclResult_t);
    return add_message(true, from, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclResult_t);
    return add_message(false, to, count, type, peer, comm, stream);
}

ncclResult_t ncclGroupStart() {
    count("open groups");
    return group_depth++, ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (group_depth == 0) return ncclInvalidUsage;
    count("open groups", -1);
    if (--group_depth > 0) return ncclSuccess;
    std::vector<Message> messages = std::exchange(grouped, {});
    std::vector<Rooted> rooted = std::exchange(grouped_rooted, {});
    STAND_IN_REQUIRE(messages.empty() || rooted.empty(), "messages and collectives in one group are not modelled");
    if (messages.empty()) return rooted.empty() ? ncclSuccess : submit_rooted(rooted);
    Work work{"ncclSend or ncclRecv", {}, {}, nullptr};
    std::vector<Connection> needed;
    for (const Message& message : messages) {
        STAND_IN_REQUIRE(message.comm == messages[0].comm && message.stream == messages[0].stream,
                         "groups over several communicators or streams are not modelled");
        for (const Message& other : messages)
            STAND_IN_REQUIRE(message.sent || &other == &message || !other.region.overlaps(message.region),
                             "a buffer that a group receives into overlaps another");
        (message.sent ? work.reads : work.writes).push_back(message.region);
        std::string peer = std::to_string(message.peer);
        needed.push_back(message.sent ? Connection{"to " + peer, {message.peer}, {}, kSendBytes}
                                      : Connection{"from " + peer, {}, {message.peer}, kReceiveBytes});
    }
    Entered comm(messages[0].comm, __func__);
    auto begin = [messages, group = comm->group] {
        Transfer transfer(group, "ncclSend");
        for (const Message& message : messages) {
            if (message.sent) transfer.send(message.peer, read_bytes(message.region));
            if (!message.sent) transfer.receive(message.peer, message.region.row_bytes);
        }
        return transfer;
    };
    auto finish = [targets = work.writes](const Transfer& transfer) {
        for (size_t index = 0; index < targets.size(); index++) write_bytes(targets[index], transfer.received(index));
    };
    return submit(comm, messages[0].stream, work, needed, begin, finish);
}
