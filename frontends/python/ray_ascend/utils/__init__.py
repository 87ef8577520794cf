"""Helpers for the store, under the names that Huawei's package gives them."""

from .yr_utils import cleanup_yr_resources, start_etcd

__all__ = ["cleanup_yr_resources", "start_etcd"]
