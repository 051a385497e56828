"""Copying an expert's tensors from host memory to the device, beside the device's own work."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from codegen.runtime.collectives.differentiable import paired
from codegen.runtime.parallel.experts.parts import parts_of
from codegen.runtime.sharding.recomputation import outside_selective_checkpoint


def start_copies(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """They are kept for later calls, which may need gradients, and so they are no inference tensors."""
    stream = torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(False), outside_selective_checkpoint(), stream:
        return [tensor.detach().to(device, non_blocking=True, copy=True) for tensor in tensors]


@contextlib.contextmanager
def arrived(copies: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """The device's work inside waits for the copies. So does the host at the end, as their sources may then change."""
    if device.type != "cuda":
        yield
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    main.wait_stream(side)
    for part in parts_of(copies):
        part.record_stream(main)  # or the next fetch could take its memory while a kernel reads it
    try:
        yield
    finally:
        side.synchronize()


def in_place_of(source: Tensor, copy: Tensor) -> Tensor:
    """The copy, whose gradient goes back to its source."""
    return paired(source, lambda _: copy, functools.partial(Tensor.to, device=source.device))


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
