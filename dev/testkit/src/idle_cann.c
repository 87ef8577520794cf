/* ACL and HCCL for one device on which all work is done at once. Arguments that are not
   named are ignored, which both supported calling conventions allow. */
#include <stddef.h>
#include <stdint.h>

#define SUCCEEDS(name) int name(void) { return 0; }
#define MAKES(name) int name(void **handle) { *handle = &object; return 0; }

static char object;
static uintptr_t next_address = (uintptr_t)1 << 40;

const char *aclrtGetSocName(void) { return "Ascend910B3"; }
int aclrtGetDeviceCount(uint32_t *count) { *count = 1; return 0; }
int aclrtQueryEventStatus(void *event, int *status) { *status = 1; return 0; }

int aclrtMalloc(void **address, size_t size) {
    *address = (void *)next_address;
    next_address += size;
    return 0;
}

int HcclCommInitRootInfo(uint32_t size, void *root, uint32_t rank, void **comm) {
    *comm = &object;
    return 0;
}

MAKES(aclrtGetCurrentContext)
MAKES(aclrtCreateStream)
MAKES(aclrtCreateEventExWithFlag)

SUCCEEDS(aclInit)
SUCCEEDS(aclrtSetDevice)
SUCCEEDS(aclrtSetCurrentContext)
SUCCEEDS(aclrtMemcpyAsync)
SUCCEEDS(aclrtRecordEvent)
SUCCEEDS(aclrtSynchronizeStreamWithTimeout)
SUCCEEDS(aclrtDestroyEvent)
SUCCEEDS(aclrtDestroyStreamForce)
SUCCEEDS(HcclGetRootInfo)
SUCCEEDS(HcclCommDestroy)
SUCCEEDS(HcclAllReduce)
SUCCEEDS(HcclBroadcast)
SUCCEEDS(HcclReduce)
SUCCEEDS(HcclAllGather)
SUCCEEDS(HcclReduceScatter)
SUCCEEDS(HcclBatchSendRecv)
SUCCEEDS(HcclSend)
