// Preloaded into the workers that we start, so that no value's mark outlasts the value.
//
// A client on this host may copy a value without asking the worker, for as long as the value's last
// eight bytes hold the mark that its writer gave it (see `store/marks.rs` in yr-transport). So here
// those bytes are cleared before the memory is freed, whoever has deleted the value.
#include <sys/mman.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "datasystem/utils/status.h"
#include "original.h"

namespace datasystem {

class MultiCreateReqPb;
class ShmOwner;
enum class ServiceType;

struct ShmView {
    int descriptor;
    uint64_t mapped_bytes;
    ptrdiff_t offset;
    uint64_t bytes;
};

// One value's memory.
class ShmUnit {
public:
    Status FreeMemory();
};

namespace memory {

enum class CacheType { MEMORY };

class Allocator {
public:
    Status FreeMemory(const std::string &tenant, void *&memory, ServiceType, CacheType);
};

}  // namespace memory

namespace object_cache {

class WorkerOcServiceCreateImpl {
public:
    Status AggregateAllocateHelper(const MultiCreateReqPb &, std::vector<std::shared_ptr<ShmOwner>> &,
                                   std::vector<uint32_t> &);
};

// This would cut the small values of one request from common blocks. None of those is freed by
// itself, and one that stays keeps the room of all. With no blocks, each value gets its own memory.
Status WorkerOcServiceCreateImpl::AggregateAllocateHelper(const MultiCreateReqPb &,
                                                          std::vector<std::shared_ptr<ShmOwner>> &,
                                                          std::vector<uint32_t> &) {
    return Status::OK();
}

}  // namespace object_cache

namespace {

auto *const free_unit = original<Status(ShmUnit *)>("_ZN10datasystem7ShmUnit10FreeMemoryEv");
auto *const view_of = original<ShmView(ShmUnit *)>("_ZN10datasystem7ShmUnit10GetShmViewEv");
auto *const free_memory =
    original<Status(memory::Allocator *, const std::string &, void *&, ServiceType, memory::CacheType)>(
        "_ZN10datasystem6memory9Allocator10FreeMemoryERKNSt7__cxx1112basic_stringIcSt11char_traitsIcE"
        "SaIcEEERPvNS_11ServiceTypeENS0_9CacheTypeE");
auto *const make_blocks = original<void()>(
    "_ZN10datasystem12object_cache25WorkerOcServiceCreateImpl23AggregateAllocateHelperERKNS_16MultiC"
    "reateReqPbERSt6vectorISt10shared_ptrINS_8ShmOwnerEESaIS8_EERS5_IjSaIjEE");

// An empty file, whose name tells clients through /proc that this mend is in force.
[[maybe_unused]] const int sign =
    free_unit && view_of && free_memory && make_blocks ? memfd_create("clears-marks", MFD_CLOEXEC) : -1;

// Only the unit knows its size, and only the allocator's call shows that it still has memory.
thread_local ShmUnit *being_freed = nullptr;

}  // namespace

Status ShmUnit::FreeMemory() {
    being_freed = view_of ? this : nullptr;
    const Status status = free_unit(this);
    being_freed = nullptr;
    return status;
}

Status memory::Allocator::FreeMemory(const std::string &tenant, void *&memory, ServiceType service,
                                     CacheType cache) {
    constexpr size_t mark = sizeof(uint64_t);
    ShmUnit *const unit = std::exchange(being_freed, nullptr);
    const uint64_t bytes = unit && memory && cache == CacheType::MEMORY ? view_of(unit).bytes : 0;
    if (bytes >= mark) {
        std::memset(static_cast<char *>(memory) + bytes - mark, 0, mark);
        std::atomic_thread_fence(std::memory_order_seq_cst);
    }
    return free_memory(this, tenant, memory, service, cache);
}

}  // namespace datasystem
