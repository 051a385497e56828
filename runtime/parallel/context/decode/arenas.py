"""The memory of a schedule's local buffers."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

_ALIGNMENT = 64

Request = tuple[str, int, torch.dtype]  # a space, and how many elements of which type


class Arenas:
    """Scratch and persistent memory, which all layers and tokens use in turn. Only a larger batch replaces it."""

    def __init__(self) -> None:
        self.memory: dict[str, Tensor] = {}
        self.allocations = 0

    def carve(self, requests: Mapping[str, Request], device: torch.device) -> dict[str, Tensor]:
        """Flat tensors that do not overlap each other, though they do overlap those of an earlier call."""
        ends: dict[str, int] = {}
        starts = {}
        for name, (space, count, dtype) in requests.items():
            starts[name] = ends.get(space, 0)
            ends[space] = starts[name] + math.ceil(count * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
        for space, end in ends.items():
            if space not in self.memory or len(self.memory[space]) < end or self.memory[space].device != device:
                self.memory[space] = torch.empty(end, dtype=torch.uint8, device=device)
                self.allocations += 1
        return {
            name: self.memory[space].narrow(0, starts[name], count * dtype.itemsize).view(dtype)
            for name, (space, count, dtype) in requests.items()
        }
