"""The worker's side of `weight_transfer_config={"backend": "ray_ascend"}`.

A whole reload happens within `update_weights`, and only once the version has passed every check.
vLLM 0.23 and 0.24 have another interface, in which their worker starts and finishes the reload.
"""

import atexit
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..errors import Error, InvalidInputError, UnsupportedError
from . import _versions
from ._options import InitInfo, UpdateInfo, parse

_versions.check()

from vllm.distributed.weight_transfer import base  # noqa: E402

from ._reload import OwnReload, Reload, turn_experts_back  # noqa: E402
from ._updater import Updater  # noqa: E402

_INTACT = "Nothing was written: the old weights are intact"
_SPOILT = "The old weights are NOT intact: the engine must not serve until an update succeeds"
_DISCARDS_WEIGHTS = 2
_WORKER_RELOADS = not hasattr(base.WeightTransferEngine, "start_weight_update")


class Engine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._worker = _calling_worker()
        if _WORKER_RELOADS and self._worker is None:
            raise UnsupportedError("with this vLLM, only its own workers can make the back end")
        _check_experts_stay(self.parallel_config, self._worker)
        # vllm-ascend would otherwise refuse its internal format only at the first update.
        getattr(self._worker, "_check_nz_disabled", lambda: None)()
        if _WORKER_RELOADS:
            self._reload = Reload(self.model, self._worker.model_config, self._worker.device)
        else:
            self._reload = OwnReload(self.model, self.model_config, self.device)
        self._info, self._is_spoilt = InitInfo(), False
        self._updater: Updater | None = None
        # Whether it has no real weights until the next update.
        self._is_empty = False
        if self._worker is not None:
            self._is_empty = self._worker.vllm_config.load_config.load_format == "dummy"
            self._worker.sleep = functools.partial(self._sleep, self._worker.sleep)
        # The last to be registered runs first, so before torch_npu finalizes ACL.
        atexit.register(self.shutdown)

    # A bad request is passed on as it is, to be refused where only one worker raises.
    def parse_init_info(self, given: dict[str, Any]) -> Any:
        return given

    def parse_update_info(self, given: dict[str, Any]) -> Any:
        return SimpleNamespace(given=given, update_kind="dense")

    def init_transfer_engine(self, given: dict[str, Any]) -> None:
        try:
            info = parse(InitInfo, given)
            self._updater, self._info = Updater(info.name, info.timeout, self._reload), info
        except Error:
            if self._reports_failures():
                raise

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, request: Any, load_weights: Any = None) -> None:
        self._updater = updater = self._updater or Updater(
            self._info.name, self._info.timeout, self._reload
        )
        updater.is_spoilt = self._is_spoilt
        turn_experts_back(self.model)
        try:
            if load_weights not in (None, self.model.load_weights):
                raise InvalidInputError("start the update with `is_checkpoint_format=True`")
            self._update(updater, parse(UpdateInfo, request.given))
            self._is_empty = False
        except Error as error:
            is_unfit = updater.is_spoilt or self._is_empty
            self._end_failed_update(is_unfit)
            if self._reports_failures():
                state = _SPOILT if is_unfit else _INTACT
                failure = f"cannot update to the weights {updater.name!r}: {error}. {state}"
                raise type(error)(failure) from error
        finally:
            self._is_spoilt = updater.is_spoilt

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._updater = None

    @staticmethod
    def trainer_send_weights(*_: Any) -> None:
        raise UnsupportedError("with this vLLM, trainers publish or send by `ray_ascend.Weights`")

    def _sleep(self, sleep: Callable[[int], Any], level: int = 1) -> Any:
        self._is_empty |= level == _DISCARDS_WEIGHTS
        return sleep(level)

    def _update(self, updater: Updater, info: UpdateInfo) -> None:
        if info.workers is None:
            updater.pull(info.version)
            return
        parallel, own = self.parallel_config, self._info.first_worker + self._rank()
        # With that launcher, the ranks run through all the data-parallel engines already.
        if parallel.distributed_executor_backend != "external_launcher":
            own += parallel.data_parallel_index * parallel.world_size
        updater.receive(info.version, own, info.workers)

    def _rank(self) -> int:
        return int(self.parallel_config.rank % self.parallel_config.world_size)

    def _reports_failures(self) -> bool:
        """vLLM's executor stops reading the workers' replies at the first that is a failure, and
        would take the rest for replies to its next call. So only the last worker raises."""
        parallel = self.parallel_config
        is_read_in_turn = parallel.distributed_executor_backend in ("mp", "ray")
        is_last = self._rank() == parallel.world_size - 1
        return is_last or not is_read_in_turn or self._worker is None

    def _end_failed_update(self, is_spoilt: bool) -> None:
        """A worker that raises ends its update by itself, but then counts as not ready. An older
        one would also stay in its reload."""
        stays_unready = is_spoilt and self._reports_failures() and not _WORKER_RELOADS
        if self._worker is not None and not stays_unready:
            self._worker.finish_weight_update()


def _check_experts_stay(parallel: Any, worker: Any) -> None:
    for_ascend = worker.vllm_config.additional_config if worker else {}
    balancing = for_ascend.get("eplb_config", {}) if isinstance(for_ascend, dict) else {}
    if parallel.enable_eplb or balancing.get("dynamic_eplb"):
        raise UnsupportedError(
            "vLLM loads each expert where it first was, so an update would be wrong once the "
            "experts have been rebalanced. Turn expert load balancing off"
        )


def _calling_worker() -> Any:
    """vLLM does not tell its back end which worker makes it."""
    frame = inspect.currentframe()
    while frame is not None:
        if hasattr(caller := frame.f_locals.get("self"), "init_weight_transfer_engine"):
            return caller
        frame = frame.f_back
    return None
