"""While reads are deferred, transformers loads as ever, but from tensors whose values are still on the disk."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

reads_are_deferred = ContextVar("reads_are_deferred", default=False)


@contextlib.contextmanager
def deferring_reads() -> Iterator[None]:
    token = reads_are_deferred.set(True)
    try:
        yield
    finally:
        reads_are_deferred.reset(token)
