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
    std::shared_ptr<Backing> backing;
    std::vector<bool> poisoned;
};

std::mutex mutex;
auto& blocks = *new std::map<uintptr_t, Block>;
size_t used[kDeviceCount];
thread_local size_t largest_allocation = kDeviceBytes;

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

void* add(Allocation allocation, std::shared_ptr<Backing> backing) {
    bool filled = allocation.pinned || allocation.imported();
    blocks[allocation.address] = {allocation, backing, std::vector<bool>(allocation.bytes / kPage + 1, filled)};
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

Backing::Backing(size_t bytes)
    : mapped_bytes((bytes + 15) / sizeof(uint64_t) * sizeof(uint64_t)),
      data(map(mapped_bytes, PROT_READ | PROT_WRITE)) {}

Backing::~Backing() { munmap(data, mapped_bytes); }

void Backing::map_file(int descriptor) {
    void* pointer = mmap(data, mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0);
    STAND_IN_REQUIRE(pointer == data, "the host cannot share %zu bytes", mapped_bytes);
}

std::atomic<uint64_t>& Backing::changes() const {
    return reinterpret_cast<std::atomic<uint64_t>*>(data + mapped_bytes)[-1];
}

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
    if (bytes > std::min(kDeviceBytes - used[device], largest_allocation)) return nullptr;
    used[device] += bytes;
    count("device bytes", bytes);
    return add({fresh_address(bytes), bytes, device, false}, std::make_shared<Backing>(bytes));
}

void* allocate_pinned(size_t bytes) {
    auto backing = std::make_shared<Backing>(bytes);
    memset(backing->data, 0xff, bytes);
    std::lock_guard lock(mutex);
    return add({uintptr_t(backing->data), bytes, -1, true}, backing);
}

void* import(int device, int importer, size_t bytes, int descriptor) {
    auto backing = std::make_shared<Backing>(bytes);
    backing->map_file(descriptor);
    std::lock_guard lock(mutex);
    return add({fresh_address(bytes), bytes, device, false, importer}, backing);
}

void release(void* pointer) {
    std::lock_guard lock(mutex);
    auto found = blocks.find(uintptr_t(pointer));
    STAND_IN_REQUIRE(found != blocks.end(), "freeing %p, which is not a live allocation", pointer);
    const Allocation& allocation = found->second.allocation;
    if (!allocation.pinned && !allocation.imported()) {
        used[allocation.device] -= allocation.bytes;
        count("device bytes", -int64_t(allocation.bytes));
    }
    found->second.backing->released = true;
    blocks.erase(found);
    count("live allocations", -1);
}

Allocation find_allocation(uintptr_t address) {
    std::lock_guard lock(mutex);
    Block* block = find(address);
    return block ? block->allocation : Allocation{};
}

std::shared_ptr<Backing> backing_of(const Region& region, const char* user) {
    std::lock_guard lock(mutex);
    return holder(region, user).backing;
}

void check(const Region& region, int device, const char* user) {
    if (region.empty()) return;
    std::lock_guard lock(mutex);
    const Allocation& allocation = holder(region, user).allocation;
    STAND_IN_REQUIRE(allocation.pinned || allocation.device == device, "%s on device %d uses memory of device %d", user,
                     device, allocation.device);
    STAND_IN_REQUIRE(!allocation.imported(), "%s uses memory of another process", user);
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
            memset(block.backing->data + page * kPage, 0xff, std::min(kPage, block.allocation.bytes - page * kPage));
        }
    }
    return block.backing->data + offset;
}

}  // namespace stand_in

void coc_stand_in_limit_allocations(size_t bytes) { stand_in::largest_allocation = bytes; }
