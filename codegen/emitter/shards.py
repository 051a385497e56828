"""Which rank holds what, in words."""

import itertools
from collections.abc import Sequence
from typing import Any

from codegen.emitter.layout import shortened
from codegen.plan.placement import RangeShard, Spans
from codegen.plan.records import Source

_HEAD_COUNTS = ("num_attention_heads", "num_heads", "n_head")


def head_width(source: Source, extent: int, unit: int) -> int | None:
    """The indices in one head, if a dimension of this extent, which is sharded in these units, runs over heads."""
    known: dict[str, Any] = {key: v for key, v in (source.config | source.structure).items() if type(v) is int}
    heads = next((known[key] for key in _HEAD_COUNTS if key in known), 0)
    if heads < 1 or unit < 2:
        return None
    width, groups = known.get("head_dim") or known.get("hidden_size", 0) // heads, known.get("num_key_value_heads")
    if extent == heads * unit or (unit == width and extent / unit == groups):
        return unit
    return width if extent == heads * width and extent / unit == groups else None


def by_rank(shards: Sequence[Spans], noun: str = "indices", width: int = 1) -> str:
    """`rank 0: heads 0 to 5; rank 1: heads 6 to 8`, where one of `noun` is `width` indices. Regular runs are folded."""
    runs: list[list[tuple[range, Spans]]] = []
    for ranks, spans in _equal_neighbours([tuple((a // width, b // width) for a, b in own) for own in shards]):
        if len(shards) > 3 and runs and _continues(*runs[-1][-1], ranks, spans):
            runs[-1].append((ranks, spans))
        else:
            runs.append([(ranks, spans)])
    clauses = []
    for run in runs:
        (ranks, spans), (last_ranks, last_spans) = run[0], run[-1]
        held = [range(first[0], last[1]) for first, last in zip(spans, last_spans, strict=True)]
        text = _numbered(noun, held) if held else "none"
        if len(run) > 1:
            text += f", {sum(stop - start for start, stop in spans)} per "
            text += "rank" if len(ranks) == 1 else f"{len(ranks)} ranks"
        clauses.append(f"{_numbered('ranks', [range(ranks.start, last_ranks.stop)])}: {text}")
    return "; ".join(shortened(clauses))


def values_by_rank(values: Sequence[str]) -> str:
    runs = _equal_neighbours(values)
    clauses = [f"{value} on {_numbered('ranks', [ranks])}" for ranks, value in runs]
    return values[0] if len(runs) == 1 else ", ".join(shortened(clauses))


def label(placement: object) -> str:
    """A placement as the plan spells it, but without written-out ranges."""
    return f"ranges of dim {placement.dim}" if isinstance(placement, RangeShard) else str(placement)


def _equal_neighbours(values: Sequence[Any]) -> list[tuple[range, Any]]:
    groups = [(list(ranks), value) for value, ranks in itertools.groupby(range(len(values)), values.__getitem__)]
    return [(range(ranks[0], ranks[-1] + 1), value) for ranks, value in groups]


def _continues(ranks: range, spans: Spans, next_ranks: range, next_spans: Spans) -> bool:
    return len(ranks) == len(next_ranks) and next_spans == tuple((stop, 2 * stop - start) for start, stop in spans)


def _numbered(noun: str, runs: Sequence[range]) -> str:
    if len(runs) == 1 and len(runs[0]) == 1:
        noun = "index" if noun == "indices" else noun.removesuffix("s")
    return f"{noun} " + ", ".join(shortened([f"{r[0]} to {r[-1]}" if len(r) > 1 else str(r[0]) for r in runs]))
