"""What sequence and context parallelism both ask of a layer, and of the layers that follow one another."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import attrs

from codegen.frontend.tracing.graph import Call, Graph, Op, Unsafe, Value
from codegen.plan import paths
from codegen.plan.placement import Placement, R, part_of
from codegen.plan.records import Axis, Entry, Layout, placement_on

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


def link(graph: Graph, layers: Collection[str], axis: Axis, entries: dict[str, Entry]) -> None:
    """Tokens stay sharded from one layer to the next. The first of a run slices them, and the last gathers them."""
    streams = {path: _streams(graph.calls[path][0], entries[path], axis) for path in layers}
    links = _chain(graph, streams)
    for path, (taken, given) in streams.items():
        entry = entries[path]
        in_src = {name: shard if path in links.values() else R for shard, name in taken.items()}
        out_dst = {} if path in links else {entry.out_names[at]: R for at in given}
        entries[path] = attrs.evolve(
            entry, in_src=placed(entry.in_src, axis, in_src), out_dst=placed(entry.out_dst, axis, out_dst)
        )


class _Streams(NamedTuple):
    """What runs from layer to layer: the argument for each placement, and the placement of each result by position."""

    taken: dict[Placement, str]
    given: dict[int, Placement]


def _streams(call: Call, entry: Entry, axis: Axis) -> _Streams:
    """The first argument and result, or those that are parts of a joined sequence."""
    taken = [(placement_on(entry.in_dst.get(name), axis), name) for name in call.inputs]
    given = [(at, placement_on(entry.out_src.get(name), axis)) for at, name in enumerate(entry.out_names)]
    return _Streams(
        {shard: name for shard, name in reversed(taken) if part_of(shard) is not None} or dict(taken[:1]),
        {at: shard for at, shard in given if part_of(shard) is not None} or dict(given[:1]),
    )


def placed(layouts: Mapping[str, Layout], axis: Axis, placements: Mapping[str, Placement]) -> dict[str, Layout]:
    return {**layouts, **{name: {**layouts.get(name, {}), axis: placement} for name, placement in placements.items()}}


def _chain(graph: Graph, layers: Mapping[str, _Streams]) -> dict[str, str]:
    """For each layer whose results always go to the same next layer and nowhere else, that layer."""
    if any(map(_tosses_a_coin, graph.ops)):
        return {}  # any layer may be skipped
    takers = {
        frozenset((shard, value) for shard, name in taken.items() for value in call.inputs.get(name, [])[:1]): call
        for path, (taken, _) in layers.items()
        for call in graph.calls[path]
    }
    links = {}
    for path, (_, given) in layers.items():
        results = {call: _results(call, given) for call in graph.calls[path]}
        following = {takers[values].path if values in takers else None for values in results.values()}
        after = following.pop()
        if after and not following and len(graph.calls[after]) == len(results) and not _skips(graph, path, after):
            ends = [(call, takers[values], value) for call, values in results.items() for _, value in values]
            private = all(call.holds(op) or taker.holds(op) for call, taker, value in ends for op in value.consumers)
            is_kept = any(value.stashed or value in call.input_values for call, _, value in ends)
            links.update({path: after} if private and not is_kept else {})
    return links


def _results(call: Call, given: Mapping[int, Placement]) -> frozenset[tuple[Placement, Value]]:
    outputs = enumerate(call.outputs.values())
    return frozenset((given[at], value) for at, values in outputs if at in given for value in values[:1])


def _skips(graph: Graph, path: str, after: str) -> bool:
    """Whether a member of the list between these two did not run. Other inputs, such as an image, may switch it on."""
    (holder, _, first), (other, _, last) = path.rpartition("."), after.rpartition(".")
    between = range(int(first) + 1, int(last)) if holder == other and first.isdecimal() and last.isdecimal() else ()
    return any(not graph.calls.get(paths.join(holder, str(at))) for at in between)


def _tosses_a_coin(op: Op) -> bool:
    """Whether it compares one random number with a rate other than zero."""
    drawn = any(v.producer and v.producer.name in ("rand", "uniform") and math.prod(v.shape) == 1 for v in op.inputs)
    return drawn and op.name in ("lt", "le", "gt", "ge") and op.arguments["other"] != 0
