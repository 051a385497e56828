"""What a trace holds: tensors as numbered values, the operators on them, and the module calls around those."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from unittest import mock

import attrs

from codegen.plan import paths

T = TypeVar("T")

CUSTOM = "a custom autograd function"


class Unsafe(Exception):
    """Why a split cannot be shown to keep the model's results. `op` is the operator at fault, if there is one."""

    def __init__(self, reason: str, op: "Op | None" = None) -> None:
        super().__init__(reason)
        self.op = op


def once(known: dict[object, T | Unsafe], key: object, decide: Callable[..., T], *arguments: Any) -> T:
    """Equal modules are decided once. That goes for a refusal too, which is raised each time."""
    if key not in known:
        try:
            known[key] = decide(*arguments)
        except Unsafe as unsafe:
            known[key] = unsafe
    if isinstance(found := known[key], Unsafe):
        raise found
    return found


@attrs.define(eq=False)
class Value:
    id: int
    shape: tuple[int, ...]
    floating: bool
    name: str | None = None  # of a parameter or buffer
    weight: str | None = None  # the parameter from which alone it is computed
    hollow: bool = False  # too large to be given real numbers
    given: bool = False  # an input of the model, or a view of one
    returned: bool = False  # in the model's own result, perhaps by way of a hook
    stashed: bool = False  # left on a module or elsewhere, where anybody may take it
    measured_by: set[str] = attrs.field(factory=set)  # the modules that read a parameter's shape
    constant: tuple[int, ...] | None = None
    producer: "Op | None" = None
    consumers: list["Op"] = attrs.field(factory=list)
    base: "Value | None" = None
    differentiable: bool = False

    @property
    def root(self) -> "Value":
        """The value whose memory this one shares."""
        return self.base or self

    def __repr__(self) -> str:
        return f"%{self.id}{list(self.shape)}"


@attrs.define(eq=False)
class Op:
    """`arguments` has the schema's names, with a Value for each tensor and a tuple for each list."""

    index: int
    name: str
    func: Any
    arguments: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    call: "Call"
    mutates: bool
    weight: Value | None = None  # of a matmul with a parameter
    faked: bool = False  # its result was made up

    def signature(self, path: str, describe: Callable[[Value], object]) -> object:
        """What it does in the module at `path`."""
        lists = (item if isinstance(item, tuple) else [item] for item in self.arguments.values())
        return paths.relative(self.call.path, path), self.name, *(_hashable(items, describe) for items in lists)

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.name}{self.arguments}"


@attrs.define(eq=False)
class Call:
    """One call of a module. An input or output is a list, since a container of tensors counts as one."""

    index: int
    path: str
    parent: "Call | None"
    scenario: int
    start: int
    stop: int = 0
    inputs: dict[str, list[Value]] = attrs.field(factory=dict)
    outputs: dict[int | str, list[Value]] = attrs.field(factory=dict)
    stored: dict[str, list[Value]] = attrs.field(factory=dict)  # in arguments that are dataclasses or other mappings
    returns_tensor: bool = False
    hooked: bool = False  # somebody else watches its results
    flags: tuple[str, ...] = ()  # keywords that were True
    wrote: dict[str, tuple[Any, Any]] = attrs.field(factory=dict)  # the module's numbers and tensors, before and after
    children: list["Call"] = attrs.field(factory=list)

    @property
    def input_values(self) -> list[Value]:
        return [value for values in self.inputs.values() for value in values]

    @property
    def output_values(self) -> list[Value]:
        return [value for values in self.outputs.values() for value in values]

    @property
    def ends(self) -> list[Value]:
        """The first argument and the first result: the stream that runs through the model."""
        return self.input_values[:1] + self.output_values[:1]

    def holds(self, op: Op) -> bool:
        return self.start <= op.index < self.stop

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def outward(self) -> Iterator["Call"]:
        """This call and those around it, nearest first."""
        if self.parent:
            yield self
            yield from self.parent.outward()


