"""Starting, describing and removing a Ray job's store."""

import json
import os
from typing import Any

from .._store import is_external, stop_store
from ..errors import InvalidInputError, UnsupportedError
from ._etcd import start_etcd

__all__ = [
    "cleanup_yr_resources",
    "ensure_yr_backend_initialized",
    "get_yr_backend_info",
    "start_etcd",
]


def cleanup_yr_resources() -> None:
    """The same as `ray_ascend.stop_store`."""
    stop_store()


def ensure_yr_backend_initialized(
    init_mode: str | None = None,
    worker_port: int | None = None,
    worker_args: str | None = None,
    etcd_address: str | None = None,
    metastore_port: int | None = None,
) -> dict[str, Any]:
    """Gives every node a datasystem worker, and describes the store.

    The arguments take the place of the `YR_DS_` variables, unless the job has a store already.
    """
    from .. import _job_store

    mode = init_mode or os.environ.get("YR_DS_INIT_MODE", "").strip() or "metastore"
    etcd = etcd_address or os.environ.get("YR_DS_ETCD_ADDRESS", "").strip()
    head = _job_store.find_head()
    if is_external() or (head is not None and not _job_store.is_pythons(head)):
        raise UnsupportedError(
            "Python did not start this job's store. Call `start_store` to use it"
        )
    if head is None:
        if mode not in ("metastore", "etcd") or (mode == "etcd" and not etcd):
            raise InvalidInputError(
                f"the mode is {mode!r}. Give metastore, or etcd and its address"
            )
        etcd_in_use = etcd if mode == "etcd" else None
        head = _job_store.head(worker_port, metastore_port, etcd_in_use, worker_args or "")

    store = _job_store.answer(head.cover_all_nodes.remote())
    options = json.loads(store["options"])
    return {
        "init_mode": "metastore" if store["metastore"] else "etcd",
        "worker_args": " ".join(options["arguments"]),
        "etcd_address": options["cluster"].get("Etcd", {}).get("address"),
        "metastore_address": store["metastore"],
        "node_worker_addresses": store["addresses"],
    }


def get_yr_backend_info() -> dict[str, Any]:
    """The same as `ensure_yr_backend_initialized()`."""
    return ensure_yr_backend_initialized()
