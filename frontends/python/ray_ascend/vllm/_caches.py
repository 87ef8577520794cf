"""vLLM keeps what the old weights computed, and would answer later prompts from it.

Those caches belong to the engine's core, which no back end can reach. So this wraps the call by
which the core has its workers finish an update.
"""

import functools
from typing import Any

from ..errors import Error

_STALE = (
    "the new weights are in place, but the KV connector has kept what the old ones computed. "
    "Update again once its transfers have ended, and do not serve until then"
)


def clear_after_updates(core_class: Any, backend: str) -> None:
    call_workers = core_class.collective_rpc

    @functools.wraps(call_workers)
    def collective_rpc(core: Any, method: Any, *arguments: Any, **named: Any) -> Any:
        results = call_workers(core, method, *arguments, **named)
        transfer = getattr(core.vllm_config, "weight_transfer_config", None)
        is_update = method == "finish_weight_update" and transfer and transfer.backend == backend
        # vLLM declines while requests are paused midway, which the user has chosen to keep.
        if is_update and core.reset_prefix_cache():
            core.reset_encoder_cache()
            # A connector keeps more of it, as in host memory.
            has_connector = core.vllm_config.kv_transfer_config is not None
            if has_connector and not core.reset_prefix_cache(reset_connector=True):
                raise Error(_STALE)
        return results

    core_class.collective_rpc = collective_rpc
