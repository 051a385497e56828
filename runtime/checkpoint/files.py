"""Reading and writing safetensors files a block at a time."""

import functools
import itertools
import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from codegen.runtime.checkpoint import boxes
from codegen.runtime.checkpoint.boxes import Box
from codegen.runtime.checkpoint.deferred import Deferred, fetched
from codegen.runtime.checkpoint.errors import CheckpointError

_LENGTH = struct.Struct("<Q")


class Reader:
    """The pages of a mapped file stay resident until it is closed, so it is closed after every block's worth."""

    def __init__(self) -> None:
        self._path, self._file, self._touched = "", None, 0

    def tensors(self, paths: Sequence[str]) -> dict[str, Tensor]:
        """Vectors are read at once. They are small, and transformers changes some while it ties weights."""
        found: dict[str, Tensor] = {}
        for path in paths:
            for name in self._open(path).keys():  # noqa: SIM118
                stored = self._open(path).get_slice(name)
                shape = stored.get_shape()
                dtype = stored[:0].dtype if shape and shape[0] else stored[...].dtype
                tensor = Deferred(shape, dtype, functools.partial(self._read, path, name, shape))
                found[name] = tensor if len(shape) > 1 else fetched(tensor, boxes.everything(shape))
        return found

    def _read(self, path: str, name: str, shape: Sequence[int], box: Box, out: Tensor) -> None:
        for block in boxes.blocks(box, shape, out.itemsize):
            ranges = tuple(slice(span.start, span.stop) for span in block)
            boxes.view(out, block, box).copy_(self._open(path).get_slice(name)[ranges or ...])
            # The kernel maps the neighbours of a page too.
            reach = sum((len(span) - 1) * math.prod(shape[dim + 1 :]) for dim, span in enumerate(block))
            self._touched += reach * out.itemsize + boxes.BLOCK_BYTES // 8

    def _open(self, path: str) -> Any:
        if path != self._path or self._touched >= boxes.BLOCK_BYTES:
            try:
                self._path, self._file, self._touched = path, safetensors.safe_open(path, "pt"), 0
            except (safetensors.SafetensorError, OSError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from None
        return self._file


def contents(tensors: Mapping[str, Tensor], hollow: bool) -> Iterator[Any]:
    """The bytes of a file with these tensors, in blocks. `hollow` is for the ranks that only supply their shards."""
    # The widest types go first, which keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    ends = list(itertools.accumulate((tensors[name].nbytes for name in names), initial=0))
    entries = {
        name: {"dtype": _type_name(tensors[name].dtype), "shape": list(tensors[name].shape), "data_offsets": span}
        for name, span in zip(names, itertools.pairwise(ends), strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield _LENGTH.pack(len(header)) + header
    for tensor in map(tensors.__getitem__, names):
        for box in boxes.blocks(boxes.everything(tensor.shape), tensor.shape, tensor.itemsize):
            block = fetched(tensor, box, hollow)
            yield b"" if hollow else block.reshape(-1).view(torch.uint8).numpy()


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"sample": torch.empty(1, dtype=dtype)}))
    return entry["dtype"]
