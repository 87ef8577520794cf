"""The Ray actors of several test files."""

import os

import ray
import torch

import ray_ascend
from support import describe_all, pattern, zoo


class Member:
    def __init__(self, uses_hccl=False):
        if uses_hccl:
            ray_ascend.register_hccl_tensor_transport()

    def call(self, function, *arguments):
        return function(*arguments)

    def pid(self):
        return os.getpid()

    def zoo(self):
        return zoo()

    def pattern(self, seed, size):
        return pattern(seed, size)

    def unusual(self):
        quantized = torch.quantize_per_tensor(torch.arange(3.0), 0.5, 0, torch.qint8)
        meta = torch.empty(2, 3, device="meta")
        return [torch.eye(3).to_sparse(), torch.arange(4), quantized, meta]

    def plain_forms(self, tensors):
        sparse, dense, quantized, meta = tensors
        forms = sparse.to_dense().tolist(), dense.tolist(), quantized.dequantize().tolist()
        return *forms, sparse.is_sparse, meta.is_meta, tuple(meta.shape)

    def describe_and_overwrite(self, tensors):
        described = describe_all(tensors)
        for tensor in tensors.values():
            tensor.data.view(-1).view(torch.uint8).fill_(1)
        return described


UNUSUAL_FORMS = (torch.eye(3).tolist(), [0, 1, 2, 3], [0, 1, 2], True, True, (2, 3))


def member(*arguments, npu=None, **options):
    if npu is not None:
        # Ray would empty the list of an actor that asks for no NPU.
        options["runtime_env"] = {
            "env_vars": {
                "RAY_ASCEND_SIM": "4",
                "ASCEND_RT_VISIBLE_DEVICES": str(npu),
                "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",
            }
        }
    remote = ray.remote(num_cpus=0, enable_tensor_transport=True)(Member)
    return remote.options(**options).remote(*arguments)
