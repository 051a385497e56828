"""The user's own plan, carried over to a smaller model. Nothing is derived anew, so its faults come along."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import attrs
from torch import nn

from codegen.plan import Plan, paths
from codegen.plan.contracts import Inventory, resolve
from codegen.plan.placement import RangeShard, Sharded
from codegen.plan.records import Entry, Layout, Pattern, Stage
from codegen.plan.stages import layers_of
from codegen.runtime.install.model_checks import config_settings, live_inventory
from codegen.runtime.sharding.modules import owner_of

# A fused matrix of three parts, each split as evenly as can be, leaves ranks this many units apart.
_NEARLY_EVEN = 3


class Unfaithful(Exception):
    """The smaller model would not stand for the real one."""


def with_layers(plan: Plan, big: nn.Module, rename: Callable[[str], str | None]) -> Plan:
    """`rename` gives each path's place in the smaller model, or None."""
    inventory = live_inventory(big, plan)

    def moved(path: str, names: Sequence[str]) -> dict[str, str]:
        found = {name: rename(paths.join(path, name)) for name in names}
        return {name: paths.relative(new, rename(path) or "") for name, new in found.items() if new is not None}

    def carried(path: str, entry: Entry) -> Entry:
        changes: dict[str, Any] = {}
        for field in ("params", "tp_local_attrs"):
            table = getattr(entry, field)
            changes[field] = {new: table[name] for name, new in moved(path, table).items()}
        for field in ("deferred_bias_params", "split_bias_params", "tp_divide_attrs"):
            changes[field] = tuple(moved(path, getattr(entry, field)).values())
        return attrs.evolve(entry, **changes)

    kept = {Pattern(new): s for path, s in resolve(plan, inventory).items() if (new := rename(path)) is not None}
    rules = {path: site.contract.injection for path, site in kept.items()}
    ties = ((rename(first), rename(second)) for first, second in plan.tied_pairs)
    return attrs.evolve(
        _with_stages(plan, rename),
        param_plan={path: carried(site.path, site.entry) for path, site in kept.items()},
        boundary_classes={path: site.contract.class_name or "" for path, site in kept.items()},
        injections=tuple(attrs.evolve(rule, match=(path,)) for path, rule in rules.items() if rule),
        tied_pairs=tuple((first, second) for first, second in ties if first and second),
    )


def _with_stages(plan: Plan, rename: Callable[[str], str | None]) -> Plan:
    def kept(names: Iterable[str]) -> tuple[Pattern, ...]:
        return tuple(Pattern(new) for name in names if (new := rename(name)) is not None)

    layers = (
        attrs.evolve(layer, modules=new, uses=kept(layer.uses))
        for path, layer in layers_of(plan).items()
        for new in kept([path])
    )
    flows = (
        attrs.evolve(flow, producer=ends[0], consumer=ends[1])
        for flow in plan.source.flows
        for ends in map(kept, flow.pairs())
        if len(ends) == 2
    )
    stages = (Stage(kept(path for each in stage.modules for path in paths.expand(each))) for stage in plan.stages)
    source = attrs.evolve(plan.source, layers=tuple(layers), flows=tuple(flows))
    return attrs.evolve(plan, stages=tuple(stages), source=source)


