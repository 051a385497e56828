"""How far a partial sum can travel before it has to be reduced: through linear operators only."""

from collections.abc import Collection, Mapping

import attrs

from codegen.frontend.tracing import rules
from codegen.frontend.tracing.graph import Graph, Op, Unsafe, Value

_KEEPING = rules.RESHAPES | {"clone", "alias", "_to_copy"}
_LINEAR = _KEEPING | set("permute transpose t slice select expand index index_select gather sum mean neg".split())
_ZEROS = ("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")  # no result depends on an empty one
_ADDING = ("add", "sub", "index_add", "scatter_add", "index_put", "index_copy", "copy", "cat", "stack")


@attrs.frozen
class Exit:
    """The outputs of a module that are partial sums, and the biases that were added on the way."""

    outputs: frozenset[int | str]
    deferred: tuple[str, ...]
    split: tuple[str, ...]


def find_exit(graph: Graph, path: str, sources: Mapping[Op, Value | None], split: Collection[Value]) -> Exit:
    """Follow the results of `sources`, each given with its bias, to the outputs of the module at `path`."""
    partial: set[Value] = set()
    plain: dict[Value, str | None] = {}  # still the matmul's result, with at most this bias added last
    zero: set[Value] = set()
    biases: dict[str, list[Op]] = {}

    def add_bias(bias: Value, op: Op) -> None:
        if bias.weight is None or not _is_lookup(bias):
            raise Unsafe("a replicated tensor is added to a partial sum", op)
        biases.setdefault(bias.weight, []).append(op)

    for op in graph.ops_in(path):
        floats = [value for value in op.inputs if value.floating]
        tainted = [value for value in floats if value.root in partial]
        if op.name in _ZEROS:
            zero.update(op.outputs)
        if op.name in rules.SHAPE_ONLY or not (tainted or op in sources):
            zero.difference_update(value.root for value in op.outputs if op.mutates)
            continue
        others = [value for value in floats if value.root not in partial]
        if op in sources and not tainted:
            if bias := sources[op]:
                add_bias(bias, op)
            if bias is None or (bias.name and bias.shape == op.outputs[0].shape[-1:] and op.name != "convolution"):
                plain[op.outputs[0]] = bias.name if bias else None
        elif op.name in _ADDING and len(op.inputs) > 1:
            for other in (value for value in others if value.root not in zero):
                if op.name != "add":
                    raise Unsafe(f"`{op.name}` mixes a partial sum with replicated tensors", op)
                add_bias(other, op)
        elif not _is_linear(op, tainted):
            raise Unsafe(f"`{op.name}` needs the finished sum", op)
        elif op.name in _KEEPING and tainted[0] in plain and op.outputs[0].shape[-1:] == tainted[0].shape[-1:]:
            plain[op.outputs[0]] = plain[tainted[0]]
        for value in op.outputs:
            if value in split or not value.floating:
                raise Unsafe("a partial sum is split or rounded", op)
            if op.mutates:
                plain = {kept: bias_name for kept, bias_name in plain.items() if kept.root is not value.root}
            partial.add(value.root)

    calls = graph.calls[path]
    outputs = {key for call in calls for key, values in call.outputs.items() if any(v.root in partial for v in values)}
    results = [value for call in calls for key in outputs for value in call.outputs.get(key, ())]
    if not outputs or any(value.root not in partial and value not in zero for value in results):
        raise Unsafe("a partial sum is not returned on every call")
    if any(value.root in partial for value in (*graph.leaks(path)[1], *graph.arguments(path))):
        raise Unsafe("a partial sum leaves the module other than as a result")
    for name, uses in biases.items():
        if not _only_feeds(graph.tensors[name], set(uses)):
            raise Unsafe(f"the bias {name} has other uses")
    first = all(next(iter(call.outputs)) in outputs for call in calls) and len(outputs) == 1
    deferred = tuple(name for name in biases if first and all(plain.get(value) == name for value in results))
    return Exit(frozenset(outputs), deferred, tuple(name for name in biases if name not in deferred))


def _is_linear(op: Op, tainted: list[Value]) -> bool:
    if len(tainted) > 1:
        return False
    if op.name == "masked_fill":
        return op.arguments["value"] == 0
    if op.name == "div":
        return tainted[0] is op.arguments["self"] and op.arguments.get("rounding_mode") is None
    return op.name in _LINEAR or op.name == "mul" or (op.name in ("bmm", "mm", "matmul") and not op.weight)


def _is_lookup(value: Value) -> bool:
    """Whether it is a parameter, or entries picked from one."""
    while value.producer and value.producer.name in _LINEAR | {"embedding"}:
        value = value.producer.inputs[0]
    return value.name is not None


def _only_feeds(value: Value, uses: set[Op]) -> bool:
    return all(
        op in uses or (op.name in _LINEAR and all(_only_feeds(out, uses) for out in op.outputs if out is not value))
        for op in value.consumers
    )
