"""Expert parallelism: finds the modules that hold experts, and spreads those for which that can be proven."""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.frontend.experts.proof import Candidate, prove
from codegen.frontend.outcome import OVERRIDDEN, Outcome
from codegen.frontend.reuse import reused
from codegen.frontend.tracing.graph import Call, Graph, Unsafe, Value, once
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.tracer import by_name
from codegen.plan import paths
from codegen.plan.errors import PlanError
from codegen.plan.experts import DENSE, EP, LISTED, PICKED, ROUTED, SORTED, Settings, held_by, shares, stacked_placement
from codegen.plan.placement import R
from codegen.plan.records import Entry, Layout
from codegen.runtime.parallel.experts.two_passes import expert_modules
from codegen.runtime.sharding.modules import named_tensors

_CHOOSING = ("topk", "argmax", "max", "sort", "argsort", "softmax", "_softmax", "sigmoid")
_SELECTING = ("index", "index_select", "gather", "masked_select")
_NUMBERING = re.compile("layer|depth|idx$|index$|_id$")  # attributes that only say which layer this is
_BESIDE = "its block has experts that ep spreads, and tp does not shard those"
_NONE = "ep has nothing to spread, as the model ran no mixture-of-experts block"


def place_experts(experts: Outcome, outcome: Outcome, overridden: bool) -> None:
    """Lay them over what tp has decided, which took them for weights that an override replicates."""
    spread = {name.rpartition(".")[0] for name in experts.kept}
    outcome.replicated = {
        path: _BESIDE if reason == OVERRIDDEN and not overridden else reason
        for path, reason in outcome.replicated.items()
        if path not in spread
    }
    for path in experts.entries.keys() & outcome.entries.keys():
        other = outcome.entries[path]
        experts.entries[path] = attrs.evolve(other, params=other.params | experts.entries[path].params)
    outcome.absorb(experts, "")


def find_experts(recording: Recording, ranks: int, kept: Collection[str], offload: bool = False) -> Outcome:
    """Outer modules first. The outcome's `kept` holds all tensors inside the experts, which tp must not shard."""
    found, seen = Outcome(), dict[object, list[Candidate] | Unsafe]()
    proofs = reused(recording.model, ("experts", ranks), dict[object, Candidate | Unsafe])
    for path in [path for path, _ in recording.model.named_modules()]:
        module = recording.model.get_submodule(path)
        first = next((name for name, _ in module.named_parameters(path)), None)
        if first is None or first in found.kept or path in found.replicated:
            continue
        try:
            listed = isinstance(module, nn.ModuleList | nn.ModuleDict) and len(expert_modules(module)) > 1
            candidates = list(_listed(recording, path)) if listed else _stacked_like(recording, path, seen)
            if not candidates:
                continue
            inside = _tensors_inside(recording, candidates[0])
            if candidates[0].path in found.injections:
                raise Unsafe("the module that calls them has other experts too")
            if any(name in kept for name in inside):
                raise Unsafe(OVERRIDDEN)
            _require_private(recording, candidates[0], inside)
            candidates = [
                attrs.evolve(each, settings=attrs.evolve(each.settings, offload=offload)) for each in candidates
            ]
            key = candidates[0].kind, candidates[0].settings, _likeness(recording, candidates[0].path)
            proven = once(proofs, key, _first_proven, recording, candidates, ranks)
            _place(recording, attrs.evolve(proven, path=candidates[0].path), ranks, found)
            found.kept.update(inside)
        except Unsafe as unsafe:
            found.replicated[path] = f"its experts are not {'offloaded' if offload else 'spread over ep'}: {unsafe}"
    inner = (name.rpartition(".")[0] for name in found.kept)
    around = {outer for path in inner for outer in (path, *paths.ancestors(path))}
    found.replicated = {path: reason for path, reason in found.replicated.items() if path not in around}
    if offload and not found.injections:
        reasons = (f"in {paths.shown(path)}, {reason}" for path, reason in found.replicated.items())
        cause = next(reasons, f"this {type(recording.model).__name__} ran no mixture-of-experts block")
        raise PlanError(f"offload_experts has nothing to offload: {cause}")
    if not found.injections and not found.replicated:
        found.replicated[""] = _NONE
    return found


