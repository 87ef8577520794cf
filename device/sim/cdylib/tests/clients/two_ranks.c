/* Two processes use ACL and HCCL as a C programmer would, and print what arrived. */
#include <acl/acl.h>
#include <hccl/hccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call)                                                           \
    do {                                                                      \
        int code = (call);                                                    \
        if (code != 0) {                                                      \
            const char *text = aclGetRecentErrMsg();                          \
            fprintf(stderr, "%s gave %d: %s\n", #call, code, text ? text : ""); \
            exit(1);                                                          \
        }                                                                     \
    } while (0)

static size_t free_memory(void) {
    size_t free_bytes, total_bytes;
    CHECK(aclrtGetMemInfo(ACL_HBM_MEM, &free_bytes, &total_bytes));
    return free_bytes;
}

/* Without `exec_seconds` the communicator keeps HCCL's default timeout. */
static HcclComm join(uint32_t rank, int pipe_ends[2], int exec_seconds) {
    HcclRootInfo root;
    if (rank == 0) {
        CHECK(HcclGetRootInfo(&root));
        CHECK(write(pipe_ends[1], &root, sizeof root) != sizeof root);
    } else {
        for (size_t i = 0; i < sizeof root; i++) {
            CHECK(read(pipe_ends[0], root.internal + i, 1) != 1);
        }
    }
    HcclCommConfig config;
    HcclCommConfigInit(&config);
    config.hcclBufferSize = 16;
    if (exec_seconds) config.hcclExecTimeOut = exec_seconds;
    strcpy(config.hcclCommName, "pair");
    HcclComm comm;
    CHECK(HcclCommInitRootInfoConfig(2, &root, rank, &config, &comm));
    return comm;
}

int main(void) {
    int pipe_ends[2];
    CHECK(pipe(pipe_ends));
    pid_t child = fork();
    uint32_t rank = child == 0, peer = 1 - rank;

    aclrtStream stream;
    aclrtEvent done;
    CHECK(aclInit(NULL));
    CHECK(aclrtSetDevice(rank));
    CHECK(aclrtCreateStream(&stream));
    CHECK(aclrtCreateEventExWithFlag(&done, ACL_EVENT_SYNC));
    size_t before = free_memory();
    HcclComm comm = join(rank, pipe_ends, 0);
    size_t taken = before - free_memory();
    char name[COMM_NAME_MAX_LENGTH];
    CHECK(HcclGetCommName(comm, name));

    float *host, *device;
    size_t pair = 2 * sizeof(float);
    CHECK(aclrtMallocHost((void **)&host, 3 * pair));
    CHECK(aclrtMalloc((void **)&device, 3 * pair, ACL_MEM_MALLOC_HUGE_FIRST));
    host[0] = rank ? 10 : 1;
    host[1] = rank ? 20 : 2;
    CHECK(aclrtMemcpyAsync(device, pair, host, pair, ACL_MEMCPY_HOST_TO_DEVICE, stream));
    CHECK(HcclAllReduce(device, device + 2, 2, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm, stream));
    HcclSendRecvItem swap[] = {
        {HCCL_SEND, device, 2, HCCL_DATA_TYPE_FP32, peer},
        {HCCL_RECV, device + 4, 2, HCCL_DATA_TYPE_FP32, peer},
    };
    CHECK(HcclBatchSendRecv(swap, 2, comm, stream));
    CHECK(aclrtMemcpyAsync(host, 3 * pair, device, 3 * pair, ACL_MEMCPY_DEVICE_TO_HOST, stream));
    CHECK(aclrtRecordEvent(done, stream));
    aclrtEventRecordedStatus status;
    do CHECK(aclrtQueryEventStatus(done, &status));
    while (status != ACL_EVENT_RECORDED_STATUS_COMPLETE);
    CHECK(HcclCommDestroy(comm));

    comm = join(rank, pipe_ends, 1);
    CHECK(HcclRecv(device, 2, HCCL_DATA_TYPE_FP32, peer, comm, stream));
    printf("rank %u of %s took %zu MiB: sum %g %g, swapped %g %g, lone receive %d\n", rank, name,
           taken >> 20, host[2], host[3], host[4], host[5], aclrtSynchronizeStream(stream));

    CHECK(HcclCommDestroy(comm));
    CHECK(aclrtFree(device));
    CHECK(aclrtFreeHost(host));
    CHECK(aclrtDestroyEvent(done));
    CHECK(aclrtDestroyStream(stream));
    CHECK(aclrtResetDevice(rank));
    CHECK(aclFinalize());
    int child_status = 0;
    if (rank == 0) waitpid(child, &child_status, 0);
    return child_status != 0;
}
