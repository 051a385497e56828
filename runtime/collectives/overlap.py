"""Computes a block's weight gradients while its input's gradient is being summed, where a profile says that it pays.

Autograd runs the latest node first. Each weight gets a node that is made before the block's entry, so its gradient is
not due until after the sum. That node does the product itself if the sum did not, so the order decides only the speed.
"""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.differentiable import Collectives, paired
from codegen.runtime.collectives.gradient_sums import _HOOKED
from codegen.runtime.transport import Transport
from codegen.runtime.transport.profile.decisions import size_text

_worker = ThreadPoolExecutor(1, "codegen-overlap")  # starts its thread on first use
_side_stream = functools.cache(torch.cuda.Stream)


def alongside(communicate: Callable[[], Tensor], compute: Callable[[], object], device: torch.device) -> Tensor:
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
    result.record_stream(main)
    return result


def overlap_backward(block: nn.Module) -> None:
    """Leaves the block as it is, unless some size pays."""
    tp = vars(block)["tp"]
    if _paying(tp.wire.axis.transport) and _has_work(block) and not overlaps(block):
        overlap = _Overlap(tp)
        vars(tp)["sum_grad"] = overlap.sum_grad
        block.register_forward_pre_hook(overlap.begin)
        block.register_forward_hook(overlap.end, always_call=True)


def overlaps(block: nn.Module) -> bool:
    return "tp" in vars(block) and "sum_grad" in vars(block.tp) and _has_work(block)


def _has_work(block: nn.Module) -> bool:
    return any(not hasattr(layer.weight, _HOOKED) for layer in _linear_layers(block))


def remark(transport: Transport) -> str:
    """For the route line of a block that overlaps."""
    return f"the backward sum overlaps the weight gradients ({'; '.join(_paying(transport))})"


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
    plain: list[Any] = [child for child in inner if type(child) is nn.Linear and "forward" not in vars(child)]
    return list(dict.fromkeys(plain + [layer for child in inner if child._modules for layer in _linear_layers(child)]))


class _Overlap:
    """For the length of one forward, gives the block's linear layers a backward that leaves the weight for later."""

    def __init__(self, tp: Collectives) -> None:
        self._tp = tp
        self._block: nn.Module | None = None
        self._products: dict[nn.Linear, _Product] = {}

    def begin(self, block: nn.Module, args: object) -> None:
        if not is_compiling() and torch.is_grad_enabled():
            self.end()  # an interrupt skips the hook
            self._block = block

    def end(self, *_: object) -> None:
        if not is_compiling():
            self._block = None
            while self._products:
                del vars(self._products.popitem()[0])["forward"]

    def sum_grad(self, value: Any) -> Any:
        if is_compiling() or self._block is None or not torch.is_grad_enabled():
            return Collectives.sum_grad(self._tp, value)
        return map_tensors(self._enter, value)

    def _enter(self, tensor: Tensor) -> Any:
        pays = self._tp.wire.axis.transport.overlap(tensor.dtype, tensor.nbytes).pays
        if self._block is None or not tensor.requires_grad or not pays:
            return Collectives.sum_grad(self._tp, tensor)
        for layer in _linear_layers(self._block):
            weight = layer.weight
            if type(weight) is nn.Parameter and weight.requires_grad and weight.is_floating_point():
                product = self._products[layer] = _Product()
                due = _Due.apply(weight, product)
                vars(layer)["forward"] = functools.partial(_forward, layer, weight, _saving(), [(due, product)])
        return paired(tensor, lambda same: same, functools.partial(_sum, self._tp, list(self._products.values())))


class _Product:
    """One layer's weight gradient, from the arrival of its operands to its use."""

    operands: tuple[Tensor, Tensor] | None = None
    result: Tensor | None = None

    def compute(self) -> None:
        if self.operands:
            (slopes, rows), self.operands = self.operands, None
            self.result = slopes.t() @ rows


def _sum(tp: Collectives, products: list[_Product], gradient: Tensor) -> Any:
    if torch.is_grad_enabled() or is_compiling() or not any(product.operands for product in products):
        return tp.all_reduce(gradient)
    communicate = functools.partial(tp.wire.eager["all_reduce"], gradient)
    return alongside(communicate, lambda: list(map(_Product.compute, products)), gradient.device)


def _saving() -> object:
    """Changes inside a checkpoint, which will run its part again after the block has ended."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _forward(layer: nn.Linear, planned: Tensor, saving: object, once: list[Any], input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if is_compiling():
        return functional.linear(input, weight, bias)
    usual = torch.is_grad_enabled() and type(input) is Tensor and not input.is_nested
    # A weight whose gradient is summed keeps its turn, so that collectives never change their order.
    free = once and weight is planned and not hasattr(weight, _HOOKED)
    if not (usual and free and input.layout == torch.strided and _saving() == saving):
        return functional.linear(input, weight, bias)
    operands: list[Any] = [input, weight, bias]
    if torch.is_autocast_enabled(input.device.type):
        dtype = torch.get_autocast_dtype(input.device.type)
        operands = [x if x is None or x.dtype == torch.float64 else x.to(dtype) for x in operands]
    output: Tensor = _Linear.apply(*operands, *once.pop())
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, due: Tensor, product: _Product) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.product = product
        return functional.linear(input, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        ctx.product.operands = ctx.product.result = None  # of a pass that failed
        slopes, rows = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (gradient, input))
        for_input = gradient @ weight if ctx.needs_input_grad[0] else None
        for_bias = slopes.sum(0) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled() or is_compiling():
            return for_input, slopes.t() @ rows, for_bias, None, None
        if torch._C._will_engine_execute_node(ctx.next_functions[-1][0]):
            ctx.product.operands = slopes, rows
        return for_input, None, for_bias, None, None


class _Due(torch.autograd.Function):
    """Its result holds nothing, and is only an edge of the graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, product: _Product) -> Tensor:
        ctx.product = product
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        ctx.product.compute()
        result, ctx.product.result = ctx.product.result, None
        return result, None
