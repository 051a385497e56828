"""Overlaps a block's gather with its first matmuls, and its last matmul with its reduce_scatter.

The generated code stays as it is. Its gather also computes the products that the block's linear layers are about to
ask for, and its last linear layer gives a deferred product, which the reduce_scatter computes. Either falls back to
the plain operations if the block does anything else.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.plan.contracts import Site
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.stand_ins import Deferred, Origin, is_open, real
from codegen.runtime.kernels.matmul import as_operand, can_swap_matmul, matmul_dtype, swap_matmul
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import InstalledModule, Usage, after_forward
from codegen.runtime.sharding.parameters import spec_of

_FEWEST_ROWS = 512  # on a rank; a smaller piece of a matmul does not fill a GPU


def fuse_matmuls(site: Site, block: InstalledModule) -> None:
    contract = site.contract
    kinds = [
        [port.op.kind for port in ports if port.op and not port.on_request]
        for ports in (contract.inputs, contract.outputs)
    ]
    if kinds != [["all_gather"], ["reduce_scatter"]]:
        return
    # By the dimension that is sharded. Ranks must choose alike, so none may have an empty shard.
    layers: dict[int, list[Any]] = {0: [], 1: []}
    for layer in filter(can_swap_matmul, block.module.children()):
        if (spec := spec_of(layer, "weight")) and (split := spec.on("tp")) and all(split.sizes):
            layers[split.dim].append(layer)
    fusing = _Block(block.collectives["tp"], layers[0])
    vars(block.collectives["tp"]).update(all_gather=fusing.all_gather, reduce_scatter=fusing.reduce_scatter)
    for layer in layers[0]:
        swap_matmul(layer, fusing.first_matmul)
    for layer in layers[1]:
        swap_matmul(layer, fusing.last_matmul)
    after_forward(block.module, fusing.end, always_call=True)
    block.usages.append(Usage(remarks=("long sequences overlap these collectives with the matmuls next to them",)))


class _Block:
    def __init__(self, tp: Collectives, first_layers: list[nn.Linear]) -> None:
        self._tp, self._first_layers = tp, first_layers
        self._gathered: tuple[Tensor, int] | None = None  # with its version
        self._products: dict[Tensor, Tensor] = {}  # by weight
        self._deferred: Tensor | None = None

    def all_gather(self, value: Any, dim: int, sum_grad: bool = False) -> Any:
        tp = self._tp
        if torch.compiler.is_compiling() or not (sum_grad and _is_plain(value) and 0 <= dim < value.dim() - 1):
            return Collectives.all_gather(tp, value, dim, sum_grad)
        sizes = tp.sizes_of(value, dim)
        weights = [layer.weight for layer in self._first_layers if layer.weight.shape[1] == value.shape[-1]]
        if len(set(sizes)) > 1 or value.shape[:-1].numel() < _FEWEST_ROWS or not _can_multiply(value, weights):
            return tp.gather(value, dim, sizes, sum_grad)
        full, *products = _GatherMatmuls.apply(tp, dim, value, *map(as_operand, weights))
        self._gathered, self._products = (full, full._version), dict(zip(weights, products, strict=True))
        return full

    def first_matmul(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_ready = self._gathered and input is self._gathered[0] and input._version == self._gathered[1]
        product = self._products.pop(weight, None) if is_ready else None
        if product is None or product.dtype != matmul_dtype(weight) or not torch.is_grad_enabled():
            return functional.linear(input, weight, bias)
        return product if bias is None else product + bias.to(product.dtype)

    def last_matmul(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (self._gathered and _is_plain(input) and _can_multiply(input, [weight])):
            return functional.linear(input, weight, bias)
        operands = [as_operand(each) for each in (input, weight, bias) if each is not None]
        self._deferred = Deferred.of(Origin(operands), operands[0], lambda rows: functional.linear(rows, *operands[1:]))
        return self._deferred

    def reduce_scatter(self, value: Any, dim: int) -> Any:
        tp = self._tp
        is_last = not torch.compiler.is_compiling() and value is self._deferred and is_open(value)
        if not is_last or not 0 <= dim < value.dim() - 1 or value.shape[dim] % tp.size:
            return Collectives.reduce_scatter(tp, real(value), dim)
        rows, weight, *bias = value.value.origin.operands
        shard = _MatmulScatter.apply(tp, dim, rows, weight)
        return shard + tp.sum_grad(tp.all_reduce(bias[0])) if bias else shard  # each rank has a term of the bias

    def end(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._gathered, self._products, self._deferred = None, {}, None


def _is_plain(value: Any) -> bool:
    """A training step's tensor. A selective checkpoint counts operators, and would miss ours."""
    usual = type(value) is Tensor and torch.is_grad_enabled() and not value.is_inference()
    return usual and not (torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())


