"""Splits a batch, and prepares for each micro-batch what the stages need to run it alone."""

import collections
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.plan.errors import InstallError
from codegen.runtime.collectives import generators
from codegen.runtime.collectives.containers import map_tensors, named_leaves, tensors_in
from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.forward import Event
from codegen.runtime.parallel.pipeline.losses import Terms
from codegen.runtime.parallel.pipeline.rehearsal import (
    Change,
    Rehearsal,
    Replay,
    Transcript,
    Unschedulable,
    WholeReplay,
)
from codegen.runtime.parallel.pipeline.rows import Rows, probed
from codegen.runtime.parallel.pipeline.staged import Form
from codegen.runtime.sharding.installation import Installation

_KNOWN_SIZES, _KNOWN_PATHS = 512, 8  # transcripts are kept for so many sizes of micro-batch, and so many for each
Batch = tuple[Sequence[Any], dict[str, Any]]
_OTHER_PATHS = "the code between layers takes different paths for different rows of the batch"


class Unrepeatable(InstallError):
    """It is too late to run the whole batch instead, since the script's state has moved on."""


@attrs.define(eq=False)
class Microbatch:
    """`weight` multiplies its loss."""

    rows: range
    loss_of: Callable[[], Any]
    seed: int
    key: tuple[object, ...]
    transcript: Transcript = None  # type: ignore[assignment]
    events: list[Event] = attrs.field(factory=list)
    changes: dict[int, Change] = attrs.field(factory=dict)
    weight: float = 1.0


class Planner:
    """With `approximate`, what mixes the rows of a batch is computed for each micro-batch, and averaged."""

    def __init__(self, model: nn.Module, installation: Installation, loss: Callable[..., Any], approximate: bool):
        self._model, self._installation, self._loss, self._approximate = model, installation, loss, approximate
        self._transcripts = collections.OrderedDict[object, list[Transcript]]()
        self._rows: dict[object, Rows] = {}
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
            self._weigh(microbatches, make)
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
        loss_of = functools.partial(_on_copies, self._loss, self._model, (args, kwargs))
        return Microbatch(rows, loss_of, seed, (state[1], *described))

    @on_shards
    def _state(self) -> tuple[int, int]:
        """A seed, and a hash of all beside the batch that decides the forms of the layers' results."""
        modules = list(self._model.modules())
        held = [(p.requires_grad, p.dtype) for module in modules for p in module._parameters.values() if p is not None]
        device = self._installation.pipeline.device_type  # type: ignore[union-attr]
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        seed = zlib.crc32(generators.state_of(torch.default_generator))
        rates = [bool(value) for module in modules for value in vars(module).values() if type(value) is float]
        return seed, hash((autocast, *held, *rates, *(module.training for module in modules)))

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
        transcript = Rehearsal(self._installation, self._model, microbatch.seed).rehearse(microbatch.loss_of)
        numbers = _numbers(transcript.events)
        for event in transcript.events:
            event.call, event.plain = event.call and (None, (), {}), ()  # the arguments would keep their memory
        known = self._transcripts[microbatch.key]
        known[:] = [transcript, *known[: _KNOWN_PATHS - 1]]
        if not self._find(microbatch):
            raise Unschedulable("the code between layers does not do the same thing twice")
        if _numbers(microbatch.events) != numbers:
            self.forget()
            raise Unrepeatable(
                "the loss is computed with other numbers each time, and a schedule runs its code several times; "
                "advance counters and schedules outside the step, and pass their values in"
            )

    def _weigh(self, microbatches: list[Microbatch], make: Callable[[range], Microbatch]) -> None:
        shares = [len(each.rows) / microbatches[-1].rows.stop for each in microbatches]
        try:
            rows = self._rows_in(microbatches, make)
            terms = self._together(functools.partial(self._terms_of, microbatches, make, rows, shares))
        except Unschedulable as reason:
            if not self._approximate:
                raise Unschedulable(f"{reason} (with approximate=True, each micro-batch has its own)") from None
            terms = None
        if terms is None or terms.is_mixed:
            for microbatch, share in zip(microbatches, shares, strict=True):
                microbatch.weight = share
            return
        for microbatch, changes in zip(microbatches, terms.changes(), strict=True):
            microbatch.changes = changes

    def _rows_in(self, microbatches: list[Microbatch], make: Callable[[range], Microbatch]) -> Rows:
        """Probes one pair of neighbours for each pair of sizes."""
        structure, found = microbatches[0].transcript.structure, []
        if self._anywhere(any(each.transcript.structure != structure for each in microbatches)):
            raise Unschedulable(_OTHER_PATHS)
        pairs = {tuple(len(each.rows) for each in pair): pair for pair in itertools.pairwise(microbatches)}
        self._require_alike(len(pairs), "numbers of rows")
        for sizes, (first, second) in pairs.items():
            # Results without elements, as of a micro-batch without labels, show nothing.
            key = first.key[0], structure, sizes, any(0 in form.shape for form in first.transcript.forms)
            if self._anywhere(key not in self._rows):
                losses = [each.loss_of for each in (make(range(first.rows.start, second.rows.stop)), first, second)]
                arguments = self._installation, self._model, (first.transcript, second.transcript), losses
                self._rows[key] = self._together(functools.partial(probed, *arguments))
            found.append(self._rows[key])
        return functools.reduce(operator.or_, found)

    def _terms_of(self, microbatches: list[Microbatch], make: Any, rows: Rows, shares: list[float]) -> Terms:
        transcripts, whole = [each.transcript for each in microbatches], make(range(microbatches[-1].rows.stop))
        all_forms = zip(*(each.forms for each in transcripts), strict=True)
        shapes = [_joined(forms, rows.dims.get(at)) for at, forms in enumerate(all_forms)]
        replays = (WholeReplay(self._installation, each, shapes) for each in dict.fromkeys(transcripts))
        matching = (each for each in replays if each.matches(self._model, whole.loss_of, whole.seed))
        if not rows.is_one_path or (replay := next(matching, None)) is None:
            raise Unschedulable(_OTHER_PATHS)
        terms = Terms(transcripts[0], rows, [each.events for each in microbatches], replay.events, shares)
        stateful = next((f"each forward changes the state of {t.stateful}" for t in transcripts if t.stateful), "")
        if (obstacle := stateful or terms.obstacle) and not self._approximate:
            raise Unschedulable(obstacle)
        return terms

    def _anywhere(self, is_so: bool) -> bool:
        return links.anywhere(self._folded, [is_so])[0]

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


def _joined(forms: Sequence[Form], dim: int | None) -> tuple[int, ...]:
    shape = forms[0].shape
    if dim is None or any(len(form.shape) <= dim for form in forms):
        return shape
    return *shape[:dim], sum(form.shape[dim] for form in forms), *shape[dim + 1 :]


def _numbers(events: list[Event]) -> str:
    """As text, in which NaN equals itself."""
    leaves = (leaf for event in events if event.call for _, leaf in named_leaves(event.call[1:], ""))
    return str([float(v) for v in leaves if isinstance(v, int | float) or (type(v) is Tensor and not v.dim())])


def _on_copies(loss: Callable[..., Any], model: nn.Module, batch: Batch) -> Any:
    """The code may change its inputs in place."""
    args, kwargs = map_tensors(Tensor.clone, batch)
    return loss(model, *args, **kwargs)