def _stacked_like(recording: Recording, path: str, seen: dict[object, list[Candidate] | Unsafe]) -> list[Candidate]:
    """Equal modules are looked at once, as the arguments of any but the first take another run of the model."""
    if not recording.graph.calls.get(path):
        return []
    known = once(seen, _likeness(recording, path), lambda: list(_stacked(recording, path)))
    return [attrs.evolve(candidate, path=path) for candidate in known]


def _stacked(recording: Recording, path: str) -> Iterator[Candidate]:
    """Each way in which this module's tensors may run over experts, if it is called as experts are."""
    graph, module = recording.graph, recording.model.get_submodule(path)
    calls = graph.calls[path]
    shapes = {name: tuple(tensor.shape) for name, _, _, tensor in named_tensors(module)}
    # A weight that a linear layer or a convolution holds is no stack.
    bare = {
        name: shape
        for name, shape in shapes.items()
        if len(shape) > 1 and not type(module.get_submodule(name.rpartition(".")[0])).__module__.startswith("torch.")
    }
    if not bare:
        return
    own = [shape for name, shape in bare.items() if "." not in name and len(shape) == 3]
    takes_ids = any(not value.floating for value in calls[0].input_values)
    takes_ids = takes_ids and not any(isinstance(inner, nn.Linear | nn.Embedding) for inner in module.modules())
    if not own and (len(calls[0].input_values) > 3 or not takes_ids):
        return
    arguments, _, _ = _arguments(recording, calls[0])
    call = _convention(arguments, calls[0])
    counts = list(dict.fromkeys(shape[0] for shape in bare.values() if len(shape) == 3 and shape[0] > 1))
    routed = [count for count in counts if _chooses(graph, calls[0].parent, count)]
    if call is None or (call[0] == DENSE and (not routed or any(_chooses(graph, calls[0], n) for n in routed))):
        if own and routed:
            raise Unsafe("no module computes just the experts; give them one that takes rows, expert ids and weights")
        return
    kind, names = call
    if kind == SORTED:
        counts = [len(arguments[names["sizes"]])]
    elif kind == DENSE:
        counts = routed
    elif not counts:  # matrices that lie one below the other
        numbers = {value for inner in module.modules() for value in vars(inner).values() if type(value) is int}
        divide = (n for n in sorted(numbers) if n > 1 and all(shape[0] % n == 0 for shape in bare.values()))
        counts = [count for count in divide if _chooses(graph, calls[0].parent, count)]
    for count in counts:
        alike = [name for name, shape in shapes.items() if shape[:1] == (count,)]
        holders = {name.rpartition(".")[0] for name in alike if len(shapes[name]) == 3}
        choices = [alike, [name for name in alike if name.rpartition(".")[0] in holders]]
        if not holders:
            choices = [[name for name, shape in bare.items() if shape[0] % count == 0]]
        for tensors in dict.fromkeys(map(tuple, filter(None, choices))):
            yield Candidate(path, kind, Settings(count, **names), tensors)  # type: ignore[arg-type]


