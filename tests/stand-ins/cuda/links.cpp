#include "links.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "common/probe.h"

namespace stand_in::cuda {
namespace {

constexpr int kAny = -1;

struct Fault {
    int from, to;
    Link link;
};

std::vector<Fault> parse(const char* text) {
    std::vector<Fault> faults;
    for (int length; text && *text; text += length + (text[length] == ',')) {
        char from[4], to[4], kind[32];
        STAND_IN_REQUIRE(sscanf(text, "%3[0-9*]>%3[0-9*]:%31[^,]%n", from, to, kind, &length) == 3,
                         "\"%s\" is not FROM>TO:FAULT", text);
        Link link{strcmp(kind, "absent") != 0, strcmp(kind, "lossy") == 0};
        STAND_IN_REQUIRE(!link.exists || link.lossy || sscanf(kind, "flip=%" SCNx64, &link.flipped) == 1,
                         "\"%s\" is no fault of a link", kind);
        faults.push_back({*from == '*' ? kAny : atoi(from), *to == '*' ? kAny : atoi(to), link});
    }
    return faults;
}

std::mutex mutex;

std::vector<Fault>& faults() {
    static auto* all = new std::vector<Fault>(parse(getenv("COC_STAND_IN_LINKS")));
    return *all;
}

}  // namespace

Link link_between(int from, int to) {
    std::lock_guard lock(mutex);
    for (const Fault& fault : faults())
        if ((fault.from == kAny || fault.from == from) && (fault.to == kAny || fault.to == to)) return fault.link;
    return {};
}

}  // namespace stand_in::cuda

void coc_stand_in_set_links(const char* text) {
    using namespace stand_in::cuda;
    std::lock_guard lock(mutex);
    faults() = parse(text);
}
