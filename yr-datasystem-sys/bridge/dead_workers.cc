// Keeps the clients of dead workers from holding up other clients, in the way that mend.cc explains.
//
// One thread opens all connections of a process. It asks each dead worker again and again, waits
// half a second each time, and spins in between. Here it asks again only once the port is open.
#include <netdb.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "datasystem/utils/status.h"
#include "original.h"

namespace datasystem {

class SockConnEntry;
struct StubInfo;
class UnixSockFd;

using Stub = std::shared_ptr<StubInfo>;
using Entry = std::shared_ptr<SockConnEntry>;
using Attempt = std::pair<Entry, Stub>;

class ZmqSockConnHelper {
public:
    // Queues an attempt to connect.
    void AddStubToConnList(const Stub &stub);
    // Makes the attempt, and queues it again if it fails.
    void HandleConnectListAfterCheck(Stub &stub, Entry &entry, std::unique_lock<std::mutex> &lock,
                                     UnixSockFd &socket, Attempt &attempt);
    // The part of the attempt that asks the worker.
    Status GetEndPoint(const Attempt &attempt, std::string &path, int timeout_ms);
};

namespace {

constexpr int PAUSE_MS = 10;

auto *const try_to_connect = original<void(ZmqSockConnHelper *, Stub &, Entry &,
                                           std::unique_lock<std::mutex> &, UnixSockFd &, Attempt &)>(
    "_ZN10datasystem17ZmqSockConnHelper27HandleConnectListAfterCheckERSt10shared_ptrINS_8StubInfoEE"
    "RS1_INS_13SockConnEntryEERSt11unique_lockISt5mutexERNS_10UnixSockFdERSt4pairIS6_S3_E");
auto *const ask_worker = original<Status(ZmqSockConnHelper *, const Attempt &, std::string &, int)>(
    "_ZN10datasystem17ZmqSockConnHelper11GetEndPointERKSt4pairISt10shared_ptrINS_13SockConnEntryEES"
    "2_INS_8StubInfoEEERNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEi");

using Address = std::shared_ptr<addrinfo>;

// The worker of each stub whose last attempt had no answer.
thread_local std::map<std::weak_ptr<StubInfo>, Address, std::owner_less<>> silent;

// A stub's own record of its worker is private, but its errors say "tcp://host:port".
Address address_in(const std::string &message) {
    const size_t scheme = message.find("tcp://");
    if (scheme == message.npos) return nullptr;
    const size_t start = message.find_first_not_of('[', scheme + sizeof "tcp://" - 1);
    const size_t end = message.find(' ', scheme), colon = message.rfind(':', end);
    if (end == message.npos || colon <= start) return nullptr;
    const std::string host = message.substr(start, colon - start - (message[colon - 1] == ']'));
    const std::string port = message.substr(colon + 1, end - colon - 1);
    addrinfo numeric{}, *found = nullptr;
    numeric.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    if (getaddrinfo(host.c_str(), port.c_str(), &numeric, &found) != 0) return nullptr;
    return {found, freeaddrinfo};
}

// Whether its host says that nothing listens there. A frozen or lost worker is not down.
bool is_down(const addrinfo &worker) {
    pollfd probe{socket(worker.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), POLLOUT, 0};
    if (probe.fd < 0) return false;
    int error = connect(probe.fd, worker.ai_addr, worker.ai_addrlen) == 0 ? 0 : errno;
    socklen_t size = sizeof error;
    if (error == EINPROGRESS && poll(&probe, 1, PAUSE_MS) > 0) {
        getsockopt(probe.fd, SOL_SOCKET, SO_ERROR, &error, &size);
    }
    close(probe.fd);
    return error == ECONNREFUSED;
}

}  // namespace

Status ZmqSockConnHelper::GetEndPoint(const Attempt &attempt, std::string &path, int timeout_ms) {
    Status status = ask_worker(this, attempt, path, timeout_ms);
    for (auto one = silent.begin(); one != silent.end();) {
        one = one->first.expired() ? silent.erase(one) : std::next(one);
    }
    if (const Address worker = address_in(status.GetMsg())) silent[attempt.second] = worker;
    return status;
}

void ZmqSockConnHelper::HandleConnectListAfterCheck(Stub &stub, Entry &entry,
                                                    std::unique_lock<std::mutex> &lock,
                                                    UnixSockFd &socket, Attempt &attempt) {
    const auto known = silent.find(stub);
    if (known != silent.end() && is_down(*known->second)) {
        poll(nullptr, 0, PAUSE_MS);
        return AddStubToConnList(stub);
    }
    silent.erase(stub);
    try_to_connect(this, stub, entry, lock, socket, attempt);
}

}  // namespace datasystem
