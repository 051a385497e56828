"""The arguments of work that runs on one stage, as all ranks see them and as that stage gets them."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from codegen.runtime.collectives.containers import items_of, with_items
from codegen.runtime.parallel.pipeline.caches import has_state
from codegen.runtime.parallel.pipeline.messages import PLAIN


class Arguments:
    """`items` are the tensors, the containers that can be changed and the caches, in the same order on all ranks."""

    def __init__(self, value: Any) -> None:
        self._value, self.items = value, list[Any]()
        self.tensors: list[Tensor] = []
        self.caches: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._contents: dict[int, dict[Any, Any]] = {}
        self._given: dict[int, Any] = {}
        self._visit(value)

    def _visit(self, value: Any) -> None:
        if type(value) in PLAIN or id(value) in self._numbers:
            return
        contents = items_of(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif contents is None and has_state(value):
            self.caches.append(value)
        elif contents is None:
            return
        if not isinstance(value, tuple):
            self._numbers[id(value)] = len(self.items)
            self.items.append(value)
        for item in (contents or {}).values():
            self._visit(item)

    def on_stage(self, local: Callable[[Tensor], Tensor]) -> Any:
        """With each tensor replaced by `local`. A container that holds such a one is copied."""
        return self._convert(self._value, local)

    def _convert(self, value: Any, local: Callable[[Tensor], Tensor]) -> Any:
        """No closure, whose cycle would keep the tensors alive, so that they would pass for ones that a hook keeps."""
        if type(value) in PLAIN:
            return value
        if (number := self._numbers.get(id(value))) in self._given:
            return self._given[number]
        given = local(value) if isinstance(value, Tensor) else value
        if (old := items_of(value)) is not None:
            new = {key: self._convert(item, local) for key, item in old.items()}
            if changed := {key: item for key, item in new.items() if item is not old[key]}:
                given = with_items(value, changed)
            self._contents.update({} if number is None else {number: new})
        self._given.update({} if number is None else {number: given})
        return given

    def given_for(self, tensor: Tensor) -> Tensor:
        given: Tensor = self._given[self._numbers[id(tensor)]]
        return given

    @property
    def known(self) -> dict[int, int]:
        """The number of each item, by the id of what the stage was given for it."""
        return {id(given): number for number, given in self._given.items()}

    def changed(self) -> dict[int, dict[Any, Any]]:
        """The contents of the containers that the stage has changed."""
        now = {number: items_of(self._given[number]) or {} for number in self._contents}
        return {number: items for number, items in now.items() if _ids(items) != _ids(self._contents[number])}


def _ids(items: dict[Any, Any]) -> dict[Any, int]:
    return {key: id(item) for key, item in items.items()}


def refill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        for key in [key for key in container if key not in items]:
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for key, item in items.items():
            setattr(container, key, item)
