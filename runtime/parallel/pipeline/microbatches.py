"""Splits a batch, and prepares for each micro-batch what the stages need to run it alone."""

import collections
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.runtime.collectives import generators
from codegen.runtime.collectives.containers import map_tensors, named_leaves, tensors_in
from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.parallel.pipeline import losses
from codegen.runtime.parallel.pipeline.forward import Event
from codegen.runtime.parallel.pipeline.losses import Terms
from codegen.runtime.parallel.pipeline.rehearsal import Change, Rehearsal, Replay, Transcript, Unschedulable
from codegen.runtime.parallel.pipeline.staged import Form
from codegen.runtime.sharding.installation import Installation

_KNOWN_SIZES, _KNOWN_PATHS = 512, 8  # transcripts are kept for so many sizes of micro-batch, and so many for each
Batch = tuple[Sequence[Any], dict[str, Any]]


@attrs.define(eq=False)
class Microbatch:
    """`weight` multiplies its loss."""

    rows: range
    loss_of: Callable[[], Any]
    seed: int
    key: object
    transcript: Transcript = None  # type: ignore[assignment]
    events: list[Event] = attrs.field(factory=list)
    changes: dict[int, Change] = attrs.field(factory=dict)
    weight: float = 1.0


class Planner:
    """With `approximate`, what mixes the rows of a batch is computed for each micro-batch, and averaged."""

    def __init__(self, model: nn.Module, installation: Installation, loss: Callable[..., Any], approximate: bool):
        self._model, self._installation, self._loss, self._approximate = model, installation, loss, approximate
        self._transcripts = collections.OrderedDict[object, list[Transcript]]()
        self._terms: dict[object, Terms] = {}
        # The ranks of a folded axis have batches of their own, and must still run the same forwards.
        self._folded = [axis for axis in installation.all_axes if axis.folded and axis.size > 1]

    def forget(self) -> None:
        self._transcripts.clear()

    def prepare(self, batch: Batch, count: int) -> list[list[Microbatch]]:
        """In groups that send tensors of the same sizes."""
        rows = self._together(functools.partial(_rows_of, batch))
        count, state = min(count, rows), self._state()
        ends = [at * (rows // count) + min(at, rows % count) for at in range(count + 1)]
        make = functools.partial(self._microbatch, batch, rows, state)
        microbatches = [make(range(ends[at], ends[at + 1])) for at in range(count)]
        self._require_alike(count, "numbers of rows")
        for microbatch in microbatches:
            if self._anywhere(not self._together(functools.partial(self._find, microbatch))):
                self._together(functools.partial(self._rehearse, microbatch))
        if count > 1:
            terms = [self._terms_of(microbatches, at, make, state) for at in range(count)]
            self._together(functools.partial(self._weigh, microbatches, terms, rows))
        groups = collections.defaultdict[object, list[Microbatch]](list)
        for microbatch in microbatches:
            microbatch.events = []
            groups[microbatch.transcript.buffers].append(microbatch)
        self._require_alike([len(group) for group in groups.values()], "sizes of micro-batch")
        if any(microbatch.transcript.is_random for microbatch in microbatches):
            torch.rand(1, device="cpu")  # so that the next step has other seeds
        return list(groups.values())

    def _microbatch(self, batch: Batch, total: int, state: Any, rows: range) -> Microbatch:
        args, kwargs = map_tensors(lambda t: t[rows.start : rows.stop] if t.dim() and len(t) == total else t, batch)
        described = [
            (name, Form.of(leaf) if isinstance(leaf, Tensor) else None)
            for name, leaf in named_leaves((args, kwargs), "")
        ]
        seed = zlib.crc32(f"{state[0]} {rows.start}".encode())
        return Microbatch(
            rows, functools.partial(self._loss, self._model, *args, **kwargs), seed, (state[1], *described)
        )

    @on_shards
    def _state(self) -> tuple[int, int]:
        """A seed, and a hash of all beside the batch that decides the forms of the layers' results."""
        modules = list(self._model.modules())
        held = [(p.requires_grad, p.dtype) for module in modules for p in module._parameters.values() if p is not None]
        device = self._installation.pipeline.device_type  # type: ignore[union-attr]
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        seed = zlib.crc32(generators.state_of(torch.default_generator))
        return seed, hash((autocast, *held, *(module.training for module in modules)))

    def _find(self, microbatch: Microbatch) -> bool:
        known = self._transcripts.setdefault(microbatch.key, [])
        self._transcripts.move_to_end(microbatch.key)
        if len(self._transcripts) > _KNOWN_SIZES:
            self._transcripts.popitem(last=False)
        for transcript in known:
            replay = Replay(self._installation, transcript)
            if replay.matches(self._model, microbatch.loss_of, microbatch.seed):
                microbatch.transcript, microbatch.events = transcript, replay.events
                return True
        return False

    def _rehearse(self, microbatch: Microbatch) -> None:
        transcript = self._rehearsal(microbatch).transcript
        for event in transcript.events:
            event.call = event.call and (None, (), {})  # the arguments would keep their memory
        known = self._transcripts[microbatch.key]
        known[:] = [transcript, *known[: _KNOWN_PATHS - 1]]
        if not self._find(microbatch):
            raise Unschedulable("the code between layers does not do the same thing twice")

    def _rehearsal(self, microbatch: Microbatch, keeps: Any = None) -> Rehearsal:
        """It leaves running statistics as they were."""
        buffers = on_shards(lambda: [(each, each.clone()) for each in self._model.buffers()])()
        rehearsal = Rehearsal(self._installation, self._model, microbatch.seed, keeps)
        try:
            rehearsal.rehearse(microbatch.loss_of)
        finally:
            on_shards(lambda: [each.data.copy_(old) for each, old in buffers if each.shape == old.shape])()
        return rehearsal

    def _terms_of(self, microbatches: list[Microbatch], at: int, make: Any, state: Any) -> Terms:
        first = microbatches[at]
        key = state[1], first.transcript.structure
        if self._anywhere(key not in self._terms):
            self._terms[key] = self._together(functools.partial(self._compare, microbatches, at, make))
        return self._terms[key]

    def _compare(self, microbatches: list[Microbatch], at: int, make: Any) -> Terms:
        """Rehearses a micro-batch alone, and together with its neighbour."""
        first, second = microbatches[min(at, len(microbatches) - 2) :][:2]
        own = first.transcript
        reduced = {event.inputs[0] for event in own.events if losses.is_reduction(event) and event.inputs}
        of_layers = {number for event in own.events if event.call is None for number in event.outputs}

        def keeps(number: int, form: Form) -> bool:
            return number in reduced or (number in of_layers and form.shape == own.forms[number].shape)

        joined = self._rehearsal(make(range(first.rows.start, second.rows.stop)), keeps)
        alone = self._rehearsal(first, lambda number, _: number in joined.kept)
        if len({each.transcript.structure for each in (first, second, joined, alone)}) > 1:
            raise Unschedulable("the code between layers takes different paths for different rows of the batch")
        found = set(losses.differing(alone.kept, joined.kept, own.is_random))
        differs = torch.tensor([number in found for number in range(len(own.forms))], device="cpu")
        for axis in self._installation.batch_axes:
            differs = axis.from_each_rank(differs).any(0)
        runs = [first.events, second.events, joined.events]
        terms = Terms([own, second.transcript, joined.transcript], runs, set(differs.nonzero().flatten().tolist()))
        for name, module in self._model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                terms.obstacle = f"{name} normalises over the rows of the batch"
        return terms

    def _weigh(self, microbatches: list[Microbatch], terms: list[Terms], rows: int) -> None:
        if obstacle := next((each.obstacle for each in terms if each.obstacle and not self._approximate), None):
            raise Unschedulable(f"{obstacle} (with approximate=True, each micro-batch has its own)")
        shares = [len(each.rows) / rows for each in microbatches]
        if any(each.is_mixed for each in terms):
            for microbatch, share in zip(microbatches, shares, strict=True):
                microbatch.weight = share
            return
        changes = losses.changes_for(terms, [each.events for each in microbatches], shares)
        for microbatch, own in zip(microbatches, changes, strict=True):
            microbatch.changes = own

    def _anywhere(self, is_so: bool) -> bool:
        flag = torch.tensor([is_so], device="cpu")
        for axis in self._folded:
            flag = axis.from_each_rank(flag).any(0)
        return bool(flag)

    def _together(self, work: Callable[[], Any]) -> Any:
        try:
            result = work()
        except Unschedulable:
            self._anywhere(True)
            raise
        if self._anywhere(False):
            raise Unschedulable("the batch of a rank that shares the experts cannot be split")
        return result

    def _require_alike(self, value: object, what: str) -> None:
        mine = torch.tensor([zlib.crc32(repr(value).encode())], device="cpu")
        if self._anywhere(any([bool((axis.from_each_rank(mine) != mine).any()) for axis in self._folded])):  # noqa: C419
            raise Unschedulable(f"the ranks that share the experts have different {what}")


def _rows_of(batch: Batch) -> int:
    """Those of the first tensor. A tensor with one row, or with no dimension, goes to every micro-batch."""
    tensors = {
        name: tensor for name, tensor in tensors_in(dict(enumerate(batch[0])) | batch[1], "batch") if tensor.dim()
    }
    if not (rows := len(next(iter(tensors.values()), ()))):
        raise Unschedulable("the batch has no tensor with rows")
    for name, tensor in tensors.items():
        if len(tensor) not in (1, rows):
            raise Unschedulable(f"{name} has {len(tensor)} rows, and the batch has {rows}")
        if tensor.requires_grad:
            raise Unschedulable(f"{name} requires a gradient")
    return rows
