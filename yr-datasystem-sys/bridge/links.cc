// Hands the datasystem's HCCL calls to the hooks of bridge.h. Until there are hooks, they go to HCCL.
#include <link.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <string>

#include "bridge.h"
#include "device_manager.h"
#include "original.h"

namespace datasystem::acl {

namespace {

const auto get_root = original<CommRootInfo *>(METHOD("15CommGetRootInfoEPNS_12CommRootInfoE"));
const auto init = original<uint32_t, const CommRootInfo *, uint32_t, void **>(
    METHOD("16CommInitRootInfoEjPKNS_12CommRootInfoEjPPv"));
const auto send = original<void *, uint64_t, CommDataType, uint32_t, void *, void *>(
    METHOD("8CommSendEPvmNS_12CommDataTypeEjS2_S2_"));
const auto receive = original<void *, uint64_t, CommDataType, uint32_t, void *, void *>(
    METHOD("8CommRecvEPvmNS_12CommDataTypeEjS2_S2_"));
const auto get_error = original<void *>(METHOD("17CommGetAsyncErrorEPv"));
const auto destroy = original<void *>(METHOD("11CommDestroyEPv"));

std::atomic<const yr_hccl_hooks *> hooks{nullptr};

// Makes one of the calls that set a link up, if the hooks allow it. `call` fills in any communicator
// that it makes, and `link` gets the hooks' name for that.
template <typename Call>
Status set_up(AclDeviceManager *manager, void *&link, Call call) {
    int32_t device = 0;
    Status status = manager->GetDeviceIdx(device);
    if (status.IsError()) return status;
    if (!hooks.load()->begin_setup(device)) {
        return {K_RUNTIME_ERROR, "a communicator has reserved the device"};
    }
    void *communicator = nullptr;
    status = call(&communicator);
    link = hooks.load()->end_setup(status.IsOk() ? communicator : nullptr);
    return status;
}

// The datasystem only ever moves bytes.
Status transfer(void *link, bool is_send, uint32_t peer, yr_span memory) {
    if (hooks.load()->transfer(link, is_send, peer, memory)) return Status::OK();
    return {K_RUNTIME_ERROR, "the transfer by HCCL failed"};
}

template <typename Call>
yr_text failure_of(Call call) noexcept {
    thread_local std::string text;
    try {
        const Status status = call(AclDeviceManager::Instance());
        text = status.IsOk() ? "" : status.ToString();
    } catch (const std::exception &error) {
        text = std::string("an exception: ") + error.what();
    }
    return {text.data(), text.size()};
}

// Whether the loader has put the methods below into the datasystem's table of virtual functions.
bool are_replaced() {
    void *table = dlsym(RTLD_NEXT, "_ZTVN10datasystem3acl16AclDeviceManagerE");
    Dl_info library;
    void *symbol = nullptr;
    if (!table || !dladdr1(table, &library, &symbol, RTLD_DL_SYMENT) || !symbol) return false;
    void **first = static_cast<void **>(table);
    void **end = first + static_cast<ElfW(Sym) *>(symbol)->st_size / sizeof *first;
    const auto is_replaced = [&](auto method) {
        return method && std::find(first, end, reinterpret_cast<void *>(method)) == end;
    };
    return is_replaced(get_root) && is_replaced(init) && is_replaced(send) &&
           is_replaced(receive) && is_replaced(get_error) && is_replaced(destroy);
}

}  // namespace

Status AclDeviceManager::CommGetRootInfo(CommRootInfo *root) {
    if (!hooks) return get_root(this, root);
    void *no_link = nullptr;
    return set_up(this, no_link, [&](void **) { return get_root(this, root); });
}

Status AclDeviceManager::CommInitRootInfo(uint32_t ranks, const CommRootInfo *root, uint32_t rank,
                                          void **link) {
    if (!hooks) return init(this, ranks, root, rank, link);
    return set_up(this, *link, [&](void **made) { return init(this, ranks, root, rank, made); });
}

Status AclDeviceManager::CommSend(void *data, uint64_t count, CommDataType type, uint32_t peer,
                                  void *link, void *stream) {
    if (!hooks) return send(this, data, count, type, peer, link, stream);
    return transfer(link, true, peer, {data, count});
}

Status AclDeviceManager::CommRecv(void *data, uint64_t count, CommDataType type, uint32_t peer,
                                  void *link, void *stream) {
    if (!hooks) return receive(this, data, count, type, peer, link, stream);
    return transfer(link, false, peer, {data, count});
}

// A hook reports each failure to the transfer that met it.
Status AclDeviceManager::CommGetAsyncError(void *link) {
    return hooks ? Status::OK() : get_error(this, link);
}

Status AclDeviceManager::CommDestroy(void *link) {
    if (!hooks) return destroy(this, link);
    hooks.load()->close(link);
    return Status::OK();
}

}  // namespace datasystem::acl

namespace acl = datasystem::acl;

#define LINK_CONSTRUCTOR(name)                                                                \
    "_ZN10datasystem" name "C1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEiiRSt10" \
    "shared_ptrINS_12HcclCommMagrEEPNS_21DeviceResourceManagerE"
using MakeLink = void(void *, const void *, int, int, void *, void *);

// Under a worker's --enable_p2p_transfer, a link would pass the hooks by and take their tickets for
// addresses. So a link of HCCL is made in its place, whose class has the same members.
MakeLink make_p2p_link asm(LINK_CONSTRUCTOR("18P2PHcclCommWrapper"));
void make_p2p_link(void *link, const void *name, int own, int peer, void *threads, void *manager) {
    const char *const constructor =
        acl::hooks ? LINK_CONSTRUCTOR("11CommWrapper") : LINK_CONSTRUCTOR("18P2PHcclCommWrapper");
    original<MakeLink>(constructor)(link, name, own, peer, threads, manager);
}

namespace datasystem {

class CommWrapperBase {
    Status CheckHealth(uint32_t timeout_ms);
};

// A link that fails this check is forgotten, with its streams and its thread. It holds a reference
// to itself, so its destructor never shuts it down.
Status CommWrapperBase::CheckHealth(uint32_t timeout_ms) {
    static auto *const check = original<Status(CommWrapperBase *, uint32_t)>(
        "_ZN10datasystem15CommWrapperBase11CheckHealthEj");
    static auto *const shut_down =
        original<void(CommWrapperBase *)>("_ZN10datasystem11CommWrapper8ShutDownEv");
    const Status status = check(this, timeout_ms);
    if (status.IsError() && acl::hooks) shut_down(this);
    return status;
}

}  // namespace datasystem

bool yr_hook_hccl(const yr_hccl_hooks *hooks) {
    if (!acl::are_replaced()) return false;
    acl::hooks = hooks;
    return true;
}

yr_text yr_hccl_transfer(void *communicator, bool is_send, uint32_t peer, yr_span memory,
                         void *stream) {
    return acl::failure_of([&](acl::AclDeviceManager *manager) {
        const auto call = is_send ? acl::send : acl::receive;
        return call(manager, memory.data, memory.length, datasystem::CommDataType::INT8, peer,
                    communicator, stream);
    });
}

yr_text yr_hccl_destroy(void *communicator) {
    return acl::failure_of(
        [&](acl::AclDeviceManager *manager) { return acl::destroy(manager, communicator); });
}
