// The stand-in libhccl.
#include <hccl/hccl.h>

#include <atomic>
#include <optional>

#include "ranks.h"

using namespace stand_in;
using namespace stand_in::ascend;

namespace {

struct Communicator {
    std::shared_ptr<Group> group;
    int device;
    // For the host's handshakes, and the functions and peers that have had theirs.
    std::shared_ptr<Group> sockets;
    std::set<std::pair<std::string, int>> connected;
    int captured_collectives = 0;
};

constexpr auto kConnectTimeout = std::chrono::seconds(120);

// On one device, communicators must be formed one at a time, and collectives be issued so, whatever their communicator.
std::atomic<bool> forming[kDeviceCount], issuing[kDeviceCount];

class Alone {
public:
    Alone(std::atomic<bool>* flags, const char* user) : flag_(flags[current_device(user)]) {
        STAND_IN_REQUIRE(!flag_.exchange(true), "%s: two threads are in HCCL at once on one device", user);
        if (getenv("COC_STAND_IN_HCCL_SLOW")) usleep(2000);
    }
    ~Alone() { flag_ = false; }

private:
    std::atomic<bool>& flag_;
};

std::shared_ptr<Group> group_of(HcclComm comm, const char* user) {
    STAND_IN_REQUIRE(comm, "%s is given no communicator", user);
    auto& communicator = *static_cast<Communicator*>(comm);
    STAND_IN_REQUIRE(communicator.device == current_device(user), "%s is called on another device", user);
    return communicator.group;
}

DType float_type(HcclDataType dtype) {
    STAND_IN_REQUIRE(dtype == HCCL_DATA_TYPE_FP16 || dtype == HCCL_DATA_TYPE_BFP16 || dtype == HCCL_DATA_TYPE_FP32,
                     "the stand-in does not compute in HCCL's dtype %d", dtype);
    return dtype == HCCL_DATA_TYPE_FP32 ? DType::F32 : dtype == HCCL_DATA_TYPE_FP16 ? DType::F16 : DType::BF16;
}

// Only sums need floats.
Region elements_at(void* address, uint64_t count, HcclDataType dtype) {
    size_t size = dtype == HCCL_DATA_TYPE_INT8    ? 1
                  : dtype == HCCL_DATA_TYPE_INT16 ? 2
                  : dtype == HCCL_DATA_TYPE_INT32 ? 4
                  : dtype == HCCL_DATA_TYPE_INT64 ? 8
                                                  : size_of(float_type(dtype));
    STAND_IN_REQUIRE(uintptr_t(address) % size == 0, "HCCL needs addresses that are aligned to their dtype");
    return Region::flat(address, count * size);
}

struct Message {
    int peer;
    Region region;
};

// The first transfer of each function with a peer waits on the host until that peer has come too.
bool connect(const std::string& name, Communicator& communicator, const std::vector<Message>& sends,
             const std::vector<Message>& receives) {
    Transfer handshake(communicator.sockets, name);
    for (auto* messages : {&sends, &receives})
        for (auto& [peer, region] : *messages)
            if (communicator.connected.emplace(name, peer).second) {
                handshake.send(peer, Bytes(1)), handshake.receive(peer, 1);
                count("hccl connections");
            }
    for (auto start = std::chrono::steady_clock::now(); !handshake.step(); usleep(200))
        if (std::chrono::steady_clock::now() - start > kConnectTimeout) return false;
    return true;
}

// Queues a set of transfers. With `sum`, all that is received is added into one buffer.
HcclResult communicate(const char* name, HcclComm comm, aclrtStream stream, HcclDataType type,
                       std::vector<Message> sends, std::vector<Message> receives, bool sum) {
    Alone alone(issuing, name);
    auto group = group_of(comm, name);
    auto& communicator = *static_cast<Communicator*>(comm);
    // Graphs have connections of their own, and a replay pairs only with the peers' replay of the same capture.
    bool captured = is_capturing(stream, name), is_batch = strcmp(name, "HcclBatchSendRecv") == 0;
    std::string function = name + std::string(captured ? " in a graph" : "");
    if (!connect(function, communicator, sends, receives)) return HCCL_E_TIMEOUT;
    std::string signature = function + " of dtype " + std::to_string(int(type));
    if (captured && !is_batch) signature += ", capture " + std::to_string(++communicator.captured_collectives);
    Work work{name, {}, {}, {}, group.get()};
    for (auto& message : sends) work.reads.push_back(message.region);
    for (auto& message : receives) work.writes.push_back(message.region);
    work.step = [=, transfer = std::optional<Transfer>()]() mutable {
        if (!transfer) {
            transfer.emplace(group, signature);
            for (auto& [peer, region] : sends) transfer->send(peer, read_bytes(region, name));
            for (auto& [peer, region] : receives) transfer->receive(peer, region.row_bytes);
        }
        if (!transfer->step()) return false;
        if (sum) {
            DType dtype = float_type(type);
            size_t count = receives[0].region.row_bytes / size_of(dtype);
            Matrix{receives[0].region.address, dtype, 1, count, count}.store(
                sum_received(*transfer, receives.size(), dtype, 1, count), name);
            return true;
        }
        for (size_t index = 0; index < receives.size(); index++)
            memcpy(resolve(receives[index].region, name), transfer->received(index).data(),
                   receives[index].region.row_bytes);
        return true;
    };
    submit(stream, std::move(work));
    return HCCL_SUCCESS;
}

// Sends each rank `count` elements, from its own block if `scatter`; adds what comes, or stacks it.
HcclResult collective(const char* name, void* from, void* to, uint64_t count, HcclDataType type, bool scatter, bool sum,
                      HcclComm comm, aclrtStream stream) {
    if (int injected = enter(name)) return HcclResult(injected);
    while (getenv("COC_STAND_IN_HCCL_ABSENT")) pause();
    if (!from || !to || !stream) return HCCL_E_PTR;
    STAND_IN_REQUIRE(count > 0, "%s of no elements is not documented", name);
    auto group = group_of(comm, name);
    size_t bytes = elements_at(from, count, type).row_bytes;
    std::vector<Message> sends, receives;
    for (int peer = 0; peer < group->size; peer++) {
        sends.push_back({peer, {uintptr_t(from) + (scatter ? peer * bytes : 0), bytes}});
        receives.push_back({peer, {uintptr_t(to) + (sum ? 0 : peer * bytes), bytes}});
    }
    Region input = Region::flat(from, scatter ? group->size * bytes : bytes);
    Region output = elements_at(to, sum ? count : group->size * count, type);
    bool in_place = sends[group->rank].region == receives[group->rank].region;
    STAND_IN_REQUIRE(in_place || !input.overlaps(output), "%s: the buffers overlap", name);
    return communicate(name, comm, stream, type, sends, receives, sum);
}

}  // namespace

