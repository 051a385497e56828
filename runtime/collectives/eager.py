"""Work whose shapes or communication follow the data, as one operator of a compiled graph.

The operator runs the work eagerly and keeps its autograd graph. The compiled graph saves a ticket, by which the
backward operator finds that graph again, and with which it is freed. The compiler reuses the memory of the operator's
arguments, so the kept graph refers to these only by their place, and is handed them again.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from codegen.runtime.collectives.communicator import Registered, operator, registered

_graphs: dict[int, "_Graph"] = {}  # by ticket
_tickets = itertools.count()


class Eager(Registered):
    """`work(tensors, numbers, text)` returns a new tensor, and changes no argument."""

    def __init__(self, work: Callable[[list[Tensor], list[float], str], Tensor]) -> None:
        super().__init__()
        self.work = work

    def __call__(
        self, tensors: list[Tensor], numbers: list[float], text: str, shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """`shape` and `dtype` are the result's."""
        device = tensors[0].device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        settings = self.key, numbers, text, list(shape), dtype, autocast
        tensors = [tensor.contiguous() for tensor in tensors]
        needs = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        if any(needs):
            return _Kept.apply(needs, settings, *tensors)
        # Detached, a sharded parameter is a plain shard, which torch's own layers hand on as it is.
        return _RUN([tensor.detach() for tensor in tensors], *settings)


class _Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, needs: list[bool], settings: Any, *tensors: Tensor) -> Tensor:
        result, ticket = _FORWARD([tensor.detach() for tensor in tensors], needs, *settings)
        ctx.save_for_backward(ticket, *tensors)
        ctx.needs = needs
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ticket, *tensors = ctx.saved_tensors
        gradients = list(_BACKWARD(gradient, ticket, [tensor.detach() for tensor in tensors], ctx.needs))
        return None, None, *[gradients.pop(0) if wanted else None for wanted in ctx.needs]


class _Graph:
    def __init__(self, run: Callable[[list[Tensor]], Tensor], tensors: list[Tensor], needs: list[bool]) -> None:
        self._given = given = [t.detach().requires_grad_(wanted) for t, wanted in zip(tensors, needs, strict=True)]
        self._leaves = list(itertools.compress(given, needs))
        # The hooks hold the list and not this object, which would close a circle.
        with torch.autograd.graph.saved_tensors_hooks(partial(_pack, given), partial(_unpack, given)):
            self.result = run(list(given))

    def gradients(self, gradient: Tensor, tensors: list[Tensor]) -> Sequence[Tensor]:
        self._given[:] = [tensor.contiguous() for tensor in tensors]
        return torch.autograd.grad(self.result, self._leaves, gradient, retain_graph=True, materialize_grads=True)


def _pack(given: list[Tensor], saved: Tensor) -> Any:
    for at, tensor in enumerate(given):
        if 0 <= (offset := saved.data_ptr() - tensor.data_ptr()) < tensor.nbytes and saved.dtype == tensor.dtype:
            return at, saved.shape, saved.stride(), offset // saved.itemsize
    return saved.detach()


def _unpack(given: list[Tensor], packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    at, shape, strides, offset = packed
    return given[at].as_strided(shape, strides, given[at].storage_offset() + offset)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """The dispatcher has switched it off for an operator's body."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        yield


def _run_eagerly(
    tensors: list[Tensor],
    key: int,
    numbers: list[float],
    text: str,
    shape: list[int],
    dtype: torch.dtype,
    autocast: torch.dtype | None,
) -> Tensor:
    cast = torch.autocast(tensors[0].device.type, autocast) if autocast else contextlib.nullcontext()
    with torch._C.DisableTorchFunctionSubclass(), cast:
        result: Tensor = registered[key].work(tensors, numbers, text)
    if (list(result.shape), result.dtype) != (shape, dtype):
        raise RuntimeError(f"the compiled graph expects {dtype}{shape}, and got {result.dtype}{list(result.shape)}")
    return result.contiguous()


def _eager_forward(
    tensors: list[Tensor],
    needs: list[bool],
    key: int,
    numbers: list[float],
    text: str,
    shape: list[int],
    dtype: torch.dtype,
    autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    def run(given: list[Tensor]) -> Tensor:
        return _run_eagerly(given, key, numbers, text, shape, dtype, autocast)

    ticket = torch.tensor(number := next(_tickets), device="cpu")
    with with_autograd(), torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
        _graphs[number] = _Graph(run, tensors, needs)
    weakref.finalize(ticket.untyped_storage(), _graphs.pop, number)
    return _graphs[number].result.detach().clone(), ticket


def _eager_backward(gradient: Tensor, ticket: Tensor, tensors: list[Tensor], needs: list[bool]) -> list[Tensor]:
    with with_autograd(), torch._C.DisableTorchFunctionSubclass():
        return [each.contiguous() for each in _graphs[int(ticket)].gradients(gradient, tensors)]


def _like_those_needed(_: Tensor, __: Tensor, tensors: list[Tensor], needs: list[bool]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress(tensors, needs)]


def _like(tensors: list[Tensor], *settings: Any) -> Tensor:
    return tensors[0].new_empty(settings[-3], dtype=settings[-2])


_RUN = operator(_run_eagerly, _like)
_FORWARD = operator(_eager_forward, lambda *given: (_like(*given), torch.empty((), dtype=torch.long, device="cpu")))
_BACKWARD = operator(_eager_backward, _like_those_needed)
