"""Context parallelism: where the sequence is sharded, and how each mixer sees all of it."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from codegen.frontend.context.calls import Taken, record
from codegen.frontend.context.layers import DIM, Fault, Layer, enclosing
from codegen.frontend.context.lengths import require_any_length
from codegen.frontend.context.proof import prove
from codegen.frontend.edges import find_edges
from codegen.frontend.sequence.derive import chain
from codegen.frontend.tensor.blocks import OVERRIDDEN, Outcome, signature
from codegen.frontend.tensor.entries import by_port, output_name
from codegen.frontend.tracing.graph import Unsafe
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.skeleton import copy_with, real
from codegen.harness import examples
from codegen.plan import paths, schedules
from codegen.plan.context import CALLS, CP, KINDS, NAMES, SDPA
from codegen.plan.errors import PlanError
from codegen.plan.placement import Placement, R, Shard, Zigzag
from codegen.plan.records import TP, Edge, Entry, Injection, Layout, ParallelDims, Target, placement_on

_WHOLE = "on cp it gets the whole sequence: "
_RING_FROM = 5  # ranks, from which one layer's gathered keys weigh much beside a rank's own activations


@attrs.define
class _Decision:
    """For one layer, with paths from it."""

    entries: dict[str, Entry]
    attentions: dict[str, Taken]
    reasons: dict[str, str]


def shard_context(
    model: nn.Module,
    inputs: examples.Inputs,
    dims: ParallelDims,
    outcome: Outcome,
    edges: tuple[Edge, ...],
    attention: str | None,
    decode_merge: str | None,
    kept: Collection[str] = (),
) -> tuple[Edge, ...]:
    """Lays `cp` over what the other axes have decided, in `outcome`. Returns the edges that then hold.

    `kept` names the parameters of the modules that an override keeps whole.
    """
    for option, given, known in (("cp_attention", attention, KINDS), ("decode_merge", decode_merge, schedules.KINDS)):
        if given is not None and given not in known:
            raise PlanError(f"{option} must be one of {', '.join(known)}, not {given!r}")
    recording, taken = record(model, copy_with(_padded(model, inputs), real))
    graph, reasons = recording.graph, dict[str, str]()
    decisions: dict[str, _Decision] = {}
    known_layers: dict[object, _Decision | Unsafe] = {}
    proven: set[object] = set()
    for path in _layers(recording, taken):
        own = [each for each in taken if any(call.start <= each.start < call.stop for call in graph.calls[path])]
        inner = {paths.relative(at, path): entry for at, entry in outcome.entries.items() if paths.is_under(at, path)}
        whole = _overridden(recording, path, set(kept)) if kept else []
        key = type(recording.model.get_submodule(path)), signature(graph, path), repr(inner), *(t.fault for t in own)
        key += tuple(paths.relative(at, path) for at in whole)
        if key not in known_layers:
            try:
                known_layers[key] = _decide(recording, path, own, outcome, proven, whole)
            except Unsafe as unsafe:
                known_layers[key] = unsafe
        if isinstance(found := known_layers[key], Unsafe):
            reasons[path] = str(found)
        else:
            decisions[path] = found
    if not decisions and not reasons:
        reasons[""] = "it has no list of layers"

    links = chain(recording, decisions)
    merge = {schedules.KEYWORD: decode_merge or schedules.default_kind(dims.cp_size)}
    for path, decision in decisions.items():
        layer, stream = decision.entries[""], next(iter(graph.calls[path][0].inputs))
        if path in links.values():
            layer = attrs.evolve(layer, in_src=_placed(layer.in_src, {stream: Zigzag(DIM)}))
        if path not in links:
            layer = attrs.evolve(layer, out_dst=_placed(layer.out_dst, {layer.out_names[0]: R}))
        outcome.entries.update({paths.join(path, at): e for at, e in (decision.entries | {"": layer}).items()})
        reasons.update({paths.join(path, at): reason for at, reason in decision.reasons.items()})
        for at, each in decision.attentions.items():
            name = NAMES[KINDS.index(attention or _cheapest(*each.heads, dims))]
            keywords = merge | ({CALLS: SDPA} if each.kind == SDPA else {})
            outcome.injections[paths.join(path, at)] = Injection(inner_wrapper=Target(name, keywords))
    for path, reason in reasons.items():
        outcome.reasons[path] = "; ".join(filter(None, (outcome.reasons.get(path), _WHOLE + reason)))
    return find_edges(graph, outcome.entries)


def _cheapest(heads: int, groups: int, dims: ParallelDims) -> str:
    """Ulysses where it needs no copies of heads and moves less than a gather of the keys and values."""
    ranks = dims.cp_size
    if groups % (ranks * dims.tp_size) == 0 and heads + groups < groups * ranks:
        return "ulysses"
    return "ring" if ranks >= _RING_FROM else "all_gather"


def _padded(model: nn.Module, inputs: examples.Inputs) -> examples.Inputs:
    """So that the trace shows what is done with a mask. That of `generate` has one anyway."""
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if inputs.keys() != {"input_ids"} or not takes_mask or getattr(model, "can_generate", bool)():
        return inputs
    mask = torch.ones(inputs["input_ids"].shape, dtype=torch.long)
    mask[0, -1] = 0
    return inputs | {"attention_mask": mask}


def _layers(recording: Recording, taken: Sequence[Taken]) -> list[str]:
    """The outermost members of lists that run and have weights, and the attention modules outside these."""
    called = [path for path, calls in recording.graph.calls.items() if calls and path]
    members = {path for path in called if path.rpartition(".")[2].isdecimal()}
    members = {at for at in members if any(p.dim() > 1 for p in recording.model.get_submodule(at).parameters())}
    members |= {each.call.path for each in taken if each.call.path}
    return sorted((path for path in members if members.isdisjoint(paths.ancestors(path))), key=paths.natural_key)


def _overridden(recording: Recording, path: str, kept: set[str]) -> list[str]:
    """The outermost modules of a layer that run, and whose parameters are all kept."""
    modules = recording.model.get_submodule(path).named_modules(prefix=path)
    names = {at: {name for name, _ in module.named_parameters(at)} for at, module in modules}
    found = {at for at, own in names.items() if own and own <= kept and recording.graph.calls.get(at)}
    return sorted(at for at in found if found.isdisjoint(paths.ancestors(at)))


def _decide(
    recording: Recording, path: str, taken: Sequence[Taken], outcome: Outcome, proven: set[object], whole: Sequence[str]
) -> _Decision:
    """Each fault gives one more module, or a larger one, the whole sequence."""
    if path in whole:
        raise Unsafe(OVERRIDDEN)
    cuts = dict.fromkeys(whole, OVERRIDDEN)
    while True:
        layer = Layer(recording.graph, path, taken, cuts)
        try:
            layer.examine()
            _require_whole_on_tp(layer, outcome.entries)
            if not layer.has_sharded_work():
                raise Unsafe("; ".join(f"in {paths.relative(at, path)}, {why}" for at, why in cuts.items()))
            if (work := layer.work()) not in proven:
                prove(recording, layer, outcome.injections.keys())
                require_any_length(recording, layer)
                proven.add(work)
            break
        except Fault as fault:
            at, reason = enclosing(fault.call, path), str(fault)
            if cut := next((cut for cut in cuts if paths.is_under(at, cut)), None):
                call = layer.calls_of(cut, layer.calls)[0]
                at = enclosing(call.parent or call, path)
                reason = f"in {paths.relative(cut, at)}, {cuts[cut]}"
            if at == path or at in cuts:
                raise Unsafe(reason) from None
            cuts = {inner: why for inner, why in cuts.items() if not paths.is_under(inner, at)} | {at: reason}
    sites = {path, *cuts, *layer.attentions, *layer.reporters}
    return _Decision(
        {paths.relative(at, path): _entry(layer, at, outcome.entries.get(at)) for at in sorted(sites)},
        {paths.relative(at, path): each for at, each in layer.attentions.items()},
        {paths.relative(at, path): reason for at, reason in cuts.items()},
    )


def _require_whole_on_tp(layer: Layer, entries: Mapping[str, Entry]) -> None:
    """Under sequence parallelism, tp has to gather a rank's tokens before cp exchanges them."""
    for path in [*layer.cuts, *layer.attentions]:
        around = (entries[at] for at in (path, *paths.ancestors(path)) if at in entries and entries[at].in_dst)
        nearest = next(around, Entry())
        if Shard(DIM) in (placement_on(layout, TP) for layout in nearest.in_dst.values()):
            raise Fault(layer.graph.calls[path][0], layer.cuts.get(path, "sequence parallelism shards its tokens"))


