"""The collectives as operators for torch.compile. They have an ordered effect, so none is dropped or reordered."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._library.effects import EffectType

from codegen.runtime.transport.tensors import resized

# An operator takes numbers, and no objects.
_wires: WeakValueDictionary[int, Any] = WeakValueDictionary()
_keys = itertools.count()
_library = torch.library.Library("codegen", "FRAGMENT")
_thread = threading.local()


class Traced:
    """A wire's routes, called as their eager ones are."""

    def __init__(self, wire: Any) -> None:
        self._key, self._rank = next(_keys), wire.axis.transport.rank
        _wires[self._key] = wire

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        result: Tensor = _ALL_REDUCE(tensor.detach(), self._key)
        return result

    def all_gather(self, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return self._issue("all_gather", tensor, dim, sizes, resized(tensor.shape, dim, sum(sizes)))

    def reduce_scatter(self, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return self._issue("reduce_scatter", tensor, dim, sizes, resized(tensor.shape, dim, sizes[self._rank]))

    def all_to_all(self, tensor: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        shape = resized(tensor.shape, 0, sum([row[self._rank] for row in counts]))
        return self._issue("all_to_all", tensor, 0, [count for row in counts for count in row], shape)

    def expect_equal(self, tensor: Tensor, complaint: str) -> None:
        _EXPECT_EQUAL(tensor.detach(), self._key, complaint)

    def _issue(self, name: str, tensor: Tensor, dim: int, sizes: Sequence[int], shape: Sequence[int]) -> Tensor:
        result: Tensor = _COLLECTIVE(tensor.detach(), self._key, name, dim, list(sizes), list(shape))
        return result


@contextmanager
def original_errors() -> Iterator[None]:
    """Inductor's C++ wrapper turns whatever an operator raises into "API call failed"."""
    errors: list[BaseException] = []
    _thread.errors = errors
    try:
        yield
    except RuntimeError as error:
        if errors:
            raise errors[0] from None
        if 'call_dispatcher("codegen::' in str(error):  # it failed on entry, where Python handles a waiting signal
            raise KeyboardInterrupt from error
        raise
    finally:
        del _thread.errors


def _operator(function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`torch.library.custom_op` would add layers of Python that cost as much as a small sum does."""

    def run(*args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            getattr(_thread, "errors", []).append(error)
            raise

    name = function.__name__.lstrip("_")
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"codegen::{name}", fake, lib=_library)
    _library._register_effectful_op(f"codegen::{name}", EffectType.ORDERED)
    return getattr(torch.ops.codegen, name).default


def _all_reduce(tensor: Tensor, key: int) -> Tensor:
    """On its own, as it is by far the most frequent, and each argument takes time to convert."""
    return _wires[key].eager["all_reduce"](tensor)


def _collective(tensor: Tensor, key: int, name: str, dim: int, sizes: list[int], shape: list[int]) -> Tensor:
    run = _wires[key].eager[name]
    if name == "all_to_all":
        ranks = _wires[key].axis.size
        return run(tensor, [sizes[at : at + ranks] for at in range(0, len(sizes), ranks)])
    return run(tensor, dim, sizes)


def _expect_equal(tensor: Tensor, key: int, complaint: str) -> None:
    _wires[key].expect_equal(tensor, complaint)


_ALL_REDUCE = _operator(_all_reduce, lambda tensor, key: tensor.new_empty(tensor.shape))
_COLLECTIVE = _operator(_collective, lambda tensor, key, name, dim, sizes, shape: tensor.new_empty(shape))
_EXPECT_EQUAL = _operator(_expect_equal, lambda tensor, key, complaint: None)
