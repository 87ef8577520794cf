// Mends faults in the datasystem's client. The bridge comes before the datasystem in the loader's
// search, so the datasystem's own calls to these functions arrive here.
#include <dlfcn.h>

#include "datasystem/utils/status.h"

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

}  // namespace datasystem
