"""A boundary's calls on one axis. Under torch.compile they are operators with an ordered effect, so that none is
dropped or reordered."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.compiler import is_compiling

from codegen.plan.errors import RanksDiffer
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.transport.tensors import resized

# An operator takes numbers, and no objects.
registered: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_keys = itertools.count()
_library = torch.library.Library("codegen", "FRAGMENT")
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # what each operator runs


class Registered:
    """An operator finds it by its `key`. A copy gets a key of its own."""

    key: int

    def __init__(self) -> None:
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=next(_keys))
        registered[self.key] = self


class Communicator(Registered):
    def __init__(self, axis: Axis, boundary: str) -> None:
        super().__init__()
        self.axis, self.boundary, self.rank, self.size = axis, boundary, axis.rank, axis.size
        self._on_host = not axis.can_be_captured

    def run(self, name: str, tensor: Tensor, *args: Any) -> Tensor:
        """One collective, outside autograd. The arguments are those of the transport."""
        if not is_compiling():
            return self.axis.run(name, self.boundary, tensor, *args)
        if name == "all_reduce":
            return _ALL_REDUCE[self._on_host](tensor.detach(), self.key)
        if name == "all_to_all":
            dim, sizes, extent = 0, [n for row in args[0] for n in row], sum([row[self.rank] for row in args[0]])
        else:
            dim, sizes, extent = args[0], list(args[1]), sum(args[1]) if name == "all_gather" else args[1][self.rank]
        shape = list(resized(tensor.shape, dim, extent))
        return _COLLECTIVE[self._on_host](tensor.detach(), self.key, name, dim, sizes, shape)

    def note(self, kind: str, name: str, tensor: Tensor, **details: Any) -> None:
        """Local work, for the op log."""
        for watcher in () if is_compiling() else self.axis.watchers:
            watcher.computes(self.axis, self.boundary, kind, name, tensor, **details)

    def expect_equal(self, tensor: Tensor, complaint: str) -> None:
        """Raise on every rank unless all hold these values. A compiled graph does so when it runs."""
        if is_compiling():
            _EXPECT_EQUAL(tensor.detach(), self.key, complaint)
        elif not self.axis.is_capturing() and (self.axis.from_each_rank(tensor) != tensor).any():
            raise RanksDiffer(f"{self.boundary}: {complaint}")

    def expect_equal_sizes(self, sizes: Sequence[int], complaint: str) -> None:
        """For a compiled graph."""
        EXPECT_EQUAL_SIZES(list(sizes), self.key, complaint)


def operator(function: Callable[..., Any], fake: Callable[..., Any], on_host: bool = True) -> Any:
    """A CUDA graph replays only kernels, so torch.compile keeps an operator that works `on_host` out of it.

    `torch.library.custom_op` would add layers of Python that cost as much as a small sum does.
    """
    name = function.__name__.lstrip("_") + "_on_device" * (not on_host)
    tags = (torch.Tag.cudagraph_unsafe,) if on_host else ()
    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=tags)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"codegen::{name}", fake, lib=_library)
    _library._register_effectful_op(f"codegen::{name}", EffectType.ORDERED)
    FUNCTIONS[defined := getattr(torch.ops.codegen, name).default] = function
    return defined


def _runner(axis: Axis) -> Callable[..., Tensor]:
    """Outside a call, agreeing on each collective of a graph would cost more than the collective."""
    return axis.run if axis.lockstep and axis.lockstep.is_inside() else axis.run_directly


def _all_reduce(tensor: Tensor, key: int) -> Tensor:
    """On its own, as it is by far the most frequent, and each argument takes time to convert."""
    caller = registered[key]
    return _runner(caller.axis)("all_reduce", caller.boundary, tensor)


def _collective(tensor: Tensor, key: int, name: str, dim: int, sizes: list[int], shape: list[int]) -> Tensor:
    caller = registered[key]
    if name == "all_to_all":
        counts = [sizes[at : at + caller.size] for at in range(0, len(sizes), caller.size)]
        return _runner(caller.axis)(name, caller.boundary, tensor, counts)
    return _runner(caller.axis)(name, caller.boundary, tensor, dim, sizes)


def _expect_equal(tensor: Tensor, key: int, complaint: str) -> None:
    registered[key].expect_equal(tensor, complaint)


def _expect_equal_sizes(sizes: list[int], key: int, complaint: str) -> None:
    registered[key].expect_equal(torch.tensor(sizes, device="cpu"), complaint)


_ALL_REDUCE, _COLLECTIVE = (
    {on_host: operator(function, fake, on_host) for on_host in (False, True)}
    for function, fake in (
        (_all_reduce, lambda tensor, key: tensor.new_empty(tensor.shape)),
        (_collective, lambda tensor, key, name, dim, sizes, shape: tensor.new_empty(shape)),
    )
)
_EXPECT_EQUAL = operator(_expect_equal, lambda *_: None)
EXPECT_EQUAL_SIZES = operator(_expect_equal_sizes, lambda *_: None)
