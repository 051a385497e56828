"""Sliding windows, packed documents and padding, through flash attention's variable-length kernel.

Under each of these masks, a query sees one range of keys. A *band* is a run of queries along which each end of that
range either stays or moves on by one key, which the kernel takes as one sequence with a window.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from codegen.runtime.kernels import attention
from codegen.runtime.kernels.attention import Form, Options, aten, by_token, no_dropout

_MOST_COPIES = 4  # of the keys, as each band gets its own
_OPEN = -1  # a window's end that does not move


@attrs.frozen
class _Call:
    """The bands of one window. `rows` and `columns` count through all sequences of the batch."""

    window: dict[str, int]
    rows: Tensor
    columns: Tensor
    lengths: tuple[Tensor, Tensor, int, int]  # where the bands start among the rows and columns, and the longest


@attrs.frozen(eq=False)
class Bands:
    """A kernel for one block of queries and keys. A query that sees none of them gets a normaliser of -inf."""

    calls: list[_Call]

    @classmethod
    def of(cls, first: Any, stop: Any, keys: int, device: torch.device) -> "Bands | None":
        """Query i of sequence b sees the keys from `first[b, i]` up to `stop[b, i]`. None if that is too irregular."""
        by_window = defaultdict(list)
        for sequence, ends in enumerate(zip(first, stop, strict=True)):
            for window, rows, columns in _bands(*ends):
                by_window[window].append((rows + sequence * first.shape[1], columns + sequence * keys))
        copied = sum(np.diff(columns).item() for bands in by_window.values() for _, columns in bands)
        if copied > _MOST_COPIES * len(first) * keys:
            return None
        return cls([_call(window, bands, device) for window, bands in by_window.items()])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        (batch, heads, tokens, _), (queries, keys, values) = query.shape, map(_as_rows, (query, key, value))
        output = torch.zeros_like(queries)
        normaliser = query.new_full((heads, batch * tokens), -torch.inf, dtype=torch.float32)
        for call in self.calls:
            given = queries[call.rows], keys[call.columns], values[call.columns], *call.lengths, 0.0, False, False
            part, sums, *_ = aten._flash_attention_forward(*given, scale=options.scale, **call.window)
            output.index_copy_(0, call.rows, part)
            normaliser.index_copy_(1, call.rows, sums)
        return _as_heads(output, batch), normaliser.view(heads, batch, tokens).transpose(0, 1)

    def backward(self, tensors: Sequence[Tensor], normaliser: Tensor, options: Options) -> Sequence[Tensor]:
        flat, sums = [*map(_as_rows, tensors)], normaliser.transpose(0, 1).flatten(1)
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in flat[1:4]]
        for call in self.calls:
            places = call.rows, call.rows, call.columns, call.columns, call.rows
            given = *(each[at] for each, at in zip(flat, places, strict=True)), sums.index_select(1, call.rows)
            gradients = aten._flash_attention_backward(
                *given, *call.lengths, 0.0, False, *no_dropout(sums), scale=options.scale, **call.window
            )
            for total, at, gradient in zip(totals, places[1:4], gradients, strict=True):
                total.index_add_(0, at, gradient.float())
        return [_as_heads(total, len(normaliser)) for total in totals]


def takes_bands(query: Tensor, key: Tensor, value: Tensor) -> bool:
    usual = query.dtype in (torch.float16, torch.bfloat16) and key.shape[3] == value.shape[3]
    if not (usual and attention.on_device(query) and torch.backends.cuda.flash_sdp_enabled()):
        return False
    return _is_right(Form.of(query, key, value))


@functools.cache
def _is_right(form: Form) -> bool:
    """On an example with each kind of band."""
    place = np.arange(90)
    first = np.stack([np.maximum(place - 20, place // 50 * 50), np.clip(place - 30, 3, 40)])
    stop = np.stack([place + 1, np.clip(place + 9, 0, 60)])
    seen = torch.from_numpy((first[..., None] <= place) & (place < stop[..., None]))[:, None]
    bands = Bands.of(first, stop, len(place), form.device)
    return bands is not None and form.is_reproduced(bands, seen, lambda _: Options(1))


def _bands(first: Any, stop: Any) -> Iterator[tuple[tuple[int, int], Any, Any]]:
    """Each with its window, and the ends of its rows and columns. The kernel aligns the last row and column."""
    sees, moves = stop > first, np.diff([first, stop])
    follows = sees[:-1] & sees[1:] & np.isin(moves, (0, 1)).all(0)
    steps = np.append(np.where(follows, 2 * moves[0] + moves[1], -1), -1)  # from each row to the next
    changes, seeing, row = np.flatnonzero(np.diff(steps)) + 1, np.flatnonzero(sees), 0
    while (at := np.searchsorted(seeing, row)) < len(seeing):
        row = seeing[at]
        last = row if steps[row] < 0 else changes[np.searchsorted(changes, row, "right")]
        start_moves, end_moves = divmod(steps[row], 2) if last > row else (0, 1)
        window = int(stop[last] - 1 - first[last]) if start_moves else _OPEN, 0 if end_moves else _OPEN
        yield window, np.array([row, last + 1]), np.array([first[row], stop[last]])
        row = last + 1


def _call(window: tuple[int, int], bands: list[Any], device: torch.device) -> _Call:
    def sent(values: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)

    places, starts, longest = [], [], []
    for spans in zip(*bands, strict=True):
        counts = [int(stop - start) for start, stop in spans]
        places.append(sent(np.concatenate([np.arange(*span) for span in spans]), torch.long))
        starts.append(sent([0, *itertools.accumulate(counts)], torch.int32))
        longest.append(max(2, *counts))  # for single queries, the kernel would order its normaliser in another way
    options = {"window_size_left": window[0], "window_size_right": window[1]}
    return _Call(options, places[0], places[1], (starts[0], starts[1], longest[0], longest[1]))


def _as_rows(tensor: Tensor) -> Tensor:
    return by_token(tensor).flatten(0, 1)


def _as_heads(rows: Tensor, batch: int) -> Tensor:
    return rows.unflatten(0, (batch, -1)).transpose(1, 2)
