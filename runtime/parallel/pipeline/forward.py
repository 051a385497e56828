"""One forward of a model that has stages.

Every rank runs the model's own code between the layers. A layer, and an operator on a layer's result, is an *event*:
one stage computes it, and writes a message from which all ranks build the same `Staged` result. An operator runs on the
stage of the latest layer. The subclasses say how messages and tensors reach the other stages.
"""

import abc
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.errors import RanksDiffer, ShardError
from codegen.plan.records import PP
from codegen.plan.unproven import UnprovenError
from codegen.runtime.collectives.containers import items_of, map_tensors, named_leaves
from codegen.runtime.collectives.guarded_tensors import Guarded, in_full_on_stage, is_on_stages, spec_on
from codegen.runtime.collectives.operator_kinds import MEMORY, is_in_place, name_of
from codegen.runtime.parallel.pipeline import caches
from codegen.runtime.parallel.pipeline.arguments import Arguments, refill
from codegen.runtime.parallel.pipeline.layers import (
    ScriptHook,
    Unguarded,
    hooks_through,
    modules_in,
    outermost_layers,
    script_hooks,
    staged_record,
)
from codegen.runtime.parallel.pipeline.messages import Reader, Writer
from codegen.runtime.parallel.pipeline.staged import Form, Staged, running, value_of
from codegen.runtime.sharding.installation import Installation, InstalledModule, installed
from codegen.runtime.sharding.lockstep import on_one_stage
from codegen.runtime.sharding.modules import overridden, owner_of, setting
from codegen.runtime.sharding.recomputation import checkpoint_at_hand

_ON_ALL_RANKS = MEMORY - {"tolist"} | {"__reduce_ex__", "__deepcopy__", "backward"}
_OBSERVING = ("register_hook", "retain_grad")
_SAME_CODE = "the code between layers, and the hooks, must do the same on all ranks"


@attrs.define(eq=False)
class Event:
    """`inputs` and `outputs` are numbers of staged tensors. `call` is that of an operator, and `plain` has a layer's
    other tensors."""

    name: str
    stage: int
    inputs: list[int]
    shapes: tuple[Any, ...] = ()  # of all its tensors
    outputs: list[int] = attrs.field(factory=list)
    call: tuple[Any, Any, dict[str, Any]] | None = None
    plain: Sequence[Tensor] = ()
    reads_values: bool = False


@attrs.define(eq=False)
class _Work:
    """An event while it runs."""

    event: Event
    arguments: Arguments
    modules: list[nn.Module] = attrs.field(factory=list)
    record: InstalledModule | None = None
    hooks: list[ScriptHook] = attrs.field(factory=list)
    unguarded: Unguarded | None = None


