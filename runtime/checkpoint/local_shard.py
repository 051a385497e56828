"""What a state dict holds for a sharded tensor: the full tensor's shape, and this rank's values."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.pickles import must_gather
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.spec import ShardSpec, is_distributed, local_part

_PICKLE_VERSION = 1
_ADVICE = (
    "on every rank, call codegen.save_pretrained(model, folder), codegen.full_state_dict(model) "
    "or torch.distributed.checkpoint.save"
)
_COPIES = frozenset("detach detach_ alias clone _to_copy copy_ zero_ empty_like zeros_like _pin_memory".split())
_TESTS = frozenset("equal allclose all any".split())


class LocalShard(Tensor):
    """torch.distributed.checkpoint reads and writes it in place. It can be copied, cast, compared and changed
    element by element. Whatever would take it for the full tensor raises."""

    local: Tensor
    spec: ShardSpec
    own_sibling: str | None = None  # an optimizer's entry beside this one that cannot be gathered
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: Tensor, spec: ShardSpec) -> "LocalShard":
        shard = Tensor._make_wrapper_subclass(cls, spec.shape, dtype=local.dtype, device=local.device)
        shard.local, shard.spec = local, spec
        return shard

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        spec = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)).spec
        if name == "new_empty" and tuple(args[1]) == spec.shape:  # how async_save makes its copy
            return cls(func(args[0].local, args[0].local.shape, **kwargs), spec)
        in_place = func._schema.is_mutable
        is_test = name in _TESTS and func._overloadname == "default"
        known = is_test or name in _COPIES or torch.Tag.pointwise in func.tags
        if not known and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not known or (in_place and not isinstance(kwargs.get("out", args[0]), cls)):
            raise _not_full(f"{name} needs")

        def own(tensor: Tensor) -> Tensor:
            if isinstance(tensor, cls) or tensor.shape == spec.shape:
                return _local_values(tensor, spec, name)
            return tensor if tensor.dim() == 0 else spec.shard(tensor.expand(spec.shape))

        result = func(*tree_map_only(Tensor, own, args), **tree_map_only(Tensor, own, kwargs))
        if in_place:
            return kwargs.get("out", args[0])
        return result if is_test else tree_map_only(Tensor, lambda local: cls(local, spec), result)

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.local)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__(without_copies=True)
        ]

    def __create_chunk_list__(self, without_copies: bool = False) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(torch.Size(span.start for span in box), torch.Size(boxes.sizes(box)))
            for box, _ in self.spec.parts(without_copies)
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        places = {tuple(span.start for span in box): local for box, local in self.spec.parts()}
        return boxes.view(self.local, places[tuple(index.offset)])

    def gathered(self) -> Tensor:
        """The full tensor. All ranks must call this."""
        held = self.local
        if self.spec.splits:  # a state dict may have been moved to the CPU
            held = held.to(self.spec.splits[0][0].device_type)
        return self.spec.gather(self.spec.as_held(held))

    def untyped_storage(self) -> Any:
        raise _not_full("writing it to a file needs")

    def numpy(self, *, force: bool = False) -> Any:
        raise _not_full("numpy needs")

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalShard":
        return LocalShard(copy.deepcopy(self.local, memo), self.spec)

    def __copy__(self) -> "LocalShard":
        return LocalShard(self.local, self.spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if must_gather(self.spec, self.own_sibling):
            return self.gathered().cpu().__reduce_ex__(protocol)
        return _as_shard(self)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"LocalShard(of {list(self.shape)}, local={self.local!r})"


def _as_shard(shard: LocalShard) -> Any:
    return restore_shard, (_PICKLE_VERSION, shard.local, shard.spec.shape, shard.spec.ranges)


def restore_shard(version: int, local: Tensor, shape: Any, ranges: Any) -> LocalShard:
    """Stored pickles name this function and this module, so neither may move."""
    if version != _PICKLE_VERSION:
        raise CheckpointError(f"this shard has format version {version}; upgrade parallel-codegen to read it")
    return LocalShard(local, ShardSpec(shape, ranges, local.dtype))


def to_held(value: Any, spec: ShardSpec, name: str) -> Any:
    """A loaded shard or full tensor, as this rank holds it. Anything else is left for torch to judge."""
    if isinstance(value, LocalShard) or (isinstance(value, Tensor) and value.shape == spec.shape):
        return spec.as_held(_local_values(value, spec, name))
    return value


def _local_values(value: Any, spec: ShardSpec, name: str) -> Tensor:
    if not isinstance(value, LocalShard):
        return spec.shard(value.full_tensor() if is_distributed(value) else local_part(value))
    if value.spec != spec:
        raise CheckpointError(
            f"{name}: this is the shard of another rank or another plan; "
            "only torch.distributed.checkpoint and full tensors can move between them"
        )
    return value.local


def _not_full(who_needs: str) -> CheckpointError:
    return CheckpointError(f"this state dict entry is one rank's shard, and {who_needs} the full tensor; {_ADVICE}")


torch.serialization.add_safe_globals([restore_shard])
ForkingPickler.register(LocalShard, _as_shard)  # for the rank's own child process, such as that of async_save
