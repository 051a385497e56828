"""Makes the micro-batches' losses add up to the loss of the whole batch, or finds why they cannot.

The operators that lead to the loss are compared between two micro-batches and their union. A mean over rows becomes a
sum over the count of all micro-batches. Whatever else mixes rows has no such form.
"""

import enum
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from codegen.runtime.collectives.containers import named_leaves
from codegen.runtime.parallel.pipeline.forward import Event
from codegen.runtime.parallel.pipeline.rehearsal import ARITHMETIC, Change, Transcript, Unschedulable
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


class Term(NamedTuple):
    """What has to change at one event: a mean's count, a `divisor`, or the weight of a `mixed` operand. A `factor`
    stays, but must be the same in all micro-batches."""

    at: int
    kind: str
    operand: int = 0


def is_reduction(event: Event) -> bool:
    return event.call is not None and (event.name in (*_BY_LABELS, "sum") or event.name in _BY_ELEMENTS)


class Terms:
    """`transcripts` and `runs` are of two micro-batches and of their union. `differing` are the tensors in which the
    first micro-batch and the union disagree."""

    def __init__(self, transcripts: Sequence[Transcript], runs: Sequence[list[Event]], differing: Collection[int]):
        self._own = own = transcripts[0]
        self._transcripts, self._runs, self._differing = transcripts, runs, differing
        self._kinds: dict[int, _Kind] = {}
        self.terms: list[Term] = []
        self.obstacle = ""  # why the terms give only the mean of the micro-batches' losses
        needed, places = {own.loss}, list[int]()
        for at, event in reversed(list(enumerate(own.events))):
            if needed.intersection(event.outputs or event.inputs[:1]):  # an operator may work in place
                needed.update(event.inputs)
                places.append(at)
        mixing = {at for at in reversed(places) if self._follow(at, needed)}
        # What leads to a mixed number is of one micro-batch alone, so its means keep their own counts.
        local, added = self._leading_to(mixing, places, ()), self._leading_to(places[:1], places, mixing)
        is_torn = any(term.at in local & added and term.kind != "factor" for term in self.terms)
        self.terms = [term for term in self.terms if term.at not in local]
        self.is_mixed = is_torn or self._kinds[own.loss] != _Kind.PART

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
        results = [number for number in event.outputs or event.inputs[:1] if number in needed]
        operands = self._operands(at) if event.call else set[_Kind]()
        for number in results:
            if event.call and _Kind.PART in given:
                kind = self._of_parts(at, operands)
            elif _Kind.MIXED in given | operands or _Kind.PART in given:
                kind = _Kind.MIXED
            else:
                kind = self._of_rows(at, number, _Kind.ROWS in given | operands)
            if kind == _Kind.MIXED and not self.obstacle:
                self.obstacle = f"the loss depends on {event.name}, which mixes the rows of the batch"
            self._kinds[number] = kind
        return any(self._kinds[number] == _Kind.MIXED for number in results)

    def _of_rows(self, at: int, number: int, has_rows: bool) -> _Kind:
        event, shapes = self._own.events[at], [each.forms[number].shape for each in self._transcripts]
        if len(set(map(len, shapes))) > 1 or number in self._differing:
            return _Kind.MIXED
        if (longer := sum(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True))) > 0:
            return _Kind.ROWS if longer == 1 else _Kind.MIXED
        if not (event.call and has_rows):
            return _Kind.SAME
        if shapes[0] or not is_reduction(event):
            return _Kind.MIXED
        _, args, kwargs = self._runs[0][at].call  # type: ignore[misc]
        reduction = kwargs.get("reduction", "sum" if event.name == "sum" else "mean")
        has_labels = event.name in _BY_LABELS and reduction == "mean"
        is_known = kwargs.get("size_average") is kwargs.get("reduce") is None
        if not is_known or (has_labels and any(isinstance(each, Staged) for each in (*args[1:], *kwargs.values()))):
            return _Kind.MIXED
        self.terms += [Term(at, "labels" if has_labels else reduction)] * (reduction != "sum")
        return _Kind.PART

    def _of_parts(self, at: int, operands: set[_Kind]) -> _Kind:
        """Only what is linear keeps parts adding up."""
        _, args, _ = self._runs[0][at].call  # type: ignore[misc]
        name = self._own.events[at].name
        kinds = [self._kinds.get(each.number) if isinstance(each, Staged) else None for each in args[:2]]
        others, plain = [kind for kind in kinds if kind != _Kind.PART], name.strip("_")
        if name in _KEEPING and kinds[0] == _Kind.PART:
            return _Kind.PART
        if plain in _SUMS:
            is_zero = [isinstance(each, int | float) and each == 0 for each in args]
            mixed = [place for place, kind in enumerate(kinds) if kind != _Kind.PART and not is_zero[place]]
            self.terms += [Term(at, "mixed", place) for place in mixed]
            if {kinds[place] for place in mixed} - {_Kind.SAME} and not self.obstacle:
                self.obstacle = "the loss adds a number that does not come from the model's layers"
            return _Kind.PART
        is_linear = plain in _PRODUCTS or (plain in _QUOTIENTS and kinds[0] == _Kind.PART)
        if is_linear and others in ([None], [_Kind.SAME]) and operands <= {_Kind.SAME}:
            return _Kind.PART
        return _Kind.MIXED

    def _operands(self, at: int) -> set[_Kind]:
        """The kinds of an operator's other operands, which every rank has."""
        name, kinds = self._own.events[at].name, set[_Kind]()
        leaves = [[leaf for _, leaf in named_leaves(run[at].call[1:], "")] for run in self._runs]  # type: ignore[index]
        if len(set(map(len, leaves))) > 1:
            return {_Kind.MIXED}
        for place, values in enumerate(zip(*leaves, strict=True)):
            is_tensor = isinstance(values[0], Tensor) and not isinstance(values[0], Staged)
            if not (is_tensor or (name in ARITHMETIC and isinstance(values[0], int | float))):
                continue
            first, second, joined = (torch.as_tensor(each).detach() for each in values)
            if not first.shape == second.shape == joined.shape:
                # What was drawn at random between layers cannot be compared.
                is_comparable = first.is_floating_point() and not self._own.is_random
                kinds.add(_Kind.ROWS if not is_comparable or _begins_with(joined, first) else _Kind.MIXED)
            elif first.equal(joined) and first.equal(second):
                kinds.add(_Kind.SAME)
                self.terms += [Term(at, "factor", place)] * (name in ARITHMETIC and is_tensor and not first.dim())
            elif name.strip("_") in _QUOTIENTS and place == 1 and _adds_up(first, second, joined):
                self.terms.append(Term(at, "divisor", place))
            else:
                kinds.add(_Kind.MIXED)
        return kinds


