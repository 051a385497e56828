"""Context parallelism: where the sequence is sharded, and how each mixer sees all of it."""

import inspect
from collections.abc import Collection, Mapping, Sequence

import attrs
import torch
from torch import nn

from codegen.frontend.context.calls import Taken, record
from codegen.frontend.context.layers import Fault, Layer, enclosing
from codegen.frontend.context.lengths import require_any_length
from codegen.frontend.context.proof import prove
from codegen.frontend.edges import find_edges
from codegen.frontend.layers import TOKENS, link, outermost, placed
from codegen.frontend.outcome import OVERRIDDEN, Outcome, output_name, returns
from codegen.frontend.tracing.graph import Unsafe, by_port, calls_of, once
from codegen.frontend.tracing.recording import Recording
from codegen.harness import examples
from codegen.plan import paths, schedules
from codegen.plan.context import CALLS, CP, KINDS, NAMES
from codegen.plan.errors import PlanError
from codegen.plan.placement import R, Shard
from codegen.plan.records import TP, Entry, Injection, ParallelDims, Target, placement_on

_FULL = "on cp it gets the full sequence: "
_RING_FROM = 5  # ranks, from which one layer's gathered keys weigh much beside a rank's own activations


def record_context(model: nn.Module, inputs: Sequence[examples.Inputs]) -> tuple[Recording, list[Taken]]:
    return record(model, [_padded(model, inputs[0]), *inputs[1:]])


def shard_context(
    recording: Recording,
    taken: Sequence[Taken],
    dims: ParallelDims,
    outcome: Outcome,
    attention: str | None,
    decode_merge: str | None,
    kept: Collection[str],
    barred: Mapping[str, str],
) -> None:
    """Lays `cp` over what the other axes have decided.

    `kept` names the parameters that an override replicates, and `barred` the layers that must keep the full sequence.
    """
    for option, given, known in (("cp_attention", attention, KINDS), ("decode_merge", decode_merge, schedules.KINDS)):
        if given is not None and given not in known:
            raise PlanError(f"{option} must be one of {', '.join(known)}, not {given!r}")
    graph, known_layers, proven = recording.graph, dict[object, Outcome | Unsafe](), set[object]()
    merge = {schedules.KEYWORD: decode_merge or schedules.default_kind(dims.cp_size)}

    def decide(path: str, own: list[Taken], replicated: list[str]) -> Outcome:
        layer, found = _examined(recording, path, own, outcome, proven, replicated), Outcome()
        for at in sorted({path, *layer.gathered, *layer.attentions, *layer.reporters}):
            found.entries[paths.relative(at, path)] = _entry(layer, at, outcome.entries.get(at))
        for at, each in layer.attentions.items():
            name = NAMES[KINDS.index(attention or _cheapest(*each.heads, dims))]
            target = Target(name, merge | ({CALLS: each.calls} if each.calls else {}))
            found.injections[paths.relative(at, path)] = Injection(inner_wrapper=target)
        found.replicated = {paths.relative(at, path): _FULL + reason for at, reason in layer.gathered.items()}
        return found

    layers = []
    if not (candidates := _layers(recording, taken)):
        outcome.explain("", _FULL + "it has no list of layers")
    for path in candidates:
        own, replicated = [each for each in taken if each.is_in(graph.calls[path])], _overridden(recording, path, kept)
        module, inner = recording.model.get_submodule(path), outcome.entries_under(path)
        faults, overridden = (each.fault for each in own), (paths.relative(at, path) for at in replicated)
        key = type(module), graph.signature(path), repr(inner), *faults, *overridden
        try:
            if path in barred:
                raise Unsafe(barred[path])
            outcome.absorb(once(known_layers, key, decide, path, own, replicated), path)
            layers.append(path)
        except Unsafe as unsafe:
            outcome.explain(path, _FULL + str(unsafe))
    link(graph, layers, CP, outcome.entries)
    outcome.edges = find_edges(graph, outcome.entries)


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
    return outermost(members | {each.call.path for each in taken if each.call.path})


