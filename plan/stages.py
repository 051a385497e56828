"""What follows from a plan's stages: who holds what, what crosses each split, and where splits are best."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs

from codegen.plan import paths
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.files import MAX_PATHS, decisions_digest
from codegen.plan.records import MAX_RANKS, Flow, Layer, Pattern, Plan, Stage

_WORTH_A_SCHEDULE = 1.25


@attrs.frozen
class Transfer:
    """A flow between two stages. Without a `target` the model returns the tensor, so it goes to all ranks.

    A tensor that several stages need comes from the one that had it last, so `source` may not be the producer's.
    """

    source: int
    target: int | None
    producer: str
    consumer: str
    flow: Flow


def stage_count(ranks: int, stages: int | None, splits: Sequence[str]) -> int:
    if not all(isinstance(name, str) for name in splits):
        raise PlanError(f"splits must be names of modules, not {list(splits)!r}")
    count = len(splits) + 1 if splits else ranks if stages is None else stages
    if type(count) is not int or not 1 <= ranks <= MAX_RANKS or not 1 <= count <= MAX_RANKS:
        raise PlanError(f"pp and stages must be whole numbers from 1 to {MAX_RANKS}, not {ranks!r} and {count!r}")
    if stages not in (None, count):
        raise PlanError(f"{len(splits)} splits make {count} stages, not {stages}")
    if ranks == 1 < count:
        raise PlanError("stages and splits need pp above 1")
    if count % ranks and splits:
        raise PlanError(f"the splits make {count} stages, but pp={ranks} needs {ranks}, or a multiple of that")
    if count % ranks:
        raise PlanError(f"{count} stages cannot be dealt evenly to pp={ranks} ranks")
    return count


def layers_of(plan: Plan) -> dict[str, Layer]:
    """By path, in the order in which they run."""
    return {path: layer for layer in plan.source.layers for path in paths.expand(layer.modules)}


def stage_of_layers(plan: Plan) -> dict[str, int]:
    return {path: at for at, stage in enumerate(plan.stages) for each in stage.modules for path in paths.expand(each)}


def stages_of_names(plan: Plan) -> dict[str, set[int]]:
    """For each layer, and each module or parameter that the code between layers uses."""
    layers, found = layers_of(plan), defaultdict[str, set[int]](set)
    for path, stage in stage_of_layers(plan).items():
        for name in (path, *(layers[path].uses if path in layers else ())):
            found[name].add(stage)
    return dict(found)


def parameters_of_layers(plan: Plan) -> dict[str, dict[str, int]]:
    """The number of elements of each parameter that a layer needs. A tied one goes by its first name."""
    layers, first = layers_of(plan), {second: first for first, second in plan.tied_pairs}
    users = defaultdict[str, list[str]](list)
    for path, layer in layers.items():
        for name in (path, *layer.uses):
            users[name].append(path)
    found: dict[str, dict[str, int]] = {path: {} for path in layers}
    budget = 2 * MAX_PATHS
    for pattern, shape in plan.source.shapes.items():
        size = math.prod(shape)
        for name in paths.expand(pattern):
            for path in (path for outer in (name, *paths.ancestors(name)) for path in users.get(outer, ())):
                found[path][first.get(name, name)] = size
                if (budget := budget - 1) < 0:
                    raise PlanError(f"$.source.layers: more than the limit of {2 * MAX_PATHS:,} uses of parameters")
    return found


def stages_of_parameters(plan: Plan) -> dict[str, set[int]]:
    """Under each of a parameter's names. One that is missing here is on every rank."""
    held, found = parameters_of_layers(plan), defaultdict[str, set[int]](set)
    for path, stage in stage_of_layers(plan).items():
        for name in held.get(path, ()):
            found[name].add(stage)
    return dict(found) | {second: found[first] for first, second in plan.tied_pairs if first in found}


def copied_parameters(plan: Plan) -> dict[str, list[int]]:
    """Those that several ranks hold, and whose gradient is summed over them, with their stages."""
    ranks, twins = plan.parallel_dims.pp_size, {second for _, second in plan.tied_pairs}
    held = stages_of_parameters(plan).items()
    return {name: sorted(at) for name, at in held if name not in twins and len({each % ranks for each in at}) > 1}


def transfers(plan: Plan) -> list[Transfer]:
    """A tensor that several layers of a stage need is sent to it once."""
    stages, found = stage_of_layers(plan), dict[object, Transfer]()
    for flow in plan.source.flows:
        for producer, consumer in flow.pairs():
            source, target = stages.get(producer), stages.get(consumer)
            if source is not None and source != target and (target is not None or not consumer):
                key = producer, target, flow.name, flow.unsendable
                found.setdefault(key, Transfer(source, target, producer, consumer, flow))
    order = {path: at for at, path in enumerate(stages)}
    holders, relayed = dict[object, int](), []
    for each in sorted(found.values(), key=lambda each: each.target or 0):
        if each.target is not None and each.target > each.source:
            tensor = each.producer, each.flow.name
            source, holders[tensor] = holders.get(tensor, each.source), each.target
            each = attrs.evolve(each, source=source) if source != each.target else each
        relayed.append(each)
    return sorted(relayed, key=lambda each: (each.source, each.target is None, order[each.producer]))


def shares(plan: Plan) -> list[tuple[float, float]]:
    """Each stage's share of the model's weights, and of its matmuls."""
    costs, stages = _Costs(plan), stage_of_layers(plan)
    members = defaultdict[int | None, list[int]](list)
    for at, path in enumerate(costs.paths):
        members[stages.get(path)].append(at)
    return [costs.shares(members[stage]) for stage in range(len(plan.stages))]


