"""Makes the micro-batches' losses add up to the loss of the whole batch, or finds why they cannot.

In each step, the operators that lead to the loss are compared between the micro-batches and the whole batch. A mean
over rows becomes a sum over the count of all micro-batches, and a plain number becomes that of the whole batch.
Whatever else mixes rows has no such form.
"""

import enum
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from codegen.runtime.collectives.containers import named_leaves
from codegen.runtime.parallel.pipeline.forward import Event
from codegen.runtime.parallel.pipeline.rehearsal import ARITHMETIC, Change, Transcript
from codegen.runtime.parallel.pipeline.rows import Rows, is_close
from codegen.runtime.parallel.pipeline.staged import Staged

_BY_LABELS = ("cross_entropy", "nll_loss")
_BY_ELEMENTS = frozenset(
    """mean mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
    soft_margin_loss poisson_nll_loss""".split()
)
_KEEPING = frozenset("to float double type type_as clone contiguous view reshape squeeze neg __neg__ sum mean".split())
_SUMS = ("add", "radd", "iadd", "sub", "rsub", "isub")
_PRODUCTS, _QUOTIENTS = ("mul", "rmul", "imul"), ("div", "truediv", "itruediv", "true_divide")


class _Kind(enum.Enum):
    ROWS = enum.auto()  # each row follows from that row of the batch
    SAME = enum.auto()  # in every micro-batch
    PART = enum.auto()  # a number that adds up over the micro-batches
    MIXED = enum.auto()


class _Term(NamedTuple):
    """What has to change at one event: a mean's count, or an operand, which becomes the `whole` batch's or gets the
    micro-batch's `share`."""

    at: int
    kind: str
    operand: int = 0


