"""Runs a skeleton and writes down every operator. Matmuls with weights are not computed, but made up."""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from codegen.frontend.tracing import rules
from codegen.frontend.tracing.graph import CUSTOM, Call, Graph, Op, Unsafe, Value
from codegen.frontend.tracing.skeleton import borrowed, copy_with, hidden_tensors, hollow, is_borrowed, is_hollow
from codegen.harness.examples import Inputs
from codegen.harness.meta import META, described, on_meta
from codegen.harness.weights import noise
from codegen.runtime.collectives.containers import has_fields, items_of, tensors_in

_VALUE = "_traced_as"
_KEEPS_TOKENS = ("clone", "_to_copy", "clamp", "clamp_min", "clamp_max", "masked_fill")
_HEAVY = 2**15


class Tracer(TorchDispatchMode):
    """Use it in inference mode, where operators such as `linear` are not decomposed."""

    def __init__(self, root: nn.Module, path: str = "") -> None:
        super().__init__()
        self.graph = Graph()
        self.scenario = 0
        self.paused = False
        self.needs_numbers = True  # where only the structure is wanted, heavy operators are skipped
        self._root, self._path = root, path
        self._values = self._calls = 0
        self._states: list[dict[str, Any]] = []
        self._shapes: dict[object, Any] = {}
        self.current = Call(-1, "<outside>", None, -1, 0)

    def own(self, name: str, tensor: Tensor) -> Value:
        """Make a parameter or buffer known. It goes by the first of its names."""
        if (value := self.known(tensor)) is None:
            value = self.graph.tensors[name] = self._new(tensor)
            value.name = name
            if isinstance(tensor, nn.Parameter) and value.floating:
                value.weight, value.hollow, value.differentiable = name, is_hollow(tensor), True
        return value

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, module in self._root.named_modules(prefix=self._path):
                enter = functools.partial(self._enter, path)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave, with_kwargs=True, prepend=True))
            stack.enter_context(self._seeing_functions())
            stack.enter_context(self)
            yield

    @contextlib.contextmanager
    def _seeing_functions(self) -> Iterator[None]:
        """A custom backward is code that no trace sees, so it counts as one unknown operator."""
        original, thread = vars(torch.autograd.Function)["apply"], threading.get_ident()

        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
            result = original.__func__(cls, *args, **kwargs)
            if threading.get_ident() == thread and not cls.__module__.startswith("torch."):
                self.add_custom((args, kwargs), result)
            return result

        with mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)):
            yield

    def add_custom(self, given: Any, result: Any) -> None:
        inputs, outputs = self.values_in(given), self.values_in(result)
        op = Op(len(self.graph.ops), CUSTOM, None, {}, inputs, outputs, self.current, False)
        self._add(op)
        for value in outputs:
            value.root.differentiable |= value.floating and any(v.root.differentiable for v in inputs)
        self.ran(op, result)

    def pause(self) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(self, "paused", True)

    @property
    def place(self) -> str | None:
        """The module whose own code is running."""
        return None if self.paused or self.current.parent is None else self.current.path

    def give(self, inputs: Inputs) -> Inputs:
        """A copy, marked as the model's own inputs. One tensor in two arguments of an example becomes two."""
        with self.pause():
            inputs = {name: copy_with(item, Tensor.clone) for name, item in inputs.items()}
            tensors = hidden_tensors(inputs, {})
        for value in map(self.value, tensors):
            value.given, value.differentiable = True, value.floating
        return inputs

    def known(self, tensor: Tensor) -> Value | None:
        graph, value = vars(tensor).get(_VALUE, (None, None))
        return value if graph is self.graph else None

    def value(self, tensor: Tensor) -> Value:
        return self.known(tensor) or self._new(tensor)

    def values_in(self, item: Any) -> list[Value]:
        return [self.value(tensor) for _, tensor in tensors_in(item)]

    def make_up(self, op: Op, args: Any, kwargs: Any) -> Any:
        """The result of an operator that is not computed."""

        def make(like: Tensor) -> Tensor:
            cheap = like.numel() > _HEAVY and not self.needs_numbers
            return borrowed(like) if cheap else noise(tuple(like.shape), op.index, like.dtype)

        return self._like(op, args, kwargs, make)

    def ran(self, op: Op, result: Any) -> None:
        """For subclasses."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        name, names, defaults, mutates, is_view, composite, random = _schema(func)
        # The same value, so that the trace depends neither on strides nor on whether torch detaches a new tensor.
        if name == "contiguous" or (name == "detach" and not self.value(args[0]).root.differentiable):
            result = func(*args, **kwargs)
            vars(result)[_VALUE] = self.graph, self.value(args[0])
            return result
        if composite and name not in rules.RULES:
            with self:
                return func.decompose(*args, **kwargs)

        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        arguments = {key: self._argument(item) for key, item in given.items()}
        lists = (item if isinstance(item, tuple) else [item] for item in arguments.values())
        inputs = [item for items in lists for item in items if isinstance(item, Value)]
        if mutates and name in ("mul", "div") and len(inputs) == 1 and inputs[0].weight and inputs[0].name:
            return args[0]  # rescaling a weight does the same to each of its shards
        op = Op(len(self.graph.ops), name, func, arguments, inputs, [], self.current, mutates)
        read = [] if name in rules.SHAPE_ONLY else [value for value in inputs if value.floating]
        op.weight = rules.weight_of(op)
        from_weight = read[0].weight if read and all(value.weight for value in read) and not op.weight else None
        unreal = any(value.hollow for value in inputs) and not is_view

        if op.weight or (unreal and not from_weight):
            op.faked = True
            result = self.make_up(op, args, kwargs)
        elif unreal:
            result = self._like(op, args, kwargs, lambda like: hollow(tuple(like.shape), like.dtype))
        elif mutates and not self.needs_numbers and isinstance(args[0], Tensor) and is_borrowed(args[0]):
            result = args[0]
        elif not (is_view or mutates) and read and not self.needs_numbers and self._can_skip(op, args, kwargs):
            result = self._like(op, args, kwargs, borrowed)
        elif "dropout" in name and name in rules.RULES:
            result = args[0] if mutates else args[0].clone()
        elif name == "scaled_dot_product_attention":
            if any(0 in value.shape[-3:-2] for value in inputs[:3]):  # some kernels divide by it, and end the process
                raise Unsafe("its attention gets no heads")
            result = func(**{**given, "dropout_p": 0.0})
        else:
            result = func(*args, **kwargs)
            if (random or "empty" in name) and isinstance(result, Tensor):
                result.fill_(0.5 if random and result.is_floating_point() else 0)
        if op.faked and mutates:
            result = args[0].copy_(result)

        self._add(op)
        differentiable = name != "detach" and any(value.root.differentiable for value in read)
        for _, tensor in tensors_in(result):
            value = self.known(tensor)
            if value is None or value.shape != tuple(tensor.shape):
                value = self._new(tensor)
                value.producer, value.weight = op, from_weight if value.floating else None
                value.hollow = bool(from_weight) and any(source.hollow for source in read)
                value.base = inputs[0].root if is_view and name != "lift_fresh" else None
                value.given = bool(inputs) and inputs[0].given and (is_view or name in _KEEPS_TOKENS)
            if differentiable and value.floating:
                value.root.differentiable = True
            op.outputs.append(value)
        self.ran(op, result)
        return result

    def _can_skip(self, op: Op, args: Any, kwargs: Any) -> bool:
        """Made-up indices, as of a `topk`, would not be valid."""
        if not _is_heavy(op.inputs):
            return False
        forms = tensors_in(self._like(op, args, kwargs, lambda like: like))
        return all(form.is_floating_point() or form.dtype == torch.bool for _, form in forms)

    def _like(self, op: Op, args: Any, kwargs: Any, make: Callable[[Tensor], Tensor]) -> Any:
        """Tensors in the shapes that the operator would return."""
        key = op.func, described(args, kwargs)
        if key not in self._shapes:
            self._shapes[key] = _run_on_meta(op, args, kwargs)
        result = self._shapes[key]
        return make(result) if isinstance(result, Tensor) else type(result)(map(make, result))

    def _new(self, tensor: Tensor) -> Value:
        value = Value(self._values, tuple(tensor.shape), tensor.is_floating_point() or tensor.is_complex())
        self._values += 1
        vars(tensor)[_VALUE] = self.graph, value
        return value

    def _add(self, op: Op) -> None:
        self.graph.ops.append(op)
        for value in op.inputs:
            value.consumers.append(op)

    def _argument(self, item: Any) -> Any:
        """An operator's schema allows one level of lists."""
        return tuple(map(self._operand, item)) if isinstance(item, tuple | list) else self._operand(item)

    def _operand(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        value = self.value(item)
        literal = not value.given and (value.producer is None or value.producer.name == "lift_fresh")
        if literal and value.name is None and item.dtype == torch.long and item.dim() == 1 and len(item) <= 4:
            value.constant = tuple(item.tolist())
        return value

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(self._calls, path, self.current, self.scenario, len(self.graph.ops))
        self._calls += 1
        self.current.children.append(call)
        self.graph.calls[path].append(call)
        self.current = call
        arguments = by_name(module, args, kwargs)
        call.inputs = {name: found for name, item in arguments.items() if (found := self._port(item))}
        stores = ((name, item) for name, item in arguments.items() if has_fields(item) and name not in call.inputs)
        call.stored = {name: [v for _, t in tensors_in(item) if (v := self.known(t))] for name, item in stores}
        self._states.append(self._state_of(module))
        call.flags = tuple(name for name, item in arguments.items() if item is True)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        call = self.current
        call.stop, call.returns_tensor = len(self.graph.ops), isinstance(result, Tensor)
        items, by_position = items_of(result), isinstance(result, tuple | list)
        outputs = {0: result} if items is None else items
        call.outputs = {key: self._port(item) for key, item in outputs.items() if by_position or item is not None}
        call.hooked = len(module._forward_hooks) > 1
        before, after = self._states.pop(), self._state_of(module)
        call.wrote = {name: (before.get(name), now) for name, now in after.items() if before.get(name) != now}
        assert call.parent is not None
        self.current = call.parent

    def _state_of(self, module: nn.Module) -> dict[str, Any]:
        numbers = {name: item for name, item in vars(module).items() if type(item) in (int, float) and item == item}
        buffers = {name: self.value(buffer) for name, buffer in module._buffers.items() if buffer is not None}
        kept = ((name, self.known(item)) for name, item in vars(module).items() if type(item) is Tensor)
        return numbers | buffers | {name: value for name, value in kept if value and value.root.differentiable}

    def _port(self, item: Any) -> list[Value]:
        return [self.value(tensor) for tensor in passed([item], {})]


def passed(args: Any, kwargs: Any) -> list[Tensor]:
    """A call's tensors. A dataclass, or a mapping that is no dict, may be a cache and is skipped."""
    plain = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor | tuple | list | dict)]
    return [tensor for _, tensor in tensors_in(plain)]


