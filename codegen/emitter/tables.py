"""The tables in the generated file: the plan's options, and what happens to a module outside its forward."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator

import attrs

from codegen.emitter import remarks
from codegen.emitter.layout import prose
from codegen.emitter.shards import by_rank, head_width, label, values_by_rank
from codegen.emitter.signatures import parse_signature
from codegen.plan import context, experts, paths
from codegen.plan.contracts import Parameter, Site
from codegen.plan.paths import PathTable
from codegen.plan.placement import R, RangeShard, Shard, Sharded, Zigzag, has_copies
from codegen.plan.records import ClassRecord, Plan

Row = tuple[str, str]


def options(plan: Plan) -> list[Row]:
    found: dict[str, list[str]] = defaultdict(list)
    sizes = plan.pipeline_size | plan.axis_sizes
    found["mesh"] = [f"{axis}={size}" for axis, size in sizes.items()] or ["no axis"]
    if plan.stages:
        found["stages"] = [f"{len(plan.stages)}, listed with their sends and receives at the end of this file"]
    if plan.has_derived_ep:
        found["ep"] = ["has the ranks of the other axes, so the mesh leaves it out"]
    for name, value in attrs.asdict(plan.parallel_dims).items():
        if name == "tp_on_ep":
            found |= {name: ["tp has the ranks of ep, or is off if the mesh has no ep axis"]} if value else {}
        elif isinstance(value, bool):
            found[name].append("on" if value else "off")
        elif value != 1 and name.removesuffix("_size") not in sizes:
            found[name].append(str(value))
    if plan.parallel_dims.loss_parallel and plan.parallel_dims.cp_size > 1:
        found["head and loss"] = ["by token on cp: all_gather; backward: all_gather, all_reduce"]
    for rule in plan.injections:
        if kind := context.kind_of(rule):
            merge = context.merge_of(rule, plan.parallel_dims.cp_size)
            found["cp_attention"].append(kind)
            found["decode_merge"].append(prose(merge) if isinstance(merge, str) else "written out in the plan")
        elif kind := experts.kind_of(rule):
            found["experts"].append(f"{experts.settings_of(rule).experts} ({kind})")
            if experts.is_offloaded(rule):
                found["offload_experts"].append("on")
            found["few_tokens"].append(str(experts.settings_of(rule).few_tokens))
        else:
            found["injections"] += [prose(fn.path) for fn in (rule.local_compute_fn, rule.inner_wrapper) if fn]
    return [(name, ", ".join(dict.fromkeys(values))) for name, values in found.items()]


def hook_rows(site: Site, record: ClassRecord | None) -> list[Row]:
    """The gradient sums of an identity boundary, which has no forward to show them in."""
    contract, skipped = site.contract, record.without_grad if record else ()
    ports = [(remarks.name_of("input", port), port) for port in contract.inputs if port.name not in skipped]
    if not record or sum(p.name not in skipped for p in parse_signature(record.signature)) > len(ports):
        ports.append(("other arguments", contract.other_inputs))
    ports += [(remarks.name_of("output", port), port) for port in contract.outputs]
    rows = []
    for name, port in [*ports, ("other results", contract.other_outputs)]:
        shared = remarks.backward(remarks.SHARED, port.shared, contract.axes)
        if sums := shared + remarks.backward(remarks.SUMMED, port.summed, contract.axes):
            rows.append((name, "; ".join([remarks.placements(contract.axes, port.src, port.dst), *sums])))
    return rows


class StateRows:
    """What install does to a module's parameters and attributes, and the collectives that its hooks run."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._shapes = PathTable[tuple[int, ...]](dict(plan.source.shapes.items()))
        self._units = PathTable[tuple[int, ...]](dict(plan.source.units.items()))

    def sizes(self, site: Site) -> Hashable:
        """Modules with equal placements hold different indices, unless these are equal too."""
        names = [paths.join(site.path, parameter.name) for parameter in site.parameters if parameter.sharded]
        return tuple((self._shapes.get(name), self._units.get(name)) for name in names)

    def of(self, site: Site) -> list[Row]:
        contract, entry = site.contract, site.entry
        notes = {p.name: list(self._parameter(site, p)) for p in site.parameters if p.sharded or p.summed}
        for name in contract.deferred_biases:
            notes.setdefault(name, ["R"]).append("added once, after the reduction")
        for name in contract.split_biases:
            notes.setdefault(name, ["R"]).append("counted once across the ranks")
        for name in entry.tp_divide_attrs:
            notes.setdefault(name, []).append("divided by the size of tp")
        for name, values in sorted(entry.tp_local_attrs.items()):
            shown = [prose(json.dumps(value, sort_keys=True, separators=(",", ":"))) for value in values]
            notes.setdefault(name, []).append(f"set to {values_by_rank(shown)}")
        alike: dict[Row, list[str]] = defaultdict(list)
        for name, parts in notes.items():
            alike[paths.family(name), "; ".join(parts)].append(name)
        rows = [(prose(pattern), text) for (_, text), names in alike.items() for pattern in paths.compress(names)]
        return [*rows, *_gathered_outside(site)]

    def _parameter(self, site: Site, parameter: Parameter) -> Iterator[str]:
        axes = site.contract.axes
        sharded = [(axis, p) for axis, p in zip(axes, parameter.placements, strict=True) if p != R]
        for axis, placement in sharded:
            # A second axis shards what the first has left, so the recorded shape does not tell its ranges.
            name = paths.join(site.path, parameter.name) if len(sharded) == 1 else ""
            text = self._shards(site, name, axis, placement) if isinstance(placement, Sharded) else str(placement)
            yield remarks.on(axis, axes) + text
        if not sharded:
            yield "R"
        copies = " of the copies" * any(map(has_copies, parameter.placements))
        yield from remarks.backward(remarks.SUMMED + copies, parameter.summed, axes)

    def _shards(self, site: Site, name: str, axis: str, placement: Sharded) -> str:
        shape, units, dim = self._shapes.get(name) or (), self._units.get(name) or (), placement.dim
        if isinstance(placement, RangeShard) and placement.period == 1:
            holders = [str(rank) for rank, own in enumerate(placement.ranges) if own]
            return f"on rank{'s' * (len(holders) > 1)} {', '.join(holders)} only"
        extent = shape[dim] if -len(shape) <= dim < len(shape) else 0
        ranks, opening = self._plan.axis_sizes[axis], label(placement)
        if isinstance(placement, RangeShard):
            shards, opening = placement.ranges, f"dim {dim}"
            if extent != placement.period:
                return f"{opening}{f', in every {placement.period}' * bool(extent)}; {by_rank(shards)}"
        elif extent > 0 and extent % getattr(placement, "factor", 1) == 0:
            shards = tuple(tuple(span for span in own if span[0] < span[1]) for own in placement.spans(extent, ranks))
        else:
            return opening
        noun, width = ("rows", "columns")[dim] if len(shape) == 2 else "indices", 1
        if axis == experts.EP and experts.kind_of(site.contract.injection):
            noun, width = "experts", extent // experts.settings_of(site.contract.injection).experts
        elif len(units) == len(shape) and (per_head := head_width(self._plan.source, extent, units[dim])):
            noun, width = "heads", per_head
        if not width or any(end % width for own in shards for span in own for end in span):
            noun, width = "indices", 1
        return f"{opening}; {by_rank(shards, noun, width)}"


def _gathered_outside(site: Site) -> Iterator[Row]:
    """Shards that leave the boundary as they are, and that hooks gather later."""
    contract = site.contract
    if site.entry.holds_logits:
        yield "cross entropy", "logits stay S(-1); all_gather of three numbers per token"
        yield "other uses of the logits", "S(-1) -> R: all_gather, as in generate"
        yield "under torch.compile", "S(-1) -> R: all_gather; backward: all_reduce"
    for port in () if context.kind_of(contract.injection) else contract.outputs:
        # Under sequence parallelism a layer hands on the shard that it ran on.
        is_stream = site.entry.returns and port is contract.outputs[0] and port.src == port.dst
        taken = {placement for given in contract.inputs for placement in given.dst} if is_stream else set()
        moves = [
            f"{remarks.on(axis, contract.axes)}{dst} -> R"
            for axis, dst in zip(contract.axes, port.dst, strict=True)
            if isinstance(dst, Zigzag) or (isinstance(dst, Shard) and dst.dim >= 0 and dst in taken)
        ]
        if moves:
            yield remarks.name_of("output", port), f"{', '.join(moves)}: all_gather, if the model returns it"
