"""Sequence parallelism: a layer's own code runs on a shard of the tokens, and its blocks on all of them."""

from collections.abc import Collection, Iterator, Mapping

import attrs

from codegen.frontend.layers import TOKENS, length_of, link, long_calls, outermost
from codegen.frontend.outcome import Outcome, output_name, returns
from codegen.frontend.tensor.proof import prove_along_sequence
from codegen.frontend.tracing.graph import CUSTOM, Call, Graph, Op, Unsafe, Value, by_port, calls_of, once
from codegen.frontend.tracing.propagate import Linked, Mask, Split, consecutive
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.rules import Dim, links_of
from codegen.plan import paths
from codegen.plan.placement import R, Shard
from codegen.plan.records import TP, Entry, Layout, placement_on

_SHARDED: Layout = {TP: Shard(TOKENS)}
_FULL: Layout = {TP: R}


def shard_sequence(recording: Recording, outcome: Outcome, barred: Mapping[str, str]) -> None:
    """`barred` holds layers that must keep the full sequence, with the reasons."""
    graph, layers = recording.graph, []
    known: dict[object, dict[str, Entry] | Unsafe] = {}
    if not (candidates := _layers(graph, outcome.entries)):
        outcome.replicated[""] = "it keeps the full sequence: it has no list of layers with blocks"
    for path in candidates:
        inner = outcome.entries_under(path)
        key = type(recording.model.get_submodule(path)), graph.signature(path), repr(inner)
        try:
            if path in barred:
                raise Unsafe(barred[path])
            if not outcome.entries.keys().isdisjoint(paths.ancestors(path)):
                raise Unsafe("it lies inside a block")
            outcome.absorb(Outcome(once(known, key, _decide, recording, path, inner)), path)
            layers.append(path)
        except Unsafe as unsafe:
            outcome.replicated[path] = f"it keeps the full sequence: {unsafe}"
    link(graph, layers, TP, outcome.entries)


def _layers(graph: Graph, entries: Collection[str]) -> list[str]:
    """Members of a list that hold blocks, and are no block themselves."""
    around = {at for path in entries for at in paths.ancestors(path)}
    return outermost(at for at in around if at.rpartition(".")[2].isdecimal() and graph.calls.get(at))


def _decide(recording: Recording, path: str, inner: Mapping[str, Entry]) -> dict[str, Entry]:
    try:
        return _Layer(recording, path, inner, inner).entries()
    except Unsafe as first:
        try:  # the modules around a block may need every token too, for the length that they read
            return _Layer(recording, path, inner, {at.partition(".")[0] for at in inner}).entries()
        except Unsafe:
            raise first from None


