"""The three ways in which a shard of the queries meets all the keys.

Each takes this rank's query, key and value as [batch, heads, tokens, width], and returns [batch, tokens, heads, width].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from codegen.plan.placement import Spans
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.overlap import alongside
from codegen.runtime.parallel.context.tiles import Backward, Forward, Terms
from codegen.runtime.sharding.recomputation import outside_selective_checkpoint
from codegen.runtime.sharding.split import Split

T = TypeVar("T")
Visit = Callable[[Tensor, Spans], None]  # is shown one block of keys and values
Differentiate = Callable[[Tensor, Spans, Tensor], None]  # adds such a block's gradient to its last argument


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
    output = alone(query, key, value, terms._replace(mask=mask, sinks=sinks))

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

    def forward(self, block: Tensor, visit: Visit) -> None:
        visit(block, self.own)

    def backward(self, block: Tensor, differentiate: Differentiate) -> Tensor:
        """Returns the complete gradient of this rank's block."""
        gradient = _zeros_for(block)
        differentiate(block, self.own, gradient)
        return gradient


@attrs.frozen
class _Shared(_Blocks):
    split: Split
    on_axis: Collectives

    def _while(self, compute: Callable[[], object], block: Tensor, communicate: Callable[[], T]) -> T:
        """A device has the means to do both at once. CPUs do where a profile has found that it pays."""
        nbytes = block[0].nbytes * self.split.extent // self.on_axis.size  # the same on all ranks
        if block.is_cuda or (block.is_cpu and self.on_axis.axis.transport.overlap(block.dtype, nbytes).pays):
            return alongside(communicate, compute, block.device)
        compute()
        return communicate()


class _Gathered(_Shared):
    """Backward gathers again, so that only one layer at a time holds all keys."""

    def forward(self, block: Tensor, visit: Visit) -> None:
        sizes = self.split.sizes
        blocks = self._while(lambda: visit(block, self.own), block, lambda: self.on_axis.gather(block, 0, sizes))
        for theirs, spans in zip(blocks.split(sizes), self.split.spans, strict=True):
            if spans != self.own:
                visit(theirs, spans)

    def backward(self, block: Tensor, differentiate: Differentiate) -> Tensor:
        gradient = _zeros_for(block[:1].expand(self.split.extent, -1, -1, -1))
        parts = dict(zip(self.split.spans, gradient.split(self.split.sizes), strict=True))
        self.forward(block, lambda theirs, spans: differentiate(theirs, spans, parts[spans]))
        return self.on_axis.scatter(gradient, 0, self.split.sizes)


class _Ring(_Shared):
    """Each block moves on while it is worked on. Its gradient follows a turn later, and so gets home last."""

    def forward(self, block: Tensor, visit: Visit) -> None:
        last, spans, rank = self.on_axis.size - 1, self.split.spans, self.on_axis.rank
        for turn in range(last):
            block = self._while(partial(visit, block, spans[rank - turn]), block, partial(self._pass_on, block, turn))
        visit(block, spans[rank - last])

    def backward(self, block: Tensor, differentiate: Differentiate) -> Tensor:
        last, earlier = self.on_axis.size - 1, None

        def shift(block: Tensor, gradient: Tensor | None, turn: int) -> tuple[Tensor, Tensor | None]:
            following = self._pass_on(block, turn) if turn < last else block
            return following, None if gradient is None else self._pass_on(gradient, turn - 1)

        for turn in range(last + 1):
            gradient = _zeros_for(block)
            work = partial(differentiate, block, self.split.spans[self.on_axis.rank - turn], gradient)
            block, arrived = self._while(work, block, partial(shift, block, earlier, turn))
            earlier = gradient if arrived is None else gradient.add_(arrived)
        return self._pass_on(gradient, last)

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
        blocks.forward(_packed(key, value), lambda block, spans: running.add(*_unpacked(block, key.shape[3]), spans))
        output = running.finish().transpose(1, 2).to(query.dtype).contiguous().detach()
        ctx.save_for_backward(query, key, value, mask, sinks, output, running.maximum, running.total)
        ctx.terms, ctx.blocks = terms._replace(mask=None, sinks=None), blocks
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, sinks, output, *sums = ctx.saved_tensors
        terms, width = ctx.terms._replace(mask=mask, sinks=sinks), key.shape[3]

        def differentiate(block: Tensor, spans: Spans, grad_block: Tensor) -> None:
            running.add(*_unpacked(block, width), spans, *_unpacked(grad_block, width))

        with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
            results = output.transpose(1, 2), *sums
            running = Backward(query, ctx.blocks.own, terms, ctx.seed, results, gradient.transpose(1, 2))
            grad_block = ctx.blocks.backward(_packed(key, value), differentiate)
        return running.grad_query, *_unpacked(grad_block, width), running.grad_mask, running.grad_sinks, None, None


def _packed(key: Tensor, value: Tensor) -> Tensor:
    return torch.cat([key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)], 3).contiguous()


def _unpacked(block: Tensor, key_width: int) -> tuple[Tensor, Tensor]:
    both = block.permute(1, 2, 0, 3)
    return both[..., :key_width], both[..., key_width:]


def _zeros_for(block: Tensor) -> Tensor:
    return block.new_zeros(block.shape, dtype=torch.promote_types(block.dtype, torch.float32))
