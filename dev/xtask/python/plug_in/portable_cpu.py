"""vLLM's CPU platform, with the kernels that `install_vllm.py` compiles."""

import sys
from pathlib import Path
from typing import Any


def name() -> str:
    return f"{__name__}.Platform"


def __getattr__(wanted: str) -> Any:
    """vLLM calls `name` while it is itself being imported, so the class is made later."""
    if wanted != "Platform":
        raise AttributeError(wanted)
    import torch
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):  # type: ignore[misc]
        @classmethod
        def get_cpu_architecture(cls) -> Any:
            # On x86 it would use oneDNN and triton.
            return CpuArchEnum.OTHER

        @classmethod
        def import_kernels(cls) -> None:
            torch.ops.load_library(str(Path(__file__).with_name("portable_cpu_kernels.so")))

        @classmethod
        def set_additional_forward_context(cls, *_: Any, **__: Any) -> dict[str, Any]:
            # vLLM 0.23's portable experts make their activation at each step, which fails there.
            old = sys.modules.get("vllm.model_executor.layers.fused_moe.cpu_fused_moe")
            if old is not None:
                old._CPU_MOE_ACT_FN[old.MoEActivation.SILU] = old.SiluAndMul.forward_native
            return {}

    Platform.__qualname__ = wanted
    return globals().setdefault(wanted, Platform)
