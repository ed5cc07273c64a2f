// What the stand-ins for HCCL and lcoc both do between ranks.
#pragma once

#include <unistd.h>

#include <cstring>
#include <set>

#include "common/transport.h"
#include "runtime.h"

namespace stand_in::ascend {

struct Member {
    int process, device;
};

// Blocks until all ranks have come, however long that takes.
inline std::vector<Member> meet(const std::shared_ptr<Group>& group, const char* user) {
    while (!group->try_join()) usleep(1000);
    Member own{getpid(), physical_device(current_device(user))};
    auto* start = reinterpret_cast<const char*>(&own);
    Transfer transfer = Transfer::all_gather(group, user, Bytes(start, start + sizeof own));
    while (!transfer.step()) usleep(1000);
    std::vector<Member> members(group->size);
    std::set<int> devices;
    for (int rank = 0; rank < group->size; rank++) {
        memcpy(&members[rank], transfer.received(rank).data(), sizeof own);
        STAND_IN_REQUIRE(devices.insert(members[rank].device).second, "%s: two ranks share device %d", user,
                         members[rank].device);
    }
    return members;
}

inline Bytes read_bytes(const Region& region, const char* user) {
    const char* host = resolve(region, user);
    return Bytes(host, host + region.row_bytes);
}

inline Values decode_all(DType dtype, const Bytes& bytes, size_t rows, size_t cols) {
    Values values(rows, cols);
    for (size_t index = 0; index < rows * cols; index++)
        values.data[index] = decode(dtype, &bytes[index * size_of(dtype)]);
    return values;
}

// Adds the messages of a transfer as the vendor may: last rank first, and rounding after each step.
inline Values sum_received(const Transfer& transfer, size_t messages, DType dtype, size_t rows, size_t cols) {
    Values sum = decode_all(dtype, transfer.received(messages - 1), rows, cols);
    for (size_t message = messages - 1; message-- > 0;) {
        Values term = decode_all(dtype, transfer.received(message), rows, cols);
        for (size_t index = 0; index < sum.data.size(); index++)
            sum.data[index] = round_to(dtype, sum.data[index] + term.data[index]);
    }
    return sum;
}

}  // namespace stand_in::ascend
