"""Loading a checkpoint, of which each rank reads only its own shards."""

from contextvars import ContextVar

# While it is set, transformers loads as ever, but from tensors whose values are still on the disk.
reads_are_deferred = ContextVar("reads_are_deferred", default=False)
