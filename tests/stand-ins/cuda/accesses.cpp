#include "accesses.h"

using namespace stand_in;
using namespace stand_in::cuda;

__thread const Windows* stand_in::cuda::windows;

// Shared memory and local arrays are reached by plain pointers, so the compiler checks those accesses. These
// functions take the place of its sanitizer's library, whose every report starts with this.
struct SourceLocation {
    const char* file;
    unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* report, void*) {
    violation("%s makes a misaligned access on line %u", running.grid->name,
              static_cast<SourceLocation*>(report)->line);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* report, void*) {
    violation("%s indexes outside an array on line %u", running.grid->name, static_cast<SourceLocation*>(report)->line);
}
