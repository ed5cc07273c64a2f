// Moves bytes between ranks, which may be threads or processes of one host.
//
// Nothing here blocks, and nothing has a name in the file system. A send ends only when it has been received,
// and a dead peer is simply never heard from, as with the vendors' libraries at their least helpful.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

namespace stand_in {

using Bytes = std::vector<char>;

// A name that no other call on this host returns.
std::string unique_name();

class Group {
public:
    // `name` has at most 80 bytes, and can be used again once all ranks have joined.
    Group(const std::string& name, int rank, int size);
    Group(const Group&) = delete;
    ~Group();

    // Call it until it returns true. Sizes that differ and a rank claimed twice are violations.
    bool try_join();
    // Ends this rank's transfers, present and future, at once. Its peers are not told.
    void abort() { aborted_ = true; }
    bool aborted() const { return aborted_; }

    const std::string name;
    const int rank, size;

private:
    friend class Transfer;
    struct Slot;
    struct Shared;
    void host();
    void visit();
    void attach();
    Slot& slot(int from, int to) const;

    int socket_ = -1, memory_ = -1;
    Shared* shared_ = nullptr;
    bool joined_ = false;
    std::atomic<bool> aborted_{false};
};

// Sends and receives that proceed together. Give the work that steps it the group as its `exclusive`.
class Transfer {
public:
    // Receiving a message of another signature or size is a violation: the ranks are in different calls.
    // With COC_STAND_IN_CORRUPT_MISMATCHES set it gives wrong bytes instead, as the vendors' libraries can.
    Transfer(std::shared_ptr<Group> group, std::string signature);
    // Every rank's `bytes` to every rank, this one included; message r is from rank r.
    static Transfer all_gather(std::shared_ptr<Group> group, std::string signature, const Bytes& bytes);

    void send(int peer, Bytes bytes);
    void receive(int peer, size_t bytes);

    // Returns true when all is done, or the group was aborted.
    bool step();
    bool aborted() const { return group_->aborted(); }
    // In the order of the calls of `receive`.
    const Bytes& received(size_t index) const { return receives_[index].bytes; }

private:
    struct Message {
        int peer;
        Bytes bytes;
        size_t moved = 0;
        bool begun = false, done = false;
    };
    void push(Message& message);
    void pull(Message& message);

    std::shared_ptr<Group> group_;
    std::string signature_;
    std::vector<Message> sends_, receives_;
};

}  // namespace stand_in
