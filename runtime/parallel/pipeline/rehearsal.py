"""Under a schedule, a stage runs without the others. It then takes their messages from a transcript.

A rehearsal is one plain forward that writes the transcript. A replay runs the model's code again with it, and computes
at most one stage.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy
import torch
from torch import Tensor, nn

from codegen.plan.errors import CodegenError, ShardError
from codegen.runtime.collectives import generators
from codegen.runtime.collectives.containers import map_tensors, named_leaves
from codegen.runtime.collectives.differentiable import paired
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.forward import Event, Forward
from codegen.runtime.parallel.pipeline.joint import Joint
from codegen.runtime.parallel.pipeline.layers import outermost_layers
from codegen.runtime.parallel.pipeline.side_effects import undone
from codegen.runtime.parallel.pipeline.staged import Form, Staged, value_of
from codegen.runtime.sharding.axis import Watcher
from codegen.runtime.sharding.installation import Installation

ARITHMETIC = frozenset(
    """add sub rsub mul div true_divide pow __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__
    __imul__ __truediv__ __itruediv__ __rdiv__ __rtruediv__ __pow__ add_ sub_ mul_ div_""".split()
)
_MASKING = ("__getitem__", "masked_select")
_LET_GO: Any = None
Change = Callable[[Callable[..., Any]], Callable[..., Any]]


class Unschedulable(CodegenError):
    """Why a batch cannot be split into micro-batches that give the same step. All ranks find the same."""


class _Differs(Exception):
    """A micro-batch takes another path than the transcript's."""


class Line(NamedTuple):
    stage: int
    message: bytes
    carried: list[dict[str, Any]]
    has_drawn: bool


@attrs.define(eq=False)
class Transcript:
    """`crossing` has, for each split, the tensors that pass it by number. `is_random` if it draws random numbers."""

    lines: list[Line] = attrs.field(factory=list)
    events: list[Event] = attrs.field(factory=list)
    signatures: list[object] = attrs.field(factory=list)
    forms: list[Form] = attrs.field(factory=list)
    crossing: list[dict[int, Form]] = attrs.field(factory=list)
    loss: int = -1
    is_random: bool = False
    stateful: str = ""  # a module in a layer that each forward changes

    @property
    def structure(self) -> tuple[tuple[str, int], ...]:
        return tuple((event.name, len(event.outputs)) for event in self.events)

    @property
    def buffers(self) -> tuple[tuple[Form, ...], ...]:
        """Micro-batches that are equal in this can share a schedule."""
        return tuple((*each.values(),) for each in (*self.crossing, {0: self.forms[self.loss]}))


