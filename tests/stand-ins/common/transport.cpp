#include "transport.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#include "probe.h"

namespace stand_in {

constexpr int kMostRanks = 64;

// One piece of a message, from one rank to another.
struct Group::Slot {
    std::atomic<bool> full;
    size_t message_bytes;
    char signature[240];
    char data[1 << 20];
};

// Rank 0 makes this in an anonymous file, and hands it out over an abstract socket.
struct Group::Shared {
    int size;
    std::atomic<int> present;
    std::atomic<bool> claimed[kMostRanks];
    Slot slots[kMostRanks * kMostRanks];
};

namespace {

sockaddr_un address_of(const std::string& name) {
    sockaddr_un address{AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "coc-stand-in-%u-%s", getuid(), name.c_str());
    return address;
}

int open_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

void close_if_open(int& descriptor) {
    if (descriptor >= 0) close(std::exchange(descriptor, -1));
}

// A message of one byte that carries a file descriptor.
struct Envelope {
    char byte = 0;
    iovec payload{&byte, 1};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    msghdr header{nullptr, 0, &payload, 1, control, sizeof control, 0};

    explicit Envelope(int descriptor) {
        cmsghdr* rights = CMSG_FIRSTHDR(&header);
        rights->cmsg_len = CMSG_LEN(sizeof(int));
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
    }
    int descriptor() const {
        int descriptor;
        memcpy(&descriptor, control + CMSG_LEN(0), sizeof(int));
        return descriptor;
    }
};

}  // namespace

std::string unique_name() {
    std::random_device random;
    return std::to_string(getpid()) + "-" + std::to_string(uint64_t(random()) << 32 | random());
}

Group::Group(const std::string& name, int rank, int size) : name(name), rank(rank), size(size) {
    STAND_IN_REQUIRE(0 <= rank && rank < size && size <= kMostRanks && name.size() <= 80, "rank %d of %d in group %s",
                     rank, size, name.c_str());
    if (rank != 0) return;
    socket_ = open_socket();
    sockaddr_un address = address_of(name);
    STAND_IN_REQUIRE(
        bind(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 && listen(socket_, kMostRanks) == 0,
        "group %s has two ranks 0: %s", name.c_str(), strerror(errno));
    memory_ = memfd_create("coc-stand-in", MFD_CLOEXEC);
    STAND_IN_REQUIRE(ftruncate(memory_, sizeof(Shared)) == 0, "no shared memory: %s", strerror(errno));
    attach();
}

Group::~Group() {
    close_if_open(socket_);
    close_if_open(memory_);
    if (shared_) munmap(shared_, sizeof(Shared));
}

void Group::attach() {
    void* mapping = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, memory_, 0);
    STAND_IN_REQUIRE(mapping != MAP_FAILED, "no shared memory: %s", strerror(errno));
    shared_ = static_cast<Shared*>(mapping);
    if (rank == 0) shared_->size = size;
    STAND_IN_REQUIRE(shared_->size == size, "group %s has %d ranks, and %d", name.c_str(), shared_->size, size);
    STAND_IN_REQUIRE(!shared_->claimed[rank].exchange(true), "group %s has two ranks %d", name.c_str(), rank);
    if (rank != 0) shared_->present++;
}

void Group::host() {
    for (int visitor; (visitor = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0; close(visitor)) {
        Envelope envelope(memory_);
        sendmsg(visitor, &envelope.header, MSG_NOSIGNAL);
    }
    if (shared_->present < size - 1) return;
    // Rank 0 counts itself last, so that the name is free again before any rank goes on.
    close_if_open(socket_);
    shared_->present++;
}

void Group::visit() {
    if (socket_ < 0) {
        socket_ = open_socket();
        sockaddr_un address = address_of(name);
        if (connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return close_if_open(socket_);
    }
    Envelope envelope(-1);
    ssize_t received = recvmsg(socket_, &envelope.header, MSG_CMSG_CLOEXEC);
    if (received < 0 && errno == EAGAIN) return;
    close_if_open(socket_);
    if (received != 1) return;
    memory_ = envelope.descriptor();
    attach();
}

bool Group::try_join() {
    if (joined_) return true;
    if (rank == 0) host();
    if (!shared_) visit();
    joined_ = shared_ && shared_->present == size;
    if (joined_) close_if_open(memory_);
    return joined_;
}

Group::Slot& Group::slot(int from, int to) const {
    STAND_IN_REQUIRE(joined_ && std::min(from, to) >= 0 && std::max(from, to) < size,
                     "a transfer from rank %d to %d in a group of %d that is %s", from, to, size,
                     joined_ ? "complete" : "still forming");
    return shared_->slots[from * size + to];
}

Transfer::Transfer(std::shared_ptr<Group> group, std::string signature)
    : group_(std::move(group)), signature_(signature.substr(0, sizeof(Group::Slot::signature) - 1)) {}

Transfer Transfer::all_gather(std::shared_ptr<Group> group, std::string signature, const Bytes& bytes) {
    Transfer transfer(group, std::move(signature));
    for (int peer = 0; peer < group->size; peer++) {
        transfer.send(peer, bytes);
        transfer.receive(peer, bytes.size());
    }
    return transfer;
}

void Transfer::send(int peer, Bytes bytes) { sends_.push_back({peer, std::move(bytes)}); }

void Transfer::receive(int peer, size_t bytes) { receives_.push_back({peer, Bytes(bytes)}); }

void Transfer::push(Message& message) {
    Group::Slot& slot = group_->slot(group_->rank, message.peer);
    if (slot.full) return;
    message.done = message.begun && message.moved == message.bytes.size();
    if (message.done) return;
    size_t piece = std::min(sizeof slot.data, message.bytes.size() - message.moved);
    slot.message_bytes = message.bytes.size();
    strcpy(slot.signature, signature_.c_str());
    std::copy_n(message.bytes.begin() + message.moved, piece, slot.data);
    message.moved += piece;
    message.begun = slot.full = true;
}

void Transfer::pull(Message& message) {
    Group::Slot& slot = group_->slot(message.peer, group_->rank);
    if (!slot.full) return;
    bool matches = signature_ == slot.signature && slot.message_bytes == message.bytes.size();
    if (!matches && getenv("COC_STAND_IN_CORRUPT_MISMATCHES")) {
        // The vendors' libraries notice nothing: such a call ends with whatever was in their buffers.
        std::fill(message.bytes.begin(), message.bytes.end(), 0x3f);
        message.done = true;
        slot.full = false;
        return;
    }
    STAND_IN_REQUIRE(matches, "mismatched calls: rank %d expects %zu bytes of \"%s\", but rank %d sends %zu of \"%s\"",
                     group_->rank, message.bytes.size(), signature_.c_str(), message.peer, slot.message_bytes,
                     slot.signature);
    size_t piece = std::min(sizeof slot.data, message.bytes.size() - message.moved);
    std::copy_n(slot.data, piece, message.bytes.begin() + message.moved);
    message.moved += piece;
    message.done = message.moved == message.bytes.size();
    slot.full = false;
}

bool Transfer::step() {
    if (aborted()) return true;
    // Messages to or from one peer go in order.
    auto advance = [this](std::vector<Message>& messages, void (Transfer::*move)(Message&)) {
        uint64_t waiting = 0;
        for (Message& message : messages) {
            uint64_t peer = uint64_t{1} << (message.peer & (kMostRanks - 1));
            if (!message.done && !(waiting & peer)) (this->*move)(message);
            if (!message.done) waiting |= peer;
        }
        return waiting == 0;
    };
    advance(sends_, &Transfer::push);
    bool all_received = advance(receives_, &Transfer::pull);
    return advance(sends_, &Transfer::push) && all_received;
}

}  // namespace stand_in
