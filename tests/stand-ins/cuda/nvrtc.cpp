// NVRTC. It "compiles" only the two modules that the driver's stand-in was built from.
#include <nvrtc.h>

#include <cstring>

#include "driver.h"

using namespace stand_in;
using namespace stand_in::cuda;

#define EMBED(name)                                                                                      \
    asm(".section .rodata\n" #name "_source: .incbin \"" SOURCES "/" #name ".cu\"\n.byte 0\n.previous"); \
    extern "C" __attribute__((visibility("hidden"))) const char name##_source[]
EMBED(floats);
EMBED(quantised);

struct _nvrtcProgram {
    std::string source, log, cubin;
};

namespace {

Handles<nvrtcProgram, _nvrtcProgram> programs("program");

nvrtcResult give_size(const std::string& text, size_t* size) { return *size = text.size() + 1, NVRTC_SUCCESS; }
nvrtcResult give(const std::string& text, char* to) { return strcpy(to, text.c_str()), NVRTC_SUCCESS; }

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
    *major = CUDA_VERSION / 1000, *minor = CUDA_VERSION % 1000 / 10;
    return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
    return result == NVRTC_ERROR_COMPILATION ? "NVRTC_ERROR_COMPILATION" : "NVRTC_ERROR unknown";
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int headers, const char* const*,
                               const char* const*) {
    ENTER(nvrtcResult);
    STAND_IN_REQUIRE(headers == 0, "headers are not modelled");
    count("creations");
    *program = programs.add(std::make_shared<_nvrtcProgram>(_nvrtcProgram{source, "", ""}));
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    programs.remove(*program);
    *program = nullptr;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int count, const char* const* options) {
    ENTER(nvrtcResult);
    auto program = programs[handle];
    int architecture = 0;
    for (int index = 0; index < count; index++) sscanf(options[index], "--gpu-architecture=sm_%d", &architecture);
    if (architecture < 75) program->log = "nvrtc: error: invalid value for --gpu-architecture (-arch)";
    if (program->source != floats_source && program->source != quantised_source)
        program->log = "the stand-ins were built from other kernels";
    if (!program->log.empty()) return NVRTC_ERROR_COMPILATION;
    program->cubin = cubin_for(architecture);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
    return give_size(programs[program]->log, size);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return give(programs[program]->log, log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return give_size(programs[program]->cubin, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) { return give(programs[program]->cubin, cubin); }