class Rehearsal(Joint):
    def __init__(self, installation: Installation, module: nn.Module, seed: int) -> None:
        super().__init__(installation, module)
        self.transcript = Transcript(crossing=[{} for _ in installation.plan.stages[1:]])
        self._seed, self._obstacle = seed, ""

    def rehearse(self, loss_of: Callable[[], Any]) -> Transcript:
        transcript, others = self.transcript, self.installation.generators
        # The graph says which tensors need a gradient. It is never run, so it saves nothing.
        nothing_saved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)  # type: ignore[arg-type, return-value]
        with (
            undone(self._module) as changed,
            _seeded(self._seed, self.device),
            nothing_saved,
            self.around(self._module),
        ):
            before = generators.digest(self.device, others)
            loss = loss_of()
            self.update_caches()
            self._share_other_generators()
            transcript.is_random = generators.digest(self.device, others) != before
        self.close()
        self._note_changes(changed)
        if not isinstance(loss, Staged):
            raise Unschedulable("the loss does not come from the model's layers")
        self._cross(loss, len(transcript.crossing))
        transcript.loss = loss.number
        for event in (event for event in transcript.events if event.reads_values):
            self._obstacle = f"the code between layers reads values of a layer's result, with {event.name}"
        if self._obstacle:
            raise Unschedulable(self._obstacle)
        return transcript

    def _note_changes(self, changed: list[nn.Module]) -> None:
        """A layer runs once for each micro-batch, but the code between layers runs several times."""
        names = {module: name for name, module in self._module.named_modules()}
        in_layers = {inner for layer in outermost_layers(self._module) for inner in layer.modules()}
        is_changed = links.anywhere(self.installation.batch_axes, [module in changed for module in names])
        for module in reversed([*itertools.compress(names, is_changed), *changed]):
            name = names.get(module) or type(module).__name__
            if module in in_layers:
                self.transcript.stateful = name
            else:
                self._obstacle = f"each forward changes a buffer or a number in {name}"

    def tell(self, stage: int, message: bytes | None) -> bytes:
        message, lines = super().tell(stage, message), self.transcript.lines
        lines.append(Line(stage, message, self.carried(), self._has_drawn))
        if self._has_drawn:
            self._seed += 1
            _seed_torch(self._seed, self.device)
        return message

    def begins(self, event: Event, function: Callable[..., Any]) -> Callable[..., Any]:
        self.transcript.events.append(event)
        self.transcript.signatures.append(_signature(event))
        if event.call:  # its arguments would keep every result alive, such as each step from the logits to the loss
            event.call = map_tensors(lambda tensor: _LET_GO if isinstance(tensor, Staged) else tensor, event.call)
        return super().begins(event, function)

    def make(self, event: Event, form: Form, value: Tensor | None) -> Staged:
        self.transcript.forms.append(form)
        return super().make(event, form, value)

    def bring(self, staged: Staged, stage: int) -> None:
        self._cross(staged, stage)
        super().bring(staged, stage)

    def _cross(self, staged: Staged, stage: int) -> None:
        if stage < staged.stage:
            self._obstacle = f"a result of {staged.source} goes back from stage {staged.stage} to stage {stage}"
        for split in range(staged.stage, stage):
            self.transcript.crossing[split][staged.number] = staged.form._replace(is_marked=False)

    def enter(self, tensor: Tensor, stage: int) -> Tensor:
        nodes, leaves = [tensor.grad_fn], [] if tensor.grad_fn else [tensor]
        for node in filter(None, nodes):
            nodes += [source for source, _ in node.next_functions if source not in nodes]
            leaves += [node.variable] if hasattr(node, "variable") else []
        if not set(map(id, self._module.parameters())).issuperset(map(id, leaves)):
            self._obstacle = "a tensor that is no parameter of the model requires a gradient"
        return super().enter(tensor, stage)


class _NoOtherStage(Watcher):
    def communicates(self, axis: Any, boundary: str, *_: Any) -> None:
        raise Unschedulable(f"the code between layers needs all stages for {boundary}")


