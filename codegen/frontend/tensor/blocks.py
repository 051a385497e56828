"""Finds the blocks of a model: the smallest modules in which a split begins and ends."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np

from codegen.frontend.outcome import OVERRIDDEN, Outcome
from codegen.frontend.tensor.entries import MODULE, Drafter, with_attributes
from codegen.frontend.tensor.proof import prove
from codegen.frontend.tracing.graph import Op, Unsafe, once
from codegen.frontend.tracing.propagate import SPLITS_A_HEAD, Linked, Mask, Split, chunked, partitions
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.rules import GROUPED_MATMULS, Dim, Links, links_of
from codegen.plan import paths
from codegen.runtime.sharding.modules import owner_of

Seeds = Mapping[Dim, Mask]
_MOST_JOINED = 32
GATHERED = "only the matrix is sharded, and the work after it is replicated: "


def find_blocks(recording: Recording, ranks: int, total: Outcome) -> None:
    """Inner modules first. Modules that ran the same operators are looked at once."""
    graph = recording.graph
    waiting: dict[str, list[str]] = {}
    for op in graph.ops:
        if op.weight and op.weight.weight and op.name != "embedding":
            waiting.setdefault(op.weight.weight.rpartition(".")[0], []).append(op.weight.weight)

    outcomes: dict[object, tuple[str, Outcome]] = {}
    for path in _inner_first(recording):
        weights = [name for name in dict.fromkeys(waiting.pop(path, ())) if name not in total.units]
        if weights and graph.calls.get(path):
            relative = tuple(paths.relative(name, path) for name in weights)
            signature = graph.signature(path, total.units, total.kept, total.barred)
            key = type(recording.model.get_submodule(path)), relative, signature
            first, outcome = outcomes.get(key, (path, None))
            if outcome is None or not _has_attributes(recording, path, outcome):
                first, outcome = outcomes[key] = path, _Host(recording, path, total).search(weights, ranks)
            total.absorb(outcome, path)
            for name in outcome.attributes:
                # What differs between equal modules, such as a layer's index, is no part of the structure.
                if _attribute(recording, path, name) != outcome.attributes[name]:
                    total.attributes.pop(paths.join(path, name))
                    total.attributes.pop(paths.join(first, name), None)
            weights = [paths.join(path, name) for name in outcome.open]
        if path:
            waiting.setdefault(path.rpartition(".")[0], []).extend(weights)


def shard_leftovers(recording: Recording, ranks: int, total: Outcome) -> None:
    """A block whose work is replicated can still shard its matrices, at one gather for each."""
    outcomes: dict[object, Outcome | Unsafe] = {}
    for name, reason in list(total.reasons.items()):
        path = name.rpartition(".")[0]
        module, calls = recording.model.get_submodule(path), recording.graph.calls.get(path)
        plain = calls and all(call.returns_tensor for call in calls) and next(module.children(), None) is None
        if name in total.units or reason == OVERRIDDEN or not plain:
            continue
        key = type(module), recording.graph.signature(path, total.units, total.kept, total.barred)
        with contextlib.suppress(Unsafe):
            total.absorb(once(outcomes, key, shard_columns, recording, path, ranks, total), path)
            total.reasons[name] = GATHERED + reason


def shard_columns(recording: Recording, path: str, ranks: int, taken: Outcome) -> Outcome:
    """Shard the module's one matmul by column, and gather its result."""
    host = _Host(recording, path, taken)
    columns = next((links.columns for op, links in host.linked if op.weight and links.columns), None)
    if columns is None:
        raise Unsafe("it holds no matmul that could be sharded")
    return host.attempt({columns: chunked(columns[0].shape[columns[1]], ranks)})


