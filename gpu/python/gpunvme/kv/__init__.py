"""A store for KV caches, and its adapters: gpunvme.kv.vllm and gpunvme.kv.lmcache."""

from ._store import Store

__all__ = ["Store"]
