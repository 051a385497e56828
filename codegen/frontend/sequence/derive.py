"""Sequence parallelism: a layer's own code runs on a shard of the tokens, and its blocks on all of them."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import attrs

from codegen.frontend.tensor.blocks import signature
from codegen.frontend.tensor.entries import by_port, output_name
from codegen.frontend.tensor.propagate import Linked, Split, consecutive
from codegen.frontend.tensor.replay import prove_along_sequence
from codegen.frontend.tensor.rules import links_of
from codegen.frontend.tracing.graph import CUSTOM, Call, Graph, Op, Unsafe, Value
from codegen.frontend.tracing.recording import Recording
from codegen.plan import paths
from codegen.plan.placement import R, Shard
from codegen.plan.records import TP, Entry, Layout

_DIM = 1
_SHARDED: Layout = {TP: Shard(_DIM)}
_WHOLE: Layout = {TP: R}


def shard_sequence(recording: Recording, entries: dict[str, Entry]) -> dict[str, str]:
    """Changes `entries`. Returns, for each layer that keeps the whole sequence, the reason."""
    graph, reasons = recording.graph, {}
    layers: dict[str, dict[str, Entry]] = {}
    known: dict[object, dict[str, Entry] | Unsafe] = {}
    for path in _layers(graph, entries):
        inner = {paths.relative(at, path): entry for at, entry in entries.items() if paths.is_under(at, path)}
        key = type(recording.model.get_submodule(path)), signature(graph, path), repr(inner)
        if key not in known:
            # The modules around a block may need every token too, for the length that they read.
            for cuts in (inner, {at.partition(".")[0] for at in inner}):
                try:
                    known[key] = _Layer(recording, path, inner, cuts).entries()
                    break
                except Unsafe as unsafe:
                    known.setdefault(key, unsafe)
        if isinstance(found := known[key], Unsafe):
            reasons[path] = f"it keeps the whole sequence: {found}"
        else:
            layers[path] = found

    links = chain(recording, layers)
    for path, changed in layers.items():
        layer, stream = changed[""], next(iter(graph.calls[path][0].inputs))
        if path not in links.values():
            layer = attrs.evolve(layer, in_src={**layer.in_src, stream: _WHOLE})
        if path not in links:
            layer = attrs.evolve(layer, out_dst={**layer.out_dst, layer.out_names[0]: _WHOLE})
        entries.update({paths.join(path, at): entry for at, entry in (changed | {"": layer}).items()})
    return reasons if layers or reasons else {"": "it keeps the whole sequence: it has no list of layers with blocks"}


def _layers(graph: Graph, entries: Collection[str]) -> list[str]:
    """Members of a list that hold blocks, and are no block themselves."""
    found = set()
    for path in entries:
        outer = [at for at in paths.ancestors(path) if at.rpartition(".")[2].isdecimal() and graph.calls.get(at)]
        found.update(outer[-1:])
    return sorted(found, key=paths.natural_key)


def chain(recording: Recording, layers: Collection[str]) -> dict[str, str]:
    """For each layer whose result always goes to the same next layer and nowhere else, that layer."""
    graph = recording.graph
    if any(map(_tosses_a_coin, graph.ops)):
        return {}  # any layer may be skipped
    takers = {call.input_values[0]: call for path in layers for call in graph.calls[path]}
    links = {}
    for path in layers:
        results = [(call, call.output_values[0]) for call in graph.calls[path]]
        following = {takers[value].path if value in takers else None for _, value in results}
        after = following.pop()
        if after and not following and len(graph.calls[after]) == len(results):
            private = all(call.holds(op) or takers[v].holds(op) for call, v in results for op in v.consumers)
            links.update({path: after} if private and not any(value.stashed for _, value in results) else {})
    return links


def _tosses_a_coin(op: Op) -> bool:
    """Whether it compares one random number with a rate other than zero."""
    drawn = any(v.producer and v.producer.name in ("rand", "uniform") and math.prod(v.shape) == 1 for v in op.inputs)
    return drawn and op.name in ("lt", "le", "gt", "ge") and op.arguments["other"] != 0


class _Layer:
    """`cuts` are the inner modules that need every token: they gather on entry, and scatter on exit."""

    def __init__(self, recording: Recording, path: str, inner: Mapping[str, Entry], cuts: Collection[str]) -> None:
        self._recording, self._graph, self._path, self._inner = recording, recording.graph, path, inner
        self._calls = self._graph.calls[path]
        for call in self._calls:
            ends = [*call.input_values[:1], *call.output_values[:1]]
            if len(ends) < 2 or len(ends[0].shape) < 3 or ends[0].shape != ends[1].shape:
                raise Unsafe("it does not map a batch of sequences to another")
        # One token shows nothing, since a dimension of one is never split.
        self._long = [call for call in self._calls if call.input_values[0].shape[_DIM] > 1]
        own = inner.get("")
        if not self._long or (own and (own.rank_local or own.in_src != own.in_dst or own.out_src != own.out_dst)):
            raise Unsafe("it is a block itself" if own else "its example inputs have one token")
        self._cuts = _outermost(paths.join(path, at) for at in cuts if at)

    def entries(self) -> dict[str, Entry]:
        while op := next(self._faults(split := self._split(self._long, empty_rank=False)), None):
            if op.call.path == self._path:
                raise Unsafe(f"`{op.name}` in its own code needs all of it")
            self._cuts = _outermost([*self._cuts, op.call.path])
        self._require_plain(split)
        for call in self._long[:1]:
            prove_along_sequence(self._recording, call, self._split([call], empty_rank=True), self._cuts)
        changed = {paths.relative(path, self._path): self._entry(path, split) for path in (self._path, *self._cuts)}
        return {at: entry for at, entry in changed.items() if entry}

    def _split(self, calls: list[Call], empty_rank: bool) -> Split:
        cut = [inner for call in calls for inner in call.walk() if inner.path in self._cuts]
        ops = (op for call in calls for op in self._graph.ops[call.start : call.stop])
        linked: Linked = [(op, links_of(op)) for op in ops if not any(inner.holds(op) for inner in cut)]
        seeds = {}
        for call in calls:
            length = call.input_values[0].shape[_DIM]
            mask = consecutive([length - length // 2, length // 2, *[0] * empty_rank])
            seeds[call.input_values[0], _DIM] = seeds[call.output_values[0], _DIM] = mask
        return Split(linked, seeds)

    def _faults(self, split: Split) -> Iterator[Op]:
        """Only operators that treat every token alike, wherever it stands, may see a shard."""
        for op, links in split.linked:
            alike = {dim for group in links.same for dim in group}
            dims = [(value, dim) for value in (*op.inputs, *op.outputs) for dim in split.masks(value)]
            hooked = any(value.returned and not self._is_stream(value) for value in op.outputs)
            if hooked or op.name == CUSTOM or not alike.issuperset(dims) or any(value.name for value, _ in dims):
                yield op

    def _is_stream(self, value: Value) -> bool:
        return any(value is call.output_values[0] for call in self._calls)

    def _require_plain(self, split: Split) -> None:
        if any(
            split.splits(value) for call in self._long for value in (*call.input_values[1:], *call.output_values[1:])
        ):
            raise Unsafe("another of its arguments or results runs along the sequence")
        entering, leaving = self._graph.leaks(self._path)
        for value in (value for value in (*entering, *leaving) if value.root.differentiable or split.splits(value)):
            # What a hook takes from a block gets its whole gradient there, as without sequence parallelism.
            cut = next((path for path in self._cuts if self._graph.inside(value.producer, path)), None)
            own = self._inner.get(paths.relative(cut, self._path)) if cut else None
            handed = cut and any(value in call.output_values for call in self._graph.calls[cut])
            local = own and (own.rank_local or own.out_src[own.out_names[0]] != _WHOLE)
            if not cut or (self._graph.reporter(value) is None and (handed or local)):
                raise Unsafe("it shares a tensor with code outside it, other than by argument or result")
        for path in self._cuts:
            inner_entering, inner_leaving = self._graph.leaks(path)
            inward = [
                value
                for value in inner_leaving
                if any(
                    self._graph.inside(op, self._path) and not self._graph.inside(op, path) for op in value.consumers
                )
            ]
            if any(value.root.differentiable or split.splits(value) for value in (*inner_entering, *inward)):
                raise Unsafe(f"{paths.relative(path, self._path)} shares a tensor other than by argument or result")
        arguments = {v.root for call in self._calls for v in call.input_values if v.root.differentiable}
        if any(op.mutates and op.inputs[0].root in arguments for op in self._graph.ops_in(self._path)):
            raise Unsafe("it changes an argument in place")

    def _entry(self, path: str, split: Split) -> Entry | None:
        is_layer = path == self._path
        calls = [inner for call in self._calls for inner in call.walk() if inner.path == path]
        long = [inner for call in self._long for inner in call.walk() if inner.path == path]
        outputs = by_port([call.outputs for call in calls])
        returns: Any = "tensor" if all(call.returns_tensor for call in calls) else "fields"
        entry = self._inner.get(paths.relative(path, self._path)) or Entry(
            out_src={output_name(key): _WHOLE for key in outputs}, is_boundary=True, returns=returns
        )
        in_src, in_dst, out_src = dict(entry.in_src), dict(entry.in_dst), dict(entry.out_src)
        out_dst, reported = {name: entry.out_dst.get(name, _WHOLE) for name in out_src}, list(entry.out_reported)

        def along(values: list[Value]) -> bool:
            found = {tuple(split.masks(value)) for value in values}
            if found - {()} and found != {(_DIM,)}:
                raise Unsafe("the sequence is not the second dimension of what its blocks take and give")
            return found == {(_DIM,)}

        long_inputs, long_outputs = by_port([c.inputs for c in long]), by_port([c.outputs for c in long])
        for name, values in by_port([call.inputs for call in calls]).items():
            sharded = along(long_inputs.get(name, []))
            if sharded or any(value.root.differentiable for value in values):
                in_src[str(name)] = _SHARDED if sharded else in_src.get(str(name), _WHOLE)
                in_dst[str(name)] = _SHARDED if sharded and is_layer else in_dst.get(str(name), _WHOLE)
        for name, (key, values) in zip(entry.out_names, outputs.items(), strict=True):
            if along(long_outputs.get(key, [])):
                out_dst[name] = _SHARDED
                out_src[name] = _SHARDED if is_layer else out_src[name]
            elif values and name not in reported and out_src[name] == _WHOLE:
                reported += [name] * all(self._is_reported(value) for value in values)
        whole_inside = not is_layer and out_src[entry.out_names[0]] == _WHOLE and not entry.rank_local
        return attrs.evolve(
            entry,
            in_src=in_src,
            in_dst=in_dst,
            out_src=out_src,
            out_dst=out_dst,
            out_reported=tuple(reported),
            rank_local=False if whole_inside else entry.rank_local,
        )

    def _is_reported(self, value: Value) -> bool:
        reporter = self._graph.reporter(value)
        return reporter is not None and any(paths.is_under(reporter, path) for path in self._cuts)


def _outermost(found: Any) -> list[str]:
    members = set(found)
    return sorted(path for path in members if not members.intersection(paths.ancestors(path)))
