// Checked device memory. Its addresses fault if host code dereferences them, and are never reused.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace stand_in {

constexpr int kDeviceCount = 16;
constexpr size_t kDeviceBytes = size_t{32} << 30;

// Rows of bytes at equal distances.
struct Region {
    uintptr_t address = 0;
    size_t row_bytes = 0;
    size_t rows = 1;
    size_t pitch_bytes = 0;

    static Region flat(const void* pointer, size_t bytes) { return {uintptr_t(pointer), bytes}; }
    bool empty() const { return rows == 0 || row_bytes == 0; }
    size_t span() const { return empty() ? 0 : (rows - 1) * pitch_bytes + row_bytes; }
    bool overlaps(const Region& other) const;
    bool operator==(const Region& other) const;
};

struct Allocation {
    uintptr_t address = 0;  // 0 if there is none
    size_t bytes = 0;
    int device = -1;
    bool pinned = false;
    int importer = -1;  // for another process's memory, the device that has mapped it

    bool imported() const { return importer >= 0; }
};

// The host's pages behind an allocation. They outlive it while running work holds them.
class Backing {
public:
    explicit Backing(size_t bytes);
    Backing(const Backing&) = delete;
    ~Backing();

    // Puts a file of `mapped_bytes` in the place of the pages.
    void map_file(int descriptor);
    // Work that others spin on adds to this when it changes the memory. It lies in the pages, after the data.
    std::atomic<uint64_t>& changes() const;

    const size_t mapped_bytes;
    char* const data;
    std::atomic<bool> released{false};
};

// Returns 512-aligned memory that reads as NaN in every dtype, or null if the device is full.
void* allocate(int device, size_t bytes);
// Returns host memory that queued work of any device may use too.
void* allocate_pinned(size_t bytes);
// Gives `device`'s memory in another process an address in this one.
void* import(int device, int importer, size_t bytes, int descriptor);
// Frees or unmaps any kind. Anything but the start of a live allocation is a violation.
void release(void* pointer);

// The live allocation that holds an address.
Allocation find_allocation(uintptr_t address);
// Being out of bounds or freed is a violation.
std::shared_ptr<Backing> backing_of(const Region& region, const char* user);

// A violation, blamed on `user`, unless the region is empty or within one live allocation that `device` can use.
void check(const Region& region, int device, const char* user);

// Where the host finds the region's first byte. Being out of bounds or freed is a violation.
char* resolve(const Region& region, const char* user);

}  // namespace stand_in