def _overridden(recording: Recording, path: str, kept: Collection[str]) -> list[str]:
    """The outermost modules of a layer that run, and whose parameters are all kept."""
    modules = recording.model.get_submodule(path).named_modules(prefix=path) if kept else ()
    names = {at: {name for name, _ in module.named_parameters(at)} for at, module in modules}
    return outermost(at for at, own in names.items() if own and own.issubset(kept) and recording.graph.calls.get(at))


def _examined(
    recording: Recording, path: str, taken: Sequence[Taken], outcome: Outcome, proven: set[object], kept: Sequence[str]
) -> Layer:
    """Each fault gives one more module, or a larger one, the full sequence."""
    if path in kept:
        raise Unsafe(OVERRIDDEN)
    gathered = dict.fromkeys(kept, OVERRIDDEN)
    while True:
        layer = Layer(recording.graph, path, taken, gathered)
        try:
            layer.examine()
            _require_gathered_on_tp(layer, outcome.entries)
            if not layer.has_sharded_work():
                raise Unsafe("; ".join(f"in {paths.relative(at, path)}, {why}" for at, why in gathered.items()))
            if (work := layer.work()) not in proven:
                prove(recording, layer, outcome.injections.keys())
                require_any_length(recording, layer)
                proven.add(work)
            return layer
        except Fault as fault:
            at, reason = enclosing(fault.call, path), str(fault)
            if inner := next((inner for inner in gathered if paths.is_under(at, inner)), None):
                call = calls_of(inner, layer.calls)[0]
                at = enclosing(call.parent or call, path)
                reason = f"in {paths.relative(inner, at)}, {gathered[inner]}"
            if at == path or at in gathered:
                raise Unsafe(reason) from None
            gathered = {inner: why for inner, why in gathered.items() if not paths.is_under(inner, at)} | {at: reason}


def _require_gathered_on_tp(layer: Layer, entries: Mapping[str, Entry]) -> None:
    """Under sequence parallelism, tp has to gather a rank's tokens before cp exchanges them."""
    for path in [*layer.gathered, *layer.attentions]:
        around = (entries[at] for at in (path, *paths.ancestors(path)) if at in entries and entries[at].in_dst)
        nearest = next(around, Entry())
        if Shard(TOKENS) in (placement_on(layout, TP) for layout in nearest.in_dst.values()):
            raise Fault(layer.graph.calls[path][0], layer.gathered.get(path, "sequence parallelism shards its tokens"))


def _entry(layer: Layer, path: str, earlier: Entry | None) -> Entry:
    """A layer's own entry takes full tensors and gives shards, until it is linked to its neighbours."""
    calls, inputs, outputs = calls_of(path, layer.calls), layer.ports(path, "inputs"), layer.ports(path, "outputs")
    entry = earlier or Entry()
    if not entry.boundary:
        entry = attrs.evolve(entry, is_boundary=True, returns=returns(calls))
    names = [*entry.out_names, *map(output_name, list(outputs)[len(entry.out_names) :])]
    taken = {str(key): placement for key, placement in inputs.items() if placement}
    given = {name: placement or R for name, placement in zip(names, outputs.values(), strict=False)}
    results = zip(names, by_port(call.outputs for call in calls).values(), strict=False)
    reported = [name for name, values in results if values and all(map(layer.is_reported, values))]
    is_gathered = path in layer.gathered
    return attrs.evolve(
        entry,
        in_src=placed(entry.in_src, CP, dict.fromkeys(taken, R) if path == layer.path else taken),
        in_dst=placed(entry.in_dst, CP, dict.fromkeys(taken, R) if is_gathered else taken),
        out_src=placed(entry.out_src, CP, dict.fromkeys(given, R) if is_gathered else given),
        out_dst=placed(entry.out_dst, CP, given),
        out_names=tuple(names),
        out_reported=tuple(dict.fromkeys([*entry.out_reported, *reported])),
    )