def with_widths(plan: Plan, big: nn.Module, small: nn.Module) -> Plan:
    """Move the written-out ranges and the ranks' own attribute values to the smaller model's widths."""
    targets = [target for rule in plan.injections for target in (rule.local_compute_fn, rule.inner_wrapper)]
    if any(type(value) in (int, list) for target in targets if target for value in target.keywords.values()):
        raise Unfaithful("an injected function is given numbers that may be widths")
    old, new = live_inventory(big, plan), live_inventory(small, plan)
    if old.classes != new.classes or old.shapes.keys() != new.shapes.keys():
        raise Unfaithful("the model would have other modules")
    sites = resolve(plan, old)
    sharded_dims = [
        (name, *extents)
        for path, site in sites.items()
        for parameter in site.parameters
        for placement in parameter.placements
        if isinstance(placement, Sharded)
        and (extents := _extents(old, new, name := paths.join(path, parameter.name), placement.dim))
    ]
    before, after = config_settings(big), config_settings(small)
    counts = {value for key, value in before.items() if type(value) is int and after.get(key) == value}

    def activation_extents(path: str, shard: RangeShard) -> tuple[int, int]:
        """An activation is as wide as the nearest sharded weights of its width, unless it is a count, as of heads."""
        for scope in (path, *filter(None, paths.ancestors(path))):
            found = {(a, b) for name, a, b in sharded_dims if a == shard.period and name.startswith(f"{scope}.")}
            if len(found) == 1:
                return found.pop()
            if found:
                break
        else:
            if shard.period in counts:
                return shard.period, shard.period
        raise Unfaithful(f"cannot tell which width {shard} of {paths.shown(path)} shards")

    def carried(path: str, entry: Entry) -> Entry:
        def layout(name: str | None, given: Layout) -> Layout:
            def extents(shard: RangeShard) -> tuple[int, int] | None:
                return (
                    _extents(old, new, paths.join(path, name), shard.dim) if name else activation_extents(path, shard)
                )

            return {
                a: _resharded(p, *e) if isinstance(p, RangeShard) and (e := extents(p)) else p for a, p in given.items()
            }

        def local(name: str, by_rank: Sequence[Any]) -> tuple[Any, ...]:
            return _local_values(by_rank, *(getattr(*owner_of(m, paths.join(path, name))) for m in (big, small)))

        sides: dict[str, Any] = {
            side: {name: layout(None, given) for name, given in getattr(entry, side).items()}
            for side in ("in_src", "in_dst", "out_src", "out_dst")
        }
        return attrs.evolve(
            entry,
            params={name: layout(name, given) for name, given in entry.params.items()},
            tp_local_attrs={name: local(name, by_rank) for name, by_rank in entry.tp_local_attrs.items()},
            **sides,
        )

    return attrs.evolve(plan, param_plan={Pattern(path): carried(path, site.entry) for path, site in sites.items()})


def _extents(old: Inventory, new: Inventory, name: str, dim: int) -> tuple[int, int] | None:
    shape = old.shapes.get(name, ())
    return (shape[dim], new.shapes[name][dim]) if -len(shape) <= dim < len(shape) else None


def _resharded(shard: RangeShard, old: int, new: int) -> RangeShard:
    if old == new:
        return shard
    if old % shard.period or new * shard.period % old:
        raise Unfaithful(f"{shard} does not fit a width of {new}")
    edges = sorted({edge for spans in shard.ranges for span in spans for edge in span})
    lengths = _rescaled([stop - start for start, stop in pairwise(edges)], shard.period, new * shard.period // old)
    place = dict(zip(edges, accumulate(lengths, initial=0), strict=True))
    return RangeShard(
        shard.dim, tuple(tuple((place[start], place[stop]) for start, stop in spans) for spans in shard.ranges)
    )


def _local_values(by_rank: Sequence[Any], old: Any, new: Any) -> tuple[Any, ...]:
    if old == new:
        return tuple(by_rank)
    if isinstance(old, tuple | list):
        columns = map(_local_values, zip(*by_rank, strict=True), old, new)
        return tuple(map(list, zip(*columns, strict=True)))
    return tuple(_rescaled(by_rank, old, new))


def _rescaled(lengths: Sequence[int], old: int, new: int) -> list[int]:
    """In proportion, as for heads. Or else by the same amount, which keeps the remainders of an even split."""
    if all(length * new % old == 0 for length in lengths):
        return [length * new // old for length in lengths]
    less, rest = divmod(old - new, len(lengths))
    even = max(lengths) - min(lengths) <= _NEARLY_EVEN * math.gcd(*lengths)
    if rest or sum(lengths) != old or not even or min(lengths) <= less:
        raise Unfaithful(f"shards of {list(lengths)} out of {old} have no like out of {new}")
    return [length - less for length in lengths]
