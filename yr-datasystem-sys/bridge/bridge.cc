#include "bridge.h"

#include <memory>
#include <string>
#include <vector>

#include "datasystem/hetero_client.h"
#include "datasystem/kv_client.h"
#include "guard.h"

// The client's settings, which no header declares. Its variables would do for the logs, but setenv()
// races with other threads. Weak, so that a version without them is only noisier and larger.
namespace datasystem {
namespace flS { extern std::string FLAGS_log_dir __attribute__((weak)); }
namespace flI32 { extern int32_t FLAGS_minloglevel __attribute__((weak)); }
namespace flI32 { extern int32_t FLAGS_zmq_client_io_context __attribute__((weak)); }
namespace flI32 { extern int32_t FLAGS_io_thread_nice __attribute__((weak)); }
namespace flB { extern bool FLAGS_log_monitor __attribute__((weak)); }

// What is behind both kinds of client.
class object_cache::ObjectClientImpl {
public:
    uint32_t GetWorkerVersion();
    Status DeleteDevObjects(const std::vector<std::string> &keys, std::vector<std::string> &failed);
};
}  // namespace datasystem

namespace ds = datasystem;

struct yr_client : ds::KVClient {
    using KVClient::KVClient;
};

struct yr_device_client : ds::HeteroClient {
    using HeteroClient::HeteroClient;
};

struct yr_buffer {
    yr_span bytes;
    std::shared_ptr<ds::Buffer> created;
    ds::ReadOnlyBuffer received;
};

namespace {

using Buffers = std::vector<std::unique_ptr<yr_buffer>>;
using Found = std::vector<ds::Optional<ds::ReadOnlyBuffer>>;
using Keys = std::vector<std::string>;

std::string to_string(yr_text text) { return {text.data, text.length}; }

Keys to_keys(const yr_text *texts, size_t count) {
    Keys keys;
    keys.reserve(count);
    for (size_t i = 0; i < count; ++i) keys.push_back(to_string(texts[i]));
    return keys;
}

std::vector<ds::DeviceBlobList> to_blobs(int32_t device, const yr_span *memory, size_t count) {
    std::vector<ds::DeviceBlobList> lists(count);
    for (size_t i = 0; i < count; ++i) {
        lists[i].blobs = {{memory[i].data, memory[i].length}};
        lists[i].deviceIdx = device;
    }
    return lists;
}

template <typename Setting, typename Value>
void set_unless(const char *variable, Setting *setting, Value value) {
    if (setting != nullptr && std::getenv(variable) == nullptr) *setting = value;
}

// The batch calls report success as long as one key succeeds.
template <typename Call>
yr_status guarded_batch(const yr_text *keys, size_t count, Call call) {
    return guarded([&] {
        Keys failed;
        const Status status = call(to_keys(keys, count), failed);
        if (status.IsError() || failed.empty()) return status;
        return Status(ds::K_RUNTIME_ERROR, std::to_string(failed.size()) +
                                               " keys failed, the first being " + failed[0]);
    });
}

Status hand_over(Buffers buffers, yr_buffer **out) {
    for (const auto &buffer : buffers) {
        if (buffer && buffer->bytes.data == nullptr) {
            return {ds::K_BUFFER_DEPRECATED, "a buffer was lost with its worker"};
        }
    }
    for (auto &buffer : buffers) *out++ = buffer.release();
    return Status::OK();
}

Status hand_over_found(const Status &status, Found &found, size_t count, yr_buffer **out) {
    if (status.IsError() && status.GetCode() != ds::K_NOT_FOUND) return status;
    Buffers buffers(count);
    for (size_t i = 0; i < count && i < found.size(); ++i) {
        if (!found[i]) continue;
        const yr_span bytes{const_cast<void *>(found[i]->ImmutableData()),
                            size_t(found[i]->GetSize())};
        buffers[i].reset(new yr_buffer{bytes, nullptr, *found[i]});
    }
    return hand_over(std::move(buffers), out);
}

// A process's first client makes this many sets of message queues, of about 9 MiB each. Payloads
// go through shared memory, so the default of five is never needed.
void use_fewer_queues() {
    if (auto *sets = &ds::flI32::FLAGS_zmq_client_io_context) *sets = 2;
}

// Where it may, the client gives a few threads a far higher priority than the caller's. They then
// spin on a lock whose holder they keep from running. At 0, every thread inherits its priority.
void leave_priorities_alone() {
    if (auto *nice = &ds::flI32::FLAGS_io_thread_nice) *nice = 0;
}

template <typename Client>
yr_status connect(const yr_connect_options &from, Client **out) {
    return guarded([&] {
        ds::ConnectOptions options{};
        options.host = to_string(from.host);
        options.port = from.port;
        options.connectTimeoutMs = options.requestTimeoutMs = from.timeout_ms;
        options.token = to_string(from.token);
        options.clientPublicKey = to_string(from.client_public_key);
        options.clientPrivateKey = to_string(from.client_private_key);
        options.serverPublicKey = to_string(from.server_public_key);
        options.accessKey = to_string(from.access_key);
        options.secretKey = to_string(from.secret_key);
        options.tenantId = to_string(from.tenant_id);

        auto client = std::make_unique<Client>(options);
        const Status status = client->Init();
        // The first client turns the access log on, whatever was set before.
        set_unless("DATASYSTEM_LOG_MONITOR_ENABLE", &ds::flB::FLAGS_log_monitor, false);
        guard_exit();
        if (status.IsOk()) *out = client.release();
        return status;
    });
}

}  // namespace

