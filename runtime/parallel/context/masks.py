"""What a model's mask lets each query see. A mask is boolean or additive, and [batch, heads, queries, keys]."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from codegen.plan.placement import Span, Spans
from codegen.runtime.kernels.bands import Bands

_UNSEEN = -1e30  # an additive mask below this hides a key, and swallows its score
_READ_AT_ONCE = 1 << 25  # elements
_readings = WeakIdKeyDictionary()  # by mask, which all layers share


def window_of(mask: Tensor, rows: Span, columns: Span) -> Tensor:
    return mask[:, :, slice(*rows) if mask.shape[2] > 1 else slice(None), slice(*columns)]


def seen(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > max(_UNSEEN, torch.finfo(mask.dtype).min)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(dtype).contiguous()


def bands_of(mask: Tensor, causal: bool, batch: int, rows: Spans, columns: Spans) -> Bands | None:
    """None unless each of these queries sees one range of keys. The host waits once for each mask."""
    version = object() if mask.is_inference() else mask._version
    if (known := _readings.get(mask)) is None or known[0] != (version, causal, batch, rows):
        ranges = _ranges(mask, causal, rows)
        bands = functools.cache(functools.partial(_bands, ranges, batch, mask.device))
        known = _readings[mask] = (version, causal, batch, rows), bands
    found: Bands | None = known[1](columns)
    return found


def _bands(ranges: Any, batch: int, device: torch.device, columns: Spans) -> Bands | None:
    if ranges is None:
        return None
    in_block = np.sum([np.clip(ranges - start, 0, end - start) for start, end in columns], 0)
    first, stop = in_block.repeat(batch // ranges.shape[1], 1)
    return Bands.of(first, stop, sum(end - start for start, end in columns), device)


def _ranges(mask: Tensor, causal: bool, rows: Spans) -> Any:
    """The first key and the stop, as [2, batch, queries]."""
    if mask.shape[1] > 1:
        return None
    keys, parts = mask.shape[3], []
    step = max(1, _READ_AT_ONCE // (keys * len(mask)))
    for start, end in rows:
        for at in range(start, end, step):
            values = window_of(mask, (at, min(at + step, end)), (0, keys))[:, 0]
            sees = seen(values).to(torch.uint8)
            first, count = sees.argmax(2), sees.sum(2, dtype=torch.int32)
            is_range = (first + count == keys - sees.flip(2).argmax(2)) | (count == 0)
            if mask.dtype != torch.bool:  # it must add nothing, and a row that it hides would average all the values
                is_range &= (count > 0) & ((values == 0) == sees).all(2)
            parts.append(torch.stack([first, first + count, is_range]).expand(-1, -1, min(step, end - at)))
    first, stop, is_range = torch.cat(parts, 2).cpu().numpy()
    if causal:
        stop = np.minimum(stop, np.concatenate([np.arange(*span) for span in rows]) + 1)
    return np.stack([first, stop]) if is_range.all() else None
