"""The three ways in which a shard of the queries meets all the keys.

Each takes this rank's query, key and value as [batch, heads, tokens, width], and returns [batch, tokens, heads, width].
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from codegen.plan.placement import Spans
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.parallel.context.tiles import Backward, Forward, Terms
from codegen.runtime.sharding.recomputation import outside_selective_checkpoint
from codegen.runtime.sharding.split import Split

# Adds to its last argument the gradient of one block of keys and values.
Visit = Callable[[Tensor, Spans, Tensor], None]
Exchange = Callable[[Tensor, Tensor, Tensor, Terms, Split, Collectives], Tensor]


def all_gather(query: Tensor, key: Tensor, value: Tensor, terms: Terms, split: Split, on_axis: Collectives) -> Tensor:
    return _attend(query, key, value, terms, _Gathered(split.spans[on_axis.rank], split, on_axis))


def ring(query: Tensor, key: Tensor, value: Tensor, terms: Terms, split: Split, on_axis: Collectives) -> Tensor:
    return _attend(query, key, value, terms, _Ring(split.spans[on_axis.rank], split, on_axis))


def ulysses(query: Tensor, key: Tensor, value: Tensor, terms: Terms, split: Split, on_axis: Collectives) -> Tensor:
    """KV heads are copied where the ranks cannot share them evenly. A rank may be left without a head."""
    ranks, rank, batch = on_axis.size, on_axis.rank, len(query)
    copies = math.gcd(query.shape[1] // key.shape[1], ranks // math.gcd(key.shape[1], ranks))
    if copies > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    groups = [key.shape[1] // ranks + (peer < key.shape[1] % ranks) for peer in range(ranks)]
    size = query.shape[1] // key.shape[1]

    # One row for each group and token, so that all three travel in one message.
    queries = query.unflatten(1, (-1, size)).permute(1, 3, 0, 2, 4).flatten(3)
    rows = torch.cat([queries, key.permute(1, 2, 0, 3), value.permute(1, 2, 0, 3)], 3)
    counts = [[tokens * share for share in groups] for tokens in split.sizes]
    arrived = on_axis.all_to_all(rows.flatten(0, 1), counts).split([row[rank] for row in counts])
    by_rank = torch.cat([part.unflatten(0, (groups[rank], n)) for part, n in zip(arrived, split.sizes, strict=True)], 1)
    full = split.along(1).assemble(by_rank)
    queries, key, value = full.permute(2, 0, 1, 3).split([queries.shape[3], key.shape[3], value.shape[3]], 3)
    query = queries.unflatten(3, (size, key.shape[3])).transpose(2, 3).flatten(1, 2)

    heads = slice(size * sum(groups[:rank]), size * sum(groups[: rank + 1]))
    mask = terms.mask[:, heads] if terms.mask is not None and terms.mask.shape[1] > 1 else terms.mask
    sinks = None if terms.sinks is None else terms.sinks.flatten()[heads]
    output = alone(query, key, value, attrs.evolve(terms, mask=mask, sinks=sinks))

    width = value.shape[3]
    rows = output.reshape(batch, split.extent, groups[rank], size * width).permute(1, 2, 0, 3)
    rows = split.in_rank_order(rows)
    back = list(zip(*counts, strict=True))
    arrived = on_axis.all_to_all(rows.flatten(0, 1), back).split(counts[rank])
    own = torch.cat([part.unflatten(0, (split.sizes[rank], n)) for part, n in zip(arrived, groups, strict=True)], 1)
    return own.permute(2, 0, 1, 3).reshape(batch, split.sizes[rank], -1, width).contiguous()


def alone(query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
    """Over a full sequence."""
    plain = terms.mask is None and terms.sinks is None and not (terms.softcap or terms.dropout)
    if plain and query.numel() and key.shape[3] == value.shape[3]:
        output = functional.scaled_dot_product_attention(
            query, key, value, is_causal=terms.causal, scale=terms.scale, enable_gqa=query.shape[1] != key.shape[1]
        )
        return output.transpose(1, 2)
    return _attend(query, key, value, terms, _Blocks(((0, query.shape[2]),)))


@attrs.frozen
class _Blocks:
    """A source of blocks of keys and values, packed as [tokens, batch, heads, both widths]. This one has its own."""

    own: Spans

    def forward(self, block: Tensor) -> Iterator[tuple[Tensor, Spans]]:
        yield block, self.own

    def backward(self, block: Tensor, visit: Visit) -> Tensor:
        """Returns the complete gradient of this rank's block."""
        gradient = _zeros_for(block)
        visit(block, self.own, gradient)
        return gradient


