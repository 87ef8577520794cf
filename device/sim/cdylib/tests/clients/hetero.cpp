// A sender on device 0 and a receiver on device 1 move buffers through the real HeteroClient.
#include <acl/acl.h>
#include <datasystem/hetero_client.h>
#include <glob.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

using namespace datasystem;

// The client looks for /dev/davinci<N> before it loads its plugin.
extern "C" int glob(const char *pattern, int, int (*)(const char *, int), glob_t *found) noexcept {
    *found = {};
    if (!strstr(pattern, "davinci")) return GLOB_NOMATCH;
    found->gl_pathc = 1;
    found->gl_pathv = static_cast<char **>(calloc(2, sizeof(char *)));
    found->gl_pathv[0] = strdup("/dev/davinci0");
    return 0;
}

static void check(int code) {
    if (code == 0) return;
    fprintf(stderr, "ACL gave %d: %s\n", code, aclGetRecentErrMsg());
    _exit(1);
}

static void check(const Status &status) {
    if (status.IsOk()) return;
    fprintf(stderr, "%s\n", status.ToString().c_str());
    _exit(1);
}

struct Object {
    std::string key;
    size_t blobs, blob_size;

    std::vector<uint8_t> content(size_t blob) const {
        std::vector<uint8_t> bytes(blob_size);
        for (size_t i = 0; i < blob_size; i++) bytes[i] = (i + 7 * blob + key.size()) % 251;
        return bytes;
    }

    std::vector<DeviceBlobList> allocate(int device, bool filled) const {
        DeviceBlobList list{{}, device};
        for (size_t blob = 0; blob < blobs; blob++) {
            void *buffer;
            check(aclrtMalloc(&buffer, blob_size, ACL_MEM_MALLOC_HUGE_FIRST));
            if (filled) {
                check(aclrtMemcpy(buffer, blob_size, content(blob).data(), blob_size,
                                  ACL_MEMCPY_HOST_TO_DEVICE));
            }
            list.blobs.push_back({buffer, blob_size});
        }
        return {list};
    }

    void report(const DeviceBlobList &list) const {
        bool is_intact = true;
        std::vector<uint8_t> bytes(blob_size);
        for (size_t blob = 0; blob < blobs; blob++) {
            check(aclrtMemcpy(bytes.data(), blob_size, list.blobs[blob].pointer, blob_size,
                              ACL_MEMCPY_DEVICE_TO_HOST));
            is_intact &= bytes == content(blob);
        }
        dprintf(STDOUT_FILENO, "%s %s\n", key.c_str(), is_intact ? "arrived" : "is wrong");
    }
};

static void release(const DeviceBlobList &list) {
    for (const Blob &blob : list.blobs) check(aclrtFree(blob.pointer));
}

int main(int, char **arguments) {
    pid_t receiver = fork();
    int device = receiver == 0;
    check(aclInit(nullptr));
    check(aclrtSetDevice(device));
    ConnectOptions options;
    options.host = "127.0.0.1";
    options.port = atoi(arguments[1]);
    HeteroClient client(options);
    check(client.Init());

    // One large blob is sent as it is. FFTS gathers small ones first.
    const Object direct[] = {{"large", 1, 5 << 20}, {"gathered", 40, 3001}};
    const Object staged{"through-host", 3, 300000};
    auto keys = [&](const Object &object) { return std::vector{arguments[2] + object.key}; };
    const int timeout_ms = 60000;
    std::vector<std::string> failed;
    int status = 0;
    if (device == 0) {
        std::vector<DeviceBlobList> held;
        for (const Object &object : direct) {
            held.push_back(object.allocate(device, true)[0]);
            check(client.DevMSet(keys(object), {held.back()}, failed));
        }
        check(client.MSetD2H(keys(staged), staged.allocate(device, true)));
        waitpid(receiver, &status, 0);
        for (const Object &object : direct) check(client.DevLocalDelete(keys(object), failed));
        for (const DeviceBlobList &list : held) release(list);
    } else {
        for (const Object &object : direct) {
            auto lists = object.allocate(device, false);
            check(client.DevMGet(keys(object), lists, failed, timeout_ms));
            check(client.DevLocalDelete(keys(object), failed));
            object.report(lists[0]);
            release(lists[0]);
        }
        auto lists = staged.allocate(device, false);
        check(client.MGetH2D(keys(staged), lists, failed, timeout_ms));
        staged.report(lists[0]);
    }
    check(client.ShutDown());
    // After a host copy, a static destructor of the client sleeps for half a minute.
    _exit(status != 0 || !failed.empty());
}
