// Turns a launch of one of the backend's kernels into work for a stream.
//
// This is a library of its own, because its thread-local variables are taken for the kernels' shared memory.
#include "driver.h"
#include "footprints.h"

namespace stand_in::cuda {
namespace {

template <class Arguments>
Work work_of(const char* name, void (*kernel)(Arguments), unsigned max_threads, void** parameters, unsigned blocks,
             unsigned threads) {
    static const SharedMemory shared(reinterpret_cast<const void*>(kernel));
    count(name);
    STAND_IN_REQUIRE(threads <= max_threads, "%s is launched with %u threads, above its bound", name, threads);
    Arguments arguments = *static_cast<const Arguments*>(parameters[0]);
    device::Footprint operands = footprint(arguments);
    // Threads run in any order, so only an operand that is updated in place may be both read and written.
    for (const Region& output : operands.writes)
        for (const Region& input : operands.reads)
            STAND_IN_REQUIRE(input == output || !input.overlaps(output), "an output of %s overlaps an input", name);
    auto step = [=] {
        Windows resolved;
        for (const Region& region : operands.reads) resolved.readable.push_back({region, resolve(region, name)});
        for (const Region& region : operands.writes) resolved.writable.push_back({region, resolve(region, name)});
        windows = &resolved;
        run({name, blocks, threads, shared, [&] { kernel(arguments); }});
        windows = nullptr;
        return true;
    };
    return {name, operands.reads, operands.writes, step};
}

}  // namespace

Kernel find_kernel(const std::string& name) {
    using namespace device;
#define OFFER(kernel, max_threads)                                                     \
    if (name == #kernel)                                                               \
        return [](void** parameters, unsigned blocks, unsigned threads) {              \
            return work_of(#kernel, kernel, max_threads, parameters, blocks, threads); \
        };
#include "kernel_list.h"
    return nullptr;
}

}  // namespace stand_in::cuda