@attrs.frozen
class _Gathered(_Blocks):
    """Backward gathers again, so that only one layer at a time holds all keys."""

    split: Split
    on_axis: Collectives

    def forward(self, block: Tensor) -> Iterator[tuple[Tensor, Spans]]:
        yield self.on_axis.gather(block, 0, self.split.sizes), tuple(span for own in self.split.spans for span in own)

    def backward(self, block: Tensor, visit: Visit) -> Tensor:
        ((blocks, spans),) = self.forward(block)
        gradient = _zeros_for(blocks)
        visit(blocks, spans, gradient)
        return self.on_axis.scatter(gradient, 0, self.split.sizes)


@attrs.frozen
class _Ring(_Blocks):
    """A block's gradient travels with it, and takes one more step to get home."""

    split: Split
    on_axis: Collectives

    def forward(self, block: Tensor) -> Iterator[tuple[Tensor, Spans]]:
        for turn in range(self.on_axis.size):
            block = self._pass_on(block, turn - 1) if turn else block
            yield block, self.split.spans[self.on_axis.rank - turn]

    def backward(self, block: Tensor, visit: Visit) -> Tensor:
        gradient = _zeros_for(block)
        for turn, (visitor, spans) in enumerate(self.forward(block)):
            visit(visitor, spans, gradient)
            gradient = self._pass_on(gradient, turn)
        return gradient

    def _pass_on(self, block: Tensor, turn: int) -> Tensor:
        ranks, sizes = range(self.on_axis.size), self.split.sizes
        counts = [[sizes[sender - turn] * (taker == (sender + 1) % len(ranks)) for taker in ranks] for sender in ranks]
        return self.on_axis.all_to_all(block, counts)


def _attend(query: Tensor, key: Tensor, value: Tensor, terms: Terms, blocks: _Blocks) -> Tensor:
    with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False), outside_selective_checkpoint():
        output: Tensor = _Attention.apply(query, key, value, terms.mask, terms.sinks, terms, blocks)
    return output


class _Attention(torch.autograd.Function):
    """Keeps only tensors of this rank's tokens."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, sinks: Any, terms: Terms, blocks: _Blocks
    ) -> Tensor:
        ctx.seed = int(torch.randint(2**62, (), device=query.device)) if terms.dropout and not query.is_meta else 0
        running = Forward(query, blocks.own, terms, ctx.seed, value.shape[3])
        for block, spans in blocks.forward(_packed(key, value)):
            running.add(*_unpacked(block, key.shape[3]), spans)
        output = running.finish().transpose(1, 2).to(query.dtype).contiguous().detach()
        ctx.save_for_backward(query, key, value, mask, sinks, output, running.maximum, running.total)
        ctx.terms, ctx.blocks = attrs.evolve(terms, mask=None, sinks=None), blocks
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, sinks, output, *sums = ctx.saved_tensors
        terms, width = attrs.evolve(ctx.terms, mask=mask, sinks=sinks), key.shape[3]

        def visit(block: Tensor, spans: Spans, grad_block: Tensor) -> None:
            running.add(*_unpacked(block, width), spans, *_unpacked(grad_block, width))

        with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
            results = output.transpose(1, 2), *sums
            running = Backward(query, ctx.blocks.own, terms, ctx.seed, results, gradient.transpose(1, 2))
            grad_block = ctx.blocks.backward(_packed(key, value), visit)
        return running.grad_query, *_unpacked(grad_block, width), running.grad_mask, running.grad_sinks, None, None


def _packed(key: Tensor, value: Tensor) -> Tensor:
    return torch.cat([key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)], 3).contiguous()


def _unpacked(block: Tensor, key_width: int) -> tuple[Tensor, Tensor]:
    both = block.permute(1, 2, 0, 3)
    return both[..., :key_width], both[..., key_width:]


def _zeros_for(block: Tensor) -> Tensor:
    return block.new_zeros(block.shape, dtype=torch.promote_types(block.dtype, torch.float32))