def summaries(plan: Plan) -> list[str]:
    return [
        f"stage {at} on rank {at % plan.parallel_dims.pp_size}: {', '.join(stage.modules)} "
        f"({weights:.0%} of the weights, {flops:.0%} of the matmuls)"
        for at, (stage, (weights, flops)) in enumerate(zip(plan.stages, shares(plan), strict=True))
    ]


def with_stages(plan: Plan, ranks: int, count: int, splits: Sequence[str] = ()) -> Plan:
    """For a plan that has its `source.layers`. Without `splits`, the costliest stage is as cheap as it can be."""
    costs, (barred, in_loops) = _Costs(plan), _barred_splits(plan)
    order = costs.paths
    if splits:
        starts = [_position(order, name, barred) for name in splits]
        if starts != sorted(set(starts)):
            raise PlanError(f"the splits must be different layers, in the order in which they run: {', '.join(splits)}")
    else:
        places = [at for at in range(1, len(order)) if at not in barred]
        if len(places) + 1 < count:
            why = "".join(f"; {reason}" for reason in list(dict.fromkeys(barred.values()))[:3])
            raise PlanError(f"cannot make {count} stages: the model can be split into at most {len(places) + 1}{why}")
        largest, starts = _balanced(costs, places, count)
        # A schedule cannot go back to an earlier stage, so a loop is split only where that saves much memory.
        if in_loops and len(outside := [at for at in places if at not in in_loops]) + 1 >= count:
            cost, others = _balanced(costs, outside, count)
            starts = others if cost <= _WORTH_A_SCHEDULE * largest else starts
    stages = tuple(Stage(in_order(order[a:b])) for a, b in itertools.pairwise([0, *starts, len(order)]))
    staged = attrs.evolve(plan, stages=stages, parallel_dims=attrs.evolve(plan.parallel_dims, pp_size=ranks))
    if plan.source.derived != decisions_digest(plan):  # it has overrides, and so still needs its dry run
        return staged
    return attrs.evolve(staged, source=attrs.evolve(plan.source, derived=decisions_digest(staged)))


def in_order(modules: Iterable[str]) -> tuple[Pattern, ...]:
    """Patterns that expand to these paths in this order."""
    patterns: list[str] = []
    for _, members in itertools.groupby(modules, paths.family):
        short = paths.compress(run := list(members))
        patterns += short if [path for each in short for path in paths.expand(each)] == run else run
    return tuple(map(Pattern, patterns))


def _barred_splits(plan: Plan) -> tuple[dict[int, str], set[int]]:
    """Why no stage can begin at a position, and the positions inside a loop over several layers."""
    order, barred, in_loops = {path: at for at, path in enumerate(layers_of(plan))}, dict[int, str](), set[int]()
    for flow in plan.source.flows:
        for producer, consumer in flow.pairs():
            first, last = order.get(producer, 0), order.get(consumer, len(order) - 1)
            in_loops.update(range(last + 1, first + 1))
            if reason := flow.unsendable:
                ends = (first, last) if consumer else (0, last)
                barred = dict.fromkeys(range(min(ends) + 1, max(ends) + 1), reason) | barred
    return barred, in_loops


def _position(order: list[str], name: str, barred: dict[int, str]) -> int:
    at = next((at for at, path in enumerate(order) if name and paths.is_under(path, name)), None)
    if at is None:
        around = next((path for path in order if paths.is_under(name, path)), None)
        cause = f"it lies inside {around}, which runs as one" if around else "there is no such layer with weights"
        raise PlanError(f"cannot split at {name!r}: {cause}{'' if around else suggestion(name, order)}")
    if reason := barred.get(at, "" if at else "the first stage would be empty"):
        raise PlanError(f"cannot split at {name!r}: {reason}")
    return at


class _Costs:
    def __init__(self, plan: Plan) -> None:
        layers = layers_of(plan)
        self.paths, self._flops = list(layers), [layer.flops for layer in layers.values()]
        self._weights = list(parameters_of_layers(plan).values())
        self._totals = sum(self._held(range(len(layers))).values()) or 1, sum(self._flops) or 1

    def shares(self, members: Sequence[int]) -> tuple[float, float]:
        flops = sum(self._flops[at] for at in members)
        return sum(self._held(members).values()) / self._totals[0], flops / self._totals[1]

    def from_start(self, start: int) -> list[float]:
        """The cost of a stage that begins here, for each number of layers: the larger of its two shares."""
        seen, weights, flops, costs = set[str](), 0, 0, [0.0]
        for own, work in zip(self._weights[start:], self._flops[start:], strict=True):
            weights, flops = weights + sum(size for name, size in own.items() if name not in seen), flops + work
            seen.update(own)
            costs.append(max(weights / self._totals[0], flops / self._totals[1]))
        return costs

    def _held(self, members: Iterable[int]) -> dict[str, int]:
        return {name: size for at in members for name, size in self._weights[at].items()}


def _balanced(costs: _Costs, places: list[int], count: int) -> tuple[float, list[int]]:
    """The least largest cost, and among those the least sum of squares. Of equal ones, the latest splits."""
    ends = [*places, len(costs.paths)]
    table = {start: costs.from_start(start) for start in (0, *places)}

    def best(limit: float, combine_max: bool) -> tuple[float, list[int]]:
        reached: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
        for _ in range(count):
            further: dict[int, tuple[float, list[int]]] = {}
            for start, (total, starts) in sorted(reached.items()):
                for end in ends[bisect.bisect_right(ends, start) :]:
                    if (cost := table[start][end - start]) > limit:
                        break
                    score = max(total, cost) if combine_max else total + cost**2
                    if end not in further or score <= further[end][0] + 1e-15:
                        further[end] = score, [*starts, end]
            reached = further
        return reached[ends[-1]]

    largest = best(math.inf, True)[0]
    return largest, best(largest + 1e-12, False)[1][:-1]
