"""Each stage keeps its own layers of a cache. The others hold those layers' shapes and counters, and no values.

So the model's own code finds the right length in any layer, and `reorder_cache` and `crop` need no other rank.
"""

import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from codegen.plan.errors import ShardedCacheError
from codegen.runtime.parallel.pipeline.staged import Staged, running

_REMOVED = "removed from the cache"
Change = tuple[tuple[Any, ...], Any]  # the keys that lead to a place, and what is there now


class Absent(Tensor):
    """A tensor of a cache that another stage holds."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, forward = kwargs or {}, running.get()
        writes = func._schema.is_mutable
        if (forward is not None and forward.is_computing) or (writes and not isinstance(args[0], cls)):
            raise _elsewhere()
        if writes:
            return args[0]
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        device = kwargs.get("device") or first.device
        try:
            result = func(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
        except (RuntimeError, NotImplementedError) as error:
            raise _elsewhere() from error
        return tree_map(lambda t: cls.of(t.shape, t.dtype, device) if isinstance(t, Tensor) else t, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Absent.of, (tuple(self.shape), self.dtype, self.device)

    def __deepcopy__(self, memo: object) -> Tensor:
        return Absent.of(self.shape, self.dtype, self.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<a tensor of shape {list(self.shape)} on another pipeline stage>"


def _on_meta(item: Any) -> Any:
    if isinstance(item, Tensor):
        return torch.empty(item.shape, dtype=item.dtype, device="meta")
    return torch.device("meta") if isinstance(item, torch.device) else item


def _elsewhere() -> ShardedCacheError:
    return ShardedCacheError("this layer of the cache is on another pipeline stage, and this rank has only its shape")


def has_state(value: Any) -> bool:
    """Whether it is an object that a layer may write to, other than a container."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | enum.Enum)


def is_counter(tensor: Tensor) -> bool:
    """The ranks keep these alike."""
    return tensor.dim() < 2 and not tensor.is_floating_point() and not tensor.is_meta


class Snapshot:
    def __init__(self, value: Any, seen: set[int] | None = None) -> None:
        self.value, self._stamp, seen = value, _stamp(value), set() if seen is None else seen
        parts = _parts(value) if id(value) not in seen else None
        seen.update([id(value)] if parts else ())
        self._parts = None if parts is None else {key: Snapshot(part, seen) for key, part in parts.items()}

    def changes(self, place: tuple[Any, ...] = ()) -> Iterator[Change]:
        now = _parts(self.value) or {}
        for key, part in now.items() if self._parts is not None else ():
            before = self._parts.get(key)  # type: ignore[union-attr]
            if before is None or before.value is not part or before._stamp != _stamp(part):
                yield (*place, key), part
            elif before._parts is not None:
                inner = list(before.changes((*place, key)))
                yield from [((*place, key), part)] if inner and isinstance(part, tuple) else inner
        yield from (((*place, key), _REMOVED) for key in reversed(self._parts or ()) if key not in now)

    def tensors(self) -> Iterator[Tensor]:
        if isinstance(self.value, Tensor):
            yield self.value
        for part in (self._parts or {}).values():
            yield from part.tensors()


def apply(value: Any, changes: list[Change]) -> None:
    for (*steps, key), new in changes:
        holder = value
        for step in steps:
            holder = _slots(holder)[step]
        slots = _slots(holder)
        if isinstance(new, str) and new == _REMOVED:
            del slots[key]
        elif isinstance(slots, list):
            slots[key : key + 1] = [new]
        else:
            slots[key] = new


def _slots(value: Any) -> Any:
    return value if isinstance(value, list | dict) else vars(value)


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    return vars(value) if has_state(value) and not isinstance(value, nn.Module) else None


def _stamp(value: Any) -> object:
    """Changes when a tensor is written in place, or when an object gets another class, as cp gives a cache's layer."""
    if not isinstance(value, Tensor) or isinstance(value, Absent | Staged):
        return type(value)
    return value.tolist() if is_counter(value) else None if value.is_inference() else value._version