class Terms:
    """`runs` are the events of the micro-batches, which have these `shares` of the rows, and `whole` the batch's."""

    def __init__(
        self, own: Transcript, rows: Rows, runs: Sequence[list[Event]], whole: list[Event], shares: Sequence[float]
    ) -> None:
        self._own, self._rows, self._runs, self._whole, self._shares = own, rows, runs, whole, shares
        self._kinds: dict[int, _Kind] = {}
        self._compared: dict[int, _Kind] = {}  # by id; most layers are given the same masks and tables
        self._terms: list[_Term] = []
        self.obstacle = ""  # why the terms do not give the loss of the whole batch
        backwards = list(reversed(range(len(own.events))))
        last = next(at for at in backwards if own.loss in (own.events[at].outputs or own.events[at].inputs[:1]))
        places = sorted(self._leading_to([last], backwards, ()))
        needed = {own.loss}.union(*(own.events[at].inputs for at in places))
        mixing = {at for at in places if self._follow(at, needed)}
        # What leads to a mixed number is of one micro-batch alone, so its means keep their own counts.
        local, added = self._leading_to(mixing, backwards, ()), self._leading_to([last], backwards, mixing)
        is_torn = any(term.at in local & added for term in self._terms)
        self._terms = [term for term in self._terms if term.at not in local]
        self.is_mixed = is_torn or self._kinds[own.loss] != _Kind.PART

    def changes(self) -> list[dict[int, Change]]:
        """For each micro-batch, by event."""
        changes: list[dict[int, Change]] = [{} for _ in self._runs]
        for term in reversed(self._terms):
            if term.kind in ("whole", "share"):
                counts, total = self._shares, _arguments(self._whole[term.at])[0][term.operand]
            else:
                counts = [_count(term.kind, *_arguments(run[term.at])) for run in self._runs]
                total = sum(counts)
            for own, count in zip(changes, counts, strict=True):
                changed = functools.partial(_changed, term, count, total)
                own[term.at] = functools.partial(_chained, changed, own.get(term.at))
        return changes

    def _leading_to(self, ends: Collection[int], places: list[int], stops: Collection[int]) -> set[int]:
        """Those of the events at `places`, which go backwards. No path goes through one of `stops`."""
        needed, found = set[int](), set[int]()
        for at in places:
            event = self._own.events[at]
            if at not in stops and (at in ends or needed.intersection(event.outputs or event.inputs[:1])):
                needed.update(event.inputs)
                found.add(at)
        return found

    def _follow(self, at: int, needed: set[int]) -> bool:
        """Returns whether the event mixes rows."""
        event = self._own.events[at]
        given = {self._kinds.get(number, _Kind.ROWS) for number in event.inputs}
        results = [number for number in event.outputs or event.inputs[:1] if number in needed]  # or in place
        operands = self._of_operands(at) if event.call else self._of_layer_arguments(at)
        for number in results:
            if event.call and _Kind.PART in given:
                kind = self._of_parts(at, operands)
            elif _Kind.MIXED in given | operands or _Kind.PART in given:
                kind = _Kind.MIXED
            else:
                kind = self._of_rows(at, number, _Kind.ROWS in given | operands)
            if kind == _Kind.MIXED and not self.obstacle:
                what = event.name if event.call else f"the layer {event.name}"
                mixes = "is given a tensor that depends on all rows" if _Kind.MIXED in operands else "mixes the rows"
                self.obstacle = f"the loss depends on {what}, which {mixes} of the batch"
            self._kinds[number] = kind
        return any(self._kinds[number] == _Kind.MIXED for number in results)

    def _of_rows(self, at: int, number: int, has_rows: bool) -> _Kind:
        event = self._own.events[at]
        if event.call and has_rows and not self._own.forms[number].shape:
            return self._of_reduction(at)
        if number in self._rows.mixed:
            return _Kind.MIXED
        return _Kind.ROWS if number in self._rows.dims else _Kind.MIXED if event.call and has_rows else _Kind.SAME

    def _of_reduction(self, at: int) -> _Kind:
        event, (args, kwargs) = self._own.events[at], _arguments(self._whole[at])
        reduction = kwargs.get("reduction", "sum" if event.name == "sum" else "mean")
        has_labels = event.name in _BY_LABELS and reduction == "mean"
        if event.name in _BY_LABELS:
            class_dim = min(1, args[0].dim() - 1)
            is_known = isinstance(args[0], Staged) and self._rows.dims.get(args[0].number) != class_dim
            is_known &= not (has_labels and any(isinstance(each, Staged) for each in (*args[1:], *kwargs.values())))
        else:  # operands that broadcast could pair each row with every other
            is_known = event.name in ("sum", *_BY_ELEMENTS) and len(set(event.shapes[1:3])) == 1
        if not is_known or not kwargs.get("size_average") is kwargs.get("reduce") is None:
            return _Kind.MIXED
        self._terms += [_Term(at, "labels" if has_labels else reduction)] * (reduction != "sum")
        return _Kind.PART

    def _of_parts(self, at: int, operands: set[_Kind]) -> _Kind:
        """Only what is linear keeps parts adding up."""
        args, name = _arguments(self._whole[at])[0], self._own.events[at].name
        kinds = [self._kinds.get(each.number) if isinstance(each, Staged) else None for each in args[:2]]
        others, plain = [kind for kind in kinds if kind != _Kind.PART], name.strip("_")
        if name in _KEEPING and kinds[0] == _Kind.PART:
            return _Kind.PART
        if not operands <= {_Kind.SAME} or _Kind.ROWS in kinds:
            return _Kind.MIXED
        if plain in _SUMS:
            self._terms += [_Term(at, "share", place) for place, kind in enumerate(kinds) if kind != _Kind.PART]
            return _Kind.PART
        is_linear = plain in _PRODUCTS or (plain in _QUOTIENTS and kinds[0] == _Kind.PART)
        return _Kind.PART if is_linear and others in ([None], [_Kind.SAME]) else _Kind.MIXED

    def _of_operands(self, at: int) -> set[_Kind]:
        """Of those that every rank has. Other integers than those of arithmetic are sizes and dimensions."""
        name, kinds, (args, _) = self._own.events[at].name, set[_Kind](), _arguments(self._whole[at])
        leaves = [[leaf for _, leaf in named_leaves(_arguments(run[at]), "")] for run in (self._whole, *self._runs)]
        if len(set(map(len, leaves))) > 1:
            return {_Kind.MIXED}
        numbers = (int, float) if name in ARITHMETIC else (float,)
        for place, values in enumerate(zip(*leaves, strict=True)):
            is_operand = [isinstance(each, (Tensor, *numbers)) and not isinstance(each, Staged) for each in values]
            if name == "scaled_dot_product_attention" and is_operand[0] and isinstance(values[0], Tensor):
                kinds.add(self._of_tensor(values[0], values[1:]))  # a mask, which a micro-batch may not need
                continue
            if not all(is_operand):
                kinds.update([_Kind.MIXED] * any(is_operand))
                continue
            whole, *parts = (v if isinstance(v, Tensor) else torch.tensor(v, dtype=torch.float64) for v in values)
            if name in ARITHMETIC and place < len(args) and not whole.dim() and not whole.requires_grad:
                is_same = all(each.equal(whole) for each in parts)
                self._terms += [_Term(at, "whole", place)] * (not is_same)
                kinds.add(_Kind.SAME)
            elif name == "__getitem__" and all(map(_counts_up, values)) and len(whole) == sum(map(len, parts)):
                kinds.add(_Kind.ROWS)
            else:
                kinds.add(self._of_tensor(whole, parts))
        return kinds

    def _of_layer_arguments(self, at: int) -> set[_Kind]:
        """A micro-batch without padding may give a layer no mask."""
        wholes, given = self._whole[at].plain, [run[at].plain for run in self._runs]
        for place, whole in enumerate(wholes):
            if id(whole) not in self._compared:
                parts = [own[place] if len(own) == len(wholes) else None for own in given]
                self._compared[id(whole)] = self._of_tensor(whole, parts)
        return {self._compared[id(whole)] for whole in wholes}

    def _of_tensor(self, whole: Tensor, parts: Sequence[Tensor | None]) -> _Kind:
        given = [part for part in parts if part is not None]
        if any(part.dim() != whole.dim() for part in given):
            return _Kind.MIXED
        kind, pieces = _Kind.SAME, [whole] * len(parts)
        if dims := {dim for part in given for dim in range(whole.dim()) if part.shape[dim] != whole.shape[dim]}:
            extent = whole.shape[dim := min(dims)]
            sizes = [round(s * extent) if p is None else p.shape[dim] for p, s in zip(parts, self._shares, strict=True)]
            if sum(sizes) != extent:
                return _Kind.MIXED
            kind, pieces = _Kind.ROWS, list(whole.split(sizes, dim))
        tolerance = 1e-5 if whole.itemsize >= 4 else 0.01  # another batch size may round a teacher's results otherwise
        pairs = zip(parts, pieces, strict=True)
        return kind if all(part is None or is_close(part, piece, tolerance) for part, piece in pairs) else _Kind.MIXED


