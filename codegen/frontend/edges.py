"""The dataflow between boundaries, as the plan records it for the soundness check."""

from collections.abc import Iterator, Mapping

import attrs

from codegen.frontend.tracing.graph import Call, Graph, Value
from codegen.plan import paths
from codegen.plan.files import dumps
from codegen.plan.records import Edge, Entry, Pattern


@attrs.frozen
class _Origin:
    time: int
    path: str
    output: str | None
    value: Value | None = None


def find_edges(graph: Graph, entries: Mapping[str, Entry]) -> tuple[Edge, ...]:
    """Each input with the latest output that it depends on, and each other output with the code that takes it."""
    root = graph.calls[""][0]
    latest: dict[Value, _Origin] = {}
    unused: dict[tuple[str, str | None], str] = {}
    edges: list[Edge] = []
    done = root.start
    for time, (position, call, leaving, around) in enumerate(_events(root, entries, "")):
        for op in graph.ops[done:position]:
            if origins := [latest[value.root] for value in op.inputs if value.root in latest]:
                newest = max(origins, key=lambda origin: origin.time)
                latest.update((value.root, newest) for value in op.outputs)
        done, entry = position, entries[call.path]
        if leaving:
            for name, values in zip(entry.output_names, call.outputs.values(), strict=False):
                latest.update((value.root, _Origin(time, call.path, name, value)) for value in values)
            unused.update(((call.path, name), around) for name in entry.output_names)
            continue
        for name in (name for name in entry.input_names if name in call.inputs):
            value = call.inputs[name][0]
            origin = latest.get(value.root, _Origin(-1, around, None))
            unused.pop((origin.path, origin.output), None)
            sent = entries[origin.path].out_dst[origin.output] if origin.output else {}
            made = (value.producer.index if value.producer else -1) + 1
            direct = origin.value is value and all(call.holds(op) or op.index < made for op in value.consumers)
            ends = (None, None) if direct and sent == entry.in_src[name] else (sent, entry.in_src[name])
            edges.append(Edge(Pattern(origin.path), Pattern(call.path), origin.output, name, *ends))
    for (path, output), around in unused.items():
        edges.append(Edge(Pattern(path), Pattern(around), output, None, entries[path].out_dst[output or ""], {}))
    return _compressed(edges)


def _events(call: Call, entries: Mapping[str, Entry], around: str) -> Iterator[tuple[int, Call, bool, str]]:
    boundary = call.path in entries and entries[call.path].boundary
    if boundary:
        yield call.start, call, False, around
    for child in call.children:
        yield from _events(child, entries, call.path if boundary else around)
    if boundary:
        yield call.stop, call, True, around


def _compressed(edges: list[Edge]) -> tuple[Edge, ...]:
    groups: dict[str, dict[tuple[str, str], Edge]] = {}
    for edge in edges:
        kind = attrs.evolve(
            edge, producer=Pattern(paths.family(edge.producer)), consumer=Pattern(paths.family(edge.consumer))
        )
        groups.setdefault(dumps(kind), {})[edge.producer, edge.consumer] = edge
    result: list[Edge] = []
    for group in groups.values():
        pairs = sorted(group, key=lambda pair: (paths.natural_key(pair[0]), paths.natural_key(pair[1])))
        sides = [[pair[side] for pair in pairs] for side in (0, 1)]
        patterns = [paths.compress(side) for side in sides]
        if all(
            paths.expand(found[0]) == side or len(set(side)) == 1 for found, side in zip(patterns, sides, strict=True)
        ):
            result.append(
                attrs.evolve(group[pairs[0]], producer=Pattern(patterns[0][0]), consumer=Pattern(patterns[1][0]))
            )
        else:
            result += [group[pair] for pair in pairs]
    return tuple(result)
