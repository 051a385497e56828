"""Shards the token tables and the heads that score them by vocabulary, tied ones together."""

import contextlib

import attrs
from torch import nn

from codegen.frontend.outcome import OVERRIDDEN, Outcome
from codegen.frontend.tensor.blocks import shard_columns
from codegen.frontend.tensor.entries import spans_of
from codegen.frontend.tensor.partial import find_exit
from codegen.frontend.tracing.graph import Graph, Op, Unsafe, Value
from codegen.frontend.tracing.propagate import Mask, chunked
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.tracer import by_name
from codegen.plan.errors import PlanError
from codegen.plan.placement import P, R, Shard, simplest_placement
from codegen.plan.records import TP, Entry
from codegen.runtime.install.model_checks import is_plain_table

# A table of token types is not worth a reduction.
_FEWEST_ROWS = 16


def shard_vocabularies(recording: Recording, ranks: int, total: Outcome) -> None:
    graph = recording.graph
    lookups = [op for op in graph.ops if op.name == "embedding" and op.inputs[0].name and op.inputs[1].given]
    tables = list(dict.fromkeys(op.inputs[0] for op in lookups))
    largest = max((table.shape[0] for table in tables), default=0)
    sizes = {table.shape[0] for table in tables if table.shape[0] >= min(largest, _FEWEST_ROWS)}
    shardable = {table: table.shape[0] for table in tables}
    if head := _head(graph):
        shardable.setdefault(graph.tensors[head[1]], head[0].outputs[0].shape[-1])
    for weight, rows in shardable.items():
        assert weight.name is not None
        if weight.name in total.units or rows not in sizes:
            continue
        try:
            total.absorb(_shard(recording, weight, rows, ranks, total), "")
        except Unsafe as unsafe:
            total.reasons[weight.name] = str(unsafe)


def keep_logits_sharded(recording: Recording, total: Outcome) -> None:
    """Take the gather away from the head."""
    head = _head(recording.graph)
    entry = total.entries.get(head[0].call.path) if head else None
    if head is None or entry is None or entry.out_src != {"output": {TP: Shard(-1)}}:
        reason = total.reasons.get(head[1]) if head else None
        raise PlanError(f"loss_parallel needs a head sharded by vocabulary, and {reason or 'this model has none'}")
    total.entries[head[0].call.path] = attrs.evolve(entry, out_dst=entry.out_src, holds_logits=True)


def _head(graph: Graph) -> tuple[Op, str] | None:
    """The last matmul and its weight's name: a head's scores reach the model's result without passing another."""
    ops = reversed(graph.ops_of(graph.calls[""][0]))
    return next(((op, op.weight.weight) for op in ops if op.weight and op.weight.weight), None)


def _shard(recording: Recording, weight: Value, rows: int, ranks: int, taken: Outcome) -> Outcome:
    if weight.name in taken.kept:
        raise Unsafe(OVERRIDDEN)
    if weight.name in taken.barred:
        raise Unsafe(taken.barred[weight.name])
    outcome = Outcome()
    owners = {name.rpartition(".")[0]: name for name in recording.names_of()[weight]}
    if any(op.call.path not in owners for op in weight.consumers if op.name != "detach"):
        raise Unsafe("it is used outside the module that holds it")
    if weight.measured_by - owners.keys():
        raise Unsafe("its shape is read outside the module that holds it")
    for path, name in owners.items():
        module = recording.model.get_submodule(path)
        if isinstance(module, nn.Embedding):
            outcome.entries[path] = _table_entry(recording, path, module, chunked(rows, ranks))
            outcome.units[name] = (1, 1)
        elif recording.graph.calls.get(path):
            with contextlib.ExitStack() as stack:
                for own_name, _ in module.named_parameters(prefix=path):
                    value = recording.tensors[own_name]
                    if value is weight or all(recording.graph.inside(op, path) for op in value.consumers):
                        stack.enter_context(recording.graph.as_owned(value, own_name, path))
                outcome.absorb(shard_columns(recording, path, ranks, taken), path)
    return outcome


def _table_entry(recording: Recording, path: str, module: nn.Embedding, mask: Mask) -> Entry:
    graph = recording.graph
    if not is_plain_table(module):
        raise Unsafe("max_norm and scale_grad_by_freq need the full table")
    if calls := graph.calls.get(path):
        sources: dict[Op, Value | None] = {op: None for op in graph.ops_in(path) if op.name == "embedding"}
        simple = len(sources) == len(calls) and all(
            call.returns_tensor
            and call.input_values == [op.inputs[1]]
            and call.output_values[0].shape == op.outputs[0].shape
            and all(user is op for user in op.inputs[1].consumers if call.holds(user))
            for call, op in zip(calls, sources, strict=True)
        )
        scaled = all(op.name in ("embedding", "mul", "div", "_to_copy", "clone") for op in graph.ops_in(path))
        if not (simple and scaled) or find_exit(graph, path, sources, ()).split:
            raise Unsafe("its forward does more than look rows up and scale them")
    (argument,) = by_name(module, [None], {})
    return Entry(
        params={"weight": {TP: simplest_placement(0, spans_of(mask))}},
        in_src={argument: {TP: R}},
        in_dst={argument: {TP: R}},
        out_src={"output": {TP: P}},
        out_dst={"output": {TP: R}},
        is_boundary=True,
        returns="tensor",
    )
