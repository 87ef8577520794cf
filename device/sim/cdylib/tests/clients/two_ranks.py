"""Two processes run collectives through pyhccl, and print what arrived."""

import ctypes
import multiprocessing
import os
import sys
from ctypes import byref, c_int32, c_size_t, c_void_p

import pyhccl

INT32 = pyhccl.HCCL_DATA_TYPE_INT32
TO_DEVICE, TO_HOST = 1, 2


def check(code):
    assert int(code) == 0, code


def result(outcome):
    check(outcome[0])
    return outcome[1]


class Device:
    """pyhccl has no ACL bindings."""

    def __init__(self, index):
        self.acl = ctypes.CDLL("libascendcl.so")
        self.stream = c_void_p()
        check(self.acl.aclInit(None))
        check(self.acl.aclrtSetDevice(index))
        check(self.acl.aclrtCreateStream(byref(self.stream)))

    def upload(self, values):
        buffer, size = c_void_p(), c_size_t(4 * len(values))
        check(self.acl.aclrtMalloc(byref(buffer), size, 0))
        check(self.acl.aclrtMemcpy(buffer, size, (c_int32 * len(values))(*values), size, TO_DEVICE))
        return buffer.value

    def download(self, buffer, count):
        values, size = (c_int32 * count)(), c_size_t(4 * count)
        check(self.acl.aclrtSynchronizeStream(self.stream))
        check(self.acl.aclrtMemcpy(values, size, c_void_p(buffer), size, TO_HOST))
        return list(values)


def run(rank, mailbox):
    device = Device(rank)
    if rank == 0:
        root = result(pyhccl.HcclGetRootInfo())
        mailbox.put(root.internal)
    else:
        root = pyhccl.HcclRootInfo()
        root.internal = mailbox.get()
    config = pyhccl.HcclCommConfig()
    pyhccl.HcclCommConfigInit(config)
    comm = result(pyhccl.HcclCommInitRootInfoConfig(2, root, rank, config))

    stream = device.stream.value
    own = device.upload([[1, 2], [10, 20]][rank])
    total, gathered = device.upload([0] * 2), device.upload([0] * 4)
    check(pyhccl.HcclAllReduce(own, total, 2, INT32, pyhccl.HCCL_REDUCE_SUM, comm, stream))
    check(pyhccl.HcclAllGather(own, gathered, 2, INT32, comm, stream))
    check(pyhccl.HcclBroadcast(own, 2, INT32, 1, comm, stream))
    check(pyhccl.HcclBarrier(comm, stream))
    line = (
        f"rank {result(pyhccl.HcclGetRankId(comm))} of {result(pyhccl.HcclGetRankSize(comm))}: "
        f"sum {device.download(total, 2)}, gathered {device.download(gathered, 4)}, "
        f"broadcast {device.download(own, 2)}\n"
    )
    os.write(sys.stdout.fileno(), line.encode())
    check(pyhccl.HcclCommDestroy(comm))


if __name__ == "__main__":
    mailbox = multiprocessing.SimpleQueue()
    peer = multiprocessing.Process(target=run, args=(1, mailbox), daemon=True)
    peer.start()
    run(0, mailbox)
    peer.join()
    sys.exit(peer.exitcode)
