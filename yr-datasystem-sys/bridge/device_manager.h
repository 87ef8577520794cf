// The datasystem's door to CANN. events.cc and links.cc replace these of its methods, in the way that
// mend.cc explains.
#ifndef YR_DEVICE_MANAGER_H
#define YR_DEVICE_MANAGER_H

#include <dlfcn.h>

#include <cstdint>

#include "datasystem/utils/status.h"

namespace datasystem {

struct CommRootInfo;
enum class CommDataType { INT8 = 0 };

namespace acl {

class AclDeviceManager {
public:
    Status CreateEvent(void **list);
    Status RecordEvent(void *list, void *stream);
    Status QueryEventStatus(void *list);
    Status SynchronizeEvent(void *list);
    Status SynchronizeEventWithTimeout(void *list, int32_t timeout_ms);
    Status DestroyEvent(void *list);

    Status CommGetRootInfo(CommRootInfo *root);
    Status CommInitRootInfo(uint32_t ranks, const CommRootInfo *root, uint32_t rank, void **link);
    Status CommSend(void *data, uint64_t count, CommDataType type, uint32_t peer, void *link,
                    void *stream);
    Status CommRecv(void *data, uint64_t count, CommDataType type, uint32_t peer, void *link,
                    void *stream);
    Status CommGetAsyncError(void *link);
    Status CommDestroy(void *link);

    // These two are the datasystem's own.
    static AclDeviceManager *Instance();
    Status GetDeviceIdx(int32_t &device);
};

#define METHOD(name) "_ZN10datasystem3acl16AclDeviceManager" name

// The datasystem's own method of this mangled name.
template <typename... Arguments>
static auto original(const char *name) {
    return reinterpret_cast<Status (*)(AclDeviceManager *, Arguments...)>(dlsym(RTLD_NEXT, name));
}

}  // namespace acl
}  // namespace datasystem

#endif
