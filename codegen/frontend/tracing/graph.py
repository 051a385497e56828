"""What a trace holds: tensors as numbered values, the operators on them, and the module calls around those."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import attrs

from codegen.plan import paths

CUSTOM = "a custom autograd function"


class Unsafe(Exception):
    """Why a split cannot be shown to keep the model's results. `op` is the operator at fault, if there is one."""

    def __init__(self, reason: str, op: "Op | None" = None) -> None:
        super().__init__(reason)
        self.op = op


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
    stashed: bool = False  # left on a module, where anybody may take it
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
    """`arguments` has the schema's names, with a Value for each tensor."""

    index: int
    name: str
    func: Any
    arguments: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    call: "Call"
    mutates: bool
    weight: Value | None = None  # of a product with a parameter
    faked: bool = False  # its result was made up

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
    returns_tensor: bool = False
    hooked: bool = False  # somebody else watches its results
    flags: tuple[str, ...] = ()  # keywords that were True
    children: list["Call"] = attrs.field(factory=list)

    @property
    def input_values(self) -> list[Value]:
        return [value for values in self.inputs.values() for value in values]

    @property
    def output_values(self) -> list[Value]:
        return [value for values in self.outputs.values() for value in values]

    def holds(self, op: Op) -> bool:
        return self.start <= op.index < self.stop

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


@attrs.define(eq=False)
class Graph:
    ops: list[Op] = attrs.field(factory=list)
    calls: dict[str, list[Call]] = attrs.field(factory=lambda: defaultdict(list))
    tensors: dict[str, Value] = attrs.field(factory=dict)  # parameters and buffers, by their first name
    readers: dict[str, set[str]] = attrs.field(factory=lambda: defaultdict(set))  # of each whole-number attribute

    def read_outside(self, attribute: str, path: str) -> bool:
        return not all(paths.is_under(reader, path) for reader in self.readers.get(paths.join(path, attribute), ()))

    def ops_in(self, path: str) -> list[Op]:
        return [op for call in self.calls[path] for op in self.ops[call.start : call.stop]]

    def inside(self, op: Op | None, path: str) -> bool:
        call = op.call if op else None
        while call and call.path != path:
            call = call.parent
        return call is not None

    def reporter(self, value: Value) -> str | None:
        """The innermost module that returns a value which, from there on, no code of the model uses."""
        call = value.producer.call if value.producer else None
        while call and value not in call.output_values:
            call = call.parent
        if call is None or value.stashed or value is call.output_values[0] or not all(map(call.holds, value.consumers)):
            return None
        return call.path

    @contextlib.contextmanager
    def as_owned(self, value: Value, name: str, path: str) -> Iterator[None]:
        """See a tied parameter as one module's alone. The caller answers for its other uses."""
        earlier = value.name, value.consumers, value.measured_by
        value.measured_by = value.measured_by & {path}
        value.name, value.consumers = name, [op for op in value.consumers if self.inside(op, path)]
        try:
            yield
        finally:
            value.name, value.consumers, value.measured_by = earlier

    def leaks(self, path: str) -> tuple[list[Value], list[Value]]:
        """Values that enter or leave a module's calls other than as its arguments, results or own tensors."""
        ops = self.ops_in(path)
        inside = set(ops)
        arguments = {value for call in self.calls[path] for value in call.input_values}
        results = {value for call in self.calls[path] for value in call.output_values}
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
