"""Dropout on a replicated tensor needs the same mask on every rank. This says so when the ranks fall out of step."""

import warnings
import zlib
from collections.abc import Iterable

import torch
from torch import nn

from codegen.runtime.axis import Axis


def watch_randomness(model: nn.Module, axes: Iterable[Axis]) -> None:
    rates = (
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is float and "drop" in f"{type(module).__name__}.{name}".lower()
    )
    if any(rates):
        model.register_forward_hook(_Watch(list(axes)))


class _Watch:
    def __init__(self, axes: list[Axis]) -> None:
        self._axes = axes

    def __call__(self, model: nn.Module, args: object, result: object) -> None:
        if not model.training:
            return
        device = next(model.parameters()).device
        state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        mine = torch.tensor([zlib.crc32(state.numpy().tobytes())], device=device)
        if any(len(set(axis.transport.all_gather.run(mine, 0, [1] * axis.size).tolist())) > 1 for axis in self._axes):
            self._axes = []
            warnings.warn(
                "the ranks' random states differ, so dropout gives them different copies of one tensor and wrong "
                "gradients. Seed them alike; with uneven shards of heads or of the sequence, set dropout to 0",
                RuntimeWarning,
                stacklevel=2,
            )