def _arguments(event: Event) -> tuple[Any, dict[str, Any]]:
    assert event.call is not None
    return event.call[1:]


def _counts_up(index: Any) -> bool:
    """As the rows do in `logits[arange(rows), last]`."""
    is_vector = isinstance(index, Tensor) and index.dim() == 1 and index.dtype != torch.bool
    return is_vector and index.tolist() == list(range(len(index)))


def _chained(change: Any, inner: Change | None, function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(change, inner(function) if inner else function)


def _count(kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if kind != "labels":
        return len(args[0]) if kind == "batchmean" else args[0].numel()
    target, weight = args[1], kwargs.get("weight")
    if target.is_floating_point():  # probabilities
        return target.numel() // target.shape[min(1, target.dim() - 1)]
    is_counted = target != kwargs.get("ignore_index", -100)
    return is_counted.sum() if weight is None else (weight[target * is_counted] * is_counted).sum()


def _changed(term: _Term, count: Any, total: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if term.kind in ("whole", "share"):
        operand = total if term.kind == "whole" else args[term.operand] * count
        return function(*args[: term.operand], operand, *args[term.operand + 1 :], **kwargs)
    if term.kind == "labels":
        return function(*args, **kwargs | {"reduction": "sum"}) / total
    return function(*args, **kwargs) * (count / total) if count else args[0].sum()
