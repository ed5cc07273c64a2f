// NCCL, with communicators that do not block: a call's work reaches its stream only after the caller has polled.
// Sums are rounded after every addition, in an order that depends on the element's position, as a ring's are.
// A dead peer is never reported; only ncclCommAbort ends work that waits for it.
#include <nccl.h>

#include <cstring>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "common/arithmetic.h"
#include "common/transport.h"
#include "driver.h"

using namespace stand_in;
using namespace stand_in::cuda;

struct ncclComm {
    std::shared_ptr<Group> group;
    int device;
    // The call in progress. Polling runs it until it gives a result.
    std::function<ncclResult_t()> pending;
    int splits = 0;
    // Each graph that uses the communicator holds a share.
    std::shared_ptr<int> graphs = std::make_shared<int>();
    // Held inside each call, to catch a second thread.
    std::mutex entered;
};

namespace {

Handles<ncclComm_t, ncclComm> communicators("communicator");

// A communicator, for the length of one call.
struct Entered {
    std::shared_ptr<ncclComm> comm;
    std::unique_lock<std::mutex> lock;

    Entered(ncclComm_t handle, const char* user, bool must_be_idle = true)
        : comm(communicators[handle]), lock(comm->entered, std::try_to_lock) {
        STAND_IN_REQUIRE(lock, "%s was called while another thread is using the communicator", user);
        STAND_IN_REQUIRE(!must_be_idle || !comm->pending, "%s was called while a call is in progress", user);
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

thread_local int group_depth = 0;
thread_local std::vector<Message> grouped;

DType dtype_of(ncclDataType_t type) {
    STAND_IN_REQUIRE(type == ncclFloat16 || type == ncclBfloat16 || type == ncclFloat32, "type %d is not modelled",
                     type);
    return type == ncclFloat16 ? DType::F16 : type == ncclBfloat16 ? DType::BF16 : DType::F32;
}

Bytes read_bytes(const Region& region) {
    const char* host = resolve(region, "NCCL");
    return Bytes(host, host + region.row_bytes);
}

void write_bytes(const Region& region, const Bytes& bytes) {
    std::copy(bytes.begin(), bytes.end(), resolve(region, "NCCL"));
}

bool is_non_blocking_default(const ncclConfig_t* config) {
    ncclConfig_t expected = NCCL_CONFIG_INITIALIZER;
    expected.blocking = 0;
    return config && memcmp(config, &expected, sizeof expected) == 0;
}

// Work that begins a transfer when its turn comes, and hands it to `finish` unless it was aborted.
ncclResult_t submit(Entered& comm, cudaStream_t stream, Work work, std::function<Transfer()> begin,
                    std::function<void(const Transfer&)> finish) {
    STAND_IN_REQUIRE(comm->device == current_device(work.name), "%s: a communicator of another device", work.name);
    work.exclusive = comm->group.get();
    work.step = [=, transfer = std::optional<Transfer>()]() mutable {
        if (!transfer) transfer = begin();
        if (!transfer->step()) return false;
        if (!transfer->aborted()) finish(*transfer);
        return true;
    };
    // NCCL launches from a new thread, which has a per-thread stream of its own.
    StreamRef queue = stream == CU_STREAM_PER_THREAD ? create_stream(comm->device) : stream_of(stream, work.name);
    retain_in_graph(queue, comm.comm->graphs);
    comm->pending = [work, queue, polls = 0]() mutable {
        if (++polls < 2) return ncclInProgress;
        return enqueue(queue, work) == Status::Ok ? ncclSuccess : ncclUnhandledCudaError;
    };
    return ncclInProgress;
}

enum class Collective { AllReduce, ReduceScatter, AllGather };

ncclResult_t collective(const char* name, Collective kind, const void* from, void* to, size_t count,
                        ncclDataType_t type, ncclComm_t handle, cudaStream_t stream) {
    STAND_IN_REQUIRE(group_depth == 0, "collectives in a group are not modelled");
    Entered comm(handle, name);
    auto group = comm->group;
    DType dtype = dtype_of(type);
    size_t block = count * size_of(dtype), size = group->size, own = group->rank * block;
    Region input = Region::flat(from, kind == Collective::ReduceScatter ? size * block : block);
    Region output = Region::flat(to, kind == Collective::AllGather ? size * block : block);
    bool in_place = input.address + (kind == Collective::ReduceScatter ? own : 0) ==
                    output.address + (kind == Collective::AllGather ? own : 0);
    STAND_IN_REQUIRE(in_place || !input.overlaps(output), "the buffers of %s overlap, but not in place", name);
    std::string signature = std::string(name) + " of type " + std::to_string(type);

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
        char* host = resolve(output, name);
        for (size_t offset = 0; offset < block; offset += size_of(dtype)) {
            size_t owner = kind == Collective::ReduceScatter ? group->rank : offset * size / block;
            auto term = [&](size_t hop) { return decode(dtype, &transfer.received((owner + hop) % size)[offset]); };
            float sum = term(1);
            for (size_t hop = 2; hop <= size; hop++) sum = round_to(dtype, sum + term(hop));
            encode(dtype, sum, host + offset);
        }
    };
    return submit(comm, stream, {name, {input}, {output}, nullptr}, begin, finish);
}

ncclResult_t add_message(bool sent, const void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                         cudaStream_t stream) {
    if (peer < 0 || peer >= Entered(comm, "ncclSend or ncclRecv")->group->size) return ncclInvalidArgument;
    ncclGroupStart();
    grouped.push_back({sent, peer, Region::flat(buffer, count * size_of(dtype_of(type))), comm, stream});
    return ncclGroupEnd();
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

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
    STAND_IN_REQUIRE(is_non_blocking_default(config), "the configuration is not nccl.h's default with blocking = 0");
    STAND_IN_REQUIRE(in_primary_context(__func__), "NCCL works in the primary context, but another is current");
    count("creations");
    auto comm = std::make_shared<ncclComm>();
    comm->group = std::make_shared<Group>(id.internal, rank, size);
    comm->device = current_device(__func__);
    Bytes device{char(comm->device)};
    comm->pending = [group = comm->group, devices = Transfer::all_gather(comm->group, "init", device)]() mutable {
        if (!group->try_join() || !devices.step()) return ncclInProgress;
        std::set<Bytes> distinct;
        for (int peer = 0; peer < group->size; peer++) distinct.insert(devices.received(peer));
        return int(distinct.size()) == group->size || getenv("NCCL_HOSTID") ? ncclSuccess : ncclInvalidUsage;
    };
    *handle = communicators.add(comm);
    return ncclInProgress;
}

// The child is written only when the parent is no longer in progress.
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* result, ncclConfig_t* config) {
    ENTER(ncclResult_t);
    STAND_IN_REQUIRE(is_non_blocking_default(config), "the configuration is not nccl.h's default with blocking = 0");
    Entered parent(handle, __func__);
    count("creations");
    auto child = std::make_shared<ncclComm>();
    child->device = parent->device;
    auto group = parent->group;
    std::string name = group->name + "." + std::to_string(++parent->splits) + "." + std::to_string(color);
    check_host_exclusive(group.get(), __func__);
    *result = nullptr;
    parent->pending = [=, choices = Transfer::all_gather(group, "split", {char(color), char(key)})]() mutable {
        if (!choices.step()) return ncclInProgress;
        int rank = 0, size = 0;
        for (int peer = 0; peer < group->size && !child->group; peer++) {
            const Bytes& choice = choices.received(peer);
            size += choice[0] == color;
            rank += choice[0] == color && std::pair<int, int>(choice[1], peer) < std::pair(key, group->rank);
        }
        if (!child->group) child->group = std::make_shared<Group>(name, rank, size);
        if (!child->group->try_join()) return ncclInProgress;
        child->pending = [] { return ncclSuccess; };
        *result = communicators.add(child);
        return ncclSuccess;
    };
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
    Entered comm(handle, __func__, false);
    *state = ncclResult_t(enter(__func__));
    if (*state == ncclSuccess && comm->pending) *state = comm->pending();
    if (*state == ncclSuccess) comm->pending = nullptr;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    Entered(handle, __func__)->pending = [] { return ncclSuccess; };
    return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    check_host_exclusive(Entered(handle, __func__)->group.get(), __func__);
    return communicators.remove(handle), ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
    ENTER(ncclResult_t);
    Entered comm(handle, __func__, false);
    comm->group->abort();
    // Until its graphs die they can be replayed: their kernels quit at once, and nothing reports it.
    while (comm->graphs.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    return communicators.remove(handle), ncclSuccess;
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
    if (messages.empty()) return ncclSuccess;
    Work work{"ncclSend or ncclRecv", {}, {}, nullptr};
    for (const Message& message : messages) {
        STAND_IN_REQUIRE(message.comm == messages[0].comm && message.stream == messages[0].stream,
                         "groups over several communicators or streams are not modelled");
        for (const Message& other : messages)
            STAND_IN_REQUIRE(message.sent || &other == &message || !other.region.overlaps(message.region),
                             "a buffer that a group receives into overlaps another");
        (message.sent ? work.reads : work.writes).push_back(message.region);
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
    return submit(comm, messages[0].stream, work, begin, finish);
}