class Forward(abc.ABC):
    def __init__(self, installation: Installation) -> None:
        assert installation.pipeline is not None
        self.installation, self.axis = installation, installation.pipeline
        self.stage, self.layer, self.is_computing = 0, "the model", False
        self.alive: weakref.WeakValueDictionary[int, Staged] = weakref.WeakValueDictionary()
        self.count = 0
        self.checkpointed: set[int] = set()  # that an activation checkpoint keeps
        self.seen_caches: dict[int, Any] = {}
        self._checkpoint = checkpoint_at_hand()
        self._caches: list[tuple[Any, caches.Snapshot | None]] = []  # that the current stage may have written to

    @abc.abstractmethod
    def computes(self, stage: int) -> bool:
        """Whether this rank does the work of that stage."""

    @abc.abstractmethod
    def tell(self, stage: int, message: bytes | None) -> bytes:
        """The next message of this stage, which only the rank that computes it gives."""

    @abc.abstractmethod
    def bring(self, staged: Staged, stage: int) -> None:
        """To that stage."""

    @abc.abstractmethod
    def share(self, staged: Sequence[Staged]) -> list[Tensor]:
        """As plain tensors, on all ranks."""

    def enter(self, tensor: Tensor, stage: int) -> Tensor:
        """A tensor that all ranks hold, and whose gradient only this stage computes."""
        return tensor

    def begins(self, event: Event, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns what to compute."""
        return function

    def make(self, event: Event, form: Form, value: Tensor | None) -> Staged:
        staged = self.alive[self.count] = Staged.of(self, self.count, form, event.stage, self.layer, value)
        event.outputs.append(self.count)
        self.count += 1
        return staged

    @contextlib.contextmanager
    def around(self, module: nn.Module) -> Iterator[None]:
        """A wrapper, or a layer that was compiled in place, has to become an event before any of its code runs."""
        calls = [
            (layer, "_compiled_call_impl", functools.partial(self._call_outermost, layer, own or layer._call_impl))
            for layer in outermost_layers(module)
            if (own := layer._compiled_call_impl) or not ((record := installed(layer)) and record.stages)
        ]
        with setting(running, self), overridden(calls), self._state(False):
            yield

    def _call_outermost(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if self.is_computing else self.call_layer(module, call, args, kwargs)

    @contextlib.contextmanager
    def _state(self, is_computing: bool, unguarded: Unguarded | None = None) -> Iterator[None]:
        before = self.is_computing, Guarded.is_in_stage, Guarded.between_layers
        self.is_computing = is_computing
        Guarded.is_in_stage, Guarded.between_layers = is_computing, None if is_computing else self.operator
        if unguarded:
            unguarded.switch(is_computing)
        try:
            with setting(on_one_stage, is_computing):
                yield
        finally:
            self.is_computing, Guarded.is_in_stage, Guarded.between_layers = before
            if unguarded:
                unguarded.switch(not is_computing)

    def plain_value(self, staged: Staged) -> Tensor:
        """On its stage. A stand-in for logits gives its values."""
        if type(value := value_of(staged)) is Tensor:
            return value
        with self._state(True), torch.set_grad_enabled(staged.form.requires_grad):
            return value.view_as(value).as_subclass(Tensor)

    def call_layer(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        record = staged_record(module)
        assert record is not None
        stage = next((stage for stage in record.stages if stage >= self.stage), record.stages[0])
        arguments = self._arguments((args, kwargs))
        if stage != self.stage or list(map(id, arguments.caches)) != [id(cache) for cache, _ in self._caches]:
            self.update_caches()
            self._caches = [
                (each, caches.Snapshot(each) if self.computes(stage) else None) for each in arguments.caches
            ]
        self.move_on(stage)
        self.seen_caches.update((id(cache), cache) for cache in arguments.caches)
        self.layer, modules = paths.shown(record.path), modules_in(module)
        work = _Work(self._event(self.layer, stage, arguments), arguments, modules, record, script_hooks(modules))
        work.event.plain = [tensor for tensor in arguments.tensors if not isinstance(tensor, Staged)]
        return self._run(work, function)

    def move_on(self, stage: int) -> None:
        self.stage = stage

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, target = name_of(func), kwargs.get("out", args[0] if args else None)
        if name in _OBSERVING and isinstance(target, Staged):
            has_value = self.computes(target.stage)
            return func(value_of(target) if has_value else torch.zeros(0, requires_grad=True), *args[1:], **kwargs)
        writes = is_in_place(name) or name == "__setitem__" or "out" in kwargs
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if is_collective and kwargs.get("group") in (None, torch.distributed.group.WORLD):
            raise ShardError(f"under pp, only one stage has the results of {self.layer}, so {name} needs its own group")
        if name in _ON_ALL_RANKS or (writes and isinstance(target, Tensor) and not isinstance(target, Staged)):
            args, kwargs = self._shared((args, kwargs))
            return func(*args, **kwargs)
        self.update_caches()
        arguments = self._arguments((args, kwargs))
        event = self._event(name, self.stage, arguments)
        event.call = func, args, kwargs
        return self._run(_Work(event, arguments), func)

    def where_made(self, staged: Staged, function: Callable[[Tensor], Tensor]) -> Any:
        stage, value = staged.made
        event = Event(f"{function.__name__} of {staged.source}", stage, [staged.number])
        return self._run(_Work(event, Arguments(((), {}))), lambda: function(value))  # type: ignore[arg-type]

    def update_caches(self) -> None:
        """Tells the other stages what the current one has done to the caches that its layers were given."""
        watched, self._caches = self._caches, []
        if not watched:
            return
        changes = [list(before.changes()) for _, before in watched if before]
        mine = Writer({}, is_cached=True).message(changes, "a cache") if changes else None
        message = self.tell(self.stage, mine)
        for (cache, _), theirs in () if changes else zip(watched, Reader(message).load(), strict=True):
            caches.apply(cache, theirs)

    def _shared(self, value: Any) -> Any:
        arguments = Arguments(value)
        staged = [tensor for tensor in arguments.tensors if isinstance(tensor, Staged) and tensor.forward is self]
        plain = dict(zip(map(id, staged), self.share(staged), strict=True))
        return arguments.on_stage(lambda tensor: plain[id(tensor)] if id(tensor) in plain else value_of(tensor))

    def for_another_model(self, value: Any) -> Any:
        """The arguments of one that the code between layers calls."""
        if self.is_computing:
            raise ShardError(f"{self.layer} runs on one stage, and calls another model that has stages")
        return self._shared(value)

    def _arguments(self, value: Any) -> Arguments:
        arguments = Arguments(value)
        is_foreign = ((isinstance(t, Staged) and t.forward is not self) or self.is_placed(t) for t in arguments.tensors)
        return Arguments(self._adopted_in(value)) if any(is_foreign) else arguments

    @staticmethod
    def is_placed(tensor: Any) -> bool:
        """Whether it is a parameter or a buffer of some stages."""
        return is_on_stages(spec_on(tensor))

    def _adopted_in(self, value: Any) -> Any:
        """A parameter is staged, on the nearest stage that holds it. A result of an earlier forward is plain."""
        return map_tensors(self._adopted, value)

    def _adopted(self, tensor: Tensor) -> Any:
        if isinstance(tensor, Staged):
            return tensor if tensor.forward is self else value_of(tensor)
        if not self.is_placed(tensor):
            return tensor
        split = (spec := spec_on(tensor)).on(PP)
        count = len(self.installation.plan.stages)
        nearest = sorted(range(count), key=lambda stage: (stage > self.stage, abs(stage - self.stage)))
        stage = next(stage for stage in nearest if split.sizes[stage % self.axis.size])
        work = _Work(Event(spec.name, stage, []), Arguments(((), {})))
        return self._run(work, functools.partial(in_full_on_stage, tensor))

    def _event(self, name: str, stage: int, arguments: Arguments) -> Event:
        inputs = [tensor.number for tensor in arguments.tensors if isinstance(tensor, Staged)]
        shapes = ((each.form if isinstance(each, Staged) else each).shape for each in arguments.tensors)
        return Event(name, stage, inputs, (len(arguments.items), *shapes))

    def _deliver(self, arguments: Arguments, stage: int) -> dict[int, Tensor]:
        """Returns what the stage is to get for tensors that all ranks hold, by id."""
        entered = {}
        for tensor in arguments.tensors:
            if isinstance(tensor, Staged):
                self.bring(tensor, stage)
                tensor.stage = stage
                if checkpoint_at_hand() != self._checkpoint:
                    self.checkpointed.add(tensor.number)
            elif tensor.requires_grad and torch.is_grad_enabled():
                entered[id(tensor)] = self.enter(tensor, stage)
        return entered

    def _run(self, work: _Work, function: Callable[..., Any]) -> Any:
        event, arguments = work.event, work.arguments
        entered, function = self._deliver(arguments, event.stage), self.begins(event, function)
        if self.computes(event.stage):
            outcome = self._say(work, None, self._compute(work, function, entered))
        else:
            hook, outcome = self._read(work, self.tell(event.stage, None))
            while hook is not None:
                self._run_hook(work, hook, outcome)
                hook, outcome = self._read(work, self.tell(event.stage, None))
        result, gradients, containers, attributes, written = outcome
        for tensor, requires_grad in zip(arguments.tensors, gradients, strict=True):
            if isinstance(tensor, Staged):
                tensor.form = tensor.form._replace(requires_grad=requires_grad)
        for number, items in containers.items():
            refill(arguments.items[number], items)
        for name, value in attributes.items():
            _leave(*owner_of(work.record.module, name), value)  # type: ignore[union-attr]
        for at, value in written.items():
            arguments.tensors[at].copy_(value)
        event.reads_values = event.call is not None and _has_plain_values(result)
        return result

    def _compute(self, work: _Work, function: Callable[..., Any], entered: dict[int, Tensor]) -> tuple[Any, ...]:
        arguments, layer = work.arguments, work.record and work.record.layer
        may_write = bool(layer and layer.writes_arguments)

        def local(tensor: Tensor) -> Tensor:
            given = value_of(entered.get(id(tensor), tensor))
            return given.clone() if may_write and not isinstance(tensor, Staged) else given

        args, kwargs = arguments.on_stage(local)
        plain = {at: tensor for at, tensor in enumerate(arguments.tensors) if not isinstance(tensor, Staged)}
        versions = {at: _version(arguments.given_for(tensor)) for at, tensor in plain.items()}
        work.unguarded = Unguarded(work.modules)
        with self._state(True, work.unguarded), hooks_through(work.hooks, functools.partial(self._relay, work)):
            result = function(*args, **kwargs)
            written = {
                at: given.view_as(given)
                for at, tensor in plain.items()
                for given in [arguments.given_for(tensor)]
                if _version(given) != versions[at] or (may_write and given.is_inference() and not given.equal(tensor))
            }
        if written and work.record and not may_write:
            raise UnprovenError(
                f"{work.event.name} changes an argument in place, which it did not do when the plan was frozen; "
                "freeze again with more_examples that make it do so"
            )
        given = [(tensor, arguments.given_for(tensor)) for tensor in arguments.tensors]
        if any(isinstance(tensor, Staged) and tensor.form.shape != now.shape for tensor, now in given):
            raise ShardError(f"under pp, {work.event.name} cannot change the shape of a layer's result in place")
        left = {name: getattr(*owner_of(work.record.module, name), None) for name in layer.leaves} if layer else {}  # type: ignore[union-attr]
        return result, [now.requires_grad for _, now in given], arguments.changed(), left, written

    def _say(self, work: _Work, hook: int | None, content: Any) -> Any:
        writer = Writer(work.arguments.known)
        message = writer.message((work.event.name, len(work.hooks), hook, content), work.event.name)
        return self._read(work, self.tell(work.event.stage, message), writer.made)[1]

    def _read(self, work: _Work, message: bytes, made: list[Any] | None = None) -> tuple[int | None, Any]:
        event = work.event
        try:
            reader = Reader(message, work.arguments.items, self.alive, functools.partial(self.make, event), made)
            name, hooks, hook, content = reader.load()
        except (LookupError, ValueError):
            name, hooks = "something else", 0
        if (name, hooks) != (event.name, len(work.hooks)):
            raise self.differs(f"{event.name} with {len(work.hooks)} hooks", f"{name} with {hooks}", event.stage)
        return hook, content

    def differs(self, mine: str, theirs: str, stage: int) -> Exception:
        return RanksDiffer(f"this rank has come to {mine}, and stage {stage} to {theirs}; {_SAME_CODE}")

    def take_carried(self, carried: list[dict[str, Any]]) -> None:
        for holder, state in zip(self.installation.carried, carried, strict=True):
            for key, value in state.items():
                setattr(holder, key, value)

    def close(self) -> None:
        """Staged tensors that the script still holds are no part of a later forward."""
        for staged in list(self.alive.values()):
            staged.forward = None
        self.alive.clear()

    def carried(self) -> list[dict[str, Any]]:
        """What the other axes pass from layer to layer, such as the length of a sharded sequence."""
        return [{name: getattr(each, name) for name in each.CARRIED} for each in self.installation.carried]

    def _relay(self, work: _Work, hook: int, module: nn.Module, *values: Any) -> Any:
        """On the stage, in the place of a hook of the script's."""
        at = next((at for at, inner in enumerate(work.modules) if inner is module), None)
        if at is None:  # a hook on all modules, and one that is no part of the layer
            return work.hooks[hook].hook(module, *values)
        with self._state(False, work.unguarded):
            arguments, entered = self._run_hook(work, hook, self._say(work, hook, (at, values)))
        return arguments.on_stage(lambda tensor: value_of(entered.get(id(tensor), tensor)))

    def _run_hook(self, work: _Work, number: int, content: Any) -> tuple[Arguments, dict[int, Tensor]]:
        (at, values), hook = content, work.hooks[number]
        place, watched, self._caches = (self.stage, self.layer), self._caches, []
        before = [id(leaf) for _, leaf in named_leaves(values, "")]
        result = hook.hook(work.modules[at], *values)
        if result is None and before != [id(leaf) for _, leaf in named_leaves(values, "")]:
            result = values if hook.is_before else values[-1]
        self.update_caches()
        self.move_on(place[0])
        self.layer, self._caches = place[1], watched
        arguments = self._arguments(result)
        work.event.inputs += self._event("", 0, arguments).inputs
        return arguments, self._deliver(arguments, work.event.stage)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _has_plain_values(result: Any) -> bool:
    return any(leaf is not None and not isinstance(leaf, Tensor) for _, leaf in named_leaves(result, ""))


def _leave(owner: Any, attribute: str, value: Any) -> None:
    """A list or a dict may be shared with other modules."""
    if isinstance(held := getattr(owner, attribute, None), list | dict) and type(held) is type(value):
        refill(held, items_of(value) or {})
    else:
        setattr(owner, attribute, value)
