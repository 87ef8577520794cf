// Preloaded into the workers that we start, so that a key is missing only if the head says so.
//
// A worker that has given up on the head does not ask it, and reports every key as missing. That
// happens to a live head too, as when a pause of etcd has ended its lease. Here the request fails.
#include <cstdint>
#include <string>
#include <vector>

#include "datasystem/utils/status.h"
#include "original.h"

namespace datasystem {

class HostPort;

class EtcdClusterManager {
public:
    Status CheckConnection(const HostPort &worker, bool may_be_foreign, bool may_be_unknown);
};

namespace object_cache {

class WorkerOcServiceGetImpl {
public:
    struct QueryMetadataFromMasterResult;
    Status QueryMetadataFromMaster(const std::vector<std::string> &keys, uint64_t wait_ms,
                                   QueryMetadataFromMasterResult &result, bool asks_etcd);
};

}  // namespace object_cache

namespace {

using Getter = object_cache::WorkerOcServiceGetImpl;

auto *const check_member = original<Status(EtcdClusterManager *, const HostPort &, bool, bool)>(
    "_ZN10datasystem18EtcdClusterManager15CheckConnectionERKNS_8HostPortEbb");
auto *const ask_head = original<Status(Getter *, const std::vector<std::string> &, uint64_t,
                                       Getter::QueryMetadataFromMasterResult &, bool)>(
    "_ZN10datasystem12object_cache22WorkerOcServiceGetImpl23QueryMetadataFromMasterERKSt6vectorINSt"
    "7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESaIS8_EEmRNS1_29QueryMetadataFromMasterResultEb");

// A query drops the outcome of its check of the head, so that is noted here.
thread_local bool has_missed_a_member = false;

}  // namespace

Status EtcdClusterManager::CheckConnection(const HostPort &worker, bool may_be_foreign,
                                           bool may_be_unknown) {
    Status status = check_member(this, worker, may_be_foreign, may_be_unknown);
    has_missed_a_member |= status.IsError();
    return status;
}

Status Getter::QueryMetadataFromMaster(const std::vector<std::string> &keys, uint64_t wait_ms,
                                       QueryMetadataFromMasterResult &result, bool asks_etcd) {
    has_missed_a_member = false;
    Status status = ask_head(this, keys, wait_ms, result, asks_etcd);
    if (status.IsError() || !has_missed_a_member) return status;
    return Status(K_RPC_UNAVAILABLE, "this worker has lost touch with the head");
}

}  // namespace datasystem
