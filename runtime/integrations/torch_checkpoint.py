"""torch.distributed.checkpoint. It reads and writes a `LocalShard` through its own protocol, but cannot gather one."""

import dataclasses
import functools
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.holders import groups_of, meet_holders
from codegen.runtime.checkpoint.local_shard import LocalShard
from codegen.runtime.checkpoint.replicated import shards_in_place, with_shards
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.collectives.guarded_tensors import spec_on
from codegen.runtime.sharding.modules import overridden
from codegen.runtime.sharding.spec import ShardSpec


def gather_state_dict(original: Callable[..., Any], state: dict[str, Any], **options: Any) -> Any:
    def gather(shard: LocalShard) -> Tensor | None:
        full = shard.gathered()
        keeps = dist.get_rank() in (options.get("ranks_only") or [dist.get_rank()])
        return (full.cpu() if options.get("cpu_offload") else full) if keeps else None

    meet_holders(_specs_in(state), "get_state_dict with full_state_dict=True")
    return original(tree_map_only(LocalShard, gather, state), **options)


def spread_state_dict(
    original: Callable[..., None],
    full_state_dict: dict[str, Any],
    local_state_dict: dict[str, Any],
    *args: Any,
    **options: Any,
) -> None:
    """For `set_state_dict` from full tensors. Each is replaced by this rank's shard as soon as it has arrived."""
    specs = {name: spec for name, held in local_state_dict.items() if (spec := _spec_of(held))}
    if not specs:
        return original(full_state_dict, local_state_dict, *args, **options)
    # torch copies into a DTensor itself, and hands over the full tensor in place of a plain one.
    arriving = _Sharding(specs, local_state_dict | dict.fromkeys(specs, torch.empty(0)))
    original(full_state_dict, arriving, *args, **options)
    kept = {name: local_state_dict[name] if name in arriving.awaited else value for name, value in arriving.items()}
    local_state_dict.clear()
    local_state_dict.update(kept)
    return None


def _spec_of(held: Any) -> ShardSpec | None:
    return held.spec if isinstance(held, LocalShard) else spec.like(held) if (spec := spec_on(held)) else None


class _Sharding(dict[str, Any]):
    """torch stores a tensor here before it is broadcast into, so it is sharded when the next one comes."""

    def __init__(self, specs: Mapping[str, ShardSpec], state: Mapping[str, Any]) -> None:
        super().__init__(state)
        self._specs, self._last, self.awaited = specs, "", set(specs)

    def __setitem__(self, name: str, value: Any) -> None:
        if name != self._last and (spec := self._specs.get(self._last)) and self[self._last].shape == spec.shape:
            super().__setitem__(self._last, LocalShard(spec.shard(self[self._last]), spec))
        self._last = name
        self.awaited.discard(name)
        super().__setitem__(name, value)


def state_to_save(original: Callable[..., Any], state_dict: Mapping[str, Any]) -> Any:
    return with_shards(original(state_dict))


def save(
    original: Callable[..., Any],
    state_dict: Mapping[str, Any],
    storage_writer: Any,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    specs = _specs_in(state_dict)
    with overridden(_writer_changes(specs, storage_writer, process_group, no_dist) if groups_of(specs) else []):
        if threading.current_thread() is threading.main_thread():  # async_save keeps nobody waiting for a late rank
            meet_holders(specs, "torch.distributed.checkpoint.save")
        return original(state_dict, storage_writer, process_group, coordinator_rank, no_dist, *args, **kwargs)


def load(
    original: Callable[..., Any],
    state_dict: Mapping[str, Any],
    storage_reader: Any,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with shards_in_place(state_dict):
        if process_group is None and not no_dist:  # a rank can read its shards alone, if torch knows that it is
            meet_holders(_specs_in(state_dict), "torch.distributed.checkpoint.load")
        return original(state_dict, storage_reader, process_group, coordinator_rank, no_dist, *args, **kwargs)


def _writer_changes(
    specs: list[ShardSpec], writer: Any, group: dist.ProcessGroup | None, no_dist: bool
) -> list[tuple[Any, str, Any]]:
    """What the writer needs to keep all shards. Refuses a save that cannot."""
    savers = [dist.get_rank()] if no_dist else dist.get_process_group_ranks(group or dist.group.WORLD)
    holders = {rank for each in groups_of(specs) for rank in dist.get_process_group_ranks(each)}
    if absent := sorted(holders - set(savers)):
        raise CheckpointError(
            f"this save would lack the shards of rank {absent[0]}; call it on every rank, without no_dist and "
            "process_group, or save codegen.full_state_dict(model)"
        )
    if getattr(getattr(writer, "serialization_format", None), "name", None) != "SAFETENSORS":
        return []
    if not getattr(writer, "save_distributed", False):
        raise CheckpointError(
            "this writer takes each rank's shards for full tensors; use HuggingFaceStorageWriter with "
            "save_distributed=True, or codegen.save_pretrained(model, folder)"
        )
    return [
        (writer, "write_data", functools.partial(_write_parts, writer.write_data, len(savers))),
        (writer, "finish", functools.partial(_finish, writer.finish, writer)),
    ]


def _specs_in(state: Mapping[str, Any]) -> list[ShardSpec]:
    return [tensor.spec for _, tensor in tensors_in(state) if isinstance(tensor, LocalShard)]


def _write_parts(write: Callable[..., Any], ranks: int, plan: Any, planner: Any) -> Any:
    """A safetensors file holds one part of a tensor, and one of two tied tensors. The others go into further files."""
    turns, seen = defaultdict(list), Counter[object]()
    for item in plan.items:
        data = planner.resolve_data(item)
        keys = item.index.fqn, data.untyped_storage().data_ptr() if isinstance(data, Tensor) else item.index.fqn
        turns[turn := max(seen[key] for key in keys)].append(item)
        for key in keys:
            seen[key] = turn + 1
    results = []
    for turn, items in turns.items():
        names = plan.storage_data | {"shard_index": plan.storage_data["shard_index"] + turn * ranks}
        results += write(dataclasses.replace(plan, items=items, storage_data=names), planner).wait()
    written: torch.futures.Future[list[Any]] = torch.futures.Future()
    written.set_result(results)
    return written


def _finish(finish: Callable[..., None], writer: Any, metadata: Any, results: list[list[Any]]) -> None:
    """torch reads every file in the folder, so the parts of an earlier save under another plan would be mixed in."""
    used = {result.storage_data.relative_path for of_rank in results for result in of_rank}
    for file in writer.fs.ls(writer.path):
        if (name := os.path.basename(file)).startswith("shard-") and name.endswith(".safetensors") and name not in used:
            writer.fs.rm_file(file)
    finish(metadata, results)
