"""What sequence and context parallelism both ask of a layer, and of the layers that follow one another."""

import math
from collections.abc import Collection, Iterable, Mapping

import attrs

from codegen.frontend.tracing.graph import Call, Graph, Op, Unsafe
from codegen.plan import paths
from codegen.plan.placement import Placement, R
from codegen.plan.records import Axis, Entry, Layout

TOKENS = 1  # the dimension


def length_of(call: Call) -> int:
    return call.input_values[0].shape[TOKENS]


def long_calls(calls: Collection[Call]) -> list[Call]:
    """Those with several tokens: a dimension of one is never split. Raises Unsafe for a module that is no layer."""
    for ends in (call.ends for call in calls):
        if len(ends) < 2 or len(ends[0].shape) < 3 or ends[0].shape != ends[1].shape:
            raise Unsafe("it does not map a batch of sequences to another")
    return [call for call in calls if length_of(call) > 1]


def outermost(found: Iterable[str]) -> list[str]:
    members = set(found)
    return sorted((path for path in members if members.isdisjoint(paths.ancestors(path))), key=paths.natural_key)


def link(graph: Graph, layers: Collection[str], axis: Axis, sharded: Placement, entries: dict[str, Entry]) -> None:
    """Tokens stay sharded from one layer to the next. The first of a run slices them, and the last gathers them."""
    links = _chain(graph, layers)
    for path in layers:
        entry, stream = entries[path], next(iter(graph.calls[path][0].inputs))
        in_src = placed(entry.in_src, axis, {stream: sharded if path in links.values() else R})
        out_dst = placed(entry.out_dst, axis, {} if path in links else {entry.out_names[0]: R})
        entries[path] = attrs.evolve(entry, in_src=in_src, out_dst=out_dst)


def placed(layouts: Mapping[str, Layout], axis: Axis, placements: Mapping[str, Placement]) -> dict[str, Layout]:
    return {**layouts, **{name: {**layouts.get(name, {}), axis: placement} for name, placement in placements.items()}}


def _chain(graph: Graph, layers: Collection[str]) -> dict[str, str]:
    """For each layer whose result always goes to the same next layer and nowhere else, that layer."""
    if any(map(_tosses_a_coin, graph.ops)):
        return {}  # any layer may be skipped
    takers = {call.input_values[0]: call for path in layers for call in graph.calls[path]}
    links = {}
    for path in layers:
        results = [(call, call.output_values[0]) for call in graph.calls[path]]
        following = {takers[value].path if value in takers else None for _, value in results}
        after = following.pop()
        if after and not following and len(graph.calls[after]) == len(results) and not _skips(graph, path, after):
            private = all(call.holds(op) or takers[v].holds(op) for call, v in results for op in v.consumers)
            links.update({path: after} if private and not any(value.stashed for _, value in results) else {})
    return links


def _skips(graph: Graph, path: str, after: str) -> bool:
    """Whether a member of the list between these two did not run. Other inputs, such as an image, may switch it on."""
    (holder, _, first), (other, _, last) = path.rpartition("."), after.rpartition(".")
    between = range(int(first) + 1, int(last)) if holder == other and first.isdecimal() and last.isdecimal() else ()
    return any(not graph.calls.get(paths.join(holder, str(at))) for at in between)


def _tosses_a_coin(op: Op) -> bool:
    """Whether it compares one random number with a rate other than zero."""
    drawn = any(v.producer and v.producer.name in ("rand", "uniform") and math.prod(v.shape) == 1 for v in op.inputs)
    return drawn and op.name in ("lt", "le", "gt", "ge") and op.arguments["other"] != 0
