"""vLLM's reload, which gives a model its checkpoint's layout and later reworks it for serving."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader import reload

from .._model import own_tensors


class Reload:
    """For a model that is in its checkpoint's layout already, and that vLLM itself will rework."""

    # A layer that has been loaded may have been reworked already.
    can_start_over = False

    def __init__(self, model: Any, config: Any, device: Any) -> None:
        self.model, self.config, self.device = model, config, device

    def can_plan(self) -> bool:
        return False

    def start(self) -> None:
        pass

    def finish(self) -> None:
        pass

    def undone_if_it_fails(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _snapshot(self) -> Callable[[], None]:
        """Gives what undoes all that follows, but for writes to the tensors' memory."""
        modules = list(self.model.modules())
        tensors = [(one, one.data) for module in modules for _, one in own_tensors(module)]
        kinds = ("_parameters", "_buffers", "_non_persistent_buffers_set")
        collections = [vars(module)[kind] for module in modules for kind in kinds]
        saved = [(one, one.copy()) for one in (*collections, *(vars(one) for one, _ in tensors))]

        def undo() -> None:
            for collection, contents in saved:
                collection.clear()
                collection.update(contents)
            for tensor, data in tensors:
                tensor.data = data

        return undo

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        undo = self._snapshot()
        try:
            yield
        finally:
            undo()


class OwnReload(Reload):
    """One that the back end starts and finishes: direct where vLLM can, and otherwise layerwise."""

    can_start_over = True

    def __init__(self, model: Any, config: Any, device: Any) -> None:
        super().__init__(model, config, device)
        for module in model.modules() if device.type == "cpu" else ():
            if hasattr(method := getattr(module, "quant_method", None), "unquantized_backend"):
                _pack_experts_at_every_load(method)

    def can_plan(self) -> bool:
        if not hasattr(reload, "plan_loads") or self.device.type not in ("cpu", "npu"):
            return False
        try:
            reload.check_plannable(self.model)
        except RuntimeError:
            return False
        return True

    def start(self) -> None:
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self.model)

    def finish(self) -> None:
        with torch.no_grad():
            if hasattr(reload, "finish_reload"):
                reload.finish_reload(self.model, self.config, self.device)
            else:
                reload.finalize_layerwise_reload(self.model, self.config)

    @contextlib.contextmanager
    def undone_if_it_fails(self) -> Iterator[None]:
        undo = self._snapshot()
        try:
            yield
        except BaseException:
            undo()
            raise

    def _snapshot(self) -> Callable[[], None]:
        restore_tensors = super()._snapshot()

        def undo() -> None:
            restore_tensors()
            for module in self.model.modules():
                reload.layerwise.get_layerwise_info(module).reset()

        return undo


@contextlib.contextmanager
def keeping_parameters(model: Any) -> Iterator[None]:
    """A loader may make a parameter anew, after which vLLM would refuse the next direct reload."""
    before = [(module._parameters, module._parameters.copy()) for module in model.modules()]
    yield
    for held, olds in before:
        for name, old in olds.items():
            if hasattr(old, "_ckpt") and held.get(name, old) is not old:
                held[name] = old.copy_(held[name])


def served_parameters(module: Any) -> dict[str, Any]:
    """Those that a module computes with, while a layerwise reload has put others in their place."""
    kept = reload.layerwise.get_layerwise_info(module).kernel_tensors
    return {} if kept is None else kept[0]


def turn_experts_back(model: Any) -> None:
    """Waking vllm-ascend 0.23 leaves its experts transposed, and the reload can't fill those."""
    for served in map(served_parameters, model.modules()):
        for name in served.keys() & {"w13_weight", "w2_weight"}:
            if not served[name].is_contiguous() and served[name].mT.is_contiguous():
                served[name].data = served[name].mT


def _pack_experts_at_every_load(method: Any) -> None:
    """vLLM's CPU kernel reads experts in a packed order, but vLLM packs them only when it makes
    that kernel. So after a reload it would compute nonsense."""
    rework = method.process_weights_after_loading

    def rework_with_new_kernel(layer: Any) -> None:
        method.moe_kernel = None
        rework(layer)

    method.process_weights_after_loading = rework_with_new_kernel
