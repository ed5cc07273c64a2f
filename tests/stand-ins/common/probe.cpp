#include "probe.h"

#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

namespace stand_in {
namespace {

using Counters = std::map<std::string, int64_t, std::less<>>;

struct Injection {
    std::string function;
    int skip = 0;
    int status = 0;

    int status_for(const char* called) {
        if (function != called || skip-- > 0) return 0;
        function.clear();
        return status;
    }
};

struct Ledger {
    Counters counters;
    Injection injection;
};

// Never destroyed: libraries are still called from the destructors of threads and of the process.
Ledger& of_thread() {
    thread_local auto* ledger = new Ledger;
    return *ledger;
}
std::mutex process_mutex;
Counters& of_process = *new Counters;
Injection& process_injection = *new Injection;

int64_t& entry(Counters& counters, const char* name) {
    auto found = counters.find(name);
    return found != counters.end() ? found->second : counters[name];
}

}  // namespace

void violation(const char* format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "stand-in violation: %s (COC_STAND_IN_SEED=%lu)\n", message, seed());
    _exit(kViolationStatus);
}

void count(const char* name, int64_t change) {
    entry(of_thread().counters, name) += change;
    std::lock_guard lock(process_mutex);
    entry(of_process, name) += change;
}

int enter(const char* function) {
    count(function);
    if (int status = of_thread().injection.status_for(function)) return status;
    std::lock_guard lock(process_mutex);
    return process_injection.status_for(function);
}

uint64_t seed() {
    const char* text = getenv("COC_STAND_IN_SEED");
    return text ? strtoull(text, nullptr, 10) : 0;
}

}  // namespace stand_in

using namespace stand_in;

int64_t coc_stand_in_count(const char* name) { return entry(of_thread().counters, name); }

int64_t coc_stand_in_process_count(const char* name) {
    std::lock_guard lock(process_mutex);
    return entry(of_process, name);
}

void coc_stand_in_fail(const char* function, int skip, int status) { of_thread().injection = {function, skip, status}; }

void coc_stand_in_fail_anywhere(const char* function, int skip, int status) {
    std::lock_guard lock(process_mutex);
    process_injection = {function, skip, status};
}

void coc_stand_in_drop_event_wait(int skip) { coc_stand_in_fail("event waits", skip, 1); }
