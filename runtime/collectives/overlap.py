"""Computes a block's weight gradients while its input's gradient is being summed, where a profile says that it pays.

Autograd runs the latest node first. Each weight gets a node that is made before the block's entry, so its gradient is
not due until after the sum. That node does the matmul itself if the sum did not, so the order decides only the speed.
"""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.collectives.differentiable import Collectives, paired
from codegen.runtime.collectives.gradient_sums import is_summed
from codegen.runtime.kernels.matmul import as_operand, can_swap_matmul, swap_matmul
from codegen.runtime.sharding.installation import InstalledModule, Usage, after_forward, before_forward
from codegen.runtime.sharding.lockstep import serve_calls
from codegen.runtime.sharding.recomputation import checkpoint_at_hand
from codegen.runtime.transport import Transport
from codegen.runtime.transport.profile.decisions import size_text

T = TypeVar("T")
_worker = ThreadPoolExecutor(1, "codegen-overlap", serve_calls)  # starts its thread on first use
_side_stream = functools.cache(functools.partial(torch.cuda.Stream, priority=-1))  # or a long kernel would hold it up


def alongside(communicate: Callable[[], T], compute: Callable[[], object], device: torch.device) -> T:
    """Run both at once, and return when both are done."""
    if device.type != "cuda":
        pending = _worker.submit(communicate)
        try:
            compute()
        finally:
            result = pending.result()
        return result
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    compute()  # queued first, since gloo holds up the host
    with torch.cuda.stream(side):
        result = communicate()
    main.wait_stream(side)
    for _, tensor in tensors_in(result):
        tensor.record_stream(main)
    return result


def overlap_backward(block: InstalledModule) -> None:
    """Leaves the block as it is, unless some size pays."""
    tp = block.collectives["tp"]
    sizes = _paying(tp.axis.transport)
    if sizes and not all(is_summed(layer.weight) for layer in _linear_layers(block.module)):
        overlap = _Overlap(tp)
        vars(tp)["sum_grad"] = overlap.sum_grad
        before_forward(block.module, overlap.begin)
        after_forward(block.module, overlap.end, always_call=True)
        block.usages.append(Usage(remarks=(f"the backward sum overlaps the weight gradients ({'; '.join(sizes)})",)))


def _paying(transport: Transport) -> list[str]:
    found = []
    for dtype, table in transport.overlaps.items():
        spans = []
        ranges = zip(table.values, (None, *table.limits), (*table.limits, None), strict=True)
        for pays, group in itertools.groupby(ranges, lambda span: span[0].pays):
            members = list(group)
            ends = (("above", members[0][1]), ("up to", members[-1][2]))
            spans += [" ".join(f"{word} {size_text(size)}" for word, size in ends if size) or "at any size"] * pays
        found += [f"measured for {dtype} {' and '.join(spans)}"] * bool(spans)
    return found


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    """Not those with an FSDP unit of their own, which collects gradients as soon as its own backward ends."""
    inner = [child for child in module.children() if not hasattr(type(child), "reshard")]
    plain: list[Any] = [child for child in inner if type(child) is nn.Linear and can_swap_matmul(child)]
    return list(dict.fromkeys(plain + [layer for child in inner if child._modules for layer in _linear_layers(child)]))


class _Overlap:
    """For the length of one forward, gives the block's linear layers a backward that leaves the weight for later."""

    def __init__(self, tp: Collectives) -> None:
        self._tp = tp
        self._block: nn.Module | None = None
        self._swapped: dict[_WeightGradient, Callable[[], None]] = {}

    def begin(self, block: nn.Module, args: object) -> None:
        if not is_compiling() and torch.is_grad_enabled():
            self.end()  # an interrupt skips the hook
            self._block = block

    def end(self, *_: object) -> None:
        if not is_compiling():
            self._block = None
            while self._swapped:
                self._swapped.popitem()[1]()

    def sum_grad(self, value: Any) -> Any:
        if is_compiling() or self._block is None or not torch.is_grad_enabled():
            return Collectives.sum_grad(self._tp, value)
        return map_tensors(self._enter, value)

    def _enter(self, tensor: Tensor) -> Any:
        pays = self._tp.axis.transport.overlap(tensor.dtype, tensor.nbytes).pays
        if self._block is None or not tensor.requires_grad or not pays:
            return Collectives.sum_grad(self._tp, tensor)
        for layer in _linear_layers(self._block):
            weight = layer.weight
            if type(weight) is nn.Parameter and weight.requires_grad and weight.is_floating_point():
                deferred = _WeightGradient()
                once = [(_Due.apply(weight, deferred), deferred)]
                self._swapped[deferred] = swap_matmul(
                    layer, functools.partial(_matmul, weight, checkpoint_at_hand(), once)
                )
        return paired(tensor, lambda same: same, functools.partial(_sum, self._tp, list(self._swapped)))


class _WeightGradient:
    """One layer's weight gradient, from the arrival of its operands to its use."""

    operands: tuple[Tensor, Tensor] | None = None
    result: Tensor | None = None

    def compute(self) -> None:
        if self.operands:
            (grad_rows, rows), self.operands = self.operands, None
            self.result = grad_rows.t() @ rows


def _sum(tp: Collectives, deferred: list[_WeightGradient], gradient: Tensor) -> Any:
    if torch.is_grad_enabled() or is_compiling() or not any(each.operands for each in deferred):
        return tp.all_reduce(gradient)
    communicate = functools.partial(tp.axis.run, "all_reduce", tp.boundary, gradient)
    return alongside(communicate, lambda: list(map(_WeightGradient.compute, deferred)), gradient.device)


def _matmul(
    planned: Tensor, saving: object, once: list[Any], input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    usual = torch.is_grad_enabled() and type(input) is Tensor and not input.is_nested
    # A weight whose gradient is summed is not deferred, so that collectives never change their order.
    free = once and weight is planned and not is_summed(weight)
    if not (usual and free and input.layout == torch.strided and checkpoint_at_hand() == saving):
        return functional.linear(input, weight, bias)
    operands = [each if each is None else as_operand(each) for each in (input, weight, bias)]
    output: Tensor = _Linear.apply(*operands, *once.pop())
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, due: Tensor, deferred: _WeightGradient
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.deferred = deferred
        return functional.linear(input, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        ctx.deferred.operands = ctx.deferred.result = None  # of a pass that failed
        grad_rows, rows = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (grad_output, input))
        grad_input = grad_output @ weight if ctx.needs_input_grad[0] else None
        grad_bias = grad_rows.sum(0) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled() or is_compiling():
            return grad_input, grad_rows.t() @ rows, grad_bias, None, None
        if torch._C._will_engine_execute_node(ctx.next_functions[-1][0]):
            ctx.deferred.operands = grad_rows, rows
        return grad_input, None, grad_bias, None, None


class _Due(torch.autograd.Function):
    """Its result holds nothing, and is only an edge of the graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, deferred: _WeightGradient) -> Tensor:
        ctx.deferred = deferred
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        ctx.deferred.compute()
        result, ctx.deferred.result = ctx.deferred.result, None
        return result, None
