// A C face for the datasystem's C++ client.
//
// No function throws. One that returns a yr_status leaves the text of a failure in
// yr_last_error(). Clients may be used from several threads at once.
#ifndef YR_BRIDGE_H
#define YR_BRIDGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The datasystem's StatusCode. Only the values that callers tell apart are named.
typedef enum yr_status {
    YR_OK = 0,
    YR_INVALID = 2,
    YR_NOT_FOUND = 3,
    YR_RUNTIME_ERROR = 5,
    YR_OUT_OF_MEMORY = 6,
    YR_NOT_READY = 8,
    YR_NOT_AUTHORIZED = 9,
    YR_TRY_AGAIN = 19,
    YR_SHUTTING_DOWN = 21,
    YR_WORKER_ABNORMAL = 22,
    YR_DISCONNECTED = 23,
    YR_WORKER_TIMEOUT = 24,
    YR_RPC_CANCELLED = 1000,
    YR_RPC_DEADLINE_EXCEEDED = 1001,
    YR_RPC_UNAVAILABLE = 1002,
    YR_BUFFER_DEPRECATED = 2006,
    YR_STATUS_LIMIT = 0x7fffffff,
} yr_status;

typedef struct yr_client yr_client;
typedef struct yr_device_client yr_device_client;
// A stored value, or room for one. Free it before closing its client.
typedef struct yr_buffer yr_buffer;

// Text that need not end in a NUL.
typedef struct yr_text {
    const char *data;
    size_t length;
} yr_text;

typedef struct yr_span {
    void *data;
    size_t length;
} yr_span;

// The datasystem fills empty keys from its own DATASYSTEM_* variables.
typedef struct yr_connect_options {
    yr_text host;
    uint16_t port;
    int32_t timeout_ms;
    yr_text token;
    yr_text client_public_key;
    yr_text client_private_key;
    yr_text server_public_key;
    yr_text access_key;
    yr_text secret_key;
    yr_text tenant_id;
} yr_connect_options;

// Valid until this thread's next call.
yr_text yr_last_error(void);
// Call once, before any client. Logs go to `folder` and hold only fatal messages, except where
// the datasystem's own variables say otherwise. Clients also get fewer message queues.
void yr_configure(yr_text folder);

yr_status yr_connect(const yr_connect_options *options, yr_client **client);
void yr_close(yr_client *client);
yr_status yr_health_check(yr_client *client);

// Each call below takes 1 to 10,000 keys, and arrays of the same length.

// Makes all the buffers or none. They are not zeroed, and nobody sees them until yr_publish.
yr_status yr_create(yr_client *client, const yr_text *keys, const uint64_t *sizes, size_t count,
                    uint32_t ttl_seconds, yr_buffer **buffers);
// Takes the buffers of one yr_create. Afterwards only their keys hold their memory.
yr_status yr_publish(yr_client *client, yr_buffer *const *buffers, size_t count);
// A key that is missing after `wait_ms` gives a null buffer, not a failure.
yr_status yr_get(yr_client *client, const yr_text *keys, size_t count, int32_t wait_ms,
                 yr_buffer **buffers);
// Like yr_get with no wait, but copies at most `length` bytes of each, from `offset` on.
yr_status yr_read(yr_client *client, const yr_text *keys, size_t count, size_t offset,
                  size_t length, yr_buffer **buffers);
// A missing key gives 0.
yr_status yr_size(yr_client *client, yr_text key, size_t *size);
yr_status yr_exist(yr_client *client, const yr_text *keys, size_t count, bool *exist);
// Restarts the keys' time to live. Fails if any is missing, but restarts the others.
yr_status yr_expire(yr_client *client, const yr_text *keys, size_t count, uint32_t ttl_seconds);
yr_status yr_delete(yr_client *client, const yr_text *keys, size_t count);

// A time to live of 0 is for ever.
yr_status yr_set(yr_client *client, yr_text key, yr_text value, uint32_t ttl_seconds);
// Stores `value` unless the key exists, and says whether the key now has that value.
yr_status yr_claim(yr_client *client, yr_text key, yr_text value, uint32_t ttl_seconds, bool *won);

// Takes a buffer of yr_create. Small ones are private memory, which yr_publish copies.
bool yr_buffer_is_in_store(const yr_buffer *buffer);
yr_span yr_buffer_bytes(const yr_buffer *buffer);
void yr_buffer_free(yr_buffer *buffer);

// The calls below need `device` to be the calling thread's current device.

yr_status yr_device_connect(const yr_connect_options *options, yr_device_client **client);
void yr_device_close(yr_device_client *client);
// Changes whenever the client registers again, as after its worker's restart. 0 without a worker.
uint32_t yr_device_registration(yr_device_client *client);
// Lets readers fetch this device memory, which must stay as it is until yr_device_delete.
yr_status yr_device_offer(yr_device_client *client, int32_t device, const yr_text *keys,
                          const yr_span *memory, size_t count);
// Fills device memory, which after a failure may yet be written to.
yr_status yr_device_fetch(yr_device_client *client, int32_t device, const yr_text *keys,
                          const yr_span *memory, size_t count, int32_t timeout_ms);
yr_status yr_device_delete(yr_client *client, const yr_text *keys, size_t count);

// The datasystem makes an HCCL communicator, or link, for each peer, and calls HCCL from threads of
// its own. These hooks stand in for those calls. One link's come from one thread at a time.
typedef struct yr_hccl_hooks {
    // Whether HCCL may now be called to set a link up. After a yes, `end_setup` follows on the same
    // thread. If that call made a communicator, it takes that over and gives a name for the link.
    bool (*begin_setup)(int32_t device);
    void *(*end_setup)(void *communicator);
    // Sends or receives, and says whether that succeeded. `memory` is as yr_device_offer or
    // yr_device_fetch got it, which only pass it on, or else the byte that greets a new peer.
    bool (*transfer)(void *link, bool is_send, uint32_t peer, yr_span memory);
    void (*close)(void *link);
} yr_hccl_hooks;

// Call before any device client. The hooks must stay valid for good. Returns false if the datasystem
// would not call them, because something else loaded it before the bridge.
bool yr_hook_hccl(const yr_hccl_hooks *hooks);
// HCCL's own calls, for the hooks. Each gives the text of its failure or an empty one, which is
// valid until this thread's next call.
yr_text yr_hccl_transfer(void *communicator, bool is_send, uint32_t peer, yr_span memory,
                         void *stream);
yr_text yr_hccl_destroy(void *communicator);

#ifdef __cplusplus
}
#endif

#endif
