#include "relaxed.h"

namespace stand_in::cuda {
namespace {

constexpr int kSlotBits = 11;
constexpr size_t kPairBytes = 16;

}  // namespace

RelaxedMemory::RelaxedMemory(const char* kernel, const std::vector<Region>& regions, const Site& site, Random& random)
    : kernel_(kernel), site_(site), random_(random), held_one_in_(random.pick({1, 2, 2, 16})) {
    for (const Region& region : regions) targets_.push_back({region});
}

void RelaxedMemory::store(uintptr_t address, uint64_t first, uint64_t second) {
    const Target& target = target_of_pair(address);
    if (target.link.lossy) return;
    auto* words = reinterpret_cast<uint64_t*>(target.host + (address - target.region.address));
    send(words, first ^ target.link.flipped, &target);
    send(words + 1, second ^ target.link.flipped, &target);
}

void RelaxedMemory::store_to_host(uint32_t* word, uint32_t value) {
    // Nothing can tell the order of the stores of a kernel that only signals, and holding them would slow every call.
    targets_.empty() ? __atomic_store_n(word, value, __ATOMIC_RELEASE) : send(word, value, nullptr);
}

void RelaxedMemory::send(void* word, uint64_t value, const Target* target) {
    slots_.resize(1 << kSlotBits);
    Store store{word, value, target, running.block, running.thread / kWarpSize, running.barriers, false};
    Store& slot = slot_of(word);
    if (random_.one_in(held_one_in_)) {
        deliver(slot);
        slot = store, in_flight_++;
        return;
    }
    if (slot.word == word && precedes_running_thread(slot)) deliver(slot);
    write(store);
}

std::pair<uint64_t, uint64_t> RelaxedMemory::load(uintptr_t address) {
    Target& target = target_of_pair(address);
    target.loaded = true;
    auto* words = reinterpret_cast<uint64_t*>(target.host + (address - target.region.address));
    for (int half = 0; half < 2 && in_flight(); half++) {
        Store& slot = slot_of(words + half);
        if (slot.word == words + half && precedes_running_thread(slot)) deliver(slot);
    }
    return {__atomic_load_n(words, __ATOMIC_ACQUIRE), __atomic_load_n(words + 1, __ATOMIC_ACQUIRE)};
}

void RelaxedMemory::fence(Scope scope) {
    if (!in_flight()) return;
    for (Store& store : slots_) {
        if (!store.word || !precedes_running_thread(store)) continue;
        store.fenced = true;
        if (scope == Scope::System || (store.target && store.target->on_device)) deliver(store);
    }
}

uint32_t* RelaxedMemory::word_at(uintptr_t address, const std::vector<Window>& otherwise) {
    Target* target = find(address, sizeof(uint32_t));
    STAND_IN_REQUIRE(!target || !target->foreign, "%s reaches a peer's memory by other than a relaxed load or store",
                     kernel_);
    char* host = target ? target->host + (address - target->region.address) : locate<uint32_t>(otherwise, address);
    if (in_flight() && precedes_running_thread(slot_of(host))) deliver(slot_of(host));
    return reinterpret_cast<uint32_t*>(host);
}

void RelaxedMemory::deliver_one_in(unsigned cases) {
    for (Store& store : slots_)
        if (store.word && random_.one_in(cases)) deliver(store);
}

RelaxedMemory::Target* RelaxedMemory::find(uintptr_t address, size_t bytes) {
    STAND_IN_REQUIRE(address % bytes == 0, "%s makes a misaligned access of %zu bytes", kernel_, bytes);
    for (Target& target : targets_) {
        if (!holds(target.region, address, bytes)) continue;
        if (!target.backing) open(target);
        require_live(target);
        return &target;
    }
    return nullptr;
}

RelaxedMemory::Target& RelaxedMemory::target_of_pair(uintptr_t address) {
    Target* target = find(address, kPairBytes);
    STAND_IN_REQUIRE(target, "%s makes a relaxed access at %#lx, outside its relaxed operands", kernel_, address);
    return *target;
}

void RelaxedMemory::open(Target& target) {
    target.backing = backing_of(target.region, kernel_);
    target.host = resolve(target.region, kernel_);
    Allocation allocation = find_allocation(target.region.address);
    target.on_device = allocation.device == site_.device;
    target.foreign = allocation.imported() || !(target.on_device || allocation.pinned);
    if (!target.foreign) return;
    STAND_IN_REQUIRE(allocation.imported() ? allocation.importer == site_.device : site_.peers >> allocation.device & 1,
                     "%s on device %d uses memory of device %d without peer access", kernel_, site_.device,
                     allocation.device);
    target.link = link_between(site_.device, allocation.device);
}

void RelaxedMemory::require_live(const Target& target) const {
    STAND_IN_REQUIRE(!target.backing->released, "%s uses %#lx, which was freed or closed while it ran", kernel_,
                     target.region.address);
}

RelaxedMemory::Store& RelaxedMemory::slot_of(const void* word) {
    return slots_[uintptr_t(word) / sizeof(uint64_t) * 0x9e3779b97f4a7c15 >> (64 - kSlotBits)];
}

bool RelaxedMemory::precedes_running_thread(const Store& store) const {
    return store.fenced || (store.block == running.block &&
                            (store.barriers != running.barriers || store.warp == running.thread / kWarpSize));
}

void RelaxedMemory::write(const Store& store) {
    if (!store.target) return __atomic_store_n(static_cast<uint32_t*>(store.word), store.value, __ATOMIC_RELEASE);
    require_live(*store.target);
    if (__atomic_exchange_n(static_cast<uint64_t*>(store.word), store.value, __ATOMIC_RELEASE) != store.value)
        store.target->backing->changes()++;
}

void RelaxedMemory::deliver(Store& store) {
    if (!store.word) return;
    write(store);
    store.word = nullptr;
    in_flight_--;
}

uint64_t RelaxedMemory::changes(bool only_loaded) const {
    uint64_t sum = 0;
    for (const Target& target : targets_)
        if (target.backing && (target.loaded || !only_loaded)) sum += target.backing->changes();
    return sum;
}

}  // namespace stand_in::cuda
