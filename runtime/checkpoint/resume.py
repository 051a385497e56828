"""torch.distributed.checkpoint's save, such that a kill leaves the folder's previous checkpoint intact."""

import dataclasses
import os
import uuid
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from codegen.plan.errors import CheckpointError, first_line
from codegen.runtime.checkpoint.draft import sync


def save_state(state: dict[str, Any], folder: Path) -> None:
    try:
        dcp.save(state, storage_writer=_Writer(folder))
    except dcp.CheckpointException as error:  # which `except Exception` would not catch
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"cannot save to {folder} on rank {rank}: {first_line(cause)}") from error


class _Replacing(FileSystem):
    """torch removes the old metadata before it renames the new. The rename alone replaces it in one step."""

    def rm_file(self, path: str | os.PathLike[str]) -> None:
        pass


class _Writer(dcp.FileSystemWriter):
    """Each save's data files have names of their own, and the metadata says which count."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.fs = _Replacing()

    def prepare_local_plan(self, plan: Any) -> Any:
        self.fs.mkdir(self.path)  # without torch's warning that a checkpoint is overwritten
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        tag, plans = uuid.uuid4().hex[:12], super().prepare_global_plan(plans)
        prefixes = (dataclasses.replace(p.storage_data, prefix=f"{p.storage_data.prefix}{tag}_") for p in plans)
        return [dataclasses.replace(plan, storage_data=prefix) for plan, prefix in zip(plans, prefixes, strict=True)]

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        sync(Path(self.path))
        used = {result.storage_data.relative_path for of_rank in results for result in of_rank}
        for file in Path(self.path).glob("__*.distcp"):
            if file.name not in used:
                file.unlink()
