#include "lcal.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cmath>
#include <map>
#include <mutex>

#include "ranks.h"

namespace stand_in::ascend {

struct LcocGroup {
    std::shared_ptr<Group> ranks;
    int device;
    size_t buffer_mib;
};

namespace {

constexpr const char* kName = "lcoc";
constexpr size_t kLeastBufferMib = 200;
constexpr int kBasePort = 10067;

std::mutex mutex;
auto& groups = *new std::map<std::pair<int, std::string>, LcocGroup>;
auto& small_all_reduces = *new std::map<int, size_t>;

// Whether lcoc's tiling runs an all-reduce in its serial mode.
bool is_small(const LcocCall& call) {
    size_t elements = call.out.rows * call.out.cols, k = call.x.cols;
    std::string order = getenv("LCCL_DETERMINISTIC") ? getenv("LCCL_DETERMINISTIC") : "";
    if (call.size <= 4 || order == "1" || order == "true") return elements <= 786'432 && k <= 8192;
    if (strncmp(aclrtGetSocName(), "Ascend910_93", 12) == 0) return false;
    return elements <= 4 << 20 || (elements * k <= size_t{1} << 33 && elements < (kLeastBufferMib << 20) / 4);
}

// The ranks of a small all-reduce wait for each other's tag, which the process counts by rank and not by group.
size_t next_tag(int rank, const LcocCall& call) {
    if (call.type != 0 || !is_small(call)) return 0;
    count("lcoc small all-reduces");
    std::lock_guard lock(mutex);
    return ++small_all_reduces[rank];
}

bool parse_number(const std::string& text, size_t& number) {
    if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != text.npos) return false;
    number = std::stoul(text);
    return true;
}

// Accepts nothing, "id" and "id:MiB".
bool parse_domain(const std::string& domain, size_t& id, size_t& mib) {
    size_t colon = domain.find(':');
    if (domain.empty()) return true;
    if (colon != domain.npos && !parse_number(domain.substr(colon + 1), mib)) return false;
    return parse_number(domain.substr(0, colon), id) && id <= 65535 && mib >= kLeastBufferMib;
}

// Takes the loopback port on which the real rank 0 listens. Returns its socket, or -1.
int take_port(size_t id) {
    int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    sockaddr_in address{AF_INET, htons(uint16_t(kBasePort + id)), {htonl(INADDR_LOOPBACK)}, {}};
    if (bind(descriptor, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return descriptor;
    close(descriptor);
    return -1;
}

Bytes encode_rows(DType dtype, const Values& values, size_t first, size_t rows) {
    Bytes bytes(rows * values.cols * size_of(dtype));
    for (size_t index = 0; index < rows * values.cols; index++)
        encode(dtype, values.data[first * values.cols + index], &bytes[index * size_of(dtype)]);
    return bytes;
}

// One kernel's progress.
class Kernel {
public:
    Kernel(std::shared_ptr<Group> ranks, LcocCall call)
        : ranks_(std::move(ranks)), call_(std::move(call)), tag_(next_tag(ranks_->rank, call_)) {}

    bool operator()() {
        if (!gather_) start_gather();
        if (!sum_) {
            if (!gather_->step()) return false;
            start_sum(multiply_gathered());
        }
        if (!sum_->step()) return false;
        Values out = sum_received(*sum_, call_.sum_ranks.size(), call_.out.dtype, call_.out.rows, call_.out.cols);
        // The serial mode scales the sum of all ranks by this rank's factors.
        if (tag_) scale_tokens(out);
        if (call_.bias) {
            Values bias = call_.bias->load(kName);
            for (size_t index = 0; index < out.data.size(); index++) out.data[index] += bias.data[index % out.cols];
        }
        const char* wrong_from = getenv("COC_STAND_IN_LCOC_WRONG");
        if (wrong_from && call_.x.rows * call_.gather_ranks.size() >= size_t(atoi(wrong_from)))
            out.data.back() += 1000 + std::abs(out.data.back());
        call_.out.store(out, kName);
        return true;
    }

private:
    // Ranks that differ in any of this would spin for ever. The weight's layout concerns the local product only.
    std::string signature() const {
        std::string text = kName;
        for (size_t field :
             {size_t(call_.type), size_t(call_.x.type), size_t(call_.out.dtype), call_.x.rows, call_.x.cols,
              call_.out.cols, size_t(call_.bias.has_value()), size_t(call_.gathered.has_value())})
            text += " " + std::to_string(field);
        return tag_ ? text + ", small all-reduce " + std::to_string(tag_) + " of its process" : text;
    }

    void start_gather() {
        STAND_IN_REQUIRE(!tag_ || !has_run_->exchange(true),
                         "a graph repeats the tag of a small all-reduce, which can then meet its last replay's flags");
        scribble({call_.workspace.address, std::min<size_t>(call_.workspace.row_bytes, 1 << 20)}, kName);
        gather_.emplace(ranks_, signature());
        Bytes own = read_bytes(call_.x.region(), kName);
        for (int peer : call_.gather_ranks) gather_->send(peer, own), gather_->receive(peer, own.size());
    }

    Values multiply_gathered() {
        Bytes stack;
        for (size_t index = 0; index < call_.gather_ranks.size(); index++)
            stack.insert(stack.end(), gather_->received(index).begin(), gather_->received(index).end());
        if (call_.gathered) memcpy(resolve(call_.gathered->region(), kName), stack.data(), stack.size());
        size_t rows = call_.x.rows * call_.gather_ranks.size();
        Values product = call_.multiply(read_numbers(call_.x.type, stack.data(), rows, call_.x.cols));
        if (!tag_) scale_tokens(product);
        return product;
    }

    // The kernel has rounded the product before it gets here.
    void scale_tokens(Values& values) const {
        if (!call_.token_scales) return;
        Values factors = call_.token_scales->load(kName);
        for (size_t index = 0; index < values.data.size(); index++)
            values.data[index] = round_to(call_.out.dtype, values.data[index]) * factors.data[index / values.cols];
    }

    void start_sum(const Values& product) {
        sum_.emplace(ranks_, signature());
        for (size_t index = 0; index < call_.sum_ranks.size(); index++) {
            Bytes block =
                encode_rows(call_.out.dtype, product, call_.scatter ? index * call_.out.rows : 0, call_.out.rows);
            sum_->receive(call_.sum_ranks[index], block.size());
            sum_->send(call_.sum_ranks[index], std::move(block));
        }
    }

    std::shared_ptr<Group> ranks_;
    LcocCall call_;
    size_t tag_;
    // The copies that a graph runs share it.
    std::shared_ptr<std::atomic<bool>> has_run_ = std::make_shared<std::atomic<bool>>(false);
    std::optional<Transfer> gather_, sum_;
};

}  // namespace

LcocGroup* lcoc_group(const char* domain, int rank, int size, bool threads) {
    std::unique_lock lock(mutex);
    if (auto found = groups.find({rank, domain}); found != groups.end()) return &found->second;
    lock.unlock();
    size_t id = 0;
    LcocGroup group{nullptr, current_device("lcoc's Setup"), kLeastBufferMib};
    if (!threads && !parse_domain(domain, id, group.buffer_mib)) return nullptr;
    if (!getenv("COC_STAND_IN_HOST_ONLY")) {
        const char* absent = getenv("COC_STAND_IN_LCOC_ABSENT");
        while (absent && atoi(absent) == rank) pause();
        if (getenv("COC_STAND_IN_LCOC_FAILS")) return nullptr;
        int port = -1;
        if (!threads && rank == 0 && (port = take_port(id)) < 0) return nullptr;
        std::string name = threads ? std::to_string(getpid()) + "-" + std::to_string(std::hash<std::string>()(domain))
                                   : std::to_string(id);
        group.ranks = std::make_shared<Group>("lcoc-" + name, rank, size);
        std::set<int> processes;
        for (const Member& member : meet(group.ranks, kName)) processes.insert(member.process);
        if (port >= 0) close(port);
        STAND_IN_REQUIRE(threads || int(processes.size()) == size,
                         "lcoc's process mode is given threads of one process");
    }
    count("lcoc groups");
    lock.lock();
    return &(groups[{rank, domain}] = group);
}

size_t buffer_bytes(const LcocGroup& group) { return group.buffer_mib << 20; }

void launch_lcoc(LcocGroup& group, const LcocCall& call, aclrtStream stream) {
    STAND_IN_REQUIRE(group.ranks->size == call.size && group.device == current_device(kName),
                     "an lcoc domain that was formed for %d ranks on device %d is reused for %d on device %d",
                     group.ranks->size, group.device, call.size, current_device(kName));
    STAND_IN_REQUIRE(call.size <= 8 || strncmp(aclrtGetSocName(), "Ascend910_93", 12) == 0,
                     "lcoc is launched on %d ranks, which only an Atlas A3 takes", call.size);
    count("lcoc kernels");
    Work work{kName, call.weight, {call.out.region(), call.workspace}, Kernel(group.ranks, call), &group};
    work.reads.push_back(call.x.region());
    for (const auto& read : {call.bias, call.token_scales})
        if (read) work.reads.push_back(read->region());
    if (call.gathered) work.writes.push_back(call.gathered->region());
    submit(stream, std::move(work));
}

}  // namespace stand_in::ascend
