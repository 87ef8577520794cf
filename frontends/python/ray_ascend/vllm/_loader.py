"""`load_format="ray_ascend"`: a new engine starts from a published version, and reads no file."""

from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ..errors import Error, UnsupportedError
from . import _versions
from ._options import LoadOptions, parse


class Loader(BaseModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        _versions.check()
        super().__init__(load_config)

    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        from ._reload import Reload
        from ._updater import Updater

        if model_config.runner_type == "draft":
            raise UnsupportedError("a draft model needs files. Give it a `draft_load_config`")
        options = parse(LoadOptions, self.load_config.model_loader_extra_config or {})
        device = next(model.parameters()).device
        reload = Reload(model, model_config, device)
        try:
            Updater(options.name, options.timeout, reload).pull(options.version)
        except Error as error:
            raise type(error)(f"cannot start from the weights {options.name!r}: {error}") from error
