"""Reading and writing safetensors files a block at a time."""

import functools
import itertools
import json
import mmap
import os
import pickle
import struct
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from codegen.plan.errors import CheckpointError, first_line
from codegen.runtime.checkpoint.deferred import Deferred, fetch, fetched, fetched_in_full
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.boxes import Box

_LENGTH = struct.Struct("<Q")
_DTYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}  # in which some checkpoints store scales
_LONGEST_HEADER = 100_000_000  # by the format's own limit


def stored_tensors(path: str) -> dict[str, Tensor]:
    """Of a safetensors file or a pickle. Vectors are read at once: transformers changes some while it ties weights."""
    try:
        found = _File(path).tensors() if path.endswith(".safetensors") else _pickled(path)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, struct.error, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot read {path}: {first_line(error)}") from None
    return {name: t if t.dim() > 1 else fetched_in_full(t) for name, t in found.items()}


def _pickled(path: str) -> dict[str, Tensor]:
    """The file is mapped, so that only the pages of this rank's slices are read. torch's oldest format cannot be."""
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: Deferred(t.shape, t.dtype, functools.partial(fetch, t)) for name, t in state.items()}


class _File:
    """safetensors maps a whole file, which fails if that is larger than memory. This maps one block at a time."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        (length,) = _LENGTH.unpack(os.pread(self._descriptor, _LENGTH.size, 0))
        self._data, self._size = _LENGTH.size + length, os.fstat(self._descriptor).st_size
        if self._data > min(self._size, _LONGEST_HEADER):
            raise ValueError("it has no safetensors header")
        self._header = dict(json.loads(os.pread(self._descriptor, length, _LENGTH.size)))

    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name in sorted(self._header.keys() - {"__metadata__"}):
            entry = self._header[name]
            form = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
            start, stop = entry["data_offsets"]
            if start < 0 or stop - start != form.nbytes or self._data + stop > self._size:
                raise ValueError(f"the data of {name} is incomplete")
            found[name] = Deferred(form.shape, form.dtype, functools.partial(self.read, name, form))
        return found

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
