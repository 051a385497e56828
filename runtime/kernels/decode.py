"""Rewrites a traced decode step's matmuls and attention, for one token of each sequence.

On the CPU a token's matmuls wait for memory, and BLAS reads a matrix at about half the speed that memory allows.
Written as multiplications and sums they become inductor's own loops, which do reach it, and which fuse with their
neighbours. On every device, attention reads each key once, however many query heads share it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import inductor_prims  # noqa: F401 (defines an operator)
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_MOST_ROWS = 8  # above this, a matmul is worth BLAS's blocking
_STREAMS = 4  # a core needs several runs of addresses in flight to get its share of the bandwidth
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_RESHAPES = ("reshape", "flatten", torch.reshape, torch.flatten)
EXAMPLE = "example_value"  # where dynamo keeps a node's fake tensor


def rewrite_for_one_token(graph: fx.Graph) -> None:
    tracer = Tracer(graph)
    rules: dict[Any, Callable[..., Any]] = {
        functional.linear: _linear,
        functional.scaled_dot_product_attention: _attention,
        torch.matmul: _matmul,
    }
    for node in list(graph.nodes):
        if node.op != "call_function" or node.target not in rules or "out" in node.kwargs:
            continue
        args, kwargs = tree_map_only(fx.Node, tracer.proxy, (node.args, dict(node.kwargs)))
        with graph.inserting_before(node):
            result = rules[node.target](node.meta[EXAMPLE], *args, **kwargs)
        if result is not None:
            replace(node, result)


class Tracer(fx.proxy.GraphAppendingTracer):
    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta[EXAMPLE] = None  # the compiler caches a graph only if each node has this key
        return node


def replace(node: fx.Node, result: fx.Proxy) -> None:
    result.node.meta[EXAMPLE] = node.meta[EXAMPLE]
    node.replace_all_uses_with(result.node)
    node.graph.erase_node(node)


def is_plain(result: Tensor, *operands: Tensor) -> bool:
    """No autocast, no tensor subclass and no gradient."""
    alike = all(isinstance(t, torch._subclasses.FakeTensor) and t.dtype == result.dtype for t in operands)
    return alike and result.dtype in _FLOATS and not result.requires_grad


def _has_own_loops(result: Tensor) -> bool:
    """A GPU's libraries reach its bandwidth as they are."""
    return result.is_cpu


def _example(proxy: Any) -> Tensor:
    value: Tensor = proxy.node.meta[EXAMPLE]
    return value


def _fixed(*extents: Any) -> bool:
    return all(isinstance(extent, int) and extent > 0 for extent in extents)


def _stored(tensor: Any, width: int) -> Any:
    """As rows in memory. Otherwise the sum's inner loop would compute them again for each weight row."""
    return torch.ops.prims.inductor_force_stride_order.default(tensor.reshape(-1, width), [width, 1])


def _linear(result: Tensor, input: Any, weight: Any, bias: Any = None) -> Any:
    matrix = _example(weight)
    if not (_has_own_loops(result) and is_plain(result, _example(input), matrix)) or matrix.dim() != 2:
        return None
    if not _fixed(*matrix.shape) or not 0 < math.prod(result.shape[:-1]) <= _MOST_ROWS or not matrix.is_contiguous():
        return None
    height, width = matrix.shape
    rows = _stored(input.float(), width)
    step = -(-height // _STREAMS)
    strips = [weight[start : start + step].float() for start in range(0, height, step)]
    # Each weight row meets all input rows while it is in the cache.
    columns = torch.cat([(strip.unsqueeze(1) * rows).sum(2) for strip in strips])
    total = columns.t().contiguous().view(*(input.size(dim) for dim in range(result.dim() - 1)), height)
    return (total if bias is None else total + bias).to(result.dtype)


def _unrepeated(heads: Any) -> tuple[Any, int]:
    """Keys or values from before the model copied each for its query heads, and how many heads they have."""
    node, full = heads.node, _example(heads)
    source: Any = node.args[0].meta.get(EXAMPLE) if node.target in _RESHAPES and node.args else None
    repeats = isinstance(source, Tensor) and source.dim() == 5 and _fixed(source.shape[2]) and source.stride(2) == 0
    if repeats and not full._version and (len(source), *source.shape[3:]) == (len(full), *full.shape[2:]):
        return heads.tracer.proxy(node.args[0])[:, :, 0], source.shape[1]
    return heads, full.shape[1]


def _as_rows(by_query_head: Any, groups: int) -> Any:
    """The query heads that share a KV head, as its rows."""
    return by_query_head.squeeze(2).unflatten(1, (groups, -1))


def _is_one_query(result: Tensor, *operands: Any) -> bool:
    examples = [*map(_example, operands)]
    if not is_plain(result, *examples) or any(each.dim() != 4 for each in examples):
        return False
    return _fixed(*result.shape[1:3]) and result.shape[2] == 1 and examples[0].shape[1] == result.shape[1]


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
    if not _is_one_query(result, query, key, value) or dropout_p != 0 or is_causal is not False:
        return None
    width, mask = _example(query).shape[-1], None if attn_mask is None else _example(attn_mask)
    # Comparing them tells the compiler that all layers have one length, which lets them share their code.
    length = _example(key).shape[2]
    if length != _example(value).shape[2] or (mask is not None and length != mask.shape[-1]):
        return None
    (key, groups), (value, value_groups) = _unrepeated(key), _unrepeated(value)
    if not _fixed(width, groups) or groups != value_groups or (mask is not None and mask.dim() != 4):
        return None
    query = _as_rows(query, groups)
    if mask is not None and mask.shape[1] > 1:
        attn_mask = _as_rows(attn_mask, groups)
    if not _has_own_loops(result):
        output = functional.scaled_dot_product_attention(query, key, value, attn_mask, scale=scale)
        return output.flatten(1, 2).unsqueeze(2)
    query = _stored(query.float(), width).view_as(query)
    scores = (query.unsqueeze(3) * key.float().unsqueeze(2)).sum(4) * (width**-0.5 if scale is None else scale)
    if mask is not None:
        scores = torch.where(attn_mask, scores, -math.inf) if mask.dtype == torch.bool else scores + attn_mask
    weights = torch.ops.aten._safe_softmax.default(scores, -1)
    return (weights.unsqueeze(4) * value.float().unsqueeze(2)).sum(3).flatten(1, 2).unsqueeze(2).to(result.dtype)


def _matmul(result: Tensor, input: Any, other: Any) -> Any:
    """For attention that is written out."""
    if not _is_one_query(result, input, other):
        return None
    is_transposed = other.node.target == "transpose" and other.node.args[1:] in ((2, 3), (-1, -2), (-2, -1))
    heads = other.tracer.proxy(other.node.args[0]) if is_transposed else other
    shared, groups = _unrepeated(heads)
    if shared is heads:
        return None
    return (_as_rows(input, groups) @ (shared.transpose(2, 3) if is_transposed else shared)).flatten(1, 2).unsqueeze(2)
