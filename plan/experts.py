"""The built-in injections of expert parallelism, and their keywords. See docs/experts.md."""

import itertools
from collections.abc import Mapping
from typing import Any

import attrs

from codegen.plan.convert import structure
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.placement import RangeShard, Sharded, simplest_placement
from codegen.plan.records import Axis, Injection, Plan, Target

EP = Axis("ep")
ROUTED, PICKED, SORTED = "routed_experts", "picked_experts", "sorted_experts"
DENSE, LISTED = "dense_experts", "listed_experts"
# For each injection, the keywords that name arguments of the forward.
ARGUMENTS = {
    ROUTED: ("rows", "index", "weights"),
    PICKED: ("rows", "index"),
    SORTED: ("rows", "sizes"),
    DENSE: ("rows",),
    LISTED: (),
}
NAMES = tuple(ARGUMENTS)


@attrs.frozen
class Settings:
    """An injection's keywords."""

    experts: int
    rows: str | None = None
    index: str | None = None
    weights: str | None = None
    sizes: str | None = None
    container: str = ""  # the list of expert modules
    counters: tuple[str, ...] = ()  # attributes that hold the number of experts
    slots: tuple[str, ...] = ()  # attributes that hold the number of experts of one token
    widths: tuple[int, ...] = ()  # of an expert's input and result, unless both are that of the first argument
    autocast: bool = False  # whether a result has autocast's dtype, rather than the input's
    draws: bool = False  # whether experts draw random numbers in training even with all dropout rates at zero
    few_tokens: int = 8
    offload: bool = False  # whether the experts' weights stay in host memory

    def injection(self, name: str) -> Injection:
        changed = attrs.asdict(self, filter=lambda field, value: value != field.default)
        keywords = {key: list(value) if isinstance(value, tuple) else value for key, value in changed.items()}
        return Injection(local_compute_fn=Target(name, keywords))


def kind_of(injection: Injection | None) -> str | None:
    target = injection.local_compute_fn if injection else None
    return target.path if target and target.path in NAMES else None


def settings_of(injection: Injection | None) -> Settings:
    if (kind := kind_of(injection)) is None:
        raise PlanError("an injection of experts must be the rule's local_compute_fn")
    assert injection and injection.local_compute_fn
    keywords: Mapping[str, Any] = injection.local_compute_fn.keywords
    for key in sorted(keywords.keys() - attrs.fields_dict(Settings).keys()):
        raise PlanError(f"{kind} has no keyword {key[:80]!r}{suggestion(key, attrs.fields_dict(Settings))}")
    for key in (key for key in ("experts", *ARGUMENTS[kind]) if keywords.get(key) is None):
        raise PlanError(f"{kind} needs the keyword {key!r}")
    settings = structure(dict(keywords), Settings)
    if not 1 <= settings.experts <= 2**20 or len(settings.widths) not in (0, 2):
        raise PlanError(f"{kind} takes from 1 to {2**20} experts, and two widths or none")
    return settings


def is_offloaded(injection: Injection | None) -> bool:
    target = injection.local_compute_fn if injection and kind_of(injection) else None
    return target is not None and target.keywords.get("offload") is True


def offloads(plan: Plan) -> bool:
    return any(map(is_offloaded, plan.injections))


def shares(experts: int, ranks: int) -> list[range]:
    """Each rank's experts. The first ranks get one more."""
    ends = itertools.accumulate((experts // ranks + (rank < experts % ranks) for rank in range(ranks)), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def stacked_placement(experts: int, ranks: int, extent: int) -> Sharded:
    """For a tensor whose first dimension, of this extent, runs over the experts."""
    unit = extent // experts
    return simplest_placement(0, [((own.start * unit, own.stop * unit),) for own in shares(experts, ranks)])


def held_by(owner: int, ranks: int) -> RangeShard:
    """All of a tensor on one rank, and none of it on the others."""
    return RangeShard(0, tuple(((0, 1),) if rank == owner else () for rank in range(ranks)))