yr_text yr_last_error() { return {last_error.data(), last_error.size()}; }

void yr_configure(yr_text folder) {
    guarded([&] {
        constexpr int32_t fatal = 3;
        set_unless("DATASYSTEM_MIN_LOG_LEVEL", &ds::flI32::FLAGS_minloglevel, fatal);
        set_unless("DATASYSTEM_CLIENT_LOG_DIR", &ds::flS::FLAGS_log_dir, to_string(folder));
        use_fewer_queues();
        leave_priorities_alone();
        return Status::OK();
    });
}

yr_status yr_connect(const yr_connect_options *options, yr_client **client) {
    return connect(*options, client);
}

void yr_close(yr_client *client) { guarded_delete(client); }

yr_status yr_health_check(yr_client *client) {
    return guarded([&] { return client->HealthCheck(); });
}

yr_status yr_create(yr_client *client, const yr_text *keys, const uint64_t *sizes, size_t count,
                    uint32_t ttl_seconds, yr_buffer **out) {
    return guarded([&] {
        ds::SetParam param;
        param.ttlSecond = ttl_seconds;
        std::vector<std::shared_ptr<ds::Buffer>> created;
        const Status status =
            client->MCreate(to_keys(keys, count), {sizes, sizes + count}, param, created);
        if (status.IsError()) return status;

        Buffers buffers;
        for (size_t i = 0; i < count; ++i) {
            const yr_span bytes{created.at(i)->MutableData(), size_t(created[i]->GetSize())};
            buffers.emplace_back(new yr_buffer{bytes, created[i], {}});
        }
        return hand_over(std::move(buffers), out);
    });
}

yr_status yr_publish(yr_client *client, yr_buffer *const *buffers, size_t count) {
    return guarded([&] {
        std::vector<std::shared_ptr<ds::Buffer>> created;
        for (size_t i = 0; i < count; ++i) created.push_back(buffers[i]->created);
        return client->MSet(created);
    });
}

yr_status yr_get(yr_client *client, const yr_text *keys, size_t count, int32_t wait_ms,
                 yr_buffer **out) {
    return guarded([&] {
        Found found;
        const Status status = client->Get(to_keys(keys, count), found, wait_ms);
        return hand_over_found(status, found, count, out);
    });
}

yr_status yr_read(yr_client *client, const yr_text *keys, size_t count, size_t offset,
                  size_t length, yr_buffer **out) {
    return guarded([&] {
        std::vector<ds::ReadParam> parts;
        for (size_t i = 0; i < count; ++i) parts.push_back({to_string(keys[i]), offset, length});
        Found found;
        const Status status = client->Read(parts, found);
        return hand_over_found(status, found, count, out);
    });
}

yr_status yr_size(yr_client *client, yr_text key, size_t *size) {
    return guarded([&] {
        std::vector<uint64_t> sizes;
        const Status status = client->QuerySize({to_string(key)}, sizes);
        *size = sizes.empty() ? 0 : sizes[0];
        return status.GetCode() == ds::K_NOT_FOUND ? Status::OK() : status;
    });
}

