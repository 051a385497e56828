"""The proof of a split: each rank's share of a module is run, and must compute its slice of the whole run.

The same runs find the attributes, such as head counts, that have to change with the shards.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from codegen.frontend.tensor.propagate import Split
from codegen.frontend.tracing.graph import Call, Graph, Op, Unsafe, Value
from codegen.frontend.tracing.recording import Recording, Snapshot, module_state
from codegen.frontend.tracing.sizes import disguised_subclass
from codegen.frontend.tracing.skeleton import copy_with, hidden_tensors, hollow
from codegen.frontend.tracing.tracer import Tracer, leaves
from codegen.harness.comparison import relative_error
from codegen.plan import paths
from codegen.plan.errors import first_line
from codegen.runtime.sharding.attributes import LocalView
from codegen.runtime.sharding.modules import named_tensors

_MOST_TRIES = 600
_TOLERANCE = 1e-4


@attrs.frozen
class Attributes:
    """By name from the module: the whole value of each that was read, and per-rank values of those that change."""

    read: dict[str, Any]
    local: dict[str, tuple[Any, ...]]


def prove(recording: Recording, path: str, split: Split, islands: Collection[str]) -> Attributes:
    """Search depth first, in the order of reading, and leave an attribute alone wherever that works."""
    replay = _Replay(recording, path, split, islands)
    furthest = (-1, "")
    with replay.spying():
        # Stopping at the first wrong shape is quick, but mistaken where a shard takes another branch.
        for replay.impatient in (True, False):
            choices: dict[str, int] = {}
            for _ in range(_MOST_TRIES):
                failure = replay.attempt(choices)
                if failure is None:
                    local = {name: replay.options[name][choice] for name, choice in choices.items() if choice}
                    return Attributes(replay.read, local)
                furthest = max(furthest, (replay.progress, failure))
                order = list(replay.options)
                while order and choices.get(order[-1], 0) + 1 == len(replay.options[order[-1]]):
                    order.pop()
                if not order:
                    break
                choices = {name: choices.get(name, 0) + (name == order[-1]) for name in order}
    raise Unsafe(f"no change of its attributes makes a shard compute its part ({furthest[1]})")


def prove_along_sequence(recording: Recording, call: Call, split: Split, cuts: Collection[str]) -> None:
    """One call of a layer on shards of the sequence, with the modules in `cuts` answered from the recording."""
    replay = _Replay(recording, call.path, split, cuts)
    try:
        for rank in range(split.ranks):
            replay.run(call, rank, keeps_state=False)
    except Exception as error:
        raise Unsafe(f"a shard of the sequence does not give its part ({first_line(error)})") from None


class _Replay:
    def __init__(self, recording: Recording, path: str, split: Split, islands: Collection[str]) -> None:
        self.recording, self.path, self.split, self.islands = recording, path, split, islands
        self.graph: Graph = recording.graph
        self.snapshots = recording.snapshots(path)
        self.module = recording.model.get_submodule(path)
        self.sizes = split.local_sizes()
        self.read: dict[str, Any] = {}
        self.options: dict[str, list[tuple[Any, ...]]] = {}
        self.choices: Mapping[str, int] = {}
        self.rank: int | None = None
        self.progress = 0
        self.impatient = False

    def attempt(self, choices: Mapping[str, int]) -> str | None:
        self.choices, self.options, self.progress = choices, {}, 0
        try:
            for rank in range(self.split.ranks):
                for call in self.graph.calls[self.path]:
                    self.run(call, rank)
        except Exception as error:
            return str(error) if isinstance(error, Unsafe) else first_line(error)
        return None

    def local(self, value: Value | None, tensor: Tensor, rank: int) -> Tensor:
        masks = self.split.masks(value) if value else {}
        if value and value.hollow:
            return hollow(self.split.local_shape(value, rank))
        for dim, mask in masks.items():
            tensor = tensor.index_select(dim, torch.from_numpy(np.flatnonzero(mask[rank])))
        return tensor if masks else tensor.clone()

    def compare(self, got: Sequence[Tensor], wanted: Snapshot, rank: int, what: str) -> None:
        if len(got) != len(wanted.tensors):
            raise Unsafe(f"{what} differ in number")
        for tensor, (value, whole) in zip(got, wanted.tensors, strict=True):
            want = self.local(value, whole, rank)
            if tensor.shape != want.shape:
                raise Unsafe(f"{what} have shape {list(tensor.shape)}, not {list(want.shape)}")
            tolerance = _TOLERANCE if tensor.element_size() >= 4 or not tensor.is_floating_point() else 2e-2
            if not (value and value.hollow) and relative_error(tensor, want, floor=1e-6) > tolerance:
                raise Unsafe(f"{what} hold other numbers")
        self.progress += 1

    def restore(self, snapshot: Snapshot, rank: int) -> Any:
        values = {id(tensor): value for value, tensor in snapshot.tensors}
        return copy_with(snapshot.content, lambda t: self.local(values[id(t)], t, rank), self.recording.shared())

    @contextlib.contextmanager
    def spying(self) -> Iterator[None]:
        """Let `_attribute` answer each read of an attribute under the module."""
        modules = dict(self.module.named_modules())
        classes = {name: type(module) for name, module in modules.items()}
        try:
            for name, module in modules.items():
                module.__class__ = _spy_class(classes[name], name, self._attribute)
            yield
        finally:
            for name, module in modules.items():
                module.__class__ = classes[name]

    def _attribute(self, name: str, whole: Any) -> Any:
        numbers = list(whole) if isinstance(whole, tuple | list) else [whole]
        if self.rank is None:
            return whole
        if not numbers or any(type(number) is not int for number in numbers):
            is_settings = hasattr(whole, "__dict__") and not callable(whole) and not isinstance(whole, Tensor | dict)
            return _SpyView(whole, name, self._attribute) if is_settings else whole
        self.read[name] = whole
        if name not in self.options and any(number in self.sizes for number in numbers):
            ranks = self.split.ranks
            if isinstance(whole, int):
                changed: list[tuple[Any, ...]] = list(self.sizes[whole])
            else:
                changed = [tuple(map(list, zip(*(self.sizes.get(n, [(n,) * ranks])[0] for n in whole), strict=True)))]
            self.options[name] = [(whole,) * ranks, *changed]
        return type(whole)(self.options[name][self.choices.get(name, 0)][self.rank]) if name in self.options else whole

    def run(self, call: Call, rank: int, keeps_state: bool = True) -> None:
        self.recording.scenarios[call.scenario].enter(self.recording.model, self.module)
        args, kwargs, state = self.restore(self.snapshots[call.index, "entered"], rank)
        with contextlib.ExitStack() as undo:
            for name, owner, attribute, tensor in list(named_tensors(self.module)):
                value = self.recording.value_of(paths.join(self.path, name))
                if self.split.splits(value):
                    piece = self.local(value, tensor, rank)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    undo.callback(setattr, owner, attribute, tensor)
                    setattr(owner, attribute, nn.Parameter(piece, False) if is_parameter else piece)
            for (name, attribute), tensor in state.items():
                vars(self.module.get_submodule(name))[attribute] = tensor
            tracer = _Checker(self, call, rank)
            for island in self.islands:
                inner = self.recording.model.get_submodule(island)
                vars(inner)["forward"] = tracer.island(island)
                undo.callback(vars(inner).pop, "forward")
            undo.callback(setattr, self, "rank", None)
            with tracer.watching():
                self.rank = rank
                result = self.module(*args, **kwargs)
        if next(tracer.expected, None):
            raise Unsafe("a product is skipped")
        self.compare(leaves(result), self.snapshots[call.index, "results"], rank, "its results")
        if not keeps_state:
            return
        kept = hidden_tensors((args, kwargs, module_state(self.module)), self.recording.shared())
        self.compare(kept, self.snapshots[call.index, "left"], rank, "the tensors that it keeps")


class _Checker(Tracer):
    """Checks the operands of each made-up operator, and answers with the rank's slice of the recorded result."""

    def __init__(self, replay: _Replay, call: Call, rank: int) -> None:
        super().__init__(replay.module, replay.path)
        self._replay, self._call, self._rank = replay, call, rank
        graph = replay.graph
        for name, value in self.graph.tensors.items():
            value.hollow = replay.recording.value_of(paths.join(replay.path, name)).hollow
        ops = [op for op in graph.ops[call.start : call.stop] if not any(graph.inside(op, at) for at in replay.islands)]
        self.expected = (op for op in ops if op.faked)
        self._in_step = iter(ops if replay.impatient else ())

    @property
    def needs_numbers(self) -> bool:
        return True

    def ran(self, op: Op, result: Any) -> None:
        whole = next(self._in_step, None)
        if whole is None or whole.name != op.name:
            self._in_step = iter(())
        elif [v.shape for v in op.outputs] != [self._replay.split.local_shape(v, self._rank) for v in whole.outputs]:
            raise Unsafe(f"`{op.name}` gives another shape")

    def make_up(self, op: Op, args: Any, kwargs: Any) -> Any:
        whole = next(self.expected, None)
        if whole is None or whole.name != op.name:
            raise Unsafe("it runs other products")
        return self._answer(leaves((args, kwargs)), whole.index, "operands", "made up", f"the operands of `{op.name}`")

    def island(self, path: str) -> Callable[..., Any]:
        calls = (inner for inner in self._call.walk() if inner.path == path)

        def forward(*args: Any, **kwargs: Any) -> Any:
            with self.pause():
                return self._answer(leaves((args, kwargs)), next(calls).index, "arguments", "returned", "its inputs")

        return forward

    def _answer(self, got: list[Tensor], index: int, asked: str, answered: str, what: str) -> Any:
        replay = self._replay
        replay.compare(got, replay.snapshots[index, asked], self._rank, what)
        return replay.restore(replay.snapshots[index, answered], self._rank)


class _SpyView(LocalView):
    def __init__(self, shared: object, name: str, answer: Callable[[str, Any], Any]) -> None:
        super().__init__(shared)
        self._spy = name, answer

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        prefix, answer = self._spy
        return answer(f"{prefix}.{name}", found) if type(found) is int and not name.startswith("_") else found


def _spy_class(cls: type, path: str, answer: Callable[[str, Any], Any]) -> type:
    def read(self: nn.Module, name: str) -> Any:
        found = cls.__getattribute__(self, name)  # type: ignore[call-arg,arg-type]
        own = not name.startswith("_") and name in object.__getattribute__(self, "__dict__")
        return answer(paths.join(path, name), found) if own else found

    return disguised_subclass(cls, {"__getattribute__": read})
