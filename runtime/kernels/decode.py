"""The compiler backend for a decode step on the CPU.

A token's matmuls wait for memory, and BLAS reads a matrix at about half the speed that memory allows. Written as
multiplications and sums they become inductor's own loops, which do reach it, and which fuse with their neighbours:
all that lies between two collectives is then one function, and C++ calls them in turn.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import inductor_prims  # noqa: F401 (defines an operator)
from torch._inductor.compile_fx import compile_fx
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_MOST_ROWS = 8  # above this, a matmul is worth BLAS's blocking
_STREAMS = 4  # a core needs several runs of addresses in flight to get its share of the bandwidth
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # the guards have just checked them
    "alignment_asserts": False,
    # torch keeps no graph with an ordered effect, as one might hold an object. Ours hold only numbers.
    "unsafe_marked_cacheable_functions": {"torch.ops.higher_order.with_effects": "codegen"},
}


def compile_for_cpu(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    compiled: Any = compile_fx(spell_out(module), inputs, config_patches={**OPTIONS, "cpp_wrapper": True})
    return compiled


def spell_out(module: fx.GraphModule) -> fx.GraphModule:
    graph = module.graph
    tracer = _Tracer(graph)
    rules: dict[Any, Callable[..., Any]] = {
        functional.linear: _linear,
        functional.scaled_dot_product_attention: _attention,
    }
    for node in list(graph.nodes):
        if node.op != "call_function" or node.target not in rules:
            continue
        args, kwargs = tree_map_only(fx.Node, tracer.proxy, (node.args, dict(node.kwargs)))
        with graph.inserting_before(node):
            result = rules[node.target](node.meta["example_value"], *args, **kwargs)
        if result is not None:
            result.node.meta["example_value"] = node.meta["example_value"]
            node.replace_all_uses_with(result.node)
            graph.erase_node(node)
    module.recompile()
    return module


class _Tracer(fx.proxy.GraphAppendingTracer):
    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["example_value"] = None  # the compiler caches a graph only if each node has this key
        return node


def _example(proxy: Any) -> Tensor:
    value: Tensor = proxy.node.meta["example_value"]
    return value


def _plain(result: Tensor, *operands: Any) -> bool:
    """No autocast, no tensor subclass and no gradient."""
    alike = all(
        isinstance(t, torch._subclasses.FakeTensor) and t.dtype == result.dtype for t in map(_example, operands)
    )
    return alike and result.dtype in _FLOATS and result.is_cpu and not result.requires_grad


def _fixed(*extents: Any) -> bool:
    return all(isinstance(extent, int) and extent > 0 for extent in extents)


def _stored(tensor: Any, width: int) -> Any:
    """As rows in memory. Otherwise the sum's inner loop would compute them again for each weight row."""
    return torch.ops.prims.inductor_force_stride_order.default(tensor.reshape(-1, width), [width, 1])


def _linear(result: Tensor, input: Any, weight: Any, bias: Any = None) -> Any:
    matrix = _example(weight)
    if not _plain(result, input, weight) or matrix.dim() != 2 or not _fixed(*matrix.shape):
        return None
    if math.prod(result.shape[:-1]) > _MOST_ROWS or not matrix.is_contiguous():
        return None
    height, width = matrix.shape
    rows = _stored(input.float(), width)
    step = -(-height // _STREAMS)
    strips = [weight[start : start + step].float() for start in range(0, height, step)]
    # Each weight row meets all input rows while it is in the cache.
    columns = torch.cat([(strip.unsqueeze(1) * rows).sum(2) for strip in strips])
    total = columns.t().contiguous().view(*(input.size(dim) for dim in range(result.dim() - 1)), height)
    return (total if bias is None else total + bias).to(result.dtype)


def _attention(
    result: Tensor,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """For one query. Keys that the model repeats for each query head are then read in place, and not copied."""
    if not _plain(result, query, key, value) or not _fixed(result.shape[-2], _example(query).shape[-1]):
        return None
    if result.shape[-2] != 1 or dropout_p != 0 or is_causal is not False or enable_gqa is not False:
        return None
    scale = _example(query).shape[-1] ** -0.5 if scale is None else scale
    query = _stored(query.float(), _example(query).shape[-1]).view_as(query)
    scores = (query * key.float()).sum(-1).unsqueeze(-2) * scale
    if attn_mask is not None:
        boolean = _example(attn_mask).dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if boolean else scores + attn_mask
    weights = torch.ops.aten._safe_softmax.default(scores, -1)
    return (weights.transpose(-1, -2) * value.float()).sum(-2, keepdim=True).to(result.dtype)