class _Layer:
    """`gathered` are the inner modules that need every token: they gather on entry, and scatter on exit."""

    def __init__(self, recording: Recording, path: str, inner: Mapping[str, Entry], gathered: Collection[str]) -> None:
        self._recording, self._graph, self._path, self._inner = recording, recording.graph, path, inner
        self._calls = self._graph.calls[path]
        self._long = long_calls(self._calls)
        own = inner.get("")
        if not self._long or (own and (own.rank_local or own.in_src != own.in_dst or own.out_src != own.out_dst)):
            raise Unsafe("it is a block itself" if own else "its example inputs have one token")
        self._gathered = outermost(paths.join(path, at) for at in gathered if at)

    def entries(self) -> dict[str, Entry]:
        while op := next(self._faults(split := self._split(self._long, empty_rank=False)), None):
            more = outermost([*self._gathered, op.call.path])
            if op.call.path == self._path or more == self._gathered or not paths.is_under(op.call.path, self._path):
                raise Unsafe(f"`{op.name}` in its own code needs all of it")
            self._gathered = more
        self._require_plain(split)
        for call in self._long[:1]:
            prove_along_sequence(self._recording, call, self._split([call], empty_rank=True), self._gathered)
        return {paths.relative(path, self._path): self._entry(path, split) for path in (self._path, *self._gathered)}

    def _split(self, calls: list[Call], empty_rank: bool) -> Split:
        skipped = [inner for path in self._gathered for inner in calls_of(path, calls)]
        ops = self._graph.ops_of(*calls)
        linked: Linked = [(op, links_of(op)) for op in ops if not any(inner.holds(op) for inner in skipped)]
        seeds: dict[Dim, Mask] = {}
        for call in calls:
            length = length_of(call)
            mask = consecutive([length - length // 2, length // 2, *[0] * empty_rank])
            seeds |= {(value, TOKENS): mask for value in call.ends}
        return Split(linked, seeds)

    def _faults(self, split: Split) -> Iterator[Op]:
        """Only operators that treat every token alike, wherever it stands, may see a shard."""
        streams = {call.output_values[0] for call in self._calls}
        for op, links in split.linked:
            alike = {dim for group in links.same for dim in group}
            dims = [(value, dim) for value in (*op.inputs, *op.outputs) for dim in split.masks(value)]
            hooked = any(value.returned and value not in streams for value in op.outputs)
            writes = op.mutates and op.inputs[0].root.name
            if (
                hooked
                or writes
                or op.name == CUSTOM
                or not alike.issuperset(dims)
                or any(value.name for value, _ in dims)
            ):
                yield op

    def _require_plain(self, split: Split) -> None:
        others = (value for call in self._long for value in (*call.input_values[1:], *call.output_values[1:]))
        if any(map(split.splits, others)):
            raise Unsafe("another of its arguments or results runs along the sequence")
        self._require_own_code_replicated(split)
        entering, leaving = self._graph.leaks(self._path)
        for value in (value for value in (*entering, *leaving) if value.root.differentiable or split.splits(value)):
            # What a hook takes from a block gets its full gradient there, as without sequence parallelism.
            block = next((path for path in self._gathered if self._graph.inside(value.producer, path)), None)
            own = self._inner.get(paths.relative(block, self._path)) if block else None
            handed = block and value in self._graph.results(block)
            local = own and (own.rank_local or own.out_src[own.out_names[0]] != _FULL)
            if not block or (self._graph.reporter(value) is None and (handed or local)):
                raise Unsafe("it shares a tensor with code outside it, other than by argument or result")
        for path in self._gathered:
            inner_entering, inner_leaving = self._graph.leaks(path)
            own_code = set(self._graph.ops_in(self._path)).difference(self._graph.ops_in(path))
            inward = [value for value in inner_leaving if own_code.intersection(value.consumers)]
            if any(value.root.differentiable or split.splits(value) for value in (*inner_entering, *inward)):
                raise Unsafe(f"{paths.relative(path, self._path)} shares a tensor other than by argument or result")
        if self._graph.changes_argument(self._path):
            raise Unsafe("it changes an argument in place")

    def _require_own_code_replicated(self, split: Split) -> None:
        """What runs on a shard of the tokens has no shard of the features, keeps no state, and has all been traced."""
        sharded = {paths.join(self._path, at, name) for at, entry in self._inner.items() for name in entry.params}
        if any(value.name in sharded for op, _ in split.linked for value in op.inputs):
            raise Unsafe("its own code uses a sharded weight")
        for call in (inner for outer in self._calls for inner in outer.walk() if not self._is_gathered(inner.path)):
            for name in (name for name, (_, now) in call.wrote.items() if isinstance(now, Value)):
                raise Unsafe(f"it changes its {name} as it runs")
        for name, parameter in self._recording.model.get_submodule(self._path).named_parameters(self._path):
            if parameter.dim() > 1 and not self._recording.tensors[name].consumers and not self._is_gathered(name):
                raise Unsafe(f"{paths.relative(name, self._path)} did not run on the example inputs")

    def _is_gathered(self, path: str) -> bool:
        return any(paths.is_under(path, at) for at in self._gathered)

    def _entry(self, path: str, split: Split) -> Entry:
        is_layer = path == self._path
        calls, long = calls_of(path, self._calls), calls_of(path, self._long)
        outputs = by_port(call.outputs for call in calls)
        entry = self._inner.get(paths.relative(path, self._path)) or Entry(
            out_src={output_name(key): _FULL for key in outputs}, is_boundary=True, returns=returns(calls)
        )
        in_src, in_dst, out_src = dict(entry.in_src), dict(entry.in_dst), dict(entry.out_src)
        out_dst, reported = {name: entry.out_dst.get(name, _FULL) for name in out_src}, list(entry.out_reported)

        def along(values: list[Value], outside: Layout) -> bool:
            found = {tuple(split.masks(value)) for value in values}
            if found - {()} and found != {(TOKENS,)}:
                raise Unsafe("the sequence is not the second dimension of what its blocks take and give")
            if found - {()} and placement_on(outside, TP) != R:
                raise Unsafe("its own code works on a shard of the features")
            return found == {(TOKENS,)}

        long_inputs, long_outputs = by_port(c.inputs for c in long), by_port(c.outputs for c in long)
        for name, values in by_port(call.inputs for call in calls).items():
            sharded = along(long_inputs.get(name, []), in_src.get(name, _FULL))
            if sharded or any(value.root.differentiable for value in values):
                in_src[name] = _SHARDED if sharded else in_src.get(name, _FULL)
                in_dst[name] = _SHARDED if sharded and is_layer else in_dst.get(name, _FULL)
        for name, (key, values) in zip(entry.out_names, outputs.items(), strict=True):
            if along(long_outputs.get(key, []), out_dst[name]):
                out_dst[name] = _SHARDED
                out_src[name] = _SHARDED if is_layer else out_src[name]
            elif values and name not in reported and out_src[name] == _FULL:
                reported += [name] * all(self._graph.is_reported_in(value, self._gathered) for value in values)
        full_inside = not is_layer and out_src[entry.out_names[0]] == _FULL and not entry.rank_local
        return attrs.evolve(
            entry,
            in_src=in_src,
            in_dst=in_dst,
            out_src=out_src,
            out_dst=out_dst,
            out_reported=tuple(reported),
            rank_local=False if full_inside else entry.rank_local,
        )
