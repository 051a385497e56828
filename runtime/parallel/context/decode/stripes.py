"""Which tokens a rank keeps: every Nth. So any run of positions is balanced to within one token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from codegen.runtime.collectives.differentiable import Collectives

Held = Sequence[Sequence[range]]  # by rank, the positions of its rows


class Stripe(NamedTuple):
    rank: int
    size: int

    def before(self, position: int) -> int:
        """How many of the positions below this one are the rank's."""
        return (position - self.rank + self.size - 1) // self.size

    def within(self, start: int, stop: int, origin: int) -> slice:
        """The rank's positions from `start` to `stop`, in a tensor whose first index is the position `origin`."""
        return slice(start + (self.rank - start) % self.size - origin, stop - origin, self.size)


def restriped(states: Tensor, cp: Collectives, held: Held, start: int) -> Tensor:
    """From the rows that the ranks hold, [batch, heads, rows, width], this rank's stripe of those from `start` on."""
    stripes = [Stripe(rank, cp.size) for rank in range(cp.size)]
    own, tokens = stripes[cp.rank], states.movedim(2, 0)

    def wanted(span: range) -> tuple[int, int]:
        return max(span.start, start), max(span.stop, span.start, start)

    def count(stripe: Stripe, span: range) -> int:
        first, stop = wanted(span)
        return stripe.before(stop) - stripe.before(first)

    parts = list(zip(held[cp.rank], _split(tokens, held[cp.rank]), strict=True))
    outgoing = [part[stripe.within(*wanted(span), span.start)] for stripe in stripes for span, part in parts]
    counts = [[sum(count(stripe, span) for span in spans) for stripe in stripes] for spans in held]
    arrived = cp.all_to_all(torch.cat(outgoing) if outgoing else tokens[:0], counts)
    spans = [span for spans in held for span in spans]
    return _in_order(spans, arrived.split([count(own, span) for span in spans]))


def gathered(states: Tensor, cp: Collectives, held: Held) -> Tensor:
    """All ranks' rows, in the order of their positions."""
    sizes = [sum(map(len, spans)) for spans in held]
    arrived = cp.gather(states.movedim(2, 0)[: sizes[cp.rank]], 0, sizes)
    spans = [span for spans in held for span in spans]
    return _in_order(spans, _split(arrived, spans))


def _split(tokens: Tensor, spans: Sequence[range]) -> Sequence[Tensor]:
    sizes = list(map(len, spans))
    return tokens[: sum(sizes)].split(sizes) if sizes else ()


def _in_order(spans: Sequence[range], parts: Sequence[Tensor]) -> Tensor:
    ordered = sorted(zip(spans, parts, strict=True), key=lambda pair: pair[0].start)
    return torch.cat([part.movedim(0, 2) for _, part in ordered], 2).contiguous()
