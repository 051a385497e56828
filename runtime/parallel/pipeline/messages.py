"""What a stage tells the others of a result: its structure and its plain values, with a form for each tensor."""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from codegen.plan.errors import ShardError, first_line
from codegen.runtime.parallel.context.wrapper import is_cache
from codegen.runtime.parallel.pipeline.caches import Absent, is_counter
from codegen.runtime.parallel.pipeline.staged import Form, Staged

PLAIN = frozenset({str, int, float, bool, bytes, type(None), torch.dtype, torch.Size})


class Writer(pickle.Pickler):
    """`known` gives, by id, the number under which all ranks know an object. `made` gets the new tensors and caches.

    In a cache, a tensor is written as one that is absent.
    """

    def __init__(self, known: Mapping[int, int], is_cached: bool = False) -> None:
        self._file, self._known, self._is_cached = io.BytesIO(), known, is_cached
        self.made: list[Any] = []
        self._places: dict[int, int] = {}
        self._root: object = None
        super().__init__(self._file)
        self.fast = True  # no memo, so that equal results give equal bytes

    def message(self, value: Any, place: str) -> bytes:
        self._root = value
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise ShardError(f"cannot tell the other stages what {place} gives: {first_line(error)}") from error
        return self._file.getvalue()

    def persistent_id(self, item: Any) -> Any:
        if type(item) in PLAIN:
            return None
        if id(item) in self._known:
            return "known", self._known[id(item)]
        if isinstance(item, Staged) and not self._is_cached:
            return "staged", item.number
        if isinstance(item, Tensor) and self._is_cached:
            if type(item) is Tensor and is_counter(item):
                return "counter", item.tolist(), item.dtype, item.device
            return "absent", tuple(item.shape), item.dtype, item.device
        if isinstance(item, Tensor):
            return "new", self._place(item), *Form.of(item)
        if isinstance(item, torch.device):  # each rank has its own
            return "device", item.type
        if isinstance(item, type):
            is_importable = getattr(sys.modules.get(item.__module__), item.__qualname__, None) is item
            return None if is_importable else ("class", item.__module__, item.__qualname__)
        if not self._is_cached and is_cache(item):
            return "cache", self._place(item), Writer({}, True).message(item, "its cache")
        return None

    def _place(self, item: Any) -> int:
        if self._places.setdefault(id(item), len(self.made)) == len(self.made):
            self.made.append(item)
        return self._places[id(item)]


class Reader(pickle.Unpickler):
    """`made` is the writer's, on the rank that wrote the message."""

    def __init__(
        self,
        message: bytes,
        known: list[Any] | None = None,
        staged: Mapping[int, Tensor] | None = None,
        make: Callable[[Form, Tensor | None], Tensor] | None = None,
        made: list[Any] | None = None,
    ) -> None:
        super().__init__(io.BytesIO(message))
        self._known, self._staged, self._make, self._made = known or [], staged or {}, make, made
        self._new: dict[int, Any] = {}

    def persistent_load(self, key: Any) -> Any:
        match key:
            case "known", number:
                return self._known[number]
            case "staged", number:
                return self._staged[number]
            case "counter", values, dtype, device:
                return torch.tensor(values, dtype=dtype, device=device)
            case "absent", *form:
                return Absent.of(*form)
            case "device", kind:
                return torch.empty(0, device=kind).device
            case "class", module, name:
                return _class_named(module, name)
            case "cache", place, message if place not in self._new:
                self._new[place] = self._made[place] if self._made else Reader(message).load()
            case "new", place, *form if place not in self._new:
                assert self._make is not None
                self._new[place] = self._make(Form(*form), self._made[place] if self._made else None)
        return self._new[key[1]]


@functools.cache
def _class_named(module: str, name: str) -> type:
    """One that no import reaches, as one defined in a function. The newest counts."""

    def classes(base: type) -> Iterator[type]:
        subclasses: list[type] = type.__subclasses__(base)
        for cls in subclasses:
            yield cls
            yield from classes(cls)

    found = [cls for cls in classes(object) if (getattr(cls, "__module__", ""), cls.__qualname__) == (module, name)]
    if not found:
        raise ShardError(f"another stage gives a {module}.{name}, and this rank has no such class")
    return found[-1]
