// Preloaded into the workers that we start, so that a newcomer does not wait for a lost host.
//
// The head keeps naming a lost host as the holder of its objects. A worker that joined after the
// loss has never heard of that host. It takes it for one that has only just joined, and so asks
// again until each request's time is over. Here it does so only when it first hears of the host.
#include <chrono>
#include <map>
#include <mutex>
#include <string>

#include "datasystem/utils/status.h"
#include "original.h"

namespace datasystem {

class ObjectMetaPb;
class ObjectInterface;
template <typename Object>
class SafeObject;

namespace object_cache {

using Entry = SafeObject<ObjectInterface>;

class WorkerOcServiceGetImpl {
public:
    // Changes `outcome` if the get is to be tried again. `membership` says what is known of `holder`.
    void CheckAndReturnPullNotFoundForRetry(const ObjectMetaPb &meta, const std::string &holder,
                                            Entry &entry, Status &membership, Status &outcome);
};

namespace {

using Clock = std::chrono::steady_clock;

// News of a host that has joined takes milliseconds.
constexpr std::chrono::seconds TIME_FOR_NEWS{3};

auto *const decide_on_retry = original<void(WorkerOcServiceGetImpl *, const ObjectMetaPb &,
                                            const std::string &, Entry &, Status &, Status &)>(
    "_ZN10datasystem12object_cache22WorkerOcServiceGetImpl34CheckAndReturnPullNotFoundForRetryERKNS"
    "_12ObjectMetaPbERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERNS_10SafeObjectINS_15Ob"
    "jectInterfaceEEERNS_6StatusESI_");

bool may_have_just_joined(const std::string &unknown) {
    static std::mutex lock;
    static std::map<std::string, Clock::time_point> first_heard_of;
    const std::lock_guard<std::mutex> locked(lock);
    const auto now = Clock::now();
    return now - first_heard_of.emplace(unknown, now).first->second < TIME_FOR_NEWS;
}

}  // namespace

void WorkerOcServiceGetImpl::CheckAndReturnPullNotFoundForRetry(const ObjectMetaPb &meta,
                                                                const std::string &holder,
                                                                Entry &entry, Status &membership,
                                                                Status &outcome) {
    if (membership.GetCode() != K_NOT_FOUND || may_have_just_joined(holder)) {
        decide_on_retry(this, meta, holder, entry, membership, outcome);
    }
}

}  // namespace object_cache
}  // namespace datasystem