def _can_multiply(rows: Tensor, weights: Sequence[Tensor]) -> bool:
    return bool(weights) and all(type(w) is nn.Parameter and matmul_dtype(w) == matmul_dtype(rows) for w in weights)


def _fused(tp: Collectives, name: str, tensor: Tensor, matrices: Sequence[Tensor], dim: int) -> Any:
    """`name` is the collective's, under which the op log shows it."""
    sizes = [tensor.shape[dim] // (1 if name == "all_gather" else tp.size)] * tp.size
    shown = tensor if name == "all_gather" else tensor.new_empty(()).expand(*tensor.shape[:-1], matrices[0].shape[1])
    tp.axis.announce(name, tp.boundary, shown, (dim, sizes))
    shape = tensor.shape if name == "all_gather" else shown.shape
    work = functools.partial(_run, tp.axis, name, tensor, matrices, dim)
    return tp.axis.in_call(tp.boundary, _with_zeros, (name, shape, tensor.dtype, dim), work)


def _run(axis: Axis, name: str, tensor: Tensor, matrices: Sequence[Tensor], dim: int) -> Any:
    fused = axis.transport.fused
    assert fused
    with torch.autocast(tensor.device.type, enabled=False):
        if name == "all_gather":
            return fused.gather_matmuls(tensor, matrices, dim)
        return fused.matmul_scatter(tensor, matrices[0], dim)


def _with_zeros(axis: Axis, name: str, shape: Sequence[int], dtype: torch.dtype, dim: int) -> None:
    """For a rank that has left the call. `shape` is that of what travels."""
    zeros = torch.zeros(shape, dtype=dtype, device=axis.device_type)
    _run(axis, name, zeros, [zeros.new_zeros(shape[-1], shape[-1])], dim)


def _weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    return gradient.flatten(0, -2).t() @ rows.flatten(0, -2)


class _GatherMatmuls(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tp: Collectives, dim: int, shard: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        matrices = [weight.t() for weight in weights]
        if shard.dtype == weights[0].dtype:
            full, *products = _fused(tp, "all_gather", shard, matrices, dim)
        else:  # under autocast, the block may also use its input as it is
            full = tp.run("all_gather", shard, dim, [shard.shape[dim]] * tp.size)
            products = [full.to(matrix.dtype) @ matrix for matrix in matrices]
        full = full.detach()
        ctx.save_for_backward(full, *weights)
        ctx.tp, ctx.dim = tp, dim
        ctx.set_materialize_grads(False)
        return full, *(product.detach() for product in products)

    @staticmethod
    def backward(ctx: Any, grad_full: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (full, *weights), tp, dim = ctx.saved_tensors, ctx.tp, ctx.dim
        used = [(gradient, weight) for gradient, weight in zip(gradients, weights, strict=True) if gradient is not None]
        parts = []
        if ctx.needs_input_grad[2] and used:
            joined = torch.cat([gradient for gradient, _ in used], -1), torch.cat([weight for _, weight in used]).t()
            parts.append(_MatmulScatter.apply(tp, dim, *joined).to(full.dtype))
        if ctx.needs_input_grad[2] and grad_full is not None:
            parts.append(Collectives.reduce_scatter(tp, grad_full, dim))
        rows = full.to(weights[0].dtype)
        wanted = zip(gradients, ctx.needs_input_grad[3:], strict=True)
        grad_weights = (
            _weight_gradient(each, rows) if needed and each is not None else None for each, needed in wanted
        )
        return None, None, functools.reduce(torch.add, parts) if parts else None, *grad_weights


class _MatmulScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tp: Collectives, dim: int, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.tp, ctx.dim = tp, dim
        shard: Tensor = _fused(tp, "reduce_scatter", rows, [weight.t()], dim)
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        full, grad_rows = _GatherMatmuls.apply(ctx.tp, ctx.dim, gradient, weight.t())
        return None, None, grad_rows, _weight_gradient(full, rows) if ctx.needs_input_grad[3] else None