class _Host:
    """One module as the possible home of a block."""

    def __init__(self, recording: Recording, path: str, taken: Outcome) -> None:
        self._recording, self._graph, self._path, self._taken = recording, recording.graph, path, taken
        self.linked = [(op, links_of(op)) for op in self._graph.ops_in(path)]

    def search(self, weights: Collection[str], ranks: int) -> Outcome:
        """Try to make each matmul, the last first, reduce by row."""
        rows = {op.weight.weight: links.summed for op, links in self.linked if op.weight and links.summed}
        extents = {extent for op, _ in self.linked for value in op.outputs for extent in value.shape}
        seeds: Seeds = {}
        best, reasons, still_open = Outcome(), dict[str, str](), []
        for name in reversed([name for name in rows if name in weights]):
            assert name is not None
            if paths.relative(name, self._path) in best.units:
                continue
            dim = rows[name]
            width = dim[0].shape[dim[1]]
            # Grouped matmuls, which stacked experts may switch to at any time, need rows aligned to 16 bytes.
            stacked = len(self._graph.tensors[name].shape) == 3 and width % 8 == 0 and width >= 8 * ranks
            masks = partitions(width, ranks, extents, 8 if stacked else 1)
            masks = self._joined_masks(name, ranks, extents) + masks
            probe = Split(self.linked, {dim: masks[0]}) if masks else None
            if probe is None or not self._columns(probe):
                still_open += [name] if probe else []
                continue
            if self._splits_main_flow(probe):
                continue
            faults = []
            for mask in masks:
                try:
                    best = self.attempt({**seeds, dim: mask})
                    seeds = {**seeds, dim: mask}
                    break
                except Unsafe as unsafe:
                    faults.append(unsafe)
            else:
                reason = _reason(faults, ranks)
                reasons |= {member: reason for member in (name, *self._columns(probe)) if member not in reasons}
        relative = {
            paths.relative(name, self._path): reason
            for name, reason in reasons.items()
            if paths.is_under(name, self._path)
        }
        return attrs.evolve(best, reasons=relative, open=[paths.relative(name, self._path) for name in still_open])

    def attempt(self, seeds: Seeds) -> Outcome:
        """The outcome of these seeds, proven. Raises Unsafe."""
        gathered: list[str] = []
        while True:
            split = Split(self._with_gathered(gathered), seeds)
            faults = list(split.faults())
            if not faults:
                break
            inner = next(filter(None, (self._gatherable_around(fault.op) for fault in faults)), None)
            if inner is None or inner in gathered:
                raise faults[0]
            gathered.append(inner)

        grouped = (op.inputs[1] for op, _ in split.linked if op.name in GROUPED_MATMULS)
        shapes = (split.local_shape(weight, rank) for weight in grouped for rank in range(split.ranks))
        if any(size % 4 for shape in shapes for size in shape[1:]):
            raise Unsafe("its experts are too narrow for shards of aligned rows")
        unsettled = {path.rpartition(".")[0] for path in self._recording.replaced}
        if any(op.call.path in unsettled and any(map(split.splits, op.outputs)) for op, _ in split.linked):
            raise Unsafe("the model replaces some of its modules while it runs")
        try:
            entries = (drafter := Drafter(self._graph, self._path, split, gathered)).entries()
        except Unsafe:
            entries = (drafter := Drafter(self._graph, self._path, split, gathered, reduce_early=True)).entries()
        if any(name in self._taken.units for name in drafter.tensors) or any(p in self._taken.entries for p in entries):
            raise Unsafe("it overlaps another block")
        if self._taken.kept.intersection(drafter.tensors):
            raise Unsafe(OVERRIDDEN)
        for name in (name for name in drafter.tensors if name in self._taken.barred):
            raise Unsafe(self._taken.barred[name])
        for path in self._inner_models():
            if any(split.splits(value) and not self._graph.reporter(value) for value in self._graph.results(path)):
                raise Unsafe(
                    f"{paths.relative(path, self._path)} is a model of its own, which must return full tensors"
                )
        read, local = prove(self._recording, self._path, split, gathered)
        for name in (name for name in local if self._graph.read_outside(name, self._path)):
            raise Unsafe(f"code outside it reads its {name}, which would change")
        for path, entry in entries.items():
            inner = paths.relative(path, self._path)
            mine = {paths.relative(name, inner): name for name in local if self._site_of(name, entries) == path}
            entries[path] = with_attributes(entry, {key: (read[name], local[name]) for key, name in mine.items()})
        host = entries[self._path]
        if not (host.params or host.tp_divide_attrs or host.tp_local_attrs or host.rank_local):
            idle = host.in_src == host.in_dst and host.out_src == host.out_dst
            entries = {path: entry for path, entry in entries.items() if path != self._path or not idle}

        widths = [dim[0].shape[dim[1]] for dim in seeds]
        structural = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in read.items()
            if name in local or (type(value) is int and value > 1 and any(w % value == 0 for w in widths))
        }
        units = {paths.relative(name, self._path): split.units(value) for name, value in drafter.tensors.items()}
        return Outcome({paths.relative(path, self._path): entry for path, entry in entries.items()}, units, structural)

    def _joined_masks(self, weight: str, ranks: int, extents: set[int]) -> list[Mask]:
        """Where a matmul takes the results of several others side by side, each rank gets a shard of each."""
        op, summed = next((op, links.summed) for op, links in self.linked if op.weight and op.weight.weight == weight)
        joined = next((value.producer for value in op.inputs if not value.weight), None)
        if summed is None or joined is None or joined.name != "cat":
            return []
        widths = [part.shape[-1] for part in joined.inputs]
        if sum(widths) != summed[0].shape[summed[1]]:
            return []
        choices = itertools.product(*(partitions(width, ranks, extents) for width in widths))
        masks = [np.concatenate(parts, 1) for parts in itertools.islice(choices, _MOST_JOINED)]
        probe = Split(self.linked, {summed: masks[0]}) if masks else None
        return masks if probe and not self._splits_main_flow(probe) else []

    def _inner_models(self) -> list[str]:
        """Modules that a user may call by themselves: those that can be saved, or hold a block or a token table."""
        inner = {call.path for outer in self._graph.calls[self._path] for call in outer.walk()} - {self._path}
        tables = {op.call.path for op, _ in self.linked if op.name == "embedding" and op.inputs[1].given}
        parts = tables | inner.intersection(self._taken.entries)
        around = {outer for path in parts for outer in paths.ancestors(path)}
        saved = {path for path in inner if hasattr(self._recording.model.get_submodule(path), "save_pretrained")}
        return sorted(saved | (inner & around))

    def _site_of(self, attribute: str, sites: Collection[str]) -> str:
        return next(path for path in paths.ancestors(paths.join(self._path, attribute)) if path in sites)

    def _columns(self, split: Split) -> list[str]:
        matmuls = ((op.weight, links.columns) for op, links in self.linked if op.weight and links.columns)
        return [weight.weight for weight, dim in matmuls if weight.weight and split.mask(dim) is not None]

    def _splits_main_flow(self, split: Split) -> bool:
        """The stream between blocks stays replicated."""
        ends = [value for call in self._graph.calls[self._path] for value in call.ends]
        ends += [op.outputs[0] for op, _ in self.linked if op.name == "embedding" and op.inputs[1].given]
        return any(map(split.splits, ends))

    def _gatherable_around(self, op: Op | None) -> str | None:
        """A small inner module, such as a norm across heads, that can gather its input and slice its output."""
        if op is None or op.call.path == self._path or op.name == MODULE:
            return None
        path = op.call.path
        plain = all(call.returns_tensor for call in self._graph.calls[path])
        small = op.weight or not any(inner.weight for inner in self._graph.ops_in(path))
        private = all(self._graph.inside(inner, self._path) for inner in self._graph.ops_in(path))
        return path if plain and small and private and paths.is_under(path, self._path) else None

    def _with_gathered(self, gathered: Collection[str]) -> Linked:
        calls = [call for path in gathered for call in self._graph.calls[path]]
        linked = [(op, links) for op, links in self.linked if not any(call.holds(op) for call in calls)]
        for call in calls:
            (result,) = call.output_values
            alike = [value for value in call.input_values if value.shape == result.shape]
            same = [[(value, dim) for value in (result, *alike)] for dim in range(len(result.shape))]
            same += [[(value, dim)] for value in call.input_values for dim in range(len(value.shape))]
            linked.append((Op(call.start, MODULE, None, {}, call.input_values, [result], call, False), Links(same)))
        return sorted(linked, key=lambda pair: pair[0].index)


def _reason(faults: list[Unsafe], ranks: int) -> str:
    """A fault that no one operator caused was found late, so it belongs to the best attempt."""
    fault = next((fault for fault in faults if fault.op is None), faults[0])
    if str(fault) == SPLITS_A_HEAD:
        return f"it has too few heads to give one to each of {ranks} ranks"
    return str(fault)


def _inner_first(recording: Recording) -> list[str]:
    order = [path for path, _ in recording.model.named_modules()]
    return sorted(order, key=lambda path: [*paths.natural_key(path), (2**62, "")] if path else [(2**63, "")])


def _attribute(recording: Recording, path: str, name: str) -> Any:
    try:
        value = getattr(*owner_of(recording.model, paths.join(path, name)))
    except AttributeError:
        return None
    return list(value) if isinstance(value, tuple) else value


def _has_attributes(recording: Recording, path: str, outcome: Outcome) -> bool:
    entries = outcome.entries.items()
    changed = [paths.join(at, name) for at, e in entries for name in (*e.tp_divide_attrs, *e.tp_local_attrs)]
    private = not any(recording.graph.read_outside(name, path) for name in changed)
    return private and all(_attribute(recording, path, name) == outcome.attributes[name] for name in changed)
