"""The experts that a rank has fetched to its device."""

import os
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from codegen.plan.errors import InstallError
from codegen.runtime.transport.profile.decisions import parse_size, size_text

VARIABLE = "CODEGEN_EXPERT_CACHE"
_ON_CPU = 256 << 20


class ExpertCache:
    """One for all layers of a model. It holds at most `budget` bytes, and drops the least recently used first."""

    def __init__(self, budget: int, origin: str) -> None:
        self.budget, self.origin, self.nbytes = budget, origin, 0
        self._entries: OrderedDict[Hashable, tuple[Hashable, Sequence[Tensor]]] = OrderedDict()

    @classmethod
    def for_device(cls, device_type: str) -> "ExpertCache":
        if (budget := chosen_budget()) is not None:
            return cls(budget, VARIABLE)
        if device_type == "cuda":
            memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
            return cls(memory // 4, f"a quarter of the device; set {VARIABLE}")
        return cls(_ON_CPU, f"default; set {VARIABLE}")

    def get(self, key: Hashable, version: Hashable | None) -> Sequence[Tensor] | None:
        if version is None or key not in self._entries or self._entries[key][0] != version:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][1]

    def make_room(self, key: Hashable, nbytes: int) -> bool:
        """Before the copy is made, so that it can take the memory of what is dropped. False if it cannot fit."""
        self._drop(key)
        while nbytes <= self.budget < self.nbytes + nbytes:
            self._drop(next(iter(self._entries)))
        return nbytes <= self.budget

    def put(self, key: Hashable, version: Hashable, tensors: Sequence[Tensor]) -> None:
        self._entries[key] = version, tensors
        self.nbytes += sum(tensor.nbytes for tensor in tensors)

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0

    def _drop(self, key: Hashable) -> None:
        _, tensors = self._entries.pop(key, (None, ()))
        self.nbytes -= sum(tensor.nbytes for tensor in tensors)

    def __deepcopy__(self, memo: object) -> "ExpertCache":
        return ExpertCache(self.budget, self.origin)

    def __str__(self) -> str:
        return f"fetched experts are cached within {size_text(self.budget)} a rank ({self.origin})"


def chosen_budget() -> int | None:
    if not (text := os.environ.get(VARIABLE)):
        return None
    if (budget := parse_size(text)) is None:
        raise InstallError(f"{VARIABLE} must be a size such as 0, 512MiB or 8GiB, not {text[:80]!r}")
    return budget
