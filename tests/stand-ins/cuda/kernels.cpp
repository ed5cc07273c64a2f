// Turns a launch of one of the backend's kernels into work for a stream.
//
// This is a library of its own, because its thread-local variables are taken for the kernels' shared memory.
#include "driver.h"
#include "footprints.h"

namespace stand_in::cuda {
namespace {

template <class Arguments>
Work launch(const char* name, void (*kernel)(Arguments), unsigned max_threads, void** parameters, unsigned blocks,
            unsigned threads, const Site& site) {
    static const SharedMemory shared(reinterpret_cast<const void*>(kernel));
    count(name);
    STAND_IN_REQUIRE(threads <= max_threads, "%s is launched with %u threads, above its bound", name, threads);
    Arguments arguments = *static_cast<const Arguments*>(parameters[0]);
    return work_of({name, blocks, threads, shared, [=] { kernel(arguments); }}, footprint(arguments), site);
}

}  // namespace

Kernel find_kernel(const std::string& name) {
    using namespace device;
#define OFFER(kernel, max_threads)                                                          \
    if (name == #kernel)                                                                    \
        return [](void** parameters, unsigned blocks, unsigned threads, const Site& site) { \
            return launch(#kernel, kernel, max_threads, parameters, blocks, threads, site); \
        };
#include "kernel_list.h"
    return nullptr;
}

}  // namespace stand_in::cuda