@attrs.define(eq=False)
class Graph:
    ops: list[Op] = attrs.field(factory=list)
    calls: dict[str, list[Call]] = attrs.field(factory=lambda: defaultdict(list))
    tensors: dict[str, Value] = attrs.field(factory=dict)  # parameters and buffers, by their first name
    readers: dict[str, set[str]] = attrs.field(factory=lambda: defaultdict(set))  # of each integer attribute

    def read_outside(self, attribute: str, path: str) -> bool:
        return not all(paths.is_under(reader, path) for reader in self.readers.get(paths.join(path, attribute), ()))

    def ops_in(self, path: str) -> list[Op]:
        return self.ops_of(*self.calls[path])

    def ops_of(self, *calls: Call) -> list[Op]:
        return [op for call in calls for op in self.ops[call.start : call.stop]]

    def arguments(self, path: str) -> list[Value]:
        return [value for call in self.calls[path] for value in call.input_values]

    def results(self, path: str) -> list[Value]:
        return [value for call in self.calls[path] for value in call.output_values]

    def changes_argument(self, path: str, matters: Callable[[Value], bool] = lambda v: v.root.differentiable) -> bool:
        roots = {value.root for value in self.arguments(path) if matters(value)}
        return any(op.mutates and op.inputs[0].root in roots for op in self.ops_in(path))

    def inside(self, op: Op | None, path: str) -> bool:
        call = op.call if op else None
        while call and call.path != path:
            call = call.parent
        return call is not None

    def reporter(self, value: Value) -> str | None:
        """The innermost module that returns a value which, from there on, no code of the model uses."""
        calls = value.producer.call.outward() if value.producer else ()
        call = next((call for call in calls if value in call.output_values), None)
        if call is None or value.stashed or value is call.output_values[0] or not all(map(call.holds, value.consumers)):
            return None
        return call.path

    def is_reported_in(self, value: Value, modules: Iterable[str]) -> bool:
        return (reporter := self.reporter(value)) is not None and any(paths.is_under(reporter, at) for at in modules)

    def as_owned(self, value: Value, name: str, path: str) -> AbstractContextManager[Any]:
        """See a tied parameter as one module's alone. The caller answers for its other uses."""
        seen = [op for op in value.consumers if self.inside(op, path)]
        return mock.patch.multiple(value, name=name, consumers=seen, measured_by=value.measured_by & {path})

    def leaks(self, path: str) -> tuple[list[Value], list[Value]]:
        """Values that enter or leave a module's calls other than as its arguments, results or own tensors."""
        ops = self.ops_in(path)
        inside, arguments, results = set(ops), set(self.arguments(path)), set(self.results(path))
        # A hook on an inner module may hand a result on before it has crossed the boundary.
        inner = (inner for call in self.calls[path] for inner in call.walk() if inner.hooked and inner is not call)
        results.difference_update(value for call in inner for value in call.output_values)
        entering, leaving = [], []
        for value in dict.fromkeys(value for op in ops for value in (*op.inputs, *op.outputs)):
            owned = value.name is not None and paths.is_under(value.name, path)
            seen = value.stashed or not all(paths.is_under(reader, path) for reader in value.measured_by)
            used = value.returned or not inside.issuperset(value.consumers)
            if value.producer not in inside and not owned:
                entering += [] if value in arguments else [value]
            elif seen or (used and (owned or value not in results)):
                leaving.append(value)
        return entering, leaving

    def signature(self, path: str, *marked: Collection[str]) -> object:
        """Equal for two modules that run the same operators on the same shapes, in the same surroundings."""
        numbers: dict[Value, int] = {}

        def describe(value: Value) -> object:
            if value in numbers:
                return numbers[value]
            numbers[value] = len(numbers)
            name = value.name and (paths.relative(value.name, path), *(value.name in names for names in marked))
            return value.shape, value.root.differentiable, value.constant, value.returned, name

        calls = self.calls[path]
        ports = [
            (*c.inputs, *(_hashable(vs, describe) for vs in c.inputs.values()), *c.outputs, c.flags) for c in calls
        ]
        ops = [(op.signature(path, describe), *map(describe, op.outputs)) for op in self.ops_in(path)]
        results = [(describe(v), all(self.inside(op, path) for op in v.consumers)) for v in self.results(path)]
        return *ports, *ops, *results, *(_hashable(values, describe) for values in self.leaks(path))


def calls_of(path: str, among: Iterable[Call]) -> list[Call]:
    return [inner for call in among for inner in call.walk() if inner.path == path]


def by_port(ports: Iterable[Mapping[T, list[Value]]]) -> dict[T, list[Value]]:
    """The inputs, or the outputs, of several calls together."""
    merged: dict[T, list[Value]] = {}
    for port in ports:
        for key, values in port.items():
            merged.setdefault(key, []).extend(values)
    return merged


def _hashable(items: Iterable[Any], describe: Callable[[Value], object]) -> tuple[object, ...]:
    return tuple(describe(item) if isinstance(item, Value) else str(item) for item in items)
