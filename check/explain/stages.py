"""What each pipeline stage holds, and what it sends."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import attrs

from codegen.plan import paths, stages
from codegen.plan.records import Plan


@attrs.frozen
class Send:
    """Without a `target` the model returns the tensor, so it goes to all ranks. `shape` is that in the example."""

    target: int | None
    producers: list[str]
    tensor: str
    shape: list[int]
    on_request: bool

    def __str__(self) -> str:
        shape = f" {self.shape}" * bool(self.shape)
        target = "all ranks" if self.target is None else f"stage {self.target}"
        return f"to {target}: {self.tensor}{shape} of {', '.join(self.producers)}{', on request' * self.on_request}"


@attrs.frozen
class StageReport:
    """`copied` are the parameters that a stage on another rank holds too."""

    rank: int
    modules: list[str]
    share_of_weights: float
    share_of_matmuls: float
    parameter_bytes_per_rank: int | None
    sends: list[Send]
    copied: list[str]


def stage_reports(plan: Plan, local_bytes: Mapping[str, int]) -> list[StageReport]:
    if not plan.stages:
        return []
    held, copied = defaultdict[int, int](int), defaultdict[int, list[str]](list)
    for name, holders in stages.stages_of_parameters(plan).items():
        for at in holders:
            held[at] += local_bytes.get(name, 0)
    for name, copies in stages.copied_parameters(plan).items():
        for at in copies:
            copied[at].append(name)
    sends = _sends(stages.transfers(plan))
    return [
        StageReport(
            at % plan.parallel_dims.pp_size,
            [paths.shown(pattern) for pattern in stage.modules],
            *shares,
            held[at] if local_bytes else None,
            sends[at],
            list(paths.compress(copied[at])),
        )
        for at, (stage, shares) in enumerate(zip(plan.stages, stages.shares(plan), strict=True))
    ]


def fullest_rank(plan: Plan, local_bytes: Mapping[str, int]) -> int:
    """The bytes of its parameters. One that belongs to no stage is on every rank."""
    holders, by_rank, everywhere = stages.stages_of_parameters(plan), defaultdict[int, int](int), 0
    for name, size in local_bytes.items():
        everywhere += size * (name not in holders)
        for rank in {at % plan.parallel_dims.pp_size for at in holders.get(name, ())}:
            by_rank[rank] += size
    return everywhere + max(by_rank.values(), default=0)


def _sends(transfers: Iterable[stages.Transfer]) -> defaultdict[int, list[Send]]:
    """For each stage. What equal layers send is one entry."""
    alike = defaultdict[tuple[int, int | None, str, tuple[int, ...], bool], list[str]](list)
    for each in transfers:
        alike[each.source, each.target, each.flow.name, each.flow.shape, each.flow.on_request].append(each.producer)
    found = defaultdict[int, list[Send]](list)
    for (source, target, name, shape, on_request), producers in alike.items():
        found[source].append(Send(target, list(paths.compress(producers)), name, list(shape), on_request))
    return found