class Replay(Forward):
    """Without a `stage` it computes nothing. `changes` replace the functions of events, by their place."""

    def __init__(
        self,
        installation: Installation,
        transcript: Transcript,
        stage: int | None = None,
        changes: Mapping[int, Change] | None = None,
    ) -> None:
        super().__init__(installation)
        self._transcript, self._own, self._changes = transcript, stage, changes or {}
        self.events: list[Event] = []
        self._lines, self._seed, self._device = 0, 0, torch.device("cpu")
        self._received: dict[int, Tensor] = {}
        self._sent: dict[int, Tensor | None] = {}

    def matches(self, module: nn.Module, loss_of: Callable[[], Any], seed: int) -> bool:
        try:
            self.replay(module, loss_of, seed)
        except _Differs:
            return False
        return True

    def replay(self, module: nn.Module, loss_of: Callable[[], Any], seed: int, received: Any = ()) -> list[Tensor]:
        """Returns what the stage sends on. For the last one, that is the loss."""
        transcript, own = self._transcript, self._own
        ends: list[Mapping[int, object]] = [{}, *transcript.crossing, {transcript.loss: None}]
        if own is not None:
            self._received = dict(zip(ends[own], map(_passed, received), strict=False))
            self._sent = {number: self._received.get(number) for number in ends[own + 1]}
        self._seed, self._device = seed, transcript.forms[transcript.loss].device
        self.axis.watchers.insert(0, watcher := _NoOtherStage())
        try:
            with _seeded(seed, self._device), self.around(module):
                loss = loss_of()
                self.update_caches()
        finally:
            self.axis.watchers.remove(watcher)
            self.close()
        if self._lines < len(transcript.lines) or getattr(loss, "number", None) != transcript.loss:
            raise self.differs("the loss", "more", self.stage)
        return [_passed(tensor.contiguous()) for tensor in self._sent.values()]  # type: ignore[union-attr]

    def computes(self, stage: int) -> bool:
        return stage == self._own

    def tell(self, stage: int, message: bytes | None) -> bytes:
        line = next(iter(self._transcript.lines[self._lines : self._lines + 1]), None)
        if line is None or line.stage != stage or message not in (None, line.message):
            raise self.differs(self.layer, "another result", stage)
        self._lines += 1
        if message is None:
            self.take_carried(line.carried)
        if line.has_drawn:  # the stages then draw alike between layers, and apart inside them
            self._seed += 1
            _seed_torch(self._seed, self._device)
        return line.message

    def begins(self, event: Event, function: Callable[..., Any]) -> Callable[..., Any]:
        at = len(self.events)
        if self._own is not None:
            event.call, event.plain = None, ()  # or they would keep every result alive
        elif at >= len(self._transcript.events) or not self._is_like(event, at):
            raise _Differs
        self.events.append(event)
        return self._changes[at](function) if at in self._changes else function

    def _is_like(self, event: Event, at: int) -> bool:
        return self._transcript.signatures[at] == _signature(event)

    def make(self, event: Event, form: Form, value: Tensor | None) -> Staged:
        staged = super().make(event, form, self._received.get(self.count, value))
        if value is not None and staged.number in self._sent:
            self._sent[staged.number] = self.plain_value(staged)
        return staged

    def bring(self, staged: Staged, stage: int) -> None:
        if stage == self._own:
            value_of(staged)

    def share(self, staged: Sequence[Staged]) -> list[Tensor]:
        raise Unschedulable(f"the code after {self.layer} needs a layer's result, or another model, on all stages")

    def differs(self, mine: str, theirs: str, stage: int) -> Exception:
        if self._own is None:
            return _Differs()
        return ShardError(
            f"at {mine}, a micro-batch gives other shapes or takes another path than one of its size did before. A "
            "schedule needs results whose shapes follow from the inputs' shapes; call the model itself, and backward()"
        )


class WholeReplay(Replay):
    """Of the whole batch, with the transcript of a micro-batch and the `shapes` of the whole batch's results."""

    def __init__(self, installation: Installation, transcript: Transcript, shapes: Sequence[tuple[int, ...]]) -> None:
        super().__init__(installation, transcript)
        self._shapes = shapes

    def _is_like(self, event: Event, at: int) -> bool:
        known = self._transcript.events[at]
        return (known.name, len(known.shapes)) == (event.name, len(event.shapes))

    def make(self, event: Event, form: Form, value: Tensor | None) -> Staged:
        return super().make(event, form._replace(shape=self._shapes[self.count]), value)


def _passed(tensor: Tensor) -> Tensor:
    """No leaf and no view: a layer may change what it gets in place, and torch detaches what a stage gives."""
    return paired(tensor, _same, _same)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _signature(event: Event) -> object:
    """Equal for two events whose results have equal forms."""
    if event.call is None or event.name in ARITHMETIC:
        return event.name, event.stage, event.shapes
    leaves = [leaf for _, leaf in named_leaves(event.call[1:], "")]
    masks = [leaf for leaf in leaves if type(leaf) is Tensor and leaf.dtype == torch.bool and event.name in _MASKING]
    options = [leaf for leaf in leaves if not isinstance(leaf, Tensor) and not callable(leaf)]
    return event.name, event.stage, event.shapes, [int(mask.sum()) for mask in masks], repr(options)


def _seed_torch(seed: int, device: torch.device) -> None:
    for generator in {torch.default_generator, generators.generator_for(device)}:
        generator.manual_seed(seed)


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    everything = [torch.default_generator, generators.generator_for(device), *generators.beside_torch([])]
    states = [generators.state_of(each) for each in everything]
    _seed_torch(seed, device)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    try:
        yield
    finally:
        for generator, state in zip(everything, states, strict=True):
            generators.set_state(generator, state)
