"""Gathering a sharded tensor for code outside its boundary, and passing on what that code writes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.operator_kinds import name_of
from codegen.runtime.kernels.quantized.tensor import dequantized
from codegen.runtime.sharding.lockstep import call_on
from codegen.runtime.sharding.spec import ShardSpec, is_distributed, local_part

ADVICE = (
    "Do it on every rank, or use `with codegen.whole(parameter) as tensor:` on every rank for the full tensor, "
    "or `codegen.local(parameter)` for this rank's shard"
)


class Flattened(NamedTuple):
    """Tensors that were flattened and joined: the shape of each on this rank, and its spec if it is sharded."""

    parts: tuple[tuple[torch.Size, ShardSpec | None], ...]

    @property
    def name(self) -> str:
        return next(spec.name for _, spec in self.parts if spec)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape, _ in self.parts]


def gathered(shard: Any, spec: ShardSpec | Flattened) -> Tensor:
    """The full tensor, with the gradient that one process would give."""
    if isinstance(spec, Flattened):
        parts = zip(shard.split(spec.sizes), spec.parts, strict=True)
        return torch.cat([gathered(part.view(shape), own).flatten() if own else part for part, (shape, own) in parts])

    def gather(tensor: Tensor, on_axis: Collectives, at: int) -> Tensor:
        return on_axis.gather_split(tensor, spec.splits[at][1], on_axis.axis.folded)

    return _over_axes(shard.full_tensor() if is_distributed(shard) else dequantized(shard), spec, gather)


def reduced(shard: Tensor, spec: ShardSpec, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """For a reduction to one number that may be applied twice. Only that number travels."""

    def gather(partial: Tensor, on_axis: Collectives, _: int) -> Tensor:
        return on_axis.gather(partial.reshape(1, -1), 0, [1] * on_axis.size, on_axis.axis.folded)

    partials = _over_axes(reduce(shard), spec, gather)
    return reduce(partials.flatten())


def _over_axes(tensor: Tensor, spec: ShardSpec, gather: Callable[[Tensor, Collectives, int], Tensor]) -> Tensor:
    with call_on(spec.axes, f"needs all shards of {spec.name}", ADVICE):
        for at, (axis, _) in reversed(list(enumerate(spec.splits))):
            tensor = gather(tensor, on_axis := Collectives(axis, spec.name), at)
            if axis.folded:  # its ranks may hold different batches, whose gradients are averaged
                tensor = on_axis.share_grad(tensor)
    return tensor


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


class Loan:
    """A gathered tensor that stands in for its shard. What is written into it, or into a view of it, goes to the
    shard, and it is gathered again after the shard has changed."""

    writes = 0  # to any shard, since a write through `.data` shows in no version counter

    def __init__(self, shard: Tensor, spec: ShardSpec | Flattened) -> None:
        self.shard, self.spec = shard, spec
        self.full = self._gather()
        self._note_versions()

    def refresh(self) -> None:
        if not self.full.requires_grad and self._shard_version() != self._versions[0]:
            self.full.copy_(self._gather().detach())
            self._note_versions()

    def write_back(self) -> None:
        if self.full._version == self._versions[1]:
            return
        if isinstance(self.spec, Flattened) or self.shard.grad_fn is not None:
            raise ShardError(f"cannot write by position into a tensor that was made from {self.spec.name}. {ADVICE}")
        with torch.no_grad():
            local_part(self.shard).copy_(self.spec.like(self.shard).shard(self.full, view=True))
        Loan.writes += 1
        self._note_versions()

    def lend(self, result: Tensor) -> Tensor:
        if type(result) is Tensor and result.layout == torch.strided and shares_memory(result, self.full):
            result = result.view_as(result) if result is self.full else result
            result.__class__, result._loan = FullView, self  # type: ignore[attr-defined]
        return result

    def _gather(self) -> Tensor:
        tracks = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracks):  # or it has no version counter
            return gathered(self.shard, self.spec)

    def _shard_version(self) -> tuple[int, int]:
        return Loan.writes, 0 if self.shard.is_inference() else self.shard._version

    def _note_versions(self) -> None:
        self._versions = self._shard_version(), self.full._version


class FullView(Tensor):
    """A view of a gathered tensor, such as `weight.T` or `weight.data[-2:]`."""

    _loan: Loan

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(other, "unguarded") for other in types):  # which calls `with_loans` in its turn
            return NotImplemented
        func = Tensor.detach if name_of(func) == "data" and len(args) == 1 else func  # which shares the version counter
        with torch._C.DisableTorchFunctionSubclass():
            return with_loans(func, args, kwargs or {}, [])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()


def with_loans(func: Any, args: Any, kwargs: Any, loans: list[Loan]) -> Any:
    """Calls `func`, whose arguments may hold views of gathered tensors, and the tensors of these `loans`."""
    views = [tensor._loan for _, tensor in tensors_in((args, kwargs)) if isinstance(tensor, FullView)]
    for loan in views:
        loan.refresh()
    result = func(*args, **kwargs)
    for loan in (*loans, *views):
        loan.write_back()
    return functools.reduce(lambda result, loan: map_tensors(loan.lend, result), (*loans, *views), result)
