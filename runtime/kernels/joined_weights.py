"""One matmul for the linear layers that take the same input, as those for q, k and v do.

Their weights move side by side into one block of memory. Each keeps a storage of its own, which is a slice of that
block, so checkpoints, optimizers and adapters find separate tensors, and a write to one reaches the joined matmul.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from codegen.runtime.kernels.decode import EXAMPLE, Tracer, is_plain, replace

_blocks = WeakIdKeyDictionary()  # by the storage of a weight that lies in one


def join_linears(graph: fx.Graph, inputs: Sequence[Any]) -> list[list[int]]:
    """The graph gains an input for each joined weight. Returns the positions of each one's parts among `inputs`."""
    positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    by_input = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=functional.linear):
        with torch._C.DisableTorchFunctionSubclass():  # the weights are taken as the shards that they are
            if _can_join(node, positions, inputs):
                by_input[node.args[0]].append(node)
    tracer: Any = Tracer(graph)
    groups = []
    for source, nodes in by_input.items():
        if len(nodes) < 2:
            continue
        parts = [node.args[1].meta[EXAMPLE] for node in nodes]
        heights = [len(part) for part in parts]
        groups.append([positions[node.args[1]] for node in nodes])
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            weight = graph.placeholder(f"joined_{len(groups)}")
        with parts[0].fake_mode, graph.inserting_before(nodes[0]):
            weight.meta[EXAMPLE] = parts[0].new_empty(sum(heights), parts[0].shape[1])
            product: Any = functional.linear(tracer.proxy(source), tracer.proxy(weight))
            product.node.meta[EXAMPLE] = functional.linear(source.meta[EXAMPLE], weight.meta[EXAMPLE])
        for at, node in enumerate(nodes):
            with graph.inserting_before(node):
                own = product.narrow(-1, sum(heights[:at]), heights[at])
                bias = node.args[2] if len(node.args) > 2 else None
                replace(node, (own.clone() if bias is None else own + tracer.proxy(bias)).contiguous())
    return groups


def joined(weights: Sequence[Tensor]) -> Tensor:
    """The weights as one matrix, into which they move unless they lie there already."""
    block = _blocks.get(weights[0].untyped_storage())
    if block is not None and _lie_in(block, weights):
        return block
    with torch.inference_mode(False), torch.no_grad():
        block = torch.cat(list(weights))
        if not all(map(_has_no_views, weights)):  # a view would be left behind, so this copy serves only one call
            return block
        start = 0
        for weight in weights:
            storage = block.untyped_storage()[start : start + weight.nbytes]
            weight.data = block.new_empty(0).set_(storage).view(weight.shape)
            _blocks[weight.untyped_storage()], start = block, start + weight.nbytes
    return block


def _can_join(node: fx.Node, positions: Mapping[fx.Node, int], inputs: Sequence[Any]) -> bool:
    if node.kwargs or node.args[1] not in positions:
        return False
    operands: list[Any] = [each for each in node.args if each is not None]
    source, matrix, *bias = (each.meta[EXAMPLE] for each in operands)
    if not is_plain(node.meta[EXAMPLE], source, matrix, *bias) or source._version or len(operands[1].users) > 1:
        return False
    # An adapter's first factor is left out, as adapters come and go.
    is_factor = any(user.target is functional.linear for user in node.users)
    weight = inputs[positions[operands[1]]]
    usual = isinstance(weight, nn.Parameter) and weight.dim() == 2 and weight.numel() and not weight.is_inference()
    return bool(usual and not is_factor and _has_no_views(weight))


def _has_no_views(weight: Tensor) -> bool:
    """Nor may other processes see its memory."""
    storage = weight.untyped_storage()
    if weight.is_cpu and storage.is_shared():
        return False
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2)  # the weight, and `storage`


def _lie_in(block: Tensor, weights: Sequence[Tensor]) -> bool:
    address = block.data_ptr()
    for weight in weights:
        if (weight.data_ptr(), weight.dtype) != (address, block.dtype) or not weight.is_contiguous():
            return False
        address += weight.nbytes
    return address == block.data_ptr() + block.nbytes