def by_name(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments in the order of the signature. Those of a `*args` are numbered."""
    names = _positional_names(type(module).forward)
    found = {names[at] if at < len(names) else str(at - len(names)): item for at, item in enumerate(args)} | kwargs
    return {name: found[name] for name in names if name in found} | found


@functools.cache
def _positional_names(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@functools.cache
def _schema(func: Any) -> tuple[str, list[str], dict[str, Any], bool, bool, bool, bool]:
    schema = func._schema
    name = schema.name.rpartition(":")[2]
    mutates = any(argument.alias_info and argument.alias_info.is_write for argument in schema.arguments)
    composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")
    return (
        name if name.endswith("__") else name.removesuffix("_"),
        [argument.name for argument in schema.arguments],
        {argument.name: argument.default_value for argument in schema.arguments},
        mutates,
        func.is_view,
        composite,
        torch.Tag.nondeterministic_seeded in func.tags,
    )


def _is_heavy(inputs: list[Value]) -> bool:
    return any(math.prod(value.shape) > _HEAVY for value in inputs) and all(value.floating for value in inputs)


def _run_on_meta(op: Op, args: Any, kwargs: Any) -> Any:
    if op.name in rules.GROUPED_MATMULS:  # their shape functions insist on one dtype and layout
        return args[0].new_empty((*args[0].shape[:-1], args[1].shape[-1]), device="meta")
    return op.func(*on_meta(args), **on_meta(kwargs) | ({"device": META} if "device" in kwargs else {}))
