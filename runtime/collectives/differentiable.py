"""`self.tp` in generated code: collectives on plain tensors, each with the right backward."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.placement import chunk_sizes
from codegen.runtime.collectives.communicator import Communicator
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.modules import shadowed
from codegen.runtime.sharding.recomputation import outside_selective_checkpoint, recomputing
from codegen.runtime.sharding.split import Split


class _Paired(torch.autograd.Function):
    """One function forward and another backward."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, ahead: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return ahead(tensor).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def paired(tensor: Tensor, ahead: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Paired.apply(tensor, ahead, back)
    return ahead(tensor)


class ModelInput:
    """A forward pre-hook that keeps the shape of the model's first tensor."""

    CARRIED = ("sequence",)
    shape: Sequence[int] = ()
    sequence: tuple[int, int] | None = None  # its dimension and length, while the layers hold shards of it

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shapes = [value.shape for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        self.shape = shapes[0] if shapes else ()
        if not torch.compiler.is_compiling():
            self.sequence = None  # a forward that failed may have left it


class Collectives(Communicator):
    """One boundary's operations on one axis. Each takes a tensor, None, or containers of these."""

    def __init__(self, axis: Axis, boundary: str, module: Any = None) -> None:
        super().__init__(axis, boundary)
        self._module = module
        self._last_sizes: dict[int, list[int]] = {}  # by dimension
        # Set by install where they apply.
        self.output_widths: Sequence[int] | None = None
        self.row_of_token: Tensor | None = None
        self.model_input = ModelInput()
        self.first_input: weakref.ref[Tensor] | None = None  # of a block that gathers the sequence
        self.tokens: Any = None  # context parallelism's moves to and from `Z` shards

    @property
    def group(self) -> Any:
        """Not stored, since a process group cannot be copied with the model."""
        return self.axis.group

    def sum_grad(self, value: Any) -> Any:
        """R stays R; backward: all_reduce."""
        return map_tensors(self._sum_grad, value) if torch.is_grad_enabled() else value

    def share_grad(self, value: Any) -> Any:
        """R stays R; backward: each rank keeps its share, so that a later sum restores the gradient."""
        return map_tensors(self._share_grad, value) if torch.is_grad_enabled() else value

    def all_reduce(self, value: Any) -> Any:
        """P(sum) -> R."""
        if not isinstance(value, Tensor):
            return map_tensors(self.all_reduce, value)
        return paired(value, self._run_all_reduce, self._sum_grad)

    def all_gather(self, value: Any, dim: int, sum_grad: bool = False) -> Any:
        """S(dim) -> R, from shards of any sizes. Backward: this rank's shard, or with `sum_grad` reduce_scatter."""
        if not isinstance(value, Tensor):
            return map_tensors(lambda tensor: self.all_gather(tensor, dim, sum_grad), value)
        dim = checked_dim(value, dim, self.boundary)
        return self.gather(value, dim, self.sizes_of(value, dim), sum_grad)

    def sizes_of(self, shard: Tensor, dim: int) -> Sequence[int]:
        """Of all ranks' shards. Asking for them costs a collective, and on a device a wait."""
        if self.output_widths and dim == shard.dim() - 1:
            return self.output_widths
        if not (torch.compiler.is_compiling() or recomputing()) and self.first_input and self.first_input() is shard:
            along, length = self.model_input.sequence or (None, 0)
            if along == dim:
                return chunk_sizes(length, self.size)
        return self.exchange_sizes(shard, dim)

    def reduce_scatter(self, value: Any, dim: int) -> Any:
        """P(sum) -> S(dim). Backward: all_gather."""
        if not isinstance(value, Tensor):
            return map_tensors(lambda tensor: self.reduce_scatter(tensor, dim), value)
        dim = checked_dim(value, dim, self.boundary)
        return self.scatter(value, dim, chunk_sizes(value.shape[dim], self.size))

    def all_to_all(self, tensor: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        """Rank s sends `counts[s][r]` rows to rank r, and rows lie in rank order. Backward: the way back."""
        return paired(
            tensor,
            lambda rows: self.run("all_to_all", rows, counts),
            lambda gradient: self.all_to_all(gradient, list(zip(*counts, strict=True))),
        )

    def local_rows(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Token ids as rows of this rank's table, and which of them other ranks hold.

        An id outside the vocabulary fails here on every rank, as it does in one process.
        """
        assert self.row_of_token is not None
        if self.row_of_token.device != tokens.device:
            self.row_of_token = self.row_of_token.to(tokens.device)
        rows = torch.embedding(self.row_of_token, tokens)
        return rows.clamp(min=0).squeeze(-1), rows < 0

    def zero_rows(self, output: Tensor, outside: Tensor) -> Tensor:
        self.note("math", "zero_rows", output)
        return output.masked_fill(outside, 0)

    def split_bias(self, *names: str) -> contextlib.AbstractContextManager[None]:
        """Each rank adds its share of these biases, so that the reduction counts them once."""
        return shadowed(self._module, names, lambda bias: bias / self.size)

    def exchange_sizes(self, tensor: Tensor, dim: int) -> list[int]:
        if torch.compiler.is_compiling():
            return self._expected_sizes(tensor, dim)
        with outside_selective_checkpoint():  # a layer that runs again asks where its first run did not
            mine = torch.tensor([tensor.shape[dim]], device="cpu" if tensor.is_meta else tensor.device)
            self._last_sizes[dim] = sizes = self.run("all_gather", mine, 0, [1] * self.size).tolist()
        return list(sizes)

    def gather(self, tensor: Tensor, dim: int, sizes: Sequence[int], sum_grad: bool = False) -> Tensor:
        def back(gradient: Tensor) -> Tensor:
            if sum_grad:
                return self.scatter(gradient, dim, sizes)
            return self._sum_grad(gradient).narrow(dim, sum(sizes[: self.rank]), sizes[self.rank])

        return paired(tensor, lambda shard: self.run("all_gather", shard, dim, sizes), back)

    def gather_split(self, shard: Tensor, split: Split, sum_grad: bool = False) -> Tensor:
        return split.assemble(self.gather(shard, split.dim, split.sizes, sum_grad))

    def _expected_sizes(self, tensor: Tensor, dim: int) -> list[int]:
        """A graph cannot wait for its shapes. Shards are taken to be those of the model's input, or those of the last
        eager call, or else equal."""
        shape, own = self.model_input.shape, tensor.shape[dim]
        sizes = chunk_sizes(shape[dim], self.size) if dim < len(shape) else self._last_sizes.get(dim)
        sizes = sizes if sizes and sizes[self.rank] == own else [own] * self.size
        complaint = "torch.compile cannot foresee these uneven shards; use a size that the ranks divide"
        self.expect_equal_sizes(sizes, complaint)
        return sizes

    def scatter(self, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return paired(
            tensor,
            lambda full: self.run("reduce_scatter", full, dim, sizes),
            lambda gradient: self.gather(gradient, dim, sizes, sum_grad=True),
        )

    def _run_all_reduce(self, tensor: Tensor) -> Tensor:
        return self.run("all_reduce", tensor)

    def _sum_grad(self, tensor: Tensor) -> Tensor:
        return paired(tensor, _same, self.all_reduce)

    def _share_grad(self, tensor: Tensor) -> Tensor:
        return paired(tensor, _same, lambda gradient: gradient / self.size)


def checked_dim(tensor: Tensor, dim: int, boundary: str) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise IndexError(f"{boundary}: the plan shards dimension {dim} of a tensor of shape {list(tensor.shape)}")
    return dim % tensor.dim()


def _same(tensor: Tensor) -> Tensor:
    return tensor
