"""Decoding over a KV cache of which each rank keeps its share. See docs/sharded-decoding.md."""

from codegen.runtime.parallel.context.decode.executor import usage
from codegen.runtime.parallel.context.decode.view import CacheView

__all__ = ["CacheView", "usage"]