yr_status yr_exist(yr_client *client, const yr_text *keys, size_t count, bool *exist) {
    return guarded([&] {
        std::vector<bool> found;
        const Status status = client->Exist(to_keys(keys, count), found);
        for (size_t i = 0; i < count && status.IsOk(); ++i) exist[i] = found.at(i);
        return status;
    });
}

yr_status yr_expire(yr_client *client, const yr_text *keys, size_t count, uint32_t ttl_seconds) {
    return guarded_batch(keys, count, [&](const Keys &all, Keys &failed) {
        return client->Expire(all, ttl_seconds, failed);
    });
}

yr_status yr_delete(yr_client *client, const yr_text *keys, size_t count) {
    return guarded_batch(keys, count,
                         [&](const Keys &all, Keys &failed) { return client->Del(all, failed); });
}

yr_status yr_set(yr_client *client, yr_text key, yr_text value, uint32_t ttl_seconds) {
    return guarded([&] {
        ds::SetParam param;
        param.ttlSecond = ttl_seconds;
        return client->Set(to_string(key), {value.data, value.length}, param);
    });
}

// Only a transaction has one winner across hosts. A plain Set with NX tells both that they won.
yr_status yr_claim(yr_client *client, yr_text key, yr_text value, uint32_t ttl_seconds, bool *won) {
    return guarded([&] {
        // A transaction that loses also cancels the winner's time to live. So none is begun on a key
        // that is there, and one that loses a race gives the key a new time.
        const Keys keys = {to_string(key)};
        std::vector<bool> found;
        Status status = client->Exist(keys, found);
        if (status.IsError()) return status;
        if (!found.at(0)) {
            ds::MSetParam param;
            param.ttlSecond = ttl_seconds;
            param.existence = ds::ExistenceOpt::NX;
            status = client->MSetTx(keys, {{value.data, value.length}}, param);
            *won = status.IsOk();
            if (status.GetCode() != ds::K_OC_KEY_ALREADY_EXIST) return status;
            // This fails if the key has gone meanwhile.
            Keys failed;
            (void)client->Expire(keys, ttl_seconds, failed);
        }

        // An earlier try of the same claim may have won, or another's claim may have ended since.
        std::string stored;
        status = client->Get(to_string(key), stored);
        *won = status.IsOk() && stored == to_string(value);
        return status.GetCode() == ds::K_NOT_FOUND ? Status::OK() : status;
    });
}

// No call tells this, so the bridge is compiled without access control.
bool yr_buffer_is_in_store(const yr_buffer *buffer) {
    return buffer->created && buffer->created->isShm_;
}

yr_span yr_buffer_bytes(const yr_buffer *buffer) { return buffer->bytes; }

void yr_buffer_free(yr_buffer *buffer) { guarded_delete(buffer); }

yr_status yr_device_connect(const yr_connect_options *options, yr_device_client **client) {
    return connect(*options, client);
}

void yr_device_close(yr_device_client *client) { guarded_delete(client); }

uint32_t yr_device_registration(yr_device_client *client) {
    uint32_t number = 0;
    guarded([&] {
        number = client->impl_->GetWorkerVersion();
        return Status::OK();
    });
    return number;
}

yr_status yr_device_offer(yr_device_client *client, int32_t device, const yr_text *keys,
                          const yr_span *memory, size_t count) {
    return guarded_batch(keys, count, [&](const Keys &all, Keys &failed) {
        return client->DevMSet(all, to_blobs(device, memory, count), failed);
    });
}

// DevMGet would make this memory a source for later readers, and DevLocalDelete can't be relied on
// to undo that: the source is registered after DevMGet returns. DevSubscribe registers none, and
// leaves a DevMSet object in place.
yr_status yr_device_fetch(yr_device_client *client, int32_t device, const yr_text *keys,
                          const yr_span *memory, size_t count, int32_t timeout_ms) {
    return guarded([&] {
        std::vector<ds::Future> transfers;
        Status status =
            client->DevSubscribe(to_keys(keys, count), to_blobs(device, memory, count), transfers);
        for (size_t i = 0; i < count && status.IsOk(); ++i) {
            status = transfers.at(i).Get(timeout_ms);
        }
        return status;
    });
}

// If the client that made an offer deletes it, the head keeps a record of its key for good.
yr_status yr_device_delete(yr_client *client, const yr_text *keys, size_t count) {
    return guarded_batch(keys, count, [&](const Keys &all, Keys &failed) {
        return client->impl_->DeleteDevObjects(all, failed);
    });
}
