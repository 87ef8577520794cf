// Preloaded into the workers that we start, so that a cluster soon stops waiting for a lost host.
//
// A worker is a member while it renews a lease of `node_timeout_s`. Until that has run out, nobody
// can replace or delete what it stored. The flag also cuts the patience of the worker's clients,
// whatever their own timeout is. So here only the lease is shorter.
//
// A worker that takes a new lease may have missed a restart of the head's metastore. It then ends,
// to be restarted empty, for the reasons in `worker/head.rs` of yr-transport.
//
// The first worker that names itself in a new metastore keeps the index of all objects. After the
// head's restart that could be any host, which all would then depend on. So joiners never do.
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include "datasystem/utils/status.h"
#include "original.h"

namespace datasystem {

class EtcdStore {
public:
    Status GetLeaseID(int64_t seconds, std::atomic<int64_t> &id);
    Status Get(const std::string &table, const std::string &key, std::string &value);
    Status CAS(const std::string &table, const std::string &key, const std::string &expected,
               const std::string &value);
};

class EtcdKeepAlive {
public:
    int64_t GetLeaseRenewIntervalMs();
};

namespace {

constexpr int64_t RENEWALS_PER_LEASE = 4;
// The head names itself just after it has opened its metastore.
constexpr std::chrono::seconds TIME_TO_NAME{10};
constexpr std::chrono::milliseconds LOOK_PERIOD{50};

auto *const take_lease = original<Status(EtcdStore *, int64_t, std::atomic<int64_t> &)>(
    "_ZN10datasystem9EtcdStore10GetLeaseIDElRSt6atomicIlE");
auto *const renewal_period_ms = original<int64_t(EtcdKeepAlive *)>(
    "_ZN10datasystem13EtcdKeepAlive23GetLeaseRenewIntervalMsEv");
auto *const swap_value = original<Status(EtcdStore *, const std::string &, const std::string &,
                                         const std::string &, const std::string &)>(
    "_ZN10datasystem9EtcdStore3CASERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_S8_S8_");

const char *const setting = std::getenv("RAY_ASCEND_MEMBERSHIP_LEASE_S");
// 0 leaves the lease as it is. It must not be shortened unless its renewals are too.
const int64_t lease_seconds = setting && take_lease && renewal_period_ms ? std::atoi(setting) : 0;

// The address of a worker that has joined another's metastore, or null.
const char *const joined_as = std::getenv("RAY_ASCEND_JOINED_AS");

// Each worker adds its address to the ring once, before its first lease.
bool is_forgotten(EtcdStore &store) {
    std::string ring;
    const Status status = store.Get("/datasystem/ring", "", ring);
    return status.IsOk() ? ring.find(joined_as) == ring.npos : status.GetCode() == K_NOT_FOUND;
}

}  // namespace

Status EtcdStore::GetLeaseID(int64_t seconds, std::atomic<int64_t> &id) {
    Status status = take_lease(this, lease_seconds > 0 ? lease_seconds : seconds, id);
    if (status.IsOk() && joined_as && is_forgotten(*this)) {
        std::fputs("the head was restarted, and has forgotten this worker\n", stderr);
        std::_Exit(1);
    }
    return status;
}

Status EtcdStore::CAS(const std::string &table, const std::string &key, const std::string &expected,
                      const std::string &value) {
    if (!joined_as || key != "master_address") return swap_value(this, table, key, expected, value);
    const auto give_up = std::chrono::steady_clock::now() + TIME_TO_NAME;
    for (std::string named; !Get(table, key, named).IsOk(); std::this_thread::sleep_for(LOOK_PERIOD)) {
        if (std::chrono::steady_clock::now() > give_up) {
            std::fputs("the head's metastore names no master. Check that the head runs, and if it "
                       "was given `--master_address`, give this worker the same\n", stderr);
            std::_Exit(1);
        }
    }
    // The caller then reads the name.
    return Status(K_DUPLICATED, "the head has named itself");
}

int64_t EtcdKeepAlive::GetLeaseRenewIntervalMs() {
    return lease_seconds > 0 ? lease_seconds * 1000 / RENEWALS_PER_LEASE : renewal_period_ms(this);
}

}  // namespace datasystem
