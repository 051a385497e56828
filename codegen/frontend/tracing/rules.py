"""How each operator ties the dimensions of its tensors together.

A dimension that a rule does not mention cannot be split: that is what makes an unknown operator safe.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch

from codegen.frontend.tracing.graph import Op, Value

Dim = tuple[Value, int]


@attrs.define
class Links:
    same: list[list[Dim]] = attrs.field(factory=list)  # split alike; alone in its list, split freely
    regrouped: list[tuple[list[Dim], list[Dim]]] = attrs.field(factory=list)  # equal when flattened
    parts: list[tuple[Dim, slice, Dim]] = attrs.field(factory=list)  # the last is this slice of the first
    picked: list[tuple[Dim, Sequence[int]]] = attrs.field(factory=list)  # indices that every rank needs
    summed: Dim | None = None  # split, it leaves a partial sum
    columns: Dim | None = None  # the dimension of a weight that becomes the result's features
    bias: Value | None = None


Rule = Callable[[Op, Links], None]
RULES: dict[str, Rule] = {}

GROUPED_MATMULS = ("_grouped_mm", "grouped_mm_fallback")
SHAPE_ONLY = frozenset(
    "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full rand_like randn_like".split()
)
RESHAPES = frozenset("view reshape _unsafe_view _reshape_alias squeeze unsqueeze".split())
_MATMUL_OPERANDS = {
    "linear": (0, 1),
    "convolution": (0, 1),
    "embedding": (1, 0),
    **dict.fromkeys(("mm", "bmm", "matmul", *GROUPED_MATMULS), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
}


def links_of(op: Op) -> Links:
    links = Links()
    rule = RULES.get(op.name) or (_elementwise if op.func and torch.Tag.pointwise in op.func.tags else None)
    if rule and op.outputs:
        rule(op, links)
    return links


def weight_of(op: Op) -> Value | None:
    """The operand that comes from a parameter, if this is a matmul with one."""
    if op.name not in _MATMUL_OPERANDS or (op.name == "convolution" and op.arguments["groups"] > 1):
        return None
    return next((operand for operand in reversed(_operands(op)) if operand.weight), None)


def _operands(op: Op) -> list[Value]:
    return [op.inputs[position] for position in _MATMUL_OPERANDS[op.name]]


def _rule(names: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split() if isinstance(names, str) else names, rule))
        return rule

    return register


def _dims(value: Value, which: Iterable[int] | None = None) -> list[Dim]:
    return [(value, dim % len(value.shape)) for dim in (range(len(value.shape)) if which is None else which)]


def _size(dim: Dim) -> int:
    return dim[0].shape[dim[1]]


def _without(value: Value, dims: Iterable[int]) -> list[Dim]:
    skipped = {dim % max(len(value.shape), 1) for dim in dims}
    return [dim for dim in _dims(value) if dim[1] not in skipped]


def _align(links: Links, *sides: Sequence[Dim]) -> None:
    """From the right, as broadcasting does."""
    for at in range(1, max(map(len, sides)) + 1):
        column = [side[-at] for side in sides if len(side) >= at and _size(side[-at]) != 1]
        if column and len({_size(dim) for dim in column}) == 1:
            links.same.append(column)


def _new_dim(size: int) -> Dim:
    return Value(-1, (size,), False), 0


@_rule(
    "alias detach clone _to_copy copy lift_fresh fill zero masked_fill where expand dropout feature_dropout "
    "empty_like zeros_like ones_like full_like gelu softplus hardtanh leaky_relu elu mish hardswish floor_divide "
    "log_sigmoid"
)
def _elementwise(op: Op, links: Links) -> None:
    _align(links, *map(_dims, (*op.inputs, *op.outputs)))


@_rule("empty zeros ones full new_empty new_zeros new_ones new_full")
def _uniform(op: Op, links: Links) -> None:
    links.same += [[dim] for value in (*op.inputs, *op.outputs) for dim in _dims(value)]


@_rule(RESHAPES)
def _reshape(op: Op, links: Links) -> None:
    left, right = ([dim for dim in _dims(value) if _size(dim) > 1] for value in (op.inputs[0], op.outputs[0]))
    if math.prod(map(_size, left)) != math.prod(map(_size, right)):
        return
    while left:
        group = [left.pop(0)], [right.pop(0)]
        while (before := math.prod(map(_size, group[0]))) != (after := math.prod(map(_size, group[1]))):
            group[before > after].append((right if before > after else left).pop(0))
        if len(group[0]) == len(group[1]) == 1:
            links.same.append([*group[0], *group[1]])
        else:
            links.regrouped.append(group)


@_rule("permute transpose t")
def _permute(op: Op, links: Links) -> None:
    order = list(op.arguments.get("dims") or range(len(op.inputs[0].shape)))
    if op.name != "permute" and order:
        first, second = op.arguments.get("dim0", 0), op.arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    _align(links, _dims(op.inputs[0], order), _dims(op.outputs[0]))


@_rule("slice")
def _slice(op: Op, links: Links) -> None:
    (source,), (result,), given = op.inputs, op.outputs, op.arguments
    dim = given["dim"] % len(source.shape)
    _align(links, _without(source, [dim]), _without(result, [dim]))
    if source.shape == result.shape:
        links.same.append([(source, dim), (result, dim)])
    elif not source.hollow:  # without numbers, a slice at the wrong place would go unseen
        links.parts.append(((source, dim), slice(given["start"], given["end"], given["step"]), (result, dim)))


@_rule("split split_with_sizes unsafe_split cat")
def _split(op: Op, links: Links) -> None:
    full, parts = (op.outputs[0], op.inputs) if op.name == "cat" else (op.inputs[0], op.outputs)
    dim, start = op.arguments["dim"] % len(full.shape), 0
    for part in parts:
        if len(part.shape) == len(full.shape):  # `cat` skips an empty vector
            _align(links, _without(full, [dim]), _without(part, [dim]))
            links.parts.append(((full, dim), slice(start, start + part.shape[dim]), (part, dim)))
            start += part.shape[dim]


@_rule("select unbind stack")
def _unbind(op: Op, links: Links) -> None:
    full, parts = (op.outputs[0], op.inputs) if op.name == "stack" else (op.inputs[0], op.outputs)
    _align(links, _without(full, [op.arguments["dim"]]), *map(_dims, parts))
    if op.name == "select":
        links.picked.append((_dims(full, [op.arguments["dim"]])[0], [op.arguments["index"]]))


@_rule("repeat")
def _repeat(op: Op, links: Links) -> None:
    source, result = _dims(op.inputs[0]), _dims(op.outputs[0])
    links.same += [[dim] for dim in result[: len(result) - len(source)]]
    for before, after in zip(reversed(source), reversed(result), strict=False):
        if _size(before):
            links.regrouped.append(([_new_dim(_size(after) // _size(before)), before], [after]))


@_rule(
    "softmax _softmax log_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp sort topk flip roll gather "
    "scatter scatter_add scatter_reduce sum mean prod amax amin max min argmax argmin var std var_mean logsumexp "
    "any all linalg_vector_norm norm glu index_select index_add index_copy"
)
def _along_dims(op: Op, links: Links) -> None:
    dims: Any = op.arguments.get("dim", op.arguments.get("dims"))
    if torch.Tag.pointwise in op.func.tags or "other" in op.arguments:
        _elementwise(op, links)
    elif dims is not None and dims not in ((), []):
        dims, rank = [dims] if isinstance(dims, int) else dims, len(op.inputs[0].shape)
        operands = [v for v in op.inputs if not (op.name.startswith("index") and v is op.arguments["index"])]
        _align(links, *(_without(v, dims) if len(v.shape) == rank else _dims(v) for v in (*operands, *op.outputs)))


@_rule("tril triu layer_norm rms_norm linalg_solve_triangular")
def _on_last_dims(op: Op, links: Links) -> None:
    last = len(op.arguments.get("normalized_shape", (0, 0)))
    _align(links, *(_dims(value)[:-last] for value in (*op.inputs, *op.outputs)))


@_rule("view_as_complex view_as_real")
def _complex(op: Op, links: Links) -> None:
    numbers, pairs = sorted((op.inputs[0], op.outputs[0]), key=lambda value: len(value.shape))
    _align(links, _dims(numbers), _dims(pairs)[:-1])


@_rule("constant_pad_nd unfold")
def _pad(op: Op, links: Links) -> None:
    if op.name == "unfold":
        changed = [op.arguments["dimension"] % len(op.inputs[0].shape)]
        _align(links, _without(op.inputs[0], changed), _without(op.outputs[0], [*changed, -1]))
    else:
        changed = [-1 - at // 2 for at, amount in enumerate(op.arguments["pad"]) if amount]
        _align(links, _without(op.inputs[0], changed), _without(op.outputs[0], changed))


@_rule("index index_put")
def _index(op: Op, links: Links) -> None:
    source, indices = op.inputs[0], op.arguments["indices"]
    at = [position for position, index in enumerate(indices) if index is not None]
    if at != list(range(at[0], at[-1] + 1)):
        return
    picked = op.arguments["values"] if op.name == "index_put" else op.outputs[0]
    before, after = _dims(source)[: at[0]], _dims(source)[at[-1] + 1 :]
    if len(at) == 1 and len(mask := indices[at[0]].shape) > 1 and source.shape[at[0] :][: len(mask)] == mask:
        after = after[len(mask) - 1 :]  # it may be a mask, which uses up these dimensions
    if op.name == "index" or not before:
        _align(links, before, _dims(picked)[: len(before)])
        _align(links, after, _dims(picked)[max(0, len(picked.shape) - len(after)) :])
    if op.name == "index" and len(at) == 1 and indices[at[0]].constant:
        links.picked.append(((source, at[0]), indices[at[0]].constant))


@_rule("embedding")
def _embedding(op: Op, links: Links) -> None:
    table, result = op.inputs[0], op.outputs[0]
    links.columns = (table, 1)
    _align(links, [*_dims(op.inputs[1]), links.columns], _dims(result))


@_rule(("linear", "mm", "addmm", "bmm", "baddbmm", "matmul", *GROUPED_MATMULS))
def _matmul(op: Op, links: Links) -> None:
    (left, right), result = _operands(op), _dims(op.outputs[0])
    if op.name == "linear" and len(right.shape) == 2:
        (*_, depth), (column, inner) = _dims(left), _dims(right)
        _align(links, [*_dims(left)[:-1], column], result)
    elif min(len(left.shape), len(right.shape)) >= 2:
        (*batch, row, depth), (*other_batch, inner, column) = _dims(left), _dims(right)
        _align(links, batch, [] if op.name in GROUPED_MATMULS else other_batch, result[:-2])
        _align(links, [row, column], result[-2:])
        column = column if op.weight is not left else row
    else:
        return
    if op.weight:
        _align(links, [depth], [inner])
        links.summed, links.columns = inner if op.weight is right else depth, column
    links.bias = op.arguments["self"] if op.name in ("addmm", "baddbmm") else op.arguments.get("bias")
    if links.bias:
        _align(links, _dims(links.bias), result)


@_rule("convolution")
def _convolution(op: Op, links: Links) -> None:
    (source, weight), result, groups = op.inputs[:2], op.outputs[0], op.arguments["groups"]
    if op.arguments["transposed"]:
        return
    bias = op.arguments["bias"]
    links.same += [[(source, 0), (result, 0)], [(weight, 0), (result, 1), *(_dims(bias) if bias else ())]]
    if groups > 1:
        group = _new_dim(groups)
        links.regrouped.append(([group, (weight, 1)], [(source, 1)]))
        links.regrouped.append(([group, _new_dim(weight.shape[0] // groups)], [(result, 1)]))
    elif op.weight:
        links.same.append([(source, 1), (weight, 1)])
        links.summed, links.columns, links.bias = (weight, 1), (weight, 0), bias


@_rule("scaled_dot_product_attention")
def _attention(op: Op, links: Links) -> None:
    query, key, value, *mask = op.inputs
    result = op.outputs[0]
    _align(links, *(_dims(tensor)[:-2] for tensor in (query, result, *mask)))
    if not op.arguments["is_causal"]:  # a group's heads may stand where the queries' positions do
        _align(links, *(_dims(tensor)[-2:-1] for tensor in (query, result, *mask)))
    _align(links, _dims(key)[:-2], _dims(value)[:-2])
    _align(links, _dims(query)[:-3], _dims(key)[:-3])
    if len(key.shape) > 2 and len(query.shape) > 2:
        heads, groups = _dims(query)[-3], _dims(key)[-3]
        links.regrouped.append(([groups, _new_dim(max(1, _size(heads) // _size(groups)))], [heads]))
