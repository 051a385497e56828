"""The ways in which rows reach their experts' ranks, and results come back.

A token goes to the experts that its row of `index` names. A *pair* is one token with one of its experts. An id that
names no expert, as that of a dropped token or of an expert that computes nothing, goes to the first or the last rank,
where the model's own code handles it.
"""

import functools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import chunk_sizes
from codegen.runtime.collectives.differentiable import Collectives, paired
from codegen.runtime.kernels.devices import acts_as


@attrs.frozen
class Ranks:
    """`group` holds one set of experts, of which each rank has its share. `batch_group` holds the same tokens."""

    group: Collectives
    batch_group: Collectives | None
    shares: Sequence[range]

    @property
    def own(self) -> range:
        return self.shares[self.group.rank]

    @property
    def experts(self) -> int:
        return self.shares[-1].stop


@attrs.frozen
class Pairs:
    """What this rank's experts have to do. Ids count from the rank's first expert."""

    rows: Tensor
    ids: Tensor
    weights: Tensor | None


class InPlace:
    """For a few tokens that every rank holds: each takes its own experts' pairs, and one all_reduce adds up."""

    def __init__(self, ranks: Ranks, index: Tensor, asked: Sequence[bool] = (), flags: Sequence[bool] = ()) -> None:
        self.flags = flags
        self._group, own, last = ranks.group, ranks.own, ranks.experts - 1
        self._tokens, slots = index.shape
        flat = _with_values(index, ranks.experts).flatten().tolist()
        mine = sorted((expert, at) for at, expert in enumerate(flat) if min(max(expert, 0), last) in own)
        self.asked, self.loads = asked[own.start : own.stop], [0] * len(own)
        for expert, _ in mine:
            self.loads[min(max(expert, 0), last) - own.start] += 1
        table = [[expert - own.start for expert, _ in mine], [at for _, at in mine], [at // slots for _, at in mine]]
        self._ids, self._slots, self._rows = torch.tensor(table, dtype=torch.long, device=index.device).unbind()

    def dispatch(self, rows: Tensor, weights: Tensor | None) -> Pairs:
        if weights is not None:
            weights = self._group.sum_grad(weights).flatten().index_select(0, self._slots)
        return Pairs(self._group.sum_grad(rows).index_select(0, self._rows), self._ids, weights)

    def combine(self, results: Tensor) -> Tensor:
        return self._group.all_reduce(_summed(results, self._rows, self._tokens))


class Masked(InPlace):
    """The same on a device, with shapes that do not follow the routing, so that the host never waits.

    A rank runs all pairs. It gives the others' to an expert whose weights it reads anyway, and drops their results.
    """

    def __init__(self, ranks: Ranks, index: Tensor) -> None:
        self._group, own, flat = ranks.group, ranks.own, index.flatten().long()
        self._tokens, slots = index.shape
        self.asked, self.flags, self.loads = (), (), [len(flat)] * bool(own)
        self._slots = torch.arange(sum(self.loads), device=index.device)
        self._rows, flat = self._slots // slots, flat[: len(self._slots)] - own.start
        clamped = flat.clamp(-own.start, ranks.experts - 1 - own.start)
        self._is_own = (clamped >= 0) & (clamped < len(own))
        self._ids = flat.where(self._is_own, clamped.where(self._is_own, 0).amax()) if len(flat) else flat

    def combine(self, results: Tensor) -> Tensor:
        return super().combine(results.where(self._is_own[:, None], 0))


class AllToAll:
    """A token travels once to each rank that holds any of its experts, and one sum comes back from there.

    `asked` says which experts the model called, with rows or without. Each of `flags` ends up set if any rank set it.
    The host waits once, for the counts. With `sorts`, the pairs are sorted by expert.
    """

    def __init__(self, ranks: Ranks, index: Tensor, asked: Sequence[bool], flags: Sequence[bool], sorts: bool) -> None:
        self._ranks, self._sorts, group, own = ranks, sorts, ranks.group, ranks.own
        self._sizes = chunk_sizes(len(index), ranks.batch_group.size) if ranks.batch_group else [len(index)]
        self._index = self._own_tokens(index)
        ids = self._own_tokens(_with_values(index, ranks.experts)).long().clamp(0, ranks.experts - 1)
        goes = ids.new_zeros(group.size, len(ids)).scatter_(0, _owners(tuple(ranks.shares), ids.device)[ids].T, 1)
        loads = ids.new_zeros(ranks.experts).scatter_add_(0, ids.flatten(), ids.new_ones(()).expand(ids.numel()))
        notes = [ids.new_tensor([*asked, *flags])] if asked or flags else []
        table = group.gather(torch.cat([goes.sum(1), loads, *notes])[None], 0, [1] * group.size).tolist()
        self._sent = goes.nonzero_static(size=sum(table[group.rank][: group.size]))[:, 1].to(index.device)
        self._counts = [row[: group.size] for row in table]
        totals = [sum(column) for column in zip(*table, strict=True)][group.size :]
        self.loads = totals[own.start : own.stop]
        self.asked = [bool(count) for count in totals[ranks.experts :][own.start : own.stop]]
        self.flags = [bool(count) for count in totals[ranks.experts + len(asked) :]]

    def dispatch(self, rows: Tensor, weights: Tensor | None) -> Pairs:
        ranks, slots = self._ranks, self._index.shape[1]
        rows = self._send(self._own_tokens(rows))
        if weights is None:
            ids = self._send(self._index).long()
        else:  # one message for both, in which floats hold the ids exactly
            dtype = torch.promote_types(weights.dtype, torch.float32)
            both = self._send(torch.cat([self._own_tokens(weights).to(dtype), self._index.to(dtype)], 1))
            weights, ids = both[:, :slots].to(weights.dtype), both[:, slots:].long()
        ids = ids.flatten()
        from_first = (ids.clamp(0, ranks.experts - 1) - ranks.own.start) % ranks.experts  # other ranks' come last
        if self._sorts:
            order = from_first.argsort(stable=True)[: sum(self.loads)]
        else:
            order = (from_first < len(ranks.own)).nonzero_static(size=sum(self.loads))[:, 0]
        self._rows, self._received = order // slots, len(rows)
        weights = None if weights is None else weights.flatten().index_select(0, order)
        return Pairs(rows.index_select(0, self._rows), ids[order] - ranks.own.start, weights)

    def combine(self, results: Tensor) -> Tensor:
        back = list(zip(*self._counts, strict=True))
        returned = self._ranks.group.all_to_all(_summed(results, self._rows, self._received), back)
        mine, batch_group = _summed(returned, self._sent, len(self._index)), self._ranks.batch_group
        return batch_group.gather(mine, 0, self._sizes) if batch_group else mine

    def _send(self, by_token: Tensor) -> Tensor:
        return self._ranks.group.all_to_all(by_token.index_select(0, self._sent), self._counts)

    def _own_tokens(self, tensor: Tensor) -> Tensor:
        batch_group, sizes = self._ranks.batch_group, self._sizes
        if batch_group is None:
            return tensor
        start, count = sum(sizes[: batch_group.rank]), sizes[batch_group.rank]
        return paired(
            tensor, lambda full: full.narrow(0, start, count), lambda shard: batch_group.gather(shard, 0, sizes)
        )


@functools.cache
def _owners(shares: tuple[range, ...], device: torch.device) -> Tensor:
    """Each expert's rank. It is kept, since the host would wait for each copy to the device."""
    return torch.tensor([rank for rank, share in enumerate(shares) for _ in share], device=device)


def _summed(rows: Tensor, targets: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, targets, rows)


def _with_values(index: Tensor, experts: int) -> Tensor:
    """A trace has no values, so there the experts take turns."""
    if not index.is_meta:
        return index
    if acts_as(index):
        return _scattered(len(index), index.shape[1], experts)
    return (torch.arange(index.numel(), device="cpu") % experts).view(index.shape)


def _scattered(tokens: int, slots: int, experts: int) -> Tensor:
    """Even loads, and a token's experts on as many ranks as by chance. Taking turns would put them on one."""
    if tokens < experts or slots > experts:
        return (torch.arange(tokens * slots, device="cpu") * experts // max(1, tokens * slots)).view(slots, tokens).T
    drawn = torch.rand(tokens // experts + 1, experts, generator=torch.Generator().manual_seed(0), device="cpu")
    token = torch.arange(tokens, device="cpu")
    return (drawn.topk(slots).indices[token // experts] + token[:, None]) % experts
