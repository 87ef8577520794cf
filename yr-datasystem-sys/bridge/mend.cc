// Mends faults in the datasystem's client. The bridge comes before the datasystem in the loader's
// search, so the datasystem's own calls to these functions arrive here.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>

#include "datasystem/utils/status.h"
#include "original.h"

namespace datasystem {

// These rebuild the client in every forked child, even one that is about to exec, and hang there if
// another thread was connecting. The bridge refuses calls in a child, so there is nothing to do.
void ChildAfterFork() {}
void RemoteH2DChildAfterFork() {}

// When a worker dies, the thread that reads its socket clears a poll handle, which the writing
// threads then use unchecked.
class ZmqEpoll {
public:
    Status SetPollOut(void *handle) const;
    Status UnsetPollOut(void *handle) const;

private:
    Status forward(void *original, void *handle) const {
        if (handle == nullptr) return {K_RPC_UNAVAILABLE, "the worker closed the connection"};
        return reinterpret_cast<Status (*)(const ZmqEpoll *, void *)>(original)(this, handle);
    }
};

namespace {
void *const set_poll_out = dlsym(RTLD_NEXT, "_ZNK10datasystem8ZmqEpoll10SetPollOutEPv");
void *const unset_poll_out = dlsym(RTLD_NEXT, "_ZNK10datasystem8ZmqEpoll12UnsetPollOutEPv");
}  // namespace

Status ZmqEpoll::SetPollOut(void *handle) const { return forward(set_poll_out, handle); }
Status ZmqEpoll::UnsetPollOut(void *handle) const { return forward(unset_poll_out, handle); }

// A request only borrows its payload, but stays queued after its call has timed out. It would then
// store whatever has come into the freed memory. On the worker's host, only small ones come here.
class RpcMessage {
    Status CopyBuffer(const void *data, size_t size);  // The datasystem's own.
    Status ZeroCopyBuffer(void *data, size_t size);
};

Status RpcMessage::ZeroCopyBuffer(void *data, size_t size) { return CopyBuffer(data, size); }

namespace client {
class IMmapTableEntry;
}

namespace object_cache {

using Mapping = std::shared_ptr<client::IMmapTableEntry>;

// If an arena can't be mapped, a ranged read goes on with an unset pointer, and a get says that
// the key is absent. Only an exception gets past them.
class ObjectClientImpl {
    Status MmapShmUnit(int64_t file, uint64_t size, ptrdiff_t offset, Mapping &, uint8_t *&);
};

Status ObjectClientImpl::MmapShmUnit(int64_t file, uint64_t size, ptrdiff_t offset,
                                     Mapping &mapping, uint8_t *&pointer) {
    static auto *const map =
        original<Status(ObjectClientImpl *, int64_t, uint64_t, ptrdiff_t, Mapping &, uint8_t *&)>(
            "_ZN10datasystem12object_cache16ObjectClientImpl11MmapShmUnitElmlRSt10shared_ptrINS_"
            "6client15IMmapTableEntryEERPh");
    const Status status = map(this, file, size, offset, mapping, pointer);
    if (status.IsOk()) return status;
    throw std::runtime_error("cannot map the store's memory. Check that its worker runs, and this "
                             "process's limits on open files and memory: " + status.GetMsg());
}

}  // namespace object_cache

}  // namespace datasystem