def _adds_up(first: Tensor, second: Tensor, joined: Tensor) -> bool:
    return not first.dim() and bool(torch.isclose((first + second).double(), joined.double()))


def _begins_with(joined: Tensor, first: Tensor) -> bool:
    """Whether `first` is the start of `joined`, up to what another batch size does to rounding."""
    if joined.dim() != first.dim() or any(a < b for a, b in zip(joined.shape, first.shape, strict=True)):
        return False
    start, first = joined[tuple(map(slice, first.shape))].float().nan_to_num(), first.float().nan_to_num()
    is_precise = joined.itemsize >= 4 and not torch.is_autocast_enabled(joined.device.type)
    return bool((start - first).norm() <= (1e-3 if is_precise else 0.1) * first.norm())


def differing(own: dict[int, Tensor], joined: dict[int, Tensor], is_random: bool) -> Iterator[int]:
    """Dropout draws other numbers for a larger tensor, so only those of one size can then be compared."""
    for number in own.keys() & joined.keys():
        is_comparable = not is_random or own[number].shape == joined[number].shape
        if is_comparable and not _begins_with(joined[number], own[number]):
            yield number


def changes_for(
    terms: Sequence[Terms], runs: Sequence[list[Event]], shares: Sequence[float]
) -> list[dict[int, Change]]:
    """For each micro-batch, by event. `shares` are their shares of the rows."""
    counted = [[term for term in each.terms if term.kind != "factor"] for each in terms]
    if len({tuple(term.kind for term in each) for each in counted}) > 1:
        raise Unschedulable("the micro-batches compute their losses in different ways")
    factors = [
        [_count(term, run) for term in each.terms if term.kind == "factor"]
        for each, run in zip(terms, runs, strict=True)
    ]
    for column in zip(*factors, strict=False):
        if not all(each is column[0] or each == column[0] for each in column):
            raise Unschedulable("the loss has a factor that differs between the micro-batches")
    changes: list[dict[int, Change]] = [{} for _ in runs]
    for column in zip(*counted, strict=True):
        counts = list(map(_count, column, runs))
        if column[0].kind == "divisor" and any(count == 1 for count in counts):  # perhaps an empty one, clamped
            raise Unschedulable("the loss divides by a count that is 1 in a micro-batch")
        total = sum(counts)
        for own, term, count, share in zip(changes, column, counts, shares, strict=True):
            changed = functools.partial(_changed, term, share if term.kind == "mixed" else count, total)
            own[term.at] = functools.partial(_chained, changed, own.get(term.at))
    return changes


def _chained(change: Any, earlier: Change | None, function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(change, earlier(function) if earlier else function)


def _count(term: Term, run: list[Event]) -> Any:
    _, args, kwargs = run[term.at].call  # type: ignore[misc]
    if term.kind in ("divisor", "factor"):
        return [leaf for _, leaf in named_leaves((args, kwargs), "")][term.operand]
    if term.kind != "labels":
        return 0 if term.kind == "mixed" else len(args[0]) if term.kind == "batchmean" else args[0].numel()
    target, weight = args[1], kwargs.get("weight")
    if target.is_floating_point():  # probabilities
        return target.numel() // target.shape[min(1, target.dim() - 1)]
    is_counted = target != kwargs.get("ignore_index", -100)
    return is_counted.sum() if weight is None else (weight[target * is_counted] * is_counted).sum()


def _changed(term: Term, count: Any, total: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if term.kind == "divisor":
        return function(args[0], total, *args[2:], **kwargs)
    if term.kind == "mixed":
        return function(*(each * count if at == term.operand else each for at, each in enumerate(args)), **kwargs)
    if term.kind == "labels":
        return function(*args, **kwargs | {"reduction": "sum"}) / total
    return function(*args, **kwargs) * (count / total) if count else args[0].sum()
