"""How a quantized weight lies in memory, whatever file it came from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LANES = 16  # a group is a multiple of this many columns
INT4 = torch.uint8  # of each 16 columns, 8 bytes hold the first half in their low bits, and the second in their high
INT4_OFFSET = 8


class Codes(NamedTuple):
    """Each row has equally wide groups of columns, and a weight is (code - zero) * scale.

    `codes` is int8, float8_e4m3fn or `INT4`. `scales` (fp32) and `zeros` (int8) have one value for each group. Where a
    shard's edge falls inside a block, the rest of its last group is padding, and `places` says where each column lies.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    places: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self if part is not None]

    @property
    def padded_width(self) -> int:
        return self.codes.shape[-1] * (2 if self.codes.dtype == INT4 else 1)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.padded_width if self.places is None else len(self.places)

    def rows(self, pick: Callable[[Tensor], Tensor]) -> "Codes":
        """`pick` may do anything that leaves the last dimension alone."""
        return Codes(pick(self.codes), pick(self.scales), None if self.zeros is None else pick(self.zeros), self.places)

    def padded(self, inputs: Tensor) -> Tensor:
        if self.places is None:
            return inputs
        return inputs.new_zeros(len(inputs), self.padded_width).index_copy(1, self.places, inputs)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if not self.codes.numel():
            return self.scales.new_zeros(self.shape, dtype=dtype)
        # Every float holds a code exactly. The CPU is quickest in fp32, and a GPU waits for memory.
        wide = torch.promote_types(dtype, torch.float32) if self.codes.is_cpu else dtype
        values = as_float(self.codes, wide).unflatten(-1, (self.scales.shape[-1], -1))
        if self.zeros is not None:
            values -= self.zeros.unsqueeze(-1)
        values = values.mul_(self.scales.unsqueeze(-1)).flatten(-2).to(dtype)
        return values if self.places is None else values.index_select(-1, self.places)


def as_float(codes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if codes.dtype == INT4:
        halves = codes.unflatten(-1, (-1, LANES // 2))
        return torch.cat([halves & 15, halves >> 4], -1).flatten(-2).to(dtype).sub_(INT4_OFFSET)
    if codes.is_floating_point() and codes.is_cpu:
        # torch converts these one at a time. Moved into a half's bits, each is a 256th of its value.
        return ((codes.view(torch.int8).short() << 7) & ~0x4000).view(torch.float16).to(dtype).mul_(256)
    return codes.to(dtype)


def as_int4(codes: Tensor) -> Tensor:
    halves = (codes + INT4_OFFSET).view(INT4).unflatten(-1, (-1, 2, LANES // 2))
    return (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(-2)
