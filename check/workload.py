"""What the first rank computes and sends in a step. It runs alone, as if its peers held tensors like its own."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from codegen.plan.placement import P, Placement, Shard, chunk_sizes
from codegen.runtime.collectives.differentiable import ModelInput
from codegen.runtime.kernels.devices import acts_as
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.transport import Route, Transport
from codegen.runtime.transport.buffers import gathered_empty
from codegen.runtime.transport.tensors import resized

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_FORMULAS = flop_registry | {aten.addmm_: flop_registry[aten.addmm], aten.baddbmm_: flop_registry[aten.baddbmm]}
_LOOKUPS = {aten.embedding, aten.index, aten.index_select, aten.gather}
_FILLS = {aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.fill_, aten.zero_}
_SHAPE_ONLY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


@attrs.frozen
class Call:
    """`bytes` is the full tensor, and for an exchange what travels to or from `peers` other ranks."""

    collective: str
    ranks: int
    bytes: int
    peers: int
    axis: str = ""


@attrs.frozen
class Workload:
    """`operators` counts them by their FLOPs, which only matmuls have, and the bytes that they read and write.

    `received` is shown each result of a collective.
    """

    operators: Counter[tuple[int, int]] = attrs.field(factory=Counter)
    calls: Counter[Call] = attrs.field(factory=Counter)
    model_input: ModelInput = attrs.field(factory=ModelInput)
    received: Callable[[Any], None] = lambda _: None

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        self.calls.clear()  # those of a prompt
        with FusedAttention(), _Counting(self.operators):
            yield

    def axis(self, name: str, size: int) -> Axis:
        def note(collective: str, nbytes: int, peers: int = size - 1) -> None:
            self.calls[Call(collective, size, nbytes, peers, name)] += 1

        def answer(collective: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
            result = _like(tensor, shape)
            note(collective, max(tensor.nbytes, result.nbytes))
            return result

        def all_gather(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
            shape = resized(tensor.shape, dim, sum(sizes))
            result = answer("all_gather", tensor, shape)
            if tensor.is_meta:
                return gathered_empty(tensor, shape, dim)
            # The size of a shard of the sequence is not the same on all ranks.
            for length in self.model_input.shape[1:2]:
                if tensor.tolist() == (lengths := chunk_sizes(length, size))[:1]:
                    return tensor.new_tensor(lengths)
            return result

        def all_to_all(tensor: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
            sent, arriving = counts[0], [row[0] for row in counts]
            rows = max(sent[1:], arriving[1:], key=sum)
            note("all_to_all", sum(rows) * math.prod(tensor.shape[1:]) * tensor.itemsize, sum(map(bool, rows)))
            return _like(tensor, resized(tensor.shape, 0, sum(arriving)))

        def send_receive(*sides: Mapping[int, Tensor]) -> None:
            note("send_receive", max(sum(t.nbytes for t in side.values()) for side in sides), max(map(len, sides)))

        def redistribute(tensor: Tensor, src: Placement, dst: Placement, shape: Sequence[int]) -> Tensor:
            if isinstance(dst, Shard):
                shape = resized(shape, dst.dim % len(shape), chunk_sizes(shape[dst.dim], size)[0])
            if src == P:
                return answer("reduce_scatter" if isinstance(dst, Shard) else "all_reduce", tensor, shape)
            if isinstance(src, Shard) and not isinstance(dst, Shard):
                return answer("all_gather", tensor, shape)
            if isinstance(src, Shard):
                note("all_to_all", tensor.nbytes * (size - 1) // size)
            return _like(tensor, shape)

        def route(collective: str, run: Callable[..., Any]) -> Route:
            def uncounted(*args: Any) -> Any:
                with _disable_current_modes():
                    self.received(result := run(*args))
                return result

            return Route(collective, "simulated", "alone", size, uncounted)

        transport = Transport(
            0,
            route("all_reduce", lambda tensor: answer("all_reduce", tensor, tensor.shape)),
            route("all_gather", all_gather),
            route("reduce_scatter", lambda t, dim, sizes: answer("reduce_scatter", t, resized(t.shape, dim, sizes[0]))),
            route("all_to_all", all_to_all),
            route("broadcast", lambda tensor, root: answer("broadcast", tensor, tensor.shape)),
            route("send_receive", send_receive),
        )
        return Axis(name, 0, transport, redistribute=route("redistribute", redistribute))


def _like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Sizes and counts are real tensors even here, and peers repeat them."""
    if tensor.is_meta or not tensor.numel():
        return tensor.new_empty(shape)
    count = math.prod(shape)
    return tensor.detach().flatten().repeat(count // tensor.numel() + 1)[:count].view(shape)


class FusedAttention(TorchFunctionMode):
    """On meta tensors torch spells attention out, with a matrix of scores that no real kernel makes.

    The CPU's fused kernel takes no dropout and no narrower values, and a GPU's do.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
            given |= kwargs
            query, key, value, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
            is_plain = key.shape == value.shape and not given.get("dropout_p")
            if query.dim() == 4 and ((is_plain and (mask is None or not mask.requires_grad)) or acts_as(key) == "cuda"):
                return ATTENTION(query, key, value, 0.0, bool(given.get("is_causal")))[0]
        return func(*args, **kwargs)


class _Counting(TorchDispatchMode):
    def __init__(self, operators: Counter[tuple[int, int]]) -> None:
        super().__init__()
        self._operators = operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._operators[work_of(func, args, result)] += 1
        return result


def work_of(func: Any, args: Sequence[Any], result: Any) -> tuple[int, int]:
    """An operator's FLOPs, and the bytes that it reads and writes."""
    if func.is_view or (kind := func.overloadpacket) in _SHAPE_ONLY:
        return 0, 0
    touched = (result, result) if kind in _LOOKUPS else (result,) if kind in _FILLS else (args, result)
    nbytes = sum(map(_bytes, tree_leaves(touched)))
    if kind is aten._grouped_mm and args[1].dim() == 3:
        nbytes -= round(_bytes(args[1]) * (1 - share_of_experts(len(args[0]), len(args[1]))))
    return _flops(kind, args, result), nbytes


def share_of_experts(rows: int, experts: int) -> float:
    """How many of them get a row by chance, and so are read."""
    return 1 - (1 - 1 / max(experts, 1)) ** rows


def _bytes(value: Any) -> int:
    """An expanded dimension is read once."""
    if not isinstance(value, Tensor):
        return 0
    return value.itemsize * math.prod(size for size, step in zip(value.shape, value.stride(), strict=True) if step)


def _flops(kind: Any, args: Sequence[Any], result: Any) -> int:
    """By torch's formulas, except for what they lack."""
    if kind in (aten.mv, aten._grouped_mm):
        return int(2 * args[0].numel() * (args[1].shape[-1] if args[1].dim() > 1 else 1))
    if kind in (ATTENTION, ATTENTION_BACKWARD):  # torch has none for these, and none that halves a causal one
        (query, key), matmuls, causal = (args[:2], 2, args[4:5]) if kind is ATTENTION else (args[1:3], 5, args[7:8])
        return int(2 * matmuls * query.numel() * key.shape[2] // (1 + any(causal)))
    if kind is aten.convolution_backward:  # torch's overlooks the groups, so this is twice the forward
        return 2 * _flops(aten.convolution, args[1:], args[0])
    return int(_FORMULAS[kind](*args, out_val=result)) if kind in _FORMULAS else 0
