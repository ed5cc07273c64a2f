#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "probe.h"

namespace stand_in {
namespace {

// Taken a piece at a time: qemu keeps a record for every page of a mapping, used or not.
constexpr size_t kAddressSpace = size_t{1} << 30;
constexpr size_t kAlignment = 512;
// Memory is poisoned a page at a time on first use, so that large, sparsely used buffers cost nothing.
constexpr size_t kPage = 16 << 10;

struct Block {
    Allocation allocation;
    char* backing;
    std::vector<bool> poisoned;
};

std::mutex mutex;
auto& blocks = *new std::map<uintptr_t, Block>;
size_t used[kDeviceCount];

char* map(size_t bytes, int protection) {
    void* pointer = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    STAND_IN_REQUIRE(pointer != MAP_FAILED, "the host cannot map %zu bytes", bytes);
    return static_cast<char*>(pointer);
}

uintptr_t fresh_address(size_t bytes) {
    static uintptr_t next = 0, end = 0;
    size_t with_gap = (bytes / kAlignment + 2) * kAlignment;
    if (end - next < with_gap) {
        size_t piece = std::max(kAddressSpace, with_gap);
        next = uintptr_t(map(piece, PROT_NONE));
        end = next + piece;
    }
    return (next += with_gap) - with_gap;
}

void* add(Allocation allocation, char* backing) {
    blocks[allocation.address] = {allocation, backing,
                                  std::vector<bool>(allocation.bytes / kPage + 1, allocation.pinned)};
    count("allocations");
    count("live allocations");
    return reinterpret_cast<void*>(allocation.address);
}

Block* find(uintptr_t address) {
    auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return nullptr;
    Block& block = std::prev(after)->second;
    return address - block.allocation.address < block.allocation.bytes ? &block : nullptr;
}

Block& holder(const Region& region, const char* user) {
    Block* block = find(region.address);
    STAND_IN_REQUIRE(block, "%s uses %#lx, which is freed or not device memory", user, region.address);
    size_t offset = region.address - block->allocation.address;
    STAND_IN_REQUIRE(region.span() <= block->allocation.bytes - offset,
                     "%s uses %zu bytes at offset %zu of an allocation of %zu", user, region.span(), offset,
                     block->allocation.bytes);
    return *block;
}

}  // namespace

bool Region::overlaps(const Region& other) const {
    if (empty() || other.empty()) return false;
    if (address + span() <= other.address || other.address + other.span() <= address) return false;
    if (rows > other.rows) return other.overlaps(*this);
    if (other.rows == 1 || other.pitch_bytes == 0) return true;
    for (size_t row = 0; row < rows; row++) {
        uintptr_t start = address + row * pitch_bytes, first_end = other.address + other.row_bytes;
        size_t theirs = start < first_end ? 0 : (start - first_end) / other.pitch_bytes + 1;
        if (theirs < other.rows && other.address + theirs * other.pitch_bytes < start + row_bytes) return true;
    }
    return false;
}

bool Region::operator==(const Region& other) const {
    return address == other.address && row_bytes == other.row_bytes && rows == other.rows &&
           pitch_bytes == other.pitch_bytes;
}

void* allocate(int device, size_t bytes) {
    STAND_IN_REQUIRE(device >= 0 && device < kDeviceCount && bytes > 0, "allocating %zu bytes on device %d", bytes,
                     device);
    std::lock_guard lock(mutex);
    if (bytes > kDeviceBytes - used[device]) return nullptr;
    used[device] += bytes;
    return add({fresh_address(bytes), bytes, device, false}, map(bytes, PROT_READ | PROT_WRITE));
}

void* allocate_pinned(size_t bytes) {
    char* backing = map(bytes, PROT_READ | PROT_WRITE);
    memset(backing, 0xff, bytes);
    std::lock_guard lock(mutex);
    return add({uintptr_t(backing), bytes, -1, true}, backing);
}

void release(void* pointer) {
    std::lock_guard lock(mutex);
    auto found = blocks.find(uintptr_t(pointer));
    STAND_IN_REQUIRE(found != blocks.end(), "freeing %p, which is not a live allocation", pointer);
    const Allocation& allocation = found->second.allocation;
    if (!allocation.pinned) used[allocation.device] -= allocation.bytes;
    munmap(found->second.backing, allocation.bytes);
    blocks.erase(found);
    count("live allocations", -1);
}

Allocation find_allocation(uintptr_t address) {
    std::lock_guard lock(mutex);
    Block* block = find(address);
    return block ? block->allocation : Allocation{};
}

void check(const Region& region, int device, const char* user) {
    if (region.empty()) return;
    std::lock_guard lock(mutex);
    const Allocation& allocation = holder(region, user).allocation;
    STAND_IN_REQUIRE(allocation.pinned || allocation.device == device, "%s on device %d uses memory of device %d", user,
                     device, allocation.device);
}

char* resolve(const Region& region, const char* user) {
    if (region.empty()) return nullptr;
    std::lock_guard lock(mutex);
    Block& block = holder(region, user);
    size_t offset = region.address - block.allocation.address;
    for (size_t row = 0; row < region.rows; row++) {
        size_t start = offset + row * region.pitch_bytes;
        for (size_t page = start / kPage; page <= (start + region.row_bytes - 1) / kPage; page++) {
            if (block.poisoned[page]) continue;
            block.poisoned[page] = true;
            memset(block.backing + page * kPage, 0xff, std::min(kPage, block.allocation.bytes - page * kPage));
        }
    }
    return block.backing + offset;
}

}  // namespace stand_in