def _entry(layer: Layer, path: str, earlier: Entry | None) -> Entry:
    """A layer's own entry takes whole tensors and gives shards, until it is linked to its neighbours."""
    calls, ports = layer.calls_of(path, layer.calls), layer.ports(path)
    returns: Any = "tensor" if all(call.returns_tensor for call in calls) else "fields"
    entry = earlier or Entry()
    if not entry.boundary:
        entry = attrs.evolve(entry, is_boundary=True, returns=returns)
    names = [*entry.out_names, *map(output_name, list(ports.outputs)[len(entry.out_names) :])]
    taken = {str(key): Zigzag(dim) for key, dim in ports.inputs.items() if dim is not None}
    given = {name: R if dim is None else Zigzag(dim) for name, dim in zip(names, ports.outputs.values(), strict=False)}
    results = zip(names, by_port([call.outputs for call in calls]).values(), strict=False)
    reported = [name for name, values in results if values and all(map(layer.is_reported, values))]
    is_cut = path in layer.cuts
    return attrs.evolve(
        entry,
        in_src=_placed(entry.in_src, dict.fromkeys(taken, R) if path == layer.path else taken),
        in_dst=_placed(entry.in_dst, dict.fromkeys(taken, R) if is_cut else taken),
        out_src=_placed(entry.out_src, dict.fromkeys(given, R) if is_cut else given),
        out_dst=_placed(entry.out_dst, given),
        out_names=tuple(names),
        out_reported=tuple(dict.fromkeys([*entry.out_reported, *reported])),
    )


def _placed(layouts: Mapping[str, Layout], on_cp: Mapping[str, Placement]) -> dict[str, Layout]:
    return {**layouts, **{name: {**layouts.get(name, {}), CP: placement} for name, placement in on_cp.items()}}
