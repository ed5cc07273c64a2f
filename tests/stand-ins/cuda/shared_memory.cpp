#include "shared_memory.h"

#include <link.h>

#include <algorithm>
#include <cstdint>

// The ELF ABI's way to a thread-local address: it takes a module's number and an offset.
extern "C" void* __tls_get_addr(size_t* module_and_offset);

namespace stand_in::cuda {

SharedMemory::SharedMemory(const void* code) {
    auto take_if_holder = [&](const dl_phdr_info& binary) {
        bool holds_code = false;
        size_t bytes = 0;
        for (auto* segment = binary.dlpi_phdr; segment < binary.dlpi_phdr + binary.dlpi_phnum; segment++) {
            uintptr_t offset = uintptr_t(code) - binary.dlpi_addr - segment->p_vaddr;
            if (segment->p_type == PT_LOAD && offset < segment->p_memsz) holds_code = true;
            if (segment->p_type == PT_TLS) bytes = segment->p_memsz;
        }
        if (holds_code) module_ = binary.dlpi_tls_modid, bytes_ = bytes;
        return int(holds_code);
    };
    using Visitor = decltype(take_if_holder);
    dl_iterate_phdr([](dl_phdr_info* binary, size_t, void* visit) { return (*static_cast<Visitor*>(visit))(*binary); },
                    &take_if_holder);
}

char* SharedMemory::start() const {
    size_t place[] = {module_, 0};
    return bytes_ ? static_cast<char*>(__tls_get_addr(place)) : nullptr;
}

void SharedMemory::poison() const { std::fill_n(start(), bytes_, char(0xff)); }

void SharedMemory::restore(const std::vector<char>& saved) const { std::copy(saved.begin(), saved.end(), start()); }

}  // namespace stand_in::cuda
