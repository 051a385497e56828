"""torch.distributed.checkpoint's save, such that a kill or a full disk leaves the previous checkpoint intact."""

import contextlib
import dataclasses
import os
import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from codegen.plan.errors import CheckpointError, first_line
from codegen.runtime.checkpoint.draft import sync
from codegen.runtime.checkpoint.replicated import require_replicated, with_shards
from codegen.runtime.sharding.mesh_group import MeshGroup

_METADATA = ".metadata"


def save_state(state: dict[str, Any], folder: Path) -> None:
    if dist.is_initialized():
        job = MeshGroup.of_job()
        job.meet("save_state")
        require_replicated(with_shards(state), job, f"save to {folder}")
    writer = _Writer(folder)
    try:
        dcp.save(state, storage_writer=writer)
    except dcp.CheckpointException as error:  # which `except Exception` would not catch
        writer.remove_unused()
        if dist.is_initialized():
            job.gather(None)  # so that the room is free again on return
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"cannot save to {folder} on rank {rank}: {first_line(cause)}") from error


class _Replacing(FileSystem):
    """torch removes the old metadata before it renames the new. The rename alone replaces it in one step."""

    def rm_file(self, path: str | os.PathLike[str]) -> None:
        pass

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        sync(Path(path))  # torch syncs it while its last bytes are still in a buffer
        super().rename(path, new_path)


class _Writer(dcp.FileSystemWriter):
    """Each save's data files have names of their own, and the metadata says which count."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.fs, self._folder = _Replacing(), folder

    def prepare_local_plan(self, plan: Any) -> Any:
        self.fs.mkdir(self.path)  # without torch's warning that a checkpoint is overwritten
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        self.remove_unused()
        tag, plans = uuid.uuid4().hex[:12], super().prepare_global_plan(plans)
        prefixes = (dataclasses.replace(p.storage_data, prefix=f"{p.storage_data.prefix}{tag}_") for p in plans)
        return [dataclasses.replace(plan, storage_data=prefix) for plan, prefix in zip(plans, prefixes, strict=True)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            written = super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save answers a full disk with "unexpected pos".
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        for name in {result.storage_data.relative_path for result in written.wait()}:
            sync(self._folder / name)
        return written

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        used = {result.storage_data.relative_path for of_rank in results for result in of_rank}
        if unseen := sorted(name for name in used if not (self._folder / name).is_file()):
            raise CheckpointError(
                f"another rank wrote {unseen[0]} elsewhere; give all ranks one folder on a shared disk"
            )
        super().finish(metadata, results)
        sync(self._folder)
        for file in self._folder.glob("__*.distcp"):
            if file.name not in used:
                file.unlink()

    def remove_unused(self) -> None:
        """The files of saves that failed or were killed. If the metadata cannot be read, any file may be in use."""
        if dist.is_initialized() and dist.get_rank():
            return
        with contextlib.suppress(Exception):
            stored = dcp.FileSystemReader(self._folder).read_metadata() if (self._folder / _METADATA).exists() else None
            used = {place.relative_path for place in stored.storage_data.values()} if stored else set()
            for file in (*self._folder.glob("__*_*_*.distcp"), *self._folder.glob(f"{_METADATA}.tmp")):
                if file.name not in used:
                    file.unlink()
