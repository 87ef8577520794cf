// Preloaded into the workers that we start, so that they never take a frozen client for dead.
//
// A worker gives up on a client that is silent for `client_dead_timeout_s`, and reuses the memory
// that it held. If a debugger or SIGSTOP had only stopped that client, it would then read and write
// other objects. So here a silent client is lost only once its process is gone.
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>

#include "original.h"

namespace datasystem::worker {

class ClientInfo {
public:
    bool IsClientLost();
};

namespace {

auto *const is_silent =
    original<bool(ClientInfo *)>("_ZN10datasystem6worker10ClientInfo12IsClientLostEv");
// The socket over which a client got the store's descriptor, or -1 if it shares no memory.
auto *const socket_of =
    original<int(const ClientInfo *)>("_ZNK10datasystem6worker10ClientInfo11GetSocketFdEv");

// An empty file, whose name tells clients through /proc that this mend is in force.
[[maybe_unused]] const int sign =
    is_silent && socket_of ? memfd_create("waits-for-frozen-clients", MFD_CLOEXEC) : -1;

bool has_live_peer(int socket) {
    pollfd watched{socket, POLLRDHUP, 0};
    if (socket < 0 || poll(&watched, 1, 0) > 0) return false;
    // The client's children inherit its socket, and may outlive it. The id is 0 for a process that
    // can't be seen from here. Signal 0 only asks whether the process exists.
    ucred peer{};
    socklen_t size = sizeof peer;
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer.pid <= 0 || kill(peer.pid, 0) == 0 || errno != ESRCH;
}

}  // namespace

bool ClientInfo::IsClientLost() {
    return is_silent(this) && !(socket_of && has_live_peer(socket_of(this)));
}

}  // namespace datasystem::worker