def _convention(arguments: dict[str, Any], call: Call) -> tuple[str, dict[str, str]] | None:
    """The kind of injection that these arguments ask for, and the name of each."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    floats = [name for name, value in tensors.items() if value.is_floating_point()]
    ids = [name for name in tensors if name not in floats]
    lists = [name for name, v in arguments.items() if isinstance(v, list | tuple) and {*map(type, v)} == {int}]
    if not floats or not call.returns_tensor or len(call.input_values) != len(tensors) or tensors[floats[0]].dim() < 2:
        return None
    rows, result = tensors[floats[0]], call.output_values[0].shape
    if len(floats) == 2 and len(ids) == 1:
        for name, weights in (floats, floats[::-1]):
            index, leading = tensors[ids[0]], tensors[name].shape[:-1]
            if tensors[weights].shape == index.shape and index.shape[:-1].numel() == leading.numel():
                return (ROUTED, {"rows": name, "index": ids[0], "weights": weights}) if result[:-1] == leading else None
    if len(floats) > 1 or len(ids + lists) > 1:
        return None
    if ids and tensors[ids[0]].shape[:-1] == rows.shape[:-1] and result[:-1] == tensors[ids[0]].shape:
        return PICKED, {"rows": floats[0], "index": ids[0]}
    if result[:-1] != rows.shape[:-1]:
        return None
    for name in ids + lists:
        flat = rows.dim() == 2 and (name in lists or tensors[name].dim() == 1)
        return (SORTED, {"rows": floats[0], "sizes": name}) if flat and sum(arguments[name]) == len(rows) else None
    return DENSE, {"rows": floats[0]}


def _listed(recording: Recording, path: str) -> Iterator[Candidate]:
    """A list of modules, if a router decides what its members are given or what their results count for."""
    graph, container = recording.graph, recording.model.get_submodule(path)
    members = [paths.join(path, name) for name in expert_modules(container)]
    calls = [call for member in members for call in graph.calls.get(member, ())]
    if not calls or (host := calls[0].parent) is None or not paths.is_under(path, host.path):
        return
    own = [call for call in calls if call.parent is host]
    selected = any((op := v.root.producer) and op.name in _SELECTING for call in own for v in call.input_values[:1])
    if not (selected or _chooses(graph, host, len(container._modules), own)) or _in_series(graph, host, own):
        return
    if any(call.parent is None or call.parent.path != host.path for call in calls):
        raise Unsafe("several modules call them")
    for call in calls:
        if len(call.input_values) != 1 or not call.returns_tensor or not call.input_values[0].floating:
            raise Unsafe("they take or give more than one tensor of rows")
    widths = {(call.input_values[0].shape[-1], call.output_values[0].shape[-1]) for call in calls}
    if len(widths) > 1 or any(call.input_values[0].shape[:-1] != call.output_values[0].shape[:-1] for call in calls):
        raise Unsafe("their inputs or results differ in shape")
    settings = Settings(len(members), container=paths.relative(path, host.path), widths=widths.pop())
    yield Candidate(host.path, LISTED, settings, ())


def _chooses(graph: Graph, call: Call | None, count: int, apart_from: Collection[Call] = ()) -> bool:
    """Whether this call scores or picks among that many things."""
    ops = graph.ops_of(call) if call else ()
    choices = (op for op in ops if op.name in _CHOOSING and op.inputs[0].shape[-1:] == (count,))
    return any(not any(other.holds(op) for other in apart_from) for op in choices)


def _in_series(graph: Graph, host: Call, calls: Collection[Call]) -> bool:
    """Layers feed one another, and experts do not."""
    results = {value.root for call in calls for value in call.output_values}
    for op in graph.ops[min(call.stop for call in calls) : host.stop]:
        if any(value.root in results for value in op.inputs):
            results.update(value.root for value in op.outputs)
    first = min(calls, key=lambda call: call.index)
    return any(value.root in results for call in calls if call is not first for value in call.input_values)


def _expert_paths(recording: Recording, candidate: Candidate) -> list[str]:
    if candidate.kind != LISTED:
        return [candidate.path]
    container = paths.join(candidate.path, candidate.settings.container)
    return [paths.join(container, name) for name in expert_modules(recording.model.get_submodule(container))]


def _tensors_inside(recording: Recording, candidate: Candidate) -> dict[str, str]:
    """Each with the module of experts that it belongs to."""
    return {
        paths.join(path, name): path
        for path in _expert_paths(recording, candidate)
        for name, *_ in named_tensors(recording.model.get_submodule(path))
    }


def _require_private(recording: Recording, candidate: Candidate, inside: dict[str, str]) -> None:
    """Only their arguments and results may link experts with the code around them."""
    graph, owners = recording.graph, dict[Value, str]()
    for name, path in inside.items():
        value, short = recording.tensors[name], paths.relative(name, candidate.path)
        outside = [op for op in value.consumers if not graph.inside(op, path)]
        foreign = owners.setdefault(value, path) != path or not paths.is_under(value.name or "", path)
        if foreign or outside or not all(paths.is_under(reader, path) for reader in value.measured_by):
            raise Unsafe(f"code outside them uses {short}")
        if not value.shape and value.weight and candidate.kind == LISTED:
            raise Unsafe(f"{short} has no dimension to shard")
    for path in (path for path in _expert_paths(recording, candidate) if graph.calls.get(path)):
        entering, leaving = graph.leaks(path)
        if leaving or any(value.root.differentiable for value in entering):
            raise Unsafe("they share a tensor with code outside them, other than by argument or result")
        given = {value.root for value in graph.arguments(path)}
        for changed in (op.inputs[0].root for op in graph.ops_in(path) if op.mutates):
            if changed.name or (changed in given and candidate.kind != LISTED):
                raise Unsafe("they change a buffer or an argument in place")
    if candidate.kind == LISTED:
        for value in graph.leaks(candidate.path)[1]:
            if value.producer and value.producer.call.path == candidate.path and not value.stashed:
                raise Unsafe("the module that calls them hands on a tensor other than as its result")


def _likeness(recording: Recording, path: str) -> object:
    module, call = recording.model.get_submodule(path), recording.graph.calls[path][0]
    plain = (
        (name, value)
        for inner in module.modules()
        for name, value in vars(inner).items()
        if isinstance(value, int | str) and not _NUMBERING.search(name)
    )
    shapes = [(name, tuple(tensor.shape)) for name, _, _, tensor in named_tensors(module)]
    ports = [(name, [value.shape[-1:] for value in values]) for name, values in call.inputs.items()]
    return (repr(ports), call.flags, *map(type, module.modules()), *shapes, *plain)


def _first_proven(recording: Recording, candidates: list[Candidate], ranks: int) -> Candidate:
    path, faults = candidates[0].path, []
    _, args, kwargs = _arguments(recording, recording.graph.calls[path][0])
    for candidate in candidates:
        try:
            return prove(candidate, recording.model.get_submodule(path), args, kwargs, ranks)
        except Unsafe as unsafe:
            faults.append(unsafe)
    raise faults[0]


def _arguments(recording: Recording, call: Call) -> tuple[dict[str, Any], Any, Any]:
    args, kwargs, _ = recording.snapshots(call.path)[call.index, "entered"]
    return by_name(recording.model.get_submodule(call.path), args, kwargs), args, kwargs


def _place(recording: Recording, candidate: Candidate, ranks: int, found: Outcome) -> None:
    path, settings = candidate.path, candidate.settings
    found.injections[path] = settings.injection(candidate.kind)
    full: Layout = {EP: R}
    if candidate.kind != LISTED:
        extents = {name: recording.tensors[paths.join(path, name)].shape[0] for name in candidate.tensors}
        params: dict[str, Layout] = {
            name: {EP: stacked_placement(settings.experts, ranks, extent)} for name, extent in extents.items()
        }
        inputs, outputs = dict.fromkeys(filter(None, (settings.rows, settings.weights)), full), {"output": full}
        found.entries[path] = Entry(params, inputs, inputs, outputs, outputs, is_boundary=True)
        return
    found.entries[path] = Entry(is_boundary=True)
    owners = itertools.chain(*([rank] * len(own) for rank, own in enumerate(shares(settings.experts, ranks))))
    for member, owner in zip(_expert_paths(recording, candidate), owners, strict=True):
        names = (name for name, _ in recording.model.get_submodule(member).named_parameters(remove_duplicate=False))
        found.entries[member] = Entry({name: {EP: held_by(owner, ranks)} for name in names}, is_boundary=False)
