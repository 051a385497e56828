"""What a pickle gets of a shard: the full tensor, unless each rank is writing a file of its own."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch.distributed as dist

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.draft import sync
from codegen.runtime.checkpoint.holders import groups_of, meet_holders
from codegen.runtime.sharding.modules import setting
from codegen.runtime.sharding.spec import ShardSpec
from codegen.runtime.transport.process_group import gathered_over

_ADVICE = "call it on every rank, or call state = codegen.full_state_dict(model) on every rank and save that on one"
_current: ContextVar["_Archive | None"] = ContextVar("archive", default=None)


def must_gather(spec: ShardSpec, own_sibling: str | None) -> bool:
    """Raises unless the ranks with the other shards are pickling them too."""
    if not (groups := groups_of([spec])):
        return False
    if (archive := _current.get()) is None:
        meet_holders([spec], "pickle on a state dict", _ADVICE)
        return True
    if groups not in archive.gathers:
        meet_holders([spec], "torch.save", _ADVICE)
        files = list(gathered_over(groups, archive.file).values())
        archive.gathers[groups] = None in files or len(set(files)) < len(files)
    if own_sibling and archive.file and archive.gathers[groups]:
        raise CheckpointError(
            f"each rank has its own {own_sibling.partition('@')[0]}, so one file cannot hold this optimizer's state; "
            "give each rank a file of its own, or call codegen.save_state"
        )
    return archive.gathers[groups]


@contextlib.contextmanager
def open_archive(original: Callable[..., Any], name_or_buffer: Any) -> Iterator[Any]:
    """For `torch.save`, which would empty the file before it has pickled anything."""
    with contextlib.ExitStack() as stack:
        archive = _Archive(original, name_or_buffer, stack)
        with setting(_current, archive):
            yield archive
        archive.opened()


class _Archive:
    """Stands in for torch's writer, and opens that at the first record."""

    def __init__(self, open_writer: Callable[..., Any], target: Any, stack: contextlib.ExitStack) -> None:
        self.gathers: dict[tuple[dist.ProcessGroup, ...], bool] = {}
        self._open_writer, self._target, self._stack = open_writer, target, stack
        self._writer = None

    @property
    def file(self) -> Path | None:
        """None for a stream or a device, whose bytes may go anywhere."""
        name = self._target if self._is_named else getattr(self._target, "name", None)
        if not isinstance(name, str | os.PathLike) or (os.path.exists(name) and not os.path.isfile(name)):
            return None
        return Path(name).resolve()

    @property
    def _is_named(self) -> bool:
        return isinstance(self._target, str | os.PathLike)

    def opened(self) -> Any:
        if self._writer is None:
            target = self._target
            if self.gathers and self._is_named and (file := self.file):
                target = os.fspath(self._stack.enter_context(_replacing(file)))
            self._writer = self._stack.enter_context(self._open_writer(target))
        return self._writer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.opened(), name)


@contextlib.contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    """Several ranks may be writing this file, and each gives it all its bytes at once."""
    partial = file.with_name(f".{file.name}.{dist.get_rank()}.partial")
    try:
        yield partial
        sync(partial)
        if file.exists():
            shutil.copymode(file, partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
