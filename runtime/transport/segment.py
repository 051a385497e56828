"""Memory without a name in any file system: the kernel frees it when the last rank is gone."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def create(token: str, length: int) -> Iterator[str]:
    """Yield a path at which this user's processes can map a new zeroed segment until the block ends."""
    descriptor = os.memfd_create(f"codegen-{token}")
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, length)  # a shortage is an error now rather than SIGBUS later
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def attach(path: str, token: str, length: int) -> mmap.mmap:
    if not os.readlink(path).startswith(f"/memfd:codegen-{token}"):
        raise OSError(f"{path} is not this group's segment")
    with open(path, "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), length)
