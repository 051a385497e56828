"""Reading and writing safetensors files a block at a time."""

import functools
import itertools
import json
import mmap
import os
import struct
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.deferred import Deferred, fetched
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.boxes import Box

_LENGTH = struct.Struct("<Q")


def stored_tensors(path: str) -> dict[str, Tensor]:
    """Vectors are read at once. They are small, and transformers changes some while it ties weights."""
    try:
        forms = load_state_dict(path, map_location="meta")  # which also checks the file
        file = _File(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    found: dict[str, Tensor] = {}
    for name, form in forms.items():
        tensor = Deferred(form.shape, form.dtype, functools.partial(file.read, name, form))
        found[name] = tensor if form.dim() > 1 else fetched(tensor, boxes.everything(form.shape))
    return found


class _File:
    """safetensors maps a whole file, whose pages then stay resident. This maps one block at a time."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        (length,) = _LENGTH.unpack(os.pread(self._descriptor, _LENGTH.size, 0))
        self._header = json.loads(os.pread(self._descriptor, length, _LENGTH.size))
        self._data = _LENGTH.size + length

    def read(self, name: str, form: Tensor, box: Box, out: Tensor) -> None:
        for block in boxes.blocks(box, form.shape, form.itemsize):
            first = sum(span[0] * stride for span, stride in zip(block, form.stride(), strict=True))
            count = sum(span[-1] * stride for span, stride in zip(block, form.stride(), strict=True)) - first + 1
            start = self._data + self._header[name]["data_offsets"][0] + first * form.itemsize
            lead = start % mmap.ALLOCATIONGRANULARITY
            window = mmap.mmap(
                self._descriptor, lead + count * form.itemsize, access=mmap.ACCESS_COPY, offset=start - lead
            )
            values = torch.frombuffer(window, dtype=form.dtype, offset=lead)
            boxes.view(out, block, box).copy_(values.as_strided(boxes.sizes(block), form.stride()))


def contents(tensors: Mapping[str, Tensor], send_only: bool) -> Iterator[Any]:
    """The bytes of a file with these tensors, in blocks. `send_only` is for the ranks that only supply their shards."""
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
            block = fetched(tensor, box, send_only)
            yield b"" if send_only else block.reshape(-1).view(torch.uint8).numpy()


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"sample": torch.empty(1, dtype=dtype)}))
    return entry["dtype"]