HcclResult HcclGetRootInfo(HcclRootInfo* info) {
    if (int injected = enter(__func__)) return HcclResult(injected);
    current_device(__func__);
    // The name goes last, so that a caller who sends too few bytes is found out.
    *info = {};
    snprintf(info->internal + HCCL_ROOT_INFO_BYTES - 64, 64, "hccl-%s", unique_name().c_str());
    return HCCL_SUCCESS;
}

HcclResult HcclCommInitRootInfo(uint32_t ranks, const HcclRootInfo* info, uint32_t rank, HcclComm* comm) {
    if (int injected = enter(__func__)) return HcclResult(injected);
    std::string name = info->internal + HCCL_ROOT_INFO_BYTES - 64;
    if (rank >= ranks || name.empty()) return HCCL_E_PARA;
    Alone alone(forming, __func__);
    auto group = std::make_shared<Group>(name, rank, ranks),
         sockets = std::make_shared<Group>(name + "-host", rank, ranks);
    meet(group, __func__);
    while (!sockets->try_join()) usleep(200);
    *comm = new Communicator{group, current_device(__func__), sockets, {}};
    count("creations");
    count("hccl communicators");
    count("live handles");
    return HCCL_SUCCESS;
}

HcclResult HcclCommDestroy(HcclComm comm) {
    if (int injected = enter(__func__)) return HcclResult(injected);
    group_of(comm, __func__);
    STAND_IN_REQUIRE(static_cast<Communicator*>(comm)->group.use_count() == 1,
                     "HcclCommDestroy with work queued, or in a graph");
    delete static_cast<Communicator*>(comm);
    count("live handles", -1);
    return HCCL_SUCCESS;
}

HcclResult HcclAllReduce(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp op, HcclComm comm,
                         aclrtStream stream) {
    if (op != HCCL_REDUCE_SUM) return HCCL_E_NOT_SUPPORT;
    return collective(__func__, from, to, count, type, false, true, comm, stream);
}

HcclResult HcclReduceScatter(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp op, HcclComm comm,
                             aclrtStream stream) {
    if (op != HCCL_REDUCE_SUM) return HCCL_E_NOT_SUPPORT;
    return collective(__func__, from, to, count, type, true, true, comm, stream);
}

HcclResult HcclAllGather(void* from, void* to, uint64_t count, HcclDataType type, HcclComm comm, aclrtStream stream) {
    return collective(__func__, from, to, count, type, false, false, comm, stream);
}

HcclResult HcclBatchSendRecv(HcclSendRecvItem* items, uint32_t count, HcclComm comm, aclrtStream stream) {
    if (int injected = enter(__func__)) return HcclResult(injected);
    if (!items || !stream) return HCCL_E_PTR;
    if (count == 0) return HCCL_E_PARA;
    auto group = group_of(comm, __func__);
    std::vector<Message> sends, receives;
    std::set<std::pair<int, uint32_t>> seen;
    for (auto* item = items; item != items + count; item++) {
        if (item->remoteRank >= uint32_t(group->size)) return HCCL_E_PARA;
        STAND_IN_REQUIRE(item->count > 0 && int(item->remoteRank) != group->rank,
                         "HcclBatchSendRecv of no elements, or to the rank itself, is not documented");
        STAND_IN_REQUIRE(seen.emplace(item->sendRecvType, item->remoteRank).second,
                         "HcclBatchSendRecv takes one transfer to and one from each peer");
        Region region = elements_at(item->buf, item->count, item->dataType);
        (item->sendRecvType == HCCL_SEND ? sends : receives).push_back({int(item->remoteRank), region});
    }
    // Items may differ in dtype, so only their sizes are compared.
    return communicate(__func__, comm, stream, HCCL_DATA_TYPE_INT8, sends, receives, false);
}
