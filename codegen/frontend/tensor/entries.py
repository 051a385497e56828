"""Turns a split of one module into plan entries: where sums are reduced, and where gradients are summed."""

from collections.abc import Collection, Mapping, Sequence

import attrs
import numpy as np

from codegen.frontend.outcome import output_name, returns
from codegen.frontend.tensor.partial import Exit, find_exit
from codegen.frontend.tracing.graph import CUSTOM, Graph, Op, Unsafe, Value, by_port
from codegen.frontend.tracing.propagate import Mask, Split
from codegen.plan import paths
from codegen.plan.placement import P, Placement, R, RangeShard, Shard, Spans, simplest_placement
from codegen.plan.records import TP, Entry, Layout

MODULE = "a gathered module"  # the name of the one operator that stands for it
_ATTENTIONS = "output_attentions"


class Drafter:
    """`host` is the module whose inputs and outputs are full. The `gathered` ones inside it run on full tensors."""

    def __init__(
        self, graph: Graph, host: str, split: Split, gathered: Collection[str], reduce_early: bool = False
    ) -> None:
        self._graph, self._host, self._split, self._gathered = graph, host, split, gathered
        self._ops = [op for op, _ in split.linked if op.name != MODULE]
        self._masked = {v for op, _ in split.linked for v in (*op.inputs, *op.outputs) if split.splits(v)}
        self.tensors = {v.name: v for v in sorted(self._masked, key=lambda value: value.id) if v.name}
        # Attention weights are gathered where they are first returned, since a hook may take them from there.
        self._reporters = {v: path for v in self._masked if (path := graph.reporter(v)) and paths.is_under(path, host)}
        self._require_sealed(host, self._masked - self._reporters.keys())
        self._exits = self._find_exits(reduce_early)

    def entries(self) -> dict[str, Entry]:
        scopes = self._inner_scopes() if not self._starts_local(self._host) else None
        sites = {self._host, *self._exits, *self._gathered, *self._reporters.values(), *(scopes or ())}
        if scopes is None:
            self._require_sealed(self._host, None)
        placed: dict[str, dict[str, Layout]] = {path: {} for path in sites}
        for name, value in self.tensors.items():
            owner = next(path for path in paths.ancestors(name) if path in sites)
            ((dim, mask),) = self._one_mask(value).items()
            placed[owner][paths.relative(name, owner)] = {TP: simplest_placement(dim, spans_of(mask))}
        forced = scopes is None and not self._starts_local(self._host)
        return {path: self._entry(path, placed[path], forced and path == self._host) for path in sorted(sites)}

    def _find_exits(self, early: bool) -> dict[str, Exit]:
        by_weight: dict[str | None, dict[Op, Value | None]] = {}
        for op, links in self._split.linked:
            if op.weight and links.summed and self._split.mask(links.summed) is not None:
                by_weight.setdefault(op.weight.weight, {})[op] = links.bias
        everything = {op: bias for sources in by_weight.values() for op, bias in sources.items()}
        if len(by_weight) > 1 and not early:
            try:
                return {self._host: find_exit(self._graph, self._host, everything, self._masked)}
            except Unsafe:
                pass  # each is reduced on its own, then
        exits: dict[str, Exit] = {}
        for sources in by_weight.values():
            inner = next(iter(sources)).call.path
            around = [path for path in (inner, *paths.ancestors(inner)) if len(path) >= len(self._host)]
            fault = Unsafe("a partial sum is made outside the module that holds its weight")
            for path in around if early else reversed(around):
                if path not in exits and all(self._graph.inside(op, path) for op in sources):
                    try:
                        exits[path] = find_exit(self._graph, path, sources, self._masked)
                        break
                    except Unsafe as unsafe:
                        fault = unsafe
            else:
                raise fault
        return exits

    def _starts_local(self, path: str) -> bool:
        """Whether the first output is sharded or partial, which makes a boundary rank-local."""
        partial = self._exits[path].outputs if path in self._exits else ()
        firsts = (next(iter(call.outputs.items()), ("", [])) for call in self._graph.calls[path])
        return all(key in partial or self._masked.intersection(values) for key, values in firsts)

    def _inner_scopes(self) -> list[str] | None:
        """Inner boundaries that take in every gradient to be summed. None if the host has to do that itself."""
        scopes: dict[str, None] = {}
        pending = [child for call in self._graph.calls[self._host] for child in call.children]
        while pending:
            call = pending.pop()
            weighted = any(value.name for op in self._graph.ops_of(call) for value in op.inputs)
            if call.path not in self._gathered and weighted and self._starts_local(call.path):
                scopes[call.path] = None
            elif call.path not in self._gathered:
                pending += call.children
        try:
            for path in scopes:
                self._require_sealed(path, None)
        except Unsafe:
            return None
        if any(not any(path in scopes for path in (exit, *paths.ancestors(exit))) for exit in self._exits):
            return None

        # A rank holds only its share of these values' gradients.
        local = {value.root for value in self._masked}
        for op in self._ops:
            if any(self._graph.inside(op, path) for path in scopes):
                continue
            reads_local = any(value.root in local for value in op.inputs if value.floating)
            if reads_local or self._masked.intersection(op.outputs):
                if op.name == CUSTOM or any(v.root.differentiable and v.root not in local for v in op.inputs):
                    return None
                local.update(value.root for value in op.outputs)
        ports = [value for path in (*scopes, *self._gathered) for value in self._graph.arguments(path)]
        ports += self._graph.results(self._host)
        crossing = (v for v in ports if v.root in local and v not in self._masked and v.root.differentiable)
        return None if any(crossing) else list(scopes)

    def _require_sealed(self, path: str, among: Collection[Value] | None) -> None:
        """No split value, or with `among` None no differentiable one, may get around the module's boundary."""

        def matters(value: Value) -> bool:
            return value.root.differentiable and value not in self._reporters if among is None else value in among

        entering, leaving = self._graph.leaks(path)
        for value in filter(matters, (*entering, *leaving)):
            raise Unsafe(f"it shares {value.name or 'a tensor'} with code outside it, other than by argument or result")
        own = (op for op in self._graph.ops_in(path) if not any(self._graph.inside(op, at) for at in self._gathered))
        if among is None and any(op.name == CUSTOM and any(map(matters, op.inputs)) for op in own):
            raise Unsafe(f"{CUSTOM} in it would get only one rank's share of the gradient")
        if self._graph.changes_argument(path, matters):
            raise Unsafe("it changes an argument in place")

    def _entry(self, path: str, params: dict[str, Layout], forced: bool) -> Entry:
        calls, is_host, is_gathered = self._graph.calls[path], path == self._host, path in self._gathered
        exit = self._exits.get(path, Exit(frozenset(), (), ()))
        inputs = by_port(call.inputs for call in calls)
        outputs = by_port(call.outputs for call in calls)
        # Written-out ranges let the engine skip asking for sizes.
        exact = is_gathered or (is_host and any(self._masked.intersection(values) for values in inputs.values()))

        in_src, in_dst, out_src, out_dst = {}, {}, {}, {}
        on_request: dict[str, str] = {}
        for position, (name, values) in enumerate(inputs.items()):
            placement = self._placement(values, exact)
            if position == 0 or placement != R or any(value.root.differentiable for value in values):
                in_src[name] = {TP: R if is_host else placement}
                in_dst[name] = {TP: R if is_gathered else placement}
        reported = []
        for key, values in outputs.items():
            name = output_name(key)
            reporters = {self._reporters.get(value) for value in values}
            placement = P if key in exit.outputs else self._placement(values, exact)
            if values and None not in reporters:
                placement = placement if reporters == {path} else R
                asked = any(_ATTENTIONS in call.flags and call.outputs.get(key) for call in calls)
                if placement != R and asked and not on_request and not isinstance(key, str):
                    on_request[name := "attentions"] = _ATTENTIONS
                reported.append(name)
            elif reporters - {None, path if is_host else None}:
                raise Unsafe("one of its results is used on some calls and only reported on others")
            out_src[name] = {TP: R if is_gathered else placement}
            out_dst[name] = {TP: R if is_host or placement == P or name in reported else placement}
        return Entry(
            params=params,
            in_src=in_src,
            in_dst=in_dst,
            out_src=out_src,
            out_dst=out_dst,
            is_boundary=True,
            deferred_bias_params=tuple(paths.relative(name, path) for name in exit.deferred),
            split_bias_params=tuple(paths.relative(name, path) for name in exit.split),
            out_on_request=on_request,
            returns=returns(calls),
            rank_local=forced or None,
            out_reported=tuple(reported),
        )

    def _placement(self, values: Sequence[Value], exact: bool) -> Placement:
        found: set[Placement] = set()
        for value in values:
            if value not in self._masked:
                # An empty cache, or an argument that this call does not use, says nothing.
                found.update([R] if any(self._graph.inside(op, self._host) for op in value.consumers) else [])
                found.update([R] if self._graph.inside(value.producer, self._host) else [])
                continue
            ((dim, mask),) = self._one_mask(value).items()
            dim = -1 if dim == len(value.shape) - 1 else dim
            in_order = mask.sum(0).max() == 1 and (np.diff(mask.argmax(0)) >= 0).all()
            found.add(Shard(dim) if in_order and not exact else RangeShard(dim, spans_of(_one_period(mask))))
        if len(found) > 1:
            raise Unsafe("one of its arguments or results is split differently from call to call")
        return found.pop() if found else R

    def _one_mask(self, value: Value) -> dict[int, Mask]:
        if len(masks := self._split.masks(value)) > 1:
            raise Unsafe(f"{value.name or 'a tensor'} would be split along two dimensions")
        return masks


def spans_of(mask: Mask) -> tuple[Spans, ...]:
    edges = (np.flatnonzero(np.diff(row, prepend=False, append=False)).tolist() for row in mask)
    return tuple(tuple(zip(edge[::2], edge[1::2], strict=True)) for edge in edges)


def with_attributes(entry: Entry, changed: Mapping[str, tuple[object, tuple[object, ...]]]) -> Entry:
    """`changed` holds each attribute's full value, and the ranks' values."""
    even = [n for n, (full, parts) in changed.items() if all(type(p) is int and p * len(parts) == full for p in parts)]
    uneven = {name: parts for name, (_, parts) in changed.items() if name not in even}
    return attrs.evolve(entry, tp_divide_attrs=tuple(sorted(even)), tp_local_attrs=uneven)


def _one_period(mask: Mask) -> Mask:
    """Batch-times-heads repeats the heads' pattern, whatever the batch."""
    extent = mask.shape[1]
    periods = (period for period in range(1, extent + 1) if extent % period == 0)
    return next(mask[:, :p] for p in periods if np.array_equal(np.tile(mask[:, :p], extent // p), mask))
